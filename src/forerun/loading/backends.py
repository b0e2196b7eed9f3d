"""Which backend runs here."""

import logging
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias, cast

from forerun.backends import gpu, metal
from forerun.config.settings import Settings
from forerun.contracts.backend import Backend
from forerun.contracts.errors import BackendError
from forerun.contracts.kv_types import F16
from forerun.contracts.progress import Progress
from forerun.layers.weights import Weights

_log = logging.getLogger(__name__)

Budget: TypeAlias = int | Mapping[str | None, int] | None
"""The bytes that a model may take of each memory, or of those named: a card's, or under None the host's."""


class Memory(NamedTuple):
    """One device, as far as a plan goes."""

    available: int
    card: str | None
    new_backend: Callable[[], Backend]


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
    """Of several `devices`, the first."""
    if settings.gpu_layers == 0 and settings.backend != "reference":
        settings = replace(settings, backend="cpu")
    chosen = _backend_for(settings)
    return chosen if settings.kv_types == F16 else partial(chosen, kv_types=settings.kv_types)


def _backend_for(settings: Settings) -> Callable[..., Backend]:
    if _wants_metal(settings.backend):
        if settings.kv_types != F16:
            raise BackendError(f"the metal backend keeps K/V only in f16; for {settings.kv_types}, use --cpu")
        from forerun.backends.metal.backend import MetalBackend

        return MetalBackend
    if _wants_gpu(settings.backend):
        from forerun.backends.gpu.backend import GpuBackend
        from forerun.backends.gpu.cards import numbered_card

        return partial(numbered_card, settings.devices[0]) if settings.devices else GpuBackend
    if settings.backend == "reference":
        from forerun.backends.reference import ReferenceBackend

        return ReferenceBackend
    from forerun.backends.cpu import CpuBackend

    return partial(CpuBackend, settings.threads)


def start_compiling(settings: Settings) -> None:
    """The CPU kernels that every model needs are built while this one is downloaded and opened."""
    may_use_gpu = gpu.has_driver("cuda") or metal.is_apple_silicon()
    if settings.backend == "cpu" or (settings.backend == "auto" and not may_use_gpu):
        from forerun.backends.cpu import CpuBackend

        with closing(CpuBackend(settings.threads)) as backend:
            backend.prepare()


def or_cpu(
    chosen: Callable[[], Backend],
    settings: Settings,
    weights: Weights,
    progress: Progress | None = None,
    check: bool = True,
) -> Callable[[], Backend]:
    """The CPU, if the backend was chosen by `auto` and lacks a type of these weights or fails its `check`."""
    if settings.backend not in ("auto", *gpu.DRIVER_FILES):
        return chosen
    with closing(chosen()) as backend:
        missing, untested = backend.capabilities.lacking(weights.values()), backend.capabilities.untested
    if missing and settings.backend == "auto":
        _log.info("the GPU is not used: the %s backend does not support %s", backend.name, ", ".join(missing))
        return choose_backend(replace(settings, backend="cpu"))
    if missing or not (untested and check):
        return chosen
    from forerun.loading.kernel_check import disagreement

    if not (problem := disagreement(chosen, untested, weights, progress, settings.kv_types)):
        return chosen
    if settings.backend != "auto":
        raise BackendError(f"the {backend.name} backend cannot run here (--cpu can): {problem}")
    _log.warning("the GPU is not used, and the CPU takes its place: %s", problem)
    return choose_backend(replace(settings, backend="cpu"))


def memory_of(
    new_backend: Callable[[], Backend], budget: Budget, cap: float | None = None, tight: bool = False
) -> Memory:
    """The budget, or else the free memory. Of a card, no more than `cap` GiB less the driver's share.

    With a cap, or if room is `tight`, the driver first gives up what it can spare.
    """
    with closing(new_backend()) as backend:
        card = backend.describe() if backend.capabilities.own_memory else None
        shrunk = bool(cap or tight) and backend.name == "cuda" and cast(Any, backend).device.shrink_stacks()
        given = budget.get(card) if isinstance(budget, Mapping) else budget
        free = backend.available_bytes() if given is None else given
        if cap and card:
            from forerun.backends.gpu.cards import driver_bytes

            free = min(free, max(int(cap * 2**30) - driver_bytes(backend, shrunk), 0))
        return Memory(free, card, new_backend)


def memories_of(first: Callable[[], Backend], settings: Settings, budget: Budget) -> list[Memory]:
    """Each of the cards, and then the host. A card that is named twice is two halves."""
    numbers = settings.devices or (0,)
    others = [choose_backend(replace(settings, devices=(number,))) for number in numbers[1:]]
    cards = [memory_of(each, budget, settings.gpu_memory, tight=True) for each in (first, *others)]
    shares = [
        card._replace(available=card.available // numbers.count(n))
        for card, n in zip(cards, numbers, strict=True)
    ]
    return [*shares, memory_of(choose_backend(replace(settings, backend="cpu")), budget)]


def shares_host_memory(new_card: Callable[[], Backend]) -> bool:
    with closing(new_card()) as backend:
        return bool(cast(Any, backend).device.card.integrated)
