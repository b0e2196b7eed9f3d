"""Persistent threads that run plans. They spin between the steps of a reply, and sleep otherwise."""

import ctypes
import functools
import os
import sys
import threading
import time
import weakref
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from forerun.backends.cpu.calls import POOL_CLOCK, POOL_CLOCK_ID, POOL_PLAN, POOL_WORDS, POOL_YIELD
from forerun.backends.cpu.library import Library
from forerun.backends.cpu.memory import allocate
from forerun.contracts.errors import BackendError

KERNELS = ("replay.lead", "replay.follow")

_Entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


def _yield_address() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def clock_address() -> int:
    if sys.platform == "win32":
        raise BackendError("the CPU backend cannot be profiled on Windows, which has no clock_gettime")
    return ctypes.cast(ctypes.CDLL(None).clock_gettime, ctypes.c_void_p).value or 0


@dataclass
class _Shared:
    """What the workers hold, so that they do not keep their pool alive."""

    words: NDArray[np.int64]
    wakes: list[threading.Event] = field(default_factory=list)
    closed: bool = False

    def serve(self, follow: int, thread: int) -> None:
        wake, join_plans = self.wakes[thread - 1], _Entry(follow)
        while wake.wait() and not self.closed:
            join_plans(self.words.ctypes.data, thread, None)
            wake.clear()
            if self.closed:
                break

    def stop(self, workers: list[threading.Thread]) -> None:
        self.closed = True
        for wake in self.wakes:
            wake.set()
        for worker in workers:
            if worker is not threading.current_thread():
                worker.join()


class ThreadPool:
    def __init__(self, library: Library, threads: int) -> None:
        lead, follow = map(library.address, KERNELS)
        self.library, self.threads = library, threads
        self._timed = False
        self._lead = _Entry(lead)
        self._lock = threading.Lock()
        self._shared = shared = _Shared(allocate(8 * POOL_WORDS).view(np.int64))
        self._address = shared.words.ctypes.data
        shared.words[POOL_YIELD] = _yield_address()
        shared.wakes += [threading.Event() for _ in range(1, threads)]
        workers = [
            threading.Thread(
                target=shared.serve, args=(follow, thread), name=f"forerun-{thread}", daemon=True
            )
            for thread in range(1, threads)
        ]
        for worker in workers:
            worker.start()
        self.close = weakref.finalize(self, shared.stop, workers)

    def run(self, plan: int, timed: bool = False) -> None:
        """Run the schedule at this address, as thread 0. If `timed`, it notes the time after each phase."""
        with self._lock:
            if timed != self._timed:
                clock = (clock_address(), time.CLOCK_MONOTONIC) if timed else (0, 0)
                self._shared.words[[POOL_CLOCK, POOL_CLOCK_ID]], self._timed = clock, timed
            self._shared.words[POOL_PLAN] = plan
            for wake in self._shared.wakes:
                if not wake.is_set():
                    wake.set()
            self._lead(self._address, 0, None)


class SharedPools:
    """One pool for all the backends of a process, so that several models take turns with the cores."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users: weakref.WeakKeyDictionary[object, ThreadPool] = weakref.WeakKeyDictionary()

    def acquire(self, user: object, library: Library, threads: int) -> ThreadPool:
        with self._lock:
            alike = (p for p in self._users.values() if (p.library, p.threads) == (library, threads))
            self._users[user] = pool = next(alike, None) or ThreadPool(library, threads)
            return pool

    def release(self, user: object) -> None:
        """The last user stops the threads."""
        with self._lock:
            if (pool := self._users.pop(user, None)) and pool not in self._users.values():
                pool.close()


POOLS = SharedPools()
if hasattr(os, "register_at_fork"):  # a child has none of the threads
    os.register_at_fork(after_in_child=POOLS.__init__)  # type: ignore[misc]
