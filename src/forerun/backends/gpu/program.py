"""A recorded step, captured as a graph for each bucket of row counts. A call allocates nothing on the card.

Kernels read the true counts from memory. A bucket only sizes their grids and the products' tiles.
"""

import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from forerun.backends.common import pytree
from forerun.backends.common.memory import overlay
from forerun.backends.gpu.device import Device, Launch, Start, Stopwatch
from forerun.backends.gpu.memory import ALIGNMENT, Buffer, Place, share_out, total_bytes
from forerun.backends.gpu.meter import Given
from forerun.backends.gpu.one_row import for_one_row
from forerun.backends.gpu.ops import GpuOps
from forerun.backends.gpu.schedule import Beside, Call, buffers_of
from forerun.backends.gpu.tensor import Length, Tensor
from forerun.contracts.ops import Ops
from forerun.contracts.profile import OpCost, Timing
from forerun.contracts.progress import Progress

SMALL_BYTES = 1 << 16
"""Arrays up to this size travel whole, all in one copy. Of larger ones, only the rows in use do."""


def buckets(capacity: int) -> list[int]:
    """Each is the most rows that it serves."""
    sizes = [1, 8]
    while sizes[-1] < capacity:
        sizes.append(sizes[-1] + min(sizes[-1], max(64, sizes[-1] // 256 * 128)))
    return [size for size in sizes if size < capacity] + [max(capacity, 1)]


class _Exchange:
    """Buffers on the card, each with a twin on the host. `card` is their memory, if they have it already."""

    def __init__(self, device: Device, buffers: Sequence[Buffer], card: torch.Tensor | None = None) -> None:
        self.buffers = buffers = sorted(dict.fromkeys(buffers), key=lambda buffer: buffer.nbytes)
        self.card = device.zeros(total_bytes(buffers)) if card is None else card
        host = device.pinned(total_bytes(buffers))
        share_out(self.card, buffers)
        self._twins = dict(zip(buffers, host.split([buffer.nbytes for buffer in buffers]), strict=True))
        small = total_bytes(buffer for buffer in buffers if buffer.nbytes <= SMALL_BYTES)
        self._small = [(host[:small], self.card[:small])] if small else []

    def twin(self, device: Device) -> "_Exchange":
        return _Exchange(device, self.buffers, self.card)

    def array(self, place: Place, shape: tuple[int, ...], stride: int = 1) -> NDArray[Any]:
        dtype = np.float32 if place.dtype == torch.float32 else np.int32
        return np.ndarray(
            shape, dtype, self._twins[place.buffer].numpy(), place.offset, (4 * stride, 4)[: len(shape)]
        )

    def rows(self, x: Tensor) -> NDArray[Any]:
        """All that it has room for."""
        return self.array(
            x.node.at, (x.length.capacity,) if x.flat else (x.length.capacity, x.width), x.node.stride
        )

    def spans(
        self, large: Sequence[Tensor], counts: dict[Length, int]
    ) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """What a call has to copy: on the host, and on the card."""
        spans = [*self._small]
        for x in large:
            if used := 4 * x.node.stride * counts[x.length]:
                buffer = x.node.at.buffer
                spans.append((self._twins[buffer][:used], buffer.memory[:used]))
        return spans


def _bound(leaf: Any) -> Any:
    return leaf.tensor() if isinstance(leaf, Place) else leaf


def _large(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [x for x in tensors if x.node.at.buffer.nbytes > SMALL_BYTES]


def _in_turn(first: Start, second: Start) -> None:
    first()
    second()


def _weave_in(besides: Sequence[tuple[Beside, Start]], starts: list[Start], numbers: Sequence[int]) -> None:
    """`starts` are those of the calls with these `numbers`. Some first fork a call off, or wait for one."""
    for beside, start in reversed(besides):
        fork, join = beside.queue(start)
        for number, action in (beside.before, join), (beside.after + 1, fork):
            place = bisect_left(numbers, number)
            starts[place] = partial(_in_turn, action, starts[place])


class _Call:
    """The host's side of one call. A program has two, so that two calls can be under way."""

    def __init__(
        self,
        sending: _Exchange,
        receiving: _Exchange,
        inputs: Sequence[Tensor],
        results: Sequence[Tensor],
        stopwatch: Stopwatch,
    ) -> None:
        self.sending, self.receiving, self.stopwatch = sending, receiving, stopwatch
        self.targets = [(sending.rows(x), sending.array(x.length.place, (1,))) for x in inputs]
        self.arrays = {x: receiving.rows(x) for x in results}
        self.results: Any = None


class RecordedProgram:
    def __init__(
        self, step: Callable[[Ops, Any], Any], largest: Any, device: Device, progress: Progress | None = None
    ) -> None:
        inputs, recorder = pytree.apply(Tensor.like, largest), GpuOps(device.card, device.tuning)
        self._device, self._inputs, schedule = device, pytree.leaves(inputs), recorder.schedule
        self._sending = _Exchange(device, buffers_of([(x.node, x.length.place) for x in self._inputs]))

        def result(x: Tensor) -> Tensor:
            x = schedule.stored(x)
            return x if x.node.at.buffer.memory is None else schedule.copy(x)

        self._results = pytree.apply(result, step(recorder, inputs))
        schedule.flush()
        results = pytree.leaves(self._results)
        self._receiving = _Exchange(device, [x.node.at.buffer for x in results])
        one_row, wider = for_one_row(schedule.calls, device.tuning), dict(enumerate(schedule.calls))
        self.scratch_bytes = self._place_temporaries(schedule.calls, one_row)

        sides = (self._sending, self._receiving), (self._sending.twin(device), self._receiving.twin(device))
        self._idle = deque(_Call(*each, self._inputs, results, device.stopwatch()) for each in sides)
        self._started: deque[_Call] = deque()
        self.seconds = 0.0
        self._lengths = [x.length for x in self._inputs]
        self._large_inputs, self._large_results = _large(self._inputs), _large(results)
        self._gridded = {length for call in schedule.calls for length in call.lengths}
        self._buckets = buckets(max(length.capacity for length in self._gridded))
        orders = {bucket: one_row if bucket == 1 else wider for bucket in self._buckets}
        bound = self._bind(orders)
        self._meters = {bucket: [orders[bucket][i].meter for i in each] for bucket, each in bound.items()}
        self.launches = {bucket: [*each.values()] for bucket, each in bound.items()}
        """For each bucket. They keep every buffer alive."""
        starts = iter(device.prepare([*chain.from_iterable(self.launches.values())], progress))
        self._starts = {bucket: [next(starts) for _ in each] for bucket, each in self.launches.items()}
        besides = {number: each.call for number, each in enumerate(schedule.besides)}
        for bucket, aside in self._bind(dict.fromkeys(self._buckets if besides else (), besides)).items():
            forked = zip(schedule.besides, device.prepare([*aside.values()]), strict=True)
            _weave_in([*forked], self._starts[bucket], [*bound[bucket]])
        self._graphs = {bucket: device.capture(starts) for bucket, starts in self._starts.items()}
        device.warm(self._graphs.values())  # every count is still zero
        self._timed_graphs: dict[int, Callable[[], list[float]]] = {}

    def _place_temporaries(self, calls: Sequence[Call], one_row: Mapping[int, Call]) -> int:
        """The same places serve the calls of any bucket."""
        named = (call.buffers + one_row.get(number, call).buffers for number, call in enumerate(calls))
        uses = [[buffer for buffer in buffers if buffer.memory is None] for buffers in named]
        offsets, size = overlay(uses, ALIGNMENT)
        self._scratch = self._device.scratch(size)
        for buffer, offset in offsets.items():
            buffer.memory = self._scratch[offset : offset + buffer.nbytes]
        return size

    def _bind(self, orders: Mapping[int, Mapping[int, Call]]) -> dict[int, dict[int, Launch]]:
        """Each bucket's launches, by the numbers of its calls."""
        launches: dict[int, dict[int, Launch]] = {bucket: {} for bucket in orders}
        bound: dict[int, Any] = {}
        for bucket, calls in orders.items():
            for number, (kernel, arguments, lengths, shape, *_) in calls.items():
                if id(arguments) not in bound:
                    bound[id(arguments)] = pytree.apply(_bound, arguments)
                grid, options = shape(min(bucket, max(1, *(length.capacity for length in lengths))))
                if grid:
                    options = self._device.options_for(kernel, options)
                    launches[bucket][number] = Launch(kernel, grid, bound[id(arguments)], options)
        return launches

    def __call__(self, inputs: Any) -> Any:
        self.start(inputs)
        return self.finish()

    def start(self, inputs: Any, times: int = 1) -> None:
        leaves, call = pytree.leaves(inputs), self._idle[0]
        sizes = tuple(map(len, leaves))
        for (array, count), values, size in zip(call.targets, leaves, sizes, strict=True):
            count[0] = size
            if size:
                array[:size] = values
        counts = dict(zip(self._lengths, sizes, strict=True))
        bucket = self._buckets[bisect_left(self._buckets, max(map(counts.__getitem__, self._gridded)))]
        with self._device.running():
            call.stopwatch.start()
            for host, card in call.sending.spans(self._large_inputs, counts):
                card.copy_(host, non_blocking=True)
            for _ in range(times):
                if watch := self._device.watch:
                    watch(self._timed(bucket, Given(dict(zip(self._inputs, leaves, strict=True)), counts)))
                else:
                    self._graphs[bucket]()
            for host, card in call.receiving.spans(self._large_results, counts):
                host.copy_(card, non_blocking=True)
            call.stopwatch.stop()
        call.results = pytree.apply(lambda x: call.arrays[x][: counts[x.length]], self._results)
        self._started.append(self._idle.popleft())

    def finish(self) -> Any:
        self._idle.append(call := self._started.popleft())
        with self._device.running():
            self.seconds = call.stopwatch.wait()
        return call.results

    def _timed(self, bucket: int, given: Given) -> Timing:
        if bucket not in self._timed_graphs:
            self._timed_graphs[bucket] = self._device.capture_timed(self._starts[bucket])
        started = time.perf_counter()
        seconds = self._timed_graphs[bucket]()
        costs = [
            OpCost(label, each, nbytes(given))
            for (label, nbytes), each in zip(self._meters[bucket], seconds, strict=True)
        ]
        return Timing(started, started + sum(seconds), costs)
