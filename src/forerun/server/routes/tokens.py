"""`/tokenize` and `/detokenize`, with the fields of both llama.cpp's server and vLLM's."""

from typing import Any

from pydantic import AliasChoices, Field, StrictInt
from starlette.responses import Response

from forerun.generation.chat import ChatModel
from forerun.server.apis.chat import ChatCompletions
from forerun.server.apis.fields import Fields, ListOf
from forerun.server.errors import Json, RefusalError
from forerun.server.models import Model
from forerun.server.service import Route, Service
from forerun.server.visit import Visit
from forerun.text import Tokenizer

MAX_CHARACTERS = 1 << 20
MAX_TOKENS = 1 << 20


class TokenizeBody(Fields):
    unsupported = {"parse_special": (True,), "add_generation_prompt": (True,)}

    model: str = ""
    content: str | None = Field(None, max_length=MAX_CHARACTERS)
    prompt: str | None = Field(None, max_length=MAX_CHARACTERS)
    messages: ListOf[Any] | None = None
    add_special: bool | None = Field(None, validation_alias=AliasChoices("add_special", "add_special_tokens"))
    with_pieces: bool = False
    return_token_strs: bool = False


class DetokenizeBody(Fields):
    model: str = ""
    tokens: ListOf[StrictInt] = Field(max_length=MAX_TOKENS)


def _piece(tokenizer: Tokenizer, token: int) -> str | list[int]:
    """Part of a character is given as its bytes."""
    try:
        return tokenizer.piece(token).decode()
    except UnicodeDecodeError:
        return list(tokenizer.piece(token))


def _tokenized(model: Model, body: TokenizeBody, fields: dict[str, Any]) -> Response:
    tokenizer, text = model.tokenizer, body.content if body.prompt is None else body.prompt
    if text is not None:
        # Unasked, vLLM, whose field is `prompt`, adds the first token of a text, and llama.cpp does not.
        ids = tokenizer.encode(
            text, bos=body.prompt is not None if body.add_special is None else body.add_special
        )
    elif isinstance(model, ChatModel):
        ids = model.prepare(ChatCompletions(fields).query).prompt_ids
    else:
        raise RefusalError("an embedding model takes no messages")
    reply: dict[str, Any] = {"tokens": ids, "count": len(ids), "max_model_len": model.context}
    if body.with_pieces:
        reply["tokens"] = [{"id": token, "piece": _piece(tokenizer, token)} for token in ids]
    if body.return_token_strs:
        reply["token_strs"] = [tokenizer.token_text(token) for token in ids]
    return Json(reply)


def _detokenized(model: Model, ids: list[int]) -> Response:
    size = model.tokenizer.size
    if outside := next((token for token in ids if not 0 <= token < size), None):
        raise RefusalError(f"there is no token {outside}: the ids are 0 to {size - 1}")
    text = model.tokenizer.decode(ids, controls=True)
    return Json({"content": text, "prompt": text})


async def _tokenize(service: Service, visit: Visit, fields: dict[str, Any]) -> Response:
    body = await service.aside(TokenizeBody.model_validate, fields)
    if sum(each is not None for each in (body.content, body.prompt, body.messages)) != 1:
        raise RefusalError("give one of content, prompt and messages")
    async with service.using_any(visit, body.model) as model:
        return await service.aside(_tokenized, model, body, fields)


async def _detokenize(service: Service, visit: Visit, fields: dict[str, Any]) -> Response:
    body = await service.aside(DetokenizeBody.model_validate, fields)
    async with service.using_any(visit, body.model) as model:
        return await service.aside(_detokenized, model, body.tokens)


ROUTES = {"/tokenize": Route(_tokenize, counted=False), "/detokenize": Route(_detokenize, counted=False)}
