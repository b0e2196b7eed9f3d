"""What `--record` keeps: a JSON file for each conversation, which only its owner can read."""

import json
import logging
import operator
import os
import secrets
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from forerun.contracts.errors import PromptError, SettingsError
from forerun.text import Tokenizer
from forerun.util.files import owner_only, replacing
from forerun.util.reading import read_text

VERSION = 1
PATTERN = "*.conversation.json"
MAX_BYTES = 64 << 20
"""Of one file."""

REMEMBERED = 256  # conversations that a later request may go on from
RECOUNT_SECONDS = 10  # other processes may write to the folder too, and its owner may delete from it

_log = logging.getLogger(__name__)


class Recorded(NamedTuple):
    tokens: list[int]
    replies: list[tuple[int, int]]
    """Where each of the model's own replies starts and stops."""
    text: str
    """What the tokens spell, control tokens included."""


class _Kept(NamedTuple):
    path: Path
    replies: list[tuple[int, int]]
    nbytes: int


class Recorder:
    """It writes on a thread of its own. Whatever goes wrong there costs a notice, and never a reply."""

    def __init__(self, folder: Path, limit: int, model: str, tokenizer: Tokenizer) -> None:
        """It adds nothing that would take the folder's recordings beyond `limit` bytes."""
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as problem:
            raise SettingsError(f"--record cannot use the folder {folder}: {problem.strerror}") from None
        if not os.access(folder, os.W_OK):
            raise SettingsError(f"--record cannot write to the folder {folder}")
        self._folder, self._limit, self._model, self._tokenizer = folder.absolute(), limit, model, tokenizer
        self._kept: dict[tuple[int, int], _Kept] = {}  # by the count of tokens, and their hash
        self._used, self._counted_at = 0, -np.inf
        self._notice: str | None = None
        self._writer = ThreadPoolExecutor(1, "forerun-record")

    def add(self, prompt: Sequence[int], reply: Sequence[int]) -> None:
        if not reply:
            return
        try:
            self._writer.submit(self._try_to_write, [*prompt, *reply], len(prompt))
        except RuntimeError:  # Python is exiting, and starts no more work on threads
            self._try_to_write([*prompt, *reply], len(prompt))

    def close(self) -> None:
        self._writer.shutdown()

    def _try_to_write(self, tokens: list[int], start: int) -> None:
        try:
            notice = self._write(tokens, start)
        except OSError as problem:
            notice = f"cannot write to {self._folder}: {problem.strerror or problem}"
        if notice and notice != self._notice:
            self._notice = notice
            _log.warning("conversations are not being recorded: %s", notice)

    def _write(self, tokens: list[int], start: int) -> str | None:
        """It replaces a recorded conversation that it goes on from. Returns why it was not kept."""
        ids = np.array(tokens, np.int32)
        earlier = max(
            (key for key in self._kept if key[0] <= start and key == _key(ids[: key[0]])), default=None
        )
        name = PATTERN.replace("*", f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}")
        path, replies, nbytes = self._kept[earlier] if earlier else _Kept(self._folder / name, [], 0)
        replies = [*replies, (start, len(tokens))]
        text = self._tokenizer.decode(tokens, controls=True)
        record = {
            "version": VERSION,
            "model": self._model,
            "text": text,
            "replies": replies,
            "tokens": tokens,
        }
        data = json.dumps(record, ensure_ascii=False, separators=(",", ":")).encode() + b"\n"
        if len(data) > MAX_BYTES:
            return f"one is larger than the limit of {MAX_BYTES >> 20} MiB"
        if self._folder_bytes() + len(data) - nbytes > self._limit:
            return f"{self._folder} has reached its limit of {self._limit >> 20} MiB; raise --record-space-mb"
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        with replacing(path) as temporary, owner_only(temporary) as file:
            file.write(data)
        self._used += len(data) - nbytes
        if earlier or len(self._kept) == REMEMBERED:
            del self._kept[earlier or next(iter(self._kept))]
        self._kept[_key(ids)] = _Kept(path, replies, len(data))
        return None

    def _folder_bytes(self) -> int:
        if time.monotonic() > self._counted_at + RECOUNT_SECONDS:
            self._used, self._counted_at = 0, time.monotonic()
            for path in self._folder.glob(PATTERN):
                with suppress(OSError):
                    self._used += path.stat().st_size
        return self._used


def _key(ids: np.ndarray) -> tuple[int, int]:
    return len(ids), xxhash.xxh3_64_intdigest(ids.data)


def read_recorded(path: Path) -> Recorded:
    damaged = PromptError(f"{path} is not a conversation that --record wrote")
    stored = read_text(path, MAX_BYTES, PromptError)
    try:
        record = json.loads(stored)
        version = operator.index(record["version"])
    except (ValueError, KeyError, TypeError, RecursionError):
        raise damaged from None
    if version != VERSION:
        raise PromptError(f"{path} has format {version}, and this Forerun reads {VERSION}")
    try:
        tokens, replies, text = [*record["tokens"]], [(a, b) for a, b in record["replies"]], record["text"]
    except (ValueError, KeyError, TypeError):
        raise damaged from None
    bounds = [0, *(bound for reply in replies for bound in reply), len(tokens)]
    whole = all(type(number) is int and 0 <= number < 2**31 for number in (*tokens, *bounds))
    if not (whole and replies and bounds == sorted(bounds) and isinstance(text, str)):
        raise damaged
    return Recorded(tokens, replies, text)
