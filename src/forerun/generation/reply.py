"""One request on its way through the engine: the part that runs on the engine's thread."""

import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from forerun.config.settings import Settings
from forerun.contracts.policy import Policy
from forerun.contracts.sampling import Sampling
from forerun.engine import Engine, Logprob, Request
from forerun.generation.completion import Completion
from forerun.generation.profile import Profile
from forerun.text import Tokenizer
from forerun.text.tools import AnswerStops, ReplyFormat

if TYPE_CHECKING:
    from forerun.text.tools.constraint import Constraint

__all__ = ["WAKE_SECONDS", "Chunk", "Completion", "Job", "Reply"]

WAKE_SECONDS = 0.25
"""Callers wait in slices of this, because Ctrl-C does not interrupt a wait on every system."""


@dataclass(frozen=True, kw_only=True)
class Job:
    """A query that has been checked and encoded."""

    ids: list[int]
    settings: Settings
    sampling: Sampling
    policy: Policy
    shape: ReplyFormat
    stop_ids: Collection[int]
    continuing: bool
    """Whether the reply goes on from the prompt's text, so that a leading space is a real one."""
    score_prompt: bool


class Chunk(NamedTuple):
    """The text of one step or, in a `verbose` reply, of one token."""

    text: str
    marked: str
    """With the control tokens that mark thoughts and calls spelled out."""
    source: str = ""


class _Fragment(NamedTuple):
    text: str
    token: int
    """Its place in the reply."""
    is_markup: bool


class Reply:
    """The caller's thread reads `chunks`, or waits for `result`."""

    def __init__(self, job: Job, tokenizer: Tokenizer | None, constraint: "Constraint | None") -> None:
        self.job, self.constraint = job, constraint
        self.chunks: list[Chunk] = []
        self.logprobs: list[Logprob] = []
        self.prompt_logprobs: list[Logprob] = []
        """For each token of the prompt but the first. They are all there before the reply's first token."""
        self.drawn = 0
        """The reply's tokens so far."""
        self.profile = Profile() if job.settings.profile else None
        self._tokenizer = tokenizer
        self._detokenizer = tokenizer.detokenizer(continuing=job.continuing) if tokenizer else None
        self._markup = tokenizer.named_controls(job.shape.markup) if tokenizer else frozenset()
        self._stops = AnswerStops(job.shape, job.settings.stop)
        self._held: deque[_Fragment] = deque()  # they may yet turn out to begin a stop string
        self._fresh: list[_Fragment] = []
        self._sources, self._traced = [""], 0  # for each token, and the cycles that they cover
        self._wake: Callable[[], object] = lambda: None
        self._wake_gap = self._next_wake = 0.0
        self._announced = 0
        self._done = threading.Event()
        self._outcome: Completion | BaseException

    @property
    def ended(self) -> bool:
        return self._done.is_set()

    @property
    def stop_string(self) -> str | None:
        return self._stops.met

    def listen(self, wake: Callable[[], object], gap: float = 0.0) -> None:
        """`wake` is called on the engine's thread at the end, and for new text `gap` seconds apart."""
        self._wake, self._wake_gap = wake, gap

    def result(self) -> Completion:
        while not self._done.wait(WAKE_SECONDS):
            pass
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        return self._outcome

    # The rest runs on the engine's thread.

    def submit(self, engine: Engine) -> Request:
        job, tokenizer = self.job, self._tokenizer
        request = engine.submit(
            job.ids,
            job.sampling,
            max_tokens=job.settings.max_tokens,
            stop_tokens=job.stop_ids,
            watch=self._watch,
            policy=job.policy,
            grammar=self.constraint,
            turn_ends=tokenizer.turn_ends if tokenizer else frozenset(),
            score_prompt=job.score_prompt,
        )
        self.logprobs, self.prompt_logprobs = request.logprobs, request.prompt_logprobs
        return request

    def _watch(self, token: int) -> bool:
        if self._detokenizer and (text := self._detokenizer.push(token)):
            self._add(text)
        if self._tokenizer and token in self._markup:
            self._add(self._tokenizer.token_text(token), is_markup=True)
        self.drawn += 1
        stuck = self.constraint is not None and not self.constraint.advance(token)
        return stuck or self._stops.met is not None

    def _add(self, text: str, is_markup: bool = False) -> None:
        self._held.append(_Fragment(text, self.drawn, is_markup))
        self._release(len(self._stops.push(text)))

    def _release(self, characters: int) -> None:
        while characters:
            fragment = self._held.popleft()
            if len(fragment.text) > characters:
                self._held.appendleft(fragment._replace(text=fragment.text[characters:]))
                fragment = fragment._replace(text=fragment.text[:characters])
            self._fresh.append(fragment)
            characters -= len(fragment.text)

    def publish(self, request: Request) -> None:
        """Hand over what the last step has added."""
        fresh, self._fresh = self._fresh, []
        if self.job.policy.trace:
            for cycle in request.cycles[self._traced :]:
                guessed = [cycle.proposal.draft.sources[guess] for guess in cycle.path]
                self._sources += [*guessed, ""][: len(cycle.tokens)]
            self._traced = len(request.cycles)
            for text, token, is_markup in fresh:
                source = self._sources[token] if token < len(self._sources) else ""
                self.chunks.append(Chunk("" if is_markup else text, text, source))
        elif fresh:
            text = marked = "".join([fragment.text for fragment in fresh])
            if self._markup:
                text = "".join([fragment.text for fragment in fresh if not fragment.is_markup])
            self.chunks.append(Chunk(text, marked))
        if len(self.chunks) > self._announced and (now := time.monotonic()) >= self._next_wake:
            self._announced, self._next_wake = len(self.chunks), now + self._wake_gap
            self._wake()

    def finish(self, request: Request) -> None:
        assert request.finish_reason
        if self._detokenizer and (text := self._detokenizer.flush()):
            self._add(text)
        self._release(len(self._stops.flush()))
        self.publish(request)
        job, self.drawn = self.job, len(request.output)
        self.end(
            Completion(
                text="".join(chunk.text for chunk in self.chunks),
                tokens=list(request.output),
                prompt_tokens=len(job.ids),
                finish_reason=request.finish_reason,
                seed=job.sampling.seed,
                logprobs=None if job.sampling.logprobs is None else list(request.logprobs),
                stats=request.stats,
                cycles=request.cycles if job.policy.trace else None,
                profile=self.profile,
                prompt_logprobs=request.prompt_logprobs if job.score_prompt else None,
            )
        )

    def end(self, outcome: Completion | BaseException) -> None:
        self._outcome = outcome
        self._done.set()
        self._wake()
