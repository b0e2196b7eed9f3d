"""Chats that the user has asked to keep: a JSON file each, which only their owner can read."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import platformdirs
from pydantic import TypeAdapter

from forerun.contracts.errors import PromptError
from forerun.text.tools import Turn
from forerun.util.files import owner_only, replacing
from forerun.util.reading import read_text

VERSION = 1
MAX_BYTES = 64 << 20


@dataclass(frozen=True, kw_only=True)
class SavedChat:
    model: str
    system: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    """What `/set` has changed."""
    turns: list[Turn]
    """The user's and the assistant's by turns, also those that no longer fit the context."""
    files: list[str] = field(default_factory=list)
    """What `/read` holds for the next message."""


_FORMAT = TypeAdapter(SavedChat)


def folder() -> Path:
    return platformdirs.user_data_path("forerun") / "chats"


def names() -> list[str]:
    return sorted(path.stem for path in folder().glob("*.json"))


def locate(name: str) -> Path:
    """A plain name is kept in Forerun's own folder. A path, or a name that ends in `.json`, is that file."""
    if Path(name).name != name or name.endswith(".json"):
        return Path(os.path.expanduser(name)).absolute()  # noqa: PTH111 (never raises)
    return folder() / f"{name}.json"


def write(path: Path, chat: SavedChat) -> None:
    record = {"version": VERSION, **_FORMAT.dump_python(chat, exclude_defaults=True)}
    data = json.dumps(record, indent=1).encode()
    if len(data) > MAX_BYTES:  # it could not be read again
        raise PromptError(f"the chat is larger than the limit of {MAX_BYTES >> 20} MiB")
    try:
        with replacing(Path(os.path.realpath(path))) as temporary, owner_only(temporary) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
    except OSError as problem:
        raise PromptError(f"cannot write {path}: {problem.strerror or problem}") from None


def read(path: Path) -> SavedChat:
    if path.parent == folder() and path.stem not in names():
        raise PromptError(
            f"there is no saved chat {path.stem!r:.60}; there are: {', '.join(names()) or 'none'}"
        )
    text = read_text(path, MAX_BYTES, PromptError)
    try:
        record = json.loads(text)
        version = record["version"]
        chat = _FORMAT.validate_python(record) if version == VERSION else None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise PromptError(f"{path} is damaged, or does not hold a chat") from None
    if chat is None:
        raise PromptError(f"{path} has version {version!r:.20}, but this Forerun reads version {VERSION}")
    if [turn.role for turn in chat.turns] != ["user", "assistant"] * (len(chat.turns) // 2):
        raise PromptError(f"{path} is damaged: its turns must be the user's and the assistant's by turns")
    return chat
