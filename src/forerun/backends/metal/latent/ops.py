"""`LatentOps` as an MLX graph."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from forerun.backends.metal.arrays import Host, Tensor, bands, device, gather, join_rows, split_rows, within
from forerun.backends.metal.graph import Graph, runs_of
from forerun.backends.metal.storage import PooledLayer, RingLayer
from forerun.backends.metal.weights import Part
from forerun.contracts.batch import PAGE, Rows
from forerun.contracts.latent import FP4, FP8, LatentKV, Minifloat

_EXPONENT, _FRACTION = 0x7F800000, 0x007FFFFF


class Recent(NamedTuple):
    """A sequence's rows in this step, after those of its ring that they can reach."""

    rows: mx.array
    origin: int
    """The cell of the first."""


class Groups(NamedTuple):
    """The pooled rows that a band of one sequence's rows can see."""

    places: Host
    starts: Host
    """For each row, its first among `places`; likewise `ends`."""
    ends: Host

    @classmethod
    def of(cls, cache: PooledLayer, rows: Rows[Any], band: slice) -> "Groups":
        ends = np.asarray(rows.kv_lens)[band] // cache.spec.ratio
        starts = np.maximum(ends - cache.spec.reach, 0) if cache.spec.reach else np.zeros_like(ends)
        first, slot = starts.min(), np.asarray(rows.slots)[band.start]
        last_cells = (np.arange(first, ends.max(), dtype=np.int32) + 1) * cache.spec.ratio - 1
        return cls(_places(cache, rows.pages, slot, last_cells), starts - first, ends - first)

    def visible(self) -> mx.array:
        return device(within(np.arange(len(self.places)), self.starts, self.ends))


