"""The GPU backend's pages, and the states and logs of recurrent layers and rings.

Each page, state and log is one run of memory across all layers, so one copy moves it.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton.language as tl

from forerun.backends.gpu.device import Device
from forerun.backends.gpu.kernels.recurrent import KEY_RUN, STRIP, Matrices, Memory
from forerun.backends.gpu.memory import Buffer, Place, power_of_two, round_up
from forerun.contracts.batch import PAGE
from forerun.contracts.ops import KeyValues, Pooled, Recurrence, Recurrent, Ring, StateSpec


class PagedCache(NamedTuple):
    spec: KeyValues
    keys: Place
    values: Place
    page_stride: int


class RecurrentCache(NamedTuple):
    spec: Recurrent
    inputs: Memory
    matrices: Matrices


class RingCache(NamedTuple):
    spec: Ring
    at: Place
    stride: int
    state_stride: int


class PooledCache(NamedTuple):
    spec: Pooled
    at: Place
    stride: int
    page_stride: int


class _Part(NamedTuple):
    """The sizes of the convolution's or the delta rule's share of a layer."""

    state_bytes: int
    log_bytes: int
    entry: int
    dtype: torch.dtype


def _stride(layer: Ring | Pooled) -> int:
    return round_up(layer.width, 16)


def _ring_bytes(layer: Ring) -> int:
    return round_up((4 if layer.exact else 2) * layer.size * _stride(layer), 64)


def page_bytes(spec: StateSpec) -> int:
    paged = sum(4 * PAGE * layer.heads * layer.head_dim for layer in spec if isinstance(layer, KeyValues))
    return paged + sum(2 * layer.rows_a_page * _stride(layer) for layer in spec if isinstance(layer, Pooled))


def _padded_key_dim(layer: Recurrent) -> int:
    return power_of_two(max(layer.key_dim, KEY_RUN.value))


def journal_columns(layer: Recurrent) -> tuple[int, int]:
    """Where an entry's keys and decays start."""
    _, keys, values = layer.widths
    return round_up(values, 16), round_up(values, 16) + keys


def _parts(layer: Recurrent, recurrence: Recurrence) -> tuple[_Part, _Part]:
    def part(state: int, entry: int, dtype: torch.dtype = torch.float32) -> _Part:
        return _Part(
            round_up(4 * state, 64), round_up(recurrence.depth * entry * dtype.itemsize, 64), entry, dtype
        )

    inputs = part((layer.taps - 1) * sum(layer.widths), sum(layer.widths))
    matrices = layer.value_heads * round_up(layer.value_dim, STRIP.value) * _padded_key_dim(layer)
    if recurrence.entries == "journal":
        return inputs, part(matrices, round_up(journal_columns(layer)[1] + layer.value_heads, 16))
    return inputs, part(matrices, matrices, torch.float16 if recurrence.entries == "f16" else torch.float32)


def _state_and_log_bytes(spec: StateSpec, recurrence: Recurrence) -> tuple[int, int]:
    parts = [part for layer in spec if isinstance(layer, Recurrent) for part in _parts(layer, recurrence)]
    rings = sum(_ring_bytes(layer) for layer in spec if isinstance(layer, Ring))
    return rings + sum(part.state_bytes for part in parts), sum(part.log_bytes for part in parts)


def recurrent_bytes(spec: StateSpec, recurrence: Recurrence) -> int:
    state, log = _state_and_log_bytes(spec, recurrence)
    return recurrence.states * state + recurrence.logs * log


class _Shelf:
    """Equal items, each of which is shared out among the layers."""

    def __init__(self, device: Device, count: int, size: int) -> None:
        self.size, self._memory, self._taken = size, device.zeros(round_up(count * size + 1, 256)), 0
        self.items = self._memory[: count * size].view(count, size)

    def take(self, nbytes: int, dtype: torch.dtype) -> Place:
        """The next part of the first item. As a buffer of its own, it holds up only its own users."""
        buffer = Buffer(len(self._memory))
        buffer.memory = self._memory
        self._taken += nbytes
        return Place(buffer, dtype, self._taken - nbytes if len(self.items) else 0)

    def read(self, index: int) -> bytes:
        return bytes(self.items[index].cpu().numpy().data)

    def write(self, index: int, data: bytes) -> None:
        self.items[index].copy_(torch.from_numpy(np.frombuffer(data, np.uint8).copy()))


class Storage:
    """A `contracts.ops.State`."""

    def __init__(self, device: Device, spec: StateSpec, pages: int, recurrence: Recurrence) -> None:
        state, log = _state_and_log_bytes(spec, recurrence)
        self._recurrence = recurrence
        self._pages = _Shelf(device, pages, page_bytes(spec))
        self._states, self._logs = (
            _Shelf(device, recurrence.states, state),
            _Shelf(device, recurrence.logs, log),
        )
        self.caches = [*map(self._cache, spec)]
        self.read_page, self.write_page = self._pages.read, self._pages.write
        self.read_recurrent, self.write_recurrent = self._states.read, self._states.write

    def _cache(self, layer: KeyValues | Recurrent | Ring | Pooled) -> object:
        if isinstance(layer, Ring):
            at = self._states.take(_ring_bytes(layer), torch.float32 if layer.exact else torch.float16)
            return RingCache(layer, at, _stride(layer), self._states.size // at.dtype.itemsize)
        if isinstance(layer, Pooled):
            at = self._pages.take(page_bytes((layer,)), torch.float16)
            return PooledCache(layer, at, _stride(layer), self._pages.size // 2)
        return self._paged(layer) if isinstance(layer, KeyValues) else self._recurrent(layer)

    def _paged(self, layer: KeyValues) -> PagedCache:
        keys, values = (self._pages.take(page_bytes((layer,)) // 2, torch.float16) for _ in range(2))
        return PagedCache(layer, keys, values, self._pages.size // 2)

    def _recurrent(self, layer: Recurrent) -> RecurrentCache:
        states, logs, recurrence = self._states, self._logs, self._recurrence

        def memory(part: _Part) -> Memory:
            state, log = states.take(part.state_bytes, torch.float32), logs.take(part.log_bytes, part.dtype)
            sizes = tl.constexpr(recurrence.depth), tl.constexpr(part.entry)
            return Memory(state, states.size // 4, log, logs.size // part.dtype.itemsize, *sizes)

        inputs, matrices = map(memory, _parts(layer, recurrence))
        shape = layer.key_heads, layer.value_heads, layer.key_dim, _padded_key_dim(layer), layer.value_dim
        fixed = map(tl.constexpr, (recurrence.entries == "journal", *shape, layer.tiled))
        return RecurrentCache(layer, inputs, Matrices(matrices, *fixed))

    def copy_page(self, source: int, target: int) -> None:
        self._pages.items[target].copy_(self._pages.items[source])
