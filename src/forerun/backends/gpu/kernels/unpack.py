"""From the 16-bit words of `gpu/layout.py` to weights."""

from typing import NamedTuple

import triton
import triton.language as tl

from forerun.backends.gpu import layout
from forerun.backends.gpu.kernels.common import Fixed, Pointer, Tile
from forerun.backends.gpu.kernels.words import (
    affine,
    as_half,
    beside,
    biased,
    book_entry,
    constant,
    extract,
    fused,
    gather,
    insert,
    look_up,
    shifted,
    subnormal,
)

BLOCK = tl.constexpr(layout.BLOCK)
SLICE = tl.constexpr(layout.SLICE)
LANES = tl.constexpr(layout.LANES)
PLANE_BITS = tl.constexpr(12)
BOOKED, FP4, GRIDDED = map(tl.constexpr, (layout.BOOKED, layout.FP4, layout.GRIDDED))

SCALE_BOOST, MINIMUM_BOOST = map(tl.constexpr, (layout.SCALE_BOOST, layout.MINIMUM_BOOST))

RANK_STEP = tl.constexpr(139 / 64)
"""The grid's sizes are 1, 25/8 and 43/8. F16 rounds `129 + rank * RANK_STEP` to just those, plus 128."""


class Form(NamedTuple):
    """A weight type, mostly as `weights.quant.WeightType` describes it."""

    style: Fixed
    """From `layout.style`."""
    low_bits: Fixed
    high_bits: Fixed
    group: Fixed
    zero: Fixed
    minimums: Fixed
    two_levels: Fixed
    subzero: Fixed
    book: Fixed
    """A byte for each code: 128 plus its entry."""
    unit: Fixed
    exponents: Fixed
    gained: Fixed
    """Whether it has a gain, as `layout` describes."""
    words: Fixed
    """`PLANE_BITS` for each plane: the words of a line."""


class Slab(NamedTuple):
    """Rows of one type. Each plane is `[blocks, rows, words]`; one that the type lacks is never read."""

    low: Pointer
    high: Pointer
    scales: Pointer
    factors: Pointer
    signs: Pointer
    table: Pointer
    """`layout.grid_words`, or the inverse of the gain in F32."""
    rows: int
    height: int
    """The rows of one expert, or else all of them."""
    first: int
    """The column of the product's result that its first row gives."""
    form: Form


@triton.jit
def _load(plane: Pointer, line: Tile, LINES: tl.constexpr, STRIDE: tl.constexpr, WORDS: tl.constexpr) -> Tile:
    return tl.load(
        plane + line * STRIDE + (tl.arange(0, LINES)[:, None] * STRIDE + tl.arange(0, WORDS)[None, :])
    )


