"""Growing a draft best first: the next guess is always the one most likely to be accepted."""

from collections.abc import Callable, Iterable
from heapq import heappop, heappush
from itertools import count
from operator import itemgetter
from typing import TypeVar

from forerun.contracts.drafter import ANCHOR, Draft

Node = TypeVar("Node")

Option = tuple[float, int, str, Node]
"""A guess that may follow a node: its chance, token and source, and the node that it would be."""


def grow(
    root: Node, options: Callable[[Node], Iterable[Option[Node]]], limit: int, floor: float, branches: bool
) -> Draft:
    """Without `branches`, a chain of the likeliest options. Nothing follows a guess that is below `floor`."""
    guesses: list[tuple[int, float, str, int]] = []
    frontier: list[tuple[float, int, int, Option[Node]]] = []
    node, survival, arrivals = root, 1.0, count()
    while len(guesses) < limit:
        ranked = sorted(options(node), key=itemgetter(0), reverse=True) if survival >= floor else []
        for rank, option in enumerate(ranked if branches else ranked[:1]):
            if not rank or survival * option[0] >= floor:
                heappush(frontier, (-survival * option[0], next(arrivals), len(guesses) + ANCHOR, option))
        if not frontier:
            break
        negated, _, parent, (chance, token, source, node) = heappop(frontier)
        survival = -negated
        guesses.append((token, chance, source, parent))
    if not guesses:
        return Draft()
    tokens, chances, sources, parents = map(list, zip(*guesses, strict=True))
    return Draft(tokens, chances, sources, (), parents if branches else ())
