"""Reads prompts from files and stdin."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from forerun.contracts.errors import PromptError
from forerun.util.reading import read_stream, read_text

if TYPE_CHECKING:
    from forerun.loading.plan import LoadPlan

MAX_BYTES = 64 << 20
STDIN = Path("-")


class Entry(NamedTuple):
    prompt: Any
    """Text, messages or token ids, still to be checked."""
    place: str = ""
    """The file and line, for error messages."""
    family: str = ""
    """What a benchmark groups it under."""


def _name(path: Path) -> str:
    return "stdin" if path == STDIN else str(path)


def _read(path: Path) -> str:
    if path != STDIN:
        return read_text(path, MAX_BYTES, PromptError)
    return read_stream(sys.stdin.buffer, "stdin", MAX_BYTES, PromptError) if sys.stdin else ""


def _trimmed(text: str) -> str:
    lines = text.split("\n")
    filled = [number for number, line in enumerate(lines) if line.strip()]
    return "\n".join(lines[filled[0] : filled[-1] + 1])


def read_prompt(path: Path, raw: bool) -> Entry:
    """A raw prompt is kept whole. A message loses the blank lines that editors and `echo` put around it."""
    text = _read(path)
    if not (text if raw else text.strip()):
        raise PromptError(f"{_name(path)} holds no prompt; give one with -p TEXT or --prompt-file FILE")
    return Entry(text if raw else _trimmed(text), _name(path))


def _parse_line(line: str, place: str) -> Entry:
    expected = 'each line must be an object such as {"prompt": "..."}'
    if line.startswith("["):
        raise PromptError(f"{place}: found a JSON array, but {expected}")
    try:
        record = json.loads(line, strict=False)  # a tab typed into a string is fine
    except json.JSONDecodeError as problem:
        raise PromptError(f"{place}: not JSON ({problem.msg}, column {problem.colno}); {expected}") from None
    except (RecursionError, ValueError):
        raise PromptError(f"{place}: the JSON is nested too deeply, or has too long a number") from None
    if not isinstance(record, dict):
        raise PromptError(f"{place}: {expected}")
    prompts = [record[key] for key in ("prompt", "messages") if key in record]
    if len(prompts) != 1:
        keys = ", ".join(map(repr, record)) or "none"
        raise PromptError(f'{place}: needs either "prompt" or "messages" (its keys: {keys:.200})')
    return Entry(prompts[0], place, str(record.get("family") or ""))


def read_prompts(path: Path) -> list[Entry]:
    """JSON Lines. Blank lines, and unknown keys, are skipped."""
    # Not splitlines(), which would also split at the U+2028 that a JSON string may hold.
    lines = (line.lstrip("\ufeff").strip() for line in _read(path).split("\n"))  # joined files keep marks
    entries = [_parse_line(line, f"{_name(path)}, line {n}") for n, line in enumerate(lines, 1) if line]
    if not entries:
        raise PromptError(f"{_name(path)} holds no prompts")
    return entries


def encode_entry(plan: "LoadPlan", entry: Entry) -> list[int]:
    from forerun.generation.prompts import encode_prompt

    try:
        return encode_prompt(plan.source, entry.prompt, plan.settings, plan.context)
    except PromptError as error:
        raise (PromptError(f"{entry.place}: {error}") if entry.place else error) from None
