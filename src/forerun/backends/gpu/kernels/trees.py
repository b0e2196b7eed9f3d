"""Draft trees: arithmetic on `Rows.paths`, and moving an accepted path into position order."""

from typing import NamedTuple

import triton
import triton.language as tl

from forerun.backends.gpu.kernels.common import Fixed, Pointer, Tile, await_inputs
from forerun.backends.gpu.kernels.rowwise import PAGE, RUN_FIELDS, Cell

PIECE = tl.constexpr(2048)
"""The 16-bit words that one program moves for each draft."""


class Movable(NamedTuple):
    """All that a state keeps of a draft, cut into pieces. Sizes count units of `unit` 16-bit words."""

    pieces: Pointer
    """`[pieces, 3]`: where line 0 starts in a page or a log, the distance between lines, and the length."""
    paged: int
    """The pieces that lie in pages. The rest lie in logs."""
    pages: Pointer
    page_size: int
    logs: Pointer
    log_size: int
    depth: int
    unit: Fixed


@triton.jit
def depth_of(path: Tile) -> Tile:
    """The number of bits that are set."""
    pairs = path - (path >> 1 & 0x55555555)
    fours = (pairs & 0x33333333) + (pairs >> 2 & 0x33333333)
    eights = fours + (fours >> 4) & 0x0F0F0F0F
    return eights + (eights >> 8) + (eights >> 16) + (eights >> 24) & 63


@triton.jit
def draft_at(path: Tile, level: Tile) -> Tile:
    """The draft on the path that has `level` drafts before it."""
    draft = 0 * (path + level)
    for step in tl.static_range(5):
        later = draft + (16 >> step)
        draft = tl.where(depth_of(path - (path >> later << later)) <= level, later, draft)
    return draft


@triton.jit
def last_draft(path: Tile) -> Tile:
    return draft_at(path, depth_of(path) - 1)


@triton.jit
def is_displaced(path: Tile) -> Tile:
    """Whether the row lies in another cell than that of its position."""
    return (path >> 1) & ~path != 0


@triton.jit
def paths_of(paths: Pointer, rows: Tile, mask: Tile) -> Tile:
    """`paths` may be None."""
    return tl.zeros_like(rows) if paths is None else tl.load(paths + rows, mask, 0)


@triton.jit
def _line(state: Movable, table: Pointer, cell: Tile, stride: Tile) -> Tile:
    return tl.load(table + cell // PAGE).to(tl.int64) * state.page_size + cell % PAGE * stride


@triton.jit
def _move(at: Pointer, source: Tile, target: Tile, size: Tile, UNIT: tl.constexpr) -> None:
    words = tl.arange(0, PIECE)
    inside = words < size * UNIT
    tl.store(at + target * UNIT + words, tl.load(at + source * UNIT + words, inside), inside)


@triton.jit
def keep_path(
    state: Movable,
    rows: Cell,
    paths: Pointer,
    runs: Pointer,
    ends: Pointer,
    length: Pointer,
    CHAINED: tl.constexpr,
) -> None:
    """The grid is (pieces, programs that share the ends). `runs` is None if there are no logs.

    Drafts only move down, so in rising order none overwrites one that has still to move.
    """
    piece = state.pieces + 3 * tl.program_id(0)
    start, stride, size = tl.load(piece), tl.load(piece + 1), tl.load(piece + 2).to(tl.int32)
    await_inputs(CHAINED)
    for number in range(tl.program_id(1), tl.load(length), tl.num_programs(1)):
        end = tl.load(ends + number)
        path = tl.load(paths + end, end >= 0, 0)
        if is_displaced(path):
            slot, first = tl.load(rows.slots + end), tl.load(rows.cells + end) - last_draft(path)
            table = rows.pages.at + slot * rows.pages.stride
            for level in range(depth_of(path & ~(path + 1)), depth_of(path)):
                draft = draft_at(path, level)
                if tl.program_id(0) < state.paged:
                    source = start + _line(state, table, first + draft, stride)
                    target = start + _line(state, table, first + level, stride)
                    _move(state.pages, source, target, size, state.unit)
                elif runs is not None:
                    log = start + tl.load(runs + slot * RUN_FIELDS + 5).to(tl.int64) * state.log_size
                    if draft < state.depth:
                        _move(state.logs, log + draft * stride, log + level * stride, size, state.unit)
