"""Decides all that can be decided before loading (backend, drafters, context), and then loads."""

import gc
import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from copy import copy
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from forerun.cache.windows import PoolSize
from forerun.config.settings import Settings
from forerun.contracts.backend import Backend
from forerun.contracts.drafter import Drafter
from forerun.contracts.errors import BackendError, CapacityError, ModelError
from forerun.contracts.kv_types import F16
from forerun.contracts.policy import DEFAULT_ROLLBACK, Rollback
from forerun.contracts.progress import Progress
from forerun.contracts.state import Recurrence, Recurrent
from forerun.drafters.source import Footprint
from forerun.engine import Engine, draft_rows
from forerun.layers.transformer import Transformer
from forerun.loading.backends import (
    Budget,
    choose_backend,
    memories_of,
    memory_of,
    or_cpu,
    shares_host_memory,
    start_compiling,
)
from forerun.loading.drafting import choose_drafters, find_drafters
from forerun.loading.kv_types import kept_in_f16, smaller_types
from forerun.loading.memory import (
    RUNTIME_BYTES,
    MemoryNeeds,
    choose_context,
    default_context,
    largest_context,
    report_context,
)
from forerun.loading.placing import Pins, Planner, Split
from forerun.models.source import Source
from forerun.util.memory import format_bytes
from forerun.weights.checkpoint import Checkpoint

MAX_SNAPSHOTS = 64
SNAPSHOT_MB = 512
"""Room for the three snapshots of one conversation with Qwen3.6-27B."""

CONTEXT_BEFORE_DRAFTERS = 8192
"""A drafter that nobody asked for may lower the default context, but not below this."""

CONTEXT_BEFORE_SPLITTING = 4096
"""To keep a model on one card, the default context is lowered, but not below this."""

MIXTURE_CHUNKS = 2
"""A mixture's prefill chunk is so many times a dense model's, since each expert gets only some of the rows.
More would be faster still, but a request that arrives during a step has to wait for its end."""

_log = logging.getLogger(__name__)


class Loaded(NamedTuple):
    """Whoever holds this closes the backend."""

    backend: Backend
    engine: Engine


