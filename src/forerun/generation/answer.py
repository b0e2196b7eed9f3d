"""A reply from the caller's side: starting it, waiting for it, and reading its thought, text and calls."""

import asyncio
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from forerun.engine import Logprob
from forerun.generation.completion import Completion, Piece, TextLogprob
from forerun.generation.reply import WAKE_SECONDS, Job, Reply
from forerun.generation.worker import Worker
from forerun.text import Tokenizer
from forerun.text.tools import Call, Delta, Part, ReplyReader

if TYPE_CHECKING:
    from forerun.text.tools.constraint import Constraint

WAKE_GAP_SECONDS = 0.05
"""Text is handed to an event loop at most this often. Each hand-over takes a core from a running step."""


class Update(NamedTuple):
    deltas: list[Delta]
    """In a `verbose` reply there is one for each token, and its text is a `Piece`."""
    logprobs: list[Logprob]


class Answer(Reply):
    def __init__(
        self, job: Job, tokenizer: Tokenizer | None, constraint: "Constraint | None", worker: Worker
    ) -> None:
        super().__init__(job, tokenizer, constraint)
        self.prompt_ids, self.prompt_tokens, self.seed = job.ids, len(job.ids), job.sampling.seed
        self.completion: Completion | None = None
        """Set by the last `poll`."""
        self._worker = worker
        self._reader = ReplyReader(job.shape)
        self._started = False
        self._polled_chunks = self._polled_logprobs = 0

    @property
    def tokenizer(self) -> Tokenizer:
        assert self._tokenizer
        return self._tokenizer

    def start(self, wake: Callable[[], object] | None = None) -> None:
        """`wake` is called on the engine's thread, whenever there is something to `poll`."""
        if wake:
            self.listen(wake, WAKE_GAP_SECONDS)
        if not self._started:
            self._worker.start(self)
            self._started = True

    def cancel(self) -> None:
        self._worker.cancel(self)

    def poll(self) -> Update:
        """What is new. Raises the error that ended the reply, if one did."""
        ended = self.ended
        chunks = self.chunks[self._polled_chunks :]
        self._polled_chunks += len(chunks)
        if ended:
            self.completion = self._checked_result()
        logprobs = self.logprobs[self._polled_logprobs :]
        self._polled_logprobs += len(logprobs)
        if not self.job.policy.trace:
            return Update(self._reader.push("".join(chunk.marked for chunk in chunks), last=ended), logprobs)
        deltas = [
            delta._replace(text=Piece.of(delta.text, chunk.source))
            for chunk in chunks
            for delta in self._reader.push(chunk.marked)
        ]
        return Update(deltas + self._reader.push("", last=True) if ended else deltas, logprobs)

    def updates(self) -> Iterator[Update]:
        """Start the reply, and `poll` it as it comes. Leaving the loop cancels the rest."""
        self.start()
        try:
            while self.completion is None:
                self.wait_for_chunk(self._polled_chunks)
                yield self.poll()
        finally:
            self.cancel()

    def wait_for_chunk(self, number: int) -> None:
        """Until there is one of that number, or the reply has ended."""
        if number < len(self.chunks) or self.ended:
            return
        self._worker.check_process()
        signals: SimpleQueue[None] = SimpleQueue()
        self.listen(partial(signals.put, None))
        while number >= len(self.chunks) and not self.ended:
            with suppress(Empty):
                signals.get(timeout=WAKE_SECONDS)

    async def await_chunk(self, number: float = math.inf) -> None:
        """The same, without blocking the event loop. By default, until the reply has ended."""
        if number < len(self.chunks) or self.ended:
            return
        self._worker.check_process()
        loop, signal = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # the loop has been closed
                loop.call_soon_threadsafe(signal.set)

        self.listen(wake, WAKE_GAP_SECONDS)
        while number >= len(self.chunks) and not self.ended:
            await signal.wait()
            signal.clear()

    def wait(self, response_format: Any = None) -> Completion:
        """Start the reply if need be, and return all of it, with its parts read and its tokens spelled.

        A pydantic class as `response_format` is what `parsed` is to be.
        """
        self.start()
        if not self.ended:
            self._worker.check_process()
        completion, reader = self._checked_result(), ReplyReader(self.job.shape)
        reader.push("".join(chunk.marked for chunk in self.chunks), last=True)
        calls = [part for part in reader.parts if part.kind == "call"]
        is_whole = completion.finish_reason == "stop" and self.stop_string is None and not calls
        wanted = response_format if isinstance(response_format, type) else self.job.shape.schema
        return replace(
            completion,
            logprobs=self._spelled(completion.logprobs),
            prompt_logprobs=self._spelled(completion.prompt_logprobs),
            content=_text_of(reader.parts, "text"),
            reasoning=_text_of(reader.parts, "reasoning"),
            tool_calls=[
                Call(f"call{number:05}", call.name, call.arguments)
                for number, call in enumerate(calls)
                if call.whole
            ],
            response_format=wanted if is_whole else None,
        )

    @property
    def parts(self) -> list[Part]:
        """As of the last `poll`."""
        return self._reader.parts

    def text(self, kind: str = "text") -> str:
        return _text_of(self.parts, kind)

    @property
    def ending(self) -> Literal["stop", "length", "tool_calls"]:
        """`length` for whatever was cut short, a call by a stop string too."""
        calls = [part.whole for part in self.parts if part.kind == "call"]
        if self.result().finish_reason != "stop" or not all(calls):
            return "length"
        return "tool_calls" if calls else "stop"

    def _checked_result(self) -> Completion:
        completion = self.result()
        if self.constraint:
            self.constraint.check()
        return completion

    def _spelled(self, entries: Sequence[Logprob] | None) -> list[Logprob] | None:
        return None if entries is None else [TextLogprob.of(entry, self._tokenizer) for entry in entries]


def _text_of(parts: Sequence[Part], kind: str) -> str:
    return "".join(part.text for part in parts if part.kind == kind)
