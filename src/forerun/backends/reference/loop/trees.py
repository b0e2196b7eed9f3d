"""Growing each sequence's tree from the drafter's guesses and lookup's."""

import math
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from forerun.backends.reference.loop.lines import Line, lines_of
from forerun.contracts.loop import (
    BLEND,
    CANDIDATES,
    END,
    HEAD,
    HINT,
    LEAST_CHANCE,
    LEAST_REPLY_MATCH,
    LONGEST_MATCH,
    NODES,
    VOTERS,
    Memory,
    Orders,
    Trees,
)


class Voter(NamedTuple):
    matched: int
    following: list[int]
    """The tokens after its match."""


class Child(NamedTuple):
    token: int
    chance: float
    beam: int = -1
    hinted: bool = False


class TreeOps:
    def grow_trees(self, memory: Memory[Any], orders: Orders[Any], asked: Any = None) -> Trees[Any]:
        shape = len(orders.counts), NODES
        ints = (np.zeros(shape, np.int32) for _ in range(4))
        trees: Trees[Any] = Trees._make([*ints, np.zeros(shape, np.float32), np.full(shape, -1, np.float32)])
        for number, line in enumerate(lines_of(memory, orders)):
            for guess, fields in enumerate(_grow(memory, line)):
                for array, value in zip(trees, fields, strict=True):
                    array[number, guess] = value
        return trees


def log_odds(chance: float) -> float:
    chance = min(max(chance, LEAST_CHANCE), 1 - LEAST_CHANCE)
    return math.log(chance / (1 - chance))


def _chance(odds: float) -> float:
    return (1 + math.tanh(odds / 2)) / 2


def find_voters(texts: Any, text: int, length: int, replies: int) -> list[Voter]:
    """In each class of places, the longest match. Of equals, it is the latest, and in the text itself."""
    newest = texts[text + length - LONGEST_MATCH : text + length]
    best: dict[int, Voter] = {}
    for start, end, least in (HEAD, HEAD + replies, LEAST_REPLY_MATCH), (text, text + length, 1):
        for place in start + np.flatnonzero(texts[start - 1 : end - 1] == newest[-1]):
            same = (texts[place - LONGEST_MATCH : place] == newest) & (newest != END)
            matched, kind = int(same[::-1].cumprod().sum()), int(place - start) % VOTERS
            if matched >= least and texts[place] != END and matched >= best.get(kind, Voter(0, [])).matched:
                best[kind] = Voter(matched, texts[place : min(place + NODES, end)].tolist())
    return [*best.values()]


def vote(voters: list[Voter]) -> tuple[int, tuple[float, float, float, float]] | None:
    """The winner, and what `HINT` weighs. Of equals, it is the higher id."""
    weights: Counter[int] = Counter()
    for matched, following in voters:
        if following and following[0] != END:
            weights[following[0]] += min(matched, LONGEST_MATCH) ** 3
    if not weights:
        return None
    weight, token = max((weight, token) for token, weight in weights.items())
    longest = min(max(matched for matched, following in voters if following[:1] == [token]), LONGEST_MATCH)
    return token, (1, math.log(longest), weight / weights.total(), math.log(weight / longest**3))


def voters_after(voters: list[Voter], token: int) -> list[Voter]:
    return [Voter(matched + 1, following[1:]) for matched, following in voters if following[:1] == [token]]


def _with_hint(children: list[Child], voters: list[Voter]) -> list[Child]:
    """A hint that is none of the network's guesses takes the last one's place."""
    if not (winner := vote(voters)):
        return children
    token, odds = winner[0], float(np.dot(HINT, winner[1]))
    if not children:
        return [Child(token, _chance(odds), hinted=True)]
    place = next((n for n, child in enumerate(children) if child.token == token), CANDIDATES - 1)
    own = children[place] if children[place].token == token else Child(token, 0.0)
    chance = _chance(float(np.dot(BLEND, (1, log_odds(own.chance), odds))))
    left = max(1 - own.chance, LEAST_CHANCE)
    children = [child._replace(chance=min(child.chance / left, 1) * (1 - chance)) for child in children]
    children[place] = own._replace(chance=chance, hinted=_chance(odds) > own.chance)
    return children


def _grow(memory: Memory[Any], line: Line) -> list[tuple[Any, ...]]:
    """A line of `Trees` for each guess."""
    order, rates, cursor = line.order, line.rates, line.cursor
    voters = find_voters(memory.texts, order.text, cursor.length, order.replies) if order.looks_up else []
    guesses: list[tuple[Any, ...]] = []
    frontier: list[tuple[float, int, int, Child, list[Voter]]] = []
    worth, path, beam = 1.0, 0, 0
    while len(guesses) < min(order.most, order.cells - cursor.length) and not cursor.ended:
        depth, children = path.bit_count(), []
        if beam >= 0 and depth < cursor.depth:
            arrays = (array[line.children(depth) + beam].tolist() for array in memory[2:5])
            children = [*map(Child, *arrays)]
        options = []
        for child in _with_hint(children, voters) if cursor.length + depth + 1 < order.longest else ():
            shift, slope = (
                (rates.hint_shift, rates.hint_slope) if child.hinted else (rates.shift, rates.slope)
            )
            if child.token != END:
                own = worth * _chance(shift + slope * log_odds(child.chance))
                options.append((own, len(guesses) - 1, path, child, voters))
        frontier += options if order.branches or not options else [max(options, key=lambda each: each[0])]
        if not frontier:
            break
        worth, parent, path, child, voters = frontier.pop(np.argmax([each[0] for each in frontier]))
        if worth < rates.least:
            break
        path, beam, voters = path | 1 << len(guesses), child.beam, voters_after(voters, child.token)
        guesses.append((child.token, parent, path, child.hinted, child.chance, worth))
    return guesses
