"""A layer's keys, or its values, in any of `contracts.kv_types`.

Codes are stored plus half their range, in 16-bit words. A block has `2 * bits` words, and its column `c` is
field `c // (2 * bits)` of word `c % (2 * bits)`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from forerun.backends.gpu.kernels.common import Fixed, Pointer, Tile, prefetch
from forerun.backends.gpu.kernels.words import affine, beside, biased
from forerun.contracts import batch, kv_types

PAGE = tl.constexpr(batch.PAGE)
KV_BLOCK = tl.constexpr(kv_types.KV_BLOCK)
LARGEST = tl.constexpr(kv_types.LARGEST_QUANTIZED)
ERROR_UNITS = tl.constexpr(kv_types.ERROR_UNITS)
RUN = tl.constexpr(8)
"""Columns that are unpacked side by side. A thread holds rows of a left operand that are this far apart."""
SECTOR = tl.constexpr(16)
"""The words that L2 hands over at once."""
ROUNDER = tl.constexpr(1.5 * 2**23)
"""Adding this rounds a float to the nearest integer."""


class Plane(NamedTuple):
    at: Pointer
    """`[pages, PAGE, heads, head_dim * bits / 16]`: F16 values, or words of codes."""
    scales: Pointer | None
    """`[pages, PAGE, heads, head_dim / KV_BLOCK]` in F16, for codes."""
    page_stride: int
    bits: Fixed
    heads: Fixed
    head_dim: Fixed
    padded_dim: Fixed


class Quantized(NamedTuple):
    """A job's target: row `i` goes to cell `places[i] % PAGE` of page `places[i] // PAGE` of a `Plane`."""

    at: Pointer
    scales: Pointer
    page_stride: int
    bits: Fixed
    width: Fixed
    places: Pointer
    kind: Fixed = tl.constexpr("quantized")


@triton.constexpr_function
def _divisors(bits: int) -> int:
    return len(kv_types.DIVISORS[bits])


@triton.constexpr_function
def _divisor(bits: int, number: int) -> float:
    return kv_types.DIVISORS[bits][number]


@triton.jit
def _reciprocal(x: Tile) -> Tile:
    """Of F16 numbers, rightly rounded without the branches of `div_rn`: a 12-bit guess has an exact error."""
    guess = ((1.0 / x).to(tl.int32, bitcast=True) >> 12 << 12).to(tl.float32, bitcast=True)
    error = 1.0 - x * guess
    return guess + guess * (error + error * (error + error * error))


@triton.jit
def _rounded(x: Tile, size: Tile, DIVISOR: tl.constexpr, HALF: tl.constexpr) -> tuple[Tile, Tile, Tile]:
    """Each block's scale, its codes as floats, and its error."""
    scales = (size * (1 / DIVISOR)).to(tl.float16).to(tl.float32)
    levels = x * _reciprocal(tl.where(scales == 0, 1.0, scales))
    codes = tl.minimum(tl.maximum(levels, -HALF), HALF - 1) + ROUNDER - ROUNDER
    squares = (levels - codes) * (levels - codes) * ERROR_UNITS + ROUNDER - ROUNDER
    return scales, codes, scales * scales * tl.sum(squares, 1, keep_dims=True)


