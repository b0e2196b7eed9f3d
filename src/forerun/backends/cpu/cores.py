"""How many threads this process can keep busy."""

import os
from pathlib import Path

from forerun.backends.cpu import topology
from forerun.util import cgroups

_FEW = 4
"""Fewer cores than this leave the memory room for more reads in flight."""


def _allowed() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def thread_limit(root: Path = Path("/")) -> int:
    """The affinity mask's size or the cgroup quota rounded down, whichever is less, and at least 1."""
    return max(1, min([len(_allowed()), *cgroups.core_quotas(root)]))


def default_threads(root: Path = Path("/")) -> int:
    """One thread for each performance core.

    A core's second thread shares its vector units and its path to memory, and every phase of a step waits
    for the last task of an efficiency core. Both are used only where the performance cores are very few.
    """
    cores = topology.physical_cores(_allowed(), root)
    count = cores.performance if cores.performance >= _FEW else max(sum(cores), _FEW)
    return min(count, thread_limit(root))
