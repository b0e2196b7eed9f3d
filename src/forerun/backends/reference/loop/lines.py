"""One sequence's order and memory."""

from typing import Any

import numpy as np

from forerun.backends.reference.arrays import Ints
from forerun.contracts.loop import BEAM, HEAD, NODES, Cursor, Memory, Order, Orders, Rates
from forerun.contracts.sampling import position_key


class Line:
    def __init__(self, memory: Memory[Any], counts: Ints, rates: Any) -> None:
        self.order, self.rates = (
            Order._make(counts[: len(Order._fields)].tolist()),
            Rates._make(rates.tolist()),
        )
        self.stops = counts[len(Order._fields) :].tolist()
        self.text = memory.texts[self.order.text :]
        self._cursor = memory.texts[self.order.text - HEAD :][: len(Cursor._fields)]
        self.cursor = Cursor._make(self._cursor.tolist())

    def move(self, cursor: Cursor) -> None:
        self._cursor[:] = cursor

    def children(self, depth: int) -> int:
        """The row of `Memory.tokens` for the beam's first guess."""
        return (self.order.line * NODES + depth) * BEAM

    def key(self, position: int) -> Ints:
        seed = np.array([self.order.seed_low, self.order.seed_high], np.int32).view(np.uint64).item()
        return np.array([position_key(seed, position)], np.uint64).view(np.int32)


def lines_of(memory: Memory[Any], orders: Orders[Any]) -> list[Line]:
    return [Line(memory, *order) for order in zip(*orders, strict=True)]
