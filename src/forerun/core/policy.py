"""How one request speculates. No choice here can change a token."""

from dataclasses import dataclass
from typing import Literal, NamedTuple


class Rules(NamedTuple):
    """The `threshold` scheduler's settings, which are ds4's. Pauses count cycles; `_milli` is thousandths."""

    dspark_confidence: float = 0.7
    pauses: bool = True
    """False leaves only the cut."""
    no_draft_skip: int = 3
    short_accept_no_draft_skip: int = 4
    cold_low_confidence_skip: int = 7
    cold_low_confidence_milli: int = 500
    tail_min_tokens: int = 10
    review_window: int = 4
    min_avg_milli: int = 1500
    review_skip: int = 2
    slow_skip: int = 4
    max_ms_per_accept_milli: int = 0
    max_extra_saved_ratio_milli: int = 0
    break_even_window: int = 0


_NO_PAUSE = Rules(no_draft_skip=0, short_accept_no_draft_skip=0, cold_low_confidence_skip=0)

DEFAULT_RULES = {
    "metal": Rules(dspark_confidence=0.6),
    "cuda": _NO_PAUSE,
    "rocm": _NO_PAUSE,
    "cpu": _NO_PAUSE._replace(dspark_confidence=0.4, review_skip=0, slow_skip=0),
    "reference": Rules(),
}
"""By backend. The CPU's are measured (docs/speculation.md); the rest follow ds4."""


@dataclass(frozen=True, kw_only=True)
class Policy:
    drafters: tuple[str, ...] | None = None
    """The names of those that may draft, the preferred first. None is all that are loaded."""
    scheduler: Literal["cost", "threshold"] = "cost"
    rules: Rules = DEFAULT_RULES["reference"]
    trace: bool = False
    """Keep a record of every cycle."""
