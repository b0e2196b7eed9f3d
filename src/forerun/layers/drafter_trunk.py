"""The layers of a block drafter. Most are Qwen3's, but a family may bring its own."""

from collections.abc import Sequence
from typing import Protocol

from forerun.contracts.batch import Rows, Tensor
from forerun.contracts.ops import Ops
from forerun.contracts.state import Cache
from forerun.layers.transformer import ModelConfig
from forerun.layers.weights import Listing, Scope


class DrafterTrunk(Protocol):
    def store_context(self, ops: Ops, fused: Tensor, rows: Rows[Tensor], caches: Sequence[Cache]) -> None:
        """Store the target's rows, given their fused taps, as what each layer attends to."""

    def states(
        self, ops: Ops, x: Tensor, rows: Rows[Tensor], caches: Sequence[Cache]
    ) -> tuple[Tensor, Tensor]:
        """Run a block's embeddings through. Returns the vocabulary head's input, and the other heads'."""


class DrafterTrunkSpec(Protocol):
    @property
    def config(self) -> ModelConfig: ...

    def tensors(self) -> Listing:
        """Of the layers and the final norm. The second name of each is the drafter file's."""

    def build(self, own: Scope, positions: int) -> DrafterTrunk: ...
