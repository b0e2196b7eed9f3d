"""Escapes the text of control tokens in messages while a template renders them.

The first character of each occurrence is swapped for a private-use character. Every control token left in
the rendered prompt is then the template's own, and the swap is undone in the text between them.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from forerun.contracts.errors import PromptError

MAX_DEPTH = 64
"""Levels of lists and objects in messages and tools."""

_PRIVATE = range(0xF0000, 0xFFFFE)
_PRIVATE_CHARACTER = re.compile("[\U000f0000-\U000ffffd]")


class Markup(str):
    """Text of our own in a message, whose control tokens count. Never make one of a user's text."""

    @staticmethod
    def concat(*parts: str) -> str:
        """The parts in a row. Control tokens count only in those that are `Markup`."""
        return _Parts(parts)


class _Parts(str):
    parts: tuple[str, ...]

    def __new__(cls, parts: tuple[str, ...]) -> "_Parts":
        text = super().__new__(cls, "".join(parts))
        text.parts = parts
        return text


class ControlFinder:
    """Finds where text spells a control token, in a time that does not depend on how many there are."""

    def __init__(self, tokens: Collection[str]) -> None:
        self._tokens = frozenset(tokens)
        self._lengths = sorted({len(token) for token in tokens})
        self._candidate = re.compile("|".join(sorted({re.escape(token[:2]) for token in tokens})) or "(?!)")
        self._openings = {token[:cut] for token in tokens for cut in range(1, len(token))}
        self._longest = max(self._lengths, default=0)

    def starts(self, text: str) -> Iterator[int]:
        """Also where the text ends in the middle of one, which whatever comes next could complete."""
        match = self._candidate.search(text)
        while match:
            start = match.start()
            for length in self._lengths:
                found = text[start : start + length]
                if found in self._tokens:
                    yield start
                if found not in self._openings:
                    break
            match = self._candidate.search(text, start + 1)
        for end in {len(text), len(text.rstrip())}:
            yield from (i for i in range(max(0, end - self._longest), end) if text[i:end] in self._openings)


def strings_in(value: Any, depth: int = 0) -> Iterator[str]:
    """Every string in nested lists and objects, keys included."""
    if depth > MAX_DEPTH:
        raise PromptError(f"the messages are nested more than {MAX_DEPTH} levels deep")
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from strings_in(key, depth + 1)
            yield from strings_in(item, depth + 1)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from strings_in(item, depth + 1)


class Escaper:
    """For one prompt. `text` is all that goes into it, so that no escape is a character that it uses."""

    def __init__(self, finder: ControlFinder, text: str) -> None:
        taken = set(_PRIVATE_CHARACTER.findall(text))
        self._spare = (chr(code) for code in _PRIVATE if chr(code) not in taken)
        self._finder = finder
        self._escapes: dict[str, str] = {}

    @property
    def has_escaped(self) -> bool:
        return bool(self._escapes)

    def escape(self, value: Any) -> Any:
        """A copy of `value`, with control-token text escaped in every string at any depth."""
        if isinstance(value, Markup):
            return value
        if isinstance(value, _Parts):
            return "".join(map(self.escape, value.parts))
        if isinstance(value, str):
            return self._escape_text(value)
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item) for item in value]
        return value

    def unescape(self, text: str) -> str:
        for character, escape in self._escapes.items():
            text = text.replace(escape, character)
            for spell in (json.dumps, repr):  # how a template that prints an object may write the escape
                text = text.replace(spell(escape)[1:-1], spell(character)[1:-1])
        return text

    def _escape_text(self, text: str) -> str:
        pieces, position = [], 0
        for start in sorted(set(self._finder.starts(text))):
            pieces += [text[position:start], self._escape_for(text[start])]
            position = start + 1
        return "".join([*pieces, text[position:]])

    def _escape_for(self, character: str) -> str:
        if character not in self._escapes:
            escape = next(self._spare, None)
            if escape is None:
                raise PromptError("the messages use every private-use character of Unicode's plane 15")
            self._escapes[character] = escape
        return self._escapes[character]
