"""Paged attention, up to the partial results that `merge.py` adds up.

A row's *tail* is its own run of 32 positions and the run before, so it holds every draft that the row sees.
The tail's cells are looked up one by one, in position order: that gives a row of a tree the bits of a chain.
The positions before it are cut into blocks, which the other splits take in turn. That spreads any length
of context evenly, with boundaries that depend on position alone.

A program takes one split for a tile of rows. A *line* of a tile is one query head of one row. A block that is
hidden from a row leaves its sums exactly as they were, because the cache is finite.

Scores are `[lines, cells]` and sums `[lines, head_dim]`, or both are transposed. Transposed, the cache is the
tensor core's left operand, which is unpacked in registers, and a tile may have fewer than 64 lines.
"""

# mypy: disable-error-code="assignment, misc"
# (a tuple grows in an unrolled loop, and Triton takes no annotation for it)

from typing import NamedTuple

import triton
import triton.language as tl

from forerun.backends.gpu.kernels.attention_plan import TAIL, Plan
from forerun.backends.gpu.kernels.common import INFINITY, Fixed, Pointer, Read, Tile, await_inputs, tanh
from forerun.backends.gpu.kernels.merge import LOG2_E, NO_PEAK, Merged
from forerun.backends.gpu.kernels.planes import PAGE, Plane, columns_of, load_cells, prefetch_cells, unpacked
from forerun.backends.gpu.kernels.plans import planned

LOOKED_UP = tl.constexpr(32)
"""The blocks whose pages a program holds at once: one for each thread of a warp."""


class Attention(NamedTuple):
    keys: Plane
    cached_values: Plane
    pages: Read
    windowed: Fixed
    softcap: Fixed
    group: Fixed
    transposable: Fixed
    """Weights are then added up by a product with ones, which gives the same bits either way round."""
    ptx: Fixed


class Shape(NamedTuple):
    """How `attend` is launched. None of it changes a bit of the result."""

    lines: Fixed
    across: Fixed
    """The axis along which a line of scores or sums runs: 1, or 0 if they are transposed."""
    stages: Fixed


@triton.jit
def _prefetch(layer: Attention, where: tl.tuple, CHAINED: tl.constexpr) -> None:
    """`where` is the cells' pages and offsets."""
    cells = where[0].to(tl.int64), where[1], tl.program_id(0)
    prefetch_cells(layer.keys, cells, CHAINED)
    prefetch_cells(layer.cached_values, cells, CHAINED)


@triton.jit
def _by_line(x: Tile, shape: Shape) -> Tile:
    """A number for each line, to go with a tile of scores or sums."""
    return tl.expand_dims(x, shape.across)


@triton.jit
def _begun(layer: Attention, queries: Read, own: tl.tuple, shape: Shape) -> tuple[Tile, tl.tuple]:
    """The lines' queries, and their peak, total weight and sums before any block."""
    rows, heads, real = own
    dims = columns_of(layer.keys)[None, :]
    at = queries.at + (rows * queries.stride + heads * layer.keys.head_dim)[:, None] + dims
    q = tl.load(at, real[:, None] & (dims < layer.keys.head_dim), 0)
    peak = tl.full((shape.lines,), NO_PEAK, tl.float32)
    if shape.across == 0:
        total, sums = (
            tl.zeros((PAGE, shape.lines), tl.float32),
            tl.zeros((dims.shape[1], shape.lines), tl.float32),
        )
    else:
        total, sums = (
            tl.zeros((shape.lines, 1), tl.float32),
            tl.zeros((shape.lines, dims.shape[1]), tl.float32),
        )
    return q, (peak, total, sums)


