"""The routes."""

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias, TypeVar

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from forerun.config.settings import ROWS, Settings, setting_named
from forerun.contracts.errors import ForerunError
from forerun.generation.chat import ChatModel, check_stops
from forerun.generation.reply import Completion
from forerun.server import page
from forerun.server.adapter import Adapter
from forerun.server.completions import ChatCompletions, Completions
from forerun.server.errors import Json, RefusalError
from forerun.server.exchange import EVENT_STREAM, Exchange, refusal_for
from forerun.server.guards import OPEN_PATHS, Guard, parse_body, read_body
from forerun.server.messages import Messages
from forerun.server.metrics import Metrics
from forerun.server.responses import Responses

T = TypeVar("T")
Adapt: TypeAlias = Callable[[dict[str, Any], str], Adapter]

APIS: dict[str, Adapt] = {
    "/v1/chat/completions": ChatCompletions,
    "/v1/completions": Completions,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
}

TUNABLE = [
    name
    for name, row in ROWS.items()
    if row.group in ("Text", "Speculation") and name not in ("draft_model", "raw_prompt", "logprobs")
]


class Service:
    """What the routes share. It lives on the event loop, and leaves all slow work to other threads."""

    def __init__(self, model: ChatModel, on_reply: Callable[[Completion], None]) -> None:
        self.model = model
        self.started = int(time.time())
        self._on_reply = on_reply
        self._at_start = model.settings
        self._threads = ThreadPoolExecutor(2, "forerun-prompts")
        self._active = 0
        self.metrics = metrics = Metrics()
        metrics.watch("requests_active", "Requests being read, queued or answered.", lambda: self._active)
        metrics.watch("pages", "Pages of K/V.", lambda: model.pages()[1])
        metrics.watch("pages_held", "Pages that running requests hold.", lambda: model.pages()[0])

    async def aside(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    @contextmanager
    def place(self) -> Iterator[None]:
        """Taken before a body is read, so that the queue bounds their memory too."""
        if self._active >= self.model.settings.sequences + self.model.settings.max_queue:
            raise RefusalError("the queue is full; try again", 429, "queue_full", {"retry-after": "1"})
        self._active += 1
        try:
            yield
        finally:
            self._active -= 1

    async def reply(self, adapt: Adapt, request: Request, send: Send) -> int:
        """Returns the status to count."""
        arrived, adapter = time.monotonic(), None
        try:
            with self.place():
                body = await read_body(request)
                adapter = await self.aside(lambda: adapt(parse_body(body), self.model.name))
                adapter.answer = await self.aside(partial(self.model.prepare, adapter.query))
                exchange = Exchange(adapter, request.scope, request.receive, send)
                status = await exchange.run()
        except Exception as error:
            refusal = refusal_for(error)
            response: Response = refusal.response(request.scope["path"])
            if events := adapter and adapter.refused(refusal):
                response = Response(events, media_type=EVENT_STREAM)
            await response(request.scope, request.receive, send)
            return refusal.status
        if completion := adapter.answer.completion:
            first = exchange.first_output and exchange.first_output - arrived
            self.metrics.count(completion, first, time.monotonic() - arrived)
            self._on_reply(completion)
        return status

    def tunable(self) -> dict[str, Any]:
        """With what the speculation settings come to on this backend."""
        policy = self.model.policy()
        in_effect = {"drafters": policy.drafters, "scheduler": policy.scheduler, **policy.rules._asdict()}
        given = {name: getattr(self.model.settings, name) for name in TUNABLE}
        return {"settings": given, "in_effect": in_effect, "loaded_drafters": self.model.drafters}

    def tune(self, changes: dict[str, Any]) -> None:
        """All or nothing. Null restores what the server started with."""
        for key in changes:
            if setting_named(key) not in TUNABLE:
                raise RefusalError(f"{key:.60} is not a setting that can change while the server runs")
        nulls = {setting_named(key) for key, value in changes.items() if value is None}
        restored = {name: getattr(self._at_start, name) for name in TUNABLE if name in nulls}
        settings = replace(self.model.settings, **restored).for_request(changes)
        self.model.policy(settings)  # refuses a drafter that is not loaded
        check_stops(settings)
        self.model.settings = settings


class _Replying:
    """A bare ASGI endpoint, since a reply must hear of a disconnection while it is still being made."""

    def __init__(self, service: Service, path: str) -> None:
        self._service, self._path = service, path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = await self._service.reply(APIS[self._path], Request(scope, receive), send)
        self._service.metrics.requests.labels(self._path, status).inc()


def _hint(request: Request, error: HTTPException) -> str:
    """The usual cause of a 404 is a base URL with `/v1` too few or too many times."""
    if allowed := (error.headers or {}).get("Allow"):
        return f"; use {allowed}"
    path = request.scope["path"].rstrip("/")
    ends = (route for route in (*APIS, "/v1/models") if path.endswith(route.removeprefix("/v1")))
    if meant := next(ends, None):
        return f"; the route is {meant}, so check the client's base URL"
    return f"; replies come from {', '.join(APIS)}"


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        what = f"{request.method} {request.scope['path']:.100}: {error.detail.lower()}"
        error = RefusalError(what + _hint(request, error), error.status_code, headers=error.headers)
    return refusal_for(error).response(request.scope["path"])


def create_app(model: ChatModel, on_reply: Callable[[Completion], None] = lambda _: None) -> ASGIApp:
    service = Service(model, on_reply)
    app = FastAPI(openapi_url=None, redirect_slashes=False, default_response_class=Json)
    for kind in (HTTPException, RefusalError, ForerunError, ValueError):
        app.add_exception_handler(kind, _refuse)
    for path in APIS:
        app.router.add_route(path, _Replying(service, path), ["POST"])  # type: ignore[arg-type]

    card = {
        "id": model.name,
        "object": "model",
        "created": service.started,
        "owned_by": "forerun",
        "context_length": model.context,
        # For Anthropic's clients:
        "type": "model",
        "display_name": model.name,
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(service.started)),
    }

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        with service.place():
            body = await read_body(request)
            count = await service.aside(lambda: model.count(Messages(parse_body(body), model.name).query))
        return Json({"input_tokens": count})

    @app.get("/v1/models")
    async def models() -> Response:
        ends = {"has_more": False, "first_id": model.name, "last_id": model.name}
        return Json({"object": "list", "data": [card], **ends})

    @app.get("/v1/models/{name:path}")
    async def any_model() -> Response:
        return Json(card)

    @app.get("/v1/settings")
    async def settings() -> Response:
        return Json(service.tunable())

    @app.api_route("/v1/settings", methods=["PATCH", "POST"])
    async def change_settings(request: Request) -> Response:
        body = await read_body(request)
        service.tune(await service.aside(lambda: parse_body(body)))
        return Json(service.tunable())

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def health() -> Response:
        return health_reply(model.is_running)

    for path in OPEN_PATHS:
        app.add_api_route(path, health, methods=["GET", "HEAD"])

    return guarded(app, model.settings)


def health_reply(up: bool) -> Response:
    """At `/`, a browser gets the page instead."""
    return Json({"status": "ok" if up else "stopped"}, 200 if up else 503, {"vary": "accept"})


def guarded(app: ASGIApp, settings: Settings) -> ASGIApp:
    """With the chat page, which needs no model, and behind the guards."""

    async def with_page(scope: Scope, receive: Receive, send: Send) -> None:
        request, respond = Request(scope, receive), app
        if request.method in ("GET", "HEAD"):
            if scope["path"] in page.PATHS:
                respond = await page.asset(request)
            elif scope["path"] == "/" and page.wants_page(request):
                respond = page.index()
        await respond(scope, receive, send)

    guard = Guard(with_page, settings)
    if origins := settings.allow_origin:
        return CORSMiddleware(guard, allow_origins=origins, allow_methods=["*"], allow_headers=["*"])
    return guard
