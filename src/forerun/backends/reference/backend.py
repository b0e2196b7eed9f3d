"""`Backend` on NumPy. It is slow, and keeps everything in F32."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from forerun.backends.common import pytree
from forerun.backends.common.host import BlockingProgram, HostBackend
from forerun.backends.reference.arrays import Floats, Ints
from forerun.backends.reference.experts import Bank
from forerun.backends.reference.latent.ops import PooledCache, RingCache
from forerun.backends.reference.ops import ReferenceOps, Weights
from forerun.backends.reference.storage import PagedCache, RecurrentCache, Storage
from forerun.contracts.backend import Program
from forerun.contracts.batch import PAGE
from forerun.contracts.kv_types import F16, KeyValueTypes
from forerun.contracts.ops import Ops
from forerun.contracts.profile import OpCost, Timing, Watch, cells_read
from forerun.contracts.progress import Progress
from forerun.contracts.state import (
    NO_RECURRENCE,
    KeyValues,
    Pooled,
    Recurrence,
    Recurrent,
    Ring,
    StateSpec,
    stored_as,
)
from forerun.weights.stored import StoredTensor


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


class ReferenceBackend(HostBackend):
    """A `Backend` that holds weights dequantized, and runs a step anew at each call."""

    name = "reference"
    capabilities = replace(HostBackend.capabilities, trees=True, loop=True)

    def __init__(self, kv_types: KeyValueTypes = F16) -> None:
        self._kv_types = kv_types
        self._matrices: list[Weights] = []
        self._watch: Watch | None = None

    def describe(self) -> str:
        return "NumPy reference, F32"

    def matrix(self, *parts: StoredTensor) -> Weights:
        if len({part.columns for part in parts}) != 1:
            raise ValueError("a matrix needs at least one part, and its parts must have the same columns")
        self._matrices.append(Weights(parts))
        return self._matrices[-1]

    def bank(self, gate: StoredTensor, up: StoredTensor, down: StoredTensor) -> Bank:
        return Bank(gate.shape[0], self.matrix(gate, up), self.matrix(down))

    def buffer(self, rows: int, width: int) -> Floats:
        return np.zeros((rows, width), np.float32)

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
        layers = [RecurrentCache.new(layer, Recurrence(1)) for layer in spec if isinstance(layer, Recurrent)]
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

    def state(self, spec: StateSpec, pages: int, recurrence: Recurrence = NO_RECURRENCE) -> Storage:
        def cache(layer: KeyValues | Recurrent | Ring | Pooled) -> object:
            if isinstance(layer, Ring):
                return RingCache(layer, np.zeros((recurrence.states, layer.size, layer.width), np.float32))
            if isinstance(layer, Pooled):
                return PooledCache(layer, np.zeros((pages, layer.rows_a_page, layer.width), np.float32))
            if isinstance(layer, Recurrent):
                return RecurrentCache.new(layer, recurrence)
            shape = pages, PAGE, layer.heads, layer.head_dim
            return PagedCache(layer, np.zeros(shape, np.float32), np.zeros(shape, np.float32))

        return Storage([*map(cache, stored_as(spec, self._kv_types))])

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

        return BlockingProgram(program)

    def probes(self, nbytes: int) -> Sequence[Callable[[], object]]:
        return [np.arange(nbytes // 8, dtype=np.int64).max]

    def profile(self, watch: Watch | None) -> None:
        self._watch = watch

    def close(self) -> None:
        """There are no threads to stop."""
