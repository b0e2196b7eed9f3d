"""The best token of each class of a drafter's logits, from which `drafts.next_beam` takes a guess's children.

*Winners* are `[rows, COPIES, CLASSES]` ranks of a logit and its token. Programs raise them by atomic maxima,
and are dealt to the copies so that few wait for one address. Whoever reads them leaves them clear.
"""

import triton
import triton.language as tl

from forerun.backends.gpu.kernels.common import Pointer, Read, Tile, await_inputs, field, summed
from forerun.backends.gpu.kernels.products import MAX_SEGMENTS, Staged
from forerun.backends.gpu.kernels.rowwise import evaluate
from forerun.backends.gpu.kernels.sampling import NO_RANK, ranks_of
from forerun.backends.gpu.kernels.unpack import BLOCK, Slab, inverse_gain, weights_at, whole_lines
from forerun.contracts import loop

CLASSES, COPIES = tl.constexpr(loop.CLASSES), tl.constexpr(4)
TILE_ROWS = tl.constexpr(16)
LARGEST = tl.constexpr(1e30)


@triton.jit
def _bounded(logits: Tile) -> Tile:
    return tl.where(logits > -LARGEST, tl.minimum(logits, LARGEST), -LARGEST)


@triton.jit
def _enter(winners: Pointer, rows: Tile, best: Tile, columns: Tile, ids: Pointer, real: Tile) -> None:
    """A program's best logit of each class, and its column."""
    tokens = columns if ids is None else tl.load(ids + columns, real, 0)
    at = winners + (rows * COPIES + tl.program_id(1) % COPIES) * CLASSES + columns % CLASSES
    tl.atomic_max(at, ranks_of(best, tokens, real), real, sem="relaxed")


@triton.jit
def take_winners(winners: Pointer, rows: Tile) -> Tile:
    """`[rows, CLASSES]`"""
    lines = rows[:, None, None] * COPIES + tl.arange(0, COPIES)[None, :, None]
    at = winners + lines * CLASSES + tl.arange(0, CLASSES)[None, None, :]
    ranks = tl.max(tl.load(at), 1)
    tl.debug_barrier()
    tl.store(at, NO_RANK)
    return ranks


@triton.jit
def clear_winners(winners: Pointer, CHAINED: tl.constexpr) -> None:
    """The grid is (rows,)."""
    await_inputs(CHAINED)
    tl.store(winners + tl.program_id(0) * (COPIES * CLASSES) + tl.arange(0, COPIES * CLASSES), NO_RANK)


@triton.jit
def class_winners(
    logits: tl.tuple,
    places: Pointer,
    ids: Pointer,
    winners: Pointer,
    length: Pointer,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The grid is (rows, chunks of columns). `places` and `ids` may be None."""
    await_inputs(CHAINED)
    row, first = tl.program_id(0), tl.program_id(1) * CHUNK
    if row < tl.load(length):
        columns = first + tl.arange(0, CHUNK // CLASSES)[:, None] * CLASSES + tl.arange(0, CLASSES)[None, :]
        real = columns < WIDTH
        scores = evaluate(logits, row if places is None else tl.load(places + row), columns, real)
        scores = tl.where(real, _bounded(scores), -2 * LARGEST)
        best = tl.max(scores, 0)
        column = tl.min(tl.where(scores == best[None, :], columns, WIDTH), 0)
        _enter(winners, row, best, column, ids, column < WIDTH)


@triton.jit
def biased_winners(
    logits: tl.tuple,
    places: Pointer,
    x: Staged,
    slab: Slab,
    ids: Pointer,
    winners: Pointer,
    length: Pointer,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
    STAGES: tl.constexpr,
    PTX: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """`class_winners` of the logits plus a product of `BLOCKS` blocks, whose sums never leave the registers.

    The grid is (tiles of rows, programs that take tiles of outputs in turn). A tile has one output of each
    class, so a thread meets the same classes in all of them, and keeps its own best. `ids` may be None.
    """
    count, first_row = tl.load(length), tl.program_id(0) * TILE_ROWS
    rows, classes = first_row + tl.arange(0, TILE_ROWS)[None, :], tl.arange(0, CLASSES)[:, None]
    real = rows < count
    await_inputs(CHAINED)
    if first_row < count:
        sources = tl.load(places + rows, real, 0)
        factors = inverse_gain(slab) * tl.load(x.powers + rows * MAX_SEGMENTS, real, 0)
        staged = x.halves + rows * (BLOCKS * BLOCK) + tl.arange(0, BLOCK)[:, None]
        best = tl.full((CLASSES, TILE_ROWS), -2 * LARGEST, tl.float32)
        starts = tl.full((CLASSES, TILE_ROWS), WIDTH, tl.int32)
        for start in tl.range(
            tl.program_id(1) * CLASSES, WIDTH, tl.num_programs(1) * CLASSES, num_stages=STAGES
        ):
            sums = tl.zeros((CLASSES, TILE_ROWS), tl.float32)
            for block in range(BLOCKS):
                weights = whole_lines(slab, tl.cast(block * slab.rows + start, tl.int64), CLASSES, PTX)
                sums = tl.dot(weights, tl.load(staged + block * BLOCK, real, 0), sums)
            inside = real & (start + classes < WIDTH)
            scores = _bounded(summed(logits, sources, start + classes, inside) + sums * factors)
            better = inside & (scores > best)
            best, starts = tl.where(better, scores, best), tl.where(better, start, starts)
        _enter(winners, rows, best, starts + classes, ids, starts < WIDTH)


@triton.jit
def score_top(
    top: Read,
    logprobs: Read,
    places: Pointer,
    queries: tl.tuple,
    table: Slab,
    winners: Pointer,
    length: Pointer,
    RANK: tl.constexpr,
    PADDED: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The grid is (rows, top tokens). Each is the winner of a class of its own."""
    await_inputs(CHAINED)
    row, place = tl.program_id(0), tl.program_id(1)
    if row < tl.load(length):
        draw, columns = tl.load(places + row), tl.arange(0, PADDED)[None, :]
        token, real = field(top, draw, place), columns < RANK
        products = evaluate(queries, row, columns, real) * weights_at(table, token, columns, real)
        score = field(logprobs, draw, 1 + place) + tl.sum(tl.where(real, products, 0.0))
        tl.store(winners + row * (COPIES * CLASSES) + place, ranks_of(_bounded(score), token, True))
