"""One request's connection, for as long as the client is there."""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from forerun.server.access_log import Outcome
from forerun.server.errors import RefusalError

STALL_SECONDS = 120
"""A client that reads nothing for this long loses its place."""

LEFT = 499
"""The status that is counted, as proxies have it, for a client that left before its reply."""


class ClientLeftError(Exception):
    pass


class Visit:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.request = Request(scope, receive)
        self.path: str = scope["path"]
        self.outcome = Outcome.of(scope)
        self.arrived = self.written = time.monotonic()
        self.load_seconds = 0.0
        """How long it waited for its model."""
        self._send = send
        self._failure: Callable[[RefusalError], str] | None = None

    @cached_property
    def left(self) -> asyncio.Task[None]:
        """Done when the client has gone. Not to be asked for until the body has been read."""

        async def disconnection() -> None:
            while (await self.request.receive())["type"] != "http.disconnect":
                pass

        return asyncio.create_task(disconnection())

    def check_present(self) -> None:
        if self.left.done():
            raise ClientLeftError

    async def respond(self, response: Response) -> None:
        self.outcome.status = self.outcome.status or response.status_code
        await response(self.request.scope, self.request.receive, self._send)

    async def refuse(self, refusal: RefusalError) -> None:
        self.outcome.status = refusal.status
        if self._failure is None:
            return await self.respond(refusal.response(self.path))
        with suppress(ClientLeftError):
            await self.write([self._failure(refusal)], last=True)

    async def start_stream(self, media_type: str, failure: Callable[[RefusalError], str]) -> None:
        """`failure` spells the event that would end it with an error."""
        self._failure, self.outcome.status = failure, 200
        headers = {"content-type": media_type, "cache-control": "no-cache", "x-accel-buffering": "no"}
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": encoded})

    async def write(self, events: Iterable[str], last: bool = False) -> None:
        if (body := "".join(events).encode()) or last:
            try:
                async with asyncio.timeout(STALL_SECONDS):
                    await self._send({"type": "http.response.body", "body": body, "more_body": not last})
            except TimeoutError:
                raise ClientLeftError from None
            self.written = time.monotonic()

    def close(self) -> None:
        if "left" in vars(self):
            self.left.cancel()
