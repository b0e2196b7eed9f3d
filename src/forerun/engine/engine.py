"""The one loop: draft, schedule, forward, sample, accept, commit. Plain decoding is an empty draft."""

import operator
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from forerun.cache.archive import open_archive
from forerun.cache.recurrent import snapshot_points
from forerun.contracts.batch import PAGE, Drawn
from forerun.contracts.drafter import MAX_DRAFT, Draft, Drafter
from forerun.contracts.errors import CapacityError, ContextError, PromptError, SettingsError
from forerun.contracts.model import Model
from forerun.contracts.ops import Backend
from forerun.contracts.policy import DEFAULT_ROLLBACK, Policy, Rollback
from forerun.contracts.sampling import Sampling
from forerun.contracts.scheduler import Proposal, Room, Scheduler, Verdict
from forerun.engine.admission import Admission
from forerun.engine.request import Cycle, Grammar, Request
from forerun.engine.runner import Runner, Span
from forerun.engine.statistics import Stats
from forerun.scheduling.cost import CostScheduler
from forerun.scheduling.curve import CostCurve
from forerun.scheduling.threshold import ThresholdScheduler

PREFILL_CHUNK = 128
"""Prompt tokens in one step: enough to hide the weights' read, few enough to keep other replies flowing."""

DRAFT_ROWS = 56

FORCED = "grammar"
"""The source of a draft that is simply what the grammar demands."""

