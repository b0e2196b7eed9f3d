"""The routes of OpenAI's and Anthropic's APIs that ask a chat model."""

from collections.abc import Callable
from functools import partial
from typing import Any

from starlette.responses import Response

from forerun.generation.chat import ChatModel
from forerun.server.apis.adapter import Adapter
from forerun.server.apis.chat import ChatCompletions
from forerun.server.apis.completions import Completions
from forerun.server.apis.messages import Messages
from forerun.server.apis.responses import Responses
from forerun.server.errors import Json
from forerun.server.service import Route, Service
from forerun.server.visit import Visit


async def _reply(
    adapt: Callable[[dict[str, Any]], Adapter], service: Service, visit: Visit, fields: dict[str, Any]
) -> Response | None:
    return await service.reply(visit, await service.aside(adapt, fields))


async def _respond(service: Service, visit: Visit, fields: dict[str, Any]) -> Response | None:
    return await _reply(partial(Responses, store=service.responses), service, visit, fields)


async def _count_tokens(service: Service, visit: Visit, fields: dict[str, Any]) -> Response:
    adapter = await service.aside(Messages, fields)
    async with service.using(visit, adapter.model, ChatModel) as model:
        return Json({"input_tokens": await service.aside(model.count, adapter.query)})


ROUTES = {
    "/v1/chat/completions": Route(partial(_reply, ChatCompletions)),
    "/v1/completions": Route(partial(_reply, Completions)),
    "/v1/responses": Route(_respond),
    "/v1/messages": Route(partial(_reply, Messages)),
    "/v1/messages/count_tokens": Route(_count_tokens, counted=False),
}
