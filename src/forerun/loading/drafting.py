"""Which drafters a model gets: the one named, the one on disk, and those at hand."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from forerun.config.settings import Settings
from forerun.contracts.errors import ModelError, SettingsError
from forerun.contracts.progress import Progress
from forerun.drafters.dspark.source import BlockSource
from forerun.drafters.registry import SOURCES, LookupSource
from forerun.drafters.source import DrafterSource
from forerun.models import vet_config
from forerun.models.source import Source, drafter_kind
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.disk import quoted
from forerun.weights.drafter_search import find_drafter
from forerun.weights.source import open_checkpoint

_KINDS = {kind.name: kind for kind in SOURCES}

_log = logging.getLogger(__name__)

Kinds = Sequence[type[DrafterSource]]


class Drafters(NamedTuple):
    sources: dict[str, DrafterSource]
    """By name, the preferred first."""
    optional: frozenset[str]
    """Those that nobody asked for, so that the model runs without one that it cannot have."""


def find_drafters(
    settings: Settings, target: Source, progress: Progress | None = None, *, headers_only: bool = False
) -> Drafters:
    """Those to load. Their files are opened, and checked against the target.

    Only one that the settings name is ever downloaded, and with `headers_only` its weights are not.
    """
    auto = settings.draft == ("auto",)
    wanted = [kind for kind in SOURCES if auto or kind.name in settings.draft]
    with_files, given = [kind for kind in wanted if kind is not LookupSource], None
    if settings.draft_model and with_files:
        checkpoint = open_checkpoint(
            settings.draft_model, progress=progress, vet=_vet, headers_only=headers_only
        )
        given = _from_file(checkpoint, target, with_files)
    if settings.draft_model and not given:
        _log.warning("the draft model is not used, because of --draft %s", ",".join(settings.draft))

    found = {
        kind.name: given if given and given.name == kind.name else kind.at_hand(target) for kind in wanted
    }
    lacking = [kind for kind in with_files if not found[kind.name]]
    if lacking and not settings.draft_model:
        suggest = not found.get(BlockSource.name)
        if stored := _on_disk(target, lacking, headers_only, suggest):
            found[stored.name] = stored
    if not auto and (missing := [name for name, source in found.items() if not source]):
        raise SettingsError(f"--draft {missing[0]} needs {_KINDS[missing[0]].needs}")
    sources = {name: source for name, source in found.items() if source}

    chosen = choose_drafters(settings, tuple(sources))
    rated = not chosen or sources[chosen[0]].rates_drafts
    for notice in settings.drafting_notices(settings.draft, settings.scheduler, chosen, rated):
        _log.warning("%s", notice)
    asked = {LookupSource.name, *settings.demanded_drafters, *([given.name] if given else [])}
    return Drafters(sources, frozenset(sources.keys() - asked if auto else ()))


def _vet(values: Mapping[str, Any], source: str) -> None:
    _refuse_other_drafters(values, source)
    if name := drafter_kind(values):
        _KINDS[name].vet(values, source)
    else:
        vet_config(values, source)


def _refuse_other_drafters(values: Mapping[str, Any], source: object) -> None:
    if drafter_kind(values) not in (None, *_KINDS):
        claim = values.get("general.architecture") or values.get("speculators_model_type")
        raise ModelError(
            f"{source}: a drafter of the kind {quoted(claim or values.get('architectures'))} is not supported"
        )


def _from_file(checkpoint: Checkpoint, target: Source, kinds: Kinds) -> DrafterSource | None:
    """None if it is of another kind than these."""
    _refuse_other_drafters(checkpoint.metadata, checkpoint.path)
    return next((kind.from_file(checkpoint, target) for kind in kinds if kind.recognises(checkpoint)), None)


def _on_disk(target: Source, kinds: Kinds, headers_only: bool, suggest: bool) -> DrafterSource | None:
    """The one beside the model's file, or the catalogue's. Whatever is wrong with it costs only a notice.

    With `suggest`, so does its absence.
    """
    if not (offer := find_drafter(target.checkpoint)):
        return None
    if not offer.path:
        if suggest:
            _log.info("a drafter would make this model faster; get it with: %s", offer.command)
        return None
    try:
        return _from_file(open_checkpoint(offer.path, vet=_vet, headers_only=headers_only), target, kinds)
    except ModelError as error:
        _log.warning("the drafter %s is not used: %s", offer.name, error)
        return None


def choose_drafters(settings: Settings, loaded: tuple[str, ...]) -> tuple[str, ...]:
    """Those of `loaded` that a request with these settings may use, the preferred first."""
    auto, demanded = settings.draft == ("auto",), settings.demanded_drafters
    names = loaded if auto else tuple(name for name in settings.draft if name != "none")
    if missing := [name for name in names if name not in loaded]:
        raise SettingsError(f"the drafter {missing[0]} is not loaded; there is {', '.join(loaded) or 'none'}")
    if auto and demanded and {*demanded}.isdisjoint(names):
        raise SettingsError(f"--{demanded[0]} needs {_KINDS[demanded[0]].needs}")
    return tuple(
        sorted(names, key=lambda name: (bool(demanded) and name not in demanded, loaded.index(name)))
    )