@triton.jit
def _absorb(
    layer: Attention, q: Tile, scale: float, where: tl.tuple, seen: Tile, so_far: tl.tuple, shape: Shape
) -> tuple[Tile, ...]:
    """Add a block of cells to each line's peak, total weight and sums."""
    peak, total, sums = so_far
    cells = where[0].to(tl.int64), where[1], tl.program_id(0)
    keys, values = (
        load_cells(layer.keys, cells, False),
        load_cells(layer.cached_values, cells, shape.across == 0),
    )
    keys = unpacked(layer.keys, keys, layer.ptx)
    scores = (tl.dot(keys, tl.trans(q)) if shape.across == 0 else tl.dot(q, tl.trans(keys))) * (
        scale * LOG2_E
    )
    values = unpacked(layer.cached_values, values, layer.ptx)
    if layer.softcap > 0:
        scores = tanh(scores / (layer.softcap * LOG2_E)) * (layer.softcap * LOG2_E)
    scores = tl.where(seen, scores, -INFINITY)
    higher = tl.maximum(peak, tl.max(scores, shape.across))
    fade = _by_line(tl.exp2(peak - higher), shape)
    weights = tl.exp2(scores - _by_line(higher, shape)).to(tl.float16)
    if shape.across == 0:
        sums = tl.dot(tl.trans(values), weights, sums * fade)
        added = tl.dot(tl.full((PAGE, PAGE), 1, tl.float16), weights)
    else:
        sums = tl.dot(weights, values, sums * fade)
        if layer.transposable:
            added = tl.max(tl.dot(weights, tl.full((keys.shape[0], 16), 1, tl.float16)), 1, keep_dims=True)
        else:
            added = tl.sum(weights.to(tl.float32), 1, keep_dims=True)
    # Triton would fold a plain sum into the product with ones, which rounds otherwise.
    return higher, tl.fma(total, fade, added), sums


@triton.jit
def _store(layer: Attention, out: Merged, own: tl.tuple, split: Tile, so_far: tl.tuple, shape: Shape) -> None:
    rows, heads, real = own
    peak, total, sums = so_far
    at = out.sums + ((rows * out.splits + split) * out.heads + heads).to(tl.int64) * out.head_dim
    dims = tl.expand_dims(columns_of(layer.cached_values), 1 - shape.across)
    tl.store(_by_line(at, shape) + dims, sums, _by_line(real, shape) & (dims < out.head_dim))
    weights = out.weights + 2 * ((rows * out.heads + heads) * out.splits + split)
    tl.store(weights, peak, real)
    tl.store(weights + 1, tl.max(total, shape.across), real)


@triton.jit
def _lines(layer: Attention, plan: Plan, tile: Pointer, END: tl.constexpr, shape: Shape) -> tuple[Tile, ...]:
    """The tile's first row; each line's row, head and presence; and its limits 0 and `END`."""
    first, lines = planned(tile), tl.arange(0, shape.lines)
    rows, heads = first + lines // layer.group, tl.program_id(0) * layer.group + lines % layer.group
    real = rows < planned(tile + 1)
    ends = planned(plan.limits + 4 * rows + END, real, 0)
    lowest = planned(plan.limits + 4 * rows, real, 1 << 30) if layer.windowed else ends
    return first, (rows, heads, real), (lowest, ends)


@triton.jit
def _seen(layer: Attention, limits: tl.tuple, positions: Tile, shape: Shape) -> Tile:
    positions = tl.expand_dims(positions, 1 - shape.across)
    seen = positions < _by_line(limits[1], shape)
    return seen & (positions >= _by_line(limits[0], shape)) if layer.windowed else seen


