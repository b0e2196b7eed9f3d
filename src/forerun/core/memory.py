"""How much memory there is, how much a model needs, and the context that follows from the two."""

import bisect
import logging
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass
from pathlib import Path, PurePosixPath

import psutil

from forerun.core.errors import CapacityError

MAX_DEFAULT_CONTEXT = 32768
MIN_DEFAULT_CONTEXT = 256
"""A default context is lowered in steps of this, and no further than this."""

_log = logging.getLogger(__name__)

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


@dataclass(frozen=True)
class MemoryNeeds:
    """In bytes, for one length of context."""

    weights: int
    key_values: int
    drafter: int
    scratch: int
    recurrent: int = 0
    """States, snapshots and rollback logs."""

    @property
    def total(self) -> int:
        return sum(astuple(self))

    def __str__(self) -> str:
        labels = ("weights", "K/V", "drafter", "scratch", "recurrent state")
        parts = [f"{label} {format_bytes(n)}" for label, n in zip(labels, astuple(self), strict=True) if n]
        return f"{format_bytes(self.total)} ({', '.join(parts)})"


def default_context(trained: int) -> int:
    return min(trained, MAX_DEFAULT_CONTEXT)


def largest_context(needs: Callable[[int], MemoryNeeds], available: int, at_most: int) -> int:
    """The longest context that fits, or 0. If below `at_most`, it is a round number."""
    if needs(at_most).total <= available:
        return at_most
    steps = range(MIN_DEFAULT_CONTEXT, at_most, MIN_DEFAULT_CONTEXT)
    return MIN_DEFAULT_CONTEXT * bisect.bisect_right(steps, available, key=lambda n: needs(n).total)


def choose_context(
    name: str, asked: int | None, trained: int, needs: Callable[[int], MemoryNeeds], available: int
) -> int:
    """A context that was asked for is granted or refused. The default one gives way, with a notice."""
    wanted = asked or default_context(trained)
    fits = largest_context(needs, available, wanted)
    if fits == 0 or (asked and fits < asked):
        shown = asked or min(wanted, MIN_DEFAULT_CONTEXT)
        advice = f"--ctx {fits} is the most that fits" if fits else "free some, or use a smaller quantization"
        raise CapacityError(
            f"{name} with a context of {shown} needs {needs(shown)}, "
            f"but {format_bytes(available)} of memory is available; {advice}"
        )
    if fits < wanted:
        _log.warning(
            "the context is lowered from %d to %d tokens, to fit the %s of memory available",
            *(wanted, fits, format_bytes(available)),
        )
    if fits > trained:
        _log.warning(
            "the context of %d tokens is beyond the %d that %s was trained for; replies may degrade there",
            *(fits, trained, name),
        )
    return fits
