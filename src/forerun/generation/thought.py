"""Follows a reply's thought on the engine's thread, so that stop strings spare it and a budget can end it."""

import codecs
from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from forerun.engine.request import Grammar, only
from forerun.text import Tokenizer
from forerun.text.tools import Dialect
from forerun.text.tools.dialects import END_THINK, THINK

_ANY: NDArray[np.int32] = np.zeros(0, np.int32)
"""The mask that allows every token."""


def thinking_after(
    tokenizer: Tokenizer, dialect: Dialect, ids: Sequence[int], with_tools: bool
) -> Literal["no", "maybe", "open"]:
    ending = tokenizer.decode(ids[-16:], controls=True).rstrip()
    if ending.endswith(END_THINK) or END_THINK not in tokenizer.template_source(with_tools):
        return "no"
    return "open" if ending.endswith(THINK) else "maybe"


class Thought:
    def __init__(self, thinking: Literal["no", "maybe", "open"], opener: str, closer: str) -> None:
        self.state: Literal["no", "maybe", "open", "closed"] = thinking
        """`closed` lasts through the white space before the answer, and then becomes `no`."""
        self.closer = closer
        self._opener = opener
        self._undecided = ""
        self._tail = ""  # of an open thought, as much as could begin the closer

    def split(self, text: str) -> tuple[int, str]:
        """How many more characters are the thought's, and the answer's text after them.

        The reply's start is held back until it is clear whether it opens a thought.
        """
        if self.state == "no":
            return 0, text
        if self.state == "maybe":
            text = self._undecided + text
            start = text.lstrip()
            if len(start) < len(self._opener) and self._opener.startswith(start):
                self._undecided = text
                return 0, ""
            self._undecided, self.state = "", "open" if start.startswith(self._opener) else "no"
        answer = text
        if self.state == "open":
            seen = self._tail + text
            _, closer, answer = seen.partition(self.closer)
            self._tail, self.state = seen[-len(self.closer) :], "closed" if closer else "open"
        if self.state == "closed" and (answer := answer.lstrip()):
            self.state = "no"
        return len(text) - len(answer), answer

    def flush(self) -> str:
        """What was held back when the reply ended."""
        held, self._undecided = self._undecided, ""
        return held


class ThinkingBudget:
    """A grammar that closes the thought once the reply has `budget` tokens, within any `inner` grammar.

    Each mask follows from the committed tokens alone, since a draft is cut where it would reach the budget.
    """

    def __init__(self, budget: int, thought: Thought, tokenizer: Tokenizer, inner: Grammar | None) -> None:
        self._left, self._thought, self._piece, self._inner = budget, thought, tokenizer.piece, inner
        self._closing = tokenizer.encode("\n" + thought.closer, bos=False)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def advance(self, token: int) -> None:
        if self._is_closing() and token == self._closing[0]:
            del self._closing[0]
        self._left -= 1
        self._decoder.decode(self._piece(token))

    def masks(self, draft: Sequence[int]) -> Iterable[NDArray[np.int32]]:
        if self._thought.state in ("maybe", "open"):
            draft = draft[: max(0, self._left - 1)]
        masks = list(self._inner.masks(draft)) if self._inner else [_ANY] * (1 + len(draft))
        if self._is_closing() and _allows(masks[0], self._closing[0]):
            return [only(self._closing[0])]
        return masks

    def forced(self) -> Sequence[int]:
        return self._inner.forced() if self._inner else ()

    def _is_closing(self) -> bool:
        """A character that spans several tokens is finished first."""
        due = self._left <= 0 and self._thought.state == "open"
        return due and bool(self._closing) and not self._decoder.getstate()[0]


def _allows(mask: NDArray[np.int32], token: int) -> bool:
    return not len(mask) or (token // 32 < len(mask) and bool(int(mask[token // 32]) >> token % 32 & 1))
