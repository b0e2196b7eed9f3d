"""The routes, put together behind the guards."""

from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

import forerun
from forerun.config.settings import Settings
from forerun.contracts.errors import ForerunError
from forerun.server import page
from forerun.server.access_log import logged
from forerun.server.errors import Json, RefusalError, refusal_for
from forerun.server.guards import OPEN_PATHS, Guard
from forerun.server.routes import embeddings, listing, ollama, replies, tokens
from forerun.server.service import Endpoint, Route, Service
from forerun.server.visit import Visit


async def _tune(service: Service, visit: Visit, fields: dict[str, Any]) -> Response:
    models = list(service.chat_models().values())
    service.tuning.change(fields, models)
    return Json(service.tuning.show(models))


ROUTES = {
    **replies.ROUTES,
    **embeddings.ROUTES,
    **tokens.ROUTES,
    **ollama.ROUTES,
    **listing.ROUTES,
    "/v1/settings": Route(_tune, ("PATCH", "POST"), queued=False, counted=False),
}
"""Those that take a body."""


def _hint(request: Request, error: HTTPException) -> str:
    """The usual cause of a 404 is a base URL with `/v1` too few or too many times."""
    if allowed := (error.headers or {}).get("Allow"):
        return f"; use {allowed}"
    path = request.scope["path"].rstrip("/")
    known = sorted((*ROUTES, "/v1/models", "/api/tags"), key=lambda route: -len(route.removeprefix("/v1")))
    if meant := next((route for route in known if path.endswith(route.removeprefix("/v1"))), None):
        return f"; the route is {meant}, so check the client's base URL"
    return f"; replies come from {', '.join(path for path, route in ROUTES.items() if route.counted)}"


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        what = f"{request.method} {request.scope['path']:.100}: {error.detail.lower()}"
        error = RefusalError(what + _hint(request, error), error.status_code, headers=error.headers)
    return refusal_for(error).response(request.scope["path"])


def create_app(service: Service) -> ASGIApp:
    app = FastAPI(openapi_url=None, redirect_slashes=False, default_response_class=Json)
    for kind in (HTTPException, RefusalError, ForerunError, ValueError):
        app.add_exception_handler(kind, _refuse)

    @app.get("/v1/settings")
    async def settings() -> Response:
        return Json(service.tuning.show(list(service.chat_models().values())))

    @app.get("/v1/responses/{name}")
    async def stored_response(name: str) -> Response:
        return await service.aside(lambda: Json(service.responses.response(name)))

    @app.delete("/v1/responses/{name}")
    async def delete_response(name: str) -> Response:
        service.responses.delete(name)
        return Json({"id": name, "object": "response", "deleted": True})

    @app.api_route("/api/version", methods=["GET", "HEAD"])
    async def version() -> Response:
        return Json({"version": ollama.API_VERSION, "forerun": forerun.__version__})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def health() -> Response:
        return health_reply(service.models.is_healthy)

    for path in OPEN_PATHS:
        app.add_api_route(path, health, methods=["GET", "HEAD"])
    for path, route in ROUTES.items():
        app.router.add_route(path, Endpoint(service, route), route.methods)  # type: ignore[arg-type]
    app.include_router(listing.router(service))
    return guarded(app, service.settings)


def health_reply(up: bool) -> Response:
    """At `/`, a browser gets the page instead."""
    return Json({"status": "ok" if up else "stopped"}, 200 if up else 503, {"vary": "accept"})


def guarded(app: ASGIApp, settings: Settings) -> ASGIApp:
    """With the chat page, which needs no model, behind the guards, and logged."""

    async def with_page(scope: Scope, receive: Receive, send: Send) -> None:
        request, respond = Request(scope, receive), app
        if request.method in ("GET", "HEAD"):
            if scope["path"] in page.PATHS:
                respond = await page.asset(request)
            elif scope["path"] == "/" and page.wants_page(request):
                respond = page.index()
        await respond(scope, receive, send)

    guard: ASGIApp = Guard(with_page, settings)
    if origins := settings.allow_origin:
        guard = CORSMiddleware(guard, allow_origins=origins, allow_methods=["*"], allow_headers=["*"])
    return logged(guard)
