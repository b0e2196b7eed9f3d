"""Decides all that can be decided before loading (backend, drafters, context), and then loads."""

import logging
from collections.abc import Callable
from contextlib import closing
from functools import cached_property, partial
from typing import NamedTuple

from forerun.api.source import Source
from forerun.core import memory
from forerun.core.errors import BackendError, ModelError, SettingsError
from forerun.core.memory import MemoryNeeds
from forerun.core.ops import Backend, Progress
from forerun.core.settings import Settings
from forerun.engine import Engine
from forerun.speculation.cost import CostScheduler
from forerun.speculation.draft_model import ModelDrafter
from forerun.speculation.lookup import LookupDrafter
from forerun.state.pages import pool_pages

RUNTIME_BYTES = 192 << 20
"""Compiled kernels, the tokenizer, and a prefill chunk's activations."""

LOGIT_ROWS = 128
"""Rows as wide as the vocabulary that the logits and the sampler keep."""

_log = logging.getLogger(__name__)


def choose_backend(settings: Settings) -> Callable[[], Backend]:
    if settings.backend in ("auto", "cpu"):
        from forerun.backends.cpu import CpuBackend

        return partial(CpuBackend, settings.threads)
    if settings.backend == "reference":
        from forerun.backends.reference import ReferenceBackend

        return ReferenceBackend
    raise BackendError(f"the {settings.backend} backend is not available in this version; use --backend cpu")


def _choose_drafters(settings: Settings) -> tuple[str, ...]:
    if settings.draft == ("auto",):
        return ("lookup", "model") if settings.draft_model else ("lookup",)
    if "model" in settings.draft and not settings.draft_model:
        raise SettingsError("--draft model needs a model to draft with: name one with --draft-model")
    if settings.draft_model and "model" not in settings.draft:
        _log.warning("the draft model is not used, because of --draft %s", ",".join(settings.draft))
    return tuple(name for name in settings.draft if name != "none")


class Footprint(NamedTuple):
    """What one model takes on a backend, in bytes."""

    weights: int
    page: int
    position: int
    """A row of the RoPE table."""
    logits: int

    @classmethod
    def measure(cls, source: Source, new_backend: Callable[[], Backend]) -> "Footprint":
        """Declares the model on a backend of its own, with no context to speak of, and loads nothing."""
        architecture = source.architecture
        with closing(new_backend()) as backend:
            architecture.build(backend, 2)
            return cls(
                backend.weight_bytes(),
                backend.page_bytes(architecture.state),
                4 * max(layer.head_dim for layer in architecture.state),
                4 * architecture.vocab_size * LOGIT_ROWS,
            )

    def key_values(self, context: int) -> int:
        return self.page * pool_pages(context)

    def scratch(self, context: int) -> int:
        return self.logits + self.position * context


class Loaded(NamedTuple):
    """Whoever holds this closes the backend."""

    backend: Backend
    engine: Engine


class Plan:
    """Making one opens and checks the model and its drafter, downloading them if need be."""

    def __init__(self, settings: Settings, progress: Progress | None = None) -> None:
        self.settings = settings
        self.drafters = _choose_drafters(settings)
        self._new_backend = choose_backend(settings)
        self.source = Source(settings.model, settings.quant, progress)
        self.draft_source: Source | None = None
        if settings.draft_model and "model" in self.drafters:
            self.draft_source = Source(settings.draft_model, progress=progress)
            difference = self.source.tokenizer.difference(self.draft_source.tokenizer)
            if difference:
                raise ModelError(f"the draft model has another vocabulary than the model: {difference}")
        self._footprint = Footprint.measure(self.source, self._new_backend)
        self._draft_footprint = self.draft_source and Footprint.measure(self.draft_source, self._new_backend)

    def needs(self, context: int) -> MemoryNeeds:
        drafter = 0
        if draft := self._draft_footprint:
            length = self._draft_context(context)
            drafter = draft.weights + draft.key_values(length) + draft.scratch(length)
        own = self._footprint
        histories = 4 * self.settings.sequences * context  # the token ids that penalties count
        scratch = RUNTIME_BYTES + own.scratch(context) + histories
        return MemoryNeeds(own.weights, own.key_values(context), drafter, scratch)

    @cached_property
    def context(self) -> int:
        """Raises CapacityError if the model, or the context that was asked for, does not fit."""
        trained = self.source.architecture.max_context
        available = memory.available_memory()
        return memory.choose_context(self.source.name, self.settings.context, trained, self.needs, available)

    def load(self, progress: Progress | None = None) -> Loaded:
        context, sequences = self.context, self.settings.sequences
        backend = self._new_backend()
        try:
            self._announce(backend)
            model = self.source.architecture.build(backend, context)
            length = self._draft_context(context)
            small = self.draft_source and self.draft_source.architecture.build(backend, length)
            backend.load(progress)
            drafters = [
                *([LookupDrafter()] if "lookup" in self.drafters else []),
                *([ModelDrafter(backend, small, context=length, sequences=sequences)] if small else []),
            ]
            engine = Engine(
                backend,
                model,
                context=context,
                drafters=drafters,
                scheduler=CostScheduler(),
                sequences=sequences,
            )
        except BaseException:
            backend.close()
            raise
        return Loaded(backend, engine)

    def _draft_context(self, context: int) -> int:
        return min(context, self.draft_source.architecture.max_context) if self.draft_source else 0

    def _announce(self, backend: Backend) -> None:
        drafting = " + ".join(self.drafters) or "off"
        _log.info(
            "%s on %s; context %d; drafting %s", self.source.name, backend.describe(), self.context, drafting
        )
        if quant := self.source.checkpoint.quant:
            _log.info("weights rounded to %s (--quant none keeps them as they are)", quant)
        if self.draft_source and (quant := self.draft_source.checkpoint.quant):
            _log.info("draft model %s rounded to %s", self.draft_source.name, quant)