class LoadPlan:
    """Making one opens and checks the model and its drafter, downloading them if need be.

    `available` is the bytes that it may use, where that is less than all the free memory. With
    `headers_only` no weights are downloaded, so the plan can be described but not loaded.
    `checkpoint` is the model that the settings name, if it is already open.
    """

    def __init__(
        self,
        settings: Settings,
        progress: Progress | None = None,
        available: Budget = None,
        *,
        headers_only: bool = False,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self.settings, self._budget = settings, available
        chosen = choose_backend(settings)  # one that cannot run here is refused before any download
        if not headers_only and not checkpoint:  # whoever opened the model has started already
            start_compiling(settings)
        self.source = Source(
            checkpoint or settings.model,
            settings.quant,
            progress,
            settings.chat_template,
            drafter=settings.download_drafter,
            headers_only=headers_only,
        )
        self._apply_model_options()
        self._new_device = or_cpu(
            chosen, settings, self.source.architecture.weights, progress, not headers_only
        )
        self.drafter_sources, self._optional = find_drafters(
            settings, self.source, progress, headers_only=headers_only
        )

        self.rollback = self._choose_rollback()
        """None for a model whose state is all in pages."""
        if (flags := settings.placement_flags) and not self.available()[1]:
            _log.warning("%s: no effect, since no CUDA or ROCm card is used", ", ".join(flags))
        for notice in kept_in_f16(settings.kv_types, self.source.architecture.state):
            _log.warning("%s", notice)
        self._measure()
        self.split = self._fit_split(self._planner) if self._planner else None
        """None if one device holds it all."""
        if self.split:
            self.chunk = self.split.chunk
        else:
            self._fit_drafters()

    def _measure(self) -> None:
        config, sequences = self.source.architecture.config, self.settings.sequences
        draws = sequences + draft_rows(sequences)
        with self._measuring() as (backend, _):
            self.chunk = backend.capabilities.prefill_rows * (MIXTURE_CHUNKS if config.mixture else 1)
            """Prompt tokens in one step."""
            self._rows = self.chunk + draws
            self._footprint = Footprint.of_model(backend, config, self._rows, draws)
        self._drafter_footprints: dict[str, Footprint] = {}
        self._measure_drafters()
        self._recurrent = self.recurrent_bytes((self.rollback or DEFAULT_ROLLBACK).storage(sequences))
        self._planner: Planner | None = self._planner_if_needed()

    def _fits_with(self, kv_type: str) -> bool:
        """Whether the usual context would, with no more drafters than were asked for."""
        trial = copy(self)
        trial.settings = self.settings.with_kv_type(kv_type)
        trial.drafter_sources = {name: self.drafter_sources[name] for name in self._asked_for}
        trial._new_device = partial(self._new_device, kv_types=trial.settings.kv_types)  # type: ignore[call-arg]
        trial._measure()
        return trial.largest_context(self.usual_context) == self.usual_context

    def _planner_if_needed(self) -> Planner | None:
        settings, architecture, (available, card) = self.settings, self.source.architecture, self.available()
        if not card:
            return None
        pins = Pins.given(settings, architecture.config)
        least = settings.context or min(self.usual_context, CONTEXT_BEFORE_SPLITTING)
        whole = (
            self._whole_needs(least, self._asked_for).total <= available if pins is None else not any(pins)
        )
        if pins is None and shares_host_memory(self._new_device):
            whole = True  # the CPU has no room of its own to add
        if whole and len(settings.devices or ()) < 2:
            return None
        storage = (self.rollback or DEFAULT_ROLLBACK).storage(settings.sequences)
        memories = memories_of(self._new_device, settings, self._budget)
        return Planner(settings, architecture, memories, storage, self.chunk, pins)

    def _fit_split(self, planner: Planner) -> Split:
        """Drafters that nobody asked for stay, unless the model fits only without them."""
        split = planner.choose(self.usual_context, self._drafting)
        if split.fits:
            return split
        lighter = planner.choose(self.usual_context, partial(self._drafting, names=self._asked_for))
        for name in [name for name in self.drafters if name in self._optional and lighter.fits]:
            self._leave_out(name, "there is no room for it on the card")
        return lighter if lighter.fits else split

    def new_backend(self) -> Backend:
        return self.split.new_backend(self.source.architecture) if self.split else self._new_device()

    @property
    def drafters(self) -> tuple[str, ...]:
        """Their names, the preferred first."""
        return tuple(self.drafter_sources)

    @property
    def _asked_for(self) -> list[str]:
        """The drafters that the settings name, and that are therefore never left out."""
        return [name for name in self.drafters if name not in self._optional]

    def _measure_drafters(self) -> None:
        for name, source in [*self.drafter_sources.items()]:
            try:
                with self._measuring() as (backend, model):
                    self._drafter_footprints[name] = source.footprint(backend, model, self.settings.sequences)
            except (BackendError, ModelError) as error:
                if name not in self._optional:
                    raise
                self._leave_out(name, str(error))

    def _fit_drafters(self) -> None:
        """Leave out those that nobody asked for, the largest first, while they cost too much context."""
        if not (optional := [name for name in self.drafters if name in self._optional]):
            return
        (available, _), asked = self.available(), self.settings.context
        wanted = asked or min(self.usual_context, CONTEXT_BEFORE_DRAFTERS)
        context = largest_context(lambda context: self.needs(context, self._asked_for), available, wanted)
        if context < (asked or 1):
            return  # the model itself is refused
        for name in sorted(optional, key=lambda name: -self.needs(context, [name]).drafter):
            if (total := self.needs(context).total) > available:
                room = f"{format_bytes(available)} of memory is available"
                self._leave_out(
                    name, f"with it, a context of {context} needs {format_bytes(total)}, but {room}"
                )

    def _leave_out(self, name: str, reason: str) -> None:
        _log.warning("the %s drafter is not used: %s", name, reason)
        del self.drafter_sources[name]

    @contextmanager
    def _measuring(self) -> Iterator[tuple[Backend, Transformer]]:
        """The model, declared on a backend of its own with no context to speak of. Nothing is loaded."""
        with closing(self._new_device()) as backend:
            yield backend, self.source.architecture.build(backend, 2)

    def _apply_model_options(self) -> None:
        for name, value in self.settings.model_options.items():
            if changed := self.source.architecture.with_option(name, value):
                self.source.architecture = changed
            else:
                _log.warning("--%s has no effect: it is only for DeepSeek-V4", name.replace("_", "-"))

    def _choose_rollback(self) -> Rollback | None:
        settings, state = self.settings, self.recurrent_bytes(Recurrence(states=1))
        recurrent = any(isinstance(layer, Recurrent) for layer in self.source.architecture.state)
        for notice in settings.rollback_notices(settings.rollback, recurrent):
            _log.warning("%s", notice)
        usual = SNAPSHOT_MB * min(settings.sequences, 2)
        self.snapshot_mb = usual if settings.snapshot_mb is None else settings.snapshot_mb
        if not state:
            return None
        policy = settings.rollback_policy if recurrent else DEFAULT_ROLLBACK  # rings need no undoing
        return policy._replace(snapshots=min(MAX_SNAPSHOTS, (self.snapshot_mb << 20) // state))

    def recurrent_bytes(self, storage: Recurrence) -> int:
        with closing(self._new_device()) as backend:
            return backend.recurrent_bytes(self.source.architecture.state, storage)

    def needs(self, context: int, drafters: Sequence[str] | None = None) -> MemoryNeeds:
        """Of its first or only device. With only these of its drafters, if any are named."""
        if self._planner:
            return self._planner.split(context, partial(self._drafting, names=drafters)).needs[0]
        return self._whole_needs(context, drafters)

    def _drafting(self, context: int, size: PoolSize, names: Sequence[str] | None = None) -> int:
        names = self.drafters if names is None else names
        return sum(self._drafter_footprints[name].total(context, size) for name in names)

    def _whole_needs(self, context: int, drafters: Sequence[str] | None) -> MemoryNeeds:
        own, sequences = self._footprint, self.settings.sequences
        size = PoolSize(max(context, self.settings.kv_tokens or 0), sequences, self._rows)
        drafting = self._drafting(context, size, drafters)
        histories = 8 * sequences * context  # the token ids that penalties count, and the device loop's texts
        scratch = RUNTIME_BYTES + own.scratch + own.position * context + histories
        return MemoryNeeds(own.weights, own.key_values(size), drafting, scratch, self._recurrent)

    def available(self) -> tuple[int, str | None]:
        """The memory that it may use, and the card that this is on, if any."""
        return memory_of(self._new_device, self._budget, self.settings.gpu_memory)[:2]

    def largest_context(self, at_most: int) -> int:
        """The longest that fits, or 0."""
        if self._planner:
            return self._planner.largest_context(at_most, self._drafting)
        return largest_context(self.needs, self.available()[0], at_most)

    @property
    def usual_context(self) -> int:
        """What was asked for, or else the default, whether or not it fits."""
        return self.settings.context or default_context(self.source.architecture.max_context)

    @cached_property
    def context(self) -> int:
        """Raises CapacityError if the model, or the context that was asked for, does not fit."""
        trained = self.source.architecture.max_context
        available, card = self.available()
        try:
            if self.split:
                return self._split_context(self.split)
            return choose_context(self.source.name, self.settings.context, trained, self.needs, available)
        except CapacityError as error:
            problem = str(error)
            with closing(self._new_device()) as backend:
                smaller = [] if backend.name == "metal" else smaller_types(self.settings.kv_types)
            if kind := next(filter(self._fits_with, smaller), None):
                problem += f"; with --kv-type {kind}, a context of {self.usual_context} would fit"
            if self.settings.kv_tokens:
                problem += "; a lower --kv-tokens shrinks the K/V"
            if self.rollback and (self.rollback.snapshots or self.settings.sequences > 1):
                problem += "; a lower --snapshot-mb or --sequences shrinks the recurrent state"
            if card:
                problem = (
                    f"{f'on {card}, ' * (not self.split)}{problem}; --cpu uses the host's memory instead"
                )
            raise CapacityError(problem) from None

    def _split_context(self, split: Split) -> int:
        name, trained = self.source.name, self.source.architecture.max_context
        if split.fits:
            available = sum(memory.available for memory in split.memories[:-1])
            report_context(name, split.context, self.usual_context, trained, available)
            return split.context
        lacks = [
            f"{needs} on {memory.card or 'the host'}, which has {format_bytes(memory.available)} available"
            for memory, needs in split.used
            if needs.total > memory.available
        ]
        fits = self.largest_context(split.context)
        advice = f"--ctx {fits} is the most that fits" if fits else "free some, or use a smaller quantization"
        raise CapacityError(
            f"{name} with a context of {split.context} and {split} needs {' and '.join(lacks)}; {advice}"
        )

    def load(self, progress: Progress | None = None, drafters: Sequence[Drafter] = ()) -> Loaded:
        """`drafters` are more of them, which need no weights."""
        context, backend = self.context, self.new_backend()
        try:
            self._announce(backend)
            engine = self._build(backend, context, progress, drafters)
        except BaseException:
            backend.close()
            raise
        if backend.capabilities.asynchronous or self.split:
            gc.collect()  # recording makes a full collection due, which would stall a reply for 100 steps
        return Loaded(backend, engine)

    def _build(
        self, backend: Backend, context: int, progress: Progress | None, more: Sequence[Drafter]
    ) -> Engine:
        settings, architecture = self.settings, self.source.architecture
        model = architecture.build(backend, context)
        if self.split:
            model.state = self.split.placement.state(architecture.config)
        sources = reversed(self.drafter_sources.values())
        declared = [source.declare(backend, model, context, settings.sequences) for source in sources]
        backend.load(progress)
        engine = Engine(
            backend,
            model,
            context=context,
            drafters=[*(build() for build in declared), *more],
            sequences=settings.sequences,
            chunk=self.chunk,
            rollback=self.rollback or DEFAULT_ROLLBACK,
            traffic=self.split.traffic(architecture) if self.split else architecture.bytes_read,
            pool_tokens=settings.kv_tokens,
        )
        if folder := settings.kv_disk_dir:
            weights = "\n".join(tensor.origin for tensor in self.source.checkpoint.tensors.values())
            for rope in architecture.config.ropes:
                if rope.long_frequencies:  # LongRoPE picks its table by the context
                    weights += f"\nlong RoPE {context > rope.original}"
            if self.split:  # the devices round differently
                weights += f"\n{self.split.placement.layers} {sorted(self.split.placement.feed_forwards)}"
            engine.keep_pages(Path(folder).absolute(), settings.kv_disk_space_mb << 20, weights)
        return engine

    def _announce(self, backend: Backend) -> None:
        policy = self.settings.policy(backend.name, choose_drafters(self.settings, self.drafters))
        drafting = (
            f"{' + '.join(policy.drafters)} ({policy.scheduler} scheduler)" if policy.drafters else "off"
        )
        _log.info(
            "%s on %s; context %d; drafting %s", self.source.name, backend.describe(), self.context, drafting
        )
        if self.split and self.split.placement.uses_host and self._planner and not self._planner.pins:
            _log.info(
                "this placement follows the free memory, and bears on the tokens; %s pins it",
                self.split.flags,
            )
        if self.settings.kv_types != F16:
            _log.info("K/V rounded to %s (--kv-type f16 keeps more precision)", self.settings.kv_types)
        if quant := self.source.checkpoint.quant:
            _log.info("weights rounded to %s (--quant none keeps them as they are)", quant)
        elif self.settings.quant and self.source.checkpoint.format == "gguf":
            _log.warning("--quant has no effect on a GGUF, which is used as it is")
        for line in filter(None, (source.describe() for source in self.drafter_sources.values())):
            _log.info("%s", line)
