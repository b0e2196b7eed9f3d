"""What a reply may hold, which both its grammar and its reader follow."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias

from forerun.text.tools.dialect import Dialect, Start
from forerun.text.tools.dialects.fallback import FALLBACK
from forerun.text.tools.spelling import Spellings, trimmed
from forerun.text.tools.tool import Tool

ThinkingState: TypeAlias = Literal["no", "maybe", "open"]
"""`maybe`: the model may open a thought itself. `open`: the prompt has opened one."""

_TOKEN_SHAPES = (re.compile("<[^<>]+>"), re.compile(r"\[/?[A-Z_]+\]"), re.compile("\uff5c[A-Z]+\uff5c"))


def _tokens_in(spellings: Iterable[str]) -> frozenset[str]:
    return frozenset(found for each in spellings for shape in _TOKEN_SHAPES for found in shape.findall(each))


def _prose_markup(dialect: Dialect) -> frozenset[str]:
    thinking, answer = dialect.thinking, dialect.answer
    return _tokens_in([*thinking.opens, thinking.close, *answer.opens, answer.close, answer.restart])


def markup_of(dialect: Dialect) -> frozenset[str]:
    """The pieces of the dialect's markup that a vocabulary may have as control tokens."""
    starts = (opener + lead for opener, lead in dialect.starts)
    calls = [*starts, *dialect.heads, *astuple(dialect.arguments), *dialect.between, *dialect.ends]
    return _prose_markup(dialect) | _tokens_in(calls)


def call_marks(dialect: Dialect) -> list[str]:
    """What opens a call in a reply's text, and the pieces of that which may be tokens."""
    openers = {trimmed(opener) for opener, _ in dialect.starts if opener}
    return sorted(openers | _tokens_in(openers))


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    dialect: Dialect = FALLBACK
    thinking: ThinkingState = "no"
    """With channels, `no` means that the prompt has begun the answer's text."""
    tools: Sequence[Tool] = ()
    must_call: bool = False
    must_not_call: bool = False
    """There are no `tools`, but the prompt shows tools or calls, which the model might follow."""
    parallel: bool = True
    schema: Any = None
    """A JSON schema that a reply without calls follows."""
    thinking_budget: int | None = None
    """Tokens of thought, after which the model is made to close it."""

    @property
    def markup(self) -> frozenset[str]:
        """The control tokens that the reader must be shown."""
        return (
            markup_of(self.dialect) if self.tools or self.schema is not None else _prose_markup(self.dialect)
        )

    @cached_property
    def starts(self) -> tuple[Start, ...]:
        """The ways in which this reply's calls may begin."""
        starts = self.dialect.starts if self.tools else ()
        if self.schema is not None and starts and starts[0].opener:  # a bare call would pass for the JSON
            return tuple(start for start in starts if start.opener)
        return starts

    @cached_property
    def openers(self) -> Spellings:
        return tuple(dict.fromkeys(opener for opener, _ in self.starts if opener))

    def enforces(self, tool: Tool) -> bool:
        """Whether a call is held to the tool's schema, and not only to the dialect's syntax."""
        return tool.strict or self.must_call or bool(tool.pattern)

    def leads(self, opener: str) -> Spellings:
        return tuple(start.lead for start in self.starts if start.opener == opener)
