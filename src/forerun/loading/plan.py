"""Decides all that can be decided before loading (backend, drafters, context), and then loads."""

import gc
import logging
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

from forerun.backends import gpu, metal
from forerun.cache.pages import pool_pages
from forerun.config.settings import Settings
from forerun.contracts.drafter import Drafter
from forerun.contracts.errors import BackendError, CapacityError
from forerun.contracts.extras import lacking
from forerun.contracts.ops import Backend, KeyValues, Recurrence, Recurrent
from forerun.contracts.policy import DEFAULT_ROLLBACK, Rollback
from forerun.contracts.progress import Progress
from forerun.drafters.dspark.drafter import BlockDrafter
from forerun.drafters.dspark.files import DSparkFile
from forerun.drafters.lookup import LookupDrafter
from forerun.drafters.model import ModelDrafter
from forerun.drafters.mtp import MtpDrafter
from forerun.engine import Engine
from forerun.engine.engine import PREFILL_CHUNK, draft_rows
from forerun.loading.drafting import Drafting, choose_drafters
from forerun.loading.memory import MemoryNeeds, choose_context
from forerun.loading.source import Source
from forerun.models.deepseek4 import DeepSeek4Config
from forerun.models.llama import LlamaConfig
from forerun.models.qwen35 import Mtp
from forerun.util import memory
from forerun.weights.stored import StoredTensor

RUNTIME_BYTES = 192 << 20
"""Compiled kernels, the tokenizer, and a prefill chunk's activations."""

LOGIT_ROWS = 128
"""Rows as wide as the vocabulary that the logits and the sampler keep."""

MAX_SNAPSHOTS = 64
SNAPSHOT_MB = 512
"""Room for the three snapshots of one conversation with Qwen3.6-27B."""

_log = logging.getLogger(__name__)


@runtime_checkable
class OnCard(Protocol):
    """What a backend adds if its memory is not the host's."""

    def available_bytes(self) -> int: ...

    def scratch_bytes(self, rows: int, draws: int, vocabulary: int, queries: int, experts: int = 1) -> int:
        """A bound for one step over the matrices declared so far.

        `queries` is paged attention's width, and `experts` the number that a row uses.
        """


def _wants_gpu(name: str) -> bool:
    if name in gpu.DRIVER_FILES:
        if obstacle := gpu.obstacle(name):
            raise BackendError(f"the {name} backend cannot run here: {obstacle}")
        return True
    if name != "auto" or not gpu.has_driver("cuda"):
        return False
    if obstacle := gpu.obstacle("cuda"):
        _log.info("the GPU is not used: %s", obstacle)
    return not obstacle


def _wants_metal(name: str) -> bool:
    if name != "metal" and not (name == "auto" and metal.is_apple_silicon()):
        return False
    if (obstacle := metal.obstacle()) and name == "metal":
        raise BackendError(f"the metal backend cannot run here: {obstacle}")
    if obstacle:
        _log.info("the GPU is not used: %s", obstacle)
    return not obstacle


def choose_backend(settings: Settings) -> Callable[[], Backend]:
    if _wants_metal(settings.backend):
        from forerun.backends.metal.backend import MetalBackend

        return MetalBackend
    if _wants_gpu(settings.backend):
        from forerun.backends.gpu.backend import GpuBackend

        return GpuBackend
    if settings.backend == "reference":
        from forerun.backends.reference import ReferenceBackend

        return ReferenceBackend
    from forerun.backends.cpu import CpuBackend

    return partial(CpuBackend, settings.threads)


def _note_rollback(settings: Settings, rollback: Rollback | None) -> None:
    if not rollback:
        if settings.rollback or settings.checkpoint_f32 or settings.rollback_threshold:
            _log.warning("the rollback settings have no effect: this model has no recurrent state")
    elif not rollback.exact:
        _log.warning("with F16 checkpoints, speculation can change the text; --checkpoint-f32 ones cannot")
    elif rollback.mode != "checkpoint" and (settings.rollback_threshold or settings.checkpoint_f32):
        _log.warning(
            "rollback is by %s: the threshold and F32 apply only to --rollback checkpoint", rollback.mode
        )


def _step_bytes(backend: Backend, config: LlamaConfig, rows: int, draws: int, on_host: int) -> int:
    if isinstance(backend, OnCard):
        paged = any(isinstance(layer, KeyValues) for layer in config.state)
        queries, used = (
            paged * config.heads * config.head_dim,
            config.mixture.routing.used if config.mixture else 1,
        )
        return backend.scratch_bytes(rows, draws, config.vocab_size, queries, used)
    return on_host


def _round_cache(source: Source) -> None:
    if isinstance(config := source.architecture.config, DeepSeek4Config):
        source.architecture = replace(source.architecture, config=replace(config, cache_rounding=True))
    else:
        _log.warning("--cache-rounding has no effect: it is only for DeepSeek-V4")


