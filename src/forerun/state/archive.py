"""The prefix cache on disk: a file for each full page, named by a hash of the tokens up to its end.

Any of it can be recomputed, so a file that is missing, damaged or unwritable only costs time.
"""

import contextlib
import errno
import hashlib
import logging
import os
import re
import struct
import time
from array import array
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

from forerun.core.batch import PAGE
from forerun.core.errors import SettingsError
from forerun.core.files import owner_only, replacing
from forerun.state.pages import Slot
from forerun.state.runner import Runner, Span

MAGIC = b"forerun page 1\n\0"
"""A file is this, the 128-bit XXH3 of its name and its page, and the page."""

BACKLOG_BYTES = 256 << 20
"""Of pages that wait to be written. Later ones are offered again after the next step."""

_HEADER = struct.Struct("16s16s")
_NAME = re.compile(r"[0-9a-f]{40}\.kv")
_ABANDONED = re.compile(rf"\.{_NAME.pattern}\.[0-9a-f]+\.part")

_log = logging.getLogger(__name__)


def _header(name: str, page: bytes) -> bytes:
    checksum = xxhash.xxh3_128(name.encode())
    checksum.update(page)
    return _HEADER.pack(MAGIC, checksum.digest())


class PageFiles:
    """A folder within a budget. The caller reads; one thread of its own writes and deletes."""

    def __init__(self, folder: Path, budget: int, page_bytes: int) -> None:
        self._folder, self._budget, self._file_bytes = folder, budget, _HEADER.size + page_bytes
        self.capacity = budget // self._file_bytes
        self._sizes: dict[str, int] = {}  # least recently used first
        self._total = 0
        self._waiting: set[str] = set()
        self._warned = False
        self._writer = ThreadPoolExecutor(1, "forerun-archive")
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            self._survey()
        except OSError as problem:
            if problem.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise SettingsError(f"cannot use {folder} for the prefix cache: {problem.strerror}") from None
            self._warn(problem)
        if not self.capacity:
            _log.warning("--kv-disk-space-mb is too small for one page of %d KiB", page_bytes >> 10)

    @property
    def busy(self) -> bool:
        return len(self._waiting) * self._file_bytes >= BACKLOG_BYTES

    def has(self, name: str) -> bool:
        return name in self._waiting or os.path.exists(self._folder / name)  # noqa: PTH110 (never raises)

    def read(self, name: str) -> bytes | None:
        try:
            with (self._folder / name).open("rb") as file:
                header, page = file.read(_HEADER.size), file.read(self._file_bytes)
            if len(header) + len(page) == self._file_bytes and header == _header(name, page):
                return page
            (self._folder / name).unlink()  # so that it is written again
        except OSError:
            pass
        return None

    def write(self, name: str, page: bytes) -> None:
        self._waiting.add(name)
        with contextlib.suppress(RuntimeError):  # Python is exiting
            self._writer.submit(self._write, name, page)

    def touch(self, names: Sequence[str]) -> None:
        """Mark as used, the last one most recently."""
        with contextlib.suppress(RuntimeError):
            self._writer.submit(self._touch, names)

    def close(self) -> None:
        self._writer.shutdown()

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

    def _write(self, name: str, page: bytes) -> None:
        self._total -= self._sizes.pop(name, 0)
        self._shrink(self._budget - self._file_bytes)
        try:
            with replacing(self._folder / name) as temporary, owner_only(temporary) as file:
                file.write(_header(name, page))
                file.write(page)
        except OSError as problem:
            self._warn(problem)
        else:
            self._sizes[name] = self._file_bytes
            self._total += self._file_bytes
        finally:
            self._waiting.discard(name)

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


def _probe(runner: Runner) -> bytes:
    """The page that some fixed tokens make. It differs wherever the arithmetic or the layout does."""
    tokens = [token % runner.vocab_size for token in range(min(PAGE, runner.context))]
    slot = runner.pool.open(tokens)
    assert slot
    runner.run([Span(slot, tokens)])
    page = runner.state.read_page(slot.pages[0])
    runner.pool.close(slot, tokens)
    return page


class Archive:
    """Made before the runner has fed anything. `weights` differs whenever the model's weights may."""

    def __init__(self, runner: Runner, folder: Path, budget: int, weights: str) -> None:
        probe = _probe(runner)
        self._runner = runner
        self._root = hashlib.sha256(MAGIC + weights.encode(errors="replace") + probe).hexdigest()
        self._files = PageFiles(folder, budget, len(probe))
        self._chains: dict[Slot, list[str]] = {}  # the names of the pages that need no saving

    def restore(self, slot: Slot, tokens: Sequence[int]) -> None:
        """Extend a slot that has just been opened with what the disk has. The last token is left to feed."""
        chain: list[str] = []
        for index in range((len(tokens) - 1) // PAGE):
            chain.append(self._next_name(chain, tokens))
            if index >= len(slot.shared):
                page = self._files.read(chain[-1])
                if page is None:
                    break
                self._runner.state.write_page(slot.pages[index], page)
                self._runner.pool.commit(slot, tokens, (index + 1) * PAGE)
        self._files.touch(chain[::-1])

    def save(self, slot: Slot, tokens: Sequence[int]) -> None:
        """Offer the slot's full pages. Of a conversation larger than the budget, the start is kept."""
        chain = self._chains.setdefault(slot, [])
        while len(chain) < min(len(slot.shared), self._files.capacity) and not self._files.busy:
            name = self._next_name(chain, tokens)
            if not self._files.has(name):
                self._files.write(name, self._runner.state.read_page(slot.pages[len(chain)]))
            chain.append(name)

    def forget(self, slot: Slot) -> None:
        """A page is no use without those before it, so they must outlast it."""
        self._files.touch(self._chains.pop(slot, [])[::-1])

    def close(self) -> None:
        """Wait for the pages that are still to be written."""
        self._files.close()

    def _next_name(self, chain: Sequence[str], tokens: Sequence[int]) -> str:
        own = array("i", tokens[len(chain) * PAGE : (len(chain) + 1) * PAGE])
        before = chain[-1] if chain else self._root
        return hashlib.sha256(before.encode() + own.tobytes()).hexdigest()[:40] + ".kv"
