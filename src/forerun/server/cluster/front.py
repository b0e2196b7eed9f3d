"""The address that clients know. It guards, names each request's conversation, and relays the reply.

Ray's own proxy would do neither of two things: route by the body, and end a stream whose replica has died
with an error that the client understands.
"""

import asyncio
import json
import logging
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from typing import Any, TypeAlias

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from forerun.config.settings import Settings
from forerun.server.access_log import Outcome
from forerun.server.apis.adapter import Adapter, event, name_conversation
from forerun.server.apis.chat import ChatCompletions
from forerun.server.apis.completions import Completions
from forerun.server.apis.messages import Messages
from forerun.server.apis.ollama.reply import Chat, Generate, failure_line
from forerun.server.apis.responses import Responses
from forerun.server.apis.responses.store import conversation_of, stored_conversation
from forerun.server.app import ROUTES, guarded, health_reply
from forerun.server.cluster.replica import FINISHED, Call, Tuning
from forerun.server.errors import RefusalError, api_of, refusal_for
from forerun.server.guards import OPEN_PATHS, parse_body, read_body
from forerun.server.metrics import Metrics
from forerun.server.visit import LEFT, STALL_SECONDS

Ask: TypeAlias = Callable[[Call, str | None], AsyncGenerator[list[Message], None]]
"""Calls `Replica.answer` on a conversation's replica, or on any. Raises ConnectionError if that is lost."""

HEALTH_SECONDS = 5

_ADAPTERS: dict[str, Callable[[dict[str, Any]], Adapter]] = {
    "/v1/chat/completions": ChatCompletions,
    "/v1/completions": Completions,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
    "/api/chat": Chat,
    "/api/generate": Generate,
}

_log = logging.getLogger(__name__)


def conversation(path: str, body: bytes) -> str | None:
    """The name by which a request goes to the replica that has its prefix, and its stored responses."""
    if path not in _ADAPTERS:
        return conversation_of(path.removeprefix("/v1/responses/"))
    try:
        fields = parse_body(body)
        stored = stored_conversation(fields) if path == "/v1/responses" else None
        return stored or name_conversation(_ADAPTERS[path](fields).query, fields.get("prompt_cache_key"))
    except Exception:  # a replica will say what is wrong
        return None


class _Relay:
    """Sends one response on, and knows enough of it to end it with an error."""

    def __init__(self, request: Request, send: Send) -> None:
        self._request, self._send = request, send
        self.status, self.ended = 0, False
        self.outcome = Outcome.of(request.scope)
        self._opening, self._events = b"", 0

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
        else:
            self._opening, self.ended = self._opening or message["body"], not message.get("more_body")
            self._events += message["body"].count(b"\n\n")
        async with asyncio.timeout(STALL_SECONDS):
            await self._send(message)

    async def fail(self, refusal: RefusalError) -> None:
        scope = self._request.scope
        if not self.status:
            await refusal.response(scope["path"])(scope, self._request.receive, self._send)
        elif not self.ended:
            await self._send({"type": "http.response.body", "body": self._failure(refusal).encode()})
        self.status = self.status if self.ended else refusal.status

    def _failure(self, refusal: RefusalError) -> str:
        path = self._request.scope["path"]
        if path == "/v1/responses":
            first = json.loads(self._opening.partition(b"data: ")[2].partition(b"\n")[0] or b"{}")
            error = {"code": "server_error", "message": refusal.message}
            response = first.get("response", {}) | {"status": "failed", "error": error}
            kind = "response.failed"
            return event({"type": kind, "sequence_number": self._events, "response": response}, kind)
        api = api_of(path)
        return (
            failure_line(refusal)
            if api == "ollama"
            else event(refusal.body(api), "error" * (api == "anthropic"))
        )