def _places(cache: PooledLayer, pages: Host, slots: Any, last_cells: Host) -> Host:
    offsets = last_cells % PAGE // cache.spec.ratio
    return np.asarray(pages[slots, last_cells // PAGE] * cache.spec.rows_a_page + offsets)


def _power_of_two(x: mx.array, upward: bool = False) -> mx.array:
    """The nearest at or below a positive number, or at or above it."""
    return ((x.view(mx.uint32) + _FRACTION * upward) & _EXPONENT).view(mx.float32)


def _rounded(x: mx.array, kind: Minifloat) -> mx.array:
    """Each row's last block may be short."""
    blocks = split_rows(mx.pad(x, [(0, 0), (0, -x.shape[1] % kind.block)]), kind.block)
    sizes = mx.abs(blocks)
    scales = _power_of_two(
        mx.maximum(sizes.max(axis=2, keepdims=True), kind.floor) / kind.largest, upward=True
    )
    steps = _power_of_two(mx.maximum(sizes, scales * kind.least_normal)) * 2.0**-kind.fraction_bits
    return (mx.round(blocks / steps) * steps).flatten(1)[:, : x.shape[1]]


class MetalLatentOps(Graph):
    def hyper_gates(self, logits: Tensor, streams: int, rounds: int, eps: float) -> Sequence[mx.array]:
        pre, post, rest = mx.split(device(logits), [streams, 2 * streams], axis=1)
        carry = mx.softmax(split_rows(rest, streams), axis=2, precise=True) + eps
        for axis in (1, *(2, 1) * (rounds - 1)):
            carry = carry / (carry.sum(axis=axis, keepdims=True) + eps)
        return mx.sigmoid(pre) + eps, 2 * mx.sigmoid(post), carry.swapaxes(1, 2).flatten(1)

    def rope_pairs(self, x: Tensor, cos_sin: Tensor, head_dim: int, backwards: bool = False) -> mx.array:
        heads, plain = split_rows(x, head_dim), head_dim - cos_sin.shape[1]
        cos, sin = mx.split(device(cos_sin)[:, None], 2, axis=2)
        even, odd, sin = heads[..., plain::2], heads[..., plain + 1 :: 2], -sin if backwards else sin
        turned = mx.stack([even * cos - odd * sin, odd * cos + even * sin], axis=3).flatten(2)
        return mx.concatenate([heads[..., :plain], turned], axis=2).flatten(1)

    def block_linear(self, x: Tensor, matrices: Sequence[Sequence[Part]]) -> mx.array:
        return self.concat([*map(self.linear, mx.split(device(x), len(matrices), axis=1), matrices)])

    def round_fp8(self, x: Tensor, columns: int) -> mx.array:
        if not (len(x) and columns):
            return device(x)
        return self.concat([_rounded(device(x[:, :columns]), FP8), x[:, columns:]])

    def round_fp4(self, x: Tensor, head_dim: int) -> mx.array:
        if not len(x):
            return device(x)
        return _rounded(mx.hadamard_transform(device(x).reshape(-1, head_dim)), FP4).reshape(x.shape)

    def pool(self, x: Tensor, ring: RingLayer, rows: Rows[Any], ratio: int) -> mx.array:
        span, cells = ring.spec.span, np.asarray(rows.cells)
        width, finishing = x.shape[1] // 2 * ratio // span, (cells + 1) % ratio == 0
        recents, results = self._advance(ring, x, rows), [mx.zeros((1, width))]
        for band in bands(np.asarray(rows.slots)):
            if not len(ends := cells[band][finishing[band]]):
                continue
            recent, spanned = recents[band.start], ends[:, None] + np.arange(1 - span, 1, dtype=np.int32)
            found = gather(recent.rows, np.maximum(spanned - recent.origin, 0))  # [groups, span, columns]
            values, scores = (
                mx.concatenate([half[:, : span - ratio, :width], half[:, span - ratio :, -width:]], axis=1)
                for half in mx.split(found, 2, axis=2)
            )
            shares = mx.softmax(mx.where(device(spanned[..., None] >= 0), scores, -np.inf), axis=1)
            results.append((shares * values).sum(axis=1))
        return gather(mx.concatenate(results), (np.cumsum(finishing) * finishing).astype(np.int32))

    def store_pooled(self, cache: PooledLayer, x: Tensor, rows: Rows[Any]) -> None:
        slots, cells = np.asarray(rows.slots), np.asarray(rows.cells)
        finishing = np.flatnonzero((cells + 1) % cache.spec.ratio == 0).astype(np.int32)
        cache.groups.write(
            _places(cache, rows.pages, slots[finishing], cells[finishing]), gather(x, finishing)
        )
        self.changed[cache] = None

    def select(
        self, queries: Tensor, weights: Tensor, keys: PooledLayer, rows: Rows[Any], count: int
    ) -> mx.array:
        results = [mx.zeros((0, count), mx.int32)]
        for band in bands(np.asarray(rows.slots)):
            groups = Groups.of(keys, rows, band)
            if not (total := len(groups.places)):
                results.append(mx.full((band.stop - band.start, count), -1, mx.int32))
                continue
            dots = split_rows(queries[band], keys.spec.width) @ keys.groups.read(groups.places).T
            scores = (mx.maximum(dots, 0) * device(weights[band])[..., None]).sum(axis=1)  # [rows, groups]
            visible = groups.visible()
            best = mx.argsort(mx.where(visible, -scores, np.inf), axis=1)[:, :count].astype(mx.int32)
            best = mx.sort(mx.where(mx.take_along_axis(visible, best, axis=1), best, total), axis=1)
            best = mx.where(best < total, best - device(groups.starts[:, None]), -1)
            results.append(mx.pad(best, [(0, 0), (0, count - best.shape[1])], constant_values=-1))
        return mx.concatenate(results)

    def latent_attention(
        self, queries: Tensor, sinks: mx.array, latent_kv: LatentKV, rows: Rows[Any], scale: float
    ) -> mx.array:
        cells, results = np.asarray(rows.cells), []
        recents = self._advance(latent_kv.ring, latent_kv.latest, rows) if latent_kv.ring else []
        for band in bands(np.asarray(rows.slots)):
            seen = []  # keys, [any, width] or [rows, any, width], each with a [rows, any] mask
            if recents:
                recent, ends = recents[band.start], cells[band] + 1
                near = np.arange(
                    max(recent.origin, ends[0] - latent_kv.ring.spec.span), ends[-1], dtype=np.int32
                )
                mask = within(near, ends - latent_kv.ring.spec.span, ends)
                seen.append((gather(recent.rows, near - recent.origin), device(mask)))
            if latent_kv.pooled and len((groups := Groups.of(latent_kv.pooled, rows, band)).places):
                if latent_kv.chosen is None:
                    seen.append((latent_kv.pooled.groups.read(groups.places), groups.visible()))
                else:
                    chosen = device(latent_kv.chosen[band])
                    places = gather(groups.places, mx.maximum(chosen, 0) + device(groups.starts[:, None]))
                    seen.append(
                        (gather(latent_kv.pooled.groups.rows, places).astype(mx.float32), chosen >= 0)
                    )
            results.append(
                _attended(split_rows(queries[band], queries.shape[1] // len(sinks)) * scale, sinks, seen)
            )
        return join_rows(results, queries.shape[1])

    def _advance(self, ring: RingLayer, x: Tensor, rows: Rows[Any]) -> list[Recent]:
        """What each row can reach, at the ring's precision. The ring then takes these rows in."""
        size, span, recents = ring.spec.size, ring.spec.span, []
        for run in runs_of(rows):
            start = int(np.asarray(rows.cells)[run.first])
            own = device(x[run.first : run.first + run.rows]).astype(ring.rings.dtype)
            both, origin = mx.concatenate([ring.rings[run.source], own]), max(0, start + 1 - span)
            order = np.concatenate([np.arange(origin, start) % size, size + np.arange(run.rows)])
            recents += [Recent(gather(both, order.astype(np.int32)).astype(mx.float32), origin)] * run.rows
            sources = np.arange(size, dtype=np.int32)
            taken = np.arange(min(run.rows, run.sure + size - span))[-size:]
            sources[(start + taken) % size] = size + taken
            ring.rings[run.target] = gather(both, sources)
        self.changed[ring] = None
        return recents


def _attended(queries: mx.array, sinks: mx.array, seen: Sequence[tuple[mx.array, mx.array]]) -> mx.array:
    """`queries` is `[rows, heads, width]`, already scaled."""
    scores = [mx.where(mask[:, None], queries @ keys.swapaxes(-1, -2), -np.inf) for keys, mask in seen]
    sunk = mx.broadcast_to(sinks[:, None], (*queries.shape[:2], 1))
    shares = mx.softmax(mx.concatenate([sunk, *scores], axis=2), axis=2, precise=True)
    result, start = mx.zeros_like(queries), 1
    for keys, mask in seen:
        result = result + shares[..., start : (start := start + mask.shape[1])] @ keys
    return result
