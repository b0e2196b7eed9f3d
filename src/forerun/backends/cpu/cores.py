"""How many threads this process can keep busy."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


def _quota_in(folder: Path) -> Iterator[int]:
    """Whole cores allowed by one cgroup, v2 or v1. Nothing if it sets no limit."""
    for files in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
            if quota > 0 and period > 0:
                yield quota // period


def _quotas(root: Path) -> Iterator[int]:
    """The limits of this process's cgroups and all their ancestors."""
    try:
        memberships = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return
    for _, controllers, path in memberships:
        if not controllers or "cpu" in controllers.split(","):
            inner = Path(path.lstrip("/"))
            for mount in {controllers, "cpu" if controllers else ""}:
                for folder in inner, *inner.parents:
                    yield from _quota_in(root / "sys/fs/cgroup" / mount / folder)


def _allowed() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def thread_limit(root: Path = Path("/")) -> int:
    """The affinity mask's size or the cgroup quota rounded down, whichever is less, and at least 1."""
    return max(1, min([len(_allowed()), *_quotas(root)]))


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
