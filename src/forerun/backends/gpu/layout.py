"""The kernels' weight layout.

A *line* is one row's *block* of 256 columns. Its columns are reordered: column `32 * lane + offset` goes to
*place* `8 * offset + lane`. A tensor core gives each thread the same two lanes throughout a line, so a thread
needs just one pair of scales. A product takes a line as four *slices* of 64 places, and activations are
staged in the same order.

A matrix is up to four *planes* of 16-bit words, each `[blocks, rows, words]`:

    low, high   the codes, cut into fields (6 bits: 4 low, 2 high). A word holds the same place of several
                slices, lowest first; with fields under 4 bits, it goes on with later places.
    scales      a word for each lane: an F16 scale, or with two levels the second level of the lane's one or
                two groups, each scale followed by its minimum
    factors     with two levels, the line's F16 scale and minimum; otherwise any F16 minimums, one a lane

Quantized types lose nothing. Float types become F16, which is their `low` plane.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.core.quant import TYPES, Bytes, WeightType

BLOCK = 256
SLICE = 64
LANES = 8
TILE = 128
"""A slab's rows are padded to a multiple of this, so that any launch shape divides them."""

FIELDS = {2: (2, 0), 3: (2, 1), 4: (4, 0), 5: (4, 1), 6: (4, 2), 8: (8, 0), 16: (16, 0), 32: (16, 0)}

Words = NDArray[np.uint16]


def plane_words(kind: str) -> tuple[int, int, int, int]:
    """The words of a line in each plane."""
    weights = TYPES[kind]
    low, high = FIELDS[weights.bits]
    factors = 2 if weights.subbits else LANES * weights.minimums
    return 16 * low, 16 * high, LANES if weights.unpack else 0, factors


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


def _pack(weights: WeightType, stored: Bytes) -> Words:
    """Lines as GGUF stores them, to their words in all the planes."""
    assert weights.unpack
    lines, (low, high) = len(stored), FIELDS[weights.bits]
    codes, factor_bytes, subscales = weights.unpack(stored.reshape(-1, weights.block_bytes))
    places = codes.reshape(lines, LANES, -1).swapaxes(1, 2).reshape(lines, BLOCK)
    planes = [_code_plane(places, low), *([_code_plane(places >> low, high)] if high else [])]
    factors = np.ascontiguousarray(factor_bytes).view(np.uint16).reshape(lines, -1, 1 + weights.minimums)
    if subscales is None:
        return np.hstack([*planes, *factors.transpose(2, 0, 1)])
    by_level = subscales.reshape(lines, 1 + weights.minimums, LANES, -1)
    by_lane = by_level.transpose(0, 2, 3, 1).reshape(lines, LANES, -1)
    both = np.pad(factors[:, 0], ((0, 0), (0, 1 - weights.minimums)))
    return np.hstack([*planes, _stack(by_lane, 16 // by_lane.shape[2]), both])


class BitMap(NamedTuple):
    """Repacking only moves bits and flips some, so one kernel does it for every type, from this table."""

    sources: NDArray[np.int32]
    """`[words, 16]`: the bit of the stored line that each bit copies, or -1."""
    flips: NDArray[np.int32]
    """`[words]`"""


@cache
def bit_map(kind: str) -> BitMap:
    """Found by packing lines that have one bit set."""
    size = TYPES[kind].row_bytes(BLOCK)
    [flips] = _pack(TYPES[kind], np.zeros((1, size), np.uint8))
    moved = (
        _pack(TYPES[kind], np.packbits(np.eye(8 * size, dtype=np.uint8), axis=1, bitorder="little")) ^ flips
    )
    bits = np.unpackbits(np.ascontiguousarray(moved).view(np.uint8), axis=1, bitorder="little")
    sources = np.where(bits.any(axis=0), bits.argmax(axis=0), -1)
    return BitMap(sources.astype(np.int32).reshape(-1, 16), flips.astype(np.int32))