class Footprint(NamedTuple):
    """What one model takes on a backend, in bytes."""

    weights: int
    page: int
    position: int
    """A row of the RoPE table. DeepSeek-V4 turns few columns, and spends the rest on scores of its past."""
    logits: int

    @classmethod
    def measure(cls, source: Source, new_backend: Callable[[], Backend], sequences: int) -> "Footprint":
        """Declares the model on a backend of its own, with no context to speak of, and loads nothing."""
        architecture, draws = source.architecture, sequences + draft_rows(sequences)
        logits = 4 * architecture.vocab_size * LOGIT_ROWS
        with closing(new_backend()) as backend:
            architecture.build(backend, 2)
            return cls(
                backend.weight_bytes(),
                backend.page_bytes(architecture.state),
                4 * architecture.config.head_dim,
                _step_bytes(backend, architecture.config, PREFILL_CHUNK + draws, draws, logits),
            )

    @classmethod
    def measure_block(
        cls, block: DSparkFile, source: Source, new_backend: Callable[[], Backend], sequences: int
    ) -> "Footprint":
        """What a block drafter adds to its target, from which it may borrow."""
        config, rows = block.config, sequences * block.config.block
        with closing(new_backend()) as backend:
            target = source.architecture.build(backend, 2)
            before = backend.weight_bytes()
            block.build(backend, target, 2)
            columns = config.trunk.vocab_size if block.vocabulary is None else len(block.vocabulary)
            return cls(
                backend.weight_bytes() - before,
                backend.page_bytes(config.trunk.state),
                4 * (config.trunk.head_dim + 1 + sequences),
                _step_bytes(backend, config.trunk, rows, rows, 4 * columns * (rows + 4 * sequences)),
            )

    @classmethod
    def measure_mtp(
        cls,
        weights: Mapping[str, StoredTensor],
        source: Source,
        new_backend: Callable[[], Backend],
        sequences: int,
    ) -> "Footprint":
        with closing(new_backend()) as backend:
            target = source.architecture.build(backend, 2)
            before, head = backend.weight_bytes(), Mtp(backend, weights, target)
            scratch = _step_bytes(backend, source.architecture.config, sequences, sequences, 0)
            return cls(backend.weight_bytes() - before, backend.page_bytes(head.state), 0, scratch)

    def key_values(self, context: int) -> int:
        return self.page * pool_pages(context)

    def scratch(self, context: int) -> int:
        return self.logits + self.position * context


class Loaded(NamedTuple):
    """Whoever holds this closes the backend."""

    backend: Backend
    engine: Engine


