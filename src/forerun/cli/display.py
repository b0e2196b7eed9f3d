"""Shows a reply as it arrives: its thought apart from its answer."""

import sys
from typing import Protocol, Self, TextIO

from forerun.cli import terminal
from forerun.cli.terminal import BLUE, CYAN, FAINT, GREEN, MAGENTA, YELLOW
from forerun.config.settings import Settings

COLOURS = {"dspark": GREEN, "eagle3": BLUE, "mtp": MAGENTA, "lookup": CYAN, "model": YELLOW}
"""Of the text that each drafter guessed."""


def source_colour(piece: str) -> str:
    """Only the pieces of a `verbose` reply know their drafter."""
    return COLOURS.get(getattr(piece, "source", ""), "")


class _Writer(Protocol):
    def push(self, text: str) -> None: ...

    def close(self) -> None: ...


class _Verbatim:
    """A pipe gets the exact text. A terminal gets it with its controls spelled out."""

    def __init__(self, stream: TextIO, colour: str = "") -> None:
        self._stream, self._colour = stream, colour
        self._open_line = False

    def push(self, text: str) -> None:
        self._open_line = not text.endswith("\n")
        if self._stream.isatty():
            text = terminal.paint(terminal.neutralise(text), source_colour(text) or self._colour)
        elif self._stream is sys.stderr:  # which may yet reach a terminal, beside a question
            text = terminal.neutralise(text)
        self._stream.write(text)

    def close(self) -> None:
        self._stream.write("\n" * self._open_line)


class _Thought:
    """Faint and behind a bar, which sets it apart without colours too."""

    def __init__(self, stream: TextIO) -> None:
        from forerun.cli.markdown.renderer import glyph
        from forerun.cli.markdown.wrapping import Wrapper

        self._wrapper, self._bar = Wrapper(stream.write), glyph("│ ", "| ")
        self._wrapper.start_line(self._bar, self._bar, FAINT)

    def push(self, text: str) -> None:
        for number, line in enumerate(text.split("\n")):
            if number:
                self._wrapper.end_line()
                self._wrapper.start_line(self._bar, self._bar, FAINT)
            self._wrapper.add(line, FAINT)

    def close(self) -> None:
        self._wrapper.end_line()


class ReplyDisplay:
    """On stdout, unless `thoughts` is another stream. Markdown is rendered only on a terminal."""

    def __init__(self, settings: Settings, *, thoughts: TextIO | None = None, prose: bool = True) -> None:
        self._thoughts, self._hide_thinking = thoughts or sys.stdout, settings.hide_thinking
        self._rendering = prose and not (settings.plain or settings.verbose)
        self._kind, self._stream = "", sys.stdout
        self._writer: _Writer | None = None

    def show(self, kind: str, text: str) -> None:
        """`kind` is `reasoning` or `text`."""
        if not text:
            return
        if kind != self._kind:
            after_thought = self._kind == "reasoning" and self._thoughts.isatty()
            self.close()
            self._thoughts.write("\n" * after_thought)
            self._thoughts.flush()
            self._kind, self._stream = kind, self._thoughts if kind == "reasoning" else sys.stdout
            self._writer = self._start_thought() if kind == "reasoning" else self._start_answer()
        if self._writer:
            self._writer.push(text)
        self._stream.flush()

    def close(self) -> None:
        """End the line. More may be shown afterwards."""
        writer, self._writer, self._kind = self._writer, None, ""
        if writer:
            writer.close()
            self._stream.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start_thought(self) -> _Writer | None:
        if self._thoughts.isatty():
            self._thoughts.write(terminal.paint("Thinking...", FAINT) + "\n")
        if self._hide_thinking:
            return None
        if self._rendering and self._thoughts.isatty():
            return _Thought(self._thoughts)
        return _Verbatim(self._thoughts, FAINT)

    def _start_answer(self) -> _Writer:
        if not (self._rendering and sys.stdout.isatty()):
            return _Verbatim(sys.stdout)
        from forerun.cli.markdown.renderer import MarkdownRenderer

        return MarkdownRenderer(sys.stdout.write)
