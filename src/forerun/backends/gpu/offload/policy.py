"""Which experts the card keeps: those that recent rows chose most."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

HALF_LIFE = 16
"""Counts halve in the time in which the average expert is chosen so often."""

MARGIN = 1.5
"""An expert replaces another once it leads by so many standard deviations, so that chance moves few."""

CALM_STEPS, CALM_SHARE = 8, 0.01
"""So many steps pass between two looks at the counts, if the last moved at most that share of the slots."""

SWAP_BYTES = 1 << 28
"""The most that one look moves."""


class Pool(NamedTuple):
    """Experts of one size, by their numbers through all layers, and how many the card has room for."""

    experts: NDArray[np.intp]
    nbytes: int
    slots: int


class Swaps(NamedTuple):
    arriving: NDArray[np.intp]
    leaving: NDArray[np.intp]


def pools_for(sizes: Sequence[int], counts: Sequence[int], room: int) -> list[Pool]:
    """Layer `i` has `counts[i]` experts of `sizes[i]` bytes. Each pool lists its layers' experts in turns.

    A layer with one expert is dense, and is left out: it is cheaper to place it on the card for good.
    """
    size_of, routed = np.repeat(sizes, counts), np.repeat(counts, counts) > 1
    total = max(int(size_of[routed].sum()), 1)
    in_turns = np.argsort(np.concatenate([np.arange(count) / count for count in counts]), kind="stable")
    pools = []
    for size in sorted(set(sizes)):
        experts = in_turns[(size_of * routed)[in_turns] == size]
        pools.append(Pool(experts, size, len(experts) * min(room, total) // total))
    return pools


class Popularity:
    def __init__(self, pools: Sequence[Pool], experts: int) -> None:
        self._pools, self._scores = pools, np.zeros(experts)

    def add(self, uses: NDArray[np.integer]) -> None:
        self._scores *= 0.5 ** (uses.mean() / HALF_LIFE)
        self._scores += uses

    def swaps(self, cached: NDArray[np.bool_], most_bytes: int) -> Swaps:
        """The best ones, each within a pool."""
        arriving, leaving = [], []
        for experts, nbytes, _ in self._pools:
            outside, inside = experts[~cached[experts]], experts[cached[experts]]
            count = min(len(outside), len(inside), max(1, most_bytes // len(self._pools) // nbytes))
            best, worst = (
                outside[_least(-self._scores[outside], count)],
                inside[_least(self._scores[inside], count)],
            )
            high, low = self._scores[best], self._scores[worst]
            clear = high - low > MARGIN * np.sqrt(high + low)
            arriving.append(best[clear])
            leaving.append(worst[clear])
        return Swaps(np.concatenate(arriving), np.concatenate(leaving))


def _least(values: NDArray[np.float64], count: int) -> NDArray[np.intp]:
    """Where they are, the very least first."""
    places = np.argpartition(values, count - 1)[:count] if count else np.arange(0)
    return places[np.argsort(values[places])]
