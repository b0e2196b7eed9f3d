"""Matrix products on tensor cores, and the repacking of weights for them.

The weights are the left operand, so 16 rows fill an instruction. Each program sums one fixed *segment*
of the columns, and whoever reads the result adds the segments in order. Neither depends on the row count.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from forerun.backends.gpu.kernels.common import Fixed, Pointer, Read, Tile, await_inputs
from forerun.backends.gpu.kernels.prefetch import fetch_lines
from forerun.backends.gpu.kernels.unpack import BLOCK, SLICE, Slab, half_lines, inverse_gain, weight_tile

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


class Loop(NamedTuple):
    """How a program goes through its segment."""

    rows: Fixed
    outputs: Fixed
    slices: Fixed
    """In one `tl.dot`."""
    stages: Fixed
    """The blocks in flight."""
    ptx: Fixed
    masked: Fixed
    """Whether rows that do not exist are left unread, which spares the L2 cache."""
    prefetched: Fixed
    """The blocks that are fetched before the wait."""


@triton.jit
def fetch_segment(slab: Slab, x: Staged, first_output: Tile, segment: Tile, wanted: Tile, loop: Loop) -> None:
    if loop.prefetched > 0:
        start = segment * x.segment
        for block in range(start, tl.minimum(start + tl.minimum(x.segment, loop.prefetched), x.blocks)):
            fetch_lines(slab, tl.cast(block * slab.rows + first_output, tl.int64), wanted, loop.outputs)


@triton.jit
def _staged(places: Tile, real: Tile, loop: Loop) -> Tile:
    return tl.load(places, real[None, :], 0) if loop.masked else tl.load(places)


@triton.jit
def segment_sums(
    slab: Slab, x: Staged, rows: Tile, real: Tile, first_output: Tile, segment: Tile, loop: Loop
) -> Tile:
    """`[outputs, rows]`: the slab's rows from `first_output` on, times the staged rows that are `real`."""
    start = segment * x.segment
    stop = tl.minimum(start + x.segment, x.blocks)
    powers = tl.load(x.powers + rows * MAX_SEGMENTS + segment, real, 0)
    sums, staged = tl.zeros((loop.outputs, loop.rows), tl.float32), rows[None, :] * (x.blocks * BLOCK)
    inverse = inverse_gain(slab)
    tl.assume(start < stop)  # or ptxas waits for each tensor-core instruction before it issues the next
    if slab.form.low_bits == 16:  # in half blocks, so that a stage needs no more shared memory than at 8 bits
        tl.assume(2 * start < 2 * stop)
        for half in tl.range(2 * start, 2 * stop, num_stages=loop.stages):
            line = tl.cast(half // 2 * slab.rows + first_output, tl.int64)
            places = half * (BLOCK // 2) + staged + tl.arange(0, BLOCK // 2)[:, None]
            weights = half_lines(slab, line, loop.outputs, half % 2)
            sums = tl.dot(weights, _staged(x.halves + places, real, loop), sums)
    else:
        places = staged + tl.arange(0, loop.slices * SLICE)[:, None]
        for block in tl.range(start, stop, num_stages=loop.stages):
            line = tl.cast(block * slab.rows + first_output, tl.int64)
            for first in tl.static_range(0, BLOCK // SLICE, loop.slices):
                weights = weight_tile(slab, line, loop.outputs, first, loop.slices, loop.ptx)
                halves = _staged(x.halves + (block * BLOCK + first * SLICE) + places, real, loop)
                sums = tl.dot(weights, halves, sums)
    return sums * inverse * powers[None, :]


@triton.jit
def multiply(
    slab: Slab,
    x: Staged,
    out: Read,
    count: Tile,
    output: Tile,
    fold: Tile,
    FOLDS: tl.constexpr,
    loop: Loop,
    CHAINED: tl.constexpr,
) -> None:
    first_row, segment = tl.program_id(0) * loop.rows, tl.program_id(2)
    rows, outputs = first_row + tl.arange(0, loop.rows), output + tl.arange(0, loop.outputs)
    fetch_segment(slab, x, output - slab.first, segment, first_row < count, loop)
    await_inputs(CHAINED)
    if first_row < count:
        sums = segment_sums(slab, x, rows * FOLDS + fold, rows < count, output - slab.first, segment, loop)
        targets = out.at + segment * out.gap + rows[None, :] * out.stride + outputs[:, None]
        tl.store(targets, sums, rows[None, :] < count)


@triton.jit
def multiply_slabs(
    slabs: tl.tuple, x: Staged, out: Read, count: Tile, output: Tile, loop: Loop, CHAINED: tl.constexpr
) -> None:
    for index in tl.static_range(len(slabs)):
        if (output >= slabs[index].first) & (output < slabs[index].first + slabs[index].height):
            multiply(slabs[index], x, out, count, output, 0, 1, loop, CHAINED)


@triton.jit
def product(
    slabs: tl.tuple, x: Staged, out: Read, length: Pointer, loop: Loop, CHAINED: tl.constexpr
) -> None:
    """The grid is (tiles of rows, tiles of outputs across all slabs, segments)."""
    count, output = tl.load(length), tl.program_id(1) * loop.outputs
    multiply_slabs(slabs, x, out, count, output, loop, CHAINED)


@triton.jit
def _plane(slabs: tl.tuple, fold: Tile, PLANE: tl.constexpr) -> Pointer:
    plane = slabs[0][PLANE]
    for index in tl.static_range(1, len(slabs)):
        plane = tl.where(fold == index, slabs[index][PLANE], plane)
    return plane


@triton.jit
def block_product(
    slabs: tl.tuple, x: Staged, out: Read, length: Pointer, loop: Loop, CHAINED: tl.constexpr
) -> None:
    """As `product`, of slabs of one type and shape, each of which takes its own fold of the rows."""
    height = slabs[0].height
    fold = tl.program_id(1) * loop.outputs // height
    low, high, scales = _plane(slabs, fold, 0), _plane(slabs, fold, 1), _plane(slabs, fold, 2)
    factors, signs, table = _plane(slabs, fold, 3), _plane(slabs, fold, 4), _plane(slabs, fold, 5)
    multiply(
        Slab(low, high, scales, factors, signs, table, height, height, fold * height, slabs[0].form),
        x,
        out,
        tl.load(length),
        tl.program_id(1) * loop.outputs,
        fold,
        len(slabs),
        loop,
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
