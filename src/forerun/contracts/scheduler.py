"""What the engine asks of a scheduler, which decides which guesses get a row. It cannot change a token."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

from forerun.contracts.drafter import Decoding, Draft


class Room(NamedTuple):
    """What the next step can take."""

    limits: Sequence[int]
    """The most guesses for each sequence."""
    rows: int
    """Rows that the step already has: anchors, prefill, and another scheduler's drafts."""
    anchors: int
    """Sequences that get a token from the step, those that are not drafted for included."""
    spare: int
    """Draft rows in all."""
    replayed: int = 0
    """A sequence that accepts from 1 to this many drafts is fed them again, in a step without drafts."""


class Proposal(NamedTuple):
    """What a scheduler chose for one sequence."""

    draft: Draft = Draft()
    length: int = 0
    """How many of the draft's tokens get a row."""
    skipped: Literal["", "pause", "tail"] = ""
    """Why no drafter was asked."""

    @property
    def tokens(self) -> Sequence[int]:
        return self.draft.tokens[: self.length]


class Verdict(NamedTuple):
    """How a cycle went for one sequence. The times are those of the whole step."""

    proposal: Proposal
    path: Sequence[int]
    """The guesses that were accepted."""
    propose_seconds: float
    verify_seconds: float
    plain_seconds: float
    """What the step would have taken without any draft."""

    @property
    def accepted(self) -> int:
        return len(self.path)

    @property
    def extra_seconds(self) -> float:
        rows = max(0.0, self.verify_seconds - self.plain_seconds) if self.proposal.length else 0.0
        return self.propose_seconds + rows

    @property
    def saved_seconds(self) -> float:
        return self.accepted * self.plain_seconds


class Scheduler(Protocol):
    def rests(self) -> bool:
        """Asked before each `plan`. True stands for a plan without drafts, and spares making room for any."""

    def plan(self, sequences: Sequence[Decoding], room: Room) -> list[Proposal]:
        """Ask whichever drafters are worth it, and return what to verify for each sequence."""

    def review(self, sequence: Decoding, verdict: Verdict) -> None:
        """Learn from the step that followed `plan`. Its tokens are already in the sequence."""

    def run_deferred(self) -> None:
        """As a drafter's."""

    def forget(self, sequence: Decoding) -> None: ...
