"""Which guesses get a row. These functions keep no state, and read no clock.

Time is counted in one-row steps, and `price` is the tokens that such a step is worth.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate, chain
from operator import neg
from typing import NamedTuple, TypeAlias

from forerun.contracts.drafter import Decoding, Draft
from forerun.contracts.scheduler import Room
from forerun.scheduling.curve import CostCurve

LEAST_SURVIVAL = 0.04
"""A row that is less likely than this to be accepted is within the noise of what it costs."""

FLOOR_SHARE = 0.25
"""Drafters go on down to this share of the survival that would pay for a row. Their claims are not yet
calibrated or blended, and a token that is never worked out cannot be raised by either."""

LEAD = 2.0
"""Tokens by which an earlier offer must beat a later one, which has the earlier's opinion blended in."""


class Offer(NamedTuple):
    draft: Draft
    worths: Sequence[float]
    """Each token's probability of being accepted, times its sequence's priority. They never rise."""


Offers: TypeAlias = Mapping[Decoding, Offer]


class Allotment(NamedTuple):
    lengths: Mapping[Decoding, int]
    tokens: float
    """Expected and weighted, anchors included."""
    steps: float


def allot(offers: Offers, room: Room, curve: CostCurve, price: float) -> Allotment:
    """Give rows to the likeliest tokens of all the drafts, and stop at the count that gains most."""
    if not offers:
        return Allotment({}, room.anchors, curve.steps(room.rows))
    rows = sorted(chain.from_iterable(offer.worths for offer in offers.values()), reverse=True)
    values = _values(rows, room, curve, price)
    count = values.index(max(values))
    lengths = dict.fromkeys(offers, 0)
    if count:
        least = rows[count - 1]
        ties = count - rows.index(least)
        for sequence, (_, worths) in offers.items():
            length = bisect_left(worths, -least, key=neg)
            while ties and length < len(worths) and worths[length] == least:
                length, ties = length + 1, ties - 1
            lengths[sequence] = length
    best = Allotment(lengths, room.anchors + sum(rows[:count]), curve.steps(room.rows + count))
    return _with_replays(best, offers, room, curve, price) if room.replayed and count else best


def better_offers(old: Offers, new: Offers, room: Room, curve: CostCurve, price: float) -> Offers:
    """One for each sequence."""

    def leads(own: Offer, other: Offer) -> bool:
        return sum(own.worths) > LEAD and value(own) > value(other) + LEAD

    def value(offer: Offer) -> float:
        return max(_values(offer.worths, room, curve, price))

    kept = {s: offer for s, offer in old.items() if s not in new or leads(offer, new[s])}
    return {**new, **kept}


def survival_floor(room: Room, curve: CostCurve, price: float) -> float:
    """The claimed survival below which a token is not worth working out."""
    a_row = (curve.steps(room.rows + 3) - curve.steps(room.rows)) / 3
    return max(LEAST_SURVIVAL, price * a_row * FLOOR_SHARE)


def _values(worths: Sequence[float], room: Room, curve: CostCurve, price: float) -> list[float]:
    """Tokens less the price of their time, if none of these rows is verified, or one, and so on."""
    costs = curve.onwards(room.rows, min(len(worths), room.spare))
    gains = accumulate(worths, initial=0.0)
    return [tokens - price * steps for tokens, steps in zip(gains, costs, strict=False)]


def _by_depth(offer: Offer, length: int) -> list[float]:
    """For the first `length` guesses, the worth of accepting at least one, at least two, and so on."""
    sums: dict[int, float] = defaultdict(float)
    for path, worth in zip(offer.draft.paths(), offer.worths[:length], strict=False):
        sums[path.bit_count()] += worth
    return [*sums.values()]


def _with_replays(best: Allotment, offers: Offers, room: Room, curve: CostCurve, price: float) -> Allotment:
    """Adds the steps that feed accepted drafts again, and bring a token each. No drafts may be better."""
    replays = rows = 0.0
    for sequence, length in best.lengths.items():
        if worths := _by_depth(offers[sequence], length):
            spared = worths[room.replayed] if len(worths) > room.replayed else 0.0
            replays += worths[0] - spared
            rows += sum(worths[: room.replayed]) - room.replayed * spared
    plain = curve.steps(room.rows)
    a_row = (best.steps - plain) / sum(best.lengths.values())
    tokens, cost = best.tokens + replays, replays * curve.steps(room.anchors) / room.anchors + rows * a_row
    if tokens - room.anchors > price * (best.steps + cost - plain):
        return Allotment(best.lengths, tokens, best.steps + cost)
    return Allotment(dict.fromkeys(offers, 0), room.anchors, plain)
