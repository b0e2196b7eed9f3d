"""Reads prompts from files and stdin."""

import json
import struct
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from forerun.cli import terminal
from forerun.contracts.errors import PromptError, SettingsError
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
    skipped: tuple[str, ...] = ()
    """The line's other keys."""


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


def followed_by(prompt: str, path: Path, raw: bool) -> Entry:
    """The prompt and then a file's text, which may be empty: stdin often is, when nothing was piped."""
    text = _read(path)
    if raw:
        return Entry(prompt + text, _name(path) if text else "")
    return Entry(f"{prompt}\n\n{_trimmed(text)}", _name(path)) if text.strip() else Entry(prompt)


def stdin_is_terminal() -> bool:
    if not sys.stdin or not sys.stdin.isatty():
        return False
    if sys.platform == "win32":
        from forerun.util.windows import is_console

        return is_console(sys.stdin.fileno())
    return True


def stdin_has_data() -> bool:
    """Whether a pipe or file has bytes waiting. It neither reads them nor waits for them."""
    try:
        if not sys.stdin or sys.stdin.isatty():
            return False
        if sys.platform == "win32":
            from forerun.util.windows import waiting_bytes

            return waiting_bytes(sys.stdin.fileno()) > 0
        import fcntl
        import termios

        [waiting] = struct.unpack("i", fcntl.ioctl(sys.stdin, termios.FIONREAD, bytes(4)))
        return bool(waiting > 0)
    except OSError:  # such as /dev/null
        return False


def read_schema(value: str) -> dict[str, Any]:
    """A JSON schema, or the name of a file that holds one."""
    inline = value.lstrip().startswith("{")
    name = "--json-schema" if inline else value
    text = value if inline else read_text(Path(value), MAX_BYTES, SettingsError)
    try:
        schema = json.loads(text)
    except json.JSONDecodeError as problem:
        raise SettingsError(
            f"{name} is not JSON ({problem.msg}, line {problem.lineno}, column {problem.colno})"
        ) from None
    except (RecursionError, ValueError):
        raise SettingsError(f"{name} is nested too deeply, or has too long a number") from None
    if not isinstance(schema, dict):
        raise SettingsError(f'{name} must hold a JSON schema, such as {{"type": "object"}}')
    return schema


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
    skipped = tuple(key for key in record if key not in ("prompt", "messages", "family"))
    return Entry(prompts[0], place, str(record.get("family") or ""), skipped)


def read_prompts(path: Path) -> list[Entry]:
    """JSON Lines. Blank lines are skipped, and so are unknown keys, with a notice."""
    # Not splitlines(), which would also split at the U+2028 that a JSON string may hold.
    lines = (line.lstrip("\ufeff").strip() for line in _read(path).split("\n"))  # joined files keep marks
    entries = [_parse_line(line, f"{_name(path)}, line {n}") for n, line in enumerate(lines, 1) if line]
    if not entries:
        raise PromptError(f"{_name(path)} holds no prompts")
    if skipped := dict.fromkeys(key for entry in entries for key in entry.skipped):
        terminal.note(f"note: these keys in {_name(path)} are not used: {', '.join(map(repr, skipped)):.200}")
    return entries


def encode_entry(plan: "LoadPlan", entry: Entry) -> list[int]:
    from forerun.generation.prompts import encode_prompt

    try:
        return encode_prompt(plan.source, entry.prompt, plan.settings, plan.context)
    except PromptError as error:
        raise (PromptError(f"{entry.place}: {error}") if entry.place else error) from None
