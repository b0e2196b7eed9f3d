"""Running a recorded step on a pool of threads, without the GIL.

Each thread works through its own share of a phase's tasks, which keeps its reads sequential, and then takes
what is left of the others' shares. A phase ends when its tasks are done, not when every thread has arrived,
so a thread that is asleep or descheduled between tasks holds nobody up.
"""

from llvmlite.ir import FunctionType
from numba import types

from forerun.backends.cpu.calls import (
    POOL_ACTIVE,
    POOL_CLOCK,
    POOL_CLOCK_ID,
    POOL_JOB,
    POOL_PLAN,
    POOL_YIELD,
    Schedule,
)
from forerun.backends.cpu.kernels import ir
from forerun.backends.cpu.kernels.atomics import fetch_add, pause, peek
from forerun.backends.cpu.kernels.ir import I32, I64, Value
from forerun.backends.cpu.kernels.language import Pointer, entry, generated, helper, reader
from forerun.backends.cpu.kernels.vectors import advance, index

SPINS_BEFORE_YIELD = 1 << 10
SPINS_BEFORE_SLEEP = 1 << 14  # a few milliseconds: longer than Python takes between two steps

_read_plan = reader(Schedule)


@generated(types.CPointer(index), index)
def _words_at(address: Value) -> Value:
    return Value(ir.builder().inttoptr(address.llvm, I64.as_pointer()))


@generated(index, index, index, index, None)
def _call(function: Value, arguments: Value, task: Value, scratch: Value) -> Value:
    pointer = ir.builder().inttoptr(function.llvm, FunctionType(I64, [I64, I64, scratch.type]).as_pointer())
    return Value(ir.builder().call(pointer, [arguments.llvm, task.llvm, scratch.llvm]))


@generated(types.void, index)
def _call_plain(function: Value) -> None:
    ir.builder().call(ir.builder().inttoptr(function.llvm, FunctionType(I32, []).as_pointer()), [])


@generated(types.void, index, index, None)
def _read_clock(function: Value, clock: Value, stamp: Value) -> None:
    pointer = ir.builder().inttoptr(function.llvm, FunctionType(I32, [I32, stamp.type]).as_pointer())
    ir.builder().call(pointer, [ir.builder().trunc(clock.llvm, I32), stamp.llvm])


@helper
def _wait(pool: Pointer, spins: int) -> int:
    """After a while, offer the core to whichever thread we may be waiting for."""
    if spins >= SPINS_BEFORE_YIELD and pool[POOL_YIELD]:
        _call_plain(pool[POOL_YIELD])
    else:
        pause()
    return spins + 1


@helper
def _stamp(pool: Pointer, plan: Schedule, thread: int, number: int) -> None:
    if thread == 0 and pool[POOL_CLOCK]:
        _read_clock(pool[POOL_CLOCK], pool[POOL_CLOCK_ID], advance(plan.stamps, 2 * number))


@helper
def _work(pool: Pointer, thread: int) -> None:
    plan = _read_plan(pool[POOL_PLAN])
    scratch = advance(plan.scratch, thread * plan.scratch_bytes)
    _stamp(pool, plan, thread, 0)
    for phase in range(plan.phases):
        first, end = plan.starts[phase], plan.starts[phase + 1]
        tasks = _call(plan.calls[2 * first], plan.calls[2 * first + 1], -1, scratch)
        finished, done = advance(plan.finished, 8 * phase), 0
        for turn in range(plan.threads):
            owner = (thread + turn) % plan.threads
            start, stop = -(-owner * tasks // plan.threads), -(-(owner + 1) * tasks // plan.threads)
            claimed = advance(plan.claimed, owner * plan.phases + phase)
            while start < stop and start + peek(claimed) < stop:
                task = start + fetch_add(claimed, 1)
                if task >= stop:
                    break
                for number in range(first, end):
                    _call(plan.calls[2 * number], plan.calls[2 * number + 1], task, scratch)
                done += 1
        if done:
            fetch_add(finished, done)
        spins = 0
        while peek(finished) < tasks:
            spins = _wait(pool, spins)
        _stamp(pool, plan, thread, phase + 1)


@entry
def lead(address: int, _thread: int, _unused: Pointer) -> int:
    """Run the pool's plan, with whichever workers join in. On return, none is still inside it."""
    pool = _words_at(address)
    fetch_add(advance(pool, POOL_JOB), 1)
    _work(pool, 0)
    fetch_add(advance(pool, POOL_JOB), 1)
    spins = 0
    while peek(advance(pool, POOL_ACTIVE)):
        spins = _wait(pool, spins)
    return 0


@entry
def follow(address: int, thread: int, _unused: Pointer) -> int:
    """Join each plan that starts, and return once none has for a while."""
    pool = _words_at(address)
    joined = spins = 0
    while spins < SPINS_BEFORE_SLEEP:
        job = peek(advance(pool, POOL_JOB))
        if job % 2 == 0 or job == joined:
            spins = _wait(pool, spins)
            continue
        fetch_add(advance(pool, POOL_ACTIVE), 1)
        if peek(advance(pool, POOL_JOB)) == job:  # otherwise the plan ended first, and may be gone
            _work(pool, thread)
        fetch_add(advance(pool, POOL_ACTIVE), -1)
        joined, spins = job, 0
    return 0
