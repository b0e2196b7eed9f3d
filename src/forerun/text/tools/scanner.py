"""Lets a parser read text that is still arriving as if it were all there.

Parsers are generators, which yield whenever they need a character that has not come. Since they look at
nothing else, what they find cannot depend on how the text was cut into pieces.
"""

from collections.abc import Callable, Container, Generator
from string import ascii_letters, digits
from typing import NamedTuple, TypeAlias, TypeVar

from forerun.text.tools.spelling import (
    ID,
    MAX_ID,
    MAX_SPACES,
    NAME,
    SPACES,
    Spellings,
    is_space,
    pieces,
    trimmed,
)

T = TypeVar("T")

Wait: TypeAlias = Generator[None, None, T]
Emit: TypeAlias = Callable[[str], object]

_SPACES, _ID = frozenset(SPACES), frozenset(ascii_letters + digits)


class Found(NamedTuple):
    gap: str
    """The white space before the mark."""
    mark: str
    """As it was asked for."""
    start: int
    """Where the mark begins."""


class Scanner:
    def __init__(self) -> None:
        self.characters: list[str] = []
        self.ended = False
        self.at = 0
        self.ran_out = False
        """Set whenever a parser looks past the end."""

    def since(self, start: int) -> str:
        return "".join(self.characters[start : self.at])

    def peek(self) -> Wait[str]:
        """The next character, or "" at the end."""
        while self.at >= len(self.characters):
            if self.ended:
                self.ran_out = True
                return ""
            yield
        return self.characters[self.at]

    def take(self) -> Wait[str]:
        character = yield from self.peek()
        self.at += len(character)
        return character

    def run(self, allowed: Container[str], most: int | None = None) -> Wait[str]:
        """Step over as many of these characters as come next."""
        start = self.at
        while self.at - start != most and (yield from self.peek()) in allowed:
            self.at += 1
        return self.since(start)

    def spaces(self) -> Wait[str]:
        return (yield from self.run(_SPACES))

    def accept(self, spellings: Spellings, name: str = "") -> Wait[str | None]:
        """Step over the first of the spellings that comes next, and return it."""
        start = self.at
        for spelling in spellings:
            for piece in pieces(spelling):
                if is_space(piece):
                    yield from self.run(_SPACES, MAX_SPACES)
                elif not (
                    yield from (
                        self.run(_ID, MAX_ID)
                        if piece == ID
                        else self.literal(name if piece == NAME else piece)
                    )
                ):
                    break
            else:
                return spelling
            self.at = start
        return None

    def literal(self, text: str) -> Wait[bool]:
        start = self.at
        for expected in text:
            if (yield from self.take()) != expected:
                self.at = start
                return False
        return True

    def until(self, marks: Spellings, emit: Emit) -> Wait[Found | None]:
        """Emit the text before the first mark and its gap, and step over them; None if no mark comes."""
        firsts = {trimmed(mark)[0] for mark in marks}
        pauses, characters = firsts | _SPACES if marks else firsts, self.characters
        while True:
            gap = (yield from self.spaces()) if marks else ""
            start, character = self.at, (yield from self.peek())
            if character in firsts and (mark := (yield from self.accept(marks))) is not None:
                return Found(gap, mark, start)
            end = start + len(character)
            while end < len(characters) and characters[end] not in pauses:
                end += 1
            self.at = end
            emit(gap + self.since(start))
            if not character:
                return None
