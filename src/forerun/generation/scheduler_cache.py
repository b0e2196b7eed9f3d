"""Keeps what the cost scheduler has learnt about one model, on one backend, from each start to the next."""

import hashlib
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from forerun.loading.plan import Loaded, LoadPlan
from forerun.scheduling import learnt
from forerun.util import checksummed
from forerun.weights.local import weight_paths
from forerun.weights.model_cache import ModelCache

MAX_BYTES = 1 << 20

SAVE_SECONDS = 60.0
"""An idle engine saves at most this often, so that a process which is killed has lost little."""


class SchedulerCache:
    """A file that is missing, damaged or unwritable only means that the scheduler learns it all again."""

    def __init__(self, schedulers: Mapping[Path, learnt.Learner]) -> None:
        self._schedulers = schedulers
        self._due = time.monotonic() + SAVE_SECONDS
        for path, scheduler in schedulers.items():
            if data := checksummed.load(path, MAX_BYTES):
                learnt.restore(scheduler, data)

    @classmethod
    def open(cls, plan: LoadPlan, loaded: Loaded) -> "SchedulerCache | None":
        """The file lies with the model's other caches, and is named for all that decides a step's cost."""
        settings, checkpoint = plan.settings, plan.source.checkpoint
        if not settings.scheduler_cache or not plan.drafters:
            return None
        setup = (
            loaded.backend.describe(),
            checkpoint.quant,
            plan.drafters,
            settings.draft_model,
            plan.rollback,
        )
        cache = ModelCache(weight_paths(checkpoint.path)[0])
        with suppress(OSError):
            cache.create()
        name, engine = hashlib.sha256(ascii(setup).encode()).hexdigest()[:16], loaded.engine
        schedulers: dict[str, learnt.Learner] = {"scheduler": engine.speculator.cost_scheduler}
        if engine.device_loop:
            schedulers["scheduler-loop"] = engine.device_loop.scheduler
        return cls({cache.folder / f"{kind}-{name}.learnt": each for kind, each in schedulers.items()})

    def save_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self.save()

    def save(self) -> None:
        """Not if nothing has been measured, nor once the model's caches have been removed."""
        self._due = time.monotonic() + SAVE_SECONDS
        with suppress(OSError):
            for path, scheduler in self._schedulers.items():
                if scheduler.curve.measured and path.parent.exists():
                    checksummed.save(path, learnt.dump(scheduler))
