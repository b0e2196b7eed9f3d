"""A model with its pages and its compiled step: feeds spans of tokens, and draws what follows them."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.core.batch import Drawn, Draws, Rows, Run, T
from forerun.core.drafter import MAX_DRAFT, Passenger, Ride
from forerun.core.model import Model
from forerun.core.ops import Backend, Ops, Recurrent, Ring, Tensor
from forerun.core.policy import DEFAULT_ROLLBACK, Rollback
from forerun.core.sampling import Path, largest_draws, plan_draws
from forerun.state.overlap import overlaps, run_beside
from forerun.state.pages import PagePool, Slot, pool_pages
from forerun.state.recurrent import RecurrentPool

Ints = NDArray[np.int32]


class Span(NamedTuple):
    """Tokens to feed after a slot's committed cells. Their pages must be reserved."""

    slot: Slot
    tokens: Sequence[int]
    path: Path | None = None
    """Asks for draws from the span's last rows."""
    following: int = 0
    """The token after the last, if it is known."""

    @property
    def sure(self) -> int:
        """Rows that are not drafts."""
        return max(0, len(self.tokens) - len(self.path.draft)) if self.path else len(self.tokens)


class Inputs(NamedTuple, Generic[T]):
    """Of the step. `Ride` describes the two in the middle."""

    rows: Rows[T]
    following: T
    wanted: T
    draws: Draws[T]


def plan_rows(spans: Sequence[Span], table_width: int) -> Rows[Ints]:
    """Causal rows. Each span gets its own line of the page table."""
    tokens: list[int] = []
    cells: list[int] = []
    slots: list[int] = []
    table = np.zeros((len(spans), table_width), np.int32)
    for number, (slot, fed, *_) in enumerate(spans):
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
        rollback: Rollback = DEFAULT_ROLLBACK,
    ) -> None:
        spec = (*model.state, *(layer for passenger in passengers for layer in passenger.state))
        self.rollback = rollback if any(isinstance(layer, Recurrent | Ring) for layer in spec) else None
        """None for a model whose state is all in pages."""
        pages = pool_pages(context)
        self.state = backend.state(spec, pages, rollback.storage(sequences))
        """A page holds the model's K/V, and then each passenger's."""
        copy = self.state.copy_page
        self.pool = (
            RecurrentPool(pages, copy, sequences, rollback) if self.rollback else PagePool(pages, copy)
        )
        self._passengers = passengers
        self.context, self.vocab_size = context, model.vocab_size
        unclaimed = iter(self.state.caches)
        caches = [next(unclaimed) for _ in model.state]
        for passenger in passengers:
            passenger.board([next(unclaimed) for _ in passenger.state])
        taps = [tap for passenger in passengers for tap in passenger.taps]

        def step(ops: Ops, inputs: Inputs[Tensor]) -> tuple[Drawn[Tensor], list[Any]]:
            hidden, tapped = model.forward(ops, inputs.rows, caches, taps)
            drawn = ops.sample(model.logits(ops, ops.take(hidden, inputs.wanted)), inputs.draws)
            unread, ride = iter(tapped), Ride(inputs.following, inputs.wanted, drawn.tokens)
            return drawn, [
                p.absorb(ops, inputs.rows, [next(unread) for _ in p.taps], ride) for p in passengers
            ]

        fed = largest_rows(rows, sequences, context)
        largest: Inputs[Any] = Inputs(
            fed._replace(runs=np.zeros((sequences, len(Run._fields)), np.int32)) if self.rollback else fed,
            fed.tokens,
            np.zeros(draws, np.int32),
            largest_draws(draws, sequences * (context + MAX_DRAFT), masked_tokens=model.vocab_size),
        )
        self._step = backend.compile(step, largest)
        self.overlaps = overlaps(self._step)
        """Whether the host is free while a step runs. `run` then calls `meanwhile`."""

    def run(self, spans: Sequence[Span], meanwhile: Callable[[], None] | None = None) -> Drawn[NDArray[Any]]:
        """One forward pass, which commits nothing. Draws follow the spans' order, and last until the next.

        Recurrent layers do move past a span's sure rows, so the caller commits at least those.
        """
        following: list[int] = []
        wanted: list[int] = []
        runs = []
        for span in spans:
            if isinstance(self.pool, RecurrentPool):
                runs.append(self.pool.run(span.slot, len(following), len(span.tokens), span.sure))
            following += [*span.tokens[1:], span.following]
            if span.path:
                wanted += range(len(following) - span.path.draws, len(following))
        rows = plan_rows(spans, pool_pages(self.context))
        inputs: Inputs[Any] = Inputs(
            rows._replace(runs=np.array(runs, np.int32).reshape(-1, len(Run._fields)))
            if self.rollback
            else rows,
            np.array(following, np.int32),
            np.array(wanted, np.int32),
            plan_draws([span.path for span in spans if span.path]),
        )
        try:
            results: tuple[Drawn[NDArray[Any]], Sequence[Any]] = run_beside(self._step, inputs, meanwhile)
        except BaseException:
            if isinstance(self.pool, RecurrentPool):
                for span in spans:
                    self.pool.spoil(span.slot)
            raise
        drawn, luggage = results
        for passenger, own in zip(self._passengers, luggage, strict=True):
            passenger.alight(own)
        return drawn
