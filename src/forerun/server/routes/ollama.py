"""The routes of Ollama's API that ask a chat model, or that change the store."""

import asyncio
import hashlib
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from starlette.responses import Response

from forerun.models.source import vet_any_model
from forerun.server.apis.ollama.reply import LINES, Chat, Generate, OllamaReply, failure_line, line
from forerun.server.apis.ollama.request import Named
from forerun.server.errors import Json, RefusalError
from forerun.server.service import Route, Service
from forerun.server.visit import ClientLeftError, Visit
from forerun.weights.pulling import pull
from forerun.weights.removal import plan_removal

API_VERSION = "0.12.11"
"""The release of Ollama whose fields this API has. Clients decide by it what to send."""

PROGRESS_SECONDS = 0.2


async def _reply(
    adapt: Callable[[dict[str, Any]], OllamaReply], service: Service, visit: Visit, fields: dict[str, Any]
) -> Response | None:
    adapter = await service.aside(adapt, fields)
    if not adapter.is_empty:
        return await service.reply(visit, adapter, adapter.keep_alive)
    if adapter.keep_alive == 0:
        stored = await service.models.find(adapter.model, or_default=False)
        visit.outcome.model = stored.name
        reason = "unload" if service.models.unload(stored) else "load"
    else:
        async with service.using_any(visit, adapter.model, keep_alive=adapter.keep_alive):
            reason = "load"
    return Json(adapter.acknowledgement(reason))


def _name_to_manage(service: Service, fields: dict[str, Any]) -> str:
    if not service.settings.manage_models:
        raise RefusalError(
            "this server was started without --manage-models; use `forerun pull` or `forerun rm`", 403
        )
    return Named.model_validate(fields).model


class _Download:
    """Hears of its progress on other threads, and stops it when nobody waits for it any more."""

    def __init__(self) -> None:
        self.abandoned = threading.Event()
        self._stages: dict[str, dict[str, Any]] = {}
        self._sent: dict[str, dict[str, Any]] = {}

    def progress(self, label: str, done: int, total: int) -> None:
        if self.abandoned.is_set():
            raise ClientLeftError
        digest = hashlib.sha256(label.encode()).hexdigest()  # clients draw a bar for each
        self._stages[label] = {
            "status": label,
            "digest": f"sha256:{digest}",
            "total": total,
            "completed": done,
        }

    def news(self) -> list[str]:
        stages, sent = dict(self._stages), self._sent
        self._sent = stages
        return [line(stage) for label, stage in stages.items() if stage != sent.get(label)]


async def _pull(service: Service, visit: Visit, fields: dict[str, Any]) -> Response | None:
    name, streamed, download = (
        _name_to_manage(service, fields),
        fields.get("stream") is not False,
        _Download(),
    )
    work = partial(pull, name, download.progress, vet=vet_any_model)
    pulling = asyncio.get_running_loop().run_in_executor(service.store_thread, work)
    try:
        if streamed:
            await visit.start_stream(LINES, failure_line)
            await visit.write([line({"status": "pulling manifest"})])
        while not pulling.done():
            await asyncio.wait([pulling], timeout=PROGRESS_SECONDS)
            visit.check_present()
            await visit.write(download.news() if streamed else ())
    finally:
        download.abandoned.set()
        pulling.cancel()
    visit.outcome.model = pulling.result().name
    if not streamed:
        return Json({"status": "success"})
    await visit.write([line({"status": "success"})], last=True)
    return None


def _remove(name: str) -> None:
    removal = plan_removal(name)
    if removal.kept:
        raise RefusalError(f"{removal.name} was not deleted: {removal.kept}", 403)
    removal.carry_out()


async def _delete(service: Service, visit: Visit, fields: dict[str, Any]) -> Response:
    """Requests that are running finish, from the weights that are loaded."""
    stored = await service.models.find(name := _name_to_manage(service, fields), or_default=False)
    visit.outcome.model = stored.name
    await asyncio.get_running_loop().run_in_executor(service.store_thread, _remove, name)
    service.models.unload(stored)
    return Response()


async def _unsupported(service: Service, visit: Visit, fields: dict[str, Any]) -> Response:
    raise RefusalError(f"{visit.path} is not supported: Forerun runs models as they are stored", 400)


ROUTES = {
    "/api/chat": Route(partial(_reply, Chat)),
    "/api/generate": Route(partial(_reply, Generate)),
    "/api/pull": Route(_pull, counted=False),
    "/api/delete": Route(_delete, ("DELETE",), counted=False),
    **dict.fromkeys(("/api/create", "/api/copy", "/api/push"), Route(_unsupported, counted=False)),
}
