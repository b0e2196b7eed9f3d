"""The ops of dense models, as an MLX graph. Nothing is computed until the program asks for it."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from forerun.backends.common import pytree
from forerun.backends.metal import sampling
from forerun.backends.metal.arrays import (
    Host,
    Tensor,
    bands,
    device,
    gather,
    join_rows,
    silu,
    softplus,
    split_rows,
    within,
)
from forerun.backends.metal.storage import Buffer, KeyValueLayer, Layer, RecurrentLayer
from forerun.backends.metal.weights import Part
from forerun.contracts.batch import PAGE, Delta, Drawn, Draws, Rows, Run
from forerun.contracts.ops import SILU, Activation


def runs_of(rows: Rows[Any]) -> list[Run]:
    return [*map(Run._make, np.asarray(rows.runs).tolist())]


def _places(pages: Host, slots: Any, cells: Host) -> Host:
    return np.asarray(pages[slots, cells // PAGE] * PAGE + cells % PAGE)


def _attend(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    mask: mx.array | None,
    scale: float,
    sinks: mx.array | None,
    softcap: float,
) -> mx.array:
    """All three are `[1, heads, rows or cells, head_dim]`. MLX's own kernel has no soft cap."""
    if not softcap:
        return mx.fast.scaled_dot_product_attention(
            queries, keys, values, scale=scale, mask=mask, sinks=sinks
        )
    keys, values = (mx.repeat(x, queries.shape[1] // x.shape[1], axis=1) for x in (keys, values))
    scores = softcap * mx.tanh(queries @ keys.swapaxes(2, 3) * (scale / softcap))
    if mask is not None:
        scores = mx.where(mask, scores, -np.inf)
    if sinks is not None:
        scores = mx.concatenate(
            [scores, mx.broadcast_to(sinks[:, None, None], (*scores.shape[:3], 1))], axis=3
        )
    return mx.softmax(scores, axis=3, precise=True)[..., : keys.shape[2]] @ values


class Graph:
    def __init__(self) -> None:
        self.changed: dict[Layer, None] = {}
        """The layers that have writes pending, in order."""

    def evaluate(self, results: Any) -> None:
        """Compute these, and every pending write."""
        wanted = [leaf for leaf in pytree.leaves(results) if isinstance(leaf, mx.array)]
        mx.eval(wanted, [layer.arrays() for layer in self.changed])
        self.changed.clear()

    def embed(self, table: Sequence[Part], ids: Tensor) -> mx.array:
        [part] = table
        return part.rows(device(ids)) if len(ids) else mx.zeros((0, part.stored.columns))

    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        return x[rows] if isinstance(x, np.ndarray) and isinstance(rows, np.ndarray) else gather(x, rows)

    def gather(self, buffer: Buffer, rows: Tensor) -> mx.array:
        return gather(buffer.rows, rows)

    def scatter(self, buffer: Buffer, x: Tensor, rows: Tensor | None = None) -> None:
        if len(x):
            buffer.rows[slice(len(x)) if rows is None else device(rows)] = device(x)
            self.changed[buffer] = None

    def concat(self, parts: Sequence[Tensor]) -> mx.array:
        return mx.concatenate([*map(device, parts)], axis=1)

    def pick(self, x: Tensor, columns: Tensor) -> mx.array:
        return mx.take(device(x), device(columns), axis=1) if len(x) else mx.zeros((0, len(columns)))

    def add(self, x: Tensor, y: Tensor) -> mx.array:
        return device(x) + device(y)

    def multiply(self, x: Tensor, y: Tensor) -> mx.array:
        return device(x) * device(y)

    def residual(self, x: Tensor, branch: Tensor, scale: Tensor | None = None) -> mx.array:
        total = self.add(x, branch)
        return total if scale is None else self.multiply(total, scale)

    def scale(self, x: Tensor, factor: float) -> mx.array:
        return device(x) * factor

    def clip(self, x: Tensor, low: float, high: float) -> mx.array:
        return mx.clip(device(x), low, high)

    def mix(self, x: Tensor, weights: Tensor, parts: int) -> mx.array:
        by_row = split_rows(weights if weights.ndim > 1 else weights[None], parts)
        return (by_row @ split_rows(x, x.shape[1] // parts)).flatten(1)

    def sigmoid(self, x: Tensor) -> mx.array:
        return mx.sigmoid(device(x))

    def tanh(self, x: Tensor) -> mx.array:
        return mx.tanh(device(x))

    def gelu(self, x: Tensor) -> mx.array:
        return device(x) * (1 + mx.erf(device(x) * 0.5**0.5)) / 2

    def center(self, x: Tensor) -> mx.array:
        return device(x) - device(x).mean(axis=1, keepdims=True)

    def rms_norm(self, x: Tensor, weight: mx.array, eps: float) -> mx.array:
        return mx.fast.rms_norm(split_rows(x, len(weight)), weight, eps).flatten(1) if len(x) else device(x)

    def linear(self, x: Tensor, matrix: Sequence[Part], residual: Tensor | None = None) -> mx.array:
        [product] = self.linears(x, matrix)
        return product if residual is None else product + device(residual)

    def linears(self, x: Tensor, matrix: Sequence[Part]) -> Sequence[mx.array]:
        return [part.times(device(x)) if len(x) else mx.zeros((0, part.stored.rows)) for part in matrix]

    def glu(self, gate: Tensor, up: Tensor, activation: Activation = SILU) -> mx.array:
        gate, up = device(gate), device(up)
        if limit := activation.limit:
            gate, up = mx.minimum(gate, limit), mx.clip(up, -limit, limit)
        if activation.is_silu:
            return silu(gate) * up
        logits = gate * (activation.slope + activation.cubic * gate * gate)
        return gate * mx.sigmoid(logits) * (up + activation.shift)

    def rope(self, x: Tensor, cos_sin: Tensor, head_dim: int) -> mx.array:
        heads, n = split_rows(x, head_dim), cos_sin.shape[1] // 2
        cos, sin = mx.split(device(cos_sin)[:, None], 2, axis=2)
        first, second = heads[..., :n], heads[..., n : 2 * n]
        turned = [first * cos - second * sin, second * cos + first * sin, heads[..., 2 * n :]]
        return mx.concatenate(turned, axis=2).flatten(1)

    def store(self, cache: KeyValueLayer, keys: Tensor, values: Tensor, rows: Rows[Any]) -> None:
        places = _places(rows.pages, np.asarray(rows.slots), np.asarray(rows.cells))
        cache.keys.write(places, device(keys))
        cache.values.write(places, device(values))
        self.changed[cache] = None

    def attention(
        self,
        queries: Tensor,
        cache: KeyValueLayer,
        rows: Rows[Any],
        scale: float,
        window: int = 0,
        sinks: mx.array | None = None,
        softcap: float = 0,
    ) -> mx.array:
        def by_head(x: Tensor) -> mx.array:
            """`[1, heads, rows, head_dim]`"""
            return split_rows(x, cache.spec.head_dim).swapaxes(0, 1)[None]

        slots, cells, ends = map(np.asarray, (rows.slots, rows.cells, rows.kv_lens))
        starts, results = np.maximum(cells + 1 - window, 0) if window else np.zeros_like(cells), []
        for band in bands(slots):
            seen = np.arange(starts[band].min(), ends[band].max(), dtype=np.int32)
            if not len(seen):
                results.append(mx.zeros_like(device(queries[band])))
                continue
            places, visible = (
                _places(rows.pages, slots[band.start], seen),
                within(seen, starts[band], ends[band]),
            )
            keys, values = (by_head(part.read(places)) for part in cache.pages)
            mask = None if visible.all() else device(visible)
            heads = _attend(by_head(queries[band]), keys, values, mask, scale, sinks, softcap)
            attended, sees_any = heads[0].swapaxes(0, 1).flatten(1), (starts < ends)[band, None]
            results.append(attended if sees_any.all() else mx.where(device(sees_any), attended, 0.0))
        return join_rows(results, queries.shape[1])

    def convolve(
        self, x: Tensor, weights: mx.array, cache: RecurrentLayer, rows: Rows[Any]
    ) -> Sequence[mx.array]:
        past, results = len(weights) - 1, []
        for run in runs_of(rows):
            kept = [cache.input_logs[run.log][: run.kept]] if run.kept else []
            own = device(x[run.first : run.first + run.rows])
            inputs = mx.concatenate([cache.inputs[run.source], *kept, own])[run.kept :]
            if run.rows:
                taps = [inputs[tap : tap + run.rows] * weights[tap] for tap in range(past + 1)]
                results.append(sum(taps[1:], taps[0]))
            later = np.arange(run.sure, past + run.rows, dtype=np.int32)
            cache.inputs[run.target] = gather(inputs, later[:past])
            cache.input_logs[run.log] = gather(inputs, later[past:][: cache.recurrence.depth])
        self.changed[cache] = None
        keys = cache.spec.widths[0]
        return [*mx.split(silu(join_rows(results, x.shape[1])), [keys, 2 * keys], axis=1)]

    def decay(self, x: Tensor, rates: mx.array) -> mx.array:
        return mx.exp(rates * softplus(device(x)))

    def delta_rule(self, inputs: Delta[Tensor], cache: RecurrentLayer, rows: Rows[Any]) -> mx.array:
        spec, entries, results = cache.spec, cache.recurrence.entries, []
        heads = np.arange(spec.value_heads, dtype=np.int32)
        shared = device(heads % spec.key_heads if spec.tiled else heads * spec.key_heads // spec.value_heads)
        # Within a row, all are [value heads, 1, key_dim or value_dim or 1].
        queries, keys = (split_rows(part, spec.key_dim)[:, :, None] for part in inputs[:2])
        values = split_rows(inputs.values, spec.value_dim)[:, :, None]
        decays, strengths = (device(part)[:, :, None, None] for part in inputs[3:])

        def updated(matrices: mx.array, decay: mx.array, key: mx.array, change: mx.array) -> mx.array:
            return decay * matrices + key.swapaxes(1, 2) * change

        for run in runs_of(rows):
            matrices = cache.matrices[run.source]
            log: list[Any] = []
            for entry in cache.matrix_logs[run.log][: run.kept] if run.kept else ():
                matrices = updated(matrices, *entry) if entries == "journal" else entry.astype(mx.float32)
            lasting = matrices
            for number, row in enumerate(range(run.first, run.first + run.rows)):
                key, decay = gather(keys[row], shared), decays[row]
                change = strengths[row] * (values[row] - decay * (key @ matrices))
                matrices = updated(matrices, decay, key, change)
                results.append(gather(queries[row], shared) @ matrices)
                if number < run.sure:
                    lasting = matrices
                elif len(log) < cache.recurrence.depth:
                    checkpoint = matrices.astype(mx.float16) if entries == "f16" else matrices
                    log.append((decay, key, change) if entries == "journal" else checkpoint)
            cache.matrices[run.target], cache.matrix_logs[run.log] = lasting, log
        self.changed[cache] = None
        return join_rows(results, inputs.values.shape[1])

    def sample(self, logits: Tensor, draws: Draws[Any], ids: Host | None = None) -> Drawn[Any]:
        return sampling.sample(device(logits), Draws._make(map(np.asarray, draws)), ids)
