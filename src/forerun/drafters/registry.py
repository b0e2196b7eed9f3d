"""The kinds of drafter that there are."""

from collections.abc import Callable
from typing import Self

from forerun.contracts.backend import Backend
from forerun.contracts.drafter import Drafter
from forerun.drafters.dspark.source import BlockSource
from forerun.drafters.eagle3.source import Eagle3Source
from forerun.drafters.lookup import LookupDrafter
from forerun.drafters.model import ModelSource
from forerun.drafters.mtp import MtpSource
from forerun.drafters.source import DrafterSource, Footprint
from forerun.layers.transformer import Transformer
from forerun.models.source import Source


class LookupSource(DrafterSource):
    """It has no file and no weights."""

    name = LookupDrafter.name

    @classmethod
    def at_hand(cls, target: Source) -> Self:
        return cls()

    def footprint(self, backend: Backend, target: Transformer, sequences: int) -> Footprint:
        return Footprint()

    def declare(
        self, backend: Backend, target: Transformer, context: int, sequences: int
    ) -> Callable[[], Drafter]:
        return LookupDrafter


SOURCES: tuple[type[DrafterSource], ...] = (ModelSource, BlockSource, Eagle3Source, MtpSource, LookupSource)
"""The preferred first."""
