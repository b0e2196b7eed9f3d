"""The specification of `Ops`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.backends.reference.arrays import Floats, Ints, gated, log_softmax, stack
from forerun.backends.reference.experts import ExpertOps
from forerun.backends.reference.latent.ops import ReferenceLatentOps
from forerun.backends.reference.loop import ReferenceLoopOps
from forerun.backends.reference.rounding import quantized, rotated
from forerun.backends.reference.sampling import sample
from forerun.backends.reference.storage import PagedCache, RecurrentCache
from forerun.contracts.batch import PAGE, Delta, Rows, Run, drafts_on
from forerun.contracts.ops import SILU, Activation
from forerun.contracts.state import State
from forerun.weights.stored import StoredTensor


@dataclass
class Weights:
    stored: tuple[StoredTensor, ...]
    parts: list[Floats] = field(default_factory=list)
    """Dequantized by `load`."""


def _paths(rows: Rows[Any], count: int) -> list[int]:
    return [0] * count if isinstance(rows.paths, tuple) else rows.paths.tolist()


def _lineage(number: int, path: int) -> list[int]:
    """The cells, or the rows of a run, that lead to the one with this `number` and `path`, and itself."""
    first_draft = number + 1 - path.bit_length()
    return [*range(first_draft), *(first_draft + draft for draft in drafts_on(path))]


class ReferenceOps(ExpertOps, ReferenceLatentOps, ReferenceLoopOps):
    """`contracts.ops.Ops` on NumPy arrays, computed at once."""

    def embed(self, table: Weights, ids: Ints) -> Floats:
        [weights] = table.parts
        return self.take(weights, ids)

    def take(self, x: NDArray[Any], rows: Ints) -> NDArray[Any]:
        if np.any(rows < 0):
            raise IndexError("rows are never counted from the end")
        return x[rows]

    gather = take

    def scatter(self, buffer: Floats, x: Floats, rows: Ints | None = None) -> None:
        buffer[slice(len(x)) if rows is None else rows] = x

    def concat(self, parts: Sequence[Floats]) -> Floats:
        return np.concatenate(parts, axis=1)

    def pick(self, x: Floats, columns: Ints) -> Floats:
        return np.ascontiguousarray(x[:, columns])

    def add(self, x: Floats, y: Floats) -> Floats:
        return x + y

    def multiply(self, x: Floats, y: Floats) -> Floats:
        return x * y

    def residual(self, x: Floats, branch: Floats, scale: Floats | None = None) -> Floats:
        total = self.add(x, branch)
        return total if scale is None else self.multiply(total, scale)

    def scale(self, x: Floats, factor: float) -> Floats:
        return x * np.float32(factor)

    def clip(self, x: Floats, low: float, high: float) -> Floats:
        return np.clip(x, np.float32(low), np.float32(high))

    def mix(self, x: Floats, weights: Floats, parts: int) -> Floats:
        pairs = zip(np.broadcast_to(weights, (len(x), weights.shape[-1])), x, strict=True)
        mixed = ((w.reshape(-1, parts, 1) * row.reshape(parts, -1)).sum(axis=1) for w, row in pairs)
        return stack(mixed, weights.shape[-1] // parts * (x.shape[1] // parts))

    def sigmoid(self, x: Floats) -> Floats:
        with np.errstate(over="ignore"):  # an infinite denominator gives the right limit
            return stack((1 / (1 + np.exp(-row)) for row in x), x.shape[1])

    def tanh(self, x: Floats) -> Floats:
        return stack(map(np.tanh, x), x.shape[1])

    def gelu(self, x: Floats) -> Floats:
        return stack(
            (np.array([v * math.erfc(-v / math.sqrt(2)) / 2 for v in row.tolist()]) for row in x), x.shape[1]
        )

    def center(self, x: Floats) -> Floats:
        return stack((row - row.mean(dtype=np.float64) for row in x), x.shape[1])

    def rms_norm(self, x: Floats, weight: Floats, eps: float) -> Floats:
        def normalise(row: Floats) -> NDArray[Any]:
            runs = row.reshape(-1, len(weight)).astype(np.float64)
            return np.ravel(runs / np.sqrt(np.mean(runs * runs, axis=1, keepdims=True) + eps) * weight)

        return stack(map(normalise, x), x.shape[1])

    def linear(self, x: Floats, matrix: Weights, residual: Floats | None = None) -> Floats:
        [y] = self.linears(x, matrix)
        return y if residual is None else y + residual

    def linears(self, x: Floats, matrix: Weights) -> Sequence[Floats]:
        return [stack((part @ row.copy() for row in x), len(part)) for part in matrix.parts]

    def glu(self, gate: Floats, up: Floats, activation: Activation = SILU) -> Floats:
        return stack((gated(*pair, activation) for pair in zip(gate, up, strict=True)), gate.shape[1])

    def rope(self, x: Floats, cos_sin: Floats, head_dim: int) -> Floats:
        n = cos_sin.shape[1] // 2
        cos, sin = cos_sin[:, None, :n], cos_sin[:, None, n:]
        heads = x.reshape(len(x), x.shape[1] // head_dim, head_dim)
        a, b, rest = heads[..., :n], heads[..., n : 2 * n], heads[..., 2 * n :]
        return np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=2).reshape(x.shape)

    def store(self, cache: PagedCache, keys: Floats, values: Floats, rows: Rows[Ints]) -> None:
        where = rows.pages[rows.slots, rows.cells // PAGE], rows.cells % PAGE
        shape = (len(keys), *cache.keys.shape[2:])
        parts = zip((cache.keys, cache.values), (keys, values), cache.spec.codings, strict=True)
        for cells, x, (bits, rotation) in parts:
            cells[where] = quantized(rotated(x, rotation), bits).reshape(shape)

    def attention(
        self,
        queries: Floats,
        cache: PagedCache,
        rows: Rows[Ints],
        scale: float,
        window: int = 0,
        sinks: Floats | None = None,
        softcap: float = 0,
    ) -> Floats:
        heads, head_dim = cache.keys.shape[2:]

        def attend(query: Floats, slot: int, cell: int, kv_len: int, path: int) -> NDArray[Any]:
            cells = np.array(_lineage(cell, path)) if path else np.arange(kv_len)
            if window:
                cells = cells[max(0, (kv_len if path else cell + 1) - window) :]
            if not len(cells):
                return np.zeros_like(query)
            where = rows.pages[slot, cells // PAGE], cells % PAGE
            keys, values = cache.keys[where], cache.values[where]  # [cells, heads, head_dim]
            groups = query.reshape(heads, -1, head_dim).copy()
            scores = groups @ keys.transpose(1, 2, 0) * scale  # [heads, group, cells]
            if softcap:
                scores = softcap * np.tanh(scores / softcap)
            if sinks is not None:
                scores = np.concatenate([scores, sinks.reshape(heads, -1, 1)], axis=2)
            return np.ravel(np.exp(log_softmax(scores))[..., : len(cells)] @ values.transpose(1, 0, 2))

        paths, (of_keys, of_values) = _paths(rows, len(queries)), cache.spec.codings
        attended = map(
            attend, rotated(queries, of_keys.rotation), rows.slots, rows.cells, rows.kv_lens, paths
        )
        return rotated(stack(attended, queries.shape[1]), of_values.rotation)

    def keep_path(self, state: State, rows: Rows[Any], ends: Ints) -> None:
        for end in ends[ends >= 0]:
            slot, path = rows.slots[end], int(rows.paths[end])
            first, drafts = rows.cells[end] + 1 - path.bit_length(), drafts_on(path)
            sources, targets = (
                (rows.pages[slot, cells // PAGE], cells % PAGE)
                for cells in (first + np.array(drafts, int), first + np.arange(len(drafts)))
            )
            for cache in state.caches if path else ():
                if isinstance(cache, PagedCache):
                    cache.keys[targets], cache.values[targets] = cache.keys[sources], cache.values[sources]
                elif isinstance(cache, RecurrentCache):
                    cache.keep(Run._make(rows.runs[slot]).log, drafts)

    def convolve(
        self, x: Floats, weights: Floats, cache: RecurrentCache, rows: Rows[Any]
    ) -> Sequence[Floats]:
        past, out, paths = len(weights) - 1, np.zeros_like(x), _paths(rows, len(x))
        for run in map(Run._make, rows.runs):
            before = cache.inputs[run.source] if run.source >= 0 else np.zeros_like(cache.inputs[0])
            kept = cache.input_logs.get(run.log, x)[: run.kept]
            inputs = np.concatenate([before, kept, x[run.first : run.first + run.rows]])[run.kept :]
            for row in range(run.rows):
                taps = _lineage(past + row, paths[run.first + row])[-len(weights) :]
                out[run.first + row] = (inputs[taps] * weights).sum(axis=0)
            cache.inputs[run.target] = inputs[run.sure : run.sure + past]
            cache.input_logs[run.log] = inputs[past + run.sure :][: cache.recurrence.depth]
        return np.split(self.glu(out, np.ones_like(out)), np.cumsum(cache.spec.widths[:2]), axis=1)

    def decay(self, x: Floats, rates: Floats) -> Floats:
        return stack((np.exp(rates * np.logaddexp(0, row.astype(np.float64))) for row in x), x.shape[1])

    def delta_rule(self, inputs: Delta[Floats], cache: RecurrentCache, rows: Rows[Any]) -> Floats:
        spec, (_, _, depth, entries), out = cache.spec, cache.recurrence, np.zeros_like(inputs.values)
        heads, paths = np.arange(spec.value_heads), _paths(rows, len(out))
        key_heads = heads % spec.key_heads if spec.tiled else heads // (spec.value_heads // spec.key_heads)

        def updated(matrices: Floats, decay: Floats, k: Floats, u: Floats) -> Floats:
            return decay * matrices + k * u

        for run in map(Run._make, rows.runs):
            matrices = cache.matrices[run.source] if run.source >= 0 else np.zeros_like(cache.matrices[0])
            for entry in (cache.matrix_logs[run.log][number] for number in range(run.kept)):
                matrices = updated(matrices, *entry) if entries == "journal" else entry.astype(np.float32)
            cache.matrices[run.target] = matrices
            log: list[Any] = []
            after: dict[int, Floats] = {}  # the matrices after each draft
            for row in range(run.first, run.first + run.rows):
                if paths[row]:
                    matrices = after.get([-1, *drafts_on(paths[row])][-2], cache.matrices[run.target])
                # Everything is [value heads, key_dim or 1, value_dim or 1].
                q, k = (part[row].reshape(-1, spec.key_dim, 1)[key_heads] for part in inputs[:2])
                v, decay, strength = (part[row].reshape(spec.value_heads, 1, -1) for part in inputs[2:])
                u = strength * (v - decay * (k * matrices).sum(axis=1, keepdims=True))
                matrices = updated(matrices, decay, k, u)
                out[row] = (q * matrices).sum(axis=1).ravel()
                if row < run.first + run.sure:
                    cache.matrices[run.target] = matrices
                else:
                    after[len(log)] = matrices
                    checkpoint = matrices.astype(np.float16 if entries == "f16" else np.float32)
                    log.append((decay, k, u) if entries == "journal" else checkpoint)
            cache.matrix_logs[run.log] = log[:depth]
        return out

    sample = staticmethod(sample)
