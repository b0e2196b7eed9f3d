"""A model with its pages and its compiled step: feeds spans of tokens, and draws what follows them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.core.batch import Drawn, Draws, Rows
from forerun.core.drafter import MAX_DRAFT, Passenger
from forerun.core.model import Model
from forerun.core.ops import Backend, Ops, Tensor
from forerun.core.sampling import Path, largest_draws, plan_draws
from forerun.state.pages import PagePool, Slot, pool_pages

Ints = NDArray[np.int32]


class Span(NamedTuple):
    """Tokens to feed after a slot's committed cells. Their pages must be reserved."""

    slot: Slot
    tokens: Sequence[int]
    path: Path | None = None
    """Asks for draws from the span's last rows."""


def plan_rows(spans: Sequence[Span], table_width: int) -> Rows[Ints]:
    """Causal rows. Each span gets its own line of the page table."""
    tokens: list[int] = []
    cells: list[int] = []
    slots: list[int] = []
    table = np.zeros((len(spans), table_width), np.int32)
    for number, (slot, fed, _) in enumerate(spans):
        assert pool_pages(slot.length + len(fed)) <= len(slot.pages), "reserve a span's pages first"
        tokens += fed
        cells += range(slot.length, slot.length + len(fed))
        slots += [number] * len(fed)
        table[number, : len(slot.pages)] = slot.pages
    positions = np.array(cells, np.int32)
    return Rows(
        np.array(tokens, np.int32), positions, np.array(slots, np.int32), positions, positions + 1, table
    )


def largest_rows(rows: int, sequences: int, context: int) -> Rows[Ints]:
    """Rows of the given capacity, for `Backend.compile`."""
    column = np.zeros(rows, np.int32)
    return Rows(column, column, column, column, column, np.zeros((sequences, pool_pages(context)), np.int32))


class Runner:
    def __init__(
        self,
        backend: Backend,
        model: Model,
        *,
        context: int,
        sequences: int,
        rows: int,
        draws: int,
        passengers: Sequence[Passenger] = (),
    ) -> None:
        spec = (*model.state, *(layer for passenger in passengers for layer in passenger.state))
        self.state = backend.state(spec, pool_pages(context))
        """A page holds the model's K/V, and then each passenger's."""
        self.pool = PagePool(pool_pages(context), self.state.copy_page)
        self.context, self.vocab_size = context, model.vocab_size
        unclaimed = iter(self.state.caches)
        caches = [next(unclaimed) for _ in model.state]
        for passenger in passengers:
            passenger.board([next(unclaimed) for _ in passenger.state])
        taps = [tap for passenger in passengers for tap in passenger.taps]

        def step(ops: Ops, inputs: tuple[Rows[Tensor], Tensor, Draws[Tensor]]) -> Drawn[Tensor]:
            fed, wanted, how = inputs
            hidden, tapped = model.forward(ops, fed, caches, taps)
            unread = iter(tapped)
            for passenger in passengers:
                passenger.absorb(ops, fed, [next(unread) for _ in passenger.taps])
            return ops.sample(model.logits(ops, ops.take(hidden, wanted)), how)

        history = sequences * (context + MAX_DRAFT)
        largest = (
            largest_rows(rows, sequences, context),
            np.zeros(draws, np.int32),
            largest_draws(draws, history, masked_tokens=model.vocab_size),
        )
        self._step = backend.compile(step, largest)

    def run(self, spans: Sequence[Span]) -> Drawn[NDArray[Any]]:
        """One forward pass, which commits nothing. Draws follow the spans' order, and last until the next."""
        wanted: list[int] = []
        end = 0
        for span in spans:
            end += len(span.tokens)
            if span.path:
                wanted += range(end - span.path.draws, end)
        draws = plan_draws([span.path for span in spans if span.path])
        drawn: Drawn[NDArray[Any]] = self._step(
            (plan_rows(spans, pool_pages(self.context)), np.array(wanted, np.int32), draws)
        )
        return drawn
