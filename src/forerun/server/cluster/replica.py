"""One engine with the whole server in front of it, reached by calls in place of a socket."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

from starlette.types import Message

from forerun.config.settings import Settings
from forerun.contracts.errors import ForerunError
from forerun.generation.chat import ChatModel
from forerun.generation.completion import Completion
from forerun.loading.opening import open_plan
from forerun.server.app import create_app
from forerun.server.models import OneModel, load_model
from forerun.server.service import Report, Service

FINISHED = "forerun.finished"
"""The type of the message that follows a reply, with its `completion` and its `model`."""


class Tuning(NamedTuple):
    """What `/v1/settings` has changed. Every call carries it, so a new replica needs no catching up."""

    version: int
    settings: dict[str, Any]


class Call(NamedTuple):
    """A request that has passed the guards."""

    method: str
    path: str
    body: bytes
    tuning: Tuning


_outbox: ContextVar[asyncio.Queue[Message | None]] = ContextVar("outbox")


class Replica:
    def __init__(self, settings: Settings, report: Report) -> None:
        self.model = load_model(open_plan(settings))
        self._service = Service(OneModel(self.model), self._finished)
        self._app = create_app(self._service)
        self._report, self._version = report, 0
        self._tasks: set[asyncio.Task[None]] = set()

    async def check_health(self) -> None:
        """Ray replaces a replica for which this raises."""
        if not self._service.models.is_healthy:
            raise ForerunError("the engine has stopped")

    async def answer(self, call: Call) -> AsyncIterator[list[Message]]:
        """The response's ASGI messages, as many at a time as are ready. Leaving early is a disconnection."""
        if call.tuning.version > self._version:
            self._version = call.tuning.version
            self._service.tuning.set(call.tuning.settings, list(self._service.chat_models().values()))
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        outbox: asyncio.Queue[Message | None] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": call.body})
        headers = [(b"host", b"localhost")]
        scope = {
            "type": "http",
            "method": call.method,
            "path": call.path,
            "query_string": b"",
            "headers": headers,
        }

        async def send(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-forerun-replica", b"%d" % os.getpid())]
            outbox.put_nowait(message)

        async def run() -> None:
            _outbox.set(outbox)
            try:
                await self._app(scope, inbox.get, send)
            finally:
                outbox.put_nowait(None)

        self._tasks.add(task := asyncio.create_task(run()))  # it may outlive this call by a moment
        task.add_done_callback(self._tasks.discard)
        try:
            while True:
                ready = [await outbox.get(), *(outbox.get_nowait() for _ in range(outbox.qsize()))]
                yield [message for message in ready if message]
                if ready[-1] is None:
                    break
            await task
        finally:
            inbox.put_nowait({"type": "http.disconnect"})

    def _finished(self, model: ChatModel, completion: Completion) -> None:
        counted = replace(completion, text="", logprobs=None, cycles=None, profile=None)
        _outbox.get().put_nowait({"type": FINISHED, "completion": counted, "model": model.name})
        self._report(model, completion)

    def __del__(self) -> None:
        """Ray's call at shutdown. Closing writes the rest of the disk cache."""
        if hasattr(self, "model"):
            self.model.close()
