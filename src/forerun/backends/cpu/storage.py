"""The CPU backend's pages, and the states and logs of recurrent layers and rings."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.backends.common.memory import round_up
from forerun.backends.common.storage import FlatState, Pool, Sizes
from forerun.backends.cpu.calls import LOG_ENTRIES, STRIP, Memory, Pages
from forerun.backends.cpu.latent.calls import PooledPages, RingMemory
from forerun.backends.cpu.layout import LANES
from forerun.backends.cpu.memory import LINE, Buffer, Place
from forerun.contracts.batch import PAGE
from forerun.contracts.state import (
    RING_SLACK,
    KeyValues,
    LayerState,
    Pooled,
    Recurrence,
    Recurrent,
    Ring,
)


class PagedCache(NamedTuple):
    spec: KeyValues
    pages: Pages


class RecurrentCache(NamedTuple):
    spec: Recurrent
    inputs: Memory
    matrices: Memory
    entries: int

    @property
    def strips(self) -> int:
        """Of all value heads."""
        return self.spec.value_heads * _strips(self.spec.value_dim)


class _Part(NamedTuple):
    """Sizes, in floats, of the convolution's or the delta rule's share of a layer."""

    state: int
    entry: int
    entries_a_row: int


def _strips(width: int) -> int:
    return -(-width // STRIP)


def _head_layout(layer: KeyValues) -> tuple[int, int, int]:
    """In 16-bit words: the size of a head's part of a page, of its keys, and of a strip of its values."""
    of_keys, of_values = layer.codings
    keys, strip = of_keys.nbytes(PAGE * layer.head_dim) // 2, of_values.nbytes(PAGE * STRIP) // 2
    return keys + _strips(layer.head_dim) * strip, keys, strip


def _row_bytes(layer: Ring | Pooled) -> int:
    return round_up(layer.width * (4 if isinstance(layer, Ring) and layer.exact else 2), LINE)


def _parts(layer: Recurrent, entries: str) -> tuple[_Part, _Part]:
    columns, strip = round_up(sum(layer.widths), LANES), layer.key_dim * STRIP
    strips = layer.value_heads * _strips(layer.value_dim)
    entry = {"journal": STRIP + round_up(layer.key_dim + 1, LANES), "f32": strip, "f16": strip // 2}[entries]
    return _Part((layer.taps - 1) * columns, columns, 1), _Part(strips * strip, entry, strips)


class _Pool(Pool):
    def __init__(self, count: int, size: int) -> None:
        super().__init__(size)
        self._buffer = Buffer.allocated(count * size)
        self._items: NDArray[np.uint8] = self._buffer.bytes.reshape(count, size)

    def take(self, nbytes: int) -> Place:
        """The next part of the first item."""
        return Place(self._buffer, self.claim(nbytes))

    def copy(self, source: int, target: int) -> None:
        self._items[target] = self._items[source]

    def read(self, item: int) -> bytes:
        return bytes(self._items[item].data)

    def write(self, item: int, data: bytes) -> None:
        self._items[item] = np.frombuffer(data, np.uint8)


class Storage(FlatState[_Pool]):
    @staticmethod
    def _sizes(layer: LayerState, recurrence: Recurrence) -> Sizes:
        if isinstance(layer, KeyValues):
            return Sizes(page=2 * layer.heads * _head_layout(layer)[0])
        if isinstance(layer, Pooled):
            return Sizes(page=layer.rows_a_page * _row_bytes(layer))
        if isinstance(layer, Ring):
            return Sizes(state=layer.size * _row_bytes(layer))
        parts = _parts(layer, recurrence.entries)
        row = sum(part.entry * part.entries_a_row for part in parts)
        return Sizes(state=4 * sum(part.state for part in parts), log=4 * recurrence.depth * row)

    def _pool(self, count: int, size: int) -> _Pool:
        return _Pool(count, size)

    def _cache(self, layer: LayerState) -> object:
        if isinstance(layer, Ring):
            assert self._recurrence.depth <= RING_SLACK
            place, words = self._states.take(layer.size * _row_bytes(layer)), _row_bytes(layer) // 4
            return RingMemory(place, self._states.size // 4, words, layer.size, layer.span)
        if isinstance(layer, Pooled):
            place = self._pages.take(self.page_bytes((layer,)))
            return PooledPages(place, self._pages.size // 2, _row_bytes(layer) // 2, layer.ratio, layer.reach)
        return self._paged(layer) if isinstance(layer, KeyValues) else self._recurrent(layer)

    def _paged(self, layer: KeyValues) -> PagedCache:
        place, (keys, values) = self._pages.take(self.page_bytes((layer,))), layer.codings
        shape = layer.heads, layer.head_dim, _strips(layer.head_dim), keys.bits, values.bits
        return PagedCache(layer, Pages(place, self._pages.size // 2, *_head_layout(layer), *shape))

    def _recurrent(self, layer: Recurrent) -> RecurrentCache:
        states, logs, (_, _, depth, entries) = self._states, self._logs, self._recurrence

        def memory(part: _Part) -> Memory:
            state, log = states.take(4 * part.state), logs.take(4 * depth * part.entry * part.entries_a_row)
            return Memory(state, states.size // 4, log, logs.size // 4, depth, part.entry)

        inputs, matrices = map(memory, _parts(layer, entries))
        return RecurrentCache(layer, inputs, matrices, LOG_ENTRIES.index(entries))
