"""How much memory a model needs, and the context that follows from what there is."""

import bisect
import logging
from collections.abc import Callable
from dataclasses import astuple, dataclass

from forerun.contracts.errors import CapacityError
from forerun.util.memory import format_bytes

RUNTIME_BYTES = 192 << 20
"""Compiled kernels, the tokenizer, and a prefill chunk's activations."""

MAX_DEFAULT_CONTEXT = 32768
MIN_DEFAULT_CONTEXT = 256
"""A default context is lowered in steps of this, and no further than this."""

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MemoryNeeds:
    """In bytes, for one length of context."""

    weights: int
    key_values: int
    drafter: int
    scratch: int
    recurrent: int = 0
    """States, snapshots and rollback logs."""
    cached_experts: int = 0
    """What a card has to spare for copies of the CPU's experts."""

    @property
    def total(self) -> int:
        return sum(astuple(self))

    def __str__(self) -> str:
        labels = ("weights", "K/V", "drafter", "scratch", "recurrent state", "cached experts")
        parts = [f"{label} {format_bytes(n)}" for label, n in zip(labels, astuple(self), strict=True) if n]
        return f"{format_bytes(self.total)} ({', '.join(parts)})"


def default_context(trained: int) -> int:
    return min(trained, MAX_DEFAULT_CONTEXT)


def longest_that(fits: Callable[[int], bool], at_most: int) -> int:
    """The longest context that fits, or 0. If below `at_most`, it is a round number."""
    if fits(at_most):
        return at_most
    steps = range(MIN_DEFAULT_CONTEXT, at_most, MIN_DEFAULT_CONTEXT)
    return MIN_DEFAULT_CONTEXT * bisect.bisect_left(steps, True, key=lambda n: not fits(n))


def largest_context(needs: Callable[[int], MemoryNeeds], available: int, at_most: int) -> int:
    return longest_that(lambda context: needs(context).total <= available, at_most)


def choose_context(
    name: str, asked: int | None, trained: int, needs: Callable[[int], MemoryNeeds], available: int
) -> int:
    """A context that was asked for is granted or refused. The default one gives way, with a notice."""
    wanted = asked or default_context(trained)
    fits = largest_context(needs, available, wanted)
    if fits == 0 or (asked and fits < asked):
        shown = asked or min(wanted, MIN_DEFAULT_CONTEXT)
        advice = f"--ctx {fits} is the most that fits" if fits else "free some, or use a smaller quantization"
        raise CapacityError(
            f"{name} with a context of {shown} needs {needs(shown)}, "
            f"but {format_bytes(available)} of memory is available; {advice}"
        )
    report_context(name, fits, wanted, trained, available)
    return fits


def report_context(name: str, fits: int, wanted: int, trained: int, available: int) -> None:
    if fits < wanted:
        _log.warning(
            "the context is lowered from %d to %d tokens, to fit the %s of memory available",
            *(wanted, fits, format_bytes(available)),
        )
    if fits > trained:
        _log.warning(
            "the context of %d tokens is beyond the %d that %s was trained for; replies may degrade there",
            *(fits, trained, name),
        )
