"""`Backend` on NumPy. It is slow, and keeps everything in F32.

Whatever sums or calls a library function does so for one row at a time, because neither BLAS nor NumPy's
vector loops promise a row the same bits in a batch of another size.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from forerun.backends.common import pytree
from forerun.backends.reference.experts import Bank, Floats, Ints, log_softmax, stack
from forerun.backends.reference.latent import PooledCache, ReferenceLatent, RingCache
from forerun.contracts.batch import MAX_TOP_LOGPROBS, PAGE, Delta, Drawn, Draws, Rows, Run
from forerun.contracts.extras import EVERYTHING
from forerun.contracts.ops import (
    NO_RECURRENCE,
    KeyValues,
    Ops,
    Pooled,
    Program,
    Recurrence,
    Recurrent,
    Ring,
    StateSpec,
)
from forerun.contracts.profile import OpCost, Timing, Watch, cells_read
from forerun.contracts.progress import Progress
from forerun.contracts.sampling import gumbel
from forerun.weights.stored import StoredTensor


@dataclass
class _Matrix:
    stored: tuple[StoredTensor, ...]
    parts: list[Floats] = field(default_factory=list)
    """Dequantized by `load`."""


@dataclass(frozen=True)
class _Cache:
    keys: Floats
    """`[pages, PAGE, heads, head_dim]`, as are the values."""
    values: Floats


@dataclass(frozen=True)
class _Memory:
    """A recurrent layer's storage. A log is the list of what each draft row left."""

    spec: Recurrent
    recurrence: Recurrence
    inputs: Floats
    """`[states, taps - 1, columns]`"""
    matrices: Floats
    """`[states, value heads, key_dim, value_dim]`"""
    input_logs: dict[int, Floats] = field(default_factory=dict)
    matrix_logs: dict[int, list[Any]] = field(default_factory=dict)

    @classmethod
    def new(cls, spec: Recurrent, recurrence: Recurrence) -> "_Memory":
        shapes = (spec.taps - 1, sum(spec.widths)), (spec.value_heads, spec.key_dim, spec.value_dim)
        inputs, matrices = (np.zeros((recurrence.states, *shape), np.float32) for shape in shapes)
        return cls(spec, recurrence, inputs, matrices)


def _fill(parts: Sequence[Floats], data: bytes) -> None:
    values = np.frombuffer(data, np.float32)
    for part in parts:
        part[...], values = values[: part.size].reshape(part.shape), values[part.size :]


@dataclass(frozen=True)
class _State:
    caches: Sequence[object]

    def copy_page(self, source: int, target: int) -> None:
        self.write_page(target, self.read_page(source))

    def read_page(self, page: int) -> bytes:
        return b"".join(part.tobytes() for part in self._page(page))

    def write_page(self, page: int, data: bytes) -> None:
        _fill(self._page(page), data)

    def read_recurrent(self, state: int) -> bytes:
        return b"".join(part.tobytes() for part in self._recurrent(state))

    def write_recurrent(self, state: int, data: bytes) -> None:
        _fill(self._recurrent(state), data)

    def _page(self, page: int) -> list[Floats]:
        pooled = [cache.rows[page] for cache in self.caches if isinstance(cache, PooledCache)]
        return pooled + [
            part[page] for c in self.caches if isinstance(c, _Cache) for part in (c.keys, c.values)
        ]

    def _recurrent(self, state: int) -> list[Floats]:
        rings = [cache.rows[state] for cache in self.caches if isinstance(cache, RingCache)]
        return rings + [
            part[state] for c in self.caches if isinstance(c, _Memory) for part in (c.inputs, c.matrices)
        ]