class Front:
    def __init__(self, settings: Settings, ask: Ask) -> None:
        self._ask, self._tuning = ask, Tuning(0, {})
        self._tuning_lock = asyncio.Lock()
        self._active, self._room = 0, (settings.replicas or 1) * (settings.sequences + settings.max_queue)
        self._metrics = Metrics()
        self._metrics.watch(
            "requests_active", "Requests being read, queued or answered.", lambda: self._active
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, path = Request(scope, receive), scope["path"]
        relay = _Relay(request, send)
        try:
            if path == "/metrics" and request.method == "GET":
                figures = Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)
                await figures(scope, receive, relay.send)
            elif path in OPEN_PATHS and request.method in ("GET", "HEAD"):
                await (await self._health())(scope, receive, relay.send)
            else:
                await self._admit(request, relay)
        except TimeoutError:
            relay.status = LEFT
        except (Exception, asyncio.CancelledError) as error:
            await relay.fail(refusal_for(error))
        relay.outcome.status = relay.status
        if path in ROUTES and ROUTES[path].counted:
            self._metrics.requests.add(relay.outcome.model, 1, path, relay.status)

    async def _health(self) -> Response:
        """Up if a replica answers, or if all are too busy to."""
        up = self._active >= self._room
        with suppress(TimeoutError, ConnectionError):
            async with asyncio.timeout(HEALTH_SECONDS):
                up = up or (await self._whole("GET", "/health", b""))[0]["status"] == 200
        return health_reply(up)

    async def _admit(self, request: Request, relay: _Relay) -> None:
        if self._active >= self._room:
            raise RefusalError("the queue is full; try again", 429, "queue_full", {"retry-after": "1"})
        self._active += 1
        try:
            path, body = request.scope["path"], await read_body(request)
            if path == "/v1/settings" and request.method != "GET":
                return await self._tune(request.method, body, relay)
            work = asyncio.create_task(self._forward(Call(request.method, path, body, self._tuning), relay))
            left = asyncio.ensure_future(request.receive())  # after the body, only a disconnection comes
            try:
                await asyncio.wait([work, left], return_when=asyncio.FIRST_COMPLETED)
                if work.done() or relay.ended:
                    await work
                else:
                    relay.status = LEFT
            finally:
                work.cancel()
                left.cancel()
        finally:
            self._active -= 1

    async def _forward(self, call: Call, relay: _Relay) -> None:
        """A request whose replica is lost before it says anything gets one more try."""
        arrived = time.monotonic()
        name = await asyncio.to_thread(conversation, call.path, call.body)
        for _ in range(2):
            try:
                async with aclosing(self._ask(call, name)) as batches:
                    async for batch in batches:
                        for message in batch:
                            if message["type"] == FINISHED:
                                self._count(message, relay.outcome, time.monotonic() - arrived)
                            else:
                                await relay.send(message)
                return
            except ConnectionError as loss:
                _log.warning("a replica was lost: %s", loss)
                if relay.status:
                    break
        raise RefusalError("the replica that had this request was lost; try again", 503, "replica_lost")

    def _count(self, finished: Message, outcome: Outcome, seconds: float) -> None:
        outcome.model = finished["model"]
        outcome.add(finished["completion"])
        self._metrics.count(outcome.model, finished["completion"], None, seconds)

    async def _tune(self, method: str, body: bytes, relay: _Relay) -> None:
        """One replica checks and makes the change. The others hear of it with their next call."""
        async with self._tuning_lock:
            start, reply = await self._whole(method, "/v1/settings", body)
            if start["status"] == 200:
                given = json.loads(reply["body"])["settings"]
                settings = {
                    name: tuple(each) if isinstance(each, list) else each for name, each in given.items()
                }
                self._tuning = Tuning(self._tuning.version + 1, settings)
        await relay.send(start)
        await relay.send(reply)

    async def _whole(self, method: str, path: str, body: bytes) -> list[Message]:
        return [
            message
            async for batch in self._ask(Call(method, path, body, self._tuning), None)
            for message in batch
        ]


def create_front(settings: Settings, ask: Ask) -> ASGIApp:
    return guarded(Front(settings, ask), settings)
