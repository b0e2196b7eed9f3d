"""Reading memory as fast as the cores can, to measure the floor under a step."""

from numba import types

from forerun.backends.cpu.calls import PROBE_TASK, Probe
from forerun.backends.cpu.kernels import ir
from forerun.backends.cpu.kernels.language import Pointer, generated, helper, kernel
from forerun.backends.cpu.kernels.vectors import advance, as_ints, index, load, spread_int, store
from forerun.backends.cpu.layout import LANES

RUN = 8 * LANES
"""Values read from one stream before the next gets its turn."""

_prefetch = generated(types.void, None, index)(lambda pointer, offset: ir.prefetch(pointer, offset))


@helper
def _tasks(a: Probe) -> int:
    return a.tasks


@kernel(Probe, _tasks)
def read(a: Probe, task: int, scratch: Pointer) -> None:
    """The data is `[streams, tasks, values]`."""
    values, seen = PROBE_TASK // a.streams, spread_int(0)
    for run in range(values // RUN):
        for stream in range(a.streams):
            start = advance(a.data, (stream * a.tasks + task) * values + stream * 9 * LANES + run * RUN)
            for i in range(0, RUN, LANES):
                _prefetch(advance(start, i), a.ahead)
                seen ^= load(start, i)
    store(as_ints(scratch), 0, seen)
