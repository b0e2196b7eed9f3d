"""What an embedding model's network must offer, whichever kind it is."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from forerun.contracts.backend import Backend
from forerun.contracts.batch import Rows, Tensor
from forerun.contracts.ops import Ops
from forerun.contracts.state import Cache, StateSpec
from forerun.layers.weights import Weights


class Encoder(Protocol):
    def __call__(self, ops: Ops, rows: Rows[Tensor], caches: Sequence[Cache]) -> Tensor:
        """The last hidden state of each row, `[rows, width]`."""


class EncoderBuilder(Protocol):
    def __call__(self, backend: Backend, context: int) -> Encoder:
        """Declare the weights, for positions below `context`."""


@dataclass(frozen=True, kw_only=True)
class EncoderArchitecture:
    """Known to be whole and supported, and on no device yet."""

    name: str
    vocab_size: int
    max_context: int
    width: int
    queries: int
    """The width of its attention's queries."""
    causal: bool
    """A token sees only those before it, so a long input can be fed in several steps."""
    state: StateSpec
    summary: dict[str, Any]
    """For `forerun inspect`."""
    weights: Weights = field(repr=False)
    build: EncoderBuilder = field(repr=False)
