"""Lays out a table, once all its rows are known."""

import re
from collections.abc import Sequence
from typing import Literal

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from forerun.cli import terminal
from forerun.cli.markdown.inline import spans

MIN_COLUMN_WIDTH = 8

_RULE = re.compile(":?-+:?")


def _cells(line: str) -> list[str]:
    inner = line.strip().removeprefix("|").removesuffix("|")
    return [cell.strip().replace("\\|", "|") for cell in re.split(r"(?<!\\)\|", inner)]


def _styled(cell: str) -> Text:
    return Text.from_ansi(
        "".join(terminal.paint(terminal.neutralise(text), style) for text, style in spans(cell))
    )


def _alignment(rule: str) -> Literal["left", "center", "right"]:
    return "left" if not rule.endswith(":") else "center" if rule.startswith(":") else "right"


def drawn(lines: Sequence[str], width: int) -> str | None:
    """None if these lines are no table, or one with too many columns to draw."""
    if len(lines) < 2:
        return None
    head, rules, *rows = map(_cells, lines)
    if len(head) != len(rules) or not all(map(_RULE.fullmatch, rules)):
        return None
    if max(map(len, (head, *rows))) * MIN_COLUMN_WIDTH > width or any(len(row) > len(head) for row in rows):
        return None
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title, rule in zip(head, rules, strict=True):
        table.add_column(_styled(title), justify=_alignment(rule), overflow="fold")
    for row in rows:
        table.add_row(*map(_styled, row))
    console = Console(width=width, force_terminal=True, color_system="standard")
    with console.capture() as captured:
        console.print(table)
    return captured.get()
