"""`LatentOps` for the GPU."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import triton.language as tl

from forerun.backends.common.memory import power_of_two
from forerun.backends.gpu import meter
from forerun.backends.gpu.kernels import products, rowwise
from forerun.backends.gpu.kernels.common import fixed_all
from forerun.backends.gpu.kernels.jobs import Scatter
from forerun.backends.gpu.kernels.rings import Pool, RingRows
from forerun.backends.gpu.latent import attention, pooled
from forerun.backends.gpu.memory import Place
from forerun.backends.gpu.recorder import Recorder
from forerun.backends.gpu.schedule import Folds
from forerun.backends.gpu.storage import PooledCache, RingCache
from forerun.backends.gpu.tensor import Tensor
from forerun.backends.gpu.weights import PackedMatrix
from forerun.contracts.batch import PAGE, Rows, Run
from forerun.contracts.latent import FP4, FP8, LatentKV, Minifloat

KEYS: int = pooled.KEYS.value
POOLED_VALUES = 2048
"""In the tile of one program of `pool`."""
CHOICE_CHUNK = 2048
HEAD_TILE = 16
SCORED_DIMS, STRIP = 256, 64
"""The most columns that attention scores at once, and that one of its programs sums."""


def _tile(size: int, most: int) -> int:
    return min(power_of_two(max(size, 16)), most)


def _most_groups(cache: PooledCache, rows: Rows[Tensor]) -> int:
    return cache.spec.reach or max(1, rows.pages.width * PAGE // cache.spec.ratio)


class LatentRecorder(Recorder):
    def hyper_gates(self, logits: Tensor, streams: int, rounds: int, eps: float) -> Sequence[Tensor]:
        """The first gates stay an expression, so that the sublayer's input need not wait for the others."""
        node, length = self._inlined(logits), logits.length
        first, second = (
            rowwise.Map(rowwise.Later(node, tl.constexpr(start)), tl.constexpr("sigmoid"))
            for start in (0, streams)
        )
        square = rowwise.Later(node, tl.constexpr(2 * streams))
        carry = rowwise.Sinkhorn(square, *fixed_all(streams, rounds, float(eps)))
        return [
            Tensor(rowwise.Shift(first, tl.constexpr(float(eps))), length, streams),
            self.schedule.copy(Tensor(rowwise.Scale(second, tl.constexpr(2.0)), length, streams)),
            self.schedule.copy(Tensor(carry, length, streams**2, group=streams)),
        ]

    def rope_pairs(self, x: Tensor, cos_sin: Tensor, head_dim: int, backwards: bool = False) -> Tensor:
        assert x.width % head_dim == 0 and cos_sin.width <= head_dim
        x = self._operand(x, x.group % head_dim == 0)
        node = rowwise.RopePairs(
            x.node, self.schedule.read(cos_sin), *fixed_all(head_dim, cos_sin.width // 2, backwards)
        )
        return replace(x, node=node)

    def block_linear(self, x: Tensor, matrices: Sequence[PackedMatrix]) -> Tensor:
        first, count = matrices[0], len(matrices)
        assert x.width == count * first.columns and all(each.label == first.label for each in matrices)
        segment = self._tuning.segment(self._card, count * first.outputs, first.blocks, first.bits)
        staged = self.schedule.stage(
            replace(self._operand(x, False), width=first.columns), segment, Folds(count, first.columns)
        )
        whole, height = self._product(products.block_product, staged, matrices, x.length), first.parts[0].rows
        if height == first.outputs:
            return whole
        return self.concat([whole.columns(index * first.outputs, height) for index in range(count)])

    def _rounded(self, x: Tensor, kind: Minifloat, group: int, columns: int, transformed: bool) -> Tensor:
        """Written out at once: a rope around it would ask for its columns in another order."""
        x = self._operand(x, x.group == group)
        node = rowwise.Round(x.node, *fixed_all(columns, transformed, *kind))
        return self.schedule.copy(replace(x, node=node, group=group))

    def round_fp8(self, x: Tensor, columns: int) -> Tensor:
        return self._rounded(x, FP8, x.width, columns, transformed=False)

    def round_fp4(self, x: Tensor, head_dim: int) -> Tensor:
        assert head_dim == power_of_two(head_dim)
        return self._rounded(x, FP4, head_dim, head_dim, transformed=True)

    def _ring(self, cache: RingCache, rows: Rows[Tensor]) -> RingRows:
        runs, length = rows.runs, rows.cells.length
        assert isinstance(runs, Tensor), "rings need the rows' runs"
        node = rowwise.OwnRun(
            runs.node.at, runs.length.place, tl.constexpr(power_of_two(runs.length.capacity))
        )
        own = self._once(
            (runs, length), lambda: self.schedule.read(Tensor(node, length, len(Run._fields), torch.int32))
        )
        return RingRows(
            *cache[1:], own, self.schedule.read(rows.cells).at, *fixed_all(cache.spec.span, cache.spec.size)
        )

    def _pooled(self, cache: PooledCache, rows: Rows[Tensor]) -> pooled.PooledRows:
        where = (
            self.schedule.read(rows.slots).at,
            self.schedule.read(rows.kv_lens).at,
            self.schedule.read(rows.pages),
        )
        spec = cache.spec
        return pooled.PooledRows(*cache[1:], *where, *fixed_all(spec.width, spec.ratio, spec.reach))

    def pool(self, x: Tensor, ring: RingCache, rows: Rows[Tensor], ratio: int) -> Tensor:
        assert ring.spec.exact and ring.spec.span in (ratio, 2 * ratio)
        x, seen, room = self.schedule.stored(x), self._ring(ring, rows), power_of_two(ring.spec.span)
        out = Tensor.new(x.length, x.width // 2 * ratio // ring.spec.span)
        columns = min(max(POOLED_VALUES // room, 1), power_of_two(out.width))
        node = Pool(x.node, seen, *fixed_all(out.width, ratio, room))
        self.schedule.write_pieces(replace(out, node=node), out.node, columns)
        self.schedule.write(x, seen)
        return out

    def store_pooled(self, cache: PooledCache, x: Tensor, rows: Rows[Tensor]) -> None:
        ratio, lines = fixed_all(cache.spec.ratio, cache.spec.rows_a_page)
        group = rowwise.Group(self._cell(rows), ratio, lines)
        places = self._once(
            (rows.slots, rows.cells, rows.pages, ratio.value), lambda: self._indices(group, x)
        )
        self.schedule.write(x, Scatter(*cache[1:], places, lines))

    def _sharers(self, rows: int, blocks: int) -> int:
        """The programs that share a row's blocks of keys."""
        return max(1, min(blocks, 2 * self._card.processors // rows))

    def select(
        self, queries: Tensor, weights: Tensor, keys: PooledCache, rows: Rows[Tensor], count: int
    ) -> Tensor:
        length, most, seen = queries.length, _most_groups(keys, rows), self._pooled(keys, rows)
        scores, out = Tensor.new(length, most, torch.int32), Tensor.new(length, count, torch.int32)
        inputs = self.schedule.copy(queries, torch.float16).node, self._inlined(weights)
        constants = {
            "WANTED": count,
            "HEADS": weights.width,
            "HEAD_ROOM": power_of_two(max(weights.width, 16)),
        }
        constants["WIDTH_ROOM"] = power_of_two(max(keys.spec.width, 16))
        self.schedule.launch(
            pooled.score_groups,
            (*inputs, seen, scores.node, length.place),
            length,
            lambda rows: ((rows, self._sharers(rows, -(-most // KEYS))), constants),
            meter.for_each_group("select", keys.spec, rows),
        )
        options = {
            "WANTED": count,
            "CHUNK": min(power_of_two(max(most // 2, 64)), CHOICE_CHUNK),
            "num_warps": 16,
        }
        arguments = seen, scores.node, out.node, length.place
        self.schedule.launch(pooled.choose_groups, arguments, length, lambda rows: ((rows,), options))
        return out

    def latent_attention(
        self, queries: Tensor, sinks: Tensor, latent_kv: LatentKV, rows: Rows[Tensor], scale: float
    ) -> Tensor:
        length, heads, width = queries.length, sinks.width, queries.width // sinks.width
        halves = self.schedule.copy(queries, torch.float16).node
        latest = latent_kv.ring and self.schedule.copy(latent_kv.latest, torch.float16)
        ring = latent_kv.ring and self._ring(latent_kv.ring, rows)
        near = -(-latent_kv.ring.spec.span // KEYS) if latent_kv.ring else 0
        chosen = latent_kv.chosen.width if latent_kv.chosen else 0
        far = -(-(chosen or _most_groups(latent_kv.pooled, rows)) // KEYS) if latent_kv.pooled else 0
        tile, strip = HEAD_TILE, _tile(width, STRIP)
        constants = {"DIMS": _tile(width, SCORED_DIMS), "NEAR": near, "FAR": far > 0, "CHOSEN": chosen}
        tiles, keys = -(-heads // tile), length.capacity * (near + far) * KEYS
        layer = attention.Latent(
            Place.new(keys * tiles * tile),
            Place.new(keys, torch.int64),
            Place.new(length.capacity, torch.int32),
            length.place,
            near + far,
            *fixed_all(heads, tile, width, strip),
        )
        near_keys = latest and latest.node, ring
        far_keys = (
            latent_kv.pooled and self._pooled(latent_kv.pooled, rows),
            latent_kv.chosen and self.schedule.read(latent_kv.chosen),
        )
        self.schedule.launch(
            attention.score_latents,
            (layer, halves, *near_keys, *far_keys, float(scale)),
            length,
            lambda rows: (
                (rows, tiles, self._sharers(rows, near + far)),
                constants,
            ),
            meter.for_each_latent("latent attention", latent_kv, rows),
        )
        out, strips = Tensor.new(length, queries.width), -(-width // strip)
        self.schedule.launch(
            attention.sum_latents,
            (layer, latest and latest.node.at, sinks.node.at, out.node),
            length,
            lambda rows: ((rows, tiles, strips), {"STAGES": self._tuning.attention_stages}),
        )
        if ring:
            self.schedule.write(latest, ring)
        return out