@triton.jit
def store_quantized(out: Quantized, value: Tile, place: Tile, start: Tile, GROUP: tl.constexpr) -> None:
    """The tile's lines are `GROUP` columns each, from `start` on. Those are whole blocks."""
    BLOCKS: tl.constexpr = value.shape[0] * value.shape[1] // KV_BLOCK
    WORDS: tl.constexpr = 2 * out.bits
    HALF: tl.constexpr = 2 ** (out.bits - 1)
    x = tl.reshape(
        tl.where(value == value, tl.minimum(tl.maximum(value, -LARGEST), LARGEST), 0.0), (BLOCKS, KV_BLOCK)
    )
    top, depth = tl.max(x, 1, keep_dims=True), tl.max(-x, 1, keep_dims=True)
    size = tl.where(depth >= top, depth, -top)
    scales, codes, least = _rounded(x, size, _divisor(out.bits, 0), HALF)
    for number in tl.static_range(1, _divisors(out.bits)):
        other_scales, other_codes, error = _rounded(x, size, _divisor(out.bits, number), HALF)
        scales = tl.where(error < least, other_scales, scales)
        codes = tl.where(error < least, other_codes, codes)
        least = tl.minimum(error, least)
    shifts = tl.arange(0, KV_BLOCK // WORDS)[None, :, None] * out.bits
    words = tl.sum(tl.reshape(codes.to(tl.int32) + HALF, (BLOCKS, KV_BLOCK // WORDS, WORDS)) << shifts, 1)
    lanes = tl.arange(0, BLOCKS)[:, None] * KV_BLOCK
    first = start + lanes // value.shape[1] * GROUP + lanes % value.shape[1]
    real = (lanes % value.shape[1] < GROUP) & (first < out.width)
    page = (place // PAGE).to(tl.int64) * out.page_stride
    blocks = (place % PAGE * out.width + first) // KV_BLOCK
    tl.store(out.at + page + blocks * WORDS + tl.arange(0, WORDS)[None, :], words.to(tl.int16), real)
    tl.store(out.scales + page + blocks, scales.to(tl.float16), real)


@triton.jit
def columns_of(plane: Plane) -> Tile:
    """A head's columns, in the order in which `unpacked` gives them."""
    places = tl.arange(0, plane.padded_dim)
    if plane.bits < 16:
        WORDS: tl.constexpr = 2 * plane.bits
        fields, words = places // (plane.padded_dim // 2), places % (plane.padded_dim // 2)
        if plane.bits == 4:
            fields, words = 2 * fields + words // RUN % 2, words // (2 * RUN) * RUN + words % RUN
        places = words // WORDS * KV_BLOCK + fields * WORDS + words % WORDS
        places = tl.max_contiguous(tl.multiple_of(places, RUN), RUN)
    return places


@triton.jit
def _starts(plane: Plane, at: Pointer, cells: tl.tuple, SHARE: tl.constexpr) -> Tile:
    """`[cells, 1]`: where the head begins, in an array that has an item for each `SHARE` columns."""
    pages, offsets, head = cells
    return at + pages * plane.page_stride + (offsets * plane.heads + head) * (plane.head_dim // SHARE)


@triton.jit
def _lines(
    plane: Plane, at: Pointer, cells: tl.tuple, SHARE: tl.constexpr, STEP: tl.constexpr
) -> tuple[Tile, Tile]:
    """The addresses of every `STEP`th of those items, and their mask."""
    items = tl.arange(0, (plane.padded_dim // SHARE + STEP - 1) // STEP)[None, :] * STEP
    return _starts(plane, at, cells, SHARE) + items, items < plane.head_dim // SHARE


@triton.jit
def prefetch_cells(plane: Plane, cells: tl.tuple, CHAINED: tl.constexpr) -> None:
    at, used = _lines(plane, plane.at, cells, 16 // plane.bits, 64)
    prefetch(at, used, CHAINED)
    if plane.bits < 16:
        scales, wanted = _lines(plane, plane.scales, cells, KV_BLOCK, 64)
        prefetch(scales, wanted, CHAINED)


@triton.jit
def _field(words: Tile, scales: Tile, START: tl.constexpr, BITS: tl.constexpr, PTX: tl.constexpr) -> Tile:
    TO: tl.constexpr = START % 8
    bits = biased(words, START, BITS, TO, PTX)
    return affine(bits, 2 ** (10 - TO) + 2 ** (BITS - 1), scales, tl.zeros_like(scales), PTX)


@triton.jit
def load_cells(plane: Plane, cells: tl.tuple, TRANSPOSED: tl.constexpr) -> tl.tuple:
    """Their words and any scales. `cells` is the pages (one, or `[cells, 1]`), the offsets and the head."""
    if TRANSPOSED:
        # Triton pipelines no plain tile for a transposed operand. This shape also avoids bank conflicts.
        WORDS: tl.constexpr = plane.padded_dim * plane.bits // 16
        sectors = tl.arange(0, WORDS // SECTOR)[:, None, None, None]
        items = sectors * SECTOR + tl.arange(0, SECTOR)[None, None, None, :]
        at = _starts(plane, plane.at, cells, 16 // plane.bits)[None, :, :, None] + items
        words = tl.load(at, items < plane.head_dim * plane.bits // 16, 0)
        words = tl.reshape(tl.permute(words, (1, 0, 2, 3)), (words.shape[1], WORDS))
    else:
        at, used = _lines(plane, plane.at, cells, 16 // plane.bits, 1)
        words = tl.load(at, used, 0)
    scales = words
    if plane.bits < 16:
        scales_at, wanted = _lines(plane, plane.scales, cells, KV_BLOCK, 1)
        scales = tl.load(scales_at, wanted, 0)
    return words, scales


@triton.jit
def _byte(words: Tile, scales: Tile, START: tl.constexpr, BITS: tl.constexpr, PTX: tl.constexpr) -> Tile:
    """The values of one byte of each word. Two nibbles give a `RUN` of columns each in turn."""
    values = _field(words, scales, START, BITS, PTX)
    if BITS == 4:
        pairs = tl.join(values, _field(words, scales, START + 4, BITS, PTX))
        runs = tl.permute(tl.reshape(pairs, (words.shape[0], words.shape[1] // RUN, RUN, 2)), (0, 1, 3, 2))
        values = tl.reshape(runs, (words.shape[0], 2 * words.shape[1]))
    return values


@triton.jit
def unpacked(plane: Plane, loaded: tl.tuple, PTX: tl.constexpr) -> Tile:
    """`[cells, padded_dim]` in F16."""
    words, scales = loaded
    if plane.bits == 16:
        values = words
    else:
        spread = tl.broadcast_to(scales[:, :, None], (scales.shape[0], scales.shape[1], 2 * plane.bits))
        scales = tl.reshape(spread, words.shape)
        values = beside(_byte(words, scales, 0, plane.bits, PTX), _byte(words, scales, 8, plane.bits, PTX))
    return values
