"""Rearranges a step's calls for a single row, where a launch costs as much as a small product does.

Small products join the jobs that stage their input, and slow jobs run beside large products. No bit changes.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import count, pairwise
from typing import Any

import triton.language as tl

from forerun.backends.gpu.batches import Batch, Member, kinds_of
from forerun.backends.gpu.kernels.common import fixed_all
from forerun.backends.gpu.kernels.experts import expert_product
from forerun.backends.gpu.kernels.jobs import Job, Weighted
from forerun.backends.gpu.kernels.one_row import OUTPUTS, RowProduct, product_and_jobs, row_products
from forerun.backends.gpu.kernels.products import Staged, product
from forerun.backends.gpu.kernels.rowwise import Keep
from forerun.backends.gpu.layout import BLOCK
from forerun.backends.gpu.memory import Buffer
from forerun.backends.gpu.meter import Meter
from forerun.backends.gpu.schedule import GROUPED, Call, call_of
from forerun.backends.gpu.tuning import Tuning

WARPS = 4
MOST_BLOCKS = 2
"""In the segment of a small product, whose weights all stay in registers."""
SLOW = "sinkhorn", "pool"
"""The kinds of job that may run beside a product."""

Calls = dict[int, Call]
"""By their numbers in the schedule."""


def _without_keeps(node: Any) -> Any:
    if isinstance(node, Keep):
        return _without_keeps(node.x)
    return node._replace(
        **{name: _without_keeps(getattr(node, name)) for name in "xy" if name in node._fields}
    )


def _stages(job: Job, x: Staged) -> bool:
    out = job.out.staged if isinstance(job.out, Weighted) else job.out
    return isinstance(out, Staged) and out == x


def _task(call: Call, batch: Batch, tuning: Tuning) -> RowProduct | None:
    """If the call is a product, and small enough for each of its programs to do one of these jobs again."""
    experts = call.kernel is expert_product and call.shape(1)[1]["SECOND"]
    if call.kernel is not product and not experts:
        return None
    slabs, x, out = call.arguments[:3]
    job = next((job for job, *_ in batch.members if _stages(job, x)), None)
    if job is None or x.segment > MOST_BLOCKS or job.span.value != x.segment * BLOCK:
        return None
    tiles = sum(slab.height for slab in slabs) // OUTPUTS.value
    if tiles * job.pieces.value > tuning.row_programs:
        return None
    dealt = job.lines.value == 1 and GROUPED.isdisjoint(kinds_of(job.value))
    job = job._replace(value=_without_keeps(job.value))
    return RowProduct(slabs, job, out, call.arguments[4] if experts else None, *fixed_all(0, tiles, dealt))


def _joined(batch: Batch, products: Sequence[Call], tasks: Sequence[RowProduct], tuning: Tuning) -> Call:
    numbered, programs = [], batch.pieces
    for task in tasks:
        numbered.append(task._replace(first=tl.constexpr(programs)))
        programs += task.tiles.value * task.job.pieces.value
    options = {"JOBS": len(batch.members), "TASKS": len(tasks), "PTX": tuning.ptx}
    options |= {"EAGER": False, "num_warps": WARPS}
    meters = [call.meter for call in products]
    meter = Meter(
        " and ".join(each.label for each in meters), lambda given: sum(each.nbytes(given) for each in meters)
    )
    arguments = batch.jobs(), tuple(numbered)
    return Call(row_products, arguments, products[0].lengths, lambda _: ((programs,), options), meter)


def _join_small_products(calls: Calls, number: int, uses: Counter[Buffer], tuning: Tuning) -> None:
    """To the jobs with this number. One that only stages their input is then left out."""
    batch = calls[number].batch
    if not batch or batch.norm_warps not in (0, WARPS) or any(map(_is_slow, batch.members)):
        return
    products, tasks = [], []
    for following in count(number + 1):
        if following not in calls or not (task := _task(calls[following], batch, tuning)):
            break
        products.append(calls.pop(following))
        tasks.append(task)
    if tasks:
        staged = {buffer for call in products for buffer in call.buffers if uses[buffer] == 2}
        needed = Batch(member for member in batch.members if not member.writes <= staged)
        calls[number] = _joined(needed, products, tasks, tuning)


def _is_slow(member: Member) -> bool:
    return member.job.value.kind.value in SLOW and member.norm_warps == WARPS


def _replace_jobs(calls: Calls, number: int, members: Sequence[Member]) -> None:
    """Those that are left of a launch join the next one, if they can."""
    following = Batch(call.batch.members) if (call := calls.get(number + 1)) and call.batch else None
    left = Batch(members)
    if following and all(left.admits(member) for member in following.members):
        left.members += following.members
        del calls[number + 1]
    if left.members:
        calls[number] = call_of(left)
    else:
        del calls[number]


def _run_slow_jobs_beside(calls: Calls, number: int) -> None:
    """The product with this number takes them from the launches before and after it."""
    call, beside = calls[number], Batch()
    (rows, tiles, segments), options = call.shape(1)
    if options["num_warps"] != WARPS:
        return
    named = {*call.buffers}
    for neighbour in number - 1, number + 1:
        if neighbour in calls and (batch := calls[neighbour].batch):
            left: list[Member] = []
            for member in batch.members:
                free = named.isdisjoint(member.reads if neighbour > number else member.writes)
                moves = _is_slow(member) and free and beside.admits(member)
                (beside.members if moves else left).append(member)
            if len(left) < len(batch.members):
                _replace_jobs(calls, neighbour, left)
    if beside.members:
        grid, arguments = (rows, beside.pieces + tiles, segments), (*call.arguments, beside.jobs())
        options = options | {"JOBS": len(beside.members), "PIECES": beside.pieces}
        calls[number] = Call(product_and_jobs, arguments, call.lengths, lambda _: (grid, options), call.meter)


def _eager(call: Call) -> Call:
    grid, options = call.shape(1)
    return call._replace(shape=lambda _: (grid, options | {"EAGER": True}))


def for_one_row(scheduled: Sequence[Call], tuning: Tuning) -> Calls:
    calls = dict(enumerate(scheduled))
    uses = Counter(buffer for call in scheduled for buffer in {*call.buffers})
    for number in range(len(scheduled)):
        if number in calls:
            _join_small_products(calls, number, uses, tuning)
    for number, call in enumerate(scheduled):
        if number in calls and call.kernel is product:
            _run_slow_jobs_beside(calls, number)
    for (number, call), (_, following) in pairwise([*calls.items()]):
        if call.kernel is following.kernel is row_products:
            calls[number] = _eager(call)
    return calls
