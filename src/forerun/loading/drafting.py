"""Which drafters a model gets: the one named, and those at hand."""

import logging
from collections.abc import Mapping
from typing import Any

from forerun.config.settings import Settings
from forerun.contracts.errors import SettingsError
from forerun.contracts.progress import Progress
from forerun.drafters.dspark.layouts import layout_from_json
from forerun.drafters.registry import SOURCES, LookupSource
from forerun.drafters.source import DrafterSource
from forerun.models import vet_config
from forerun.models.source import Source, is_block_drafter
from forerun.weights.source import open_checkpoint

_KINDS = {kind.name: kind for kind in SOURCES}

_log = logging.getLogger(__name__)


def _vet(values: Mapping[str, Any], source: str) -> None:
    if not is_block_drafter(values):
        vet_config(values, source)
    elif "general.architecture" not in values:
        layout_from_json(values, source)


def find_drafters(
    settings: Settings, target: Source, progress: Progress | None = None
) -> dict[str, DrafterSource]:
    """Those to load, by name, the preferred first. Their files are opened, and checked against the target."""
    auto = settings.draft == ("auto",)
    wanted = [kind for kind in SOURCES if auto or kind.name in settings.draft]
    given = None
    if settings.draft_model and any(kind is not LookupSource for kind in wanted):
        checkpoint = open_checkpoint(settings.draft_model, progress=progress, vet=_vet)
        given = next(
            (kind.from_file(checkpoint, target) for kind in wanted if kind.recognises(checkpoint)), None
        )
    if settings.draft_model and not given:
        _log.warning("the draft model is not used, because of --draft %s", ",".join(settings.draft))

    found = {}
    for kind in wanted:
        if source := given if isinstance(given, kind) else kind.at_hand(target):
            found[kind.name] = source
        elif not auto:
            raise SettingsError(f"--draft {kind.name} needs {kind.needs}")
    chosen = choose_drafters(settings, tuple(found))
    rated = not chosen or found[chosen[0]].rates_drafts
    for notice in settings.drafting_notices(settings.draft, settings.scheduler, chosen, rated):
        _log.warning("%s", notice)
    return found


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
