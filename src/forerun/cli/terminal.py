"""Everything the commands print. Results go to stdout, and all else to stderr."""

import io
import json
import logging
import os
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    import rich.progress

BOLD, FAINT, ITALIC, UNDERLINED, STRUCK = "1", "2", "3", "4", "9"
RED, GREEN, YELLOW, BLUE, MAGENTA, CYAN = "31", "32", "33", "34", "35", "36"

# C0 and C1 controls but tab and newline, and the marks that reorder the text around them.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def neutralise(text: str) -> str:
    """Spell out the characters that a terminal would obey, as in `\\x1b`."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def has_colours() -> bool:
    return not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def paint(text: str, colour: str) -> str:
    """For a terminal. `colour` is an SGR code, several joined by semicolons, or empty."""
    return f"\x1b[{colour}m{text}\x1b[0m" if text and colour and has_colours() else text


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(("note: " if record.levelno >= logging.WARNING else "") + record.getMessage())


def prepare() -> None:
    """A terminal gets what its encoding can show. Files and pipes get UTF-8 and `\\n` on any system."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None:  # closed by whoever started us
            setattr(sys, name, open(os.devnull, "w", encoding="utf-8"))  # noqa: PTH123, SIM115
        elif isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
            if not stream.isatty():
                stream.reconfigure(encoding="utf-8", errors="replace", newline="\n")
    if sys.platform == "win32":
        import colorama

        colorama.just_fix_windows_console()  # so that it obeys colours and cursor movements
    logger = logging.getLogger("forerun")
    logger.addHandler(_Notes())
    logger.setLevel(logging.INFO)
    logger.propagate = False


def write(text: str, colour: str = "") -> None:
    """To stdout, at once. Only a terminal needs protecting; a pipe gets the text as it is."""
    sys.stdout.write(paint(neutralise(text), colour) if sys.stdout.isatty() else text)
    sys.stdout.flush()


def write_json(record: dict[str, Any]) -> None:
    """One line of ASCII, so that no reader can take a character for the end of the line."""
    write(json.dumps(record) + "\n")


def table_lines(rows: Sequence[Sequence[str]], align: str) -> Iterator[str]:
    """`align` has `<` or `>` for each column."""
    cells = [[neutralise(cell).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths, strict=True))
        yield "  ".join(padded).rstrip()


def write_table(rows: Sequence[Sequence[str]], align: str) -> None:
    for line in table_lines(rows, align):
        write(line + "\n")


def note(message: str) -> None:
    """One line on stderr."""
    print(neutralise(message).replace("\n", "\\n"), file=sys.stderr, flush=True)


class ProgressDisplay:
    """A `Progress` on stderr: a bar on a terminal, and otherwise a line as each stage starts."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._label: str | None = None
        self._bar: rich.progress.Progress | None = None

    def __call__(self, label: str, done: int, total: int) -> None:
        with self._lock:
            finished = 0 < total <= done
            if label != self._label and not finished:
                self._label = label
                self._stop()
                self._start(label)
            if self._bar and label == self._label:
                self._bar.update(self._bar.task_ids[0], completed=done, total=total or None)
                if finished:
                    self._stop()

    def _start(self, label: str) -> None:
        if not sys.stderr.isatty():
            note(f"{label}...")
            return
        from rich import console, progress

        figures: tuple[progress.ProgressColumn, ...]
        if label.startswith("Downloading "):  # these count bytes
            figures = (
                progress.DownloadColumn(),
                progress.TransferSpeedColumn(),
                progress.TimeRemainingColumn(),
            )
        else:
            figures = progress.TaskProgressColumn(), progress.TimeElapsedColumn()
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            *figures,
            console=console.Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
        )
        self._bar.add_task(neutralise(label))
        self._bar.start()

    def _stop(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._stop()
