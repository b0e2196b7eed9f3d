"""Matrix products on tensor cores, and the repacking of weights for them.

The weights are the left operand, so 16 rows fill an instruction. Each program sums one fixed *segment*
of the columns, and whoever reads the result adds the segments in order. Neither depends on the row count.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from forerun.backends.gpu.kernels.common import Fixed, Pointer, Read, Tile, await_inputs
from forerun.backends.gpu.kernels.unpack import BLOCK, SLICE, Slab, weight_tile

MAX_SEGMENTS = tl.constexpr(16)


class Staged(NamedTuple):
    """Activations as a product reads them. A power of two for each segment keeps them within F16's range."""

    halves: Pointer
    """`[rows, blocks * BLOCK]`, in the weights' order, with room for whole tiles of rows."""
    powers: Pointer
    """`[rows, MAX_SEGMENTS]`"""
    blocks: int
    segment: int
    """In blocks."""
    kind: Fixed = tl.constexpr("staged")


@triton.jit
def _multiply(
    slab: Slab,
    x: Staged,
    out: Read,
    count: Tile,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SLICES: tl.constexpr,
    STAGES: tl.constexpr,
    PTX: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    first_row, segment = tl.program_id(0) * ROWS, tl.program_id(2)
    first_output = tl.program_id(1) * OUTPUTS - slab.first
    rows, outputs = first_row + tl.arange(0, ROWS), first_output + tl.arange(0, OUTPUTS)
    start = segment * x.segment
    stop = tl.minimum(start + x.segment, x.blocks)
    await_inputs(CHAINED)
    if first_row < count:
        powers = tl.load(x.powers + rows * MAX_SEGMENTS + segment)
        places = rows[None, :] * (x.blocks * BLOCK) + tl.arange(0, SLICES * SLICE)[:, None]
        sums = tl.zeros((OUTPUTS, ROWS), tl.float32)
        tl.assume(start < stop)  # or ptxas waits for each tensor-core instruction before it issues the next
        for block in tl.range(start, stop, num_stages=STAGES):
            line = tl.cast(block * slab.rows + first_output, tl.int64)
            for first in tl.static_range(0, BLOCK // SLICE, SLICES):
                weights = weight_tile(slab, line, OUTPUTS, first, SLICES, PTX)
                sums = tl.dot(weights, tl.load(x.halves + (block * BLOCK + first * SLICE) + places), sums)
        targets = out.at + segment * out.gap + slab.first + rows[None, :] * out.stride + outputs[:, None]
        tl.store(targets, sums * powers[None, :], rows[None, :] < count)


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
        if (output >= slabs[index].first) & (output < slabs[index].first + slabs[index].rows):
            _multiply(slabs[index], x, out, count, ROWS, OUTPUTS, SLICES, STAGES, PTX, CHAINED)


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
    tl.store(plane + block * plane_rows * words + index, packed.to(tl.int16), row < rows)
