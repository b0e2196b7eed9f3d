"""The parts of the contract that a backend may lack. It lists those that it has in `extras`.

A model that needs another is refused before anything is loaded. As in `core.ops`, every op is row-invariant,
and none needs the host to read a tensor. `backends/reference_extras.py` is their specification.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeAlias

from forerun.core.batch import T
from forerun.core.errors import BackendError
from forerun.core.ops import Backend, Ops, Tensor
from forerun.core.quant import EXTRA_TYPES
from forerun.core.stored import StoredTensor

EXPERTS = "experts"
"""`ExpertOps` and `ExpertBackend`."""

EVERYTHING = frozenset({EXPERTS, *EXTRA_TYPES})

LEAST_SUM = 2.0**-14
"""The floor under the scores' sum when shares are normalised, as in ds4."""

Bank: TypeAlias = Any
"""A backend's weights for one layer's experts, from `ExpertBackend.bank`. Opaque to models."""


@dataclass(frozen=True)
class Routing:
    used: int
    """Experts for each row."""
    scores: Literal["softmax", "sqrtsoftplus"] = "softmax"
    normalised: bool = True
    """The chosen scores are divided by their sum."""
    scale: float = 1.0


class Choice(NamedTuple, Generic[T]):
    experts: T
    """`[rows, used]` int32."""
    shares: T
    """`[rows, used]`: what each expert's result is multiplied by."""


class ExpertOps(Ops, Protocol):
    def route(
        self, logits: Tensor, routing: Routing, bias: Tensor | None = None, fixed: Tensor | None = None
    ) -> Choice[Tensor]:
        """Choose the experts with the largest `score + bias`, best first, or else those that `fixed` lists.

        Ties go to the lower id, and NaN comes last. Shares are the scores without the bias.
        """

    def experts(self, x: Tensor, bank: Bank, choice: Choice[Tensor], limit: float = 0) -> Tensor:
        """The sum, in the order of choice, of `share * down(swiglu(gate(x), up(x)))`.

        With a `limit`, the gate is first cut off above it, and `up` on both sides. Rows that chose the same
        expert share one read of its weights.
        """

    def clip(self, x: Tensor, low: float, high: float) -> Tensor:
        """`min(max(x, low), high)`."""

    def mix(self, x: Tensor, weights: Tensor, parts: int) -> Tensor:
        """For each row, `weights @ x`, with `x` as `[parts, width]` and `weights` as `[any, parts]`.

        `weights` may be a constant vector.
        """


class ExpertBackend(Backend, Protocol):
    def bank(self, gate: StoredTensor, up: StoredTensor, down: StoredTensor) -> Bank:
        """Declare experts' weights, each `[experts, out, in]`. Otherwise like `Backend.matrix`."""


def lacking(backend: Backend, needs: Iterable[str]) -> list[str]:
    """Those of these extras and weight types that the backend does not have."""
    return sorted(EVERYTHING.intersection(needs).difference(getattr(backend, "extras", ())))


def require(backend: Backend, weights: Iterable[StoredTensor], *extras: str) -> None:
    if missing := lacking(backend, [*extras, *(tensor.kind for tensor in weights)]):
        names = ", ".join(f"{name} weights" if name in EXTRA_TYPES else name for name in missing)
        raise BackendError(f"the {backend.name} backend does not support {names}; use --backend cpu")
