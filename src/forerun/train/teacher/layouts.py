"""The two ways in which the teacher's rows make up conversations, and where each finds a row's past."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from forerun.contracts.state import KeyValues, LayerState, Recurrent, Ring, StateSpec
from forerun.train.layers import opening_span, past_spans, product_dtype

PIECE_ROWS = 256  # bounds the scores that plain attention holds at once


@dataclass
class Cache:
    """One layer's state."""

    spec: LayerState
    stores: list[Tensor] = field(default_factory=list)
    """Each is `[batch, cells, width]`, with a cell for a token: keys and values, or else one kind of row."""
    matrices: Tensor | None = None
    """DeltaNet's, `[rows, value heads, value_dim, key_dim]`, if they outlast the call."""
    shared: list[Tensor] = field(default_factory=list)
    """The keys and the values of the openings that stepping rows share: `[tokens, width]` each."""


class Piece(NamedTuple):
    """Some rows, and the cells of a store among which their past lies."""

    rows: slice
    cells: slice
    ages: Tensor
    """`[batch, rows in it, cells]`: by how many tokens the cell precedes the row, or -1 if it does not."""


class Layout(ABC):
    def __init__(self, positions: Tensor, openings: Tensor | None = None) -> None:
        """`openings` is as a `Batch` has it, and only for models whose every state is keys and values."""
        self.positions, self.openings = positions, openings
        self.numbers = torch.arange(len(positions), device=positions.device)
        self._spans: dict[int, Tensor] = {}

    def spans(self, window: int) -> Tensor:
        """Of the keys that lie end to end, as `attend_spans` takes them."""
        if window not in self._spans:
            oldest = (self.positions + 1 - window).clamp(min=0) if window else 0 * self.positions
            self._spans[window] = torch.stack(self._spans_from(oldest))
        return self._spans[window]

    @abstractmethod
    def _spans_from(self, oldest: Tensor) -> list[Tensor]: ...

    @abstractmethod
    def keep(self, cache: Cache, *rows: Tensor) -> None:
        """Put these rows into the cache's stores."""

    @abstractmethod
    def pieces(self, store: Tensor) -> Iterator[Piece]:
        """They cover all the rows, in order."""

    @abstractmethod
    def _cells(self, store: Tensor, ages: Tensor) -> Tensor: ...

    def latest(self, store: Tensor, span: int) -> Tensor:
        """`[rows, span]`: the latest cells in the flattened store, oldest first; -1 before the start."""
        ages = torch.arange(span - 1, -1, -1, device=store.device)
        return torch.where(ages <= self.positions[:, None], self._cells(store, ages), -1)


class Packed(Layout):
    """Whole conversations, end to end. A store is just the rows of the call."""

    @staticmethod
    def caches(state: StateSpec) -> list[Cache]:
        """Layers of one kind share a cache, since none reads further back than the last of its kind."""
        by_spec = {spec: Cache(spec) for spec in state}
        return [by_spec[spec] for spec in state]

    def keep(self, cache: Cache, *rows: Tensor) -> None:
        dtype = _dtype(cache.spec, self.positions.device)
        cache.stores = [each.to(dtype)[None] for each in rows]

    def pieces(self, store: Tensor) -> Iterator[Piece]:
        for start, first in zip(range(0, len(self.numbers), PIECE_ROWS), self._firsts, strict=True):
            rows, cells = slice(start, start + PIECE_ROWS), slice(first, start + PIECE_ROWS)
            ages = self.numbers[rows, None] - self.numbers[cells]
            yield Piece(
                rows, cells, torch.where(ages <= self.positions[rows, None], ages, -1).clamp(min=-1)[None]
            )

    def _spans_from(self, oldest: Tensor) -> list[Tensor]:
        return past_spans(self.numbers - self.positions, self.numbers + 1, oldest, self.openings)

    @cached_property
    def bounds(self) -> Tensor:
        """Each conversation's first row, and then the count of rows."""
        return torch.cat([self.numbers[self.positions == 0], self.numbers[-1:] + 1])

    @cached_property
    def _firsts(self) -> list[int]:
        return (self.numbers - self.positions)[::PIECE_ROWS].tolist()

    def _cells(self, store: Tensor, ages: Tensor) -> Tensor:
        return self.numbers[:, None] - ages


class Stepping(Layout):
    """One more token of each of many conversations. A store has a ring of cells for each row."""

    @staticmethod
    def caches(state: StateSpec, rows: int, length: int, device: torch.device) -> list[Cache]:
        """For conversations of up to `length` tokens."""

        def cache(spec: LayerState) -> Cache:
            dtype = _dtype(spec, device)
            stores = [
                torch.zeros(rows, *shape, dtype=dtype, device=device) for shape in _shapes(spec, length)
            ]
            if not isinstance(spec, Recurrent):
                return Cache(spec, stores)
            shape = rows, spec.value_heads, spec.value_dim, spec.key_dim
            return Cache(spec, stores, torch.zeros(shape, dtype=_matrix_dtype(device), device=device))

        return [*map(cache, state)]

    @staticmethod
    def row_bytes(state: StateSpec, length: int, device: torch.device) -> int:
        stores = sum(
            _dtype(spec, device).itemsize * cells * width
            for spec in state
            for cells, width in _shapes(spec, length)
        )
        matrices = sum(spec.widths[2] * spec.key_dim for spec in state if isinstance(spec, Recurrent))
        return stores + _matrix_dtype(device).itemsize * matrices

    def __init__(self, positions: Tensor, openings: Tensor | None = None) -> None:
        super().__init__(positions, openings)
        self.places = positions if openings is None else positions - (openings[1] - openings[0])
        """Among the row's own tokens, which follow its opening."""
        self._newest: dict[int, Tensor] = {}

    def _spans_from(self, oldest: Tensor) -> list[Tensor]:
        assert self.openings is not None
        return [opening_span(self.openings, oldest)]

    def keep(self, cache: Cache, *rows: Tensor) -> None:
        for store, each in zip(cache.stores, rows, strict=True):
            if (size := store.shape[1]) not in self._newest:
                self._newest[size] = self.numbers * size + self.places % size
            store.flatten(0, 1)[self._newest[size]] = each.to(store.dtype)

    def pieces(self, store: Tensor) -> Iterator[Piece]:
        size, positions = store.shape[1], self.positions[:, None, None]
        used = size if store.is_cuda else min(size, int(positions.max()) + 1)  # a GPU's graph has one shape
        ages = (positions - torch.arange(used, device=store.device)) % size
        yield Piece(slice(None), slice(used), torch.where(ages <= positions, ages, -1))

    def _cells(self, store: Tensor, ages: Tensor) -> Tensor:
        size = store.shape[1]
        return self.numbers[:, None] * size + (self.positions[:, None] - ages) % size


def _shapes(spec: LayerState, length: int) -> list[tuple[int, int]]:
    """Of one conversation's part of each store. A pooled row lies in the cell of its group's last token."""
    if isinstance(spec, KeyValues):
        return [(length, spec.heads * spec.head_dim)] * 2
    if isinstance(spec, Recurrent):
        return [(spec.taps, sum(spec.widths))]
    return [(spec.span if isinstance(spec, Ring) else length, spec.width)]


def _dtype(spec: LayerState, device: torch.device) -> torch.dtype:
    return torch.float32 if isinstance(spec, Ring) and spec.exact else product_dtype(device)


def _matrix_dtype(device: torch.device) -> torch.dtype:
    return torch.float16 if device.type == "cuda" else torch.float32
