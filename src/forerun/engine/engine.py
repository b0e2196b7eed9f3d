"""The one loop: draft, schedule, forward, sample, accept, commit. Plain decoding is an empty draft."""

import operator
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

from numpy.typing import NDArray

from forerun.core.batch import PAGE, Drawn
from forerun.core.drafter import MAX_DRAFT, Draft, Drafter, Room, Scheduler, Verdict
from forerun.core.errors import ContextError, PromptError, SettingsError
from forerun.core.model import Model
from forerun.core.ops import Backend
from forerun.core.sampling import Path, Sampling
from forerun.engine.admission import Admission
from forerun.engine.request import Request
from forerun.speculation.cost import CostScheduler
from forerun.speculation.stats import Stats
from forerun.state.runner import Runner, Span

PREFILL_CHUNK = 128
"""Prompt tokens in one step: enough to hide the weights' read, few enough to keep other replies flowing."""

DRAFT_ROWS = 56


class Engine:
    """Not thread-safe, and a step must not be interrupted."""

    def __init__(
        self,
        backend: Backend,
        model: Model,
        *,
        context: int,
        drafters: Sequence[Drafter] = (),
        scheduler: Scheduler | None = None,
        sequences: int = 8,
        chunk: int = PREFILL_CHUNK,
    ) -> None:
        self.max_draws = sequences + DRAFT_ROWS
        rows = chunk + self.max_draws
        self.runner = Runner(
            backend, model, context=context, sequences=sequences, rows=rows, draws=self.max_draws
        )
        self.stats = Stats()
        """The sum over finished requests."""
        self._drafters, self._scheduler, self._chunk = drafters, scheduler or CostScheduler(), chunk
        self._queue = Admission(self.runner.pool, sequences, self._forget)

    @property
    def idle(self) -> bool:
        return not self._queue.running and not self._queue.waiting

    def submit(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        max_tokens: int | None = None,
        stop_tokens: Collection[int] = frozenset(),
        watch: Callable[[int], bool] | None = None,
        speculate: bool = True,
    ) -> Request:
        """Queue a prompt. `watch` sees each token but a stop token as it is committed; True ends the reply."""
        context = self.runner.context
        if len(prompt) >= context:
            raise ContextError(len(prompt), context)
        if max_tokens is not None and max_tokens < 0:
            raise SettingsError(f"max_tokens must not be negative, but is {max_tokens}")
        tokens = self._checked(prompt)
        longest = context if max_tokens is None else min(context, len(tokens) + max_tokens)
        speculate = speculate and bool(self._drafters)
        request = Request(tokens, len(tokens), sampling, longest, stop_tokens, watch, speculate)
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
        started = time.perf_counter()
        self._queue.refresh(self._chunk)
        slots = self._queue.running
        if not slots:
            return
        decoding = [request for request in slots if request.output and self._queue.unfed(request) == 1]
        spans = self._prefill_spans([request for request in slots if request not in decoding])
        prefill_rows = sum(len(span.tokens) for span in spans.values())

        drafting = [request for request in decoding if request.speculate]
        drafts = self._draft(drafting, prefill_rows + len(decoding))
        for request in decoding:
            guesses = drafts.setdefault(request, Draft()).tokens
            path = Path(request.sampling, request.tokens, request.prompt_length, guesses, 1 + len(guesses))
            spans[request] = Span(slots[request], [request.tokens[-1], *guesses], path)

        drafted = time.perf_counter()
        drawn = self.runner.run(list(spans.values()))
        verified = time.perf_counter()

        accepted, row = {}, 0
        for request, span in spans.items():
            draft, before = drafts.get(request), len(request.tokens)
            accepted[request] = self._commit(request, span, drawn, row)
            row += span.path.draws if span.path else 0
            stats = request.stats
            if draft is not None:
                stats.count_cycle(draft, accepted[request], len(request.tokens) - before)
                stats.propose_seconds += drafted - started
                stats.verify_seconds += verified - drafted
                stats.gen_seconds = verified - request.first_token_time
            elif before == request.prompt_length:
                stats.prefill_tokens += len(span.tokens)
                stats.prefill_seconds += verified - started
                request.first_token_time = verified

        if drafting:
            rows = sum(len(span.tokens) for span in spans.values())
            outcomes = [drafts[request] for request in drafting], [accepted[request] for request in drafting]
            self._scheduler.review(Verdict(drafting, *outcomes, rows, prefill_rows, verified - drafted))
        for request in spans:
            if request.finish_reason:
                self._retire(request)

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
            if tokens := request.tokens[slot.length : slot.length + left]:
                whole = len(tokens) == self._queue.unfed(request)
                path = Path(request.sampling, request.tokens, request.prompt_length) if whole else None
                spans[request] = Span(slot, tokens, path)
                left -= len(tokens)
        return spans

    def _draft(self, requests: Sequence[Request], rows: int) -> dict[Request, Draft]:
        if not requests:
            return {}
        room = Room([self._draft_limit(request) for request in requests], rows, DRAFT_ROWS)
        drafts = {}
        for request, draft in zip(
            requests, self._scheduler.plan(self._drafters, requests, room), strict=True
        ):
            # A drafter with a longer vocabulary may guess an id that the target cannot be fed.
            foreign = (i for i, token in enumerate(draft.tokens) if not 0 <= token < self.runner.vocab_size)
            drafts[request] = draft.cut(next(foreign, len(draft.tokens)))
        return drafts

    def _draft_limit(self, request: Request) -> int:
        """A cycle yields one token more than it accepts. Drafts get pages only if some are to spare."""
        slot, length = self._queue.running[request], len(request.tokens)
        limit = min(MAX_DRAFT, request.longest - length - 1)
        self.runner.pool.reserve(slot, length + limit)
        return min(limit, len(slot.pages) * PAGE - length)

    def _commit(self, request: Request, span: Span, drawn: Drawn[NDArray[Any]], row: int) -> int:
        """Take draws for as long as they confirm the draft, and return how many did."""
        if span.path is None:
            self.runner.pool.commit(span.slot, request.tokens, span.slot.length + len(span.tokens))
            return 0
        accepted = 0
        for guess in (*span.path.draft, None):
            if request.take(drawn, row + accepted, self.runner.vocab_size) != guess:
                break
            accepted += 1
            if request.finish_reason:
                break
        self.runner.pool.commit(span.slot, request.tokens, len(request.tokens) - 1)
        if request.speculate:
            for drafter in self._drafters:
                drafter.observe(request)
        return accepted

    def _retire(self, request: Request) -> None:
        self._queue.remove(request)
        self.stats.add(request.stats)

    def _forget(self, request: Request) -> None:
        for party in (*self._drafters, self._scheduler):
            party.forget(request)
