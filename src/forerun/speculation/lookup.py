"""Prompt lookup: guess that the text goes on as it did where it last looked like this.

Earlier places that end like the sequence vote on its next token. How often such a vote wins is learned from
every generated token, drafted or not, by the length of the match and by how united the vote was.
"""

from collections import defaultdict
from collections.abc import Sequence
from heapq import nlargest
from typing import NamedTuple

from forerun.core.drafter import Decoding, Draft, Drafter

LONGEST = 24  # a longer match says no more
RECENT = 24  # occurrences of a token, and of a pair, that are considered
VOTERS = 12
LENGTH_CLASS = (0, 0, 1, 2, 3, 4, 4, *[5] * 3, *[6] * 6, *[7] * 9)
PRIOR = (0.18, 0.36, 0.5, 0.6, 0.68, 0.78, 0.86, 0.94)  # by length class, for a vote of one
PRIOR_WEIGHT = 6.0
MEMORY = 0.99  # of each situation's counts, at each new one

Matches = dict[int, int]
"""For each place whose preceding tokens equal the sequence's last ones: how many do."""


class Situation(NamedTuple):
    length_class: int
    unity: int
    """0: outvoted by all others together; 1: a majority; 2: a single voter; 3: several, and nearly all."""
    in_prompt: bool


class _Index:
    """One sequence's tokens, indexed as they arrive."""

    def __init__(self, sequence: Decoding) -> None:
        self.tokens, self._prompt_length = sequence.tokens, sequence.prompt_length
        self.length = 0
        self.matches: Matches = {}
        self._after: dict[int | tuple[int, int], list[int]] = defaultdict(list)

    def skip_to(self, length: int) -> None:
        """Index tokens without following their matches."""
        tokens = self.tokens
        for place in range(self.length + 1, length + 1):
            self._after[tokens[place - 1]].append(place)
            self._after[tokens[place - 2], tokens[place - 1]].append(place)
        self.length = length

    def advance(self) -> None:
        self.matches = self.extended(self.matches, self.tokens[self.length - 1], self.tokens[self.length])
        self.skip_to(self.length + 1)

    def extended(self, matches: Matches, previous: int, token: int) -> Matches:
        """The matches once `token` follows `previous`."""
        tokens, end = self.tokens, len(self.tokens)
        longer = dict.fromkeys(self._after.get(token, ())[-RECENT:], 1)
        longer |= dict.fromkeys(self._after.get((previous, token), ())[-RECENT:], 2)
        for place, length in matches.items():
            if place < end and tokens[place] == token:
                longer[place + 1] = min(length + 1, LONGEST)
        return longer

    def vote(self, matches: Matches, draft: Sequence[int] = ()) -> tuple[int, Situation] | None:
        voters = nlargest(
            VOTERS, ((length, place) for place, length in matches.items() if place < len(self.tokens))
        )
        if not voters:
            return None
        weights: dict[int, float] = defaultdict(float)
        for length, place in voters:
            weights[self.tokens[place]] += length**3
        token = max(weights, key=weights.__getitem__)
        backers = [(length, place) for length, place in voters if self.tokens[place] == token]
        length, place = backers[0]
        share = weights[token] / sum(weights.values())
        peers = sum(2 * other >= length for other, _ in backers)
        unity = 0 if share <= 0.5 else 1 if share < 0.85 else 2 if peers == 1 else 3
        return token, Situation(LENGTH_CLASS[length], unity, place < self._prompt_length)


class LookupDrafter(Drafter):
    name = "lookup"
    pace = "free"

    def __init__(self) -> None:
        self._indexes: dict[Decoding, _Index] = {}
        self._counts: dict[Situation, tuple[float, float]] = {}  # wins and votes

    def observe(self, sequence: Decoding) -> None:
        index = self._indexes.get(sequence)
        if index is None:
            index = self._indexes[sequence] = _Index(sequence)
            index.skip_to(max(1, len(sequence.tokens) - LONGEST))
        while index.length < len(sequence.tokens):
            if index.length >= sequence.prompt_length and (vote := index.vote(index.matches)):
                token, situation = vote
                wins, votes = self._counts.get(situation, (0.0, 0.0))
                self._counts[situation] = (
                    wins * MEMORY + (token == sequence.tokens[index.length]),
                    votes * MEMORY + 1,
                )
            index.advance()

    def propose(self, sequences: Sequence[Decoding], limits: Sequence[int], floor: float) -> list[Draft]:
        return [
            self._draft(self._indexes[s], limit, floor) for s, limit in zip(sequences, limits, strict=True)
        ]

    def forget(self, sequence: Decoding) -> None:
        self._indexes.pop(sequence, None)

    def _draft(self, index: _Index, limit: int, floor: float) -> Draft:
        tokens: list[int] = []
        chances: list[float] = []
        matches, previous, survival = index.matches, index.tokens[-1], 1.0
        while len(tokens) < limit and survival >= floor and (vote := index.vote(matches)):
            token, situation = vote
            tokens.append(token)
            chances.append(self._chance(situation))
            survival *= chances[-1]
            matches, previous = index.extended(matches, previous, token), token
        return Draft(tokens, chances, self.name)

    def _chance(self, situation: Situation) -> float:
        odds = (
            PRIOR[situation.length_class]
            / (1 - PRIOR[situation.length_class])
            * (0.4, 0.8, 1, 2.5)[situation.unity]
        )
        wins, votes = self._counts.get(situation, (0.0, 0.0))
        return (wins + PRIOR_WEIGHT * odds / (1 + odds)) / (votes + PRIOR_WEIGHT)
