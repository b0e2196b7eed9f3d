"""Spellings: markup as a model usually writes it, with the places where it may differ.

Any white space, or none, may stand for a space, a newline or `~`; for `~` the usual is none. `$name` is the
tool's name, and `$id` is an id that the model makes up. All else is literal.
"""

import re
from functools import cache
from typing import TypeAlias

Spellings: TypeAlias = tuple[str, ...]
"""Ways to write one thing, the usual one first. The reader takes the first that fits."""

NAME, ID = "$name", "$id"
SPACES = " \t\r\n"
MAX_SPACES = 40
"""In a row, inside markup. Without a limit, a weak model could write white space for ever."""
MAX_ID = 40

SPACE_PATTERN = rf"[ \t\r\n]{{0,{MAX_SPACES}}}"
ID_PATTERN = f"[A-Za-z0-9]{{1,{MAX_ID}}}"

_PIECE = re.compile(r"(\$name|\$id|[ \n~]+)")


@cache
def pieces(spelling: str) -> tuple[str, ...]:
    return tuple(filter(None, _PIECE.split(spelling)))


def is_space(piece: str) -> bool:
    return piece[0] in " \n~"


def trimmed(spelling: str) -> str:
    return spelling.lstrip(" \n~")


def usual(spelling: str, name: str = "") -> str:
    return spelling.replace("~", "").replace(NAME, name)


@cache
def pattern(spellings: Spellings) -> re.Pattern[str]:
    """Of spellings that have no name or id."""
    ways = (
        (SPACE_PATTERN if is_space(each) else re.escape(each) for each in pieces(way)) for way in spellings
    )
    return re.compile("|".join(map("".join, ways)))
