"""Measures how many of the CPU's dense layers the card should take over, by reading them across the bus.

In a *round* the card fetches one layer, while the CPU computes the layers before it. That pays where the
host's memory is faster than its cores can read. Both give the same bits, so a timing changes no token.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle, islice

import numpy as np

from forerun.backends.split.experts import Dense
from forerun.contracts.backend import Backend
from forerun.contracts.ops import SILU

TRIALS = 5
TRIAL_LAYERS = 8
"""They take turns, so that none is in the CPU's caches."""

WORTHWHILE = 0.9
"""The most of the CPU's time that a round may take. The card's own work on its layer comes on top."""

RoundTimer = Callable[[int, bool], float]
"""The seconds that so many layers take on the CPU, with or without a fetch beside them."""


def round_timer(
    host: Backend, layers: Sequence[Dense], width: int, fetch: Callable[[], object], wait: Callable[[], None]
) -> RoundTimer:
    """`fetch` starts to copy one layer to the card, and `wait` waits for that."""
    row = np.zeros((1, width), np.float32)
    programs = cycle(
        [host.compile(partial(each.run, activation=SILU), row) for each in layers[:TRIAL_LAYERS]]
    )

    def seconds(count: int, fetching: bool) -> float:
        started = time.perf_counter()
        if fetching:
            fetch()
        for program in islice(programs, count):
            program(row)
        wait()
        return time.perf_counter() - started

    return lambda count, fetching: min(seconds(count, fetching) for _ in range(TRIALS))


def measured_period(seconds: RoundTimer, layers: int) -> int | None:
    """The layers in a round, or None if rounds do not pay. The CPU and the bus should end together."""
    computing, fetching = seconds(1, False), seconds(0, True)
    least = int(fetching / computing) + 1
    each = {period: seconds(period - 1, True) / period for period in (least, least + 1) if period <= layers}
    return min((p for p in each if each[p] < WORTHWHILE * computing), key=each.__getitem__, default=None)
