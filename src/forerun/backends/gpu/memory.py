"""Device memory that is named first and placed later."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

ALIGNMENT = 256


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def power_of_two(value: int) -> int:
    """The least that is no smaller."""
    return 1 << max(value - 1, 0).bit_length()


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


def overlay(uses: Sequence[Sequence[Buffer]]) -> dict[Buffer, int]:
    """Offsets for the buffers of each launch in turn. Two overlap only if their times of use do not."""
    last_use = {buffer: index for index, buffers in enumerate(uses) for buffer in buffers}
    offsets: dict[Buffer, int] = {}
    live: list[Buffer] = []
    for index, buffers in enumerate(uses):
        live = [buffer for buffer in live if last_use[buffer] >= index]
        for buffer in buffers:
            if buffer in offsets:
                continue
            offset = 0
            for other in sorted(live, key=offsets.__getitem__):
                if offset + buffer.nbytes <= offsets[other]:
                    break
                offset = offsets[other] + other.nbytes
            offsets[buffer] = offset
            live.append(buffer)
    return offsets
