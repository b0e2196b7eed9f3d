"""Memory that kernels address directly."""

import contextlib
import mmap
import sys
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from forerun.contracts.errors import CapacityError

LINE = 64
HUGE_PAGE = 2 << 20


def allocate(nbytes: int) -> NDArray[np.uint8]:
    """Zeroed, line-aligned bytes that cost nothing until touched. Large blocks ask for huge pages."""
    alignment = HUGE_PAGE if nbytes >= HUGE_PAGE else LINE
    size = nbytes + alignment
    try:
        if alignment == LINE:
            raw = np.zeros(size, np.uint8)
        elif sys.platform == "win32":
            raw = np.frombuffer(mmap.mmap(-1, size), np.uint8)
        else:
            mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):
                mapping.madvise(mmap.MADV_HUGEPAGE)
            raw = np.frombuffer(mapping, np.uint8)
    except (OSError, MemoryError, OverflowError) as error:
        raise CapacityError(f"the system refused {nbytes / 2**20:,.0f} MiB of memory: {error}") from error
    start = -raw.ctypes.data % alignment
    return raw[start : start + nbytes]


@dataclass(eq=False)
class Buffer:
    """Bytes that may get their memory later: weights at load, a step's temporaries once it is recorded."""

    nbytes: int
    memory: NDArray[np.uint8] | None = None

    @classmethod
    def allocated(cls, nbytes: int) -> "Buffer":
        return cls(nbytes, allocate(nbytes))

    @property
    def bytes(self) -> NDArray[np.uint8]:
        assert self.memory is not None, "the backend must load its weights before it compiles a step"
        return self.memory


@dataclass(frozen=True)
class Place:
    """A pointer into a buffer."""

    buffer: Buffer
    offset: int = 0

    @property
    def address(self) -> int:
        return int(self.buffer.bytes.ctypes.data) + self.offset