@triton.jit
def _pages(out: Merged, table: Pointer, start: Tile, stop: Tile) -> Tile:
    """Of a split's next blocks. Looking each up within the loop would take half of its stages."""
    blocks = start + tl.arange(0, LOOKED_UP) * (out.splits - 1)
    return tl.load(table + blocks * out.block // PAGE, blocks < stop, 0)


@triton.jit
def _cells(out: Merged, pages: Tile, start: Tile, index: Tile) -> tuple[Tile, Tile]:
    """The page and the offsets of one of those blocks."""
    page = tl.sum(tl.where(tl.arange(0, LOOKED_UP) == index, pages, 0))
    return page, (start + index * (out.splits - 1)) * out.block % PAGE + tl.arange(0, out.block)[:, None]


@triton.jit
def _take_split(
    layer: Attention,
    out: Merged,
    plan: Plan,
    queries: Read,
    scale: float,
    tile: Pointer,
    turn: Tile,
    shape: Shape,
    CHAINED: tl.constexpr,
) -> None:
    """The split of the tile's block number `turn`."""
    STEP: tl.constexpr = out.splits - 1
    first, own, limits = _lines(layer, plan, tile, 1, shape)
    table = layer.pages.at + planned(plan.limits + 4 * first + 3) * layer.pages.stride
    start, stop = turn, tl.cdiv(tl.max(limits[1]), out.block)
    if layer.windowed:
        start += tl.min(limits[0]) // out.block
    if start < stop:
        pages = _pages(out, table, start, stop)
        _prefetch(layer, _cells(out, pages, start, 0), CHAINED)
        await_inputs(CHAINED)
        q, so_far = _begun(layer, queries, own, shape)
        for block in tl.range(start, stop, LOOKED_UP * STEP, num_stages=1, disable_licm=True):
            count = tl.minimum(tl.cdiv(stop - block, STEP), LOOKED_UP)
            tl.assume(count > 0)
            for index in tl.range(count, num_stages=shape.stages):
                positions = (block + index * STEP) * out.block + tl.arange(0, out.block)
                seen = _seen(layer, limits, positions, shape)
                so_far = _absorb(layer, q, scale, _cells(out, pages, block, index), seen, so_far, shape)
            pages = _pages(out, table, block + LOOKED_UP * STEP, stop)
        _store(layer, out, own, start % STEP, so_far, shape)


@triton.jit
def _take_tail(
    layer: Attention,
    out: Merged,
    plan: Plan,
    queries: Read,
    scale: float,
    tile: Pointer,
    shape: Shape,
    CHAINED: tl.constexpr,
) -> None:
    first, own, limits = _lines(layer, plan, tile, 2, shape)
    origin, within, blocks = planned(plan.limits + 4 * first + 1), tl.arange(0, out.block), ()
    for index in tl.static_range(TAIL // out.block):
        blocks += (planned(plan.places + first * TAIL + index * out.block + within[:, None]),)
        _prefetch(layer, (blocks[index] // PAGE, blocks[index] % PAGE), CHAINED)
    await_inputs(CHAINED)
    q, so_far = _begun(layer, queries, own, shape)
    count = TAIL // out.block
    if shape.across == 0:  # without a real loop, ptxas 12.8 uses an operand's address before setting it
        count = tl.cdiv(tl.max(limits[1]) - origin, out.block)
    for block in tl.range(count, num_stages=min(shape.stages, 2)):
        places = blocks[0]
        for later in tl.static_range(1, TAIL // out.block):
            places = tl.where(block == later, blocks[later], places)
        seen = _seen(layer, limits, origin + block * out.block + within, shape)
        so_far = _absorb(layer, q, scale, (places // PAGE, places % PAGE), seen, so_far, shape)
    _store(layer, out, own, out.splits - 1, so_far, shape)


@triton.jit
def attend(
    layer: Attention,
    out: Merged,
    plan: Plan,
    queries: Read,
    scale: float,
    shape: Shape,
    CHAINED: tl.constexpr,
) -> None:
    """The grid is (K/V heads, programs that share the work).

    A piece of work is one split of one tile. They are numbered without gaps, so idle programs start last.
    """
    own, programs, tiles = tl.program_id(1), tl.num_programs(1), planned(plan.tiles)
    tails = planned(plan.tail_tiles)
    earlier = tiles * tl.minimum(tl.cdiv(planned(plan.longest), out.block), out.splits - 1)
    # These loops are not pipelined, since that would move their loads ahead of the wait.
    # Nothing is hoisted out of them either, since that would spill registers.
    for piece in tl.range(own, earlier, programs, num_stages=1, disable_licm=True):
        tile = plan.tiles + 1 + piece % tiles
        _take_split(layer, out, plan, queries, scale, tile, piece // tiles, shape, CHAINED)
    own = (own + programs - earlier % programs) % programs
    for piece in tl.range(own, tails, programs, num_stages=1, disable_licm=True):
        _take_tail(layer, out, plan, queries, scale, plan.tail_tiles + 1 + piece, shape, CHAINED)
    await_inputs(CHAINED)
