"""A recorded step, laid out in memory for the thread pool. One recording serves every row count."""

import struct
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.backends.common import pytree
from forerun.backends.common.memory import overlay, round_up
from forerun.backends.cpu.calls import Schedule
from forerun.backends.cpu.library import Library
from forerun.backends.cpu.memory import LINE, Buffer, Place, allocate
from forerun.backends.cpu.meter import Meter
from forerun.backends.cpu.ops import CpuOps
from forerun.backends.cpu.pool import ThreadPool
from forerun.backends.cpu.recorder import Phase
from forerun.backends.cpu.tensor import Tensor
from forerun.contracts.ops import Ops
from forerun.contracts.profile import Timing, Watch


def _place_temporaries(phases: Sequence[Phase], results: Sequence[Tensor]) -> None:
    """Give memory to the buffers that lack it. The results' stays theirs after the last phase."""
    records = [*([call.arguments for call in phase.calls] for phase in phases), [x.place for x in results]]
    places = ([leaf for leaf in pytree.leaves(each) if isinstance(leaf, Place)] for each in records)
    offsets, size = overlay([[at.buffer for at in each if at.buffer.memory is None] for each in places], LINE)
    memory = allocate(size)
    for buffer, offset in offsets.items():
        buffer.memory = memory[offset : offset + buffer.nbytes]


def _encode(values: Any) -> Place:
    """Nested records as consecutive words."""

    def word(leaf: Place | float) -> int:
        if isinstance(leaf, Place):
            return leaf.address
        return int(struct.unpack("q", struct.pack("d", leaf))[0] if isinstance(leaf, float) else leaf)

    words = [word(leaf) for leaf in pytree.leaves(values)]
    buffer = Buffer.allocated(8 * len(words))
    buffer.bytes.view(np.int64)[:] = words
    return Place(buffer)


@dataclass(frozen=True, slots=True)
class _Result:
    array: NDArray[Any]
    length: NDArray[np.int64]

    def rows(self) -> NDArray[Any]:
        return self.array[: self.length.item(0)]


@dataclass
class Profiler:
    """Shared by a backend's programs."""

    watch: Watch | None = None


class RecordedProgram:
    def __init__(
        self,
        step: Callable[[Ops, Any], Any],
        largest: Any,
        library: Library,
        pool: ThreadPool,
        profiler: Profiler,
    ) -> None:
        inputs, recorder = pytree.apply(Tensor.holding, largest), CpuOps()
        results = step(recorder, inputs)
        self._inputs = [(tensor.array(), tensor.length.value) for tensor in pytree.leaves(inputs)]
        self._pool, self._profiler = pool, profiler
        self.phases = [phase for phase in recorder.phases if phase.calls]  # they keep every buffer alive
        _place_temporaries(self.phases, pytree.leaves(results))
        self._results = pytree.apply(lambda tensor: _Result(tensor.array(), tensor.length.value), results)

        calls = [call for phase in self.phases for call in phase.calls]
        library.require((call.kernel for call in calls), pool.threads)
        self._arguments = [_encode(call.arguments) for call in calls]
        count, scratch_bytes = len(self.phases), round_up(4 * recorder.scratch_floats, LINE)
        self._counters = Buffer.allocated(count * (LINE + 8 * pool.threads))
        self._stamps = Buffer.allocated(16 * (count + 1))
        self._schedule = Schedule(
            phases=count,
            starts=_encode(np.cumsum([0, *(len(phase.calls) for phase in self.phases)]).tolist()),
            calls=_encode(
                [(library.address(call.kernel), at) for call, at in zip(calls, self._arguments, strict=True)]
            ),
            stamps=Place(self._stamps),
            finished=Place(self._counters),
            claimed=Place(self._counters, count * LINE),
            threads=pool.threads,
            scratch=Place(Buffer.allocated(pool.threads * scratch_bytes)),
            scratch_bytes=scratch_bytes,
        )
        self._encoded_schedule = _encode(self._schedule)

    @cached_property
    def _meter(self) -> Meter:
        return Meter(self.phases)

    def _timed_run(self) -> Timing:
        started = time.perf_counter()
        self._pool.run(self._encoded_schedule.address, timed=True)
        finished = time.perf_counter()
        stamps = self._stamps.bytes.view(np.int64)
        nanoseconds = stamps[::2] * 10**9 + stamps[1::2]
        return Timing(started, finished, self._meter.costs((nanoseconds[1:] - nanoseconds[:-1]) * 1e-9))

    def __call__(self, inputs: Any) -> Any:
        for (array, length), values in zip(self._inputs, pytree.leaves(inputs), strict=True):
            array[: len(values)] = values
            length[0] = len(values)
        self._counters.bytes.fill(0)
        if watch := self._profiler.watch:
            watch(self._timed_run())
        else:
            self._pool.run(self._encoded_schedule.address)
        return pytree.apply(_Result.rows, self._results)

    def start(self, inputs: Any) -> None:
        self._finished = self(inputs)

    def finish(self) -> Any:
        return self._finished
