"""The prefix cache on disk: a file for each full page, named by a hash of the tokens up to its end."""

import hashlib
import logging
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path

from forerun.cache.files import MAGIC, CacheFiles
from forerun.cache.pages import Slot
from forerun.cache.recurrent import RecurrentPool
from forerun.contracts.batch import PAGE
from forerun.engine.runner import Runner, Span

_log = logging.getLogger(__name__)


def _digest(before: str, tokens: Sequence[int]) -> str:
    return hashlib.sha256(before.encode() + array("i", tokens).tobytes()).hexdigest()[:40]


def _probe(runner: Runner) -> tuple[bytes, bytes]:
    """The page and any recurrent state that some fixed tokens make, which differ if the arithmetic does."""
    tokens = [token % runner.vocab_size for token in range(min(PAGE, runner.context))]
    slot = runner.pool.open(tokens)
    assert slot
    runner.run([Span(slot, tokens)])
    page, state = runner.cache.read_page(slot, 0), runner.state.read_recurrent(0) if runner.rollback else b""
    runner.pool.close(slot, tokens)
    assert page is not None
    return page, state


def open_archive(runner: Runner, folder: Path, budget: int, weights: str) -> "Archive":
    """Before the runner has fed anything. `weights` differs whenever the model's weights may."""
    return (SnapshotArchive if runner.rollback else Archive)(
        runner, CacheFiles(folder, budget, weights), weights
    )


class Archive:
    def __init__(self, runner: Runner, files: CacheFiles, weights: str) -> None:
        page, state = _probe(runner)
        self._runner, self._files = runner, files
        self._page_bytes, self._state_bytes = len(page), len(state)
        self._root = hashlib.sha256(MAGIC + weights.encode(errors="replace") + page + state).hexdigest()
        self._capacity = files.room_for(len(page), beside=len(page) + len(state) if state else 0)
        self._chains: dict[Slot, list[str]] = {}  # the names of the pages that need no saving
        if not self._capacity:
            _log.warning("--kv-disk-space-mb is too small to keep anything of this model")

    def restore(self, slot: Slot, tokens: Sequence[int]) -> None:
        """Extend a slot that has just been opened with what the disk has. The last token is left to feed."""
        chain = self._chain(tokens, len(tokens) - 1)
        for count in self._load(slot, chain):
            self._runner.pool.commit(slot, tokens, count * PAGE)
        self._files.touch(chain[: len(slot.shared)][::-1])

    def save(self, slot: Slot, tokens: Sequence[int]) -> None:
        """Offer the slot's full pages. Of a conversation larger than the budget, the start is kept."""
        chain = self._chains.setdefault(slot, [])
        while len(chain) < min(len(slot.shared), self._capacity) and not self._files.busy:
            self._extend(chain, tokens)
            if not self._files.has(chain[-1]):
                if (page := self._runner.cache.read_page(slot, len(chain) - 1)) is None:
                    chain.pop()
                    return
                self._files.write(chain[-1], page)

    def forget(self, slot: Slot) -> None:
        """A page is no use without those before it, so they must outlast it."""
        self._files.touch(self._chains.pop(slot, [])[::-1])

    def close(self) -> None:
        """Wait for what is still to be written."""
        self._files.close()

    def _extend(self, chain: list[str], tokens: Sequence[int]) -> None:
        own = tokens[len(chain) * PAGE : (len(chain) + 1) * PAGE]
        chain.append(_digest(chain[-1] if chain else self._root, own) + ".kv")

    def _chain(self, tokens: Sequence[int], length: int) -> list[str]:
        """The names of the full pages below `length`."""
        chain: list[str] = []
        for _ in range(length // PAGE):
            self._extend(chain, tokens)
        return chain

    def _load(self, slot: Slot, chain: Sequence[str]) -> Iterator[int]:
        """Fill the slot's own pages, without committing them. After each, yields how many it then has."""
        for index in range(len(slot.shared), len(chain)):
            page = self._files.read(chain[index], self._page_bytes)
            if page is None:
                return
            self._runner.cache.write_page(slot, index, page)
            yield index + 1


class SnapshotArchive(Archive):
    """With recurrent layers, pages count only as far as a snapshot. Its file, whose name ends in its length,
    holds the page in which it falls, and then the state."""

    def __init__(self, runner: Runner, files: CacheFiles, weights: str) -> None:
        super().__init__(runner, files, weights)
        assert isinstance(runner.pool, RecurrentPool)
        self._pool = runner.pool
        self._lengths = {int(name[41:-3]) for name in files.found if "-" in name}

    def restore(self, slot: Slot, tokens: Sequence[int]) -> None:
        chain, state = self._chain(tokens, len(tokens) - 1), self._runner.state
        named = {n: self._name(chain, tokens, n) for n in sorted(self._lengths) if n < len(tokens)}
        lengths = [length for length, name in named.items() if self._files.has(name)]
        if not lengths:
            return
        needed = chain[: lengths[-1] // PAGE]
        count = max(self._load(slot, needed), default=min(len(slot.shared), len(needed)))
        for length in (each for each in reversed(lengths) if each > slot.length and each // PAGE <= count):
            if data := self._files.read(named[length], self._page_bytes + self._state_bytes):
                state.write_page(slot.pages[length // PAGE], data[: self._page_bytes])
                state.write_recurrent(self._pool.adopt(slot, length), data[self._page_bytes :])
                self._pool.commit(slot, tokens, length)
                break
        # The first is the system prompt's, and the last is the conversation's. Those between may go.
        self._files.touch([named[lengths[-1]], named[lengths[0]], *chain[:count][::-1]])

    def save(self, slot: Slot, tokens: Sequence[int]) -> None:
        """Also the snapshot that the slot has just left in its prompt, if it has."""
        super().save(slot, tokens)
        length, snapshots = slot.length, self._pool.snapshots
        if length // PAGE > self._capacity or not self._capacity or length not in map(len, snapshots):
            return
        number = snapshots.get(tuple(tokens[:length]))
        name = self._name(self._chain(tokens, length), tokens, length)
        if number is not None and not self._files.busy and not self._files.has(name):
            state = self._runner.state
            self._files.touch(self._chains[slot][::-1])  # or making room for it might take them
            self._files.write(
                name, state.read_page(slot.pages[length // PAGE]) + state.read_recurrent(number)
            )
            self._lengths.add(length)

    def _name(self, chain: Sequence[str], tokens: Sequence[int], length: int) -> str:
        full = length // PAGE
        return f"{_digest(chain[full - 1] if full else self._root, tokens[full * PAGE : length])}-{length}.kv"
