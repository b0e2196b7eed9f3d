"""The ops that only DeepSeek-V4 needs. They are part of `Ops`; each backend has them in its `latent/`."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from forerun.contracts.batch import Matrix, Rows, Tensor
from forerun.contracts.state import Cache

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


class LatentOps(Protocol):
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
        """One softmax over the rows of `latent_kv`, each of which is every head's key and value.

        `sinks` is a constant with one more logit for each head, whose value is zero.
        """
