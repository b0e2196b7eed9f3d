"""The model's step with the device's loop around it: what it is given, what it does, and what it returns."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from forerun.cache.sequences import SequenceCache
from forerun.contracts.batch import Drawn, Rows, T, Tensor
from forerun.contracts.loop import Fed, LoopOps, Memory, Order, Orders, Trees
from forerun.contracts.ops import Ops

MAX_REPLIES = 1 << 18
"""The most tokens of earlier replies that the device's lookup draws on. It reads them all in every cycle."""


class Looped(NamedTuple):
    """The sequences whose rows the device adds to the spans' own: see `contracts/loop.py`."""

    orders: Orders[NDArray[Any]]
    """As if there were no spans."""
    tables: Rows[NDArray[np.int32]]
    """From `Runner.tables`."""
    biases: Sequence[float]
    rows: int
    """A bound."""
    guesses: bool
    """Whether any order asks for some."""


class Results(NamedTuple, Generic[T]):
    """Of a step that the device's loop takes part in."""

    drawn: Drawn[T]
    results: T
    """A `loop.Result` for each looped sequence."""
    trees: Trees[T] | tuple[()]


_AFTER_SPANS = [
    *map(
        Order._fields.index,
        ("host_rows", "host_draws", "host_slots", "history", "biases_start", "biases_end"),
    )
]


Inputs = tuple[Fed[T], Orders[T], T]
"""The last is `asked`, of `LoopOps.grow_trees`."""

NOT_ASKED, ASKED = np.zeros(0, np.int32), np.zeros(1, np.int32)


def joined(fed: Fed[Any], looped: Looped) -> Inputs[Any]:
    """The looped sequences come after the spans, in every array."""
    (rows, following, wanted, draws), (orders, tables, biases, bound, guesses) = fed, looped
    if len(rows.pages):
        counts = orders.counts.copy()
        counts[:, _AFTER_SPANS] += [
            *map(len, (following, wanted, rows.pages, draws.history, draws.biases, draws.biases))
        ]
        orders, names = orders._replace(counts=counts), ("pages", "runs", "window_pages")
        pairs = {name: (getattr(rows, name), getattr(tables, name)) for name in names}
        tables = rows._replace(**{name: np.concatenate(pair) for name, pair in pairs.items() if len(pair[0])})
    if biases:
        draws = draws._replace(biases=np.concatenate([draws.biases, np.array(biases, np.float32)]))
    room = np.zeros(bound, np.int32)
    fed = Fed(tables, np.concatenate([following, room]), np.concatenate([wanted, room]), draws)
    return fed, orders, ASKED if guesses else NOT_ASKED


def looping_step(
    step: Callable[[Ops, Fed[Tensor]], Drawn[Tensor]],
    cache: SequenceCache,
    memory: Memory[Tensor],
    drafts: bool,
    given_ops: Ops,
    inputs: Inputs[Tensor],
) -> Results[Tensor]:
    ops, (given, orders, asked) = cast(LoopOps, given_ops), inputs
    trees = ops.grow_trees(memory, orders, asked) if drafts else None
    fed, results = ops.lay_out(memory, orders, trees, given)
    drawn = step(ops, fed)
    results, ends = ops.accept(memory, orders, trees, results, drawn.tokens)
    if drafts and cache.takes_trees:
        cache.keep_path(ops, fed.rows, ends)
    return Results(drawn, results, trees or ())
