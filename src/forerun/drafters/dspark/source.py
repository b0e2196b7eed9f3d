"""Finding a block drafter for a model, and checking that the two fit."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self

from forerun.contracts.backend import Backend
from forerun.contracts.drafter import Drafter
from forerun.contracts.errors import ModelError
from forerun.drafters.dspark.drafter import BlockDrafter
from forerun.drafters.dspark.files import DSparkFile, made_for, read_dspark
from forerun.drafters.dspark.folder_layouts import layout_from_json
from forerun.drafters.dspark.selector import SelectingDrafter
from forerun.drafters.dspark.trained import trained_for
from forerun.drafters.source import DrafterSource, Footprint, check_vocabulary, step_size
from forerun.layers.transformer import Transformer
from forerun.models.source import Source
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.source import open_checkpoint

SHIPPED = Path(__file__).resolve().parents[1]
"""The folder of the drafters that come with Forerun."""

_log = logging.getLogger(__name__)


class BlockSource(DrafterSource):
    name = BlockDrafter.name
    needs = (
        "a DSpark drafter, and none comes with this model: name one with --mtp, or make one with "
        "`forerun train`"
    )

    def __init__(self, checkpoint: Checkpoint, target: Source) -> None:
        self.file: DSparkFile = read_dspark(checkpoint, target.architecture)
        self.checkpoint = checkpoint
        self.file_name, self.rates_drafts = checkpoint.name, self.file.config.confident

    @classmethod
    def vet(cls, settings: Mapping[str, Any], source: str) -> None:
        if "general.architecture" not in settings:
            layout_from_json(settings, source)

    @classmethod
    def from_file(cls, checkpoint: Checkpoint, target: Source) -> Self:
        source, trained_on_it = cls(checkpoint, target), made_for(checkpoint, target.architecture)
        if not trained_on_it:
            check_vocabulary(checkpoint, target)
        if trained_on_it is False:
            other = checkpoint.metadata.get("forerun.drafter.target")
            _log.warning("the drafter was trained on other weights (%s), so it may guess poorly", other)
        return source

    @classmethod
    def at_hand(cls, target: Source) -> Self | None:
        """One that the user has trained, or else one that comes with Forerun."""
        for checkpoint in trained_for(target.architecture):
            try:
                return cls(checkpoint, target)
            except ModelError as error:
                _log.warning("the drafter %s is not used: %s", checkpoint.path, error)
        checkpoints = map(open_checkpoint, sorted(SHIPPED.glob("*.dspark.gguf")))
        return next((cls(each, target) for each in checkpoints if made_for(each, target.architecture)), None)

    def describe(self) -> str:
        config = self.file.config
        head = "DFlash2's selector" if config.has_selector else f"Markov head: {config.markov}"
        return (
            f"drafter {self.file_name}: {config.block - config.first_row} drafts a block; "
            f"{head}; confidence: {'yes' if config.confident else 'no'}"
        )

    def footprint(self, backend: Backend, target: Transformer, sequences: int) -> Footprint:
        before, trunk, rows = (
            backend.weight_bytes(),
            self.file.config.trunk,
            sequences * self.file.config.block,
        )
        codebooks = self.file.build(backend, target, 2).codebooks
        on_host = 0 if backend.capabilities.own_memory else sum(table.nbytes for table in codebooks)
        columns = None if self.file.vocabulary is None else len(self.file.vocabulary)
        own = Footprint.of_model(backend, trunk, rows, rows)
        return Footprint(
            weights=own.weights - before + on_host,
            scratch=backend.scratch_bytes(step_size(trunk, rows, rows, columns)),
            page=own.page + own.window_page,
            position=own.position
            + 4 * (1 + sequences),  # its table of successors, and the penalties' histories
        )

    def declare(
        self, backend: Backend, target: Transformer, context: int, sequences: int
    ) -> Callable[[], Drafter]:
        network = self.file.build(backend, target, context)
        kind = SelectingDrafter if network.config.has_selector else BlockDrafter
        return partial(kind, backend, network, context=context, sequences=sequences)
