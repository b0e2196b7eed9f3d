"""One request on its way through the engine, and what it comes to."""

import secrets
import threading
from dataclasses import dataclass, fields
from itertools import chain, repeat
from queue import SimpleQueue
from typing import TYPE_CHECKING

from forerun.config.settings import Settings
from forerun.contracts.policy import Policy
from forerun.contracts.sampling import Sampling
from forerun.engine import Cycle, Engine, Logprob, Request
from forerun.engine.statistics import Stats
from forerun.generation.profile import Profile
from forerun.text import StopStrings, Tokenizer

if TYPE_CHECKING:
    from forerun.text.constraint import Constraint

WAKE_SECONDS = 0.25
"""Callers wait in slices of this, because Ctrl-C does not interrupt a wait on every system."""


@dataclass(frozen=True, kw_only=True)
class Completion:
    """A finished reply."""

    text: str
    """Without control tokens, and cut before any stop string. Empty if the model has no tokenizer."""
    tokens: list[int]
    """The generated ids, with the one that ended the reply."""
    prompt_tokens: int
    finish_reason: str
    """`stop` (end of turn, or a stop string), `length` (`max_tokens`, or a full context) or `cancelled`."""
    seed: int
    """Giving this seed again gives this reply again."""
    logprobs: list[Logprob] | None
    """For each token, if asked for: its id, its log-probability, and the likeliest `(id, logprob)` pairs."""
    stats: Stats
    cycles: list[Cycle] | None
    """With `verbose`: each cycle's draft, how much of it was verified and accepted, and its tokens."""
    profile: Profile | None = None
    """With `profile`: where the time of its steps went."""


class Piece(str):
    """Text from a `verbose` stream."""

    source: str
    """The drafter that guessed it; empty for the model's own."""


def _sampling(settings: Settings) -> Sampling:
    chosen = {each.name: getattr(settings, each.name) for each in fields(Sampling)}
    if settings.seed is None:
        chosen["seed"] = secrets.randbits(32)
    return Sampling(**chosen)


class Reply:
    """Written by the engine's thread. The caller's thread reads `pieces`, or waits for `result`."""

    def __init__(
        self,
        ids: list[int],
        settings: Settings,
        tokenizer: Tokenizer | None,
        continuing: bool,
        policy: Policy,
    ) -> None:
        self.pieces: SimpleQueue[str | None] = SimpleQueue()
        """New text after each cycle that made any, and None at the end."""
        self.constraint: Constraint | None = None
        self.profile = Profile() if settings.profile else None
        self._ids = ids
        self._max_tokens = settings.max_tokens
        self._sampling = _sampling(settings)
        self._policy = policy
        self._turn_ends = tokenizer.turn_ends if tokenizer else frozenset()
        self._stop_ids = tokenizer.stop_ids if tokenizer and not settings.ignore_eos else frozenset()
        self._detokenizer = tokenizer.detokenizer(continuing=continuing) if tokenizer else None
        self._stops = StopStrings(settings.stop)
        self._text: list[str] = []
        self._sent = 0
        self._sources, self._traced = [""], 0  # for each token, and the cycles that they cover
        self._done = threading.Event()
        self._outcome: Completion | BaseException

    def submit(self, engine: Engine) -> Request:
        return engine.submit(
            self._ids,
            self._sampling,
            max_tokens=self._max_tokens,
            stop_tokens=self._stop_ids,
            watch=self._watch,
            policy=self._policy,
            grammar=self.constraint,
            turn_ends=self._turn_ends,
        )

    def _watch(self, token: int) -> bool:
        if self._detokenizer:
            self._text.append(self._stops.push(self._detokenizer.push(token)))
        stuck = self.constraint is not None and not self.constraint.advance(token)
        return stuck or self._stops.met is not None

    def publish(self, request: Request) -> None:
        texts, start, self._sent = self._text[self._sent :], self._sent, len(self._text)
        if not self._policy.trace:
            if text := "".join(texts):
                self.pieces.put(text)
            return
        for cycle in request.cycles[self._traced :]:
            guessed = cycle.proposal.draft.sources[: cycle.accepted]
            self._sources += [*guessed, ""][: len(cycle.tokens)]
        self._traced = len(request.cycles)
        for text, source in zip(texts, chain(self._sources[start:], repeat("")), strict=False):
            if piece := Piece(text):
                piece.source = source
                self.pieces.put(piece)

    def finish(self, request: Request) -> None:
        assert request.finish_reason
        if self._detokenizer:
            self._text += [self._stops.push(self._detokenizer.flush()), self._stops.flush()]
        self.publish(request)
        self.end(
            Completion(
                text="".join(self._text),
                tokens=list(request.output),
                prompt_tokens=len(self._ids),
                finish_reason=request.finish_reason,
                seed=self._sampling.seed,
                logprobs=None if self._sampling.logprobs is None else list(request.logprobs),
                stats=request.stats,
                cycles=request.cycles if self._policy.trace else None,
                profile=self.profile,
            )
        )

    def end(self, outcome: Completion | BaseException) -> None:
        self._outcome = outcome
        self._done.set()
        self.pieces.put(None)

    def result(self) -> Completion:
        while not self._done.wait(WAKE_SECONDS):
            pass
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        return self._outcome
