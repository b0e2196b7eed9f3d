"""Which drafters a model gets: those named, and those that come with Forerun."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from forerun.config.settings import Settings
from forerun.contracts.errors import ModelError, SettingsError
from forerun.contracts.progress import Progress
from forerun.drafters.dspark.files import DSparkFile, made_for, read_dspark
from forerun.drafters.dspark.layouts import is_block_drafter, layout_from_json
from forerun.loading.source import Source
from forerun.models import vet_config
from forerun.models.qwen35 import Qwen35Config
from forerun.models.qwen35_weights import is_mtp_alone, read_mtp
from forerun.text import Tokenizer
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.source import open_checkpoint
from forerun.weights.stored import StoredTensor

SHIPPED = Path(__file__).resolve().parents[1] / "drafters"

_NEEDS = {
    "dspark": "a DSpark drafter, and none comes with this model: name one with --mtp, or make one with "
    "`forerun train`",
    "mtp": "an MTP head, and this model has none: name a file of one with --mtp",
    "model": "a small model to draft with: name one with --draft-model",
}

_log = logging.getLogger(__name__)


def _vet(values: Mapping[str, Any], source: str) -> object:
    return (layout_from_json if is_block_drafter(values) else vet_config)(values, source)


class Drafting:
    """Making one opens the drafters' files, and checks them against the target."""

    def __init__(self, settings: Settings, target: Source, progress: Progress | None = None) -> None:
        self.block: DSparkFile | None = None
        self.block_name = ""
        self.small: Source | None = None
        self.mtp: Mapping[str, StoredTensor] = {}
        auto = settings.draft == ("auto",)
        wanted = {"dspark", "mtp", "model", "lookup"} if auto else {*settings.draft} - {"none"}
        if settings.draft_model and wanted - {"lookup"}:
            given = open_checkpoint(settings.draft_model, progress=progress, vet=_vet)
            config = target.architecture.config
            if isinstance(config, Qwen35Config) and (head := read_mtp(given, config)):
                self.mtp = head if "mtp" in wanted else {}
            elif is_mtp_alone(given):
                raise ModelError(f"{given.path}: this MTP head is for a model of another shape or family")
            elif not is_block_drafter(given.metadata):
                self.small = _small_model(given, target) if "model" in wanted else None
            elif "dspark" in wanted:
                self.block, self.block_name = _block_drafter(given, target), given.name
        if settings.draft_model and not (self.small or self.block or self.mtp):
            _log.warning("the draft model is not used, because of --draft %s", ",".join(settings.draft))
        if "dspark" in wanted and not self.block and (shipped := _shipped(target)):
            self.block, self.block_name = read_dspark(shipped, target.architecture), shipped.name
        if "mtp" in wanted and not self.mtp:
            self.mtp = target.architecture.mtp

        at_hand = {"model": self.small, "dspark": self.block, "mtp": self.mtp, "lookup": "lookup" in wanted}
        self.names = tuple(name for name, found in at_hand.items() if found)
        """Of the drafters to load, the preferred first."""
        for name in wanted - {*self.names} if not auto else ():
            raise SettingsError(f"--draft {name} needs {_NEEDS[name]}")
        self._note_unused(settings, choose_drafters(settings, self.names))

    def _note_unused(self, settings: Settings, chosen: tuple[str, ...]) -> None:
        if settings.dspark and chosen[:1] == ("mtp",):
            _log.warning("--dspark: there is no DSpark drafter, so the model's own MTP head drafts")
        elif settings.dspark and "dspark" not in chosen:
            _log.warning("--dspark has no effect, because of --draft %s", ",".join(settings.draft))
        if settings.scheduler == "cost" and settings.given_rules:
            _log.warning("the cost scheduler ignores %s", ", ".join(settings.given_rules))
        elif settings.dspark_confidence is not None and chosen[:1] == ("dspark",):
            assert self.block
            if not self.block.config.confident:
                _log.warning("--dspark-confidence is ignored, because the drafter has no confidence head")


def choose_drafters(settings: Settings, loaded: tuple[str, ...]) -> tuple[str, ...]:
    """Those of `loaded` that a request with these settings may use, the preferred first."""
    auto = settings.draft == ("auto",)
    names = loaded if auto else tuple(name for name in settings.draft if name != "none")
    if missing := [name for name in names if name not in loaded]:
        raise SettingsError(f"the drafter {missing[0]} is not loaded; there is {', '.join(loaded) or 'none'}")
    if settings.dspark and auto and not {"dspark", "mtp"} & {*names}:
        raise SettingsError(f"--dspark needs {_NEEDS['dspark']}")
    return tuple(
        sorted(
            names, key=lambda name: (settings.dspark and name not in ("dspark", "mtp"), loaded.index(name))
        )
    )


def _small_model(checkpoint: Checkpoint, target: Source) -> Source:
    small = Source(checkpoint)
    if difference := target.tokenizer.difference(small.tokenizer):
        raise ModelError(f"the draft model has another vocabulary than the model: {difference}")
    return small


def _block_drafter(checkpoint: Checkpoint, target: Source) -> DSparkFile:
    drafter = read_dspark(checkpoint, target.architecture)
    trained_on_it = made_for(checkpoint, target.architecture)
    if not trained_on_it and checkpoint.format == "gguf" and target.has_tokenizer:
        difference = None
        with suppress(ModelError):  # a drafter needs no tokenizer, and many carry none or part of one
            difference = target.tokenizer.difference(
                Tokenizer.from_gguf(checkpoint.metadata, checkpoint.name)
            )
        if difference:
            raise ModelError(f"the drafter has another vocabulary than the model: {difference}")
    if trained_on_it is False:
        other = checkpoint.metadata.get("forerun.drafter.target")
        _log.warning("the drafter was trained on other weights (%s), so it may guess poorly", other)
    return drafter


def _shipped(target: Source) -> Checkpoint | None:
    checkpoints = map(open_checkpoint, sorted(SHIPPED.glob("*.dspark.gguf")))
    return next((each for each in checkpoints if made_for(each, target.architecture)), None)