DEFAULT_POLICY = Policy()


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
        self._draft_rows = draft_rows(sequences)
        self.max_draws = sequences + self._draft_rows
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
        )
        self.stats = Stats()
        """The sum over finished requests."""
        self._drafters = {drafter.name: drafter for drafter in drafters}
        undoing = self.runner.rollback
        self._replayed = (
            sum(not undoing.is_fast(rows) for rows in range(2, undoing.rows + 1)) if undoing else 0
        )
        self._reach = max([MAX_DRAFT, *(drafter.reach for drafter in drafters)])
        self._chunk, self._clock = chunk, clock
        self._curve = CostCurve(traffic)
        # Thresholds go first, so that their drafts do not depend on what the clock made the other take.
        self._schedulers: dict[str, Scheduler] = {
            "threshold": ThresholdScheduler(),
            "cost": CostScheduler(self._curve, clock),
        }
        self._queue = Admission(self.runner.pool, sequences, self._forget)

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
    ) -> Request:
        """Queue a prompt. `watch` sees each committed token but a stop token; True ends the reply.

        `turn_ends` are the tokens that close a chat's turns, which is where recurrent state is worth keeping.
        """
        context = self.runner.context
        if len(prompt) >= context:
            raise ContextError(len(prompt), context)
        if max_tokens is not None and max_tokens < 0:
            raise SettingsError(f"max_tokens must not be negative, but is {max_tokens}")
        tokens = self._checked(prompt)
        longest = context if max_tokens is None else min(context, len(tokens) + max_tokens)
        names = self._drafters if policy.drafters is None else policy.drafters
        if missing := [name for name in names if name not in self._drafters]:
            raise SettingsError(f"the drafter {missing[0]} is not loaded")
        drafters = [self._drafters[name] for name in names]
        request = Request(
            tokens, len(tokens), sampling, longest, policy, drafters, stop_tokens, watch, grammar
        )
        if self.runner.rollback:
            request.marks = snapshot_points(tokens, turn_ends)
        if max_tokens == 0:
            request.finish_reason = "length"
        else:
            self._queue.waiting.append(request)
        return request

    def cancel(self, request: Request) -> None:
        """What it has fed stays in the prefix cache."""
        if request.finish_reason is None:
            request.finish_reason = "cancelled"
            self._retire(request)

    def step(self) -> None:
        """A step that runs out of memory fails the youngest request. The others resume from the cache."""
        started = self._clock()
        self._queue.refresh(self._chunk)
        if not self._queue.running:
            return
        try:
            self._cycle(started)
        except (MemoryError, CapacityError) as error:
            self._shed(error)

    def _cycle(self, started: float) -> None:
        slots = self._queue.running
        decoding: list[Request] = []
        filling: list[Request] = []
        for request, slot in slots.items():
            (decoding if request.observed and len(request.tokens) - slot.length == 1 else filling).append(
                request
            )
        spans = self._prefill_spans(filling)
        plain_rows = rows = len(decoding) + sum(len(span.tokens) for span in spans.values())

        proposals = self._draft(decoding, plain_rows)
        planned = self._clock()
        for request, proposal in proposals.items():
            path = request.path(self._feedable(proposal.tokens) if proposal.length else ())
            if len(path.draft) < proposal.length:
                proposals[request] = proposal._replace(length=len(path.draft))
            spans[request] = Span(slots[request], [request.tokens[-1], *path.draft], path)
            rows += len(path.draft)

        drafted = self._clock()
        drawn = self.runner.run(list(spans.values()), self._run_deferred)
        verified = self._clock()

        verifying = verified - drafted
        plain_seconds = verifying * self._curve.steps(plain_rows) / self._curve.steps(rows)
        row = tokens = 0
        for request, span in spans.items():
            before = len(request.tokens)
            accepted = self._commit(request, span, drawn, row)
            row, tokens = row + (span.path.draws if span.path else 0), tokens + 1 + accepted
            if request in proposals:
                proposing = drafted - started if request.drafters else 0.0
                verdict = Verdict(proposals[request], accepted, proposing, verifying, plain_seconds)
                self._review(request, verdict, request.tokens[before:])
                request.stats.gen_seconds = verified - request.first_token_time
            elif before == request.prompt_length:
                request.stats.prefill_tokens += len(span.tokens)
                request.stats.prefill_seconds += verified - started
                request.first_token_time = verified
                self._curve.unsettle()
            else:
                request.stats.late_tokens += len(late := request.tokens[before:])
                if late and request.policy.trace:
                    request.cycles.append(Cycle(Proposal(), 0, late))
                request.stats.gen_seconds = verified - request.first_token_time
        if len(spans) == len(decoding) and self._drafters:
            # Taking a token costs the same however it came, so only the anchors' share is the step's.
            self._curve.record(rows, verified - planned + (self._clock() - verified) * len(spans) / tokens)
        if not self.runner.overlaps:
            self._run_deferred()
        for request, span in spans.items():
            if self._queue.archive:
                self._queue.archive.save(span.slot, request.tokens)
            if request.finish_reason:
                self._retire(request)

    def _run_deferred(self) -> None:
        """What can wait: until the device runs the next step, if the host is free then."""
        self._curve.run_deferred()
        for scheduler in self._schedulers.values():
            scheduler.run_deferred()
        for drafter in self._drafters.values():
            drafter.run_deferred()

    def _shed(self, error: Exception) -> None:
        running = list(self._queue.running)
        if unfinished := [request for request in running if not request.finish_reason]:
            unfinished[-1].fail(error)
        for request in reversed(running):
            (self._retire if request.finish_reason else self._queue.suspend)(request)

    def _checked(self, prompt: Sequence[int]) -> list[int]:
        """Kernels index by these ids without looking."""
        try:
            tokens = [operator.index(token) for token in prompt]
        except TypeError as error:
            raise PromptError(f"token ids must be whole numbers: {error}") from error
        if not tokens:
            raise PromptError("the prompt is empty")
        for token in min(tokens), max(tokens):
            if not 0 <= token < self.runner.vocab_size:
                raise PromptError(f"token id {token} is outside the model's {self.runner.vocab_size} ids")
        return tokens

    def _prefill_spans(self, requests: Sequence[Request]) -> dict[Request, Span]:
        """Share one chunk among the requests, oldest first."""
        spans, left = {}, self._chunk
        for request in requests:
            slot = self._queue.running[request]
            end = slot.length + self.runner.pool.stride(slot, left)
            if tokens := request.tokens[slot.length : end]:
                whole = end >= len(request.tokens)
                spans[request] = (
                    Span(slot, tokens, request.path())
                    if whole
                    else Span(slot, tokens, None, request.tokens[end])
                )
                left -= len(tokens)
        return spans

    def _draft(self, requests: Sequence[Request], rows: int) -> dict[Request, Proposal]:
        proposals, spare = dict.fromkeys(requests, Proposal()), self._draft_rows
        guessing: dict[str, list[Request]] = {name: [] for name in self._schedulers}
        for request in requests:
            if not request.drafters:
                continue
            if request.grammar and (forced := request.forced()):  # no guess could be better
                count = min(len(forced), *self._make_room([request]), spare)
                draft = Draft(forced, [1.0] * len(forced), [FORCED] * len(forced))
                proposals[request] = Proposal(draft, count)
                spare -= count
            else:
                guessing[request.policy.scheduler].append(request)
        for name, scheduler in self._schedulers.items():
            if (own := guessing[name]) and not scheduler.rests():
                taken = rows + self._draft_rows - spare
                room = Room(self._make_room(own), taken, len(requests), spare, self._replayed)
                for request, proposal in zip(own, scheduler.plan(own, room), strict=True):
                    proposals[request] = proposal
                    spare -= proposal.length
        return proposals

    def _make_room(self, requests: Sequence[Request]) -> list[int]:
        """The longest drafts. A cycle yields a token more than it accepts; drafts get only spare pages."""
        longest = self.runner.rollback.rows - 1 if self.runner.rollback else MAX_DRAFT
        limits = []
        for request in requests:
            slot, length = self._queue.running[request], len(request.tokens)
            limit = min(longest, request.longest - length - 1)
            if length + self._reach > len(slot.pages) * PAGE:
                reach = max(drafter.reach for drafter in request.drafters)
                self.runner.pool.reserve(slot, length + max(limit, reach - 1))
                limit = min(limit, len(slot.pages) * PAGE - length)
            request.pages = slot.pages
            limits.append(limit)
        return limits

    def _feedable(self, tokens: Sequence[int]) -> Sequence[int]:
        """A drafter with a longer vocabulary may guess an id that the target cannot be fed."""
        size = self.runner.vocab_size
        for length, token in enumerate(tokens):
            if not 0 <= token < size:
                return tokens[:length]
        return tokens

    def _commit(self, request: Request, span: Span, drawn: Drawn[NDArray[Any]], row: int) -> int:
        """Take draws for as long as they confirm the draft, and return how many did."""
        if span.path is None or request.error:
            self.runner.pool.commit(span.slot, request.tokens, span.slot.length + span.sure)
            return 0
        accepted = 0
        for guess in (*span.path.draft, None):
            if request.take(drawn, row + accepted, self.runner.vocab_size) != guess:
                break
            accepted += 1
            if request.finish_reason:
                break
        self.runner.pool.commit(span.slot, request.tokens, len(request.tokens) - 1)
        for drafter in request.drafters:
            drafter.observe(request)
        request.observed = True
        return accepted

    def _review(self, request: Request, verdict: Verdict, tokens: Sequence[int]) -> None:
        request.stats.count_cycle(verdict, len(tokens))
        if (rollback := self.runner.rollback) and verdict.proposal.length:
            rows = 1 + verdict.accepted
            (request.stats.restored if rollback.is_fast(rows) else request.stats.replayed)[rows] += 1
        if request.drafters and FORCED not in verdict.proposal.draft.sources:
            self._schedulers[request.policy.scheduler].review(request, verdict)
        if request.policy.trace:
            request.cycles.append(Cycle(verdict.proposal, verdict.accepted, tokens))

    def _retire(self, request: Request) -> None:
        self._queue.remove(request)
        self.stats.add(request.stats)

    def _forget(self, request: Request) -> None:
        request.observed = False
        for drafter in request.drafters:
            drafter.forget(request)
        self._schedulers[request.policy.scheduler].forget(request)
