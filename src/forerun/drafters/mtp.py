"""Drafting with a multi-token prediction head: the model's own, or one from a file."""

from collections.abc import Callable
from functools import partial
from typing import Self

from forerun.contracts.backend import Backend
from forerun.drafters.assistant import AssistantSource
from forerun.drafters.chain import ChainDrafter
from forerun.drafters.shortlist import Shortlist
from forerun.drafters.source import DrafterSource, Footprint, step_size
from forerun.layers.mtp import OWN_TABLES, Mtp
from forerun.layers.transformer import Transformer
from forerun.layers.weights import Weights
from forerun.models import Architecture
from forerun.models.common.tensors import is_mtp_alone
from forerun.models.source import Source, drafter_kind
from forerun.weights.checkpoint import Checkpoint


class MtpDrafter(ChainDrafter):
    name = "mtp"


class MtpSource(DrafterSource):
    name = MtpDrafter.name
    needs = "an MTP head, and this model has none: name a file of one with --mtp"

    def __init__(self, weights: Weights, target: Architecture) -> None:
        self.weights = weights
        self.shortlist = Shortlist.if_it_pays(target, weights, f"blk.0.{OWN_TABLES[1]}.weight")

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return is_mtp_alone(checkpoint) or drafter_kind(checkpoint.metadata) == cls.name

    @classmethod
    def from_file(cls, checkpoint: Checkpoint, target: Source) -> DrafterSource:
        if drafter_kind(checkpoint.metadata):
            return AssistantSource(checkpoint, target)
        return cls(target.architecture.mtp_from(checkpoint), target.architecture)

    @classmethod
    def at_hand(cls, target: Source) -> Self | None:
        return cls(target.architecture.mtp, target.architecture) if target.architecture.mtp else None

    def footprint(self, backend: Backend, target: Transformer, sequences: int) -> Footprint:
        before = backend.weight_bytes()
        state = self.declare(backend, target, 2, sequences)().state
        scratch = backend.scratch_bytes(step_size(target.config, sequences, sequences))
        return Footprint(backend.weight_bytes() - before, scratch, backend.page_bytes(state))

    def declare(
        self, backend: Backend, target: Transformer, context: int, sequences: int
    ) -> Callable[[], MtpDrafter]:
        network, short_head = (
            Mtp(backend, self.weights, target),
            self.shortlist.build(backend, target) if self.shortlist else None,
        )
        return partial(MtpDrafter, backend, network, short_head, context=context, sequences=sequences)
