"""What the engine asks of a drafter, which guesses tokens.

It cannot change one. A guess is accepted only when it equals what the target draws anyway.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, NamedTuple, Protocol

from forerun.contracts.backend import LoopProgram
from forerun.contracts.batch import PAGE, TREE_DRAFTS, Rows, T, Tensor
from forerun.contracts.loop import Memory, Orders
from forerun.contracts.ops import Ops
from forerun.contracts.policy import Policy
from forerun.contracts.sampling import Sampling
from forerun.contracts.state import Cache, StateSpec

MAX_DRAFT = TREE_DRAFTS

ANCHOR = -1
"""The parent of the guesses that come first."""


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
    branches: bool = field(default=False, kw_only=True)
    """Whether its drafts may be trees."""
    in_loop: bool = field(default=False, kw_only=True)
    """Whether the device drafts for it and accepts by itself: see `contracts/loop.py`."""


class Draft(NamedTuple):
    """Guesses for the tokens after the anchor: a chain, or a tree. The fields have an entry a token."""

    tokens: Sequence[int] = ()
    chances: Sequence[float] = ()
    """The probability that the token is right if its ancestors are."""
    sources: Sequence[str] = ()
    """The name of the drafter that guessed it."""
    confidences: Sequence[float] = ()
    """What a threshold is compared with. Empty if the drafter has nothing made for that."""
    parents: Sequence[int] = ()
    """The earlier guess that it follows, or `ANCHOR`. May be empty for a chain."""

    def cut(self, length: int) -> "Draft":
        if length >= len(self.tokens):
            return self
        return Draft(*(entries[:length] for entries in self))  # type: ignore[arg-type]

    def only(self, guesses: Sequence[int]) -> "Draft":
        """These guesses, in this order. Each one's parent must come before it."""
        numbers = {guess: number for number, guess in enumerate((ANCHOR, *guesses), ANCHOR)}
        parents, fields = self.parent_of_each, self[:-1]
        kept = ([entries[guess] for guess in guesses] if entries else () for entries in fields)
        return Draft(*kept, [numbers[parents[guess]] for guess in guesses])  # type: ignore[arg-type, call-arg]

    @property
    def parent_of_each(self) -> Sequence[int]:
        return self.parents or range(ANCHOR, len(self.tokens) - 1)

    def is_tree(self, length: int = MAX_DRAFT) -> bool:
        """Whether its first `length` guesses branch."""
        return any(parent != guess - 1 for guess, parent in enumerate(self.parents[:length]))

    def paths(self) -> list[int]:
        """Each guess's line of `Rows.paths`."""
        paths: list[int] = []
        for guess, parent in enumerate(self.parent_of_each):
            paths.append(1 << guess | (0 if parent == ANCHOR else paths[parent]))
        return paths

    def follow(self, text: Sequence[int]) -> list[int]:
        """The guesses that are right if `text` comes after the anchor, from the first down."""
        right: list[int] = []
        last = ANCHOR
        for guess, parent in enumerate(self.parent_of_each):
            if parent == last and len(right) < len(text) and self.tokens[guess] == text[len(right)]:
                right.append(last := guess)
        return right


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


class DraftJob(NamedTuple):
    """Sequences for which a drafter is to guess in the device's loop. The arrays have a line for each."""

    sequences: Sequence[Decoding]
    orders: Orders[Any]
    pages: Any
    window_pages: Any
    """`()`, unless the model keeps its windows apart."""
    depth: int
    """The most guesses on end, for a drafter that takes time for each."""
    unseen: int
    """A bound on the tokens, of all sequences together, that a step under way is adding to them."""


class Drafter(ABC):
    name: str
    pace: Literal["free", "token", "block"]
    """What `propose` costs beside a step: nothing, something for each token, or the same for any length."""
    reach: int = 0
    """Cells, from the anchor's on, that `propose` wants in the sequence's pages."""
    loops: bool = False
    """Whether it can be part of the device's loop. If it is `free`, that loop's lookup stands in for it."""
    replies: int = 0
    """For such a one: the tokens of earlier replies to draw on."""

    @property
    def consumer(self) -> HiddenStateConsumer | None:
        """Its part of the target's step, if it has one."""
        return None

    def observe(self, sequence: Decoding) -> None:  # noqa: B027
        """The sequence has new committed tokens. Called after each step, also while drafting is paused."""

    @abstractmethod
    def propose(self, sequences: Sequence[Decoding], limits: Sequence[int], floor: float) -> list[Draft]:
        """A draft for each sequence, perhaps empty. Tokens beyond its limit, which is at least 1, are no use.

        Nor is a token whose chance of being accepted is below `floor` worth any work. A sequence that
        `branches` may get a tree, with the likeliest guesses first.
        """

    def attach(self, memory: Memory[Tensor]) -> None:  # noqa: B027
        """Get ready for `start`. Called once, after its consumer is bound, if the device has a loop."""

    def prepare(self, sequence: Decoding, length: int) -> bool:
        """Whether it can guess in the loop, if the sequence may have grown to this length."""
        return length + self.reach - 1 <= len(sequence.pages) * PAGE

    def start(self, job: DraftJob) -> LoopProgram:
        """Queue the work that leaves its guesses in the device's memory. The caller finishes the program."""
        raise NotImplementedError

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
