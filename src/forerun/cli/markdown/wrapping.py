"""Breaks styled text into lines at words."""

import re
import shutil
from collections.abc import Callable

from rich.cells import cell_len

from forerun.cli import terminal

UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u2e80-\u9fff\uff00-\uffef"
"""Scripts that put no spaces between words, so that a line may end after any letter."""

_PIECES = re.compile(rf"(?P<gap>[ \t]+)|(?P<letter>[{UNSPACED}])|[^ \t{UNSPACED}]+")


def columns() -> int:
    """One fewer than the terminal has, since some terminals break a line that fills the last."""
    return max(10, shutil.get_terminal_size().columns - 1)


class Wrapper:
    """Holds back at most one word. A word longer than a line stays whole, so that a URL can be clicked."""

    def __init__(self, write: Callable[[str], object]) -> None:
        self._write = write
        self._indent = self._gap = ""
        self._word: list[tuple[str, str]] = []
        self._column = self._margin = 0
        self._width = columns()
        self._overlong = False  # the word's start is already out

    def start_line(self, prefix: str = "", indent: str = "", style: str = "") -> None:
        """`indent` takes the place of `prefix` on the lines that follow a break."""
        self._width = columns()
        self._indent = terminal.paint(indent, style) if 2 * cell_len(indent) < self._width else ""
        self._column, self._margin = cell_len(prefix), cell_len(indent) if self._indent else 0
        self._write(terminal.paint(prefix, style))

    def add(self, text: str, style: str = "") -> None:
        """`text` has no newline."""
        for piece in _PIECES.finditer(terminal.neutralise(text)):
            if piece["gap"]:
                self._end_word()
                self._gap += piece[0].expandtabs(4)
                continue
            if piece["letter"]:
                self._end_word()
            self._word.append((piece[0], style))
            if piece["letter"]:
                self._end_word()
            elif self._overlong or self._word_width() > self._width:
                self._write_word()
                self._overlong = True

    def end_line(self) -> None:
        self._end_word()
        self._write("\n")
        self._gap, self._column = "", 0

    def _word_width(self) -> int:
        return sum(cell_len(text) for text, _ in self._word)

    def _end_word(self) -> None:
        if self._word:
            self._write_word()
        self._overlong = False

    def _write_word(self) -> None:
        width, before = self._word_width(), self._gap
        fits = self._column + len(before) + width <= self._width
        if not fits and not self._overlong and self._column > self._margin:
            before, self._column = "\n" + self._indent, self._margin
        else:
            self._column += len(before)
        self._write(before + "".join(terminal.paint(text, style) for text, style in self._word))
        self._column += width
        self._gap, self._word = "", []
