"""Work on the host while a device runs a step."""

from collections.abc import Callable
from typing import Any

from forerun.contracts.ops import Program


def overlaps(program: Program) -> bool:
    """Whether it has `start(inputs)`, which returns at once, with a call that waits for the results."""
    return hasattr(program, "start")


def run_beside(program: Any, inputs: Any, meanwhile: Callable[[], None] | None) -> Any:
    """The program's results. `meanwhile` is called only if it `overlaps`."""
    if meanwhile is None or not overlaps(program):
        return program(inputs)
    finish = program.start(inputs)
    try:
        meanwhile()
    finally:
        results = finish()
    return results
