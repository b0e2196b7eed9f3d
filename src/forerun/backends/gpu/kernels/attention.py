"""Paged attention, up to the partial results that `merge.py` adds up.

A row's *tail* is its own run of 32 positions and the run before, so it holds every draft that the row sees.
The tail's cells are looked up one by one, in position order: that gives a row of a tree the bits of a chain.
The positions before it are cut into blocks, which the other splits take in turn. That spreads any length
of context evenly, with boundaries that depend on position alone.

A program takes one split for a tile of rows. A block that is hidden from a row leaves its sums exactly as
they were, because the cache is finite.

A launch takes one *section* of a step's rows. Only long steps have several, which take turns in one buffer.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from forerun.backends.gpu.kernels.common import (
    INFINITY,
    Fixed,
    Pointer,
    Read,
    Tile,
    await_inputs,
    tanh,
)
from forerun.backends.gpu.kernels.merge import LOG2_E, NO_PEAK, Merged
from forerun.backends.gpu.kernels.planes import Plane, columns_of, prefetch_cells, read_cells
from forerun.backends.gpu.kernels.plans import begin_plan, end_plan, planned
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


class Attention(NamedTuple):
    keys: Plane
    cached_values: Plane
    pages: Read
    windowed: Fixed
    softcap: Fixed
    group: Fixed
    ptx: Fixed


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


@triton.jit
def _prefetch(layer: Attention, pages: Tile, offsets: Tile, CHAINED: tl.constexpr) -> None:
    prefetch_cells(layer.keys, (pages.to(tl.int64), offsets, tl.program_id(0)), CHAINED)
    prefetch_cells(layer.cached_values, (pages.to(tl.int64), offsets, tl.program_id(0)), CHAINED)


@triton.jit
def _absorb(
    layer: Attention, q: Tile, scale: float, pages: Tile, offsets: Tile, seen: Tile, so_far: tl.tuple
) -> tuple[Tile, ...]:
    """Add a block of cells to each line's peak, total weight and sums."""
    peak, total, sums = so_far
    cells = pages.to(tl.int64), offsets, tl.program_id(0)
    keys, values = read_cells(layer.keys, cells, layer.ptx), read_cells(layer.cached_values, cells, layer.ptx)
    scores = tl.dot(q, tl.trans(keys)) * (scale * LOG2_E)
    if layer.softcap > 0:
        scores = tanh(scores / (layer.softcap * LOG2_E)) * (layer.softcap * LOG2_E)
    scores = tl.where(seen, scores, -INFINITY)
    higher = tl.maximum(peak, tl.max(scores, 1))
    fade, weights = tl.exp2(peak - higher), tl.exp2(scores - higher[:, None]).to(tl.float16)
    total = total * fade + tl.sum(weights.to(tl.float32), 1)
    return higher, total, tl.dot(weights, values, sums * fade[:, None])


@triton.jit
def _take_split(
    layer: Attention,
    out: Merged,
    plan: Plan,
    queries: Read,
    scale: float,
    tile: Pointer,
    turn: Tile,
    OF_TAIL: tl.constexpr,
    LINES: tl.constexpr,
    STAGES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The tail, or the split of the tile's block number `turn`. A line is one query head of one row."""
    lines, within = tl.arange(0, LINES), tl.arange(0, out.block)
    first = planned(tile)
    rows, heads = first + lines // layer.group, tl.program_id(0) * layer.group + lines % layer.group
    real = rows < planned(tile + 1)
    lowest = planned(plan.limits + 4 * rows, real, 1 << 30) if layer.windowed else None
    ends = planned(plan.limits + 4 * rows + (2 if OF_TAIL else 1), real, 0)
    if OF_TAIL:
        origin, places = planned(plan.limits + 4 * first + 1), plan.places + first * TAIL
        start, stop, split = 0, TAIL // out.block, out.splits - 1
        tail = planned(places + tl.arange(0, TAIL))[:, None]
        _prefetch(layer, tail // PAGE, tail % PAGE, CHAINED)
    else:
        origin, table = 0, layer.pages.at + planned(plan.limits + 4 * first + 3) * layer.pages.stride
        start, stop = turn, tl.cdiv(tl.max(ends), out.block)
        if layer.windowed:
            start += tl.min(lowest) // out.block
        split = start % (out.splits - 1)
        if start < stop:
            page = tl.load(table + start * out.block // PAGE)
            _prefetch(layer, page, start * out.block % PAGE + within[:, None], CHAINED)
    if start < stop:
        await_inputs(CHAINED)
        dims = columns_of(layer.keys)
        used = real[:, None] & (dims < out.head_dim)
        q = tl.load(queries.at + (rows * queries.stride + heads * out.head_dim)[:, None] + dims, used, 0)
        peak, total = tl.full((LINES,), NO_PEAK, tl.float32), tl.zeros((LINES,), tl.float32)
        sums = tl.zeros((LINES, dims.shape[1]), tl.float32)
        if not OF_TAIL:
            tl.assume(start < stop)
        for block in tl.range(start, stop, 1 if OF_TAIL else out.splits - 1, num_stages=STAGES):
            if OF_TAIL:
                place = tl.load(places + block * out.block + within[:, None])
                pages, offsets = place // PAGE, place % PAGE
            else:
                pages = tl.load(table + block * out.block // PAGE)
                offsets = block * out.block % PAGE + within[:, None]
            positions = origin + within[None, :] + block * out.block
            seen = positions < ends[:, None]
            if layer.windowed:
                seen &= positions >= lowest[:, None]  # type: ignore[index]
            peak, total, sums = _absorb(layer, q, scale, pages, offsets, seen, (peak, total, sums))
        partials = ((rows * out.splits + split) * out.heads + heads).to(tl.int64)
        dims = columns_of(layer.cached_values)
        tl.store(
            out.sums + partials[:, None] * out.head_dim + dims, sums, real[:, None] & (dims < out.head_dim)
        )
        weights = out.weights + 2 * ((rows * out.heads + heads) * out.splits + split)
        tl.store(weights, peak, real)
        tl.store(weights + 1, total, real)


@triton.jit
def attend(
    layer: Attention,
    out: Merged,
    plan: Plan,
    queries: Read,
    scale: float,
    LINES: tl.constexpr,
    STAGES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The grid is (K/V heads, programs that share the work).

    A piece of work is one split of one tile. They are numbered without gaps, so idle programs start last.
    """
    own, programs, tiles = tl.program_id(1), tl.num_programs(1), planned(plan.tiles)
    tails = planned(plan.tail_tiles)
    earlier = tiles * tl.minimum(tl.cdiv(planned(plan.longest), out.block), out.splits - 1)
    # These loops are not pipelined, since that would move their loads ahead of the wait.
    for piece in tl.range(own, earlier, programs, num_stages=1):
        tile = plan.tiles + 1 + piece % tiles
        _take_split(layer, out, plan, queries, scale, tile, piece // tiles, False, LINES, STAGES, CHAINED)
    for piece in tl.range((own + programs - earlier % programs) % programs, tails, programs, num_stages=1):
        tail = plan.tail_tiles + 1 + piece
        _take_split(layer, out, plan, queries, scale, tail, 0, True, LINES, min(STAGES, 3), CHAINED)
    await_inputs(CHAINED)
