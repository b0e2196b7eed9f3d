"""The most of the card's memory that a process takes, as the driver counts it."""

import threading

import pynvml

from tools.placement_figures import GIB


class Peak:
    def __init__(self, process: int) -> None:
        pynvml.nvmlInit()
        self._process, self._card, self._most = process, pynvml.nvmlDeviceGetHandleByIndex(0), 0
        self._done = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def _look(self) -> None:
        users = pynvml.nvmlDeviceGetComputeRunningProcesses(self._card)
        self._most = max([self._most, *(each.usedGpuMemory for each in users if each.pid == self._process)])

    def _watch(self) -> None:
        while not self._done.wait(0.05):
            self._look()

    def stop(self) -> float:
        """Ends the watching, which takes a core from the timings, and returns the GiB so far."""
        self._done.set()
        self._look()
        if not self._most:
            raise SystemExit("the driver does not list this process's memory, as in some containers")
        return self._most / GIB
