"""Reading weights in the CPU's layout (`backends/cpu/layout.py`), as `cpu/kernels/tiles.py` does.

On the card, an expert's part of a slab is its units in order, and then its headers. Both are read as 32-bit
words, so a *quad* is one word for each output.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from forerun.backends.cpu import layout
from forerun.backends.gpu.kernels.common import Fixed, Pointer, Tile

LANES, HALVES, STEP, TILE = map(tl.constexpr, (layout.LANES, layout.HALVES, layout.STEP, layout.TILE))
ONES = tl.constexpr(0x01010101)


class Format(NamedTuple):
    """A `Layout` and its `WeightType`. Sizes are in words."""

    bits: Fixed
    group: Fixed
    zero: Fixed
    minimums: Fixed
    subscales: Fixed
    subbits: Fixed
    subzero: Fixed
    unit: Fixed
    exponents: Fixed
    gridded: Fixed
    coded: Fixed
    """Whether it has a codebook."""
    block_steps: Fixed
    unit_words: Fixed
    header_words: Fixed
    factor_words: Fixed


class Slab(NamedTuple):
    """One slab of every expert of a layer. Places in the cache's memory count lines of 16 words."""

    memory: Pointer
    slots: Pointer
    """`[experts]`: the line at which each one starts, or -1 if the cache lacks it."""
    table: Pointer
    """For a codebook, `[256]` pairs of entries. For a grid, `[256, 2]` words of sizes."""
    offset: int
    """Of this slab, from an expert's start."""
    streamed: int
    """Where this slab of expert 0 lands when it is streamed. The others follow, `lines` apart."""
    lines: Fixed
    tiles: Fixed
    blocks: Fixed
    format: Format


@triton.jit
def units_at(slab: Slab, words: Pointer, outputs: Tile, step: Tile) -> Pointer:
    """Each output's first word of this step. `words` is the expert's slab."""
    STEPS: tl.constexpr = slab.blocks * slab.format.block_steps
    first = (outputs // TILE * STEPS * HALVES + outputs // LANES % HALVES) * slab.format.unit_words
    return words + first + outputs % LANES + step * (HALVES * slab.format.unit_words)


@triton.jit
def headers_at(slab: Slab, words: Pointer, outputs: Tile, block: Tile) -> Pointer:
    """The header of each output's half."""
    UNITS: tl.constexpr = slab.tiles * slab.blocks * slab.format.block_steps * HALVES * slab.format.unit_words
    first = (outputs // TILE * slab.blocks * HALVES + outputs // LANES % HALVES) * slab.format.header_words
    return words + UNITS + first + block * (HALVES * slab.format.header_words)


@triton.jit
def _codes(planes: Pointer, quad: Tile, COUNT: tl.constexpr, BITS: tl.constexpr) -> Tile:
    """Four values a word, from a lane's planes of `COUNT` quads."""
    LOW: tl.constexpr = 8 if BITS == 8 else 4 if BITS >= 4 else 2
    LOW_MASK: tl.constexpr = 15 if BITS >= 4 else 3
    STACKED: tl.constexpr = 8 // LOW
    words = tl.load(planes + quad // STACKED * LANES)
    if BITS < 8:
        words = words >> quad % STACKED * LOW & LOW_MASK * ONES
    if BITS > LOW:
        HIGH: tl.constexpr = 2 if BITS == 6 else 1
        high = tl.load(planes + (COUNT // STACKED + quad // (8 // HIGH)) * LANES)
        words |= (high >> quad % (8 // HIGH) * HIGH & (2 * HIGH - 1) * ONES) << LOW
    return words


@triton.jit
def weights_of(slab: Slab, units: Pointer, quad: Tile) -> Tile:
    """Words of four signed bytes: columns `4 * quad` to `4 * quad + 3` of a step, less their zero."""
    TOPS: tl.constexpr = -0x7F7F7F80  # 0x80808080
    if slab.format.gridded:
        entry, parities = tl.load(units) >> quad // 2 * 8 & 255, tl.load(units + LANES) >> quad // 2 * 8 & 127
        negative = ((parities ^ parities << 1) >> quad % 2 * 4 & 15) * 0x00204081 & ONES  # a bit to a byte
        words = (tl.load(slab.table + 2 * entry + quad % 2) ^ negative * 255) + negative
    else:
        words = _codes(units, quad, 8, slab.format.bits)
        if slab.format.coded:
            pairs = words | words >> 4
            words = tl.load(slab.table + (pairs & 255)) | tl.load(slab.table + (pairs >> 16 & 255)) << 16
        elif slab.format.zero:  # no byte borrows from the next
            words = (words + (128 - slab.format.zero) * ONES) ^ TOPS
    return words


@triton.jit
def _factor(format: Format, headers: Pointer, lanes: Tile, index: Tile) -> Tile:
    if format.exponents:
        word = tl.load(headers + lanes // 4)
        factor = ((word >> lanes % 4 * 8 & 255) << 23).to(tl.float32, bitcast=True)
    else:
        word = tl.load(headers + index * (LANES // 2) + lanes // 2)
        factor = (word >> lanes % 2 * 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    return factor * format.unit


@triton.jit
def scales_of(
    format: Format,
    headers: Pointer,
    units: Pointer,
    lanes: Tile,
    run: Tile,
    GROUP: tl.constexpr,
    MINIMUM: tl.constexpr,
) -> Tile:
    """Each output's scale, or its minimum, for group `run + GROUP` of its block. `run` is a multiple of 4."""
    INDEX: tl.constexpr = GROUP + MINIMUM * (format.block_steps * STEP // format.group)
    if format.gridded:
        odd = ((tl.load(units + LANES) >> 7 & ONES) * 0x01020408 >> 23 | 1) & 31
        scale = _factor(format, headers, lanes, 0) * odd.to(tl.float32)
    elif format.subscales:
        planes = headers + format.factor_words + lanes
        word = _codes(planes, run // 4 + INDEX // 4, format.subscales // 4, format.subbits)
        second = ((word >> INDEX % 4 * 8 & 255) - format.subzero).to(tl.float32)
        scale = _factor(format, headers, lanes, MINIMUM) * (1.0 - 2 * MINIMUM) * second
    else:
        scale = _factor(format, headers, lanes, run + INDEX)
    return scale
