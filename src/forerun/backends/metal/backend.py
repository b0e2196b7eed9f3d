"""`Backend` on MLX's default device: the GPU of a Mac, or the CPU where MLX was built without one."""

import time
from collections.abc import Callable, Sequence
from typing import Any, cast

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from forerun.backends.common import pytree
from forerun.backends.common.host import BlockingProgram, HostBackend
from forerun.backends.metal.arrays import Tensor, settled
from forerun.backends.metal.meter import Meter
from forerun.backends.metal.ops import MetalOps
from forerun.backends.metal.storage import Buffer, Storage
from forerun.backends.metal.weights import Bank, Part, part_for
from forerun.contracts.backend import Program
from forerun.contracts.ops import Ops
from forerun.contracts.profile import Timing, Watch
from forerun.contracts.progress import Progress
from forerun.contracts.state import NO_RECURRENCE, Recurrence, StateSpec
from forerun.weights.stored import StoredTensor

SPARE_BYTES = 512 << 20
"""Freed buffers that MLX may keep. Their sizes change as texts grow, so most would never be used again."""


class MetalBackend(HostBackend):
    """Describes a step anew at each call, since the graph's shapes follow the sequences' lengths."""

    name = "metal"

    def __init__(self) -> None:
        self._parts: list[Part] = []
        self._loaded = 0
        self._watch: Watch | None = None

    def describe(self) -> str:
        where = (
            mx.device_info()["device_name"] if mx.default_device().type == mx.DeviceType.gpu else "the CPU"
        )
        return f"metal (MLX on {where})"

    def matrix(self, *parts: StoredTensor) -> list[Part]:
        declared = [*map(part_for, parts)]
        self._parts += declared
        return declared

    def bank(self, gate: StoredTensor, up: StoredTensor, down: StoredTensor) -> Bank:
        return Bank(*self.matrix(gate, up, down))

    def buffer(self, rows: int, width: int) -> Buffer:
        return Buffer(rows, width)

    def constant(self, values: NDArray[np.float32] | NDArray[np.int32]) -> Tensor:
        return values.copy() if values.dtype == np.int32 else settled(values)

    def weight_bytes(self) -> int:
        return sum(part.nbytes for part in self._parts)

    def page_bytes(self, spec: StateSpec) -> int:
        return Storage(spec, 0, NO_RECURRENCE).page_bytes

    def recurrent_bytes(self, spec: StateSpec, recurrence: Recurrence) -> int:
        return Storage(spec, 0, recurrence).recurrent_bytes

    def load(self, progress: Progress | None = None) -> None:
        mx.set_cache_limit(SPARE_BYTES)
        first = self._loaded
        for part in self._parts[first:]:
            part.load()
            self._loaded += 1
            if progress:
                progress("Loading weights", self._loaded - first, len(self._parts) - first)

    def state(self, spec: StateSpec, pages: int, recurrence: Recurrence = NO_RECURRENCE) -> Storage:
        return Storage(spec, pages, recurrence).allocate()

    def compile(self, step: Callable[[Ops, Any], Any], largest: Any) -> Program:
        def program(inputs: Any) -> Any:
            ops, started = MetalOps(), time.perf_counter()
            meter = Meter(ops)
            results = step(cast(Ops, meter if self._watch else ops), inputs)
            ops.evaluate(results)
            if self._watch:
                self._watch(Timing(started, time.perf_counter(), meter.costs))
            return pytree.apply(np.array, results)

        return BlockingProgram(program)

    def probes(self, nbytes: int) -> Sequence[Callable[[], object]]:
        values = settled(mx.random.uniform(shape=(nbytes >> 14, 4096), key=mx.random.key(0)))
        vector = settled(mx.ones(4096))
        return [lambda: mx.eval(values.sum()), lambda: mx.eval(values @ vector)]

    def profile(self, watch: Watch | None) -> None:
        self._watch = watch

    def close(self) -> None:
        """The threads are MLX's own. Memory returns to it once nothing refers to it."""
