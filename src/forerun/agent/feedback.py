"""What a model is told so that it can put a mistake right."""

import ast
import difflib
import json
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


def nearest_passage(text: str, passage: str) -> str:
    """The lines of `text` that `passage` was probably meant to be, or nothing."""
    lines, wanted = text.splitlines()[:MAX_SEARCHED_LINES], passage.strip().splitlines() or [""]
    starts = [line.strip()[:MAX_LINE_CHARACTERS] for line in lines]
    for match in difflib.get_close_matches(wanted[0][:MAX_LINE_CHARACTERS], set(starts), 1):
        first = starts.index(match)
        return "\n".join(lines[first : first + len(wanted)])
    return ""
