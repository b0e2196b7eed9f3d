"""The CPU backend's pages, and the states and logs of recurrent layers and rings.

Each page, state and log is one run of memory across all layers, so only those in use are resident.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.backends.cpu.calls import LOG_ENTRIES, STRIP, Memory, Pages, PooledPages, RingMemory
from forerun.backends.cpu.layout import LANES
from forerun.backends.cpu.memory import LINE, Buffer, Place, round_up
from forerun.contracts.batch import PAGE
from forerun.contracts.ops import RING_SLACK, KeyValues, Pooled, Recurrence, Recurrent, Ring, StateSpec


class RecurrentCache(NamedTuple):
    spec: Recurrent
    inputs: Memory
    matrices: Memory
    entries: int


class _Part(NamedTuple):
    """Sizes, in floats, of the convolution's or the delta rule's share of a layer."""

    state: int
    entry: int
    entries_a_row: int


def _strips(width: int) -> int:
    return -(-width // STRIP)


def _head_values(layer: KeyValues) -> int:
    return PAGE * (layer.head_dim + _strips(layer.head_dim) * STRIP)


def _row_bytes(layer: Ring | Pooled) -> int:
    return round_up(layer.width * (4 if isinstance(layer, Ring) and layer.exact else 2), LINE)


def page_bytes(spec: StateSpec) -> int:
    pooled = sum(layer.rows_a_page * _row_bytes(layer) for layer in spec if isinstance(layer, Pooled))
    return pooled + 2 * sum(
        layer.heads * _head_values(layer) for layer in spec if isinstance(layer, KeyValues)
    )


def _parts(layer: Recurrent, entries: str) -> tuple[_Part, _Part]:
    columns, strip = round_up(sum(layer.widths), LANES), layer.key_dim * STRIP
    strips = layer.value_heads * _strips(layer.value_dim)
    entry = {"journal": STRIP + round_up(layer.key_dim + 1, LANES), "f32": strip, "f16": strip // 2}[entries]
    return _Part((layer.taps - 1) * columns, columns, 1), _Part(strips * strip, entry, strips)


def _state_and_log_bytes(spec: StateSpec, recurrence: Recurrence) -> tuple[int, int]:
    parts = [p for layer in spec if isinstance(layer, Recurrent) for p in _parts(layer, recurrence.entries)]
    row = sum(part.entry * part.entries_a_row for part in parts)
    rings = sum(layer.size * _row_bytes(layer) for layer in spec if isinstance(layer, Ring))
    return rings + 4 * sum(part.state for part in parts), 4 * recurrence.depth * row


def recurrent_bytes(spec: StateSpec, recurrence: Recurrence) -> int:
    state, log = _state_and_log_bytes(spec, recurrence)
    return recurrence.states * state + recurrence.logs * log


class _Shelf:
    """Equal items, each of which is shared out among the layers."""

    def __init__(self, count: int, size: int) -> None:
        self.size, self._buffer, self._taken = size, Buffer.allocated(count * size), 0
        self.items: NDArray[np.uint8] = self._buffer.bytes.reshape(count, size)

    def take(self, nbytes: int) -> Place:
        """The next part of the first item."""
        self._taken += nbytes
        return Place(self._buffer, self._taken - nbytes)


class Storage:
    """A `contracts.ops.State`."""

    def __init__(self, spec: StateSpec, pages: int, recurrence: Recurrence) -> None:
        state, log = _state_and_log_bytes(spec, recurrence)
        self._recurrence = recurrence
        self._pages = _Shelf(pages, page_bytes(spec))
        self._states, self._logs = _Shelf(recurrence.states, state), _Shelf(recurrence.logs, log)
        self.caches = [*map(self._cache, spec)]

    def _cache(self, layer: KeyValues | Recurrent | Ring | Pooled) -> object:
        if isinstance(layer, Ring):
            assert self._recurrence.depth <= RING_SLACK
            place, words = self._states.take(layer.size * _row_bytes(layer)), _row_bytes(layer) // 4
            return RingMemory(place, self._states.size // 4, words, layer.size, layer.span)
        if isinstance(layer, Pooled):
            place = self._pages.take(page_bytes((layer,)))
            return PooledPages(place, self._pages.size // 2, _row_bytes(layer) // 2, layer.ratio, layer.reach)
        return self._paged(layer) if isinstance(layer, KeyValues) else self._recurrent(layer)

    def _paged(self, layer: KeyValues) -> Pages:
        place, shape = self._pages.take(page_bytes((layer,))), (layer.heads, layer.head_dim)
        return Pages(place, self._pages.size // 2, _head_values(layer), *shape, _strips(layer.head_dim))

    def _recurrent(self, layer: Recurrent) -> RecurrentCache:
        states, logs, (_, _, depth, entries) = self._states, self._logs, self._recurrence

        def memory(part: _Part) -> Memory:
            state, log = states.take(4 * part.state), logs.take(4 * depth * part.entry * part.entries_a_row)
            return Memory(state, states.size // 4, log, logs.size // 4, depth, part.entry)

        inputs, matrices = map(memory, _parts(layer, entries))
        return RecurrentCache(layer, inputs, matrices, LOG_ENTRIES.index(entries))

    def copy_page(self, source: int, target: int) -> None:
        self._pages.items[target] = self._pages.items[source]

    def read_page(self, page: int) -> bytes:
        return bytes(self._pages.items[page].data)

    def write_page(self, page: int, data: bytes) -> None:
        self._pages.items[page] = np.frombuffer(data, np.uint8)

    def read_recurrent(self, state: int) -> bytes:
        return bytes(self._states.items[state].data)

    def write_recurrent(self, state: int, data: bytes) -> None:
        self._states.items[state] = np.frombuffer(data, np.uint8)
