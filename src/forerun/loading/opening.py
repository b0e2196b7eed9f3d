"""Opens a model of either kind: one that writes text, or one that embeds it."""

from pathlib import Path
from typing import NamedTuple

from forerun.config.settings import Settings
from forerun.contracts.errors import ModelError
from forerun.contracts.progress import Progress
from forerun.loading.backends import Budget, choose_backend, start_compiling
from forerun.loading.embedding import EmbeddingPlan
from forerun.loading.plan import LoadPlan
from forerun.models.embedding.source import embeds
from forerun.models.source import vet_any_model
from forerun.weights.source import open_checkpoint


class Holding(NamedTuple):
    """Bytes of one memory."""

    size: int
    available: int


def open_plan(
    settings: Settings,
    progress: Progress | None = None,
    available: Budget = None,
    *,
    headers_only: bool = False,
) -> LoadPlan | EmbeddingPlan:
    """The arguments are those of `LoadPlan`."""
    if settings.backend != "auto":
        choose_backend(settings)  # one that cannot run here is refused before any download
    if not headers_only:
        start_compiling(settings)
    checkpoint = open_checkpoint(
        settings.model,
        quant=settings.quant,
        progress=progress,
        vet=vet_any_model,
        drafter=settings.download_drafter,
        headers_only=headers_only,
    )
    if embeds(checkpoint):
        return EmbeddingPlan(settings, checkpoint, available)
    return LoadPlan(settings, progress, available, headers_only=headers_only, checkpoint=checkpoint)


def holdings(plan: LoadPlan | EmbeddingPlan) -> dict[str | None, Holding]:
    """By card, or under None for the host. Raises CapacityError if the model does not fit."""
    context, held = plan.context, dict[str | None, Holding]()
    if not isinstance(plan, LoadPlan) or not plan.split:
        available, card = plan.available()
        return {card: Holding(plan.needs(context).total, available)}
    for memory, needs in plan.split.used:
        size, available = held.get(memory.card, (0, 0))
        held[memory.card] = Holding(size + needs.total, available + memory.available)
    return held


def is_embedding_model(path: Path) -> bool:
    """By its header. False of a damaged file, whose fault is told when it is loaded."""
    try:
        return embeds(open_checkpoint(path, headers_only=True))
    except ModelError:
        return False
