"""The Triton backend, for NVIDIA and AMD GPUs. Importing this module imports neither torch nor Triton."""

import os
import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path

DRIVER_FILES = {"cuda": ("/dev/nvidiactl", "/dev/dxg"), "rocm": ("/dev/kfd",)}
"""One of these exists wherever a driver is loaded. The second is WSL's."""

_VENDORS = {"cuda": "NVIDIA", "rocm": "AMD"}


def has_driver(name: str) -> bool:
    return any(Path(file).exists() for file in DRIVER_FILES[name])


def can_build_launchers() -> bool:
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return bool(compiler) and Path(sysconfig.get_config_var("INCLUDEPY") or "", "Python.h").exists()


def obstacle(name: str) -> str | None:
    """Why `cuda` or `rocm` cannot run here, if it cannot. Without a driver, nothing is imported."""
    missing = [] if has_driver(name) else [f"no {_VENDORS[name]} GPU driver was found"]
    if packages := [package for package in ("torch", "triton") if not find_spec(package)]:
        missing.append(f"it needs {' and '.join(packages)}: pip install '.[gpu]' in Forerun's folder")
    if missing:
        return ", and ".join(missing)

    import torch

    if not (torch.version.cuda if name == "cuda" else torch.version.hip):
        return f"torch {torch.__version__} was built without {name.upper()}"
    if not torch.cuda.is_available():
        return f"torch {torch.__version__} sees no GPU: the driver may be too old for it, or the card hidden"
    if name == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        return f"{torch.cuda.get_device_name()} is too old: it needs compute capability 8.0"
    if not can_build_launchers():
        return "Triton needs a C compiler and Python's headers: install gcc and python3-dev"
    return None
