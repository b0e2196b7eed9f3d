"""Forerun: local LLM inference, with speculation that changes no token.

with forerun.load() as llm:
    print(llm.generate("Why is the sky blue?").text)
"""

from typing import TYPE_CHECKING, Any

from forerun.contracts.errors import (
    BackendError,
    CapacityError,
    ContextError,
    ForerunError,
    ModelError,
    PromptError,
    SettingsError,
)

if TYPE_CHECKING:
    from forerun.generation.completion import Completion
    from forerun.llm import LLM, Stream, load

__all__ = [
    "LLM",
    "BackendError",
    "CapacityError",
    "Completion",
    "ContextError",
    "ForerunError",
    "ModelError",
    "PromptError",
    "SettingsError",
    "Stream",
    "load",
]


def __getattr__(name: str) -> Any:
    """Import the engine only when it is first used, so that `import forerun` and `--help` stay quick."""
    if name == "__version__":
        from importlib.metadata import version

        return version("forerun")
    if name in __all__:
        from forerun import llm

        return getattr(llm, name)
    raise AttributeError(f"module 'forerun' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
