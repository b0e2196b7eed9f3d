"""The MLX backend, for Apple silicon. Importing this module does not import MLX."""

import platform
from importlib import import_module

from forerun.config.extras import install_command


def is_apple_silicon() -> bool:
    return (platform.system(), platform.machine()) == ("Darwin", "arm64")


def obstacle() -> str | None:
    """Why the backend cannot run here, if it cannot."""
    try:
        import_module("mlx.core")
    except ImportError as problem:
        cause = "it needs MLX" if isinstance(problem, ModuleNotFoundError) else f"MLX fails ({problem})"
        return f"{cause}: {install_command('metal')}"
    return None
