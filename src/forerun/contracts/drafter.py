"""What the engine asks of a drafter, which guesses tokens.

It cannot change one. A guess is accepted only when it equals what the target draws anyway.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, Literal, NamedTuple, Protocol

from forerun.contracts.batch import Rows, T, Tensor
from forerun.contracts.ops import Ops
from forerun.contracts.policy import Policy
from forerun.contracts.sampling import Sampling
from forerun.contracts.state import Cache, StateSpec

MAX_DRAFT = 31


@dataclass(eq=False)
class Decoding:
    """One sequence, as drafters and schedulers see it. Its last token is the *anchor*: drawn, not yet fed."""

    tokens: list[int]
    prompt_length: int
    sampling: Sampling
    longest: int
    """Tokens, with the prompt's, at which the reply ends."""
    policy: Policy
    drafters: Sequence["Drafter"]
    """Those that the policy allows, the preferred first."""
    pages: Sequence[int] = field(default=(), kw_only=True)
    """Its line of the page table, as of this cycle. The cells from the anchor's on are free to write."""
    window_pages: tuple[int, Sequence[int]] | None = field(default=None, kw_only=True)
    """If the model keeps its windows apart: the place in that line of the first page, and the pages."""
    draw: int = field(default=0, kw_only=True)
    """Which of the last step's draws gave the anchor."""


class Draft(NamedTuple):
    """Guesses for the tokens after the anchor. The fields have an entry a token."""

    tokens: Sequence[int] = ()
    chances: Sequence[float] = ()
    """The probability that the token is right if those before it are."""
    sources: Sequence[str] = ()
    """The name of the drafter that guessed it."""
    confidences: Sequence[float] = ()
    """What a threshold is compared with. Empty if the drafter has nothing made for that."""

    def cut(self, length: int) -> "Draft":
        if length >= len(self.tokens):
            return self
        return Draft(*(entries[:length] for entries in self))  # type: ignore[arg-type]


class Hint(Protocol):
    """A free guess at the next token, which can be followed along any path."""

    @property
    def token(self) -> int | None: ...

    @property
    def chance(self) -> float: ...

    def after(self, token: int) -> "Hint":
        """The guess that follows, if `token` comes here."""


class NextTokens(NamedTuple, Generic[T]):
    """What a step knows of the tokens after its rows. All int32."""

    following: T
    """`[rows]`: the next token of the prompt or the draft, or 0."""
    wanted: T
    """`[draws]`: the row of each draw."""
    drawn: T
    """`[draws]`"""


class HiddenStateConsumer(Protocol):
    """Part of the target's step: reads its hidden states for every row, and keeps K/V in the target's pages.

    So prefix reuse, preemption, rejected rows and pauses need nothing of it.
    """

    @property
    def taps(self) -> Sequence[int]: ...

    @property
    def state(self) -> StateSpec: ...

    def bind(self, caches: Sequence[Cache], draws: int, model_caches: Sequence[Cache]) -> None:
        """Take the storage for `state`, and learn the most draws in a step. Called once, before any step.

        It may read the `model_caches`, and never writes to them.
        """

    def consume(
        self, ops: Ops, rows: Rows[Tensor], hidden_states: Sequence[Tensor], next_tokens: NextTokens[Tensor]
    ) -> None:
        """Store what these rows add. `hidden_states` has a tensor for each of `taps`."""


class Drafter(ABC):
    name: str
    pace: Literal["free", "token", "block"]
    """What `propose` costs beside a step: nothing, something for each token, or the same for any length."""
    reach: int = 0
    """Cells, from the anchor's on, that `propose` wants in the sequence's pages."""

    @property
    def consumer(self) -> HiddenStateConsumer | None:
        """Its part of the target's step, if it has one."""
        return None

    def observe(self, sequence: Decoding) -> None:  # noqa: B027
        """The sequence has new committed tokens. Called after each step, also while drafting is paused."""

    @abstractmethod
    def propose(self, sequences: Sequence[Decoding], limits: Sequence[int], floor: float) -> list[Draft]:
        """A draft for each sequence, perhaps empty. Tokens beyond its limit, which is at least 1, are no use.

        Nor is a token whose chance of being accepted is below `floor` worth any work.
        """

    def hint(self, sequence: Decoding) -> Hint | None:
        """A free drafter's guess after the anchor, with which others' drafts are checked and continued."""
        return None

    def on_track(self, sequence: Decoding) -> bool:
        """Whether a free drafter has lately been right for many tokens in a row. Must take no work."""
        return False

    def backlog(self, sequence: Decoding) -> int:
        """Observed tokens that `propose` would first have to work through."""
        return 0

    def run_deferred(self) -> None:  # noqa: B027
        """Do the work on the host that has been put off. Called once a step, while the device is busy."""

    def forget(self, sequence: Decoding) -> None:  # noqa: B027
        """The sequence has left the batch, perhaps without ever having been observed."""
