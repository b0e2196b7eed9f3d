"""One reply in the making, and the rules that end it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from forerun.contracts.batch import Drawn
from forerun.contracts.drafter import Decoding
from forerun.contracts.sampling import Path
from forerun.contracts.scheduler import Proposal
from forerun.engine.statistics import Stats

FinishReason = Literal["stop", "length", "cancelled", "error"]


class Logprob(NamedTuple):
    """Under the target's own distribution, before penalties, temperature and filters."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]


class Cycle(NamedTuple):
    """One step of a reply, as `--verbose` shows it."""

    proposal: Proposal
    accepted: int
    tokens: Sequence[int]
    """The accepted drafts, then the target's own token, unless the reply ended first."""


class Grammar(Protocol):
    """Limits which tokens may be drawn. Whoever owns it advances it, from the request's `watch`."""

    def masks(self, draft: Sequence[int]) -> NDArray[np.int32]:
        """A row for the next token, and for the one after each draft token as far as those are allowed."""

    def forced(self) -> Sequence[int]:
        """The tokens that must come next."""


@dataclass(eq=False)
class Request(Decoding):
    stop_tokens: Collection[int]
    watch: Callable[[int], bool] | None
    grammar: Grammar | None = None
    marks: Collection[int] = ()
    """Lengths at which later prompts are likely to part from this one."""
    output: list[int] = field(default_factory=list)
    """The generated ids. A stop token, if one came, is the last."""
    logprobs: list[Logprob] = field(default_factory=list)
    cycles: list[Cycle] = field(default_factory=list)
    """Kept if the policy asks for a trace."""
    finish_reason: FinishReason | None = None
    error: Exception | None = None
    """What ended it, if that is the reason: its own callbacks' failure, or a step's want of memory."""
    stats: Stats = field(default_factory=Stats)
    first_token_time: float = 0.0
    observed: bool = False
    """Whether it has drawn a token since it last got its pages. Drafters know nothing of it until then."""

    def fail(self, error: Exception) -> None:
        self.finish_reason, self.error = "error", error

    def forced(self) -> Sequence[int]:
        """The tokens that the grammar demands next."""
        try:
            return self.grammar.forced() if self.grammar else ()
        except Exception as error:
            self.fail(error)
            return ()

    def path(self, draft: Sequence[int] = ()) -> Path:
        """The draws that verify a draft. They stop where it leaves the grammar."""
        if self.grammar is None:
            return Path(self.sampling, self.tokens, self.prompt_length, draft, 1 + len(draft))
        try:
            masks = list(self.grammar.masks(draft))
        except Exception as error:
            self.fail(error)
            masks, draft = [], ()
        draft = draft[: len(masks) - 1] if masks else draft
        return Path(self.sampling, self.tokens, self.prompt_length, draft, 1 + len(draft), masks)

    def take(self, drawn: Drawn[NDArray[Any]], row: int, vocab_size: int) -> int:
        """Append the token of one draw, and see whether it ends the reply."""
        token = int(drawn.tokens[row])
        self.draw = row
        self.tokens.append(token)
        self.output.append(token)
        if self.sampling.logprobs is not None:
            count = min(self.sampling.logprobs, vocab_size)
            own, *others = drawn.logprobs[row, : 1 + count].tolist()
            self.logprobs.append(
                Logprob(token, own, tuple(zip(drawn.top[row, :count].tolist(), others, strict=True)))
            )
        try:
            if token in self.stop_tokens or (self.watch and self.watch(token)):
                self.finish_reason = "stop"
            elif len(self.tokens) >= self.longest:
                self.finish_reason = "length"
        except Exception as error:
            self.fail(error)
        return token
