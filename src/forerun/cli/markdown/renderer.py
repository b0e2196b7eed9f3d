"""Decides what each line is, as early as its start allows."""

import re
import sys
from collections.abc import Callable

from rich.cells import cell_len

from forerun.cli import terminal
from forerun.cli.markdown import inline, tables
from forerun.cli.markdown.code import Highlighter
from forerun.cli.markdown.wrapping import UNSPACED, Wrapper, columns
from forerun.cli.terminal import BOLD, FAINT, UNDERLINED, paint

MAX_HELD = 300
"""Characters. Markup that has not closed by then is shown as it is."""

_ERASE_LINE = "\r\x1b[K"
_ONLY_MARKS = re.compile(r"[\s\d#>*+\-_`~.)]*")
_NEEDS_WHOLE_LINE = re.compile(r"\s*(?:```|~~~|\|)")
_FENCE = re.compile(r"\s*(?P<fence>`{3,}(?=[^`]*$)|~{3,})\s*(?P<language>\S*)")
_RULE = re.compile(r" {0,3}([-*_]) *(?:\1 *){2,}")
_START = re.compile(
    r"(?P<quotes>(?: {0,3}> ?)*)(?P<indent>\s*)"
    r"(?:(?P<heading>#{1,6}) +|(?P<bullet>[-*+]) +|(?P<number>\d{1,9}[.)] +))?"
)
_WORD = re.compile(rf"[^ {UNSPACED}]*[ {UNSPACED}]")


def glyph(wanted: str, fallback: str) -> str:
    return wanted if (sys.stdout.encoding or "").lower().startswith("utf") else fallback


class MarkdownRenderer:
    """Without colours, the marks for headings and emphasis stay, since nothing else could show them."""

    def __init__(self, write: Callable[[str], object]) -> None:
        self._write, self._wrapper = write, Wrapper(write)
        self._coloured = terminal.has_colours()
        self._held = ""  # of the current line, what is not yet shown
        self._style: str | None = None  # of the current line of prose, once it has begun
        self._checked = 0  # of `_held`, what is known to leave some markup open
        self._fence, self._highlighter = "", Highlighter("text")
        self._code = ""  # of the current line of code, what is shown
        self._table: list[str] = []

    def push(self, text: str) -> None:
        *whole, rest = terminal.neutralise(text).split("\n")
        for line in whole:
            self._held += line
            self._end_line()
        self._held += rest
        self._show_early()

    def close(self) -> None:
        """Show what is held back, and end on a new line."""
        if self._held or self._code or self._style is not None:
            self._end_line()
        self._end_table()

    def _show_early(self) -> None:
        if self._fence:
            self._write(self._held)
            self._code, self._held = self._code + self._held, ""
        elif self._style is not None:
            self._show_words()
        elif not _ONLY_MARKS.fullmatch(self._held) and not _NEEDS_WHOLE_LINE.match(self._held):
            self._end_table()
            self._start_prose()
            self._show_words()

    def _end_line(self) -> None:
        if self._fence:
            self._end_code_line()
        elif self._style is not None:
            self._end_prose()
        elif self._coloured and self._held.lstrip().startswith("|"):
            self._table.append(self._held)
            self._write(_ERASE_LINE + paint("." * min(len(self._table), columns()), FAINT))
        else:
            self._end_table()
            self._show_whole_line()
        self._held, self._code, self._style, self._checked = "", "", None, 0

    def _show_whole_line(self) -> None:
        if opening := _FENCE.match(self._held):
            self._fence, self._highlighter = opening["fence"], Highlighter(opening["language"].lower())
            self._write(paint(self._held, FAINT) + "\n")
        elif _RULE.fullmatch(self._held):
            self._write(paint(glyph("─", "-") * columns(), FAINT) + "\n")
        else:
            self._start_prose()
            self._end_prose()

    def _start_prose(self) -> None:
        start = _START.match(self._held)
        assert start
        margin = glyph("│ ", "| ") * start["quotes"].count(">") + start["indent"].expandtabs(4)
        mark = glyph("• ", "- ") if start["bullet"] else start["number"] or ""
        self._style = ""
        if level := len(start["heading"] or ""):
            self._style = f"{BOLD};{UNDERLINED}" if level <= 2 else BOLD
            mark = "" if self._coloured else start["heading"] + " "
        self._wrapper.start_line(margin + mark, margin + " " * len(mark))
        self._held = self._held[start.end() :]

    def _show_words(self) -> None:
        """Word by word, so that the result does not depend on how the text was cut into pieces."""
        while (word := _WORD.match(self._held, self._checked, MAX_HELD)) or len(self._held) >= MAX_HELD:
            if word is None:
                self._show(self._checked or MAX_HELD)
            elif self._coloured and inline.is_unfinished(self._held[: word.end()]):
                self._checked = word.end()
            else:
                self._show(word.end())

    def _show(self, length: int) -> None:
        text, self._held, self._checked = self._held[:length], self._held[length:], 0
        for piece, style in inline.spans(text, self._style or "") if self._coloured else [(text, "")]:
            self._wrapper.add(piece, style)

    def _end_prose(self) -> None:
        self._show_words()
        self._show(len(self._held))
        self._wrapper.end_line()

    def _end_code_line(self) -> None:
        """Code is never wrapped, so that it can be copied. A line that fits is written again in colour."""
        line = self._code + self._held
        closes = line.strip().startswith(self._fence) and not line.strip().strip(self._fence[0])
        painted = paint(line, FAINT) if closes else self._highlighter.painted(line)
        if not self._code:
            self._write(painted + "\n")
        elif self._coloured and cell_len(self._code.expandtabs()) <= columns():
            self._write(_ERASE_LINE + painted + "\n")
        else:
            self._write(self._held + "\n")
        if closes:
            self._fence = ""

    def _end_table(self) -> None:
        if self._table:
            lines, self._table = self._table, []
            self._write(_ERASE_LINE + (tables.drawn(lines, columns()) or "\n".join(lines) + "\n"))
