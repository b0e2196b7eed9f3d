"""The parts of the contract that a backend may lack. It lists those that it has in `extras`.

A model that needs another is refused before anything is loaded. Every op is row-invariant,
and none needs the host to read a tensor. `backends/reference_{extras,latent}.py` are their specification.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeAlias, runtime_checkable

from forerun.contracts.batch import Rows, T
from forerun.contracts.errors import BackendError
from forerun.contracts.ops import Backend, Cache, Matrix, Ops, Tensor
from forerun.weights.quant import EXTRA_TYPES
from forerun.weights.stored import StoredTensor

EXPERTS = "experts"
"""`ExpertOps` and `ExpertBackend`."""

LATENT = "DeepSeek-V4's attention"
"""`LatentOps`, and the `Ring` and `Pooled` kinds of state."""

EVERYTHING = frozenset({EXPERTS, LATENT, *EXTRA_TYPES})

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


@runtime_checkable
class WithTables(Protocol):
    """A backend that has a cheaper place for a matrix that is never multiplied."""

    def table(self, tensor: StoredTensor) -> Matrix:
        """As `Backend.matrix`, but only for `Ops.embed`."""


MAX_STREAMS = 16


class Minifloat(NamedTuple):
    """A block's scale is the least power of two that brings its values, and `floor`, within `largest`."""

    block: int
    largest: float
    floor: float
    fraction_bits: int
    least_normal: float


FP8 = Minifloat(64, 448.0, 1e-4, 3, 2.0**-6)
FP4 = Minifloat(32, 6.0, 1e-30, 1, 1.0)


class LatentKV(NamedTuple):
    """What latent attention sees: a window, pooled rows, or both."""

    latest: Tensor = None
    """The rows' own latents. Each row sees the ring's span, which ends with itself."""
    ring: Cache = None
    pooled: Cache = None
    """A row sees the groups that end below its kv_len."""
    chosen: Tensor = None
    """From `select`: only these of the pooled rows."""


class LatentOps(ExpertOps, Protocol):
    """An op that is given a ring reads it in state `Run.source`, and adds the rows in `Run.target`."""

    def hyper_gates(self, logits: Tensor, streams: int, rounds: int, eps: float) -> Sequence[Tensor]:
        """Cut rows into `n`, `n` and `[n, n]`, and return three sets of weights for `mix`.

        They are `sigmoid + eps`; `2 * sigmoid`; and the transpose of `softmax + eps` by rows, after its
        columns are divided by `sum + eps`, and then its rows and its columns, `rounds - 1` times.
        """

    def rope_pairs(self, x: Tensor, cos_sin: Tensor, head_dim: int, backwards: bool = False) -> Tensor:
        """As `rope`, but of neighbouring columns, at the end of each head."""

    def block_linear(self, x: Tensor, matrices: Sequence[Matrix]) -> Tensor:
        """Each one-part matrix takes its own equal share of the columns. The results are side by side."""

    def round_fp8(self, x: Tensor, columns: int) -> Tensor:
        """Round so many first columns to `FP8`, ties to even."""

    def round_fp4(self, x: Tensor, head_dim: int) -> Tensor:
        """Take the orthonormal Hadamard transform of each head, and round that to `FP4`, ties to even."""

    def pool(self, x: Tensor, ring: Cache, rows: Rows[Tensor], ratio: int) -> Tensor:
        """For a row that finishes a group, the values in the ring's span, by a softmax for each column.

        `x` is values, then as many scores. If the span is two groups, the older gives the first half of its
        columns, and the newer the second half. Other rows get zeros.
        """

    def store_pooled(self, cache: Cache, x: Tensor, rows: Rows[Tensor]) -> None:
        """Write the rows that finish a group."""

    def select(self, queries: Tensor, weights: Tensor, keys: Cache, rows: Rows[Tensor], count: int) -> Tensor:
        """`[rows, count]` int32: the visible groups with the best sum over heads of `weight * relu(q @ k)`.

        In ascending order, then -1 if there are too few. Ties go to the earlier group.
        """

    def latent_attention(
        self, queries: Tensor, sinks: Tensor, latent_kv: LatentKV, rows: Rows[Tensor], scale: float
    ) -> Tensor:
        """One softmax over all in sight, each row of which is every head's key and value.

        `sinks` is a constant with one more logit for each head, whose value is zero.
        """


def lacking(backend: Backend, needs: Iterable[str]) -> list[str]:
    """Those of these extras and weight types that the backend does not have."""
    return sorted(EVERYTHING.intersection(needs).difference(getattr(backend, "extras", ())))


def require(backend: Backend, weights: Iterable[StoredTensor], *extras: str) -> None:
    if missing := lacking(backend, [*extras, *(tensor.kind for tensor in weights)]):
        names = ", ".join(f"{name} weights" if name in EXTRA_TYPES else name for name in missing)
        raise BackendError(f"the {backend.name} backend does not support {names}; use --backend cpu")
