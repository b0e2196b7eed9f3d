"""Conversations on disk: a JSON file each, which only their owner can read."""

import json
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any

import platformdirs
from filelock import FileLock
from pydantic import TypeAdapter

from forerun.contracts.errors import PromptError
from forerun.text.tools import Turn, parse_json
from forerun.util.files import owner_only, replacing
from forerun.util.reading import read_text

VERSION = 1
MAX_BYTES = 64 << 20

_TURNS = TypeAdapter(list[Turn])


def _folder() -> Path:
    return platformdirs.user_state_path("forerun") / "conversations"


def _new_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


@dataclass
class Conversation:
    workspace: Path
    turns: list[Turn] = field(default_factory=list)
    """All of them, also those that no longer fit the context."""
    id: str = field(default_factory=_new_id)
    _stored: str | None = field(default=None, repr=False, compare=False)
    """The file's text, as it was last read or written here."""

    @property
    def title(self) -> str:
        """The first task. The files that it names come before it."""
        opening = list(takewhile(lambda turn: turn.role != "assistant", self.turns))
        return " ".join(opening[-1].text.split())[:60] if opening else ""

    def save(self) -> None:
        """If another process has gone on with this conversation meanwhile, this one takes a new id."""
        turns = _TURNS.dump_python(self.turns, exclude_defaults=True)
        record = {"version": VERSION, "workspace": str(self.workspace), "turns": turns}
        text = json.dumps(record, indent=1)
        if len(text) > MAX_BYTES:  # it could not be read again
            raise OSError(f"it has grown beyond the limit of {MAX_BYTES >> 20} MiB")
        _folder().mkdir(0o700, parents=True, exist_ok=True)
        with FileLock(_folder() / ".lock", mode=0o600):
            while self._is_taken():
                self.id = _new_id()
            with replacing(self._path) as temporary, owner_only(temporary) as file:
                file.write(text.encode())
        self._stored = text

    @property
    def _path(self) -> Path:
        return _folder() / f"{self.id}.json"

    def _is_taken(self) -> bool:
        """Whether the file of this id holds something that was not read or written here."""
        try:
            return self._path.exists() and read_text(self._path, MAX_BYTES, PromptError) != self._stored
        except PromptError:
            return True

    @classmethod
    def load(cls, id: str) -> "Conversation":
        path = next((path for path in _folder().glob("*.json") if path.stem == id), None)
        if path is None:
            raise PromptError(f"there is no conversation {id!r:.60}; --list shows them")
        return cls._read(path)

    @classmethod
    def saved(cls, workspace: Path) -> Iterator["Conversation"]:
        """The readable ones of a workspace, the latest first."""
        for path in sorted(_folder().glob("*.json"), key=lambda path: path.lstat().st_mtime_ns, reverse=True):
            with suppress(PromptError):
                if (conversation := cls._read(path)).workspace == workspace:
                    yield conversation

    @classmethod
    def _read(cls, path: Path) -> "Conversation":
        text = read_text(path, MAX_BYTES, PromptError)
        try:
            record: Any = parse_json(text)
            if (version := record["version"]) == VERSION:
                turns = _TURNS.validate_python(record["turns"])
                return cls(Path(record["workspace"]), turns, path.stem, text)
        except (ValueError, KeyError, TypeError):
            raise PromptError(f"{path} is damaged: it does not hold a conversation") from None
        raise PromptError(f"{path} has version {version!r:.20}, but this Forerun reads version {VERSION}")
