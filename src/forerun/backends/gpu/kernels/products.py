"""Matrix products on tensor cores, and the repacking of weights for them.

The weights are the left operand, so 16 rows fill an instruction. Each program sums one fixed *segment*
of the columns, and whoever reads the result adds the segments in order. Neither depends on the row count.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from forerun.backends.gpu.kernels.common import Fixed, Pointer, Read, Tile, await_inputs
from forerun.backends.gpu.kernels.unpack import BLOCK, SLICE, Slab, half_lines, weight_tile

MAX_SEGMENTS = tl.constexpr(16)


class Staged(NamedTuple):
    """Activations as a product reads them. A power of two for each segment keeps them within F16's range."""

    halves: Pointer
    """`[rows, blocks * BLOCK]`, in the weights' order, with room for whole tiles of rows.

    A row that is cut into *folds*, each for its own matrix, counts as that many rows.
    """
    powers: Pointer
    """`[rows, MAX_SEGMENTS]`"""
    blocks: int
    segment: int
    """In blocks."""
    kind: Fixed = tl.constexpr("staged")


@triton.jit
def segment_sums(
    slab: Slab,
    x: Staged,
    rows: Tile,
    first_output: Tile,
    segment: Tile,
    OUTPUTS: tl.constexpr,
    SLICES: tl.constexpr,
    STAGES: tl.constexpr,
    PTX: tl.constexpr,
) -> Tile:
    """`[OUTPUTS, rows]`: the slab's rows from `first_output` on, times these staged rows."""
    start = segment * x.segment
    stop = tl.minimum(start + x.segment, x.blocks)
    powers = tl.load(x.powers + rows * MAX_SEGMENTS + segment)
    sums, staged = tl.zeros((OUTPUTS, rows.shape[0]), tl.float32), rows[None, :] * (x.blocks * BLOCK)
    tl.assume(start < stop)  # or ptxas waits for each tensor-core instruction before it issues the next
    if slab.form.low_bits == 16:  # in half blocks, so that a stage needs no more shared memory than at 8 bits
        tl.assume(2 * start < 2 * stop)
        for half in tl.range(2 * start, 2 * stop, num_stages=STAGES):
            line = tl.cast(half // 2 * slab.rows + first_output, tl.int64)
            places = half * (BLOCK // 2) + staged + tl.arange(0, BLOCK // 2)[:, None]
            sums = tl.dot(half_lines(slab, line, OUTPUTS, half % 2), tl.load(x.halves + places), sums)
    else:
        places = staged + tl.arange(0, SLICES * SLICE)[:, None]
        for block in tl.range(start, stop, num_stages=STAGES):
            line = tl.cast(block * slab.rows + first_output, tl.int64)
            for first in tl.static_range(0, BLOCK // SLICE, SLICES):
                weights = weight_tile(slab, line, OUTPUTS, first, SLICES, PTX)
                sums = tl.dot(weights, tl.load(x.halves + (block * BLOCK + first * SLICE) + places), sums)
    return sums * powers[None, :]


@triton.jit
def _multiply(
    slab: Slab,
    x: Staged,
    out: Read,
    count: Tile,
    fold: Tile,
    FOLDS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SLICES: tl.constexpr,
    STAGES: tl.constexpr,
    PTX: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    first_row, output, segment = tl.program_id(0) * ROWS, tl.program_id(1) * OUTPUTS, tl.program_id(2)
    rows, outputs = first_row + tl.arange(0, ROWS), output + tl.arange(0, OUTPUTS)
    await_inputs(CHAINED)
    if first_row < count:
        staged = rows * FOLDS + fold
        sums = segment_sums(slab, x, staged, output - slab.first, segment, OUTPUTS, SLICES, STAGES, PTX)
        targets = out.at + segment * out.gap + rows[None, :] * out.stride + outputs[:, None]
        tl.store(targets, sums, rows[None, :] < count)


@triton.jit
def product(
    slabs: tl.tuple,
    x: Staged,
    out: Read,
    length: Pointer,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SLICES: tl.constexpr,
    STAGES: tl.constexpr,
    PTX: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The grid is (tiles of `ROWS`, tiles of `OUTPUTS` across all slabs, segments).

    `SLICES` go into one `tl.dot`, and `STAGES` blocks are in flight.
    """
    count, output = tl.load(length), tl.program_id(1) * OUTPUTS
    for index in tl.static_range(len(slabs)):
        if (output >= slabs[index].first) & (output < slabs[index].first + slabs[index].height):
            _multiply(slabs[index], x, out, count, 0, 1, ROWS, OUTPUTS, SLICES, STAGES, PTX, CHAINED)


@triton.jit
def _plane(slabs: tl.tuple, fold: Tile, PLANE: tl.constexpr) -> Pointer:
    plane = slabs[0][PLANE]
    for index in tl.static_range(1, len(slabs)):
        plane = tl.where(fold == index, slabs[index][PLANE], plane)
    return plane


@triton.jit
def block_product(
    slabs: tl.tuple,
    x: Staged,
    out: Read,
    length: Pointer,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SLICES: tl.constexpr,
    STAGES: tl.constexpr,
    PTX: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """As `product`, of slabs of one type and shape, each of which takes its own fold of the rows."""
    height = slabs[0].height
    fold = tl.program_id(1) * OUTPUTS // height
    low, high, scales = _plane(slabs, fold, 0), _plane(slabs, fold, 1), _plane(slabs, fold, 2)
    factors, signs = _plane(slabs, fold, 3), _plane(slabs, fold, 4)
    _multiply(
        Slab(low, high, scales, factors, signs, slabs[0].table, height, height, fold * height, slabs[0].form),
        x,
        out,
        tl.load(length),
        fold,
        len(slabs),
        ROWS,
        OUTPUTS,
        SLICES,
        STAGES,
        PTX,
        CHAINED,
    )


@triton.jit(do_not_specialize=["rows", "row_bytes", "line_bytes", "words", "plane_rows"])
def repack(
    stored: Pointer,
    plane: Pointer,
    sources: Pointer,
    flips: Pointer,
    rows: int,
    row_bytes: int,
    line_bytes: int,
    words: int,
    plane_rows: int,
    WORDS: tl.constexpr,
) -> None:
    """Fill `rows` rows of a plane from a `layout.BitMap`. The grid is (runs of `WORDS` words, blocks)."""
    index, block = tl.program_id(0) * WORDS + tl.arange(0, WORDS), tl.program_id(1)
    row, word, bit = index // words, index % words, tl.arange(0, 16)[None, :]
    source = tl.load(sources + word[:, None] * 16 + bit)
    byte = block * line_bytes + (source >> 3)
    present = (row < rows)[:, None] & (source >= 0) & (byte < row_bytes)
    bits = tl.load(stored + row[:, None] * row_bytes + byte, present, 0).to(tl.int32) >> (source & 7) & 1
    packed = tl.sum(bits << bit, 1) ^ tl.load(flips + word)
    tl.store(plane + block.to(tl.int64) * plane_rows * words + index, packed.to(tl.int16), row < rows)
