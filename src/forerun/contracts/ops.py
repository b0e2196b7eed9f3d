"""The contract between models and backends. `backends/reference/backend.py` is its executable specification.

Every op is row-invariant: a row's result has the same bits whatever other rows share the call.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from forerun.contracts.batch import PAGE, Delta, Drawn, Draws, Rows
from forerun.contracts.profile import Watch
from forerun.contracts.progress import Progress
from forerun.weights.stored import StoredTensor

Tensor: TypeAlias = Any
"""A backend's `[rows, width]` float32 or int32 array, or `[rows]` int32. Opaque to models."""

Matrix: TypeAlias = Any
"""A backend's weights, from `Backend.matrix`. Opaque to models."""

Cache: TypeAlias = Any
"""A backend's storage for one layer of a `StateSpec`. Opaque to models."""


@dataclass(frozen=True)
class KeyValues:
    """Declares one attention layer's state: a key and a value for each head and cell, in pages."""

    heads: int
    head_dim: int


@dataclass(frozen=True)
class Recurrent:
    """Declares one Gated DeltaNet layer's state: its latest convolution inputs, and a matrix a value head."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    """Inputs that the convolution spans, the current one included."""
    tiled: bool
    """Value head `h` reads key head `h % key_heads`, as in GGUF. Otherwise neighbours share one."""

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of the queries, the keys and the values."""
        keys = self.key_heads * self.key_dim
        return keys, keys, self.value_heads * self.value_dim


RING_SLACK = 32
"""Draft rows of one sequence that a ring has room for."""


@dataclass(frozen=True)
class Ring:
    """Declares a sequence's latest rows, the one of cell `c` in place `c % size`. See `contracts.extras`.

    It is part of the state that `batch.Run` names, and needs no log: drafts fill the slack.
    """

    width: int
    span: int
    """Rows that one row reads, itself included."""
    exact: bool = False
    """Kept as F32, not at the precision of K/V."""

    @property
    def size(self) -> int:
        return self.span + RING_SLACK


