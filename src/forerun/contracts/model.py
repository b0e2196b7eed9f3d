"""What the engine needs from an architecture."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from forerun.contracts.batch import Matrix, Rows, Tensor
from forerun.contracts.ops import Ops
from forerun.contracts.state import Cache, StateSpec


class Forward(NamedTuple):
    hidden: Tensor
    """`[rows, width]`: the residual stream after the last layer, before the final norm."""
    taps: Sequence[Tensor]
    """The residual stream leaving each tapped layer, in the order asked for."""


class Model(Protocol):
    """Weights on a backend, and a forward pass written against `Ops`. It holds no sequence's state."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def state(self) -> StateSpec: ...

    @property
    def embedding(self) -> Matrix:
        """The table of token embeddings. A drafter may borrow it, and the head."""

    @property
    def head(self) -> Matrix: ...

    def forward(
        self, ops: Ops, rows: Rows[Tensor], caches: Sequence[Cache], taps: Sequence[int] = ()
    ) -> Forward:
        """Run every layer. Taps count layers from 0, and -1 is the embedding."""

    def logits(self, ops: Ops, hidden: Tensor) -> Tensor:
        """The final norm and the vocabulary head: `[rows, vocab_size]`."""
