"""`Backend` for the CPU."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from forerun.backends.common.host import HostBackend
from forerun.backends.cpu import calls, cores, isa, pool, recorder, shuffling, storage, tensor, weights
from forerun.backends.cpu.library import library_for
from forerun.backends.cpu.memory import Buffer, Place
from forerun.backends.cpu.program import Profiler, RecordedProgram
from forerun.contracts.kv_types import F16, KeyValueTypes
from forerun.contracts.ops import Ops
from forerun.contracts.profile import Watch
from forerun.contracts.progress import Progress
from forerun.contracts.state import NO_RECURRENCE, Recurrence, State, StateSpec, stored_as
from forerun.weights.stored import StoredTensor


class CpuBackend(HostBackend):
    name = "cpu"
    capabilities = replace(HostBackend.capabilities, trees=True)

    def __init__(
        self, threads: int | None = None, path: str | None = None, kv_types: KeyValueTypes = F16
    ) -> None:
        """`threads` is lowered to what the process may use. `path` is the name of one of `isa.PATHS`."""
        self.threads = min(threads, cores.thread_limit()) if threads else cores.default_threads()
        self._isa = isa.choose(path)
        self._library = library_for(self._isa)
        self._profiler = Profiler()
        self._kv_types = kv_types
        self._pending: list[weights.Slab] = []
        self._products: set[str] = set()
        self._weight_bytes = 0

    def describe(self) -> str:
        return f"cpu ({self._isa.name}, {self.threads} thread{'s' * (self.threads != 1)})"

    def matrix(self, *parts: StoredTensor) -> weights.PackedMatrix:
        matrix = weights.PackedMatrix(parts, self._isa.streams)
        self._declare(matrix.slabs, "products")
        return matrix

    def bank(self, gate: StoredTensor, up: StoredTensor, down: StoredTensor) -> weights.PackedBank:
        first, second = (weights.PackedExperts(stacks, self._isa.streams) for stacks in ((gate, up), (down,)))
        self._declare(first.slabs + second.slabs, "experts")
        return weights.PackedBank(first.size, first, second)

    def _declare(self, slabs: list[weights.Slab], kernels: str) -> None:
        self._pending += slabs
        self._products |= {f"{kernels}.product.{slab.layout.kind}" for slab in slabs}
        self._weight_bytes += sum(slab.buffer.nbytes for slab in slabs)

    def buffer(self, rows: int, width: int) -> tensor.Tensor:
        return tensor.Tensor.holding(np.zeros((rows, width), np.float32))

    def constant(self, values: NDArray[np.float32] | NDArray[np.int32]) -> tensor.Tensor:
        if values.ndim == 1 and values.dtype == np.float32:
            return replace(tensor.Tensor.holding(values[None]), stride=0)  # the same row for every row
        return tensor.Tensor.holding(values)

    def weight_bytes(self) -> int:
        return self._weight_bytes

    def page_bytes(self, spec: StateSpec) -> int:
        return storage.Storage.page_bytes(stored_as(spec, self._kv_types))

    def recurrent_bytes(self, spec: StateSpec, recurrence: Recurrence) -> int:
        return storage.Storage.recurrent_bytes(spec, recurrence)

    def load(self, progress: Progress | None = None) -> None:
        large = sum(slab.buffer.nbytes for slab in self._pending) >= shuffling.LEAST_BYTES
        self._library.prepare([shuffling.KERNEL] * large, self.threads)
        self.prepare()
        if large:
            shuffler = shuffling.Shuffler(self._library.address(shuffling.KERNEL))
            weights.load(self._pending, self.threads, progress, shuffler)
        elif self._pending:
            weights.load(self._pending, self.threads, progress)
        self._pending = []
        self._library.require(self._kernels(), self.threads, progress)

    def prepare(self) -> None:
        """Start to compile the kernels that are known to be needed, and return at once."""
        self._library.prepare(self._kernels(), self.threads)

    def _kernels(self) -> list[str]:
        """The slow ones first, so that the compilers finish together."""
        return [*sorted(self._products), *recorder.COMMON_KERNELS, *pool.KERNELS]

    def state(self, spec: StateSpec, pages: int, recurrence: Recurrence = NO_RECURRENCE) -> State:
        return storage.Storage(stored_as(spec, self._kv_types), pages, recurrence)

    def compile(self, step: Callable[[Ops, Any], Any], largest: Any) -> RecordedProgram:
        assert not self._pending, "load the weights before compiling a step"
        threads = pool.POOLS.acquire(self, self._library, self.threads)
        return RecordedProgram(step, largest, self._library, threads, self._profiler)

    def profile(self, watch: Watch | None) -> None:
        if watch:
            pool.clock_address()  # refuses a system that has none
        self._profiler.watch = watch

    def probes(self, nbytes: int) -> list[Callable[[], object]]:
        tasks = nbytes // (4 * calls.PROBE_TASK)
        place = Place(Buffer.allocated(nbytes + (1 << 13)))
        words = place.buffer.bytes.view(np.uint64)
        words.fill(0x9E3779B97F4A7C15)
        np.cumsum(words, out=words)  # a virtual machine may merge pages that are alike

        def probe(streams: int, ahead: int) -> Callable[[], object]:
            arguments = calls.Probe(place, tasks, streams, ahead)
            return partial(self.compile(lambda ops, _: cast(recorder.Recorder, ops).probe(arguments), ()), ())

        return [probe(1, 2048), probe(2, 1024), probe(2, 4096), probe(4, 2048), probe(8, 1024)]

    def close(self) -> None:
        pool.POOLS.release(self)
