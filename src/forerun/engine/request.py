"""One reply in the making, and the rules that end it."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from forerun.contracts.batch import Drawn, drafts_on
from forerun.contracts.drafter import ANCHOR, Decoding, Draft
from forerun.contracts.sampling import Path, Sampling
from forerun.contracts.scheduler import Proposal
from forerun.engine.statistics import Stats

FinishReason = Literal["stop", "length", "cancelled", "error"]


class Logprob(NamedTuple):
    """Under the target's own distribution, before penalties, temperature and filters."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]

    @classmethod
    def read(cls, token: int, drawn: Drawn[NDArray[Any]], row: int, count: int) -> "Logprob":
        own, *others = drawn.logprobs[row, : 1 + count].tolist()
        return cls(token, own, tuple(zip(drawn.top[row, :count].tolist(), others, strict=True)))


class Taken(NamedTuple):
    """What one step added to a reply."""

    tokens: Sequence[int] = ()
    path: Sequence[int] = ()
    """The guesses that were accepted, by their numbers in the draft."""


class Cycle(NamedTuple):
    """One step of a reply, as `--verbose` shows it."""

    proposal: Proposal
    accepted: int
    tokens: Sequence[int]
    """The accepted drafts, then the target's own token, unless the reply ended first."""

    @property
    def path(self) -> list[int]:
        """The accepted drafts' numbers in the proposal."""
        return self.proposal.draft.follow(self.tokens[: self.accepted])


class Grammar(Protocol):
    """Limits which tokens may be drawn. Whoever owns it advances it, from the request's `watch`."""

    def masks(self, draft: Sequence[int]) -> Iterable[NDArray[np.int32]]:
        """A mask for the next token, and for the one after each draft token as far as those are allowed.

        An empty mask allows every token.
        """

    def forced(self) -> Sequence[int]:
        """The tokens that must come next."""


def _only(token: int) -> NDArray[np.int32]:
    """The mask that allows this token and no other."""
    mask = np.zeros(token // 32 + 1, np.uint32)
    mask[-1] = 1 << token % 32
    return mask.view(np.int32)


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
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    """If they were asked for: one for each token of the prompt but the first."""
    unscored: int = 0
    """How many of those are still to come."""
    cycles: list[Cycle] = field(default_factory=list)
    """Kept if the policy asks for a trace."""
    finish_reason: FinishReason | None = None
    error: Exception | None = None
    """What ended it, if that is the reason: its own callbacks' failure, or a step's want of memory."""
    stats: Stats = field(default_factory=Stats)
    first_token_time: float = 0.0
    number: int = 0
    """Its place in the order of arrival."""
    arrival_step: int = 0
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

    def verifiable(self, draft: Draft, vocab_size: int) -> tuple[list[int], Path]:
        """The guesses that could be accepted, and the draws that verify them.

        A branch ends where it leaves the grammar, or has an id that only the drafter's vocabulary has.
        """
        if not draft.tokens and not self.grammar:
            return [], Path(self.sampling, self.tokens, self.prompt_length)
        guesses, masks = [*range(len(draft.tokens))], []
        if self.grammar or (guesses and not 0 <= min(draft.tokens) <= max(draft.tokens) < vocab_size):
            reached = self._masks(draft, vocab_size)
            guesses = sorted(reached.keys() - {ANCHOR})
            masks = [reached[guess] for guess in sorted(reached)] if self.grammar else []
            draft = draft.only(guesses)
        paths = draft.paths() if draft.is_tree() else ()
        own = self.sampling, self.tokens, self.prompt_length
        return guesses, Path(*own, draft.tokens, 1 + len(guesses), masks, paths)

    def _masks(self, draft: Draft, vocab_size: int) -> dict[int, Any]:
        """For the anchor and each guess that can be reached, what the grammar allows after it."""
        reached: dict[int, Any] = {}
        paths = draft.paths()
        leaves = sorted({*range(len(paths))}.difference(draft.parent_of_each))
        try:
            for line in [drafts_on(paths[leaf]) for leaf in leaves] or [[]]:
                tokens = [*takewhile(range(vocab_size).__contains__, (draft.tokens[guess] for guess in line))]
                masks = self.grammar.masks(tokens) if self.grammar else [None] * (1 + len(tokens))
                reached.update(zip((ANCHOR, *line), masks, strict=False))
        except Exception as error:
            self.fail(error)
            return {}
        return reached

    def path(self) -> Path:
        """The draw of its next token."""
        return self.verifiable(Draft(), 0)[1]

    def scoring_path(self, end: int) -> Path:
        """The draws that score the prompt as far as token `end`: each has no choice but the true token."""
        masks = [*map(_only, self.tokens[len(self.prompt_logprobs) + 1 : end + 1])]
        sampling = Sampling(logprobs=self.sampling.logprobs or 0)
        return Path(sampling, self.tokens[:end], end, (), len(masks), masks)

    def accept(self, path: Path | None, drawn: Drawn[NDArray[Any]], row: int, vocab_size: int) -> Taken:
        """Take the path's draws, which start at `row`, for as long as they confirm its draft."""
        if path is None or self.error:
            return Taken()
        if self.unscored:
            self._score(range(row, row + path.draws), drawn, vocab_size)
            return Taken()
        if len(self.tokens) >= self.longest:  # the prompt was only to be read
            self.finish_reason = "length"
            return Taken()
        start, paths, trail = len(self.tokens), path.paths, 0
        accepted: list[int] = []
        while not self.finish_reason:
            after = accepted[-1] + 1 if accepted else 0
            token = self._take(drawn, row + after, vocab_size)
            children = (n for n in range(after, len(paths)) if paths[n] == trail | 1 << n)
            for guess in children if paths else range(len(path.draft))[after : after + 1]:
                if path.draft[guess] == token:
                    accepted.append(guess)
                    trail |= 1 << guess
                    break
            else:
                break
        return Taken(self.tokens[start:], accepted)

    def take_path(self, path: list[int], drawn: Drawn[NDArray[Any]], row: int, vocab_size: int) -> Taken:
        """As `accept`, for guesses that the device has accepted."""
        start = len(self.tokens)
        for guess in ANCHOR, *path:
            self._take(drawn, row + 1 + guess, vocab_size)
            if self.finish_reason:
                break
        return Taken(self.tokens[start:], path[: len(self.tokens) - start])

    def _score(self, rows: range, drawn: Drawn[NDArray[Any]], vocab_size: int) -> None:
        count = min(self.sampling.logprobs or 0, vocab_size)
        for row in rows:
            token = self.tokens[len(self.prompt_logprobs) + 1]
            self.prompt_logprobs.append(Logprob.read(token, drawn, row, count))
        self.unscored -= len(rows)
        if not self.unscored and len(self.tokens) >= self.longest:
            self.finish_reason = "length"

    def _take(self, drawn: Drawn[NDArray[Any]], row: int, vocab_size: int) -> int:
        """Append the token of one draw, and see whether it ends the reply."""
        token = int(drawn.tokens[row])
        self.draw = row
        self.tokens.append(token)
        self.output.append(token)
        if self.sampling.logprobs is not None:
            self.logprobs.append(Logprob.read(token, drawn, row, min(self.sampling.logprobs, vocab_size)))
        try:
            if token in self.stop_tokens or (self.watch and self.watch(token)):
                self.finish_reason = "stop"
            elif len(self.tokens) >= self.longest:
                self.finish_reason = "length"
        except Exception as error:
            self.fail(error)
        return token
