"""Follows a reply's thought token by token, for the two things that a grammar cannot do in it.

It closes a thought whose budget is spent. And it lets the reply end inside a thought that has run into valid
calls: until the reply ends they may be only quoted, so the grammar must leave them free.
"""

import codecs
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from forerun.text.tools.dialect import Elements
from forerun.text.tools.matcher import Matcher
from forerun.text.tools.reader import ReplyReader
from forerun.text.tools.reply_format import ReplyFormat, ThinkingState
from forerun.text.tools.spelling import pieces, trimmed, usual
from forerun.text.tools.vocabulary import Vocabulary

_TAIL = 256
"""Bytes, more than any markup that opens or closes a thought."""


class State(NamedTuple):
    thinking: ThinkingState
    tail: bytes = b""
    tokens: int = 0
    """Of the thought itself."""


class Thought:
    def __init__(self, shape: ReplyFormat, vocabulary: Vocabulary, matcher: Matcher | None) -> None:
        self.state = State(shape.thinking)
        self._shape, self._thinking = shape, shape.dialect.thinking
        self._vocabulary, self._matcher = vocabulary, matcher
        self._text = bytearray()
        syntax = shape.dialect.arguments
        closed = syntax.end if isinstance(syntax, Elements) else "}"
        self._last_marks = tuple(pieces(end or closed)[-1].encode() for end in shape.dialect.ends)

    def after(self, state: State, token: int) -> State:
        if state.thinking == "no":
            return state
        tail = state.tail + self._vocabulary.tokens[token]
        if state.thinking == "maybe" and not self._thinking.opened(tail.decode(errors="replace")):
            return State("maybe", tail) if len(tail) < _TAIL else State("no")
        if self._thinking.close.encode() in tail:
            return State("no")
        return State("open", tail[-_TAIL:], state.tokens + (state.thinking == "open"))

    def advance(self, token: int) -> None:
        self.state = self.after(self.state, token)
        if self.state.thinking != "no":
            self._text += self._vocabulary.tokens[token]

    def closing(self, state: State) -> list[int]:
        """The tokens that must come, once the budget is spent and the last character is whole."""
        budget = self._shape.thinking_budget
        if state.thinking != "open" or budget is None or state.tokens < budget:
            return []
        if codecs.utf_8_decode(state.tail[-4:], "ignore", False)[1] < len(state.tail[-4:]):
            return []
        closer = (self._thinking.gap + self._thinking.close).encode()
        written = max(count for count in range(len(closer)) if state.tail.endswith(closer[:count]))
        return self._vocabulary(closer[written:])

    def may_end(self, state: State, draft: Sequence[int]) -> bool:
        """`state` is the one after `draft`."""
        shape = self._shape
        if (
            state.thinking != "open"
            or not shape.openers
            or not state.tail.rstrip().endswith(self._last_marks)
        ):
            return False
        text = (self._text + b"".join(self._vocabulary.tokens[token] for token in draft)).decode(
            errors="replace"
        )
        openers = (text.find(pieces(trimmed(opener))[0]) for opener in shape.openers)
        reader = ReplyReader(replace(shape, thinking="open"))
        reader.push(text[min((at for at in openers if at >= 0), default=len(text)) :], last=True)
        if reader.thought_calls is None or self._matcher is None:
            return False
        opening = usual(self._thinking.opens[0]) if shape.thinking == "maybe" else ""
        as_if_closed = opening + self._thinking.close + reader.thought_calls
        return self._matcher.accepts(self._vocabulary.spell(as_if_closed.encode()))
