"""Several models in one memory budget: each loads when a request names it, and leaves when it is idle."""

import asyncio
import gc
import logging
import math
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from forerun.config.settings import Settings
from forerun.contracts.errors import BackendError, CapacityError, ModelError
from forerun.contracts.progress import Progress
from forerun.loading.opening import holdings, open_plan
from forerun.server.errors import RefusalError
from forerun.server.models import Model, Models, Plan, Resident, files_of, load_model
from forerun.server.visit import ClientLeftError, Visit
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.store import StoredModel, find_stored, stored_models

MAX_NAME = 256
MAX_ALIASES = 256

_log = logging.getLogger(__name__)


class _Waiter(NamedTuple):
    stored: StoredModel
    admitted: asyncio.Future[Resident]


class _Fitted(NamedTuple):
    plan: Plan
    sizes: dict[str | None, int]


class ModelPool(Models):
    """Requests for models that are not loaded wait in one line, and one model loads at a time.

    Requests for loaded models pass them, except while the first in line waits for a busy model's room:
    a model that kept taking requests would never be idle.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._default: StoredModel | None = None
        self._for_default: dict[str, Any] = {}
        self._loaded: dict[str, Resident] = {}
        self._aliases: dict[str, str] = {}  # spellings in use, which must outlast a loaded model's files
        self._budgets: dict[str | None, int] = {}  # by card, or for the host
        self._line: list[_Waiter] = []
        self._serving: asyncio.Task[None] | None = None
        self._making_room = False
        self._changed = asyncio.Event()
        # One thread, so that a model's memory is free before the next one takes it.
        self._loader = ThreadPoolExecutor(1, "forerun-loader")

    def load_default(self, progress: Progress | None = None) -> None:
        """Before the server starts. Only this may download."""
        name = self.settings.default_model or self.settings.model
        try:
            fitted = self._fit(replace(self.settings, model=name), set(), progress)
            stored, checkpoint = find_stored(name), fitted.plan.source.checkpoint
            self._default = stored if stored and stored.path == checkpoint.path else files_of(fitted.plan)
            self._for_default = _own_settings(self.settings, checkpoint)
            self._add(self._default, fitted, load_model(fitted.plan, progress))
        except (ModelError, CapacityError) as error:
            if self.settings.default_model or not stored_models():
                raise
            self._default = None
            _log.warning("there is no default model, so each request must name a stored one: %s", error)

    def close(self) -> None:
        self._loader.shutdown()
        while self._loaded:
            self._loaded.popitem()[1].model.close()

    @property
    def residents(self) -> list[Resident]:
        return sorted(
            self._loaded.values(), key=lambda each: (not self._is_default(each.stored), -each.last_used)
        )

    @property
    def is_healthy(self) -> bool:
        """A model whose engine has stopped is loaded again by its next request."""
        return True

    async def listed(self) -> list[StoredModel]:
        default = [self._default] if self._default else []
        by_name: dict[str, StoredModel] = {}
        for each in (*default, *await asyncio.to_thread(stored_models), *(r.stored for r in self.residents)):
            by_name.setdefault(each.name, each)
        return list(by_name.values())

    async def find(self, name: str, or_default: bool) -> StoredModel:
        stored = await asyncio.to_thread(find_stored, name) if 0 < len(name) <= MAX_NAME else None
        if stored and not stored.is_drafter:
            if len(self._aliases) >= MAX_ALIASES:
                self._aliases.clear()
            self._aliases[name] = stored.name
            return stored
        plain = name.removesuffix(":latest")
        if resident := self._loaded.get(self._aliases.get(name, plain)):
            return resident.stored
        if self._default and (or_default or plain == self._default.name):
            return self._default
        raise RefusalError(
            f"model {name!r:.100} not found; `forerun pull` stores one", 404, "model_not_found"
        )

    async def plan(self, stored: StoredModel) -> Plan:
        if resident := self._ready(stored):
            return resident.model.plan
        return await asyncio.to_thread(open_plan, self._settings_for(stored), headers_only=True)

    async def acquire(self, stored: StoredModel, visit: Visit) -> Resident:
        if not self._making_room and (resident := self._ready(stored)):
            return self._hold(resident)
        waiter = _Waiter(stored, asyncio.get_running_loop().create_future())
        self._line.append(waiter)
        if not self._serving or self._serving.done():
            self._serving = asyncio.create_task(self._serve_line())
        try:
            endings: list[asyncio.Future[Any]] = [waiter.admitted, visit.left]
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        finally:
            if not waiter.admitted.done():
                self._line.remove(waiter)
                self._changed.set()
        if not waiter.admitted.done():
            raise ClientLeftError
        return waiter.admitted.result()

    def release(self, resident: Resident, keep_alive: float | None = None) -> None:
        resident.requests -= 1
        resident.last_used = time.time()
        resident.keep_alive = resident.keep_alive if keep_alive is None else keep_alive
        self._time_out(resident)
        self._changed.set()

    def unload(self, stored: StoredModel) -> bool:
        if resident := self._loaded.get(stored.name):
            resident.keep_alive = 0
            self._time_out(resident)
        if self._is_default(stored) and not stored.path.exists():
            self._default = None
        return True

    def _is_default(self, stored: StoredModel) -> bool:
        return self._default is not None and stored.name == self._default.name

    def _ready(self, stored: StoredModel) -> Resident | None:
        """Not if other weights have taken its name since it was loaded."""
        resident = self._loaded.get(stored.name)
        return (
            resident if resident and resident.is_running and resident.stored.digest == stored.digest else None
        )

    def _hold(self, resident: Resident) -> Resident:
        resident.requests += 1
        if resident.expiry:
            resident.expiry.cancel()
        return resident

    def _time_out(self, resident: Resident) -> None:
        if resident.expiry:
            resident.expiry.cancel()
        if resident.requests or resident.keep_alive == math.inf:
            return
        if resident.keep_alive:
            resident.expiry = asyncio.get_running_loop().call_later(
                resident.keep_alive, self._evict, resident
            )
        else:
            self._evict(resident)

    def _evict(self, resident: Resident) -> None:
        def close(model: Model) -> None:
            model.close()
            gc.collect()

        if resident.expiry:
            resident.expiry.cancel()
        del self._loaded[resident.name]
        _log.info("unloaded %s", resident.name)
        self._loader.submit(close, resident.model)

    async def _serve_line(self) -> None:
        while self._admit():
            stored = self._line[0].stored
            try:
                await self._load(stored)
            except Exception as error:
                if isinstance(error, CapacityError | BackendError):
                    error = RefusalError(str(error), code="model_cannot_load")
                for waiter in self._waiting_for(stored):
                    self._line.remove(waiter)
                    waiter.admitted.set_exception(error)

    def _admit(self) -> bool:
        """Lets in all whose model is loaded. True if others still wait."""
        for waiter in list(self._line):
            if resident := self._ready(waiter.stored):
                self._line.remove(waiter)
                waiter.admitted.set_result(self._hold(resident))
        return bool(self._line)

    def _waiting_for(self, stored: StoredModel) -> list[_Waiter]:
        return [
            each
            for each in self._line
            if (each.stored.name, each.stored.digest) == (stored.name, stored.digest)
        ]

    async def _load(self, stored: StoredModel) -> None:
        """A model that is refused by its plan unloads no other."""
        in_loader = partial(asyncio.get_running_loop().run_in_executor, self._loader)
        cards = {card for each in self._loaded.values() for card in each.sizes}
        fitted = await in_loader(self._fit, self._settings_for(stored), cards)
        self._making_room = True
        try:
            while self._waiting_for(stored) and (leaving := self._room_for(stored, fitted)) is None:
                self._changed.clear()
                await self._changed.wait()
        finally:
            self._making_room = False
        if not self._waiting_for(stored):
            return
        for resident in leaving or ():
            self._evict(resident)
        self._admit()
        resident = self._add(stored, fitted, await in_loader(load_model, fitted.plan))
        self._admit()
        self._time_out(resident)  # in case its requests have left

    def _room_for(self, stored: StoredModel, fitted: _Fitted) -> list[Resident] | None:
        """The idle models to unload, least recently used first. None if a busy one would have to go too."""
        outdated = self._loaded.get(stored.name)
        if outdated and outdated.requests:
            return None
        leaving = [outdated] if outdated else []
        others = [each for each in self._loaded.values() if each is not outdated]
        lacking = {
            card: size + sum(each.sizes.get(card, 0) for each in others) - self._budgets[card]
            for card, size in fitted.sizes.items()
        }
        for each in sorted(others, key=lambda each: each.last_used):
            if not each.requests and any(lacking.get(card, 0) > 0 for card in each.sizes):
                leaving.append(each)
                lacking = {card: size - each.sizes.get(card, 0) for card, size in lacking.items()}
        return leaving if max(lacking.values()) <= 0 else None

    def _add(self, stored: StoredModel, fitted: _Fitted, model: Model) -> Resident:
        self._loaded[stored.name] = Resident(stored, model, fitted.sizes, self.settings.keep_alive)
        self._default = stored if self._is_default(stored) else self._default
        return self._loaded[stored.name]

    def _settings_for(self, stored: StoredModel) -> Settings:
        """By its path, so that nothing is downloaded."""
        own = self._for_default if self._is_default(stored) else {"draft_model": None, "chat_template": None}
        return replace(self.settings, model=str(stored.path), download_drafter=False, **own)

    def _fit(
        self, settings: Settings, cards_in_use: set[str | None], progress: Progress | None = None
    ) -> _Fitted:
        """As if it had the whole budget, so that a model's context does not depend on what else is loaded.

        Free memory tells the budget only where no model is loaded: one has not touched all that it may take.
        """
        given = self.settings.memory_mb and self.settings.memory_mb << 20
        known = {card: self._budgets[card] for card in cards_in_use}
        plan = open_plan(settings, progress, available=given or known)
        held = holdings(plan)
        self._budgets |= {card: given or known.get(card) or max(each) for card, each in held.items()}
        return _Fitted(plan, {card: each.size for card, each in held.items()})


def _own_settings(settings: Settings, default: Checkpoint) -> dict[str, Any]:
    """What loads the default model again as it was, with the type that its name gave, and no download."""
    drafter = settings.draft_model
    if drafter and not Path(drafter).exists() and (stored := find_stored(drafter)):
        drafter = str(stored.path)
    return {"draft_model": drafter} | ({"quant": default.quant or "none"} if default.format != "gguf" else {})
