"""The routes that tell which models there are, in each API's form."""

import asyncio
import math
import time
from functools import lru_cache
from pathlib import Path
from typing import Any

from fastapi import APIRouter
from starlette.responses import Response

from forerun.generation.embedding import EmbeddingModel
from forerun.loading.embedding import EmbeddingPlan
from forerun.loading.opening import is_embedding_model
from forerun.server.apis.ollama.reply import timestamp
from forerun.server.apis.ollama.request import Named
from forerun.server.errors import Json
from forerun.server.models import Plan, Resident
from forerun.server.service import Route, Service
from forerun.server.visit import Visit
from forerun.weights.store import StoredModel

CENTURY = 100 * 365 * 86400
"""Ollama's clients show an expiry this far off as none."""

_SHOWN_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "repeat_penalty")


@lru_cache(1024)
def _embeds(path: Path, digest: str) -> bool:
    """Reading a GGUF's header takes a while. The digest tells when to read it again."""
    return is_embedding_model(path)


async def _card(service: Service, stored: StoredModel) -> dict[str, Any]:
    """For OpenAI's clients and Anthropic's at once."""
    resident = next((each for each in service.models.residents if each.name == stored.name), None)
    context = resident and resident.model.context
    if resident:
        embeds = isinstance(resident.model, EmbeddingModel)
    else:
        embeds = await asyncio.to_thread(_embeds, stored.path, stored.digest)
    return {
        "id": stored.name,
        "object": "model",
        "created": service.started,
        "owned_by": "forerun",
        "context_length": context,
        "loaded": bool(resident),
        "embedding": embeds,
        "type": "model",
        "display_name": stored.name,
        "created_at": timestamp(service.started),
        "lifecycle": "active",
        "max_input_tokens": context,
    }


def _details(stored: StoredModel, plan: Plan | None = None) -> dict[str, Any]:
    return {
        "parent_model": "",
        "format": stored.format,
        "family": stored.architecture,
        "families": [stored.architecture],
        "parameter_size": _rounded(_parameters(plan)) if plan else "",
        "quantization_level": stored.type,
    }


def _parameters(plan: Plan) -> int:
    return sum(math.prod(tensor.shape) for tensor in plan.source.checkpoint.tensors.values())


def _rounded(count: int) -> str:
    return f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.1f}M"


def _tag(stored: StoredModel, plan: Plan | None = None) -> dict[str, Any]:
    """Open WebUI finds no model whose name lacks a tag."""
    name = stored.name if ":" in stored.name else f"{stored.name}:latest"
    return {
        "name": name,
        "model": name,
        "modified_at": timestamp(stored.modified),
        "size": stored.weight_bytes,
        "digest": stored.digest,
        "details": _details(stored, plan),
    }


def _process(resident: Resident) -> dict[str, Any]:
    idle_since = time.time() if resident.requests else resident.last_used
    return _tag(resident.stored, resident.model.plan) | {
        "size": resident.size,
        "size_vram": resident.size - resident.sizes.get(None, 0),
        "expires_at": timestamp(idle_since + min(resident.keep_alive, CENTURY)),
        "context_length": resident.model.context,
        "requests": resident.requests,
    }


def _abilities(plan: Plan) -> dict[str, Any]:
    if isinstance(plan, EmbeddingPlan):
        return {"capabilities": ["embedding"], "template": "", "parameters": ""}
    tokenizer = plan.source.tokenizer
    template = tokenizer.template_source(with_tools=True)
    settings = plan.settings.with_model_defaults(tokenizer.sampling_defaults)
    able = {
        "completion": True,
        "tools": bool(template),
        "thinking": any(word in template for word in ("think", "reasoning")),
        "insert": tokenizer.can_infill,
    }
    return {
        "capabilities": [name for name in able if able[name]],
        "template": template,
        "parameters": "\n".join(f"{name} {getattr(settings, name)}" for name in _SHOWN_SETTINGS),
    }


def _shown(stored: StoredModel, plan: Plan) -> Response:
    family = stored.architecture
    information = {
        "general.architecture": family,
        "general.basename": stored.name,
        "general.parameter_count": _parameters(plan),
        f"{family}.context_length": plan.source.architecture.max_context,
    }
    if isinstance(plan, EmbeddingPlan):
        information[f"{family}.embedding_length"] = plan.source.architecture.width
    return Json(
        {
            "modified_at": timestamp(stored.modified),
            "details": _details(stored, plan),
            "model_info": information,
            **_abilities(plan),
            "modelfile": f"FROM {stored.name}\n",
            "license": "",
        }
    )


async def _show(service: Service, visit: Visit, fields: dict[str, Any]) -> Response:
    stored = await service.models.find(Named.model_validate(fields).model, or_default=False)
    visit.outcome.model = stored.name
    return await service.aside(_shown, stored, await service.models.plan(stored))


ROUTES = {"/api/show": Route(_show, counted=False)}


def router(service: Service) -> APIRouter:
    routes, models = APIRouter(), service.models

    @routes.get("/v1/models")
    async def cards() -> Response:
        data = [await _card(service, each) for each in await models.listed()]
        first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
        return Json({"object": "list", "data": data, "has_more": False, "first_id": first, "last_id": last})

    @routes.get("/v1/models/{name:path}")
    async def card(name: str) -> Response:
        return Json(await _card(service, await models.find(name, or_default=True)))

    @routes.api_route("/api/tags", methods=["GET", "HEAD"])
    async def tags() -> Response:
        return Json({"models": [_tag(each) for each in await models.listed()]})

    @routes.get("/api/ps")
    async def processes() -> Response:
        return Json({"models": [_process(each) for each in models.residents]})

    return routes
