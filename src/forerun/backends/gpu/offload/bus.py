"""The way from the host's memory to the card: pages that kernels may read, and a second queue."""

import ctypes
import mmap
import weakref
from collections.abc import Callable, Sequence

import torch

from forerun.backends.cpu.memory import HUGE_PAGE, Buffer, allocate
from forerun.backends.gpu.device import Start, cuda_driver
from forerun.contracts.errors import CapacityError
from forerun.util.memory import available_memory, format_bytes

_PORTABLE_AND_MAPPED, _READ_ONLY = 3, 8

HEAD_START = 30_000
"""Cycles that the second queue gets after a join. Its next fetch must be on the card before the product that
was waiting fills every processor, or the bus would rest until that product had nearly ended."""


def _page_runs(buffers: Sequence[Buffer]) -> list[tuple[int, int, list[Buffer]]]:
    """Where each starts and ends, and its buffers. The driver locks no page twice."""
    runs: list[tuple[int, int, list[Buffer]]] = []
    for buffer in sorted(buffers, key=lambda each: each.bytes.ctypes.data):
        first = buffer.bytes.ctypes.data
        start, end = (
            first - first % mmap.PAGESIZE,
            first + buffer.nbytes + -(first + buffer.nbytes) % mmap.PAGESIZE,
        )
        if runs and start <= runs[-1][1]:
            runs[-1] = runs[-1][0], max(end, runs[-1][1]), [*runs[-1][2], buffer]
        else:
            runs.append((start, end, [buffer]))
    return runs


def _unregister(driver: ctypes.CDLL, locked: list[tuple[int, list[Buffer]]]) -> None:
    """The list keeps the buffers' memory until then."""
    while locked:
        driver.cuMemHostUnregister(ctypes.c_void_p(locked[-1][0]))
        locked.pop()


class Bus:
    """Of the current NVIDIA card. It calls the driver itself, since torch cannot recover from a refusal."""

    def __init__(self) -> None:
        self._driver = cuda_driver()
        self._stream = torch.cuda.Stream(priority=-1)
        self._locked: list[tuple[int, list[Buffer]]] = []
        weakref.finalize(self, _unregister, self._driver, self._locked).atexit = False

    def lock(self, buffers: Sequence[Buffer]) -> dict[Buffer, int]:
        """Each one's address on the card. A mapped file that the system will not lock is copied to memory.

        So is a small run, which may share its pages: the driver will not copy a partly locked array.
        """
        addresses: dict[Buffer, int] = {}
        for start, end, members in _page_runs(buffers):
            if end - start < 2 * HUGE_PAGE or not self._register(start, end - start, _READ_ONLY):
                start, end = self._move(members)
                if not self._register(start, end - start, 0):
                    raise CapacityError(f"the system refused to lock {format_bytes(end - start)} of memory")
            self._locked.append((start, members))
            mapped = ctypes.c_uint64()
            self._driver.cuMemHostGetDevicePointer_v2(ctypes.byref(mapped), ctypes.c_void_p(start), 0)
            addresses |= {each: mapped.value + each.bytes.ctypes.data - start for each in members}
        return addresses

    def _register(self, start: int, nbytes: int, flags: int) -> bool:
        span = ctypes.c_void_p(start), ctypes.c_size_t(nbytes)
        return not self._driver.cuMemHostRegister_v2(*span, _PORTABLE_AND_MAPPED | flags)

    @staticmethod
    def _move(buffers: Sequence[Buffer]) -> tuple[int, int]:
        size = sum(buffer.nbytes for buffer in buffers)
        if size > (free := available_memory()):
            raise CapacityError(
                f"{format_bytes(size)} of experts do not fit in {format_bytes(free)} of memory"
            )
        memory, offset = allocate(size + 2 * mmap.PAGESIZE), 0
        memory = memory[-memory.ctypes.data % mmap.PAGESIZE :]
        for buffer in buffers:
            target = memory[offset : offset + buffer.nbytes]
            target[:] = buffer.bytes
            buffer.memory, offset = target, offset + buffer.nbytes
        return memory.ctypes.data, memory.ctypes.data + size

    def unlock(self) -> None:
        self._stream.synchronize()
        _unregister(self._driver, self._locked)

    def beside(self, start: Start) -> tuple[Start, Start]:
        """The first starts it once the queue's work so far is done. The second makes the queue wait."""
        ended = torch.cuda.Event()

        def fork() -> None:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                start()
                ended.record()

        def join() -> None:
            ended.wait()
            torch.cuda._sleep(HEAD_START)

        return fork, join

    def mark(self, beside: bool = False) -> Callable[[], bool]:
        """Tells whether the work that is on the queue now, or on the second one, has been done."""
        event = torch.cuda.Event()
        event.record(self._stream if beside else None)
        return event.query
