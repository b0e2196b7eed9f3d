"""The kernels' weight layout.

A *line* is one row's *block* of 256 columns. Its columns are reordered: column `32 * lane + offset` goes to
*place* `8 * offset + lane`. A tensor core gives each thread the same two lanes throughout a line, so a thread
needs just one pair of scales. A product takes a line as four *slices* of 64 places, and activations are
staged in the same order.

A matrix is up to five *planes* of 16-bit words, each `[blocks, rows, words]`:

    low, high   the codes, cut into fields (6 bits: 4 low, 2 high). A word holds the same place of several
                slices, lowest first; with fields under 4 bits, it goes on with later places.
    scales      a word for each lane: an F16 scale, or with two levels the second level of the lane's one or
                two groups, each scale followed by its minimum
    factors     with two levels, the line's F16 scale and minimum; otherwise a word for each lane: its F16
                minimum, or its second group's scale
    signs       IQ2_XXS alone has it

Quantized types lose nothing. Float types become F16, which is their `low` plane. MXFP4's scale stays an
exponent. IQ2_XXS keeps its *grid*, whose entry gives the sizes of a lane's eight weights in one slice. It has
a word for each lane in four planes:

    low, high       a byte for each slice: the entry
    signs, scales   a nibble for each offset in a slice, with a bit for each slice: the sign. Parity implies
                    the eighth sign, so the last nibble is the scale's second level.

A slab of plain levels may have a *gain*, a power of two by which a product's weights come out too small. Its
codes are then read as subnormal F16 numbers, in units of 2 ** -24. Its scales are stored times the gain and
`SCALE_BOOST`, and its minimums times the gain and `MINIMUM_BOOST`. The gain is the largest, up to 1, at which
they all stay finite.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.weights.quant import BASIC_TYPES, FP4_CODEBOOK, TYPES, Bytes, grid

BLOCK = 256
SLICE = 64
LANES = 8
TILE = 128
"""A slab's rows are padded to a multiple of this, so that any launch shape divides them."""

FIELDS = {2: (2, 0), 3: (2, 1), 4: (4, 0), 5: (4, 1), 6: (4, 2), 8: (8, 0), 16: (16, 0), 32: (16, 0)}

GRID = "IQ2_XXS"
MOVED = frozenset({*BASIC_TYPES, GRID, "MXFP4"})
"""The types that have a `BitMap`. The host repacks the others."""

SCALE_BOOST, MINIMUM_BOOST = 2.0**24, 2.0**12

LEVELS, BOOKED, FP4, GRIDDED = range(4)
"""The styles: how a code becomes a number."""

Words = NDArray[np.uint16]


def style(kind: str) -> int:
    codebook = TYPES[kind].codebook
    return GRIDDED if kind == GRID else FP4 if codebook == FP4_CODEBOOK else BOOKED if codebook else LEVELS


def plane_words(kind: str) -> tuple[int, int, int, int, int]:
    """The words of a line in each plane."""
    if kind == GRID:
        return LANES, LANES, LANES, 2, LANES
    weights = TYPES[kind]
    low, high = FIELDS[weights.bits]
    factors = 2 if weights.subbits else LANES * (weights.minimums or weights.group == 16)
    return 16 * low, 16 * high, LANES if weights.unpack else 0, factors, 0


def grid_words() -> Words:
    """For each entry, two bits a weight: the rank of its size."""
    return _stack(grid(GRID), 2).ravel()


def _stack(fields: NDArray[np.integer], bits: int) -> Words:
    """Make a word of the last axis, lowest first."""
    shifts = bits * np.arange(fields.shape[-1], dtype=np.uint16)
    words = np.bitwise_or.reduce(fields.astype(np.uint16) << shifts, axis=-1)
    return np.asarray(words, np.uint16).reshape(len(fields), -1)


def _code_plane(places: NDArray[np.integer], bits: int) -> Words:
    fields, lines = places & (1 << bits) - 1, len(places)
    if bits >= 4:
        return _stack(fields.reshape(lines, -1, 16 // bits, SLICE).swapaxes(2, 3), bits)
    by_word = fields.reshape(lines, BLOCK // SLICE, -1, 16 * bits).transpose(0, 3, 2, 1)
    return _stack(by_word.reshape(lines, 16 * bits, -1), bits)


def _pack_grid(stored: Bytes) -> Words:
    entries = np.ascontiguousarray(stored[:, 2:]).view(np.uint16).reshape(-1, LANES, 4)
    bits = np.unpackbits(stored[:, 2:].reshape(-1, LANES, 8)[..., 4:], axis=2, bitorder="little")
    by_offset = bits[..., :28].reshape(-1, LANES, 4, 7).swapaxes(2, 3).reshape(-1, LANES, 28)
    signs, scales = np.split(np.concatenate([by_offset, bits[..., 28:]], axis=2), 2, axis=2)
    factors = np.pad(np.ascontiguousarray(stored[:, :2]).view(np.uint16), ((0, 0), (0, 1)))
    return np.hstack([entries[..., 0], entries[..., 1], _stack(scales, 1), factors, _stack(signs, 1)])


def pack(kind: str, stored: Bytes) -> Words:
    """Lines as GGUF stores them, to their words in all the planes."""
    if kind == GRID:
        return _pack_grid(stored)
    weights = TYPES[kind]
    assert weights.unpack
    lines, (low, high) = len(stored), FIELDS[weights.bits]
    codes, factor_bytes, subscales = weights.unpack(stored.reshape(-1, weights.block_bytes))
    places = codes.reshape(lines, LANES, -1).swapaxes(1, 2).reshape(lines, BLOCK)
    planes = [_code_plane(places, low), *([_code_plane(places >> low, high)] if high else [])]
    factor_bytes = np.ascontiguousarray(factor_bytes)
    factors = factor_bytes.astype(np.uint16) if weights.exponents else factor_bytes.view(np.uint16)
    if subscales is None:
        return np.hstack([*planes, *factors.reshape(lines, LANES, -1).transpose(2, 0, 1)])
    by_level = subscales.reshape(lines, 1 + weights.minimums, LANES, -1)
    by_lane = by_level.transpose(0, 2, 3, 1).reshape(lines, LANES, -1)
    both = np.pad(factors, ((0, 0), (0, 1 - weights.minimums)))
    return np.hstack([*planes, _stack(by_lane, 16 // by_lane.shape[2]), both])


class BitMap(NamedTuple):
    """Repacking only moves bits and flips some, so one kernel does it for all of `MOVED`, from this table."""

    sources: NDArray[np.int32]
    """`[words, 16]`: the bit of the stored line that each bit copies, or -1."""
    flips: NDArray[np.int32]
    """`[words]`"""


@cache
def bit_map(kind: str) -> BitMap:
    """Found by packing lines that have one bit set."""
    size = TYPES[kind].row_bytes(BLOCK)
    [flips] = pack(kind, np.zeros((1, size), np.uint8))
    moved = pack(kind, np.packbits(np.eye(8 * size, dtype=np.uint8), axis=1, bitorder="little")) ^ flips
    bits = np.unpackbits(np.ascontiguousarray(moved).view(np.uint8), axis=1, bitorder="little")
    sources = np.where(bits.any(axis=0), bits.argmax(axis=0), -1)
    return BitMap(sources.astype(np.int32).reshape(-1, 16), flips.astype(np.int32))
