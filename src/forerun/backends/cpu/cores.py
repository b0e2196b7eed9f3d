"""How many threads this process can keep busy."""

import os
from pathlib import Path

from forerun.util import cgroups


def _allowed() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def thread_limit(root: Path = Path("/")) -> int:
    """The affinity mask's size or the cgroup quota rounded down, whichever is less, and at least 1."""
    return max(1, min([len(_allowed()), *cgroups.core_quotas(root)]))


def default_threads(root: Path = Path("/")) -> int:
    """One thread a physical core: siblings share its vector units and its path to memory."""
    cores = set()
    for cpu in _allowed():
        try:
            cores.add((root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text())
        except OSError:
            cores.add(str(cpu))
    # With very few cores, siblings still add reads in flight that the memory has room for.
    return min(max(len(cores), 4), thread_limit(root))
