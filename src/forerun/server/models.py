"""The models behind the routes. Here is the simple case: one, which stays loaded, and answers to any name."""

import asyncio
import math
import time
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

from forerun.config.settings import Settings
from forerun.contracts.errors import ModelError
from forerun.contracts.progress import Progress
from forerun.generation.chat import ChatModel
from forerun.generation.embedding import EmbeddingModel
from forerun.loading.embedding import EmbeddingPlan
from forerun.loading.opening import holdings
from forerun.loading.plan import LoadPlan
from forerun.server.visit import Visit
from forerun.weights.store import StoredModel, describe
from forerun.weights.store_others import Found

Model: TypeAlias = ChatModel | EmbeddingModel
Plan: TypeAlias = LoadPlan | EmbeddingPlan


def load_model(plan: Plan, progress: Progress | None = None) -> Model:
    return ChatModel(plan, progress) if isinstance(plan, LoadPlan) else EmbeddingModel(plan, progress)


def files_of(plan: Plan) -> StoredModel:
    """The record of a model that may lie outside any store."""
    if stored := describe(Found(plan.source.name, plan.source.checkpoint.path, "huggingface")):
        return stored
    raise ModelError(f"{plan.source.name}: its files were removed while it was loading")


@dataclass(eq=False)
class Resident:
    """A model that is loaded."""

    stored: StoredModel
    model: Model
    sizes: dict[str | None, int]
    """The bytes that its plan counts, by card, or under None for the host."""
    keep_alive: float = math.inf
    """The seconds for which it may stay idle."""
    requests: int = 0
    last_used: float = field(default_factory=time.time)
    expiry: asyncio.TimerHandle | None = None

    @classmethod
    def of(cls, model: Model, stored: StoredModel | None = None) -> "Resident":
        plan = model.plan
        return cls(
            stored or files_of(plan), model, {card: held.size for card, held in holdings(plan).items()}
        )

    @property
    def size(self) -> int:
        return sum(self.sizes.values())

    @property
    def name(self) -> str:
        return self.stored.name

    @property
    def is_running(self) -> bool:
        return not isinstance(self.model, ChatModel) or self.model.is_running


class Models(Protocol):
    """Lives on the event loop."""

    settings: Settings

    @property
    def residents(self) -> list[Resident]:
        """The default model first, if it is loaded."""

    @property
    def is_healthy(self) -> bool: ...

    async def listed(self) -> list[StoredModel]:
        """All that a request may name, the default first."""

    async def find(self, name: str, or_default: bool) -> StoredModel:
        """Refuses a name that is not stored, unless the default may stand in."""

    async def plan(self, stored: StoredModel) -> Plan:
        """Loads no weights."""

    async def acquire(self, stored: StoredModel, visit: Visit) -> Resident:
        """Loads the model if need be. It then stays until `release`."""

    def release(self, resident: Resident, keep_alive: float | None = None) -> None: ...

    def unload(self, stored: StoredModel) -> bool:
        """As soon as it is idle. False if this server keeps its model."""


class OneModel(Models):
    def __init__(self, model: Model) -> None:
        self.settings = model.plan.settings
        self._resident = Resident.of(model)

    @property
    def residents(self) -> list[Resident]:
        return [self._resident]

    @property
    def is_healthy(self) -> bool:
        return self._resident.is_running

    async def listed(self) -> list[StoredModel]:
        return [self._resident.stored]

    async def find(self, name: str, or_default: bool) -> StoredModel:
        return self._resident.stored

    async def plan(self, stored: StoredModel) -> Plan:
        return self._resident.model.plan

    async def acquire(self, stored: StoredModel, visit: Visit) -> Resident:
        self._resident.requests += 1
        return self._resident

    def release(self, resident: Resident, keep_alive: float | None = None) -> None:
        resident.requests -= 1

    def unload(self, stored: StoredModel) -> bool:
        return False
