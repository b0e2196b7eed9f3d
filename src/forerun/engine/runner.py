"""A model with its pages and its compiled step: feeds spans of tokens, and draws what follows them."""

from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from forerun.cache.pages import PagePool, Slot, pool_pages
from forerun.cache.recurrent import RecurrentPool
from forerun.cache.sequences import SequenceCache
from forerun.cache.windows import PoolSize, WindowPool
from forerun.contracts.backend import Backend, LoopProgram, Program
from forerun.contracts.batch import Drawn, Rows, Run, Tensor
from forerun.contracts.drafter import MAX_DRAFT, HiddenStateConsumer, NextTokens
from forerun.contracts.errors import CapacityError
from forerun.contracts.loop import HEAD, NODES, Fed, Memory, Orders
from forerun.contracts.model import Model
from forerun.contracts.ops import Ops
from forerun.contracts.policy import DEFAULT_ROLLBACK, Rollback
from forerun.contracts.sampling import Path, largest_draws, plan_draws
from forerun.contracts.state import Cache
from forerun.engine.looped_step import ASKED, MAX_REPLIES, NOT_ASKED, Looped, Results, joined, looping_step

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
    paths, end = np.zeros(len(rows.cells), np.int32), 0
    if not any(span.path and span.path.paths for span in spans):
        return rows._replace(paths=paths)
    positions = rows.cells.copy()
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
        drafts: bool = False,
        loop: bool = False,
    ) -> None:
        """`drafts` and `loop` ask for trees and for the device's loop, as far as the backend has them."""
        self.context, self.vocab_size, able = context, model.vocab_size, backend.capabilities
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
        self.overlaps = able.asynchronous
        """Whether the host is free between `start` and `finish`."""
        self.trees = drafts and self.cache.takes_trees
        """Whether a span's draft may be a tree."""
        self.memory: Memory[Tensor] | None = None
        """Of the device's loop, if there is one. Only a journal can be rolled back without the host."""
        self.texts = range(0)
        """Where each line's text starts in that memory."""
        if loop and able.runs_ahead and (not self.rollback or rollback.mode == "journal"):
            first, line = 2 * HEAD + (MAX_REPLIES + NODES) * drafts, HEAD + context + NODES
            self.texts = range(first, first + sequences * line, line)
            self.memory = Memory._make(
                map(backend.constant, Memory.blank(self.texts.stop, sequences if drafts else 1))
            )

        unclaimed = iter(self.cache.drafter_caches)
        for consumer in consumers:
            consumer.bind([next(unclaimed) for _ in consumer.state], draws, self.cache.model_caches)
        fed = self.largest_rows(rows, sequences)
        largest: Fed[Any] = Fed(
            fed,
            fed.tokens,
            np.zeros(draws, np.int32),
            largest_draws(draws, sequences * (context + MAX_DRAFT), masked_tokens=model.vocab_size),
        )
        step = partial(_step, model, self.cache.model_caches, consumers)
        self._step: Program
        if self.memory:
            looping = partial(looping_step, step, self.cache, self.memory, drafts)
            self._step = backend.compile(looping, (largest, Orders.blank(sequences), ASKED))
        else:
            self._step = backend.compile(step, largest)
        if self.trees:
            self._keep = backend.compile(partial(_keep, self.cache), (fed, np.zeros(sequences, np.int32)))
        self._no_spans, self._no_orders = self._inputs(()), Orders.blank(0)
        self._started: deque[Any] = deque()  # for each call, its results, if the backend has made us wait

    def largest_rows(self, rows: int, sequences: int) -> Rows[Ints]:
        """With all the fields that this model's state calls for."""
        fed = largest_rows(rows, sequences, self.context)
        return fed._replace(
            runs=np.zeros((sequences, len(Run._fields)), np.int32) if self.rollback else (),
            window_pages=fed.pages if isinstance(self.pool, WindowPool) else (),
            paths=fed.tokens if self.trees else (),
        )

    def tables(self, slots: Sequence[Slot], cells: Sequence[int], ahead: bool) -> Rows[Ints]:
        """No rows, but the slots' pages as far as so many cells, and their recurrent states."""
        pages, pool = np.zeros((len(slots), pool_pages(self.context)), np.int32), self.pool
        for line, slot in zip(pages, slots, strict=True):
            line[: len(slot.pages)] = slot.pages
        rows = self._no_spans.rows._replace(pages=pages)
        if isinstance(pool, RecurrentPool):
            return rows._replace(runs=np.array([pool.states(slot, ahead) for slot in slots], np.int32))
        return rows._replace(window_pages=self._window_table(slots, cells))

    def run(self, spans: Sequence[Span]) -> Drawn[NDArray[Any]]:
        """One forward pass, which commits nothing. Draws follow the spans' order, and last until the next.

        Recurrent layers do move past a span's sure rows, so the caller commits at least those.
        """
        self.start(spans)
        return self.finish().drawn

    def start(self, spans: Sequence[Span], looped: Looped | None = None) -> None:
        """`run`, without the wait. With a `memory`, a step without spans may follow one that is under way."""
        inputs: Any = self._inputs(spans) if spans else self._no_spans
        self._fed = inputs.rows
        if self.memory:
            inputs = joined(inputs, looped) if looped else (inputs, self._no_orders, NOT_ASKED)
        try:
            if self.overlaps:
                self._step.start(inputs)
            self._started.append(None if self.overlaps else self._step(inputs))
        except BaseException:
            self.spoil(span.slot for span in spans)
            raise

    def finish(self) -> Results[NDArray[Any]]:
        """Of the oldest step that is under way."""
        results = self._started.popleft()
        results = self._step.finish() if self.overlaps else results
        return results if self.memory else Results(results, np.zeros(0), ())

    @property
    def seconds(self) -> float:
        """With a `memory`: the device's time for the step that was last finished."""
        return cast(LoopProgram, self._step).seconds

    def abandon(self) -> None:
        """Drop the results of the steps that are under way."""
        while self._started:
            with suppress(MemoryError, CapacityError):
                self.finish()

    def spoil(self, slots: Iterable[Slot]) -> None:
        """A step has fed them rows that will not be committed."""
        if isinstance(self.pool, RecurrentPool):
            for slot in slots:
                self.pool.spoil(slot)

    def keep_paths(self, spans: Sequence[Span], paths: Sequence[Sequence[int]]) -> None:
        """After `run` and before committing: move each span's accepted guesses to their positions."""
        ends, end = [], 0
        for span, path in zip(spans, paths, strict=True):
            end += len(span.tokens)
            if path and path[-1] >= len(path):
                ends.append(end - len(span.tokens) + span.sure + path[-1])
        if ends:
            self._keep((self._fed, np.array(ends, np.int32)))

    def _window_table(self, slots: Sequence[Slot], cells: Sequence[int]) -> Ints | tuple[()]:
        if not isinstance(self.pool, WindowPool):
            return ()
        table = np.zeros((len(slots), pool_pages(self.context)), np.int32)
        for line, slot, end in zip(table, slots, cells, strict=True):
            first, pages = self.pool.window_pages(slot, end)
            line[first : first + len(pages)] = pages
        return table

    def _inputs(self, spans: Sequence[Span]) -> Fed[Any]:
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
        if self.rollback:
            rows = rows._replace(runs=np.array(runs, np.int32).reshape(-1, len(Run._fields)))
        windows = self._window_table([span.slot for span in spans], [span.end for span in spans])
        rows = rows._replace(window_pages=windows)
        draws = plan_draws([span.path for span in spans if span.path])
        return Fed(rows, np.array(following, np.int32), np.array(wanted, np.int32), draws)


def _keep(cache: SequenceCache, ops: Ops, inputs: tuple[Rows[Tensor], Tensor]) -> tuple[()]:
    cache.keep_path(ops, *inputs)
    return ()


def _step(
    model: Model,
    caches: Sequence[Cache],
    consumers: Sequence[HiddenStateConsumer],
    ops: Ops,
    inputs: Fed[Tensor],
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
