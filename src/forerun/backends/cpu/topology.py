"""The machine's physical cores, as each system tells of them."""

import ctypes
import struct
import sys
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple

_LITTLE_CAPACITY = 0.6
"""On Arm, a core with less than this share of the best one's capacity is an efficiency core."""


class Cores(NamedTuple):
    performance: int
    efficiency: int = 0


def physical_cores(cpus: Collection[int], root: Path = Path("/")) -> Cores:
    """On Linux, those with any of these logical `cpus`. Where the system is silent, each counts as one."""
    if sys.platform == "darwin":
        found = on_macos(sysctl)
    elif sys.platform == "win32":
        found = on_windows(_windows_records())
    else:
        found = on_linux(cpus, root)
    return found if found.performance or found.efficiency else Cores(len(cpus))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _listed(text: str) -> Iterator[int]:
    """The numbers in a list such as `0-3,8`."""
    for span in filter(None, text.split(",")):
        first, _, last = span.partition("-")
        yield from range(int(first), int(last or first) + 1)


def on_linux(cpus: Collection[int], root: Path) -> Cores:
    """Intel's efficiency cores have a list of their own, and Arm's have a lower capacity."""
    folders = {cpu: root / f"sys/devices/system/cpu/cpu{cpu}" for cpu in cpus}
    cores = {cpu: _read(at / "topology/thread_siblings_list") or str(cpu) for cpu, at in folders.items()}
    capacities = {cpu: int(_read(at / "cpu_capacity") or 0) for cpu, at in folders.items()}
    least = _LITTLE_CAPACITY * max(capacities.values())
    atoms = set(_listed(_read(root / "sys/devices/cpu_atom/cpus")))
    slow = {cores[cpu] for cpu in cpus if cpu in atoms or capacities[cpu] < least}
    return Cores(len(set(cores.values()) - slow), len(slow))


def sysctl(name: str) -> bytes:
    """A value of macOS's kernel, or nothing if it has none of that name."""
    value, size = ctypes.create_string_buffer(64), ctypes.c_size_t(64)
    failed = ctypes.CDLL(None).sysctlbyname(
        name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    return b"" if failed else value.raw[: size.value]


def sysctl_number(name: str, ask: Callable[[str], bytes] = sysctl) -> int:
    return int.from_bytes(ask(name), sys.byteorder)


def on_macos(ask: Callable[[str], bytes]) -> Cores:
    """Apple's chips name each level of cores, and more than one level may be fast."""
    levels = (f"hw.perflevel{level}" for level in range(sysctl_number("hw.nperflevels", ask)))
    slow = [level for level in levels if ask(f"{level}.name").startswith(b"Efficiency")]
    efficiency = sum(sysctl_number(f"{level}.physicalcpu", ask) for level in slow)
    return Cores(sysctl_number("hw.physicalcpu", ask) - efficiency, efficiency)


def _windows_records() -> bytes:
    """A `SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX` for each core."""
    if sys.platform != "win32":
        return b""
    ask, each_core, size = ctypes.windll.kernel32.GetLogicalProcessorInformationEx, 0, ctypes.c_uint32()
    ask(each_core, None, ctypes.byref(size))
    records = ctypes.create_string_buffer(size.value)
    return records.raw[: size.value] if ask(each_core, records, ctypes.byref(size)) else b""


def on_windows(records: bytes) -> Cores:
    """Each record has its size and an *efficiency class*, which is highest for the fastest cores."""
    classes, start = [], 0
    while start < len(records):
        _relationship, size, _flags, efficiency_class = struct.unpack_from("<IIBB", records, start)
        classes.append(efficiency_class)
        start += size
    performance = classes.count(max(classes, default=0))
    return Cores(performance, len(classes) - performance)