class LoadPlan:
    """Making one opens and checks the model and its drafter, downloading them if need be."""

    def __init__(self, settings: Settings, progress: Progress | None = None) -> None:
        self.settings = settings
        self._new_backend = choose_backend(settings)
        self.source = Source(settings.model, settings.quant, progress)
        if settings.cache_rounding:
            _round_cache(self.source)
        if settings.backend == "auto":
            self._fall_back_to_cpu()
        self.drafting = Drafting(settings, self.source, progress)
        self.drafters = self.drafting.names
        small, block = self.drafting.small, self.drafting.block
        self._footprint = Footprint.measure(self.source, self._new_backend, settings.sequences)
        self._small_footprint = small and Footprint.measure(small, self._new_backend, settings.sequences)
        self._block_footprint = block and Footprint.measure_block(
            block, self.source, self._new_backend, settings.sequences
        )
        mtp = self.drafting.mtp
        self._mtp_footprint = (
            Footprint.measure_mtp(mtp, self.source, self._new_backend, settings.sequences) if mtp else None
        )
        state = self.recurrent_bytes(Recurrence(states=1))
        usual = SNAPSHOT_MB * min(settings.sequences, 2)
        self.snapshot_mb = usual if settings.snapshot_mb is None else settings.snapshot_mb
        snapshots = min(MAX_SNAPSHOTS, (self.snapshot_mb << 20) // state) if state else 0
        recurrent = any(isinstance(layer, Recurrent) for layer in self.source.architecture.state)
        policy = settings.rollback_policy if recurrent else DEFAULT_ROLLBACK  # rings need no undoing
        self.rollback = policy._replace(snapshots=snapshots) if state else None
        """None for a model whose state is all in pages."""
        self._recurrent = self.recurrent_bytes(
            (self.rollback or DEFAULT_ROLLBACK).storage(settings.sequences)
        )
        self._small_recurrent = small and self.recurrent_bytes(
            DEFAULT_ROLLBACK.storage(settings.sequences), small
        )
        _note_rollback(settings, self.rollback if recurrent else None)

    def _fall_back_to_cpu(self) -> None:
        """If the backend that was found lacks the model's ops or weight types."""
        architecture = self.source.architecture
        needs = [*architecture.config.extras, *(tensor.kind for tensor in architecture.weights.values())]
        with closing(self._new_backend()) as backend:
            missing = lacking(backend, needs)
        if missing:
            _log.info(
                "the GPU is not used: the %s backend does not support %s", backend.name, ", ".join(missing)
            )
            self._new_backend = choose_backend(replace(self.settings, backend="cpu"))

    def recurrent_bytes(self, storage: Recurrence, source: Source | None = None) -> int:
        with closing(self._new_backend()) as backend:
            return backend.recurrent_bytes((source or self.source).architecture.state, storage)

    def widening(self, kind: str) -> float:
        """What weights of this type take on the backend, over what they take in the file."""
        sample = replace(self.source.architecture.weights["token_embd.weight"], kind=kind, shape=(8192, 4096))
        with closing(self._new_backend()) as backend:
            backend.matrix(sample)
            return backend.weight_bytes() / sample.nbytes

    def needs(self, context: int) -> MemoryNeeds:
        drafters = (
            (self._small_footprint, self._small_context(context)),
            (self._block_footprint, context),
            (self._mtp_footprint, context),
        )
        drafter = (self._small_recurrent or 0) + sum(
            each.weights + each.key_values(length) + each.scratch(length) for each, length in drafters if each
        )
        own, pool = self._footprint, max(context, self.settings.kv_tokens or 0)
        histories = 4 * self.settings.sequences * context  # the token ids that penalties count
        scratch = RUNTIME_BYTES + own.scratch(context) + histories
        return MemoryNeeds(own.weights, own.key_values(pool), drafter, scratch, self._recurrent)

    def available(self) -> tuple[int, str | None]:
        """The free memory, and the card that it is on, if any."""
        with closing(self._new_backend()) as backend:
            if isinstance(backend, OnCard):
                return backend.available_bytes(), backend.describe()
        return memory.available_memory(), None

    @cached_property
    def context(self) -> int:
        """Raises CapacityError if the model, or the context that was asked for, does not fit."""
        trained = self.source.architecture.max_context
        available, card = self.available()
        try:
            return choose_context(self.source.name, self.settings.context, trained, self.needs, available)
        except CapacityError as error:
            problem = str(error)
            if self.rollback and (self.rollback.snapshots or self.settings.sequences > 1):
                problem += "; a lower --snapshot-mb or --sequences shrinks the recurrent state"
            if card:
                problem = f"on {card}, {problem}; --cpu uses the host's memory instead"
            raise CapacityError(problem) from None

    def load(self, progress: Progress | None = None) -> Loaded:
        context, sequences = self.context, self.settings.sequences
        backend = self._new_backend()
        try:
            self._announce(backend)
            model = self.source.architecture.build(backend, context)
            small, block, length = self.drafting.small, self.drafting.block, self._small_context(context)
            network = block and block.build(backend, model, context)
            small_model = small and small.architecture.build(backend, length)
            head = Mtp(backend, self.drafting.mtp, model) if self.drafting.mtp else None
            backend.load(progress)
            drafters: list[Drafter] = [LookupDrafter()] if "lookup" in self.drafters else []
            if network:
                drafters.append(BlockDrafter(backend, network, context=context, sequences=sequences))
            if head:
                drafters.append(MtpDrafter(backend, head, context=context, sequences=sequences))
            if small_model:
                drafters.append(ModelDrafter(backend, small_model, context=length, sequences=sequences))
            rollback = self.rollback or DEFAULT_ROLLBACK
            engine = Engine(
                backend,
                model,
                context=context,
                drafters=drafters,
                sequences=sequences,
                rollback=rollback,
                traffic=self.source.architecture.bytes_read,
                pool_tokens=self.settings.kv_tokens,
            )
            if folder := self.settings.kv_disk_dir:
                weights = "\n".join(tensor.origin for tensor in self.source.checkpoint.tensors.values())
                engine.keep_pages(Path(folder).absolute(), self.settings.kv_disk_space_mb << 20, weights)
        except BaseException:
            backend.close()
            raise
        if isinstance(backend, OnCard):
            gc.collect()  # recording makes a full collection due, which would stall a reply for 100 steps
        return Loaded(backend, engine)

    def _small_context(self, context: int) -> int:
        small = self.drafting.small
        return min(context, small.architecture.max_context) if small else 0

    def _announce(self, backend: Backend) -> None:
        policy = self.settings.policy(backend.name, choose_drafters(self.settings, self.drafters))
        drafting = (
            f"{' + '.join(policy.drafters)} ({policy.scheduler} scheduler)" if policy.drafters else "off"
        )
        _log.info(
            "%s on %s; context %d; drafting %s", self.source.name, backend.describe(), self.context, drafting
        )
        if quant := self.source.checkpoint.quant:
            _log.info("weights rounded to %s (--quant none keeps them as they are)", quant)
        elif self.settings.quant and self.source.checkpoint.format == "gguf":
            _log.warning("--quant has no effect on a GGUF, which is used as it is")
        if (small := self.drafting.small) and (quant := small.checkpoint.quant):
            _log.info("draft model %s rounded to %s", small.name, quant)
        if block := self.drafting.block:
            config = block.config
            _log.info(
                "drafter %s: %d drafts a block; Markov head: %s; confidence: %s",
                self.drafting.block_name,
                config.block - config.first_row,
                config.markov,
                "yes" if config.confident else "no",
            )
