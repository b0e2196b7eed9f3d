"""The contract between models and backends. `backends/reference` is its executable specification.

Every op is row-invariant: a row's result has the same bits whatever other rows share the call. None needs
the host to read a tensor.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeAlias

from forerun.contracts.batch import Delta, Drawn, Draws, Matrix, Rows, T, Tensor
from forerun.contracts.latent import LatentOps
from forerun.contracts.state import Cache, State

Bank: TypeAlias = Any
"""A backend's weights for one layer's experts, from `Backend.bank`. Opaque to models."""

Buffer: TypeAlias = Any
"""Float rows that stay on the device between calls, from `Backend.buffer`. Opaque to models."""

LEAST_SUM = 2.0**-14
"""The floor under the scores' sum when shares are normalised, as in ds4."""


@dataclass(frozen=True)
class Activation:
    """Of a gated linear unit: `g * sigmoid(slope * g + cubic * g**3) * (u + shift)`, for gate `g`, up `u`."""

    slope: float = 1.0
    cubic: float = 0.0
    shift: float = 0.0
    limit: float = 0.0
    """If not 0, the gate is first cut off above this, and `up` on both sides."""

    @property
    def is_silu(self) -> bool:
        """Apart from any limit."""
        return (self.slope, self.cubic, self.shift) == (1, 0, 0)


SILU = Activation()
GELU_TANH = Activation(slope=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))
"""GELU's usual approximation, since `(1 + tanh(x)) / 2` is `sigmoid(2 * x)`."""


@dataclass(frozen=True)
class Routing:
    used: int
    """Experts for each row."""
    scores: Literal["softmax", "sqrtsoftplus", "sigmoid"] = "softmax"
    normalised: bool = True
    """The chosen scores are divided by their sum."""
    scale: float = 1.0


class Choice(NamedTuple, Generic[T]):
    experts: T
    """`[rows, used]` int32."""
    shares: T
    """`[rows, used]`: what each expert's result is multiplied by."""


class Affine(NamedTuple):
    """Constants that follow one of each expert's three products: `scale * product + bias`."""

    scales: Tensor | None = None
    """`[experts, 1]`"""
    biases: Tensor | None = None
    """`[experts, out]`"""


NO_AFFINES = (Affine(),) * 3


