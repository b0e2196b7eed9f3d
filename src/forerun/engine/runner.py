"""A model with its pages and its compiled step: feeds spans of tokens, and draws what follows them."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.cache.pages import PagePool, Slot, pool_pages
from forerun.cache.recurrent import RecurrentPool
from forerun.contracts.batch import Drawn, Draws, Rows, Run, T
from forerun.contracts.drafter import MAX_DRAFT, HiddenStateConsumer, NextTokens
from forerun.contracts.model import Model
from forerun.contracts.ops import Backend, Ops, Recurrent, Ring, Tensor
from forerun.contracts.policy import DEFAULT_ROLLBACK, Rollback
from forerun.contracts.sampling import Path, largest_draws, plan_draws
from forerun.engine.overlap import overlaps, run_beside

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
    """Of the step. `NextTokens` describes the two in the middle."""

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
        consumers: Sequence[HiddenStateConsumer] = (),
        rollback: Rollback = DEFAULT_ROLLBACK,
        pool_tokens: int | None = None,
    ) -> None:
        spec = (*model.state, *(layer for consumer in consumers for layer in consumer.state))
        self.rollback = rollback if any(isinstance(layer, Recurrent | Ring) for layer in spec) else None
        """None for a model whose state is all in pages."""
        pages = pool_pages(max(context, pool_tokens or 0))
        self.state = backend.state(spec, pages, rollback.storage(sequences))
        """A page holds the model's K/V, and then each consumer's."""
        copy = self.state.copy_page
        self.pool = (
            RecurrentPool(pages, copy, sequences, rollback) if self.rollback else PagePool(pages, copy)
        )
        self._consumers = consumers
        self.context, self.vocab_size = context, model.vocab_size
        unclaimed = iter(self.state.caches)
        caches = [next(unclaimed) for _ in model.state]
        for consumer in consumers:
            consumer.bind([next(unclaimed) for _ in consumer.state])
        taps = [tap for consumer in consumers for tap in consumer.taps]

        def step(ops: Ops, inputs: Inputs[Tensor]) -> tuple[Drawn[Tensor], list[Any]]:
            hidden, tapped = model.forward(ops, inputs.rows, caches, taps)
            drawn = ops.sample(model.logits(ops, ops.take(hidden, inputs.wanted)), inputs.draws)
            unread, next_tokens = iter(tapped), NextTokens(inputs.following, inputs.wanted, drawn.tokens)
            return drawn, [
                p.consume(ops, inputs.rows, [next(unread) for _ in p.taps], next_tokens) for p in consumers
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
        for consumer, own in zip(self._consumers, luggage, strict=True):
            consumer.alight(own)
        return drawn
