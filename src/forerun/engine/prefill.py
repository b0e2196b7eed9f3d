"""How the prompts that are being read share a step, with each other and with the replies under way.

A prompt is *long* while more than a chunk of it is left. Short ones go first, in order of arrival, and then
the long one with the least left. While anyone else waits for the step, the long ones get only a share of it,
and none at first beside a request that has come in the middle of their reading.
"""

from forerun.cache.pages import PagePool, Slot
from forerun.engine.admission import Batch
from forerun.engine.request import Request
from forerun.engine.runner import Span
from forerun.engine.step import Step

PROMPT_STEPS = 3
"""The time that each unread prompt may add to a step of decoding, in such steps. A lone long prompt thus
keeps three quarters of the machine, and a queue of them, where throughput counts, nearly all."""

HEAD_START = 64
"""The tokens, about a short answer's, for which a latecomer has the steps to itself. It is also the most
steps for which long prompts stand still on end. Each chunk that they then get allows eight more."""


class Prefill:
    def __init__(self, pool: PagePool, chunk: int, draws: int) -> None:
        """`draws` is how many rows of a step may be scored, if no draft needs them."""
        self._pool, self._chunk, self._draws = pool, chunk, draws
        self._least = chunk // 8
        """The rows that the oldest prompt is sure of. Fewer would leave the matrix kernels half idle."""
        self._owed: float = HEAD_START
        """The steps for which the long prompts may stand still."""
        self._decoding_seconds: float | None = None
        """Of a step that reads no prompt."""
        self._last_read = chunk, 0.0
        """The prompt rows, and the seconds, of the last step that had many."""

    def spans(self, batch: Batch) -> dict[Request, Span]:
        if not batch.reading:
            return {}
        chunk = self._chunk
        unread = {request: len(request.tokens) - slot.length for request, slot in batch.reading.items()}
        oldest = next(iter(unread))
        long = [request for request, count in unread.items() if count > chunk]
        left, for_long = chunk, self._share(batch, long)
        if long:
            earned = 8 * min(for_long, chunk) / chunk / (len(long) + batch.waiting)
            self._owed = min(HEAD_START, self._owed + (earned or -1))
        kept = min(self._least, for_long) if oldest in long else 0
        draws = self._draws // 2 if batch.decoding else self._draws
        spans = {}
        for request in sorted(unread, key=lambda request: max(unread[request], chunk)):
            is_long = request in long
            kept = 0 if request is oldest else kept
            rows = (min(left, for_long) if is_long else left) - kept
            span = self._span(request, batch.reading[request], max(rows, 0), draws)
            if span.tokens:
                spans[request] = span
                left -= len(span.tokens)
                for_long -= len(span.tokens) * is_long
                draws -= span.path.draws if request.unscored and span.path else 0
        return spans

    def review(self, step: Step) -> None:
        seconds = step.times.forwarded - step.times.started
        if not step.prefill_rows:
            usual = seconds if self._decoding_seconds is None else self._decoding_seconds
            self._decoding_seconds = (3 * usual + seconds) / 4
        elif step.prefill_rows >= self._least:
            self._last_read = step.prefill_rows, seconds

    def _share(self, batch: Batch, long: list[Request]) -> int:
        """The rows that the step has for its `long` prompts together."""
        others = [request for request in (*batch.decoding, *batch.reading) if request not in long]
        if not long or not others:
            return self._chunk
        if self._owed >= 1 and any(_is_latecomer(request, long[0]) for request in others):
            return 0
        prompts = len(long) + batch.waiting
        if any(request.policy.scheduler == "threshold" for request in (*others, *long)):
            return max(1, self._chunk * prompts // 4)  # that scheduler's steps never depend on a clock
        if self._decoding_seconds is None:
            return 0 if len(long) == len(batch.reading) else 2 * self._least  # one step without, to time it
        rows, seconds = self._last_read
        added, allowed = seconds - self._decoding_seconds, PROMPT_STEPS * prompts * self._decoding_seconds
        if added * self._chunk <= allowed * rows:
            return self._chunk
        return max(1, self._least, int(rows * allowed / added) // 8 * 8)  # kernels work on tiles of rows

    def _span(self, request: Request, slot: Slot, rows: int, draws: int) -> Span:
        """Up to `rows` more of its tokens. It draws if they reach the end, or if they are to be scored."""
        tokens, scored = request.tokens, len(request.prompt_logprobs)
        if request.unscored:
            rows = min(rows, scored + min(request.unscored, draws) - slot.length)
        end = slot.length + self._pool.stride(slot, rows)
        if end >= len(tokens):
            return Span(slot, tokens[slot.length :], request.path())
        path = request.scoring_path(end) if request.unscored and end > scored else None
        return Span(slot, tokens[slot.length : end], path, tokens[end])


def _is_latecomer(request: Request, long: Request) -> bool:
    """Prompts that came together are a batch, whose caller waits for them all."""
    return request.arrival_step > long.arrival_step and len(request.output) < HEAD_START
