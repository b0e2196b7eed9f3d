"""The CPU backend's tensors."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.backends.common.memory import round_up
from forerun.backends.cpu.calls import View
from forerun.backends.cpu.layout import LANES, STEP
from forerun.backends.cpu.memory import Buffer, Place


class Length:
    """A row count that is set anew for each call. Tensors computed row by row share their source's."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.place = Place(Buffer.allocated(8))
        self.value = self.place.buffer.bytes.view(np.int64)
        self.value[0] = capacity


@dataclass(frozen=True)
class Tensor:
    place: Place
    stride: int
    width: int
    length: Length
    dtype: type = np.float32
    flat: bool = False
    """Whether the host sees it as `[rows]`."""

    @classmethod
    def new(cls, length: Length, width: int, dtype: type = np.float32) -> "Tensor":
        """Without memory yet. The spare vector a row also keeps rows from sharing a cache set."""
        stride = round_up(width, STEP) + LANES
        return cls(Place(Buffer(4 * (length.capacity * stride + STEP))), stride, width, length, dtype)

    @classmethod
    def holding(cls, values: NDArray[Any]) -> "Tensor":
        """A copy of `[rows]` integers or `[rows, width]` values, in memory of its own."""
        length, dtype = Length(len(values)), values.dtype.type
        if values.ndim == 1:
            tensor = cls(Place(Buffer.allocated(4 * (len(values) + LANES))), 1, 1, length, dtype, flat=True)
        else:
            tensor = cls.new(length, values.shape[1], dtype)
            tensor = replace(tensor, place=Place(Buffer.allocated(tensor.place.buffer.nbytes)))
        tensor.array()[:] = values
        return tensor

    @property
    def view(self) -> View[Any]:
        return View(self.place, self.stride, self.width, self.length.place)

    def columns(self, start: int, width: int) -> "Tensor":
        return replace(self, place=Place(self.place.buffer, self.place.offset + 4 * start), width=width)

    def array(self) -> NDArray[Any]:
        """All the rows that it has room for, sharing its memory."""
        shape, strides = (self.length.capacity, self.width), (4 * self.stride, 4)
        rows: NDArray[Any] = np.ndarray(
            shape, self.dtype, self.place.buffer.bytes, self.place.offset, strides
        )
        return rows[:, 0] if self.flat else rows
