"""Which requests hold pages, and which wait. The oldest request always makes progress."""

from collections import deque
from collections.abc import Callable

from forerun.cache.archive import Archive
from forerun.cache.pages import PagePool, Slot
from forerun.engine.request import Request


class Admission:
    def __init__(self, pool: PagePool, sequences: int, on_leave: Callable[[Request], None]) -> None:
        self.waiting: deque[Request] = deque()
        self.running: dict[Request, Slot] = {}  # oldest first
        self.archive: Archive | None = None
        self._pool, self._sequences, self._on_leave = pool, sequences, on_leave

    def unfed(self, request: Request) -> int:
        """Tokens without K/V: 1 while decoding, more during prefill or before a replay."""
        return len(request.tokens) - self.running[request].length

    def refresh(self, chunk: int) -> None:
        """Give every running request room for its tokens, then start waiting ones while there is room."""
        for request in list(self.running):
            while request in self.running and not self._pool.reserve(
                self.running[request], len(request.tokens)
            ):
                self.suspend(next(reversed(self.running)))
        # A request starts only when its prefill can, so that it finds what the ones before it have cached.
        while (
            self.waiting
            and len(self.running) < self._sequences
            and sum(map(self.unfed, self.running)) < chunk + len(self.running)
        ):
            request = self.waiting[0]
            slot = self._pool.open(request.tokens, request.marks)
            if slot is None:
                break
            if self.archive:
                self.archive.restore(slot, request.tokens)
            self.running[self.waiting.popleft()] = slot
            if not request.output and not request.stats.prefill_tokens:
                request.stats.cached_tokens = slot.length

    def suspend(self, request: Request) -> None:
        """It waits again, first in line. Its cells stay cached if they can, and come out the same if not."""
        self.remove(request)
        self.waiting.appendleft(request)

    def remove(self, request: Request) -> None:
        if request in self.running:
            if self.archive:
                self.archive.forget(self.running[request])
            self._pool.close(self.running.pop(request), request.tokens)
            self._on_leave(request)
        elif request in self.waiting:
            self.waiting.remove(request)
