"""How requests speculate. No choice here can change a token, except F16 checkpoints."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from forerun.contracts.state import Recurrence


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


LOW_ROWS = 5
"""lucebox counts fast rollbacks of fewer accepted rows than this apart."""


class Rollback(NamedTuple):
    """How a model with recurrent layers undoes rejected drafts. *Rows* count the anchor."""

    mode: Literal["journal", "checkpoint", "replay"] = "journal"
    f32: bool = False
    """The precision of checkpoints, else F16."""
    threshold: int = 5
    """Accepted rows from which a checkpoint is restored. Fewer are replayed."""
    rows: int = 16
    """The most that a sequence has in a step of decoding."""
    snapshots: int = 0
    """States kept for the prefix cache."""

    @property
    def exact(self) -> bool:
        return self.mode != "checkpoint" or self.f32

    def is_fast(self, accepted_rows: int) -> bool:
        """Whether the log has what it takes, so that nothing is fed again."""
        return self.mode == "journal" or (self.mode == "checkpoint" and accepted_rows >= self.threshold)

    def storage(self, sequences: int) -> "Recurrence":
        from forerun.contracts.state import Recurrence  # here, so that `--help` does not wait for NumPy

        plan = Recurrence(
            sequences + self.snapshots, sequences, 0 if self.mode == "replay" else self.rows - 1
        )
        return plan._replace(entries="f32" if self.f32 else "f16") if self.mode == "checkpoint" else plan


DEFAULT_ROLLBACK = Rollback()


@dataclass(frozen=True, kw_only=True)
class Policy:
    drafters: tuple[str, ...] | None = None
    """The names of those that may draft, the preferred first. None is all that are loaded."""
    scheduler: Literal["cost", "threshold"] = "cost"
    rules: Rules = DEFAULT_RULES["reference"]
    tree_nodes: int = 31
    """The most guesses in a tree. With 0, drafts are chains, as the threshold scheduler's always are."""
    device_loop: bool = True
    """Where the backend can, it drafts, verifies and accepts by itself, while the host runs a step behind."""
    verifies_all: bool = False
    """For measurements: that loop asks its drafter in every cycle, and fills the tree whatever it costs."""
    trace: bool = False
    """Keep a record of every cycle."""
