"""Decides where an embedding model runs and how long its inputs may be, and then loads it."""

import logging
from contextlib import closing
from dataclasses import replace
from functools import cached_property

from forerun.config.settings import Settings
from forerun.contracts.backend import StepSize
from forerun.contracts.progress import Progress
from forerun.engine.embedder import Embedder, step_limits
from forerun.loading.backends import Budget, choose_backend, memory_of, or_cpu
from forerun.loading.memory import RUNTIME_BYTES, MemoryNeeds, choose_context, default_context
from forerun.models.embedding.bert import is_bert
from forerun.models.embedding.source import EmbeddingSource
from forerun.weights.checkpoint import Checkpoint

_log = logging.getLogger(__name__)


class EmbeddingPlan:
    """As `LoadPlan`, for an embedding model."""

    def __init__(self, settings: Settings, checkpoint: Checkpoint, available: Budget = None) -> None:
        self.settings, self._budget = settings, available
        rounding_asked = settings.quant or settings.model.lower().endswith(f":{checkpoint.quant}")
        if is_bert(checkpoint.metadata) and not rounding_asked:
            # It is small, and its vectors may be compared with those that another engine made.
            checkpoint = replace(checkpoint, quant=None)
        self.source = EmbeddingSource(checkpoint)
        architecture = self.source.architecture
        settings = settings.with_kv_type("f16")  # nothing is kept from one step to the next
        self.new_backend = or_cpu(choose_backend(settings), settings, architecture.weights)
        with closing(self.new_backend()) as backend:
            architecture.build(backend, 2)
            self._weights, self._page = backend.weight_bytes(), backend.page_bytes(architecture.state)
            self._scratch_bytes = backend.scratch_bytes

    def needs(self, context: int) -> MemoryNeeds:
        architecture = self.source.architecture
        limits = step_limits(context, architecture.causal)
        step = self._scratch_bytes(StepSize(limits.rows, 0, 0, architecture.queries))
        scratch = RUNTIME_BYTES + step + 4 * architecture.width * (limits.rows + context)
        return MemoryNeeds(self._weights, limits.pages * self._page, 0, scratch)

    def available(self) -> tuple[int, str | None]:
        return memory_of(self.new_backend, self._budget, self.settings.gpu_memory)[:2]

    @property
    def usual_context(self) -> int:
        """What was asked for, or else what it was trained for; never more than it has positions."""
        asked, trained = self.settings.context, self.source.pipeline.max_tokens
        positions = self.source.architecture.max_context
        return min(positions, asked or default_context(trained or positions))

    @cached_property
    def context(self) -> int:
        """The most tokens in one input. Raises CapacityError if the model does not fit."""
        usual = self.usual_context
        asked = usual if self.settings.context else None
        return choose_context(self.source.name, asked, usual, self.needs, self.available()[0])

    def load(self, progress: Progress | None = None) -> Embedder:
        """Whoever holds the result closes it."""
        source, context, backend = self.source, self.context, self.new_backend()
        architecture = source.architecture
        try:
            _log.info("%s on %s; embeds inputs of up to %d tokens", source.name, backend.describe(), context)
            if quant := source.checkpoint.quant:
                _log.info("weights rounded to %s (--quant none keeps them as they are)", quant)
            encoder = architecture.build(backend, context)
            backend.load(progress)
            return Embedder(
                backend, encoder, architecture.state, context, architecture.causal, source.pipeline.pooling
            )
        except BaseException:
            backend.close()
            raise
