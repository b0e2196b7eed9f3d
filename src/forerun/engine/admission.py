"""Which requests hold pages, and which wait. The one that has held them longest always makes progress."""

import math
from collections import OrderedDict
from collections.abc import Callable, Mapping
from itertools import count, islice
from typing import NamedTuple

from forerun.cache.archive import Archive
from forerun.cache.pages import PagePool, Slot
from forerun.contracts.batch import PAGE
from forerun.engine.request import Request

LOOKAHEAD = 32
"""How many of the waiting requests may be passed over, so that a step's cost does not grow with the queue."""


class Batch(NamedTuple):
    """The running requests, in the order in which they started."""

    decoding: Mapping[Request, Slot]
    reading: Mapping[Request, Slot]
    """Those with known tokens to feed: a prompt's, or a reply's after a replay or a wait for pages."""
    waiting: int


class Admission:
    def __init__(
        self, pool: PagePool, sequences: int, chunk: int, on_leave: Callable[[Request], None]
    ) -> None:
        self.waiting: OrderedDict[Request, int | None] = OrderedDict()
        """With the tokens that each would have to feed, as they were when it was first considered."""
        self.running: dict[Request, Slot] = {}
        self.archive: Archive | None = None
        self._pool, self._sequences, self._chunk, self._on_leave = pool, sequences, chunk, on_leave
        self._numbers, self._steps = count(), 0
        self._stuck = False
        """Whether those that wait were refused pages, and no request has come or gone since."""

    @property
    def may_admit(self) -> bool:
        return (
            bool(self.waiting) and len(self.running) < self._sequences and not (self._stuck and self.running)
        )

    def add(self, request: Request) -> None:
        request.number, request.arrival_step = next(self._numbers), self._steps
        self.waiting[request] = None
        self._stuck = False

    def refresh(self) -> Batch:
        """Give every running request room for its tokens, then start waiting ones while there is room."""
        running = self.running
        self._steps += 1
        for request in list(running):
            while request in running and not self._pool.reserve(running[request], len(request.tokens)):
                self.suspend(next(reversed(running)))
        decoding: dict[Request, Slot] = {}
        reading: dict[Request, Slot] = {}
        for request, slot in running.items():
            (decoding if request.observed and self._unread(request) == 1 else reading)[request] = slot
        if self.may_admit:
            self._admit(reading)
            self._stuck = not reading
        return Batch(decoding, reading, len(self.waiting))

    def suspend(self, request: Request) -> None:
        """It waits again, first in line. Its cells stay cached if they can, and come out the same if not."""
        self.remove(request)
        self.waiting[request] = None
        self.waiting.move_to_end(request, last=False)

    def remove(self, request: Request) -> None:
        self._stuck = False
        if request in self.running:
            if self.archive:
                self.archive.forget(self.running[request])
            self._pool.close(self.running.pop(request), request.tokens)
            self._on_leave(request)
        else:
            self.waiting.pop(request, None)

    def _admit(self, reading: dict[Request, Slot]) -> None:
        """Start those that this step would read from. Any sooner, they would only hold pages idle."""
        refused = math.inf  # the fewest tokens for which there were no pages
        for request in list(islice(self.waiting, self._sequences + LOOKAHEAD)):
            if len(self.running) == self._sequences or self._rows_before(0, reading) >= self._chunk:
                return
            if any(self._can_reuse(request, other) for other in reading):
                continue
            is_next = all(request.number < other.number for other in reading)
            if not is_next and self._rows_before(self._to_feed(request), reading) >= self._chunk:
                continue
            if refused < math.inf and self._to_feed(request) + PAGE > refused:
                continue
            if slot := self._start(request):
                reading[request] = slot
            elif all(request.number < other.number for other in self.running):
                return  # it has waited out all that came before it, so none may pass it any more
            else:
                refused = self._to_feed(request)

    def _unread(self, request: Request) -> int:
        """Tokens without K/V: 1 while decoding."""
        return len(request.tokens) - self.running[request].length

    def _to_feed(self, request: Request) -> int:
        if (known := self.waiting[request]) is None:
            known = len(request.tokens)
            if known > self._chunk and not request.unscored:
                known -= self._pool.cached(request.tokens)
            self.waiting[request] = known
        return known

    def _rows_before(self, length: int, reading: Mapping[Request, Slot]) -> int:
        """The tokens that `prefill.py` would feed ahead of a new prompt of this length."""
        return sum(unread for unread in map(self._unread, reading) if unread <= max(length, self._chunk))

    def _can_reuse(self, request: Request, other: Request) -> bool:
        """Whether `other` is about to cache more of the request's prompt, and a page of it at least."""
        start = self.running[other].length // PAGE * PAGE
        end = max(PAGE, start + 1)
        ours, theirs = request.tokens, other.tokens
        if request.unscored or len(ours) <= end:
            return False
        return ours[start:end] == theirs[start:end] and ours[:start] == theirs[:start]

    def _start(self, request: Request) -> Slot | None:
        """None if there is no room. Rows that are still to be scored cannot come from a cache."""
        tokens = request.tokens
        reusable = tokens[: len(request.prompt_logprobs) + 1] if request.unscored else tokens
        slot = self._pool.open(reusable, request.marks)
        if slot is None:
            return None
        if not self._pool.reserve(slot, len(tokens)):
            self._pool.close(slot, tokens)
            return None
        if self.archive:
            self.archive.restore(slot, reusable)
        del self.waiting[request]
        self.running[request] = slot
        if not request.output and not request.stats.prefill_tokens:
            request.stats.cached_tokens = slot.length
        return slot
