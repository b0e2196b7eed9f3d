"""Lets a parser read text that is still arriving as if it were all there.

Parsers are generators, which yield whenever they need a character that has not come. Since they look at
nothing else, what they find cannot depend on how the text was cut into pieces.
"""

from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

T = TypeVar("T")

Wait: TypeAlias = Generator[None, None, T]
Emit: TypeAlias = Callable[[str], object]


class Scanner:
    def __init__(self) -> None:
        self.characters: list[str] = []
        self.ended = False
        self.at = 0

    def peek(self, ahead: int = 0) -> Wait[str]:
        """A character, or "" past the end."""
        while self.at + ahead >= len(self.characters):
            if self.ended:
                return ""
            yield
        return self.characters[self.at + ahead]

    def take(self) -> Wait[str]:
        character = yield from self.peek()
        self.at += len(character)
        return character

    def accept(self, *marks: str) -> Wait[bool]:
        """Step over the first of the marks that comes next."""
        for mark in marks:
            for ahead, expected in enumerate(mark):
                if (yield from self.peek(ahead)) != expected:
                    break
            else:
                self.at += len(mark)
                return True
        return False

    def spaces(self) -> Wait[str]:
        start = self.at
        while (yield from self.peek()).isspace():
            self.at += 1
        return "".join(self.characters[start : self.at])

    def until(self, mark: str | None, emit: Emit, trim: bool = False) -> Wait[bool]:
        """Emit the text before `mark`, and step over it; False if it never comes.

        `trim` drops the white space just before the mark.
        """
        while True:
            gap = (yield from self.spaces()) if trim else ""
            if mark and (yield from self.accept(mark)):
                return True
            character = yield from self.take()
            emit(gap + character)
            if not character:
                return False

    def bracketed(self, emit: Emit) -> Wait[None]:
        """Emit one JSON object or array, or as much of it as there is."""
        depth, quoted = 0, False
        while character := (yield from self.take()):
            emit(character)
            if character == "\\":
                emit((yield from self.take()))
            elif character == '"':
                quoted = not quoted
            elif not quoted:
                depth += (character in "{[") - (character in "}]")
                if depth <= 0:
                    return
