"""The Triton backend, for NVIDIA and AMD GPUs. Importing this module imports neither torch nor Triton."""

import os
import shutil
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from forerun.config.extras import install_command

DRIVER_FILES = {"cuda": ("/dev/nvidiactl", "/dev/dxg"), "rocm": ("/dev/kfd",)}
"""One of these exists wherever a driver is loaded. The second is WSL's."""

_WINDOWS = sys.platform == "win32"
if _WINDOWS:
    DRIVER_FILES["cuda"] = (str(Path(os.environ.get("SYSTEMROOT", "C:/Windows"), "System32", "nvcuda.dll")),)

_VENDORS = {"cuda": "NVIDIA", "rocm": "AMD"}


def has_driver(name: str) -> bool:
    return any(Path(file).exists() for file in DRIVER_FILES[name])


def can_build_launchers() -> bool:
    """triton-windows brings its own compiler."""
    compiler = _WINDOWS or os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return bool(compiler) and Path(sysconfig.get_config_var("INCLUDEPY") or "", "Python.h").exists()


def obstacle(name: str) -> str | None:
    """Why `cuda` or `rocm` cannot run here, if it cannot. Without a driver, nothing is imported."""
    if _WINDOWS and name == "rocm":
        return "AMD cards are supported only on Linux"
    missing = [] if has_driver(name) else [f"no {_VENDORS[name]} GPU driver was found"]
    providers = {"torch": "torch", "triton": "triton-windows" if _WINDOWS else "triton"}
    if packages := [package for module, package in providers.items() if not find_spec(module)]:
        missing.append(f"it needs {' and '.join(packages)}: {install_command('gpu')}")
    if missing:
        return ", and ".join(missing)

    import torch

    if not (torch.version.cuda if name == "cuda" else torch.version.hip):
        advice = ", as PyPI's is for Windows: install a CUDA build from pytorch.org" if _WINDOWS else ""
        return f"torch {torch.__version__} was built without {name.upper()}{advice}"
    if not torch.cuda.is_available():
        return f"torch {torch.__version__} sees no GPU: the driver may be too old for it, or the card hidden"
    if name == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        return f"{torch.cuda.get_device_name()} is too old: it needs compute capability 8.0"
    if not can_build_launchers():
        if _WINDOWS:
            return "Triton needs Python's headers, which this Python lacks: install one from python.org"
        return "Triton needs a C compiler and Python's headers: install gcc and python3-dev"
    return None
