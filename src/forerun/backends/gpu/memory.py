"""Device memory that is named first and placed later."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from forerun.backends.common.memory import round_up

ALIGNMENT = 256


class Buffer:
    def __init__(self, nbytes: int) -> None:
        self.nbytes = round_up(max(nbytes, 1), ALIGNMENT)
        self.memory: torch.Tensor | None = None


@dataclass(frozen=True)
class Place:
    buffer: Buffer
    dtype: torch.dtype
    offset: int = 0
    """In bytes."""

    @classmethod
    def new(cls, count: int, dtype: torch.dtype = torch.float32) -> "Place":
        return cls(Buffer(count * dtype.itemsize), dtype)

    @classmethod
    def of(cls, memory: torch.Tensor, dtype: torch.dtype) -> "Place":
        """The start of bytes that exist already."""
        buffer = Buffer(memory.numel())
        buffer.memory = memory.view(-1)
        return cls(buffer, dtype)

    def __add__(self, count: int) -> "Place":
        return Place(self.buffer, self.dtype, self.offset + count * self.dtype.itemsize)

    def tensor(self) -> torch.Tensor:
        """From here to the buffer's end."""
        assert self.buffer.memory is not None, "load the weights before compiling a step"
        return self.buffer.memory[self.offset :].view(self.dtype)


def total_bytes(buffers: Iterable[Buffer]) -> int:
    return sum(buffer.nbytes for buffer in buffers)


def share_out(memory: torch.Tensor, buffers: Iterable[Buffer]) -> None:
    """One after another."""
    offset = 0
    for buffer in buffers:
        buffer.memory = memory[offset : offset + buffer.nbytes]
        offset += buffer.nbytes
