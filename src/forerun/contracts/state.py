"""What a model declares that it keeps of a sequence, and a backend's storage for it."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from forerun.contracts.batch import PAGE
from forerun.contracts.kv_types import F16, Coding, KeyValueTypes

Cache: TypeAlias = Any
"""A backend's storage for one layer of a `StateSpec`. Opaque to models."""


@dataclass(frozen=True)
class Placed:
    device: int = field(default=0, kw_only=True, repr=False)
    """Which one holds the layer's state, on a backend that has several."""


@dataclass(frozen=True)
class KeyValues(Placed):
    """Declares one attention layer's state: a key and a value for each head and cell, in pages."""

    heads: int
    head_dim: int
    window: int = 0
    """No row looks further back than so many cells, its own included, so older pages may go. 0 keeps all."""
    types: KeyValueTypes = F16

    @property
    def codings(self) -> tuple[Coding, Coding]:
        """Of the keys and of the values."""
        return self.types.codings(self.head_dim)

    @property
    def cell_bytes(self) -> int:
        return sum(coding.nbytes(self.heads * self.head_dim) for coding in self.codings)


@dataclass(frozen=True)
class Recurrent(Placed):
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
class Ring(Placed):
    """Declares a sequence's latest rows, the one of cell `c` in place `c % size`.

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
class Pooled(Placed):
    """Declares one row for each finished group of `ratio` cells, in the page of the group's last cell."""

    width: int
    ratio: int
    reach: int = 0
    """Attention sees only so many of the latest rows; 0 is all."""
    chosen: int = 0
    """Attention reads only so many, which an indexer picks; 0 is all. Storage does not depend on it."""

    @property
    def rows_a_page(self) -> int:
        return -(-PAGE // self.ratio)


LayerState: TypeAlias = KeyValues | Recurrent | Ring | Pooled
StateSpec: TypeAlias = tuple[LayerState, ...]


def stored_as(spec: StateSpec, types: KeyValueTypes) -> StateSpec:
    """For a backend that keeps all its K/V in these types. F16 leaves the layers as they are."""
    return tuple(
        dataclasses.replace(layer, types=types) if isinstance(layer, KeyValues) and types != F16 else layer
        for layer in spec
    )


class Recurrence(NamedTuple):
    """The storage that recurrent layers get. `batch.Run` says how states and logs are used."""

    states: int = 0
    logs: int = 0
    depth: int = 0
    """Draft rows in a log."""
    entries: Literal["journal", "f32", "f16"] = "journal"
    """What a log keeps of a row: the inputs of its update, or the whole matrices after it."""


NO_RECURRENCE = Recurrence()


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
