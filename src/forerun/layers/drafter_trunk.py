"""The layers of drafters that a family brings with it: a block drafter's, or an assistant's."""

from collections.abc import Mapping, Sequence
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

    @property
    def settings(self) -> Mapping[str, float]:
        """What it takes from the target, by GGUF's keys. A drafter's file may not state other values."""

    def tensors(self) -> Listing:
        """Of the layers and the final norm. The second name of each is the drafter file's."""

    def build(self, own: Scope, positions: int) -> DrafterTrunk: ...


class AssistantTrunk(Protocol):
    """An MTP head that has no K/V, and attends to the target's."""

    def __call__(
        self, ops: Ops, x: Tensor, rows: Rows[Tensor], caches: Sequence[Cache]
    ) -> tuple[Tensor, Tensor]:
        """From a token's embedding beside a state: the state to go on from, and the head's input."""


class AssistantSpec(Protocol):
    target_width: int

    @property
    def config(self) -> ModelConfig: ...

    @property
    def unused(self) -> tuple[str, ...]:
        """Tensors that its file may hold, and that nothing needs."""

    def tensors(self) -> Listing: ...

    def build(self, own: Scope, positions: int) -> AssistantTrunk: ...