@triton.jit
def _by_lane(plane: Pointer, line: Tile, LINES: tl.constexpr) -> Tile:
    words = _load(plane, line, LINES, LANES, LANES)[:, None, :]
    return tl.reshape(tl.broadcast_to(words, (LINES, SLICE // LANES, LANES)), (LINES, SLICE))


@triton.jit
def _fields(
    plane: Pointer,
    line: Tile,
    LINES: tl.constexpr,
    BITS: tl.constexpr,
    INDEX: tl.constexpr,
    PTX: tl.constexpr,
) -> Tile:
    """`[LINES, SLICE]` words, in which slice `INDEX` has its field at bit `INDEX * BITS % 16`."""
    words = _load(plane + INDEX * BITS // 16 * SLICE, line, LINES, 16 * BITS, min(16 * BITS, SLICE))
    if BITS == 1:
        words = beside(words, shifted(words, 4, PTX))
    if BITS <= 2:
        words = beside(words, shifted(words, 8, PTX))
    return words


@triton.jit
def _factors(slab: Slab, line: Tile, LINES: tl.constexpr) -> Tile:
    """`[LINES, 1]`: both words of a line, as one."""
    return tl.load(slab.factors.to(tl.pointer_type(tl.int32)) + line + tl.arange(0, LINES))[:, None]


@triton.jit
def _power(exponents: Tile) -> Tile:
    return (exponents.to(tl.int32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _scales(
    slab: Slab, line: Tile, LINES: tl.constexpr, INDEX: tl.constexpr, PTX: tl.constexpr
) -> tuple[Tile, Tile]:
    """The F16 scale and minimum of each weight in a slice."""
    words = _by_lane(slab.scales, line, LINES)
    nothing = tl.zeros(words.shape, tl.float16)
    minimum = nothing
    if slab.form.two_levels:
        BITS: tl.constexpr = slab.form.group // 2 // (1 + slab.form.minimums)
        START: tl.constexpr = INDEX * LANES // slab.form.group * (slab.form.group // 2)
        factors = _factors(slab, line, LINES)
        factor = tl.broadcast_to(as_half(factors.to(tl.int16)), words.shape)
        bits = biased(words, START, min(BITS, 8), 0, PTX)
        scale = affine(bits, 1024 + slab.form.subzero, factor, nothing, PTX)
        if slab.form.minimums:
            negated = as_half(((factors >> 16) ^ 0x8000).to(tl.int16))
            bits = biased(words, START + BITS, BITS, 0, PTX)
            minimum = affine(bits, 1024, tl.broadcast_to(negated, words.shape), nothing, PTX)
    elif slab.form.exponents:
        scale = _power(words).to(tl.float16)
    elif slab.form.group <= INDEX * LANES:
        scale = as_half(_by_lane(slab.factors, line, LINES))
    else:
        scale = as_half(words)
        if slab.form.minimums:
            minimum = as_half(_by_lane(slab.factors, line, LINES))
    return scale, minimum


@triton.jit
def _gained(bits: Tile, scale: Tile, minimum: Tile, form: Form, TO: tl.constexpr, PTX: tl.constexpr) -> Tile:
    """`bits` are a subnormal number, which has no bias to take off. So a pair takes just one step."""
    nothing = constant(scale, 0)
    if form.minimums:
        minimum = fused(minimum, constant(scale, 1 / MINIMUM_BOOST), nothing, PTX)
    else:
        minimum = fused(scale, constant(scale, -form.zero / SCALE_BOOST), nothing, PTX)
    if TO > 0:
        scale = fused(scale, constant(scale, 1 / 2**TO), nothing, PTX)
    return fused(as_half(bits), scale, minimum, PTX)


@triton.jit
def inverse_gain(slab: Slab) -> Tile:
    """Of what `weight_tile` gives, and so of a product's sums."""
    return tl.load(slab.table.to(tl.pointer_type(tl.float32))) if slab.form.gained else 1.0


@triton.jit
def _slice(slab: Slab, line: Tile, LINES: tl.constexpr, INDEX: tl.constexpr, PTX: tl.constexpr) -> Tile:
    """The compiler merges the loads and the scales that slices share."""
    START: tl.constexpr = INDEX * slab.form.low_bits % 16
    words = _fields(slab.low, line, LINES, slab.form.low_bits, INDEX, PTX)
    scale, minimum = _scales(slab, line, LINES, INDEX, PTX)
    if slab.form.style == FP4:  # E2M1's bits, put into an F16, are its value over 2 ** 14
        tiny = as_half(insert(words, extract(words, START, 3, 9, PTX), START + 3, 1, 15, PTX))
        weights = fused(fused(tiny, constant(tiny, 16384), minimum, PTX), scale, minimum, PTX)
    else:
        LOOKED_UP: tl.constexpr = slab.form.style == BOOKED
        TO: tl.constexpr = (
            0 if LOOKED_UP else START % 8
        )  # staying where it is in its byte saves a field a shift
        if LOOKED_UP:
            bits = extract(words, START, slab.form.low_bits, 0, PTX)
        elif slab.form.gained:
            bits = subnormal(words, START, slab.form.low_bits, TO, PTX)
        else:
            bits = biased(words, START, slab.form.low_bits, TO, PTX)
        if slab.form.high_bits:
            HIGH: tl.constexpr = slab.form.high_bits
            high = _fields(slab.high, line, LINES, HIGH, INDEX, PTX)
            bits = insert(high, bits, INDEX * HIGH, HIGH, TO + slab.form.low_bits, PTX)
        if LOOKED_UP:
            bits = look_up(bits, slab.form.book, slab.form.unit, PTX)
            weights = affine(bits, (1024 + 128) * slab.form.unit, scale, minimum, PTX)
        elif slab.form.gained:
            weights = _gained(bits, scale, minimum, slab.form, TO, PTX)
        else:
            weights = affine(bits, 1024 // 2**TO + slab.form.zero, scale, minimum, PTX)
    return weights


@triton.jit
def _eighth_signs(early: Tile, late: Tile, PTX: tl.constexpr) -> Tile:
    """In the lowest nibble, the parity of the seven that are stored."""
    folded = insert(late, early, 0, 12, 0, PTX)
    folded = insert(folded, folded, 8, 8, 0, PTX)
    return insert(folded, folded, 4, 4, 0, PTX)


@triton.jit
def _grid_weights(
    ranks: Tile,
    scale: Tile,
    early: Tile,
    late: Tile,
    INDEX: tl.constexpr,
    OFFSET: tl.constexpr,
    COUNT: tl.constexpr,
    PTX: tl.constexpr,
) -> Tile:
    """`[LINES, COUNT * LANES]`: so many offsets of slice `INDEX`. Each argument is `[LINES, LANES]`."""
    if COUNT > 1:
        left = _grid_weights(ranks, scale, early, late, INDEX, OFFSET, COUNT // 2, PTX)
        right = _grid_weights(ranks, scale, early, late, INDEX, OFFSET + COUNT // 2, COUNT // 2, PTX)
        weights = beside(left, right)
    else:
        TO: tl.constexpr = OFFSET % 4 * 2 + 2
        rank = as_half(biased(ranks, 2 * OFFSET, 2, TO, PTX))
        size = fused(rank, constant(rank, RANK_STEP), constant(rank, 129 - 1024 // 2**TO * RANK_STEP), PTX)
        excess = fused(scale, constant(scale, -128), constant(scale, 0), PTX)
        bits = fused(size, scale, excess, PTX).to(tl.int16, bitcast=True)
        if OFFSET == 7:
            bits = insert(_eighth_signs(early, late, PTX), bits, INDEX, 1, 15, PTX)
        else:
            bits = insert(early if OFFSET < 4 else late, bits, OFFSET % 4 * 4 + INDEX, 1, 15, PTX)
        weights = as_half(bits)
    return weights


@triton.jit
def _grid_slice(slab: Slab, line: Tile, LINES: tl.constexpr, INDEX: tl.constexpr, PTX: tl.constexpr) -> Tile:
    entries = _load(slab.low if INDEX < 2 else slab.high, line, LINES, LANES, LANES)
    ranks = gather(slab.table, extract(entries, INDEX % 2 * 8, 8, 0, PTX), PTX)
    early, late = _load(slab.signs, line, LINES, LANES, LANES), _load(slab.scales, line, LINES, LANES, LANES)
    factor = tl.broadcast_to(as_half(_factors(slab, line, LINES).to(tl.int16)), late.shape)
    doubled = insert(late, tl.full(late.shape, 0x6400, tl.int16), 12, 4, 1, PTX)
    scale = affine(doubled, 1023, factor, constant(late, 0), PTX)
    return _grid_weights(ranks, scale, early, late, INDEX, 0, SLICE // LANES, PTX)


@triton.jit
def half_lines(slab: Slab, line: Tile, LINES: tl.constexpr, half: Tile) -> Tile:
    """`[LINES, BLOCK / 2]` of a slab of floats."""
    return _load(
        slab.low.to(tl.pointer_type(tl.float16)) + half * (BLOCK // 2), line, LINES, BLOCK, BLOCK // 2
    )


@triton.jit
def whole_lines(slab: Slab, line: Tile, LINES: tl.constexpr, PTX: tl.constexpr) -> Tile:
    """`[LINES, BLOCK]` in F16, of any type."""
    if slab.form.low_bits == 16:
        weights = _load(slab.low.to(tl.pointer_type(tl.float16)), line, LINES, BLOCK, BLOCK)
    else:
        weights = weight_tile(slab, line, LINES, 0, BLOCK // SLICE, PTX)
    return weights


@triton.jit
def weight_tile(
    slab: Slab, line: Tile, LINES: tl.constexpr, FIRST: tl.constexpr, SLICES: tl.constexpr, PTX: tl.constexpr
) -> Tile:
    """`[LINES, SLICES * SLICE]` in F16, from line `block * slab.rows + row` and slice `FIRST` on."""
    if SLICES == 1 and slab.form.style == GRIDDED:
        weights = _grid_slice(slab, line, LINES, FIRST, PTX)
    elif SLICES == 1:
        weights = _slice(slab, line, LINES, FIRST, PTX)
    else:
        left = weight_tile(slab, line, LINES, FIRST, SLICES // 2, PTX)
        weights = beside(left, weight_tile(slab, line, LINES, FIRST + SLICES // 2, SLICES // 2, PTX))
    return weights


@triton.jit
def _field_at(plane: Pointer, lines: Tile, places: Tile, mask: Tile, BITS: tl.constexpr) -> Tile:
    index, column = places // SLICE, places % SLICE
    if BITS >= 4:
        word, start = index * BITS // 16 * SLICE + column, index * BITS % 16
    else:
        word, start = column % (16 * BITS), (column // (16 * BITS) * 4 + index) * BITS
    return tl.load(plane + lines * (16 * BITS) + word, mask, 0).to(tl.int32) >> start & 2**BITS - 1


@triton.jit
def _half_at(words: Pointer, mask: Tile) -> Tile:
    return tl.load(words, mask, 0).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _grid_at(slab: Slab, lines: Tile, lane: Tile, offset: Tile, mask: Tile) -> Tile:
    at, index, within = lines * LANES + lane, offset // 8, offset % 8
    entries = tl.where(index < 2, tl.load(slab.low + at, mask, 0), tl.load(slab.high + at, mask, 0))
    rank = tl.load(slab.table + (entries >> index % 2 * 8 & 255)) >> 2 * within & 3
    early, late = tl.load(slab.signs + at, mask, 0), tl.load(slab.scales + at, mask, 0)
    signs = tl.where(within < 4, early, late) >> within % 4 * 4
    negative = tl.where(within < 7, signs, _eighth_signs(early, late, False)) >> index & 1
    size = book_entry(rank + 4 * negative, slab.form.book).to(tl.int32) - 128
    return _half_at(slab.factors + lines * 2, mask) * (2 * (late >> 12 & 15) + 1) * (size * slab.form.unit)


@triton.jit
def weights_at(slab: Slab, row: Tile, columns: Tile, mask: Tile) -> Tile:
    """Some weights of one row, exactly, in F32."""
    lines = (columns // BLOCK * slab.rows + row).to(tl.int64)
    lane, offset = columns % BLOCK // 32, columns % 32
    places = offset * LANES + lane
    if slab.form.low_bits == 16:
        weights = _half_at(slab.low + lines * BLOCK + places, mask)
    elif slab.form.style == GRIDDED:
        weights = _grid_at(slab, lines, lane, offset, mask)
    else:
        codes = _field_at(slab.low, lines, places, mask, slab.form.low_bits)
        if slab.form.high_bits:
            codes |= _field_at(slab.high, lines, places, mask, slab.form.high_bits) << slab.form.low_bits
        if slab.form.book:
            codes = book_entry(codes, slab.form.book).to(tl.int32) - 128
        levels, least = (codes - slab.form.zero).to(tl.float32) * slab.form.unit, 1.0
        if slab.form.gained:
            levels, least = levels * (inverse_gain(slab) / SCALE_BOOST), inverse_gain(slab) / MINIMUM_BOOST
        if slab.form.two_levels:
            BITS: tl.constexpr = slab.form.group // 2 // (1 + slab.form.minimums)
            subscales = tl.load(slab.scales + lines * LANES + lane, mask, 0).to(tl.int32)
            subscales >>= offset // slab.form.group * (slab.form.group // 2)
            subscale = (subscales & 2**BITS - 1) - slab.form.subzero
            weights = _half_at(slab.factors + lines * 2, mask) * subscale * levels
            if slab.form.minimums:
                weights -= (
                    _half_at(slab.factors + lines * 2 + 1, mask) * (subscales >> BITS & 2**BITS - 1) * least
                )
        elif slab.form.exponents:
            weights = _power(tl.load(slab.scales + lines * LANES + lane, mask, 0)) * levels
        else:
            scale = _half_at(slab.scales + lines * LANES + lane, mask)
            if slab.form.group == 16:
                scale = tl.where(offset < 16, scale, _half_at(slab.factors + lines * LANES + lane, mask))
            weights = scale * levels
            if slab.form.minimums:
                weights += _half_at(slab.factors + lines * LANES + lane, mask) * least
    return weights
