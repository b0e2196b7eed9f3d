"""Draw the README's picture from a real run: `python -m tools.speculation_picture [MODEL]`.

It runs `forerun run --verbose` on a pseudo-terminal and sets what that prints as an SVG. Plain runs alternate
with those, to show the same text at its plain speed. Of each kind, the run with the median speed is drawn.
"""

import argparse
import contextlib
import os
import pty
import re
import shlex
import subprocess
import sys
import tempfile
from html import escape
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from forerun.cli.display import COLOURS
from forerun.util.files import replacing

PICTURE = Path(__file__).resolve().parents[1] / "docs" / "plots" / "speculation.svg"
PROMPT = "Write a Python function that merges two sorted lists."

SHOWN_LINES = 14
COLUMNS, CHARACTER, LINE, MARGIN = 96, 8.4, 19, 20
BACKGROUND, TEXT, FAINT = "#16181d", "#f0f2f5", "#939bab"
INKS = {
    "dspark": "#56d97f",
    "lookup": "#4fc8f2",
    "eagle3": "#7d9dff",
    "mtp": "#e08cf0",
    "model": "#f0cd55",
    "": TEXT,
}
LEGEND = {
    "dspark": "the DSpark drafter",
    "lookup": "prompt lookup",
    "eagle3": "EAGLE-3",
    "mtp": "the MTP head",
    "model": "a draft model",
}

Line = list[tuple[str, str]]
"""Pieces of text, each with its colour."""


class Run(NamedTuple):
    speed: float
    tokens_a_cycle: str
    setup: str
    """The model and the device, as the command names them."""
    characters: list[tuple[str, str]]
    """Of the reply, each with the drafter that guessed it."""

    @property
    def text(self) -> str:
        return "".join(character for character, _ in self.characters)


def printed(arguments: list[str]) -> tuple[str, str]:
    """Stdout as a terminal gets it, and stderr."""
    reading, writing = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": ""}
    command = [sys.executable, "-m", "forerun", *arguments]
    output = b""
    with tempfile.TemporaryFile("w+", encoding="utf-8") as notes:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=writing, stderr=notes, env=environment
        )
        os.close(writing)
        with os.fdopen(reading, "rb", 0) as terminal, contextlib.suppress(OSError):  # Linux raises at the end
            while piece := terminal.read(4096):
                output += piece
        status = process.wait()
        notes.seek(0)
        if status:
            sys.exit(notes.read())
        return output.decode().replace("\r\n", "\n"), notes.read()


def run(arguments: list[str]) -> Run:
    output, notes = printed(arguments)
    sources, source, characters = {code: name for name, code in COLOURS.items()}, "", []
    for code, character in re.findall(r"\x1b\[(\d+)m|(.)", output.rstrip("\n"), re.DOTALL):
        if code:
            source = sources.get(code, "")
        else:
            characters.append((character, source))
    speed, tokens_a_cycle = re.findall(r"reply \d+ tokens at (\S+) t/s; \d+ cycles, (\S+) tokens", notes)[-1]
    return Run(
        float(speed), tokens_a_cycle, re.findall(r"^(.*?); context", notes, re.MULTILINE)[0], characters
    )


def reply_lines(reply: Run) -> list[Line]:
    """Broken at words, where a terminal would break at its edge."""
    lines = []
    for row in re.finditer(rf"^$|[^\n]{{1,{COLUMNS}}}(?: |$)|[^\n]{{{COLUMNS}}}", reply.text, re.MULTILINE):
        runs = groupby(reply.characters[row.start() : row.end()], key=lambda each: each[1])
        lines.append([("".join(each[0] for each in same), INKS[source]) for source, same in runs])
    return lines


def svg(lines: list[Line]) -> str:
    """Each piece has its own place and length, so that any monospaced font lines up."""
    width, height = round(COLUMNS * CHARACTER) + 2 * MARGIN, len(lines) * LINE + 2 * MARGIN
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-size="14" '
        "font-family=\"ui-monospace, Menlo, Consolas, 'DejaVu Sans Mono', monospace\">",
        "<title>A reply whose tokens are coloured by the drafter that guessed them</title>",
        f'<rect width="{width}" height="{height}" rx="8" fill="{BACKGROUND}"/>',
    ]
    for number, line in enumerate(lines):
        column, y = 0, MARGIN + number * LINE + 14
        for text, ink in line:
            for words in re.finditer(r"\S+(?: \S+)*", text):
                x, length = MARGIN + (column + words.start()) * CHARACTER, len(words[0]) * CHARACTER
                place = f'x="{x:.1f}" y="{y}" textLength="{length:.1f}"'
                parts.append(f'<text {place} fill="{ink}">{escape(words[0])}</text>')
            column += len(text)
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    model = [arguments.model] if arguments.model else []
    command = ["run", *model, "-p", arguments.prompt, "--temp", "0", "--verbose"]
    rounds = [(run(command), run([*command, "--draft", "none"])) for _ in range(arguments.rounds)]
    if len({each.text for both in rounds for each in both}) > 1:
        sys.exit("the runs gave different texts")
    drafted, plain = (sorted(runs)[len(runs) // 2] for runs in zip(*rounds, strict=True))

    used = [name for name in LEGEND if any(source == name for _, source in drafted.characters)]
    legend = [
        piece for name in used for piece in ((f"■ guessed by {LEGEND[name]}", INKS[name]), ("   ", TEXT))
    ]
    speed = f"{drafted.speed:.0f} tokens a second, {drafted.tokens_a_cycle} a cycle."
    reply = reply_lines(drafted)
    rest = [[(f"[{len(reply) - SHOWN_LINES} more lines]", FAINT)]] if len(reply) > SHOWN_LINES else []
    lines = [
        [("$ ", FAINT), (shlex.join(["forerun", *command]), TEXT)],
        [(drafted.setup, FAINT)],
        [],
        *reply[:SHOWN_LINES],
        *rest,
        [],
        [*legend, ("■ the model's own", TEXT)],
        [(speed, TEXT), (f" With --draft none: the same text at {plain.speed:.0f}.", FAINT)],
    ]
    with replacing(PICTURE) as temporary:
        temporary.write_text(svg(lines), "utf-8")
    print(*(f"drafted {a.speed}, plain {b.speed} t/s" for a, b in rounds), sep="\n")


if __name__ == "__main__":
    main()