@dataclass(frozen=True)
class Pooled:
    """Declares one row for each finished group of `ratio` cells, in the page of the group's last cell."""

    width: int
    ratio: int
    reach: int = 0
    """Attention sees only so many of the latest rows; 0 is all."""

    @property
    def rows_a_page(self) -> int:
        return -(-PAGE // self.ratio)


StateSpec: TypeAlias = tuple[KeyValues | Recurrent | Ring | Pooled, ...]


class Recurrence(NamedTuple):
    """The storage that recurrent layers get. `batch.Run` says how states and logs are used."""

    states: int = 0
    logs: int = 0
    depth: int = 0
    """Draft rows in a log."""
    entries: Literal["journal", "f32", "f16"] = "journal"
    """What a log keeps of a row: the inputs of its update, or the whole matrices after it."""


NO_RECURRENCE = Recurrence()


class Ops(Protocol):
    """What a step may do. Ops return new tensors; only `store` and the recurrent ops change state."""

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        """Row `ids[i]` of a one-part matrix, dequantized: `[rows, in]`."""

    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        """Row `rows[i]` of `x`, which may be a constant."""

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        """Float rows, side by side."""

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        """`x + y`. `y` may be a constant vector, which is added to every row."""

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        """`x * y`. `y` may be a constant vector, as for `add`."""

    def sigmoid(self, x: Tensor) -> Tensor:
        """`1 / (1 + exp(-x))`."""

    def tanh(self, x: Tensor) -> Tensor:
        """The hyperbolic tangent."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Normalise each run of `len(weight)` columns (the row, or each head), then multiply by `weight`."""

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        """`x @ matrix.T + residual`, for a one-part matrix."""

    def linears(self, x: Tensor, matrix: Matrix) -> Sequence[Tensor]:
        """`x @ part.T` for each part of the matrix."""

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        """`silu(gate) * up`."""

    def rope(self, x: Tensor, cos_sin: Tensor, head_dim: int) -> Tensor:
        """Rotate each head. `cos_sin` is `[rows, 2 * n]`, cosines then sines; column `i` pairs with `i + n`.

        A head's columns from `2 * n` on pass through.
        """

    def store(self, cache: Cache, keys: Tensor, values: Tensor, rows: Rows[Tensor]) -> None:
        """Write each row's `[heads * head_dim]` keys and values to its cell."""

    def attention(
        self, queries: Tensor, cache: Cache, rows: Rows[Tensor], scale: float, window: int = 0
    ) -> Tensor:
        """Softmax attention over the stored cells below each row's kv_len.

        Query head `h` reads K/V head `h // (query heads / K/V heads)`. A `window` hides the cells below
        `cell + 1 - window`.
        """

    def convolve(self, x: Tensor, weights: Tensor, cache: Cache, rows: Rows[Tensor]) -> Sequence[Tensor]:
        """SiLU of a causal convolution on each column, cut into a recurrent layer's queries, keys and values.

        `weights` is a `[taps, columns]` constant, oldest tap first.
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
           Then penalties: a token anywhere on the path has its logit divided by the repeat penalty if
           positive, else multiplied. One that is `n > 0` times in the reply loses `n * frequency + presence`.
        2. At temperature 0, take the largest. Otherwise divide by the temperature and go on.
        3. Keep the top-k; of those, the fewest whose share of their probability reaches top-p, with any that
           tie the last; of those, the ones with at least min-p times the largest probability.
        4. Take the largest sum of logit and `sampling.gumbel(key, token)`.

        Logprobs are the log-softmax of the logits as given, before all this. `ids` is a constant that names
        each column's token, in ascending order, for a head that covers only part of the vocabulary.
        """


class State(Protocol):
    """A backend's storage for a `StateSpec`. All its caches share page, state and log numbers."""

    @property
    def caches(self) -> Sequence[Cache]: ...

    def copy_page(self, source: int, target: int) -> None: ...

    def read_page(self, page: int) -> bytes:
        """`Backend.page_bytes` bytes, in a layout of the backend's own."""

    def write_page(self, page: int, data: bytes) -> None: ...

    def read_recurrent(self, state: int) -> bytes:
        """One state of all the recurrent layers, in a layout of the backend's own."""

    def write_recurrent(self, state: int, data: bytes) -> None: ...


Program: TypeAlias = Callable[[Any], Any]
"""A compiled step: host arrays in, host arrays out. The results are valid until its next call."""


class Backend(Protocol):
    """Owns a device's memory and runs steps on it."""

    name: str

    def describe(self) -> str:
        """The device and how it is used, in a few words."""

    def matrix(self, *parts: StoredTensor) -> Matrix:
        """Declare `[out, in]` weights that share an input. Nothing is read before `load`."""

    def constant(self, values: NDArray[np.float32] | NDArray[np.int32]) -> Tensor:
        """A vector or a table, copied to the device."""

    def weight_bytes(self) -> int:
        """The memory that all the matrices declared so far take once loaded."""

    def page_bytes(self, spec: StateSpec) -> int:
        """The memory that one page of `spec` takes."""

    def recurrent_bytes(self, spec: StateSpec, recurrence: Recurrence) -> int:
        """The memory that the states and logs of `spec`'s recurrent layers take."""

    def load(self, progress: Progress | None = None) -> None:
        """Read the matrices declared since the last call, and get ready to run steps on them."""

    def state(self, spec: StateSpec, pages: int, recurrence: Recurrence = NO_RECURRENCE) -> State: ...

    def compile(self, step: Callable[[Ops, Any], Any], largest: Any) -> Program:
        """Turn `step(ops, inputs)` into a program.

        Inputs and results are arrays in nested tuples (named or not). `largest` has each input at its
        greatest length; a call may pass any shorter one, down to no rows. `step` may be run just once, to
        record it, so it must not depend on anything that changes.
        """

    def probes(self, nbytes: int) -> Sequence[Callable[[], object]]:
        """Calls that each read one new buffer of whole MiB once, in the ways that may be the fastest."""

    def profile(self, watch: Watch | None) -> None:
        """Have each call of its programs end with a call of `watch`; None stops that, and what it costs.

        Profiling changes no result. The ops' times add up to the device's, near enough.
        """

    def close(self) -> None:
        """Stop the backend's threads. Its programs may not be called afterwards."""
