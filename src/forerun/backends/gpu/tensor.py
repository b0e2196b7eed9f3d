"""The GPU backend's tensors. Most are expressions that are computed inside whichever kernel needs them."""

from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray

from forerun.backends.common.memory import round_up
from forerun.backends.gpu.kernels.common import LateNorm, Read
from forerun.backends.gpu.memory import Place

DTYPES = {"float32": torch.float32, "int32": torch.int32}


class Length:
    """A row count that is set anew for each call. Tensors computed row by row share their source's."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.place = Place.new(1, torch.int32)


@dataclass(frozen=True, eq=False)
class Tensor:
    node: Any
    """An expression of `kernels.rowwise`."""
    length: Length
    width: int
    dtype: torch.dtype = torch.float32
    flat: bool = False
    """Whether the host sees it as `[rows]`. In memory, its rows are then adjacent."""
    group: int = 0
    """The columns that a norm within it must see together."""
    bound: int = 0
    """No value of a constant of integers reaches this."""

    @classmethod
    def new(
        cls, length: Length, width: int, dtype: torch.dtype = torch.float32, flat: bool = False
    ) -> "Tensor":
        """Without memory yet."""
        stride = 1 if flat else round_up(width, 16)
        return cls(Read(Place.new(length.capacity * stride, dtype), stride), length, width, dtype, flat)

    @classmethod
    def like(cls, values: NDArray[Any]) -> "Tensor":
        """Laid out as the array is, without memory yet."""
        dtype, width = DTYPES[values.dtype.name], values.shape[1] if values.ndim == 2 else 1
        return cls(
            Read(Place.new(values.size, dtype), width), Length(len(values)), width, dtype, values.ndim == 1
        )

    def columns(self, start: int, width: int) -> "Tensor":
        """Of rows in memory, or of a product's result."""
        late = isinstance(self.node, LateNorm)
        read = self.node.x if late else self.node
        read = read._replace(at=read.at + start)
        return Tensor(self.node._replace(x=read) if late else read, self.length, width, self.dtype)