class ReferenceOps(ReferenceLatent):
    """`contracts.ops.Ops` on NumPy arrays, computed at once."""

    def embed(self, table: _Matrix, ids: Ints) -> Floats:
        [weights] = table.parts
        return self.take(weights, ids)

    def take(self, x: NDArray[Any], rows: Ints) -> NDArray[Any]:
        if np.any(rows < 0):
            raise IndexError("rows are never counted from the end")
        return x[rows]

    def concat(self, parts: Sequence[Floats]) -> Floats:
        return np.concatenate(parts, axis=1)

    def add(self, x: Floats, y: Floats) -> Floats:
        return x + y

    def multiply(self, x: Floats, y: Floats) -> Floats:
        return x * y

    def sigmoid(self, x: Floats) -> Floats:
        with np.errstate(over="ignore"):  # an infinite denominator gives the right limit
            return stack((1 / (1 + np.exp(-row)) for row in x), x.shape[1])

    def tanh(self, x: Floats) -> Floats:
        return stack(map(np.tanh, x), x.shape[1])

    def rms_norm(self, x: Floats, weight: Floats, eps: float) -> Floats:
        def normalise(row: Floats) -> NDArray[Any]:
            runs = row.reshape(-1, len(weight)).astype(np.float64)
            return np.ravel(runs / np.sqrt(np.mean(runs * runs, axis=1, keepdims=True) + eps) * weight)

        return stack(map(normalise, x), x.shape[1])

    def linear(self, x: Floats, matrix: _Matrix, residual: Floats | None = None) -> Floats:
        [y] = self.linears(x, matrix)
        return y if residual is None else y + residual

    def linears(self, x: Floats, matrix: _Matrix) -> Sequence[Floats]:
        return [stack((part @ row.copy() for row in x), len(part)) for part in matrix.parts]

    def swiglu(self, gate: Floats, up: Floats) -> Floats:
        with np.errstate(over="ignore"):  # an infinite denominator gives the right limit
            return stack((row / (1 + np.exp(-row)) for row in gate), gate.shape[1]) * up

    def rope(self, x: Floats, cos_sin: Floats, head_dim: int) -> Floats:
        n = cos_sin.shape[1] // 2
        cos, sin = cos_sin[:, None, :n], cos_sin[:, None, n:]
        heads = x.reshape(len(x), x.shape[1] // head_dim, head_dim)
        a, b, rest = heads[..., :n], heads[..., n : 2 * n], heads[..., 2 * n :]
        return np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=2).reshape(x.shape)

    def store(self, cache: _Cache, keys: Floats, values: Floats, rows: Rows[Ints]) -> None:
        where = rows.pages[rows.slots, rows.cells // PAGE], rows.cells % PAGE
        shape = (len(keys), *cache.keys.shape[2:])
        cache.keys[where] = keys.reshape(shape)
        cache.values[where] = values.reshape(shape)

    def attention(
        self, queries: Floats, cache: _Cache, rows: Rows[Ints], scale: float, window: int = 0
    ) -> Floats:
        heads, head_dim = cache.keys.shape[2:]

        def attend(query: Floats, slot: int, cell: int, kv_len: int) -> NDArray[Any]:
            cells = np.arange(max(0, cell + 1 - window) if window else 0, kv_len)
            if not len(cells):
                return np.zeros_like(query)
            where = rows.pages[slot, cells // PAGE], cells % PAGE
            keys, values = cache.keys[where], cache.values[where]  # [cells, heads, head_dim]
            groups = query.reshape(heads, -1, head_dim).copy()
            scores = groups @ keys.transpose(1, 2, 0) * scale  # [heads, group, cells]
            return np.ravel(np.exp(log_softmax(scores)) @ values.transpose(1, 0, 2))

        return stack(map(attend, queries, rows.slots, rows.cells, rows.kv_lens), queries.shape[1])

    def convolve(self, x: Floats, weights: Floats, cache: _Memory, rows: Rows[Any]) -> Sequence[Floats]:
        past, out = len(weights) - 1, np.zeros_like(x)
        for run in map(Run._make, rows.runs):
            before = cache.inputs[run.source] if run.source >= 0 else np.zeros_like(cache.inputs[0])
            kept = cache.input_logs.get(run.log, x)[: run.kept]
            inputs = np.concatenate([before, kept, x[run.first : run.first + run.rows]])[run.kept :]
            for row in range(run.rows):
                out[run.first + row] = (inputs[row : row + past + 1] * weights).sum(axis=0)
            cache.inputs[run.target] = inputs[run.sure : run.sure + past]
            cache.input_logs[run.log] = inputs[past + run.sure :][: cache.recurrence.depth]
        return np.split(self.swiglu(out, np.ones_like(out)), np.cumsum(cache.spec.widths[:2]), axis=1)

    def decay(self, x: Floats, rates: Floats) -> Floats:
        return stack((np.exp(rates * np.logaddexp(0, row.astype(np.float64))) for row in x), x.shape[1])

    def delta_rule(self, inputs: Delta[Floats], cache: _Memory, rows: Rows[Any]) -> Floats:
        spec, (_, _, depth, entries), out = cache.spec, cache.recurrence, np.zeros_like(inputs.values)
        heads = np.arange(spec.value_heads)
        key_heads = heads % spec.key_heads if spec.tiled else heads // (spec.value_heads // spec.key_heads)

        def updated(matrices: Floats, decay: Floats, k: Floats, u: Floats) -> Floats:
            return decay * matrices + k * u

        for run in map(Run._make, rows.runs):
            matrices = cache.matrices[run.source] if run.source >= 0 else np.zeros_like(cache.matrices[0])
            for entry in (cache.matrix_logs[run.log][number] for number in range(run.kept)):
                matrices = updated(matrices, *entry) if entries == "journal" else entry.astype(np.float32)
            cache.matrices[run.target], log = matrices, []
            for row in range(run.first, run.first + run.rows):
                # Everything is [value heads, key_dim or 1, value_dim or 1].
                q, k = (part[row].reshape(-1, spec.key_dim, 1)[key_heads] for part in inputs[:2])
                v, decay, strength = (part[row].reshape(spec.value_heads, 1, -1) for part in inputs[2:])
                u = strength * (v - decay * (k * matrices).sum(axis=1, keepdims=True))
                matrices = updated(matrices, decay, k, u)
                out[row] = (q * matrices).sum(axis=1).ravel()
                if row < run.first + run.sure:
                    cache.matrices[run.target] = matrices
                else:
                    checkpoint = matrices.astype(np.float16 if entries == "f16" else np.float32)
                    log.append((decay, k, u) if entries == "journal" else checkpoint)
            cache.matrix_logs[run.log] = log[:depth]
        return out

    def sample(self, logits: Floats, draws: Draws[Any], ids: Ints | None = None) -> Drawn[Any]:
        count = len(draws.keys)
        tokens = np.arange(logits.shape[1], dtype=np.int32) if ids is None else ids
        drawn: Drawn[Any] = Drawn(
            np.zeros(count, np.int32),
            np.zeros((count, 1 + MAX_TOP_LOGPROBS), np.float32),
            np.zeros((count, MAX_TOP_LOGPROBS), np.int32),
        )
        for row in range(count):
            temperature, top_p, min_p, *penalties = draws.shaping[row]
            top_k, alternatives = draws.counts[row]
            start, reply, end = draws.spans[row]
            given = np.where(np.isnan(logits[row]), np.float32(-np.inf), logits[row])

            with np.errstate(over="ignore"):
                path = draws.history[start:end]
                scores = _penalise(given, tokens, path, path[reply - start :], *penalties)
                if len(mask := draws.allowed[slice(*draws.masks[row])]):
                    allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))
                    finite = np.maximum(scores, np.float32(-1e30))  # so that an allowed token always wins
                    scores = np.where(np.isin(tokens, allowed), finite, np.float32(-np.inf))
                if temperature > 0:
                    scores = scores / temperature
                    kept = _filter(scores, top_k, top_p, min_p)
                    column = kept[np.argmax(scores[kept] + gumbel(draws.keys[row], tokens[kept]))]
                else:
                    column = np.argmax(scores)
            drawn.tokens[row] = tokens[column]

            if alternatives >= 0:
                best = np.argsort(-given, kind="stable")[:alternatives]
                drawn.logprobs[row, : 1 + len(best)] = log_softmax(given)[[column, *best]]
                drawn.top[row, : len(best)] = tokens[best]
        return drawn


