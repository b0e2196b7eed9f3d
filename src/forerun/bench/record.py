"""What a result must be kept with to mean anything later: the machine, versions, model and settings."""

import platform
from collections.abc import Callable
from contextlib import closing, suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from forerun.bench import FRESH
from forerun.config.settings import ROWS, Settings
from forerun.contracts.backend import Backend
from forerun.loading.backends import choose_backend
from forerun.loading.plan import LoadPlan

VERSION = 1
"""Of the benchmarks' JSON."""

_PACKAGES = ("forerun", "numpy", "numba", "llvmlite")
_GROUPS = ("Model", "Text", "Speculation")


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text(errors="replace").splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def largest_cache(root: Path = Path("/")) -> int:
    """The bytes in all of the CPU's last-level caches, or 0 if the system does not say."""
    caches = {}
    for folder in root.glob("sys/devices/system/cpu/cpu[0-9]*/cache/index*"):
        with suppress(OSError, ValueError):
            level, size, owners = (
                (folder / n).read_text().strip() for n in ("level", "size", "shared_cpu_list")
            )
            caches[int(level), owners] = int(size.removesuffix("K")) << 10
    last = max((level for level, _ in caches), default=0)
    return sum(size for (level, _), size in caches.items() if level == last)


def _versions(backend: str) -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES + ("torch", "triton", "mlx") * (backend not in ("cpu", "reference")):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def setup_of(
    settings: Settings,
    model: dict[str, Any],
    device: bool = True,
    new_backend: Callable[[], Backend] | None = None,
) -> dict[str, Any]:
    """Ready for JSON. Of the settings, it has those that are not at their defaults."""
    machine = {
        "processor": _processor(),
        "cores": psutil.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
    }
    name = "cpu"
    if device:
        with closing((new_backend or choose_backend(settings))()) as backend:
            name, machine["backend"] = backend.name, backend.describe()
    return {
        "version": VERSION,
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "machine": machine,
        "versions": _versions(name),
        "model": model,
        "settings": {
            name: getattr(settings, name)
            for name, row in ROWS.items()
            if row.group in _GROUPS and getattr(settings, name) != FRESH.get(name, getattr(Settings, name))
        },
    }


def setup_of_plan(plan: LoadPlan) -> dict[str, Any]:
    sizes: dict[str, int] = {}
    for tensor in plan.source.architecture.weights.values():
        sizes[tensor.kind] = sizes.get(tensor.kind, 0) + tensor.nbytes
    model = {
        "name": plan.source.name,
        "architecture": plan.source.architecture.name,
        "weight_bytes": dict(sorted(sizes.items(), key=lambda pair: -pair[1])),
        "drafters": list(plan.drafters),
    }
    return setup_of(plan.settings, model, new_backend=plan.new_backend)  # it may have fallen back to the CPU
