"""The one loop: draft, schedule, forward, accept, commit. Plain decoding is an empty draft.

Where the device drafts and accepts by itself (`device_loop.py`), a step starts before the last one is read.
"""

import operator
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from forerun.cache.archive import open_archive
from forerun.cache.pages import Slot
from forerun.cache.recurrent import snapshot_points
from forerun.contracts.backend import Backend
from forerun.contracts.drafter import MAX_DRAFT, Drafter
from forerun.contracts.errors import CapacityError, ContextError, PromptError, SettingsError
from forerun.contracts.model import Model
from forerun.contracts.policy import DEFAULT_ROLLBACK, Policy, Rollback
from forerun.contracts.sampling import Sampling
from forerun.contracts.scheduler import Proposal
from forerun.engine.admission import Admission
from forerun.engine.device_loop import DeviceLoop, Launch
from forerun.engine.looped_step import Results
from forerun.engine.prefill import Prefill
from forerun.engine.request import Grammar, Request, Taken
from forerun.engine.runner import Runner, Span
from forerun.engine.speculator import Speculator
from forerun.engine.statistics import Stats
from forerun.engine.step import Outcome, Step, Times

PREFILL_CHUNK = 128
"""Prompt tokens in one step, unless the backend and model call for more: enough to hide the weights' read."""

DRAFT_ROWS = 56

DEFAULT_POLICY = Policy()

Spans = Mapping[Request, Span]


class _Flight(NamedTuple):
    """A step that has been started."""

    spans: Spans
    proposals: dict[Request, Proposal]
    launch: Launch | None
    times: Times


def draft_rows(sequences: int) -> int:
    """The most in a step: enough for a block of 7 for each sequence, up to 32 of them."""
    return min(max(DRAFT_ROWS, 7 * sequences), 4 * DRAFT_ROWS, MAX_DRAFT * sequences)


