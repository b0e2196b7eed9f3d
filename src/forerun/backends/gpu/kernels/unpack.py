"""From the 16-bit words of `gpu/layout.py` to weights.

With `PTX`, each step handles two words in one 32-bit register. Every such step has a portable twin.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from forerun.backends.gpu import layout
from forerun.backends.gpu.kernels.common import Fixed, Pointer, Tile
from forerun.core.quant import IQ4_CODEBOOK

BLOCK = tl.constexpr(layout.BLOCK)
SLICE = tl.constexpr(layout.SLICE)
LANES = tl.constexpr(layout.LANES)

_BOOK = bytes(value + 128 for value in IQ4_CODEBOOK)
BOOK_0, BOOK_1, BOOK_2, BOOK_3 = (
    tl.constexpr(int.from_bytes(_BOOK[start : start + 4], "little")) for start in range(0, 16, 4)
)
LOOK_UP = tl.constexpr(
    f"""{{ .reg .b32 pick, low, high, upper;
    shr.b32 pick, $1, 8; lop3.b32 pick, pick, $1, 0x0707, 0xa8;
    prmt.b32 low, {BOOK_0.value}, {BOOK_1.value}, pick; prmt.b32 high, {BOOK_2.value}, {BOOK_3.value}, pick;
    shl.b32 upper, $1, 4; prmt.b32 upper, upper, 0, 0x4a48;
    lop3.b32 low, upper, high, low, 0xca; lop3.b32 $0, low, 0x00ff00ff, 0x64006400, 0xea; }}"""
)


class Slab(NamedTuple):
    """Rows of one type. Each plane is `[blocks, rows, words]`; one that the type lacks is never read."""

    low: Pointer
    high: Pointer
    scales: Pointer
    factors: Pointer
    rows: int
    first: int
    """The column of the product's result that its first row gives."""
    low_bits: Fixed
    high_bits: Fixed
    group: Fixed
    zero: Fixed
    minimums: Fixed
    two_levels: Fixed
    subzero: Fixed
    codebook: Fixed


@triton.constexpr_function
def _shift(bits: int) -> str:
    return f"shr.b32 $0, $1, {bits};"


@triton.constexpr_function
def _insertion(start: int, bits: int, to: int) -> str:
    shift = f"shr.b32 moved, $1, {start - to}" if start >= to else f"shl.b32 moved, $1, {to - start}"
    mask = (((1 << bits) - 1) << to) * 0x10001
    return f"{{ .reg .b32 moved; {shift}; lop3.b32 $0, moved, {mask}, $2, 0xea; }}"


@triton.jit
def _insert(
    words: Tile, into: Tile, START: tl.constexpr, BITS: tl.constexpr, TO: tl.constexpr, PTX: tl.constexpr
) -> Tile:
    """`into`, with the `BITS` bits that are at `START` in `words` set at `TO`."""
    if PTX:
        merged = tl.inline_asm_elementwise(
            _insertion(START, BITS, TO), "=r,r,r", [words, into], tl.int16, True, 2
        )
    else:
        merged = (words >> START & 2**BITS - 1) << TO | into
    return merged


@triton.jit
def _shifted(words: Tile, BY: tl.constexpr, PTX: tl.constexpr) -> Tile:
    """`words >> BY`, with anything in the top `BY` bits."""
    return tl.inline_asm_elementwise(_shift(BY), "=r,r", [words], tl.int16, True, 2) if PTX else words >> BY


@triton.jit
def _biased(
    words: Tile, START: tl.constexpr, BITS: tl.constexpr, TO: tl.constexpr, PTX: tl.constexpr
) -> Tile:
    """The bits of the F16 number `(1024 >> TO) + field`, whose mantissa counts ones from bit `TO`."""
    return _insert(words, tl.full(words.shape, 25 - TO << 10, tl.int16), START, BITS, TO, PTX)


@triton.jit
def codebook_entry(codes: Tile) -> Tile:
    """Plus 128."""
    codes = codes.to(tl.uint32)
    low = tl.where(codes & 4 == 0, tl.full((), BOOK_0, tl.uint32), tl.full((), BOOK_1, tl.uint32))
    high = tl.where(codes & 4 == 0, tl.full((), BOOK_2, tl.uint32), tl.full((), BOOK_3, tl.uint32))
    return (tl.where(codes & 8 == 0, low, high) >> (codes & 3) * 8 & 255).to(tl.int16)


@triton.jit
def _look_up(words: Tile, START: tl.constexpr, PTX: tl.constexpr) -> Tile:
    """The bits of the F16 number `1024 + 128 + entry`."""
    codes = _insert(words, tl.zeros(words.shape, tl.int16), START, 4, 0, PTX)
    if PTX:
        biased = tl.inline_asm_elementwise(LOOK_UP, "=r,r", [codes], tl.int16, True, 2)
    else:
        biased = codebook_entry(codes) | 0x6400
    return biased


@triton.jit
def _affine(biased: Tile, BIAS: tl.constexpr, scale: Tile, minimum: Tile, PTX: tl.constexpr) -> Tile:
    """`(biased - BIAS) * scale + minimum` in F16. The difference is exact, so this rounds once."""
    biased = biased.to(tl.float16, bitcast=True)
    if PTX:
        values = tl.inline_asm_elementwise(
            "{ .reg .b32 code; sub.rn.f16x2 code, $1, $2; fma.rn.f16x2 $0, code, $3, $4; }",
            "=r,r,r,r,r",
            [biased, tl.full(biased.shape, BIAS, tl.float16), scale, minimum],
            tl.float16,
            True,
            2,
        )
    else:
        values = tl.fma((biased - BIAS).to(tl.float32), scale.to(tl.float32), minimum.to(tl.float32))
    return values.to(tl.float16)


