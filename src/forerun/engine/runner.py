"""A model with its pages and its compiled step: feeds spans of tokens, and draws what follows them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.cache.pages import PagePool, Slot, pool_pages
from forerun.cache.recurrent import RecurrentPool
from forerun.cache.sequences import SequenceCache
from forerun.cache.windows import PoolSize, WindowPool
from forerun.contracts.backend import Backend
from forerun.contracts.batch import Drawn, Draws, Rows, Run, T, Tensor
from forerun.contracts.drafter import MAX_DRAFT, HiddenStateConsumer, NextTokens
from forerun.contracts.model import Model
from forerun.contracts.ops import Ops
from forerun.contracts.policy import DEFAULT_ROLLBACK, Rollback
from forerun.contracts.sampling import Path, largest_draws, plan_draws
from forerun.contracts.state import Cache

Ints = NDArray[np.int32]


class Span(NamedTuple):
    """Tokens to feed after a slot's committed cells. Their pages must be reserved."""

    slot: Slot
    tokens: Sequence[int]
    path: Path | None = None
    """Asks for draws from the span's last rows."""
    following: int = 0
    """The token after the last, if it is known."""
    uncommitted: int = 0
    """Cells that earlier steps fed after the committed ones, and that these tokens follow."""

    @property
    def end(self) -> int:
        """The slot's cells, once these are fed."""
        return self.slot.length + self.uncommitted + len(self.tokens)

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
    for number, span in enumerate(spans):
        slot, fed, end = span.slot, span.tokens, span.end
        assert pool_pages(end) <= len(slot.pages), "reserve a span's pages first"
        tokens += fed
        cells += range(end - len(fed), end)
        slots += [number] * len(fed)
        table[number, : len(slot.pages)] = slot.pages
    positions = np.array(cells, np.int32)
    return Rows(
        np.array(tokens, np.int32), positions, np.array(slots, np.int32), positions, positions + 1, table
    )


