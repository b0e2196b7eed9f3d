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

from forerun.backends.common import pytree
from forerun.backends.common.memory import overlay
from forerun.backends.gpu.device import Device, Launch, Start
from forerun.backends.gpu.exchange import Exchange, Mirror, place_together
from forerun.backends.gpu.memory import ALIGNMENT, Place
from forerun.backends.gpu.meter import Given
from forerun.backends.gpu.one_row import for_one_row
from forerun.backends.gpu.ops import GpuOps
from forerun.backends.gpu.schedule import Beside, Call, buffers_of
from forerun.backends.gpu.tensor import Length, Tensor
from forerun.contracts.ops import Ops
from forerun.contracts.profile import OpCost, Timing
from forerun.contracts.progress import Progress

BARE = 0
"""The bucket of one row, less the calls that `Schedule.dispensable` names."""


def buckets(capacity: int) -> list[int]:
    """Each is the most rows that it serves."""
    sizes = [1, 8]
    while sizes[-1] < capacity:
        sizes.append(sizes[-1] + min(sizes[-1], max(64, sizes[-1] // 256 * 128)))
    return [size for size in sizes if size < capacity] + [max(capacity, 1)]


def _bound(leaf: Any) -> Any:
    return leaf.tensor() if isinstance(leaf, Place) else leaf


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


class RecordedProgram:
    def __init__(
        self, step: Callable[[Ops, Any], Any], largest: Any, device: Device, progress: Progress | None = None
    ) -> None:
        inputs, recorder = pytree.apply(Tensor.like, largest), GpuOps(device.card, device.tuning)
        self._device, self._inputs, schedule = device, pytree.leaves(inputs), recorder.schedule
        sent = place_together(device, buffers_of([(x.node, x.length.place) for x in self._inputs]))

        def result(x: Tensor) -> Tensor:
            x = schedule.stored(x)
            return x if x.node.at.buffer.memory is None else schedule.copy(x)

        results = pytree.apply(result, step(recorder, inputs))
        schedule.flush()
        received = place_together(device, [x.node.at.buffer for x in pytree.leaves(results)])
        one_row, wider = for_one_row(schedule.calls, device.tuning), dict(enumerate(schedule.calls))
        self.scratch_bytes = self._place_temporaries(schedule.calls, one_row)

        mirrors = ((Mirror(device, *sent, True), Mirror(device, *received, False)) for _ in range(2))
        self._idle = deque(Exchange(device, *each, self._inputs, results) for each in mirrors)
        self._started: deque[Exchange] = deque()
        self.seconds = 0.0
        self._gridded = {length for call in schedule.calls for length in call.lengths}
        self._buckets = buckets(max(length.capacity for length in self._gridded))
        orders = {bucket: one_row if bucket == 1 else wider for bucket in self._buckets}
        self._wanting: Length | None = None
        if schedule.dispensable:
            self._wanting, dispensable = schedule.dispensable
            orders[BARE] = {number: call for number, call in one_row.items() if number not in dispensable}
        bound = self._bind(orders)
        self._meters = {bucket: [orders[bucket][i].meter for i in each] for bucket, each in bound.items()}
        self.launches = {bucket: [*each.values()] for bucket, each in bound.items()}
        """For each bucket. They keep every buffer alive."""
        starts = iter(device.prepare([*chain.from_iterable(self.launches.values())], progress))
        self._starts = {bucket: [next(starts) for _ in each] for bucket, each in self.launches.items()}
        besides = {number: each.call for number, each in enumerate(schedule.besides)}
        for bucket, aside in self._bind(dict.fromkeys(orders if besides else (), besides)).items():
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
                grid, options = shape(max(1, min(bucket, max(length.capacity for length in lengths))))
                if grid:
                    options = self._device.options_for(kernel, options)
                    launches[bucket][number] = Launch(kernel, grid, bound[id(arguments)], options)
        return launches

    def __call__(self, inputs: Any) -> Any:
        self.start(inputs)
        return self.finish()

    def start(self, inputs: Any, times: int = 1) -> None:
        leaves, call = pytree.leaves(inputs), self._idle[0]
        call.fill(leaves)
        rows = max(map(call.counts.__getitem__, self._gridded))
        bucket = self._buckets[bisect_left(self._buckets, rows)]
        if bucket == 1 and self._wanting and not call.counts[self._wanting]:
            bucket = BARE
        with self._device.running():
            call.stopwatch.start()
            for send in call.sends:
                send()
            for _ in range(times):
                if watch := self._device.watch:
                    given = Given(dict(zip(self._inputs, leaves, strict=True)), call.counts)
                    watch(self._timed(bucket, given))
                else:
                    self._graphs[bucket]()
            for receive in call.returning()[0]:
                receive()
            call.stopwatch.stop()
        self._started.append(self._idle.popleft())

    def finish(self) -> Any:
        self._idle.append(call := self._started.popleft())
        with self._device.running():
            self.seconds = call.stopwatch.wait()
        return call.returning()[1]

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