@triton.jit
def _beside(left: Tile, right: Tile) -> Tile:
    """In a tensor core's layout, this only renames registers."""
    return tl.reshape(tl.permute(tl.join(left, right), (0, 2, 1)), (left.shape[0], 2 * left.shape[1]))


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
        words = _beside(words, _shifted(words, 4, PTX))
    if BITS <= 2:
        words = _beside(words, _shifted(words, 8, PTX))
    return words


@triton.jit
def _scales(
    slab: Slab, line: Tile, LINES: tl.constexpr, INDEX: tl.constexpr, PTX: tl.constexpr
) -> tuple[Tile, Tile]:
    """The F16 scale and minimum of each weight in a slice."""
    words = _by_lane(slab.scales, line, LINES)
    nothing = tl.zeros(words.shape, tl.float16)
    minimum = nothing
    if slab.two_levels:
        BITS: tl.constexpr = slab.group // 2 // (1 + slab.minimums)
        START: tl.constexpr = INDEX * LANES // slab.group * (slab.group // 2)
        factors = tl.load(slab.factors.to(tl.pointer_type(tl.int32)) + line + tl.arange(0, LINES))[:, None]
        factor = tl.broadcast_to(factors.to(tl.int16).to(tl.float16, bitcast=True), words.shape)
        biased = _biased(words, START, min(BITS, 8), 0, PTX)
        scale = _affine(biased, 1024 + slab.subzero, factor, nothing, PTX)
        if slab.minimums:
            negated = ((factors >> 16) ^ 0x8000).to(tl.int16).to(tl.float16, bitcast=True)
            biased = _biased(words, START + BITS, BITS, 0, PTX)
            minimum = _affine(biased, 1024, tl.broadcast_to(negated, words.shape), nothing, PTX)
    else:
        scale = words.to(tl.float16, bitcast=True)
        if slab.minimums:
            minimum = _by_lane(slab.factors, line, LINES).to(tl.float16, bitcast=True)
    return scale, minimum


@triton.jit
def _slice(slab: Slab, line: Tile, LINES: tl.constexpr, INDEX: tl.constexpr, PTX: tl.constexpr) -> Tile:
    """The compiler merges the loads and the scales that slices share."""
    START: tl.constexpr = INDEX * slab.low_bits % 16
    words = _fields(slab.low, line, LINES, slab.low_bits, INDEX, PTX)
    scale, minimum = _scales(slab, line, LINES, INDEX, PTX)
    if slab.codebook:
        weights = _affine(_look_up(words, START, PTX), 1024 + 128, scale, minimum, PTX)
    else:
        TO: tl.constexpr = START % 8  # a field stays where it is in its byte, which saves a shift
        biased = _biased(words, START, slab.low_bits, TO, PTX)
        if slab.high_bits:
            high = _fields(slab.high, line, LINES, slab.high_bits, INDEX, PTX)
            biased = _insert(high, biased, INDEX * slab.high_bits, slab.high_bits, TO + slab.low_bits, PTX)
        weights = _affine(biased, 1024 // 2**TO + slab.zero, scale, minimum, PTX)
    return weights


@triton.jit
def weight_tile(
    slab: Slab, line: Tile, LINES: tl.constexpr, FIRST: tl.constexpr, SLICES: tl.constexpr, PTX: tl.constexpr
) -> Tile:
    """`[LINES, SLICES * SLICE]` in F16, from line `block * slab.rows + row` and slice `FIRST` on."""
    if slab.low_bits == 16:
        halves = slab.low.to(tl.pointer_type(tl.float16))
        weights = _load(halves + FIRST * SLICE, line, LINES, BLOCK, SLICES * SLICE)
    elif SLICES == 1:
        weights = _slice(slab, line, LINES, FIRST, PTX)
    else:
        left = weight_tile(slab, line, LINES, FIRST, SLICES // 2, PTX)
        weights = _beside(left, weight_tile(slab, line, LINES, FIRST + SLICES // 2, SLICES // 2, PTX))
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
def weights_at(slab: Slab, row: Tile, columns: Tile, mask: Tile) -> Tile:
    """Some weights of one row, exactly, in F32."""
    lines = (columns // BLOCK * slab.rows + row).to(tl.int64)
    lane, offset = columns % BLOCK // 32, columns % 32
    places = offset * LANES + lane
    if slab.low_bits == 16:
        weights = _half_at(slab.low + lines * BLOCK + places, mask)
    else:
        codes = _field_at(slab.low, lines, places, mask, slab.low_bits)
        if slab.high_bits:
            codes |= _field_at(slab.high, lines, places, mask, slab.high_bits) << slab.low_bits
        if slab.codebook:
            codes = codebook_entry(codes).to(tl.int32) - 128
        levels = (codes - slab.zero).to(tl.float32)
        if slab.two_levels:
            BITS: tl.constexpr = slab.group // 2 // (1 + slab.minimums)
            subscales = tl.load(slab.scales + lines * LANES + lane, mask, 0).to(tl.int32)
            subscales >>= offset // slab.group * (slab.group // 2)
            subscale = (subscales & 2**BITS - 1) - slab.subzero
            weights = _half_at(slab.factors + lines * 2, mask) * subscale * levels
            if slab.minimums:
                weights -= _half_at(slab.factors + lines * 2 + 1, mask) * (subscales >> BITS & 2**BITS - 1)
        else:
            weights = _half_at(slab.scales + lines * LANES + lane, mask) * levels
            if slab.minimums:
                weights += _half_at(slab.factors + lines * LANES + lane, mask)
    return weights
