"""How a step's rows are cut up for `attention.py`, and where each row's tail lies.

A launch takes one *section* of the rows. Only long steps have several, which take turns in one buffer.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from forerun.backends.gpu.kernels.common import Pointer, Tile
from forerun.backends.gpu.kernels.plans import begin_plan, end_plan
from forerun.backends.gpu.kernels.rowwise import PAGE, Cell
from forerun.backends.gpu.kernels.trees import depth_of, draft_at, is_displaced, last_draft, paths_of
from forerun.contracts.batch import TREE_DRAFTS

RUN = tl.constexpr(TREE_DRAFTS + 1)
TAIL = tl.constexpr(2 * RUN.value)
PLANNED_ROWS = tl.constexpr(4)
"""Of one program of `plan_attention`."""
SPARE = tl.constexpr(4)
"""A section's part of a plan's lists is this much longer than the section."""


class Plan(NamedTuple):
    """What all layers with the same rows and window share. The first three have a part for each section."""

    tiles: Pointer
    """Their number, each one's first row in the section, and the end. A tile's rows are of one sequence."""
    tail_tiles: Pointer
    """The same, for tiles whose rows also have their tails in the same cells."""
    longest: Pointer
    """The most positions that any row has before its tail."""
    limits: Pointer
    """As in `Merged`."""
    places: Pointer
    """`[rows, TAIL]`: `page * PAGE + offset` for each position of the row's tail."""


@triton.jit
def _larger(a: Tile, b: Tile) -> Tile:
    return tl.maximum(a, b)


@triton.jit
def _tail(kv_lens: Tile) -> Tile:
    return tl.maximum(kv_lens - 1 - RUN, 0) // RUN * RUN


@triton.jit
def _cut(tiles: Pointer, new: Tile, rows: Tile, count: Tile, HEIGHT: tl.constexpr) -> None:
    """A tile starts at each `new` row, and where the one before is full."""
    leads = (rows < count) & ((rows - tl.associative_scan(tl.where(new, rows, 0), 0, _larger)) % HEIGHT == 0)
    total = tl.sum(leads.to(tl.int32))
    tl.store(tiles + tl.cumsum(leads.to(tl.int32)), rows, leads)
    tl.store(tiles, total)
    tl.store(tiles + 1 + total, count)


@triton.jit
def plan_attention(
    plan: Plan,
    where: Cell,
    kv_lens: Pointer,
    paths: Pointer,
    length: Pointer,
    section: int,
    WINDOW: tl.constexpr,
    HEIGHT: tl.constexpr,
    SECTIONS: tl.constexpr,
    ROOM: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Two programs cut each section's tiles, and the others take `PLANNED_ROWS`. `paths` may be None."""
    begin_plan(CHAINED)
    program, count = tl.program_id(0), tl.load(length)
    if program < 2 * SECTIONS:
        start, part, ranks = program // 2 * section, program // 2 * (section + SPARE), tl.arange(0, ROOM)
        every, size = start + ranks, tl.minimum(tl.maximum(count - start, 0), section)
        inside = ranks < size
        follows = inside & (ranks > 0)
        new = tl.load(where.slots + every, inside, 0) != tl.load(where.slots + every - 1, follows, -1)
        if program % 2 == 0:
            _cut(plan.tiles + part, new, ranks, size, HEIGHT)
        else:
            own, earlier = tl.load(kv_lens + every, inside, 0), tl.load(kv_lens + every - 1, follows, 0)
            tl.store(plan.longest + part, _tail(tl.max(own)))
            alone = is_displaced(paths_of(paths, every, inside))
            alone |= is_displaced(paths_of(paths, every - 1, follows))
            _cut(plan.tail_tiles + part, new | alone | (_tail(own) != _tail(earlier)), ranks, size, HEIGHT)
    else:
        rows = (program - 2 * SECTIONS) * PLANNED_ROWS + tl.arange(0, PLANNED_ROWS)[:, None]
        real = rows < count
        slot, cell = tl.load(where.slots + rows, real, 0), tl.load(where.cells + rows, real, 0)
        end, path = tl.load(kv_lens + rows, real, 0), paths_of(paths, rows, real)
        lowest = tl.maximum(tl.where(path == 0, cell + 1, end) - WINDOW, 0) if WINDOW else 0 * end
        tl.store(plan.limits + 4 * rows, lowest, real)
        tl.store(plan.limits + 4 * rows + 1, _tail(end), real)
        tl.store(plan.limits + 4 * rows + 2, end, real)
        tl.store(plan.limits + 4 * rows + 3, slot, real)
        within = tl.arange(0, TAIL)[None, :]
        cells = _tail(end) + within
        if paths is not None:
            first = cell - last_draft(path)
            drafted = (cells >= first) & (cells < first + depth_of(path))
            cells = tl.where(drafted, first + draft_at(path, cells - first), cells)
        pages = tl.load(where.pages.at + slot * where.pages.stride + cells // PAGE, real & (end > 0), 0)
        tl.store(plan.places + rows * TAIL + within, pages * PAGE + cells % PAGE, real)
    end_plan(CHAINED)