class Engine:
    """Not thread-safe, and a step must not be interrupted."""

    def __init__(
        self,
        backend: Backend,
        model: Model,
        *,
        context: int,
        drafters: Sequence[Drafter] = (),
        sequences: int = 8,
        chunk: int = PREFILL_CHUNK,
        clock: Callable[[], float] = time.perf_counter,
        rollback: Rollback = DEFAULT_ROLLBACK,
        traffic: Callable[[int], float] | None = None,
        pool_tokens: int | None = None,
    ) -> None:
        """`context` limits one request. All of them share `pool_tokens` of K/V: by default, one context."""
        self.max_draws = sequences + draft_rows(sequences)
        self.runner = Runner(
            backend,
            model,
            context=context,
            sequences=sequences,
            rows=chunk + self.max_draws,
            draws=self.max_draws,
            consumers=[drafter.consumer for drafter in drafters if drafter.consumer],
            rollback=rollback,
            pool_tokens=pool_tokens,
            drafts=bool(drafters),
            loop=True,
        )
        self.stats = Stats()
        """The sum over finished requests."""
        self.device_loop = DeviceLoop(backend, self.runner, drafters, traffic) if self.runner.memory else None
        self.speculator = Speculator(self.runner, drafters, draft_rows(sequences), clock, traffic)
        self._prefill = Prefill(self.runner.pool, chunk, draft_rows(sequences))
        self._queue = Admission(
            self.runner.pool, sequences, chunk, partial(_forget, self.speculator, self.device_loop)
        )
        self._clock, self._last_forwarded = clock, 0.0
        self._next: _Flight | None = None
        """The step after the one that was last returned, if it has been started."""

    @property
    def idle(self) -> bool:
        return not self._queue.running and not self._queue.waiting

    def keep_pages(self, folder: Path, budget: int, weights: str) -> None:
        """Keep the prefix cache on disk too, from before the first request until `close`."""
        self._queue.archive = open_archive(self.runner, folder, budget, weights)

    def close(self) -> None:
        if self._queue.archive:
            self._queue.archive.close()

    def submit(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        max_tokens: int | None = None,
        stop_tokens: Collection[int] = frozenset(),
        watch: Callable[[int], bool] | None = None,
        policy: Policy = DEFAULT_POLICY,
        grammar: Grammar | None = None,
        turn_ends: Collection[int] = frozenset(),
        score_prompt: bool = False,
    ) -> Request:
        """Queue a prompt. `watch` sees each committed token but a stop token; True ends the reply.

        `turn_ends` close a chat's turns, where recurrent state or a window is worth keeping.
        `score_prompt` asks for the logprobs of the prompt's own tokens. With `max_tokens` 0 it is only read.
        """
        context = self.runner.context
        if len(prompt) >= context:
            raise ContextError(len(prompt), context)
        if max_tokens is not None and max_tokens < 0:
            raise SettingsError(f"max_tokens must not be negative, but is {max_tokens}")
        tokens = _checked(prompt, self.runner.vocab_size)
        longest = context if max_tokens is None else min(context, len(tokens) + max_tokens)
        drafters = self.speculator.drafters_for(policy)
        request = Request(
            tokens, len(tokens), sampling, longest, policy, drafters, stop_tokens, watch, grammar
        )
        request.branches = self.runner.trees and policy.scheduler == "cost" and policy.tree_nodes > 0
        request.in_loop = bool(self.device_loop) and DeviceLoop.takes(request)
        if score_prompt:
            request.unscored = len(tokens) - 1
        if self.runner.wants_marks:
            request.marks = snapshot_points(tokens, turn_ends)
        self._queue.add(request)
        return request

    def cancel(self, request: Request) -> None:
        """What it has fed stays in the prefix cache."""
        if request.finish_reason is None:
            request.finish_reason = "cancelled"
            if self._next and request in self._queue.running:
                self.runner.spoil([self._queue.running[request]])
            self._retire(request)

    def step(self) -> Step:
        """Move the running requests on by one forward pass, and say what each of them got."""
        try:
            if not (flight := self._next or self._start()):
                return Step()
            self._next = self._start_ahead(flight)
            if self.runner.overlaps:
                self.speculator.run_deferred()
            step = self._finish(flight)
            self._review(step)
        except (MemoryError, CapacityError) as error:
            return self._shed(error)
        for request, *_ in step.outcomes:
            if request.finish_reason:
                self._retire(request)
        return step

    def _start(self) -> _Flight | None:
        started, batch = self._clock(), self._queue.refresh()
        if not self._queue.running:
            return None
        looped = {request: slot for request, slot in batch.decoding.items() if request.in_loop}
        decoding = {request: slot for request, slot in batch.decoding.items() if not request.in_loop}
        prompts = self._prefill.spans(batch)
        proposals = self.speculator.propose(decoding, prompts, len(looped))
        drafted = self._clock()
        spans, launch = prompts | self._schedule(decoding, proposals), None
        if looped and self.device_loop:
            launch = self.device_loop.launch(looped, *self.speculator.room(spans), None)
        times = Times(started, drafted, self._clock())
        self.runner.start([*spans.values()], launch and launch.looped)
        return _Flight(spans, proposals, launch, times)

    def _start_ahead(self, flight: _Flight) -> _Flight | None:
        """The step after this one, if the host has no part in either."""
        before, slots = flight.launch, self._queue.running
        if not (before and self.device_loop) or flight.spans or self._queue.may_admit:
            return None
        if not slots.keys() <= before.slots.keys() or not self.device_loop.make_room(slots, before):
            return None
        launch = self.device_loop.launch(dict(slots), *self.speculator.room({}), before)
        self.runner.start((), launch.looped)
        return _Flight({}, {}, launch, Times())

    def _schedule(
        self, decoding: Mapping[Request, Slot], proposals: dict[Request, Proposal]
    ) -> dict[Request, Span]:
        """A row for each anchor and each guess. A proposal is cut where it could not be accepted."""
        spans, size = {}, self.runner.vocab_size
        for request, (draft, length, _) in proposals.items():
            guesses, path = request.verifiable(draft.cut(length), size)
            assert self.runner.trees or not path.paths, "this model takes only chains"
            if len(guesses) < length:
                rest = [guess for guess in range(len(draft.tokens)) if guess not in guesses]
                proposals[request] = Proposal(draft.only([*guesses, *rest]), len(guesses))
            spans[request] = Span(decoding[request], [request.tokens[-1], *path.draft], path)
        return spans

    def _finish(self, flight: _Flight) -> Step:
        """Accept and commit. Rejected rows are simply written over by the next step."""
        spans, proposals, launch, times = flight
        results, curve = self.runner.finish(), self.speculator.curve
        before, self._last_forwarded = self._last_forwarded, self._clock()
        times = times._replace(forwarded=self._last_forwarded)
        fed = {request: len(span.tokens) for request, span in spans.items()}
        taken = self._accept(spans, results)
        for (request, span), (tokens, _) in zip(spans.items(), taken, strict=True):
            self._commit(request, len(request.tokens) - 1 if tokens else span.slot.length + span.sure, tokens)
        if launch and self.device_loop:
            own, more, drafting = self.device_loop.finish(launch, results, bool(self._next))
            for (request, proposal), (tokens, _) in zip(own.items(), more, strict=True):
                self._commit(request, len(request.tokens) - 1, tokens)
                fed[request] = 1 + proposal.length
            proposals, taken, curve = proposals | own, taken + more, self.device_loop.scheduler.curve
            times = times.after(before, drafting)
        return Step.of(fed, proposals, taken, times, curve)

    def _accept(self, spans: Spans, results: Results[Any]) -> list[Taken]:
        taken, row = [], 0
        for request, span in spans.items():
            taken.append(request.accept(span.path, results.drawn, row, self.runner.vocab_size))
            row += span.path.draws if span.path else 0
        self.runner.keep_paths([*spans.values()], [path for _, path in taken])
        return taken

    def _commit(self, request: Request, length: int, tokens: Sequence[int]) -> None:
        self.runner.pool.commit(self._queue.running[request], request.tokens, length)
        if tokens:
            self.speculator.observe(request)

    def _review(self, step: Step) -> None:
        """Hand the record to all who count, learn or save."""
        step.tally(self.runner.rollback)
        self._prefill.review(step)
        self.speculator.review(step)
        if not self.runner.overlaps:
            self.speculator.run_deferred()
        if self._queue.archive:
            for request, *_ in step.outcomes:
                self._queue.archive.save(self._queue.running[request], request.tokens)

    def _shed(self, error: Exception) -> Step:
        """A step that runs out of memory fails the youngest request. The others resume from the cache."""
        running = list(self._queue.running)
        self._abandon()
        self.runner.spoil(self._queue.running.values())
        if unfinished := [request for request in running if not request.finish_reason]:
            unfinished[-1].fail(error)
        for request in reversed(running):
            (self._retire if request.finish_reason else self._queue.suspend)(request)
        return Step([*map(Outcome, running)])

    def _retire(self, request: Request) -> None:
        self._queue.remove(request)
        self.stats.add(request.stats)
        if self._next and not self._queue.running:
            self._abandon()

    def _abandon(self) -> None:
        self._next = None
        self.runner.abandon()
        if self.device_loop:
            self.device_loop.abandon()


def _forget(speculator: Speculator, device_loop: DeviceLoop | None, request: Request) -> None:
    if device_loop:
        device_loop.forget(request)
    speculator.forget(request)


def _checked(prompt: Sequence[int], vocab_size: int) -> list[int]:
    """Kernels index by these ids without looking."""
    try:
        tokens = [operator.index(token) for token in prompt]
    except TypeError as error:
        raise PromptError(f"token ids must be whole numbers: {error}") from error
    if not tokens:
        raise PromptError("the prompt is empty")
    for token in min(tokens), max(tokens):
        if not 0 <= token < vocab_size:
            raise PromptError(f"token id {token} is outside the model's {vocab_size} ids")
    return tokens
