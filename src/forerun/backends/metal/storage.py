"""What sequences keep between steps. MLX updates an array in place when nothing else refers to it."""

import math
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from forerun.backends.metal.arrays import Host, device, gather, settled
from forerun.contracts.batch import PAGE
from forerun.contracts.state import KeyValues, Pooled, Recurrence, Recurrent, Ring, StateSpec


class Pages:
    """`[pages * size, width]` in F16. A *place* is a row of that."""

    def __init__(self, pages: int, size: int, width: int) -> None:
        self.size, self.rows = size, mx.zeros((pages * size, width), mx.float16)
        self.nbytes = 2 * size * width
        """Of one page."""

    def read(self, places: Host) -> mx.array:
        """As F32. Pages that lie in order need no gathering."""
        in_order = len(places) and (np.diff(places) == 1).all()
        found = self.rows[int(places[0]) : int(places[-1]) + 1] if in_order else gather(self.rows, places)
        return found.astype(mx.float32)

    def write(self, places: Host, values: mx.array) -> None:
        if len(places):
            self.rows[device(places)] = values.astype(mx.float16)

    def __getitem__(self, page: int) -> mx.array:
        return gather(self.rows, self._places(page))

    def __setitem__(self, page: int, values: mx.array) -> None:
        self.write(self._places(page), values.view(mx.float16).reshape(self.size, -1))

    def arrays(self) -> list[mx.array]:
        return [self.rows]

    def _places(self, page: int) -> Host:
        return np.arange(page * self.size, (page + 1) * self.size, dtype=np.int32)


class States:
    """One array for each state, replaced and never changed, so states may share one. State -1 is zeros."""

    def __init__(self, count: int, *shape: int, dtype: mx.Dtype = mx.float32) -> None:
        self.dtype, self._zeros = dtype, mx.zeros(shape, dtype)
        self._states = [self._zeros] * count
        self.nbytes = math.prod(shape) * dtype.size
        """Of one state."""

    def __getitem__(self, state: int) -> mx.array:
        return self._states[state] if state >= 0 else self._zeros

    def __setitem__(self, state: int, values: mx.array) -> None:
        self._states[state] = values.view(self.dtype).reshape(self._zeros.shape)

    def arrays(self) -> list[mx.array]:
        return [self._zeros, *self._states]


class Layer:
    """The storage for one entry of a `StateSpec`."""

    pages: Sequence[Pages] = ()
    states: Sequence[States] = ()
    log_bytes = 0
    """Of all its logs, when full."""

    def arrays(self) -> list[Any]:
        """All that must be evaluated once a step has changed the layer."""
        return [part.arrays() for parts in (self.pages, self.states) for part in parts]


class Buffer(Layer):
    """From `Backend.buffer`. It is evaluated as a layer's writes are."""

    def __init__(self, rows: int, width: int) -> None:
        self.rows = settled(mx.zeros((rows, width)))

    def arrays(self) -> list[Any]:
        return [self.rows]


class KeyValueLayer(Layer):
    def __init__(self, spec: KeyValues, pages: int) -> None:
        self.spec = spec
        self.pages = self.keys, self.values = [Pages(pages, PAGE, spec.heads * spec.head_dim) for _ in "kv"]


class PooledLayer(Layer):
    def __init__(self, spec: Pooled, pages: int) -> None:
        self.spec, self.groups = spec, Pages(pages, spec.rows_a_page, spec.width)
        self.pages = [self.groups]


class RingLayer(Layer):
    def __init__(self, spec: Ring, states: int) -> None:
        self.spec = spec
        self.rings = States(states, spec.size, spec.width, dtype=mx.float32 if spec.exact else mx.float16)
        self.states = [self.rings]


class RecurrentLayer(Layer):
    def __init__(self, spec: Recurrent, recurrence: Recurrence) -> None:
        self.spec, self.recurrence, columns = spec, recurrence, sum(spec.widths)
        self.inputs = States(recurrence.states, spec.taps - 1, columns)
        self.matrices = States(recurrence.states, spec.value_heads, spec.key_dim, spec.value_dim)
        self.states = self.inputs, self.matrices
        self.input_logs: dict[int, mx.array] = {}
        self.matrix_logs: dict[int, list[Any]] = {}
        """For each draft row, its update's decay, key and change, or else the matrices after it."""
        entry = {
            "journal": 4 * spec.value_heads * (1 + spec.key_dim + spec.value_dim),
            "f32": self.matrices.nbytes,
            "f16": self.matrices.nbytes // 2,
        }[recurrence.entries]
        self.log_bytes = recurrence.logs * recurrence.depth * (4 * columns + entry)

    def arrays(self) -> list[Any]:
        return [super().arrays(), self.input_logs, self.matrix_logs]


def _layer(spec: KeyValues | Recurrent | Ring | Pooled, pages: int, recurrence: Recurrence) -> Layer:
    if isinstance(spec, KeyValues):
        return KeyValueLayer(spec, pages)
    if isinstance(spec, Pooled):
        return PooledLayer(spec, pages)
    return RingLayer(spec, recurrence.states) if isinstance(spec, Ring) else RecurrentLayer(spec, recurrence)


def _read(parts: Sequence[Pages | States], number: int) -> bytes:
    mx.eval(arrays := [part[number] for part in parts])
    return b"".join(np.array(array).tobytes() for array in arrays)


def _write(parts: Sequence[Pages | States], number: int, data: bytes) -> None:
    pieces = np.split(np.frombuffer(data, np.uint8), np.cumsum([part.nbytes for part in parts]))
    for part, piece in zip(parts, pieces, strict=False):
        if part.nbytes:
            part[number] = settled(piece)
    mx.eval([part.arrays() for part in parts])


class Storage:
    """A `State`. It takes no memory before `allocate`."""

    def __init__(self, spec: StateSpec, pages: int, recurrence: Recurrence) -> None:
        self.caches = [_layer(layer, pages, recurrence) for layer in spec]
        self._pages = [part for layer in self.caches for part in layer.pages]
        self._states = [part for layer in self.caches for part in layer.states]
        self.page_bytes = sum(part.nbytes for part in self._pages)
        logs = sum(layer.log_bytes for layer in self.caches)
        self.recurrent_bytes = logs + recurrence.states * sum(part.nbytes for part in self._states)

    def allocate(self) -> "Storage":
        mx.eval([layer.arrays() for layer in self.caches])
        return self

    def copy_page(self, source: int, target: int) -> None:
        mx.eval(copies := [part[source] for part in self._pages])  # first, so that the writes are in place
        for part, copy in zip(self._pages, copies, strict=True):
            part[target] = copy
        self.allocate()

    def read_page(self, page: int) -> bytes:
        return _read(self._pages, page)

    def write_page(self, page: int, data: bytes) -> None:
        _write(self._pages, page, data)

    def read_recurrent(self, state: int) -> bytes:
        return _read(self._states, state)

    def write_recurrent(self, state: int, data: bytes) -> None:
        _write(self._states, state, data)