class Ops(LatentOps, Protocol):
    """What a step may do. Ops return new tensors. Only those given a cache or a buffer change anything."""

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        """Row `ids[i]` of a one-part matrix, dequantized: `[rows, in]`."""

    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        """Row `rows[i]` of `x`, which may be a constant."""

    def gather(self, buffer: Buffer, rows: Tensor) -> Tensor:
        """Row `rows[i]` of a buffer, as this program or another last wrote it."""

    def scatter(self, buffer: Buffer, x: Tensor, rows: Tensor | None = None) -> None:
        """Write row `i` of `x` to row `rows[i]` of a buffer, or else to row `i`. No row is named twice."""

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        """Float rows, side by side."""

    def pick(self, x: Tensor, columns: Tensor) -> Tensor:
        """Column `columns[j]` of each float row. `columns` is a constant vector of integers."""

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        """`x + y`. `y` may be a constant vector, which is added to every row."""

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        """`x * y`. `y` may be a constant vector, as for `add`."""

    def residual(self, x: Tensor, branch: Tensor, scale: Tensor | None = None) -> Tensor:
        """`(x + branch) * scale`, as the residual stream, which later ops read. `scale` is a constant."""

    def scale(self, x: Tensor, factor: float) -> Tensor:
        """`x * factor`."""

    def clip(self, x: Tensor, low: float, high: float) -> Tensor:
        """`min(max(x, low), high)`."""

    def mix(self, x: Tensor, weights: Tensor, parts: int) -> Tensor:
        """For each row, `weights @ x`, with `x` as `[parts, width]` and `weights` as `[any, parts]`.

        `weights` may be a constant vector.
        """

    def sigmoid(self, x: Tensor) -> Tensor:
        """`1 / (1 + exp(-x))`."""

    def tanh(self, x: Tensor) -> Tensor:
        """The hyperbolic tangent."""

    def gelu(self, x: Tensor) -> Tensor:
        """`x * (1 + erf(x / sqrt(2))) / 2`."""

    def center(self, x: Tensor) -> Tensor:
        """Each row less its mean. Followed by `rms_norm`, it is a layer norm."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Normalise each run of `len(weight)` columns (the row, or each head), then multiply by `weight`."""

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        """`x @ matrix.T + residual`, for a one-part matrix."""

    def linears(self, x: Tensor, matrix: Matrix) -> Sequence[Tensor]:
        """`x @ part.T` for each part of the matrix."""

    def glu(self, gate: Tensor, up: Tensor, activation: Activation = SILU) -> Tensor:
        """A gated linear unit: by default, `silu(gate) * up`."""

    def route(
        self, logits: Tensor, routing: Routing, bias: Tensor | None = None, fixed: Tensor | None = None
    ) -> Choice[Tensor]:
        """Choose the experts with the largest `score + bias`, best first, or else those that `fixed` lists.

        Ties go to the lower id, and NaN comes last. Shares are the scores without the bias.
        """

    def experts(
        self,
        x: Tensor,
        bank: Bank,
        choice: Choice[Tensor],
        activation: Activation = SILU,
        affines: Sequence[Affine] = NO_AFFINES,
    ) -> Tensor:
        """The sum, in the order of choice, of `share * down(glu(gate(x), up(x)))`.

        `affines` are those of gate, up and down. Rows that chose the same expert read its weights once.
        """

    def rope(self, x: Tensor, cos_sin: Tensor, head_dim: int) -> Tensor:
        """Rotate each head. `cos_sin` is `[rows, 2 * n]`, cosines then sines; column `i` pairs with `i + n`.

        A head's columns from `2 * n` on pass through.
        """

    def store(self, cache: Cache, keys: Tensor, values: Tensor, rows: Rows[Tensor]) -> None:
        """Write each row's `[heads * head_dim]` keys and values to its cell."""

    def attention(
        self,
        queries: Tensor,
        cache: Cache,
        rows: Rows[Tensor],
        scale: float,
        window: int = 0,
        sinks: Tensor | None = None,
        softcap: float = 0,
    ) -> Tensor:
        """Softmax attention over the stored cells below each row's `kv_lens`.

        Query head `h` reads K/V head `h // (query heads / K/V heads)`. A `window` hides the cells below
        `cell + 1 - window`. A `softcap` turns each scaled score `s` into `softcap * tanh(s / softcap)`.
        `sinks` is a constant with one more score for each query head, whose value is zero.
        A row of a tree counts as lying in the cell of its position, after its ancestors.
        """

    def keep_path(self, state: State, rows: Rows[Tensor], ends: Tensor) -> None:
        """Accept the path that ends at each row `ends[i]`, once all that these rows store has been stored.

        In every layer of `state`, the path's draft number `j` moves to the cell and the log entry of draft
        `j`. A negative end, or one whose path is 0, moves nothing. No two ends are of one sequence.
        """

    def convolve(self, x: Tensor, weights: Tensor, cache: Cache, rows: Rows[Tensor]) -> Sequence[Tensor]:
        """SiLU of a causal convolution on each column, cut into a recurrent layer's queries, keys and values.

        `weights` is a `[taps, columns]` constant, oldest tap first. The layer's `delta_rule` must follow.
        """

    def decay(self, x: Tensor, rates: Tensor) -> Tensor:
        """`exp(rates * softplus(x))`, for a constant vector of rates."""

    def delta_rule(self, inputs: Delta[Tensor], cache: Cache, rows: Rows[Tensor]) -> Tensor:
        """For each row in turn and each value head, with its `[key_dim, value_dim]` matrix `S`:

        `u = strength * (v - decay * k @ S)`, then `S = decay * S + outer(k, u)`. The result is `q @ S`.
        """

    def sample(self, logits: Tensor, draws: Draws[Tensor], ids: Tensor | None = None) -> Drawn[Tensor]:
        """Draw one token a row. Ties go to the lower column throughout, and NaN counts as -inf.

        1. A token that the row's mask does not allow, or does not reach, counts as -inf. A mask allows some.
           Biases are added. Then a token anywhere on the path has its logit divided by the repeat penalty if
           positive, else multiplied. One that is `n > 0` times in the reply loses `n * frequency + presence`.
        2. At temperature 0, take the largest. Otherwise divide by the temperature and go on.
        3. Keep the top-k; of those, the fewest whose share of their probability reaches top-p, with any that
           tie the last; of those, the ones with at least min-p times the largest probability.
        4. Take the largest sum of logit and `sampling.gumbel(key, token)`.

        Logprobs are the log-softmax of the logits as given, before all this. `ids` is a constant that names
        each column's token, in ascending order, for a head that covers only part of the vocabulary.
        """
