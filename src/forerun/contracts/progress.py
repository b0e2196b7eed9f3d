"""How long work, such as downloading or compiling, reports itself."""

from collections.abc import Callable
from typing import TypeAlias

Progress: TypeAlias = Callable[[str, int, int], None]
"""Called with a label, the work done, and the work in all."""
