"""Packs inputs into steps of an embedding model, and pools each input's hidden states into one vector.

Rows are ragged, so nothing is padded. A long input is cut at the same places whatever else is in the batch,
so its vector has the same bits alone and among others.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.cache.pages import pool_pages
from forerun.contracts.backend import Backend
from forerun.contracts.batch import Rows, Tensor
from forerun.contracts.ops import Ops
from forerun.contracts.state import Cache, StateSpec
from forerun.engine.runner import largest_rows

STEP_ROWS = 256
"""Inputs share a step up to so many rows. More would no longer leave the activations in a CPU's cache."""

STEP_INPUTS = 32


class StepLimits(NamedTuple):
    rows: int
    pages: int


def step_limits(context: int, causal: bool) -> StepLimits:
    """An encoder that looks both ways needs all of an input in one step."""
    rows = STEP_ROWS if causal else max(STEP_ROWS, context)
    return StepLimits(rows, max(pool_pages(context), pool_pages(STEP_ROWS) + STEP_INPUTS))


class Piece(NamedTuple):
    """The tokens from `start` to `end` of the input with this number."""

    number: int
    start: int
    end: int


def plan_steps(lengths: Sequence[int], rows: int) -> Iterator[list[Piece]]:
    """Short inputs share steps, in order. One of more than `STEP_ROWS` tokens has steps of its own."""
    step: list[Piece] = []
    filled = 0
    for number, length in enumerate(lengths):
        if length > STEP_ROWS:
            for start in range(0, length, rows):
                yield [Piece(number, start, min(start + rows, length))]
            continue
        if filled + length > STEP_ROWS or len(step) == STEP_INPUTS:
            yield step
            step, filled = [], 0
        step.append(Piece(number, 0, length))
        filled += length
    if step:
        yield step


class Embedder:
    """Owns its backend. One thread may use it at a time."""

    def __init__(
        self,
        backend: Backend,
        encoder: Callable[[Ops, Rows[Tensor], Sequence[Cache]], Tensor],
        state: StateSpec,
        context: int,
        causal: bool,
        pooling: Literal["mean", "cls", "last"],
    ) -> None:
        self.backend, self._causal, self._pooling = backend, causal, pooling
        self._limits, self._table_width = step_limits(context, causal), pool_pages(context)
        self._state = backend.state(state, self._limits.pages)
        caches = self._state.caches

        def step(ops: Ops, inputs: tuple[Rows[Tensor], Tensor]) -> tuple[Tensor]:
            rows, wanted = inputs
            return (ops.take(encoder(ops, rows, caches), wanted),)

        rows = largest_rows(self._limits.rows, STEP_INPUTS, context)
        self._step = backend.compile(step, (rows, np.zeros(self._limits.rows, np.int32)))

    def pool(self, inputs: Sequence[Sequence[int]], width: int) -> NDArray[np.float32]:
        """`[inputs, width]`. No input is empty, or longer than the context."""
        sums = np.zeros((len(inputs), width), np.float32)
        for pieces in plan_steps([len(ids) for ids in inputs], self._limits.rows):
            pooled = [self._pooled_cells(piece, len(inputs[piece.number])) for piece in pieces]
            wanted, first = [], 0
            for piece, cells in zip(pieces, pooled, strict=True):
                wanted += [first + cell - piece.start for cell in cells]
                first += piece.end - piece.start
            [hidden] = self._step((self._rows(pieces, inputs), np.array(wanted, np.int32)))
            first = 0
            for piece, cells in zip(pieces, pooled, strict=True):
                sums[piece.number] += hidden[first : first + len(cells)].sum(axis=0)
                first += len(cells)
        if self._pooling == "mean":
            sums /= np.array([len(ids) for ids in inputs], np.float32)[:, None]
        return sums

    def _pooled_cells(self, piece: Piece, length: int) -> range:
        """Those of the piece whose hidden states go into the vector."""
        start, end = {"mean": (0, length), "cls": (0, 1), "last": (length - 1, length)}[self._pooling]
        return range(max(start, piece.start), min(end, piece.end))

    def _rows(self, pieces: Sequence[Piece], inputs: Sequence[Sequence[int]]) -> Rows[NDArray[np.int32]]:
        """Each step gives out pages from 0, so a long input finds its earlier cells where it left them."""
        table, free = np.zeros((len(pieces), self._table_width), np.int32), 0
        for line, piece in zip(table, pieces, strict=True):
            pages = pool_pages(piece.end)
            line[:pages], free = range(free, free + pages), free + pages
        sizes = [piece.end - piece.start for piece in pieces]
        tokens = np.concatenate([inputs[number][start:end] for number, start, end in pieces], dtype=np.int32)
        cells = np.concatenate([np.arange(start, end, dtype=np.int32) for _, start, end in pieces])
        slots = np.arange(len(pieces), dtype=np.int32).repeat(sizes)
        seen = cells + 1 if self._causal else np.array(sizes, np.int32).repeat(sizes)
        return Rows(tokens, cells, slots, cells, seen, table)
