"""What the routes share: the queue, the threads, the models and the figures."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from forerun.generation.chat import ChatModel
from forerun.generation.completion import Completion
from forerun.server.apis.adapter import Adapter
from forerun.server.apis.responses import ResponseStore
from forerun.server.errors import Json, RefusalError, api_of, refusal_for
from forerun.server.exchange import Exchange
from forerun.server.guards import parse_body, read_body
from forerun.server.metrics import Metrics
from forerun.server.models import Model, Models
from forerun.server.tuning import Tuning
from forerun.server.visit import LEFT, ClientLeftError, Visit

T = TypeVar("T")
M = TypeVar("M", bound=Model)

Report: TypeAlias = Callable[[ChatModel, Completion], None]
Handler: TypeAlias = Callable[["Service", Visit, dict[str, Any]], Awaitable[Response | None]]
"""Takes a request's body. Returns None if it has sent a stream."""

MAX_PROMPT_TOKENS = 1 << 21
"""Of all of a request's choices together, each of which keeps its prompt until the last one ends."""


class Service:
    """It lives on the event loop, and leaves all slow work to other threads."""

    def __init__(self, models: Models, report: Report = lambda *_: None) -> None:
        self.models, self.settings = models, models.settings
        self.started = int(time.time())
        self.tuning = Tuning(self.settings)
        self.responses = ResponseStore()
        self.embedding_thread = ThreadPoolExecutor(1, "forerun-embeddings")
        self.store_thread = ThreadPoolExecutor(1, "forerun-store")
        self._threads = ThreadPoolExecutor(2, "forerun-prompts")
        self._report = report
        self._active = 0
        self.metrics = metrics = Metrics()
        metrics.watch("requests_active", "Requests being read, queued or answered.", lambda: self._active)
        metrics.watch_models("pages", "Pages of K/V.", partial(self._pages, held=False))
        metrics.watch_models(
            "pages_held", "Pages that running requests hold.", partial(self._pages, held=True)
        )
        metrics.watch_models(
            "loaded_bytes",
            "The memory that loaded models may take.",
            lambda: {each.name: each.size for each in models.residents},
        )

    def chat_models(self) -> dict[str, ChatModel]:
        """Those that are loaded."""
        return {each.name: each.model for each in self.models.residents if isinstance(each.model, ChatModel)}

    def _pages(self, held: bool) -> dict[str, float]:
        return {name: model.pages()[0 if held else 1] for name, model in self.chat_models().items()}

    async def aside(self, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)

    @contextmanager
    def place(self) -> Iterator[None]:
        """Taken before a body is read, so that the queue bounds their memory too."""
        if self._active >= self.settings.sequences + self.settings.max_queue:
            raise RefusalError("the queue is full; try again", 429, "queue_full", {"retry-after": "1"})
        self._active += 1
        try:
            yield
        finally:
            self._active -= 1

    @asynccontextmanager
    async def using_any(
        self, visit: Visit, name: str, keep_alive: float | None = None
    ) -> AsyncIterator[Model]:
        """The named model, loaded and held. Only Ollama's clients expect a name to be refused."""
        stored = await self.models.find(name, or_default=api_of(visit.path) != "ollama")
        visit.outcome.model, asked = stored.name, time.monotonic()
        resident = await self.models.acquire(stored, visit)
        visit.load_seconds = time.monotonic() - asked
        try:
            if isinstance(resident.model, ChatModel):
                self.tuning.adopt(resident.model)
            yield resident.model
        finally:
            self.models.release(resident, keep_alive)

    @asynccontextmanager
    async def using(
        self, visit: Visit, name: str, kind: type[M], keep_alive: float | None = None
    ) -> AsyncIterator[M]:
        async with self.using_any(visit, name, keep_alive) as model:
            if not isinstance(model, kind):
                what, status = "only embeds", 400
                if kind is not ChatModel:  # clients take 404 to mean that a server has no embeddings
                    what, status = "is a chat model: name an embedding model", 404
                raise RefusalError(f"{visit.outcome.model} {what}", status, "wrong_kind_of_model")
            yield model

    async def reply(self, visit: Visit, adapter: Adapter, keep_alive: float | None = None) -> Response | None:
        async with self.using(visit, adapter.model, ChatModel, keep_alive) as model:
            adapter.model, adapter.arrived, adapter.load_seconds = (
                visit.outcome.model,
                visit.arrived,
                visit.load_seconds,
            )
            try:
                await self._prepare(visit, adapter, model)
            except Exception as error:
                if not (events := adapter.refused(refusal := RefusalError.of(error))):
                    raise
                visit.outcome.status = refusal.status
                return Response(events, media_type=adapter.media_type)
            exchange = Exchange(adapter, visit, self.settings.sequences)
            try:
                await exchange.run()
            finally:
                for completion in filter(None, (answer.completion for answer in adapter.answers)):
                    visit.outcome.add(completion)
                    seconds = time.monotonic() - visit.arrived
                    self.metrics.count(adapter.model, completion, exchange.first_output, seconds)
                    # A client's trace must not put its text in the log.
                    self._report(
                        model, completion if model.settings.verbose else replace(completion, cycles=None)
                    )
            return None if adapter.streamed else await self.aside(lambda: Json(adapter.whole()))

    async def _prepare(self, visit: Visit, adapter: Adapter, model: ChatModel) -> None:
        queries, tokens = adapter.queries(model), 0
        for query in queries:
            visit.check_present()
            adapter.answers.append(await self.aside(model.prepare, query))
            if (
                len(queries) > 1
                and (tokens := tokens + adapter.answers[-1].prompt_tokens) > MAX_PROMPT_TOKENS
            ):
                raise RefusalError(f"the prompts times n come to more than {MAX_PROMPT_TOKENS} tokens")


class Route(NamedTuple):
    """One that takes a JSON body."""

    handler: Handler
    methods: tuple[str, ...] = ("POST",)
    queued: bool = True
    """It takes a place in the queue."""
    counted: bool = True
    """It shows in the metrics."""


class Endpoint:
    """Bare ASGI, since a reply must hear of a disconnection while it is still being made."""

    def __init__(self, service: Service, route: Route) -> None:
        self._service, self._route = service, route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, route, visit = self._service, self._route, Visit(scope, receive, send)
        try:
            with service.place() if route.queued else nullcontext():
                fields = await service.aside(parse_body, await read_body(visit.request))
                if response := await route.handler(service, visit, fields):
                    await visit.respond(response)
        except ClientLeftError:
            visit.outcome.status = LEFT
        except (Exception, asyncio.CancelledError) as error:
            await visit.refuse(refusal_for(error))
        finally:
            visit.close()
        if route.counted:
            service.metrics.requests.add(visit.outcome.model, 1, visit.path, visit.outcome.status)
