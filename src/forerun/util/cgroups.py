"""The limits that Linux's control groups, of version 1 or 2, put on this process."""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

# A memory controller's limit, its use, and the prefix in memory.stat of the figures that include children.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
_CPU_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _folders(controller: str, root: Path) -> Iterator[Path]:
    """Of this process's groups and all their ancestors. A container sees only the last."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            own = PurePosixPath(group.lstrip("/"))
            for mount in {controllers, controller if controllers else ""}:
                yield from (root / "sys/fs/cgroup" / mount / each for each in (own, *own.parents))


def memory_room(root: Path) -> Iterator[int]:
    """The bytes that are left under each memory limit."""
    for folder in _folders("memory", root):
        for limit_file, use_file, prefix in _MEMORY_FILES:
            limit, used = _read(folder / limit_file), _read(folder / use_file)
            if limit.isdigit() and used.isdigit():
                stat = dict(row.partition(" ")[::2] for row in _read(folder / "memory.stat").splitlines())
                cached = sum(int(stat.get(prefix + key, 0)) for key in ("active_file", "inactive_file"))
                yield max(0, int(limit) - max(0, int(used) - cached))  # cached files give way


def core_quotas(root: Path) -> Iterator[int]:
    """The whole cores that each CPU limit allows."""
    for folder in _folders("cpu", root):
        for names in _CPU_FILES:
            with contextlib.suppress(ValueError):
                quota, period = map(int, " ".join(_read(folder / name) for name in names).split())
                if quota > 0 and period > 0:
                    yield quota // period
