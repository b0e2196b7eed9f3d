"""`forerun serve` and `forerun ps`."""

import json
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from forerun.cli import replies, terminal
from forerun.cli.flags import Json, with_settings
from forerun.config.settings import Settings
from forerun.contracts.errors import ForerunError, SettingsError

if TYPE_CHECKING:
    from starlette.types import ASGIApp

PS_SECONDS = 10
YEAR = 365 * 86400

_POOL_SETTINGS = ("default_model", "memory_mb", "keep_alive", "manage_models")


@contextmanager
def _one_model(settings: Settings) -> Iterator["ASGIApp"]:
    from forerun.loading.opening import open_plan
    from forerun.server.app import create_app
    from forerun.server.models import OneModel, load_model
    from forerun.server.service import Service

    with terminal.ProgressDisplay() as progress:
        model = load_model(open_plan(settings, progress), progress)
    with closing(model):
        yield create_app(Service(OneModel(model), replies.note_reports))


@contextmanager
def _stored_models(settings: Settings) -> Iterator["ASGIApp"]:
    from forerun.server.app import create_app
    from forerun.server.pool import ModelPool
    from forerun.server.service import Service

    with closing(ModelPool(settings)) as models:
        with terminal.ProgressDisplay() as progress:
            models.load_default(progress)
        yield create_app(Service(models, replies.note_reports))


@contextmanager
def _replicas(settings: Settings) -> Iterator["ASGIApp"]:
    from forerun.loading.opening import open_plan
    from forerun.server.cluster import deployment, require_ray
    from forerun.server.cluster.front import create_front

    require_ray()
    if not settings.ray_address:  # download once, and refuse a bad model before starting anything
        with terminal.ProgressDisplay() as progress:
            open_plan(replace(settings, backend="cpu"), progress)  # a GPU is left to its replica
    terminal.note(f"starting {settings.replicas} replicas on {settings.ray_address or 'this machine'}")
    with deployment.cluster(settings), deployment.deployed(settings, replies.note_reports) as ask:
        yield create_front(settings, ask)


@with_settings("Server", "Model", "Text", "Speculation", "Batching", "Cache", "Report", model_argument=True)
def serve(settings: Settings) -> None:
    """Serve OpenAI's, Anthropic's and Ollama's APIs, and a chat page, over HTTP.

    Given a model, it serves that one. Otherwise it loads whichever stored model a request names.
    The flags for text and speculation are defaults, which a request or /v1/settings may change.
    """
    if settings.ray_address and not settings.replicas:
        raise SettingsError("--ray-address needs --replicas")
    several = not settings.replicas and (settings.default_model or not settings.is_given("model"))
    if not several and (name := next(filter(settings.is_given, _POOL_SETTINGS), None)):
        advice = (
            "it cannot go with --replicas" if settings.replicas else "name the model with --default-model"
        )
        raise SettingsError(f"--{name.replace('_', '-')} is for a server of all stored models: {advice}")

    if several and settings.is_given("model"):
        terminal.note(f"note: --default-model takes the place of the model {settings.model}")

    from forerun.server import listener
    from forerun.server.guards import is_loopback

    with listener.listen(settings) as socket:
        if not is_loopback(socket.getsockname()[0]) and not settings.api_key:
            terminal.note(f"warning: anyone who can reach {settings.host} can use this server; set --api-key")
        with (_stored_models if several else _replicas if settings.replicas else _one_model)(settings) as app:
            terminal.note(f"listening on {listener.address(socket)}")
            listener.serve(app, socket)


def _loaded_models(settings: Settings) -> list[dict[str, Any]]:
    import http.client

    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    place = f"{host} port {settings.port}"
    try:
        with closing(http.client.HTTPConnection(host, settings.port, timeout=PS_SECONDS)) as connection:
            connection.request("GET", "/api/ps", headers={"x-api-key": (settings.api_key or "").encode()})
            body = json.load(connection.getresponse())
    except (OSError, ValueError, http.client.HTTPException) as problem:
        reason = getattr(problem, "strerror", None) or problem
        raise ForerunError(
            f"no server of Forerun's answers on {place} ({reason}); see `forerun serve`"
        ) from None
    fields = body if isinstance(body, dict) else {}
    if not isinstance(models := fields.get("models"), list):
        raise ForerunError(f"the server on {place} says: {fields.get('error', body)!s:.200}")
    return models


def _until(expiry: str) -> str:
    seconds = max(0, datetime.fromisoformat(expiry).timestamp() - time.time())
    if seconds > YEAR:
        return "never"
    return f"in {seconds / 60:.0f} min" if seconds > 90 else f"in {seconds:.0f} s"


def ps(
    host: Annotated[str | None, typer.Option(metavar="ADDRESS", help="The server's address.")] = None,
    port: Annotated[str | None, typer.Option(metavar="N", help="The server's port.")] = None,
    api_key: Annotated[str | None, typer.Option(metavar="KEY", help="The server's key.")] = None,
    as_json: Json = False,
) -> None:
    """Show the models that a running server has loaded."""
    from forerun.util.memory import format_bytes

    models = _loaded_models(Settings.resolve({"--host": host, "--port": port, "--api-key": api_key}))
    if as_json:
        for model in models:
            print(json.dumps(model))
        return
    rows: list[tuple[str, ...]] = [("NAME", "MEMORY", "DEVICE", "CONTEXT", "REQUESTS", "UNLOADS")]
    for model in models:
        name = terminal.neutralise(model["name"].removesuffix(":latest"))
        device = "GPU" if model["size_vram"] else "CPU"
        figures = (str(model.get(key, "")) for key in ("context_length", "requests"))
        rows.append((name, format_bytes(model["size"]), device, *figures, _until(model["expires_at"])))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
