"""An adapter turns a body into queries, and their answers into JSON or a stream."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

import xxhash

from forerun.engine import Logprob
from forerun.engine.statistics import Stats
from forerun.generation.chat import Answer, ChatModel, Query, Update
from forerun.server.errors import RefusalError, dump
from forerun.text import Tokenizer

LOWEST_LOGPROB = -9999.0
"""Stands for minus infinity, which JSON lacks."""

PROMPT_START = 256
"""The characters or tokens of a raw prompt that name its conversation."""


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def event(data: Any, name: str = "") -> str:
    return f"event: {name}\n" * bool(name) + f"data: {dump(data)}\n\n"


def describe_logprob(tokenizer: Tokenizer, entry: Logprob) -> dict[str, Any]:
    """A drawn control token is spelled as it shows in the text: not at all."""

    def described(piece: bytes, logprob: float) -> dict[str, Any]:
        finite = logprob if logprob > LOWEST_LOGPROB else LOWEST_LOGPROB
        return {"token": piece.decode(errors="backslashreplace"), "logprob": finite, "bytes": list(piece)}

    own = b"" if entry.token in tokenizer.control_ids else tokenizer.piece(entry.token)
    top = [described(tokenizer.piece(token), logprob) for token, logprob in entry.top]
    return described(own, entry.logprob) | {"top_logprobs": top}


def name_conversation(query: Query, key: object = None) -> str:
    """A name that all of a conversation's turns share: a hash of it up to the user's first message."""
    if query.prompt is not None:
        start: object = query.prompt[:PROMPT_START]
    else:
        first = next((number for number, turn in enumerate(query.turns) if turn.role == "user"), 0)
        start = [turn.text for turn in query.turns[: first + 1]]
    return xxhash.xxh3_64_hexdigest(ascii(key or start).encode())


class Adapter(ABC):
    """One for each request. The event methods are used only if it is streamed."""

    media_type: ClassVar[str] = "text/event-stream; charset=utf-8"
    """Of a stream."""

    query: Query
    """The first, if there are several."""

    def __init__(self, model: str, streamed: bool) -> None:
        self.model = model
        """The name that the request gave, and then that of the model which answers."""
        self.streamed = streamed
        self.created = int(time.time())
        self.arrived, self.load_seconds = time.monotonic(), 0.0
        """When the request came, and how long it waited for its model."""
        self.answers: list[Answer] = []
        """One for each query. They are there before any method below is called, but for `refused`."""

    def queries(self, model: ChatModel) -> list[Query]:
        return [self.query]

    @property
    def answer(self) -> Answer:
        return self.answers[0]

    @abstractmethod
    def whole(self) -> dict[str, Any]:
        """The body of a reply that is not streamed."""

    def opening(self) -> Iterator[str]:
        yield from ()

    @abstractmethod
    def progress(self, update: Update, index: int) -> Iterator[str]:
        """The news of `answers[index]`, which may have ended with it."""

    @abstractmethod
    def closing(self) -> Iterator[str]: ...

    @abstractmethod
    def heartbeat(self) -> str:
        """An event with data, since some clients do not count comments as signs of life."""

    def failure(self, refusal: RefusalError) -> str:
        return event(refusal.body("openai"))

    def refused(self, refusal: RefusalError) -> str | None:
        """A stream to send in place of an error status, if this API's clients want one."""
        return None

    def report(self) -> dict[str, Any]:
        """Forerun's addition to every reply."""
        stats = Stats()
        for answer in self.answers:
            stats.add(answer.result().stats)
        speeds = {"prefill_tps": stats.prefill_tps, "gen_tps": stats.gen_tps}
        return {"speculation": {**stats.as_dict(), **speeds, "seed": self.answer.seed}}
