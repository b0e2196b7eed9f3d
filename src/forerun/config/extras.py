"""Advice on installing an optional part of Forerun."""

import importlib.metadata
import importlib.util
import os
import shlex
import subprocess
import sys


def install_command(extra: str) -> str:
    """A command that adds the packages of an extra, such as `gpu`, to the Python that is running.

    It names the packages, and not `forerun[extra]`: the wheel or checkout may be gone, and an installer would
    then look for the name on PyPI, where this project is not.
    """
    packages = _packages(extra)
    if not packages:
        return f"pip install '.[{extra}]' in Forerun's folder"
    if importlib.util.find_spec("pip"):
        installer = [sys.executable, "-m", "pip", "install"]
    else:  # uv makes environments without pip
        installer = ["uv", "pip", "install", "--python", sys.executable]
    if os.name == "nt":
        return " ".join([subprocess.list2cmdline(installer), *(f'"{package}"' for package in packages)])
    return shlex.join([*installer, *packages])


def _packages(extra: str) -> list[str]:
    """Those that the extra adds on this platform."""
    from packaging.requirements import Requirement

    try:
        requirements = map(Requirement, importlib.metadata.requires("forerun") or ())
    except importlib.metadata.PackageNotFoundError:
        return []
    packages = []
    for each in requirements:
        if each.marker and each.marker.evaluate({"extra": extra}) and not each.marker.evaluate({"extra": ""}):
            each.marker = None
            packages.append(str(each))
    return packages
