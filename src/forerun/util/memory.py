"""How much of the host's memory is left, and how sizes are shown."""

from pathlib import Path

import psutil

from forerun.util import cgroups


def format_bytes(count: float) -> str:
    for unit, shift, digits in (("TiB", 40, 2), ("GiB", 30, 2), ("MiB", 20, 0)):
        if count >= 1 << shift:
            return f"{count / (1 << shift):.{digits}f} {unit}"
    return f"{count / 1024:.0f} KiB"


def available_memory(root: Path = Path("/")) -> int:
    """The bytes that this process can still take without swapping or being killed."""
    return min([psutil.virtual_memory().available, *cgroups.memory_room(root)])
