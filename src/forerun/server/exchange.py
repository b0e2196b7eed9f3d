"""Carries a request's answers from the engine's thread to its client."""

import asyncio
import contextlib
import time
from collections import deque

from forerun.server.apis.adapter import Adapter
from forerun.server.visit import Visit

HEARTBEAT_SECONDS = 10.0


class Exchange:
    def __init__(self, adapter: Adapter, visit: Visit, at_once: int) -> None:
        """Only `at_once` answers are with the engine at a time, so that other requests get their turns."""
        self._adapter, self._visit, self._at_once = adapter, visit, at_once
        self._waiting = deque(range(len(adapter.answers)))
        self._running: list[int] = []
        self._loop = asyncio.get_running_loop()
        self._news = asyncio.Event()
        self.first_output: float | None = None
        """Seconds from the request's arrival until its first text was ready."""

    async def run(self) -> None:
        """Until all answers have ended. It sends a stream, but not a whole reply."""
        adapter, visit = self._adapter, self._visit
        visit.check_present()
        visit.left.add_done_callback(lambda _: self._news.set())
        try:
            self._start_more()
            if adapter.streamed:
                await visit.start_stream(adapter.media_type, adapter.failure)
                await visit.write(adapter.opening())
            while self._running:
                await self._relay()
            if adapter.streamed:
                await visit.write(adapter.closing(), last=True)
        finally:
            for index in self._running:
                adapter.answers[index].cancel()

    def _wake(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._news.set)

    def _start_more(self) -> None:
        while self._waiting and len(self._running) < self._at_once:
            self._running.append(index := self._waiting.popleft())
            self._adapter.answers[index].start(self._wake)

    async def _relay(self) -> None:
        adapter, visit = self._adapter, self._visit
        beat = visit.written + HEARTBEAT_SECONDS
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(beat - time.monotonic() if adapter.streamed else None):
                await self._news.wait()
        self._news.clear()
        visit.check_present()
        events: list[str] = []
        for index in self._running:
            update = adapter.answers[index].poll()
            if update.deltas and self.first_output is None:
                self.first_output = time.monotonic() - visit.arrived
            if adapter.streamed:
                events += adapter.progress(update, index)
        self._running = [index for index in self._running if not adapter.answers[index].completion]
        self._start_more()
        if adapter.streamed and self._running and not events and time.monotonic() >= beat:
            events.append(adapter.heartbeat())
        await visit.write(events)