def _with_trees(rows: Rows[Ints], spans: Sequence[Span]) -> Rows[Ints]:
    """A tree's guesses lie in consecutive cells, but each stands at the position after its parent's."""
    paths, positions, end = np.zeros_like(rows.cells), rows.cells.copy(), 0
    for span in spans:
        end += len(span.tokens)
        if span.path and (tree := span.path.paths):
            first = end - len(tree)
            paths[first:end] = tree
            positions[first:end] = positions[first - 1] + [path.bit_count() for path in tree]
    return rows._replace(positions=positions, kv_lens=positions + 1, paths=paths)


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
        trees: bool = False,
    ) -> None:
        self.context, self.vocab_size = context, model.vocab_size
        self.cache = SequenceCache(
            backend,
            model.state,
            tuple(layer for consumer in consumers for layer in consumer.state),
            PoolSize(max(context, pool_tokens or 0), sequences, rows),
            rollback,
        )
        self.pool, self.state, self.rollback = self.cache.pool, self.cache.state, self.cache.rollback
        self.wants_marks = type(self.pool) is not PagePool
        """Whether the prefix cache can resume only at certain lengths, and so should hear of likely ones."""
        self.overlaps = backend.capabilities.asynchronous
        """Whether the host is free while a step runs. `run` then calls `meanwhile`."""
        self.trees = trees and self.cache.takes_trees
        """Whether a span's draft may be a tree."""

        unclaimed = iter(self.cache.drafter_caches)
        for consumer in consumers:
            consumer.bind([next(unclaimed) for _ in consumer.state], draws, self.cache.model_caches)
        fed = largest_rows(rows, sequences, context)
        largest: Inputs[Any] = Inputs(
            fed._replace(
                runs=np.zeros((sequences, len(Run._fields)), np.int32) if self.rollback else (),
                window_pages=fed.pages if isinstance(self.pool, WindowPool) else (),
                paths=fed.tokens if self.trees else (),
            ),
            fed.tokens,
            np.zeros(draws, np.int32),
            largest_draws(draws, sequences * (context + MAX_DRAFT), masked_tokens=model.vocab_size),
        )
        self._step = backend.compile(partial(_step, model, self.cache.model_caches, consumers), largest)
        if self.trees:
            ends = np.zeros(sequences, np.int32)
            self._keep = backend.compile(partial(_keep, self.cache), (largest.rows, ends))

    def run(self, spans: Sequence[Span], meanwhile: Callable[[], None] | None = None) -> Drawn[NDArray[Any]]:
        """One forward pass, which commits nothing. Draws follow the spans' order, and last until the next.

        Recurrent layers do move past a span's sure rows, so the caller commits at least those.
        """
        inputs = self._inputs(spans)
        self._fed = inputs.rows
        try:
            drawn: Drawn[NDArray[Any]] = (
                self._run_beside(inputs, meanwhile) if meanwhile and self.overlaps else self._step(inputs)
            )
        except BaseException:
            if isinstance(self.pool, RecurrentPool):
                for span in spans:
                    self.pool.spoil(span.slot)
            raise
        return drawn

    def keep_paths(self, spans: Sequence[Span], paths: Sequence[Sequence[int]]) -> None:
        """After `run` and before committing: move each span's accepted guesses to their positions."""
        ends, end = [], 0
        for span, path in zip(spans, paths, strict=True):
            end += len(span.tokens)
            if path and path[-1] >= len(path):
                ends.append(end - len(span.tokens) + span.sure + path[-1])
        if ends:
            self._keep((self._fed, np.array(ends, np.int32)))

    def _run_beside(self, inputs: Inputs[Any], meanwhile: Callable[[], None]) -> Any:
        self._step.start(inputs)
        try:
            meanwhile()
        finally:
            results = self._step.finish()
        return results

    def _inputs(self, spans: Sequence[Span]) -> Inputs[Any]:
        following: list[int] = []
        wanted: list[int] = []
        runs, pool = [], self.pool
        for span in spans:
            if isinstance(pool, RecurrentPool):
                runs.append(pool.run(span.slot, len(following), len(span.tokens), span.sure))
            following += [*span.tokens[1:], span.following]
            if span.path:
                wanted += range(len(following) - span.path.draws, len(following))
        rows = plan_rows(spans, pool_pages(self.context))
        if self.trees:
            rows = _with_trees(rows, spans)
        assert self.trees or not any(span.path and span.path.paths for span in spans), "only chains fit"
        if self.rollback:
            rows = rows._replace(runs=np.array(runs, np.int32).reshape(-1, len(Run._fields)))
        elif isinstance(pool, WindowPool):
            table = np.zeros_like(rows.pages)
            for line, span in zip(table, spans, strict=True):
                first, pages = pool.window_pages(span.slot, span.end)
                line[first : first + len(pages)] = pages
            rows = rows._replace(window_pages=table)
        draws = plan_draws([span.path for span in spans if span.path])
        return Inputs(rows, np.array(following, np.int32), np.array(wanted, np.int32), draws)


def _keep(cache: SequenceCache, ops: Ops, inputs: tuple[Rows[Tensor], Tensor]) -> tuple[()]:
    cache.keep_path(ops, *inputs)
    return ()


def _step(
    model: Model,
    caches: Sequence[Cache],
    consumers: Sequence[HiddenStateConsumer],
    ops: Ops,
    inputs: Inputs[Tensor],
) -> Drawn[Tensor]:
    hidden, tapped = model.forward(ops, inputs.rows, caches, [tap for each in consumers for tap in each.taps])
    drawn = ops.sample(model.logits(ops, ops.take(hidden, inputs.wanted)), inputs.draws)
    unread = iter(tapped)
    for consumer in consumers:
        next_tokens = NextTokens(inputs.following, inputs.wanted, drawn.tokens)
        consumer.consume(
            ops, inputs.rows._replace(window_pages=()), [next(unread) for _ in consumer.taps], next_tokens
        )
    return drawn
