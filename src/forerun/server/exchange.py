"""Carries one answer from the engine's thread to a client, for as long as the client is there."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterable

from starlette.types import Receive, Scope, Send

from forerun.server.adapter import Adapter
from forerun.server.errors import Json, RefusalError

HEARTBEAT_SECONDS = 10.0
STALL_SECONDS = 120
"""A client that reads nothing for this long loses its place."""

EVENT_STREAM = "text/event-stream; charset=utf-8"
_STREAM_HEADERS = [
    (b"content-type", EVENT_STREAM.encode()),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

_log = logging.getLogger(__name__)


def refusal_for(error: Exception) -> RefusalError:
    """Logs what is not the client's fault."""
    refusal = RefusalError.of(error)
    if refusal.status >= 500:
        _log.error("%s", refusal.message)
    return refusal


class Exchange:
    def __init__(self, adapter: Adapter, scope: Scope, receive: Receive, send: Send) -> None:
        self._adapter, self._scope, self._receive, self._send = adapter, scope, receive, send
        self._news = asyncio.Event()
        self._written = time.monotonic()
        self.first_output: float | None = None
        """When the reply's first text was ready."""

    async def run(self) -> int:
        """Returns the status to count: 499, as proxies have it, if the client left first."""
        loop, answer = asyncio.get_running_loop(), self._adapter.answer

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._news.set)

        answer.start(wake)
        left = asyncio.create_task(self._disconnection())
        left.add_done_callback(lambda _: self._news.set())
        try:
            return await self._relay(left)
        except TimeoutError:
            return 499
        except asyncio.CancelledError:
            return await self._fail(RefusalError("the server is shutting down", 503))
        except Exception as error:
            return await self._fail(refusal_for(error))
        finally:
            left.cancel()
            if answer.completion is None:
                answer.cancel()

    async def _disconnection(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass

    async def _relay(self, left: asyncio.Task[None]) -> int:
        adapter, answer = self._adapter, self._adapter.answer
        if adapter.streamed:
            await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            await self._write(adapter.opening())
        while answer.completion is None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._written + HEARTBEAT_SECONDS - time.monotonic()):
                    await self._news.wait()
            self._news.clear()
            if left.done():
                return 499
            update = answer.poll()
            if update.deltas and self.first_output is None:
                self.first_output = time.monotonic()
            if adapter.streamed:
                await self._write(adapter.progress(update))
            if time.monotonic() >= self._written + HEARTBEAT_SECONDS:
                self._written = time.monotonic()
                await self._write([adapter.heartbeat()] if adapter.streamed else ())
        if adapter.streamed:
            await self._write(adapter.closing(), last=True)
        else:
            await Json(adapter.whole())(self._scope, self._receive, self._send)
        return 200

    async def _fail(self, refusal: RefusalError) -> int:
        if self._adapter.streamed:
            await self._write([self._adapter.failure(refusal)], last=True)
        else:
            await refusal.response(self._scope["path"])(self._scope, self._receive, self._send)
        return refusal.status

    async def _write(self, events: Iterable[str], last: bool = False) -> None:
        if (body := "".join(events).encode()) or last:
            async with asyncio.timeout(STALL_SECONDS):
                await self._send({"type": "http.response.body", "body": body, "more_body": not last})
            self._written = time.monotonic()
