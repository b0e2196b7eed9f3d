"""`/v1/embeddings`, and Ollama's `/api/embed` and `/api/embeddings`."""

import asyncio
import base64
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveInt
from starlette.responses import Response

from forerun.generation.embedding import EmbeddingModel
from forerun.server.apis.completions import Texts, listed
from forerun.server.apis.fields import Fields, ListOf
from forerun.server.apis.ollama.reply import durations
from forerun.server.apis.ollama.request import Named
from forerun.server.errors import Json, RefusalError
from forerun.server.service import Route, Service
from forerun.server.visit import Visit

MAX_INPUTS = 2048
SLICE_TOKENS = 16384
"""After about this many, other requests get their turn, and a client that has left is noticed."""


class Body(Fields):
    unsupported = {"truncate_prompt_tokens": (-1,)}

    model: str = ""
    input: Texts
    dimensions: PositiveInt | None = None
    encoding_format: Literal["float", "base64"] = "float"
    truncate: bool = False
    truncate_prompt_tokens: int = 0


class OllamaBody(Named):
    input: str | ListOf[str] = []
    prompt: str = ""
    """The older route's one input."""
    dimensions: int = 0
    truncate: bool = False


async def _embed(
    service: Service,
    visit: Visit,
    body: Body | OllamaBody,
    inputs: Sequence[str | Sequence[int]],
    truncate: bool,
) -> list[NDArray[np.float32]]:
    if len(inputs) > MAX_INPUTS:
        raise RefusalError(f"there are {len(inputs)} inputs, but the limit is {MAX_INPUTS}")
    in_thread = partial(asyncio.get_running_loop().run_in_executor, service.embedding_thread)
    keep_alive = body.keep_alive if isinstance(body, Named) else None
    vectors: dict[int, NDArray[np.float32]] = {}
    async with service.using(visit, body.model, EmbeddingModel, keep_alive) as model:
        encoded = await service.aside(partial(model.encode, inputs, truncate=truncate)) if inputs else []
        for numbers in _slices(encoded):
            visit.check_present()
            work = partial(model.embed, [encoded[n] for n in numbers], dimensions=body.dimensions or None)
            done = await in_thread(work)
            vectors.update(zip(numbers, done.vectors, strict=True))
            visit.outcome.prompt_tokens += done.tokens
    service.metrics.embedded.add(visit.outcome.model, visit.outcome.prompt_tokens)
    return [vectors[number] for number in range(len(inputs))]


def _slices(encoded: Sequence[Sequence[int]]) -> list[list[int]]:
    """The inputs' numbers."""
    slices: list[list[int]] = []
    tokens = SLICE_TOKENS
    for number, ids in enumerate(encoded):
        if tokens >= SLICE_TOKENS:
            slices.append([])
            tokens = 0
        slices[-1].append(number)
        tokens += len(ids)
    return slices


async def _openai(service: Service, visit: Visit, fields: dict[str, Any]) -> Response:
    body = await service.aside(Body.model_validate, fields)
    vectors = await _embed(
        service, visit, body, listed(body.input), body.truncate or bool(body.truncate_prompt_tokens)
    )

    def spelled(vector: NDArray[np.float32]) -> Any:
        packed = body.encoding_format == "base64"
        return base64.b64encode(vector.astype("<f4").tobytes()).decode() if packed else vector.tolist()

    def reply() -> Response:
        data = [
            {"object": "embedding", "index": n, "embedding": spelled(each)} for n, each in enumerate(vectors)
        ]
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), visit.outcome.prompt_tokens)
        return Json({"object": "list", "data": data, "model": visit.outcome.model, "usage": usage})

    return await service.aside(reply)


async def _ollama(service: Service, visit: Visit, fields: dict[str, Any]) -> Response:
    """No input only loads the model."""
    body = await service.aside(OllamaBody.model_validate, fields)
    vectors = await _embed(service, visit, body, listed(body.input) if body.input else [], body.truncate)
    figures = {
        "prompt_eval_count": visit.outcome.prompt_tokens,
        **durations(visit.arrived, visit.load_seconds),
    }
    return await service.aside(
        lambda: Json({"model": body.model, "embeddings": [each.tolist() for each in vectors], **figures})
    )


async def _ollama_single(service: Service, visit: Visit, fields: dict[str, Any]) -> Response:
    body = await service.aside(OllamaBody.model_validate, fields)
    if body.input:
        raise RefusalError("this route takes a prompt; input goes to /api/embed")
    vectors = await _embed(service, visit, body, [body.prompt] if body.prompt else [], body.truncate)
    return Json({"embedding": vectors[0].tolist() if vectors else []})


ROUTES = {
    "/v1/embeddings": Route(_openai),
    "/api/embed": Route(_ollama),
    "/api/embeddings": Route(_ollama_single),
}
