"""What a model is told so that it can put a mistake right."""

import ast
import difflib
import json
import re
import tomllib
import warnings
from collections.abc import Callable
from pathlib import PurePath

MAX_SEARCHED_LINES = 5_000
MAX_LINE_CHARACTERS = 200

_PARSERS: dict[str, Callable[[str], object]] = {".py": ast.parse, ".json": json.loads, ".toml": tomllib.loads}


def syntax_error(name: str, text: str) -> str:
    """Empty if the text parses, or is in a language that is not checked."""
    parse = _PARSERS.get(PurePath(name).suffix.lower())
    try:
        with warnings.catch_warnings(action="ignore"):
            if parse:
                parse(text.lstrip("\ufeff"))
    except SyntaxError as problem:
        return f"{problem.msg}, in line {problem.lineno}"
    except ValueError as problem:
        return str(problem)
    except (RecursionError, MemoryError):  # too deep for the parser, which is no verdict
        pass
    return ""


def changed_lines(diff: str, limit: int) -> str:
    """The new side of a unified diff, or nothing if that is longer than `limit`."""
    lines = ("..." if line[:1] == "@" else line[1:] for line in diff.split("\n")[3:-1] if line[:1] in " +@")
    text = "\n".join(lines)
    return text if len(text) <= limit else ""


def nearest_passage(text: str, passage: str) -> str:
    """The lines of `text` that `passage` was probably meant to be, or nothing."""
    lines, wanted = text.splitlines()[:MAX_SEARCHED_LINES], passage.strip().splitlines() or [""]
    searched, respaced = "\n".join(lines), r"\s+".join(map(re.escape, passage.split()))
    if respaced and (found := re.search(respaced, searched)):
        return "\n".join(
            lines[searched.count("\n", 0, found.start()) : searched.count("\n", 0, found.end()) + 1]
        )
    starts = [line.strip()[:MAX_LINE_CHARACTERS] for line in lines]
    for match in difflib.get_close_matches(wanted[0][:MAX_LINE_CHARACTERS], set(starts), 1):
        first = starts.index(match)
        return "\n".join(lines[first : first + len(wanted)])
    return ""
