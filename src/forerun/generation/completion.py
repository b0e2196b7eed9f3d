"""What a caller gets: a finished reply, and the pieces of a streamed one."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from forerun.engine import Cycle, Logprob
from forerun.engine.statistics import Stats
from forerun.generation.profile import Profile
from forerun.text import Tokenizer
from forerun.text.tools import Call, parse_json


class Piece(str):
    """Text from a `verbose` reply."""

    source: str = ""
    """The drafter that guessed it; empty for the model's own."""

    @classmethod
    def of(cls, text: str, source: str) -> "Piece":
        piece = cls(text)
        piece.source = source
        return piece


class TextLogprob(Logprob):
    """It still unpacks as `token, logprob, top`."""

    text: str = ""
    top_texts: tuple[str, ...] = ()

    @classmethod
    def of(cls, entry: Logprob, tokenizer: Tokenizer | None) -> "TextLogprob":
        spelled = cls(*entry)
        if tokenizer:
            spelled.text = tokenizer.token_text(entry.token)
            spelled.top_texts = tuple(tokenizer.token_text(token) for token, _ in entry.top)
        return spelled


@dataclass(frozen=True, kw_only=True)
class Completion:
    """A finished reply."""

    text: str
    """All that the model wrote but control tokens, cut before any stop string. Empty without a tokenizer."""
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
    prompt_logprobs: list[Logprob] | None = None
    """If asked for: the same for each token of the prompt but the first."""
    content: str = ""
    """The answer alone: `text` without the thought and the tool calls."""
    reasoning: str = ""
    tool_calls: list[Call] = field(default_factory=list)
    """Those that came to their end."""
    response_format: Any = field(default=None, repr=False)
    """The JSON schema or pydantic class that `content` follows in full, if it does."""

    @cached_property
    def parsed(self) -> Any:
        """`content` as `response_format` describes it. None if the reply was cut short, or called a tool."""
        if isinstance(self.response_format, type):
            return self.response_format.model_validate_json(self.content)  # type: ignore[attr-defined]
        return None if self.response_format is None else parse_json(self.content)
