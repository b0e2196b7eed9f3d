"""The GPU backend's pages, and the states and logs of recurrent layers and rings."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import triton.language as tl

from forerun.backends.common.memory import power_of_two, round_up
from forerun.backends.common.storage import FlatState, Pool, Sizes
from forerun.backends.gpu.device import Device
from forerun.backends.gpu.kernels.common import fixed_all
from forerun.backends.gpu.kernels.convolution import Memory
from forerun.backends.gpu.kernels.planes import Plane
from forerun.backends.gpu.kernels.recurrent import KEY_RUN, STRIP, Matrices
from forerun.backends.gpu.kernels.trees import PIECE, Movable
from forerun.backends.gpu.memory import Buffer, Place
from forerun.contracts.batch import PAGE
from forerun.contracts.kv_types import KV_BLOCK
from forerun.contracts.state import KeyValues, LayerState, Pooled, Recurrence, Recurrent, Ring, StateSpec


class PagedCache(NamedTuple):
    spec: KeyValues
    keys: Plane
    values: Plane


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


class _Pool(Pool):
    def __init__(self, device: Device, count: int, size: int) -> None:
        super().__init__(size)
        self._memory = device.zeros(round_up(count * size + 1, 256))
        self._items = self._memory[: count * size].view(count, size)
        self.whole = self.take(0, torch.int16)

    def take(self, nbytes: int, dtype: torch.dtype) -> Place:
        """The next part of the first item. As a buffer of its own, it holds up only its own users."""
        buffer, offset = Buffer(len(self._memory)), self.claim(nbytes)
        buffer.memory = self._memory
        return Place(buffer, dtype, offset if len(self._items) else 0)

    def copy(self, source: int, target: int) -> None:
        self._items[target].copy_(self._items[source])

    def read(self, item: int) -> bytes:
        return bytes(self._items[item].cpu().numpy().data)

    def write(self, item: int, data: bytes) -> None:
        self._items[item].copy_(torch.from_numpy(np.frombuffer(data, np.uint8).copy()))


def _pieces(lines: Iterator[tuple[Place, int]]) -> list[tuple[int, int, int]]:
    """As in `Movable`, but in words. Each of `lines` is the first of its kind, and their size."""
    words = ((place.offset // 2, size * place.dtype.itemsize // 2) for place, size in lines)
    return [
        (start + done, size, min(PIECE.value, size - done))
        for start, size in words
        for done in range(0, size, PIECE.value)
    ]


class Storage(FlatState[_Pool]):
    def __init__(self, device: Device, spec: StateSpec, pages: int, recurrence: Recurrence) -> None:
        self._device = device
        super().__init__(spec, pages, recurrence)

    @staticmethod
    def _sizes(layer: LayerState, recurrence: Recurrence) -> Sizes:
        if isinstance(layer, KeyValues):
            return Sizes(page=PAGE * layer.cell_bytes)
        if isinstance(layer, Pooled):
            return Sizes(page=2 * layer.rows_a_page * _stride(layer))
        if isinstance(layer, Ring):
            return Sizes(state=_ring_bytes(layer))
        parts = _parts(layer, recurrence)
        return Sizes(state=sum(part.state_bytes for part in parts), log=sum(part.log_bytes for part in parts))

    def _pool(self, count: int, size: int) -> _Pool:
        return _Pool(self._device, count, size)

    def _cache(self, layer: LayerState) -> object:
        if isinstance(layer, Ring):
            at = self._states.take(_ring_bytes(layer), torch.float32 if layer.exact else torch.float16)
            return RingCache(layer, at, _stride(layer), self._states.size // at.dtype.itemsize)
        if isinstance(layer, Pooled):
            at = self._pages.take(self.page_bytes((layer,)), torch.float16)
            return PooledCache(layer, at, _stride(layer), self._pages.size // 2)
        return self._paged(layer) if isinstance(layer, KeyValues) else self._recurrent(layer)

    @cached_property
    def movable(self) -> tuple[Movable, int]:
        """And the number of its pieces."""
        paged = _pieces(
            (at, cache.spec.heads * cache.spec.head_dim // share)
            for cache in self.caches
            if isinstance(cache, PagedCache)
            for plane in (cache.keys, cache.values)
            for at, share in ((plane.at, 16 // plane.bits.value), (plane.scales, KV_BLOCK))
            if at
        )
        logged = _pieces(
            (memory.logs, memory.entry.value)
            for cache in self.caches
            if isinstance(cache, RecurrentCache) and self._recurrence.depth
            for memory in (cache.inputs, cache.matrices.memory)
        )
        pieces, sizes = np.array(paged + logged, np.int64), (self._pages.size // 2, self._logs.size // 2)
        unit = int(np.gcd.reduce([8, *sizes, *pieces.ravel()]))
        table = Place.new(pieces.size, torch.int64)
        table.buffer.memory = self._device.upload((pieces // unit).ravel().view(np.uint8))
        pools = self._pages.whole, sizes[0] // unit, self._logs.whole, sizes[1] // unit
        return Movable(table, len(paged), *pools, self._recurrence.depth, tl.constexpr(unit)), len(pieces)

    def _paged(self, layer: KeyValues) -> PagedCache:
        def plane(bits: int) -> Plane:
            count = PAGE * layer.heads * layer.head_dim
            at = self._pages.take(count * bits // 8, torch.float16 if bits == 16 else torch.int16)
            scales = None if bits == 16 else self._pages.take(2 * count // KV_BLOCK, torch.float16)
            shape = fixed_all(bits, layer.heads, layer.head_dim, power_of_two(max(layer.head_dim, 16)))
            return Plane(at, scales, self._pages.size // 2, *shape)

        return PagedCache(layer, *(plane(coding.bits) for coding in layer.codings))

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
