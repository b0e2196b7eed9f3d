"""`repacking.repack` by a kernel, for models so large that NumPy would take minutes.

For most types, each bit of a repacked block is a bit of the stored one, or the exclusive or of a few.
Repacking blocks with one bit set shows which, so the layout is still written only once.
"""

import ctypes
import threading
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.backends.cpu import calls
from forerun.backends.cpu.layout import HALVES, LANES, STEP, TILE, Layout, tiles_for
from forerun.backends.cpu.memory import LINE
from forerun.backends.cpu.repacking import repack
from forerun.weights.quant import Bytes

KERNEL = "shuffle.shuffle"

LEAST_BYTES = 2 << 30
"""Fewer weights are repacked before the kernel would be compiled."""

_Entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


class Recipe(NamedTuple):
    """As in `calls.Shuffle`."""

    words: NDArray[np.int32]
    terms: NDArray[np.int32]


def _repacked_words(layout: Layout, blocks: Bytes) -> NDArray[np.uint32]:
    """`[rows, words]` of one block a row: its units' words, its factors, and its second-level scales."""
    layout, tiles = Layout(layout.kind, 1), tiles_for(len(blocks))
    matrix, headers_at = (
        np.zeros(layout.nbytes(tiles, layout.block), np.uint8),
        layout.stream_bytes(tiles, layout.block),
    )
    repack(layout, blocks, layout.block, matrix, tiles, 0)
    units = matrix[: layout.units(tiles, layout.block) * layout.unit_bytes].view(np.uint32)
    units = units.reshape(tiles, layout.block // STEP, HALVES, -1, LANES).swapaxes(1, 2)
    headers = matrix[headers_at:][: tiles * HALVES * layout.header_bytes].reshape(tiles * HALVES, -1)
    factors, subscales = (np.ascontiguousarray(each) for each in np.hsplit(headers, [layout.factor_bytes]))
    parts = (
        units.reshape(tiles * HALVES, -1),
        factors.view(f"u{layout.factor_size}"),
        subscales.view(np.uint32),
    )
    by_lane = np.hstack(parts, dtype=np.uint32).reshape(tiles * HALVES, -1, LANES).swapaxes(1, 2)
    return by_lane.reshape(tiles * TILE, -1)[: len(blocks)]


def _places(layout: Layout) -> list[tuple[int, int, int]]:
    """Of those words: the step, or -1 for the header; the offset in it; and the bytes of a lane."""
    units = [
        (step, at, 4) for step in range(layout.block // STEP) for at in range(0, layout.unit_bytes, LINE)
    ]
    factors = [
        (-1, at, layout.factor_size) for at in range(0, layout.factor_bytes, LANES * layout.factor_size)
    ]
    return units + factors + [(-1, at, 4) for at in range(layout.factor_bytes, layout.header_bytes, LINE)]


@cache
def recipe_for(layout: Layout) -> Recipe | None:
    """None for a type whose values are looked up or converted, as random blocks show."""
    if not layout.quantized:
        return None
    size = layout.type.row_bytes(layout.block)
    samples = np.random.default_rng(0).integers(0, 256, (4 * TILE, size), np.uint8)
    single_bits = np.packbits(np.eye(8 * size + 1, 8 * size, -1, np.uint8), axis=1, bitorder="little")
    probed = _repacked_words(layout, single_bits)
    flips, changes = probed[0], probed[1:] ^ probed[0]
    sample_bits = np.unpackbits(samples, axis=1, bitorder="little").astype(bool)
    predicted = [np.bitwise_xor.reduce(changes[bits]) ^ flips for bits in sample_bits]
    if not np.array_equal(predicted, _repacked_words(layout, samples)):
        return None
    words, terms = [], list[tuple[int, int, int, int]]()
    for place, flip, column in zip(_places(layout), flips.tolist(), changes.T, strict=True):
        masks: dict[tuple[int, int], int] = {}
        for source in np.flatnonzero(column).tolist():
            for bit in (bit for bit in range(32) if column.item(source) >> bit & 1):
                key = source // 32, bit - source % 32
                masks[key] = masks.get(key, 0) | 1 << bit
        terms += [(word, max(shift, 0), max(-shift, 0), mask) for (word, shift), mask in masks.items()]
        words.append((*place, flip, len(terms)))
    return Recipe(*(np.array(table, np.int64).astype(np.int32) for table in (words, terms)))


class Shuffler:
    """Called as `repack` is, from any thread."""

    def __init__(self, address: int) -> None:
        self._kernel, self._lock = _Entry(address), threading.Lock()

    def __call__(
        self, layout: Layout, stored: Bytes, columns: int, matrix: Bytes, tiles: int, first_tile: int
    ) -> None:
        with self._lock:  # or every thread would work out the first recipe
            recipe = recipe_for(layout)
        if not recipe or len(stored) % TILE or columns % layout.block:
            return repack(layout, stored, columns, matrix, tiles, first_tile)
        stored, blocks = np.ascontiguousarray(stored), layout.blocks(columns)
        size = layout.type.row_bytes(layout.block)
        assert stored.shape[1] == blocks * size and first_tile + len(stored) // TILE <= tiles
        assert len(matrix) >= layout.nbytes(tiles, columns)
        arguments = calls.Shuffle(
            matrix=matrix.ctypes.data,
            stored=stored.ctypes.data,
            words=recipe.words.ctypes.data,
            terms=recipe.terms.ctypes.data,
            word_count=len(recipe.words),
            first_tile=first_tile,
            tiles=len(stored) // TILE,
            blocks=blocks,
            block_bytes=size,
            steps=layout.block // STEP,
            streams=layout.streams,
            stream_bytes=layout.stream_bytes(tiles, columns),
            unit_bytes=layout.unit_bytes,
            header_bytes=layout.header_bytes,
        )
        words, scratch = np.array(arguments, np.int64), np.empty(LANES * (size // 4 + 2), np.int32)
        self._kernel(words.ctypes.data, 0, scratch.ctypes.data)
