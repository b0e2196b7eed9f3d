"""How much of the host's memory is left, and how sizes are shown."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

# A memory controller's limit, its use, and the prefix in memory.stat of the figures that include children.
_CGROUP_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_CGROUP_V2 = ("memory.max", "memory.current", "")


def format_bytes(count: float) -> str:
    for unit, shift, digits in (("TiB", 40, 2), ("GiB", 30, 2), ("MiB", 20, 0)):
        if count >= 1 << shift:
            return f"{count / (1 << shift):.{digits}f} {unit}"
    return f"{count / 1024:.0f} KiB"


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _cgroup_room(root: Path) -> Iterator[int]:
    """What is left under each memory limit on this process's cgroup and its ancestors."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "memory" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
        limit_file, use_file, prefix = _CGROUP_V1 if controllers else _CGROUP_V2
        own = PurePosixPath(group.lstrip("/"))
        for folder in (mount / each for each in (own, *own.parents)):  # a container sees only the last
            limit, used = _read(folder / limit_file), _read(folder / use_file)
            if limit.isdigit() and used.isdigit():
                stat = dict(row.partition(" ")[::2] for row in _read(folder / "memory.stat").splitlines())
                cached = sum(int(stat.get(prefix + key, 0)) for key in ("active_file", "inactive_file"))
                yield max(0, int(limit) - max(0, int(used) - cached))  # cached files give way


def available_memory(root: Path = Path("/")) -> int:
    """The bytes that this process can still take without swapping or being killed."""
    return min([psutil.virtual_memory().available, *_cgroup_room(root)])
