"""A folder of checksummed files within a size budget.

Any of it can be recomputed, so a file that is missing, damaged or unwritable only costs time.
"""

import contextlib
import errno
import logging
import os
import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from forerun.contracts.errors import SettingsError
from forerun.util import checksummed
from forerun.util.checksummed import HEADER_BYTES
from forerun.weights.model_cache import ModelCache
from forerun.weights.stored import FileVersion

MAGIC = b"forerun page 1\n\0"

BACKLOG_BYTES = 256 << 20
"""Of data that waits to be written, beyond which no more should be offered."""

_NAME = re.compile(r"[0-9a-f]{40}(-[0-9]{1,10})?\.kv")
_ABANDONED = re.compile(rf"\.{_NAME.pattern}\.[0-9a-f]+\.part")

_log = logging.getLogger(__name__)


class CacheFiles:
    """The caller reads; one thread of its own writes and deletes."""

    def __init__(self, folder: Path, budget: int, weights: str = "") -> None:
        """`weights` starts with a tensor's origin. The files are named so that they go with its model."""
        self._folder, self._budget = folder, budget
        self._sizes: dict[str, int] = {}  # least recently used first
        self._total = 0
        self._waiting: dict[str, int] = {}
        self._warned = False
        self._writer = ThreadPoolExecutor(1, "forerun-archive")
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            self._survey()
        except OSError as problem:
            if problem.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise SettingsError(f"cannot use {folder} for the prefix cache: {problem.strerror}") from None
            self._warn(problem)
        self._prefix = ""
        if version := FileVersion.of(weights):
            model = ModelCache(version.path)
            model.note_pages(folder)
            self._prefix = model.page_prefix
        self.found = list(self._sizes)
        """The names that were there at the start."""

    def room_for(self, size: int, beside: int = 0) -> int:
        """How many files with `size` bytes fit, beside one with `beside` bytes."""
        return max(0, self._budget - (beside and HEADER_BYTES + beside)) // (HEADER_BYTES + size)

    @property
    def busy(self) -> bool:
        return sum(self._waiting.copy().values()) >= BACKLOG_BYTES

    def has(self, name: str) -> bool:
        name = self._own(name)
        return name in self._waiting or os.path.exists(self._folder / name)  # noqa: PTH110 (never raises)

    def read(self, name: str, size: int) -> bytes | None:
        name = self._own(name)
        data = checksummed.load(self._folder / name, size, MAGIC)
        if data is not None and len(data) == size:
            return data
        if name not in self._waiting:
            with contextlib.suppress(OSError):
                (self._folder / name).unlink()  # so that it is written again
        return None

    def write(self, name: str, data: bytes) -> None:
        name = self._own(name)
        self._waiting[name] = len(data)
        with contextlib.suppress(RuntimeError):  # Python is exiting
            self._writer.submit(self._write, name, data)

    def touch(self, names: Sequence[str]) -> None:
        """Mark as used, the last one most recently."""
        with contextlib.suppress(RuntimeError):
            self._writer.submit(self._touch, [*map(self._own, names)])

    def close(self) -> None:
        self._writer.shutdown()

    def _own(self, name: str) -> str:
        return self._prefix + name[len(self._prefix) :]

    def _survey(self) -> None:
        """Only files with our kind of name are counted, or ever deleted."""
        found = []
        for path in self._folder.iterdir():
            with contextlib.suppress(OSError):
                if _ABANDONED.fullmatch(path.name):
                    path.unlink()
                elif _NAME.fullmatch(path.name):
                    status = path.stat()
                    found.append((status.st_mtime_ns, path.name, status.st_size))
        self._sizes = {name: size for _, name, size in sorted(found)}
        self._total = sum(self._sizes.values())
        self._shrink(self._budget)

    def _shrink(self, size: int) -> None:
        while self._sizes and self._total > size:
            oldest = next(iter(self._sizes))
            self._total -= self._sizes.pop(oldest)
            with contextlib.suppress(OSError):
                (self._folder / oldest).unlink()

    def _write(self, name: str, data: bytes) -> None:
        self._total -= self._sizes.pop(name, 0)
        size = HEADER_BYTES + len(data)
        self._shrink(self._budget - size)
        try:
            checksummed.save(self._folder / name, data, MAGIC, private=True)
        except OSError as problem:
            self._warn(problem)
        else:
            self._sizes[name] = size
            self._total += size
        finally:
            self._waiting.pop(name, None)

    def _touch(self, names: Sequence[str]) -> None:
        now = time.time_ns()
        for place, name in enumerate(names):
            if name in self._sizes:
                self._sizes[name] = self._sizes.pop(name)
                with contextlib.suppress(OSError):
                    os.utime(self._folder / name, ns=(now + 1000 * place,) * 2)

    def _warn(self, problem: OSError) -> None:
        if not self._warned:
            self._warned = True
            _log.warning("cannot write to %s (%s); replies are not affected", self._folder, problem.strerror)