def _penalise(
    logits: Floats, tokens: Ints, path: Ints, reply: Ints, repeat: float, frequency: float, presence: float
) -> Floats:
    """`tokens` names each column. The path may hold tokens that have none."""
    logits = np.where(np.isin(tokens, path), np.where(logits > 0, logits / repeat, logits * repeat), logits)
    for token, times in zip(*np.unique(reply, return_counts=True), strict=True):
        logits[tokens == token] -= np.float32(times) * frequency + presence
    return logits


def _filter(scores: Floats, top_k: int, top_p: float, min_p: float) -> NDArray[np.intp]:
    """The columns that survive, in ascending order. The best always does."""
    kept = np.argsort(-scores, kind="stable")[: top_k or None]
    shares = np.exp(log_softmax(scores[kept]))
    last = min(int(np.searchsorted(np.cumsum(shares), top_p)), len(kept) - 1) if top_p < 1 else -1
    return np.sort(kept[(scores[kept] >= scores[kept[last]]) & (shares >= min_p * shares[0])])


def _bytes_read(op: str, *arguments: Any, **named: Any) -> int:
    match op, arguments:
        case (("linear" | "linears"), (x, matrix, *_)) if len(x):
            return sum(part.nbytes for part in matrix.parts)
        case "block_linear", (x, matrices) if len(x):
            return sum(matrix.parts[0].nbytes for matrix in matrices)
        case "experts", (_, bank, choice, *_):
            size = sum(part.nbytes for part in (*bank.inputs.parts, *bank.down.parts))
            return int(size // bank.experts * len(np.unique(choice.experts)))
        case "attention", (_, cache, rows, *rest):
            window = rest[1] if len(rest) > 1 else named.get("window", 0)
            return int(2 * cache.keys[0, 0].nbytes * cells_read(rows.slots, rows.cells, rows.kv_lens, window))
        case "convolve", (_, _, cache, rows):
            return int(len(rows.runs) * cache.inputs[0].nbytes)
        case "delta_rule", (_, cache, rows):
            return int(len(rows.runs) * cache.matrices[0].nbytes)
    return 0


class _TimedOps:
    """`ReferenceOps`, noting what each call costs."""

    def __init__(self) -> None:
        self.costs: list[OpCost] = []

    def __getattr__(self, op: str) -> Callable[..., Any]:
        def timed(*arguments: Any, **named: Any) -> Any:
            started = time.perf_counter()
            result = getattr(ReferenceOps(), op)(*arguments, **named)
            self.costs.append(OpCost(op, time.perf_counter() - started, _bytes_read(op, *arguments, **named)))
            return result

        return timed


class ReferenceBackend:
    """A `contracts.ops.Backend` that holds weights dequantized, and runs a step anew at each call."""

    name = "reference"
    extras = EVERYTHING

    def __init__(self) -> None:
        self._matrices: list[_Matrix] = []
        self._watch: Watch | None = None

    def describe(self) -> str:
        return "NumPy reference, F32"

    def matrix(self, *parts: StoredTensor) -> _Matrix:
        if len({part.columns for part in parts}) != 1:
            raise ValueError("a matrix needs at least one part, and its parts must have the same columns")
        self._matrices.append(_Matrix(parts))
        return self._matrices[-1]

    def bank(self, gate: StoredTensor, up: StoredTensor, down: StoredTensor) -> Bank:
        return Bank(gate.shape[0], self.matrix(gate, up), self.matrix(down))

    def constant(self, values: Floats | Ints) -> NDArray[Any]:
        return values.copy()

    def weight_bytes(self) -> int:
        return sum(4 * part.rows * part.columns for matrix in self._matrices for part in matrix.stored)

    def page_bytes(self, spec: StateSpec) -> int:
        pooled = sum(4 * layer.rows_a_page * layer.width for layer in spec if isinstance(layer, Pooled))
        return pooled + sum(
            2 * 4 * PAGE * layer.heads * layer.head_dim for layer in spec if isinstance(layer, KeyValues)
        )

    def recurrent_bytes(self, spec: StateSpec, recurrence: Recurrence) -> int:
        """Roughly: journals count as nothing, and checkpoints as whole states."""
        layers = [_Memory.new(layer, Recurrence(1)) for layer in spec if isinstance(layer, Recurrent)]
        size = sum(layer.inputs.nbytes + layer.matrices.nbytes for layer in layers)
        rings = sum(4 * layer.size * layer.width for layer in spec if isinstance(layer, Ring))
        return rings * recurrence.states + size * (
            recurrence.states + recurrence.logs * recurrence.depth * (recurrence.entries != "journal")
        )

    def load(self, progress: Progress | None = None) -> None:
        waiting = [matrix for matrix in self._matrices if not matrix.parts]
        for done, matrix in enumerate(waiting, 1):
            matrix.parts = [part.floats().reshape(part.rows, part.columns) for part in matrix.stored]
            if progress:
                progress("Loading weights", done, len(waiting))

    def state(self, spec: StateSpec, pages: int, recurrence: Recurrence = NO_RECURRENCE) -> _State:
        def cache(layer: KeyValues | Recurrent | Ring | Pooled) -> object:
            if isinstance(layer, Ring):
                return RingCache(layer, np.zeros((recurrence.states, layer.size, layer.width), np.float32))
            if isinstance(layer, Pooled):
                return PooledCache(layer, np.zeros((pages, layer.rows_a_page, layer.width), np.float32))
            if isinstance(layer, Recurrent):
                return _Memory.new(layer, recurrence)
            shape = pages, PAGE, layer.heads, layer.head_dim
            return _Cache(np.zeros(shape, np.float32), np.zeros(shape, np.float32))

        return _State([*map(cache, spec)])

    def compile(self, step: Callable[[Ops, Any], Any], largest: Any) -> Program:
        limits = [(len(array), array.dtype) for array in pytree.leaves(largest)]

        def program(inputs: Any) -> Any:
            # Other backends size their buffers from `largest`, so what would overrun them fails here too.
            for array, (length, dtype) in zip(pytree.leaves(inputs), limits, strict=True):
                if len(array) > length or array.dtype != dtype:
                    raise ValueError(f"{len(array)} of {array.dtype} given for at most {length} of {dtype}")
            if not self._watch:
                return step(ReferenceOps(), inputs)
            ops, started = _TimedOps(), time.perf_counter()
            results = step(cast(Ops, ops), inputs)
            self._watch(Timing(started, time.perf_counter(), ops.costs))
            return results

        return program

    def probes(self, nbytes: int) -> Sequence[Callable[[], object]]:
        return [np.arange(nbytes // 8, dtype=np.int64).max]

    def profile(self, watch: Watch | None) -> None:
        self._watch = watch

    def close(self) -> None:
        """There are no threads to stop."""
