"""The lossless repacking of stored weights into the layout that `layout.py` describes.

NumPy is quick only along a long last axis, so values are first gathered into vectors of lanes, and their bits
are moved after that.
"""

import numpy as np

from forerun.backends.cpu.layout import FIELDS, HALVES, LANES, STEP, TILE, Layout, tiles_for
from forerun.weights.quant import Bytes, Small


def repack(layout: Layout, stored: Bytes, columns: int, matrix: Bytes, tiles: int, first_tile: int) -> None:
    """Write `[rows, row_bytes]`, as GGUF stores them, into a matrix of `tiles`. Missing weights are zero."""
    kind, blocks, count = layout.type, layout.blocks(columns), tiles_for(len(stored))
    steps = blocks * layout.block // STEP
    padding = (0, count * TILE - len(stored)), (0, kind.row_bytes(steps * STEP) - stored.shape[1])
    if padding != ((0, 0), (0, 0)):
        stored = np.pad(stored, padding)
    stride = layout.stream_bytes(tiles, columns)
    if kind.unpack is None:
        units = _interleave(stored, count, steps, kind.block_bytes)
    else:
        stored = stored.reshape(-1, kind.block_bytes)
        if layout.gridded:
            units, factors, subscales = _interleave(_grid_words(stored), count, steps, 4), stored[:, :2], None
        else:
            codes, factors, subscales = kind.unpack(stored)
            units = _planes(codes, count, steps, kind.bits)
        headers = _interleave(factors, count, blocks, layout.factor_size)
        if subscales is not None:
            headers = np.hstack([headers, _planes(subscales, count, blocks, layout.subbits)])
        start = layout.streams * stride + first_tile * blocks * HALVES * layout.header_bytes
        matrix[start : start + headers.size] = headers.ravel()
    for offset in range(layout.streams):
        place, stream = divmod(layout.units(first_tile, columns) + offset, layout.streams)
        dealt, start = units[offset :: layout.streams], stream * stride + place * layout.unit_bytes
        matrix[start : start + dealt.size].reshape(dealt.shape)[:] = dealt


def _words(values: Bytes, tiles: int, groups: int, word: int) -> Small:
    """`[tiles, halves, lanes, groups, n]` words of so many bytes."""
    rows = values if values.strides[-1] == 1 else np.ascontiguousarray(values)
    return rows.view(f"u{word}").reshape(tiles, HALVES, LANES, groups, -1)


def _interleave(values: Bytes, tiles: int, groups: int, word: int) -> Bytes:
    """To `[tiles * groups * halves, 16 n]` words, lanes taking turns."""
    lanes_last = np.ascontiguousarray(_words(values, tiles, groups, word).transpose(0, 3, 1, 4, 2))
    return lanes_last.view(np.uint8).reshape(tiles * groups * HALVES, -1)


def _planes(values: Bytes, tiles: int, groups: int, bits: int) -> Bytes:
    """As `_interleave`, with each value's `bits` split into planes."""
    if bits == 8:
        return _interleave(values, tiles, groups, 4)
    quads = np.ascontiguousarray(_words(values, tiles, groups, 4).transpose(4, 0, 3, 1, 2))
    quads = quads.reshape(len(quads), -1, LANES)
    vectors = []
    low = 0
    for width in FIELDS[bits]:
        fields = quads if width == bits else quads >> low & ((1 << width) - 1) * 0x01010101
        stacked = 8 // width
        plane = fields[::stacked]
        for index in range(1, stacked):
            plane |= fields[index::stacked] << index * width
        vectors += [*plane.view(f"V{4 * LANES}")]
        low += width
    return np.concatenate(vectors, axis=1).view(np.uint8)


def _grid_words(blocks: Bytes) -> Bytes:
    """IQ2_XXS blocks to each step's two words."""
    words = blocks[:, 2:].copy().view(np.uint32)
    given = words[:, 1::2]
    parities, tops = np.zeros_like(given), np.zeros_like(given)
    for j in range(4):
        parities |= (given >> 7 * j & 127) << 8 * j
        tops |= (given >> 28 + j & 1) << 8 * j + 7
    for shift in 1, 2, 4:
        parities ^= parities << shift & (127 << shift & 127) * 0x01010101
    words[:, 1::2] = parities | tops
    return words.view(np.uint8)
