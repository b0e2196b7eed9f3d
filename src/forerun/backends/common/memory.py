"""Sizes, and the sharing of one block of memory among a step's temporaries."""

from collections.abc import Sequence
from typing import Protocol, TypeVar


class Sized(Protocol):
    nbytes: int


B = TypeVar("B", bound=Sized)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def power_of_two(value: int) -> int:
    """The least that is no smaller."""
    return 1 << max(value - 1, 0).bit_length()


def overlay(uses: Sequence[Sequence[B]], alignment: int) -> tuple[dict[B, int], int]:
    """Offsets for the buffers that each stage of a step uses, and the bytes that they span.

    Two buffers overlap only if their times of use do not.
    """
    last_use = {buffer: index for index, buffers in enumerate(uses) for buffer in buffers}
    offsets: dict[B, int] = {}
    live: list[B] = []
    for index, buffers in enumerate(uses):
        live = [buffer for buffer in live if last_use[buffer] >= index]
        for buffer in buffers:
            if buffer in offsets:
                continue
            offset = 0
            for other in sorted(live, key=offsets.__getitem__):
                if offset + buffer.nbytes <= offsets[other]:
                    break
                offset = round_up(offsets[other] + other.nbytes, alignment)
            offsets[buffer] = offset
            live.append(buffer)
    return offsets, max((offset + buffer.nbytes for buffer, offset in offsets.items()), default=0)
