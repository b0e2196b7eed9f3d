"""The contracts of speculation: drafters guess tokens, and a scheduler decides which guesses get a row.

Neither can change a token. A guess is accepted only when it equals what the target draws anyway.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from forerun.core.sampling import Sampling

MAX_DRAFT = 31


@dataclass(eq=False)
class Decoding:
    """One sequence, as drafters and schedulers see it. Its last token is the *anchor*: drawn, not yet fed."""

    tokens: list[int]
    prompt_length: int
    sampling: Sampling


class Draft(NamedTuple):
    """Guesses for the tokens after the anchor."""

    tokens: Sequence[int] = ()
    chances: Sequence[float] = ()
    """For each token, the probability that it is right if those before it are."""
    source: str = ""

    def cut(self, length: int) -> "Draft":
        return Draft(self.tokens[:length], self.chances[:length], self.source)


class Drafter(ABC):
    name: str
    pace: Literal["free", "token", "block"]
    """What `propose` costs beside a step: nothing, something for each token, or the same for any length."""

    def observe(self, sequence: Decoding) -> None:  # noqa: B027
        """The sequence has new committed tokens. Called after each step, also while drafting is paused."""

    @abstractmethod
    def propose(self, sequences: Sequence[Decoding], limits: Sequence[int], floor: float) -> list[Draft]:
        """A draft for each sequence, at most its limit long, perhaps empty.

        A token whose chance of being accepted is below `floor` is not worth any work.
        """

    def backlog(self, sequence: Decoding) -> int:
        """Observed tokens that `propose` would first have to work through."""
        return 0

    def forget(self, sequence: Decoding) -> None:  # noqa: B027
        """The sequence has left the batch, perhaps without ever having been observed."""


class Room(NamedTuple):
    """What the next step can take."""

    limits: Sequence[int]
    """The longest draft for each sequence."""
    rows: int
    """Rows that the step has before any draft: anchors and prefill."""
    spare: int
    """Draft rows in all."""


class Verdict(NamedTuple):
    """How a step went. `drafts` and `accepted` follow the sequences given to `Scheduler.plan`."""

    sequences: Sequence[Decoding]
    drafts: Sequence[Draft]
    accepted: Sequence[int]
    rows: int
    prefill_rows: int
    seconds: float


class Scheduler(Protocol):
    def plan(self, drafters: Sequence[Drafter], sequences: Sequence[Decoding], room: Room) -> list[Draft]:
        """Ask whichever drafters are worth it, and return what to verify for each sequence."""

    def review(self, verdict: Verdict) -> None:
        """Learn from the step that followed `plan`. Its tokens are already in the sequences."""

    def forget(self, sequence: Decoding) -> None: ...
