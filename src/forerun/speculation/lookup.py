"""Prompt lookup: guess that the text goes on as it did where it last looked like this.

Earlier places that end like the sequence vote on its next token. How often such a vote wins is learned from
every generated token, drafted or not, by the length of the match and by how united the vote was.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import TypeAlias

from forerun.core.drafter import Decoding, Draft, Drafter, Hint
from forerun.speculation.blend import blend

LONGEST = 24  # a longer match says no more
RECENT = 8  # occurrences of a token, or of a pair, that may start a match
VOTERS = 16
LENGTH_CLASS = (0, 0, 1, 2, 3, 4, 4, *[5] * 3, *[6] * 6, *[7] * 9)
PRIOR = (0.27, 0.46, 0.58, 0.65, 0.72, 0.85, 0.87, 0.97)  # by length class, for a vote of one
UNITY_ODDS = (0.3, 0.4, 1, 2.5)
PRIOR_WEIGHT = 16.0
MEMORY = 0.99  # of each situation's counts, at each new one

Matches: TypeAlias = dict[int, int]
"""For each place whose preceding tokens equal the sequence's last ones, how many do. Longest first."""

Situation: TypeAlias = tuple[int, int, bool]
"""The length class of the best match, the vote's unity, and whether that match is in the prompt.

Unity is 0: outvoted by all others together; 1: a majority; 2: a single voter; 3: several, and nearly all.
"""


class _Record:
    """How often votes have won, in each situation."""

    def __init__(self) -> None:
        self._counts: dict[Situation, tuple[float, float]] = {}  # wins and votes

    def add(self, situation: Situation, won: bool) -> None:
        wins, votes = self._counts.get(situation, (0.0, 0.0))
        self._counts[situation] = wins * MEMORY + won, votes * MEMORY + 1

    def chance(self, situation: Situation) -> float:
        prior = PRIOR[situation[0]]
        odds = prior / (1 - prior) * UNITY_ODDS[situation[1]]
        wins, votes = self._counts.get(situation, (0.0, 0.0))
        return (wins + PRIOR_WEIGHT * odds / (1 + odds)) / (votes + PRIOR_WEIGHT)


class _Index:
    """One sequence's tokens, indexed as they arrive."""

    def __init__(self, sequence: Decoding, record: _Record) -> None:
        self.tokens, self.record, self._prompt_length = sequence.tokens, record, sequence.prompt_length
        self._after: dict[int | tuple[int, int], list[int]] = defaultdict(list)
        self._after[self.tokens[0]].append(1)
        self.matches: Matches = {}
        self._length = max(1, sequence.prompt_length - LONGEST)  # earlier matches need no following
        for place in range(2, self._length + 1):
            self._file(place)

    def catch_up(self) -> None:
        tokens = self.tokens
        for place in range(self._length, len(tokens)):
            if place >= self._prompt_length and self.matches:
                token, situation = self.vote(self.matches)
                self.record.add(situation, token == tokens[place])
            self.matches = self.extended(self.matches, tokens[place - 1], tokens[place])
            self._length += 1
            self._file(self._length)

    def _file(self, place: int) -> None:
        self._after[self.tokens[place - 1]].append(place)
        self._after[self.tokens[place - 2], self.tokens[place - 1]].append(place)

    def extended(self, matches: Matches, previous: int, token: int) -> Matches:
        """The matches once `token` follows `previous`. One token alone counts only if no pair matches."""
        tokens = self.tokens
        longer = {place + 1: length + 1 for place, length in matches.items() if tokens[place] == token}
        if len(longer) < VOTERS - RECENT:
            for place in self._after.get((previous, token), ())[: -RECENT - 1 : -1]:
                longer.setdefault(place, 2)
        longer.pop(len(tokens), None)  # nothing follows it yet
        if not longer:
            longer = dict.fromkeys(self._after.get(token, ())[: -RECENT - 1 : -1], 1)
            longer.pop(len(tokens), None)
        return longer

    def vote(self, matches: Matches) -> tuple[int, Situation]:
        tokens = self.tokens
        if len(matches) == 1:
            [(place, length)] = matches.items()
            return tokens[place], (LENGTH_CLASS[min(length, LONGEST)], 2, place < self._prompt_length)
        weights: dict[int, float] = {}
        best: dict[int, int] = {}
        for place, length in matches.items():
            token = tokens[place]
            weights[token] = weights.get(token, 0) + min(length, LONGEST) ** 3
            best.setdefault(token, place)
        token = max(weights, key=weights.__getitem__)
        length, share = min(matches[best[token]], LONGEST), weights[token] / sum(weights.values())
        unity = 0 if share <= 0.5 else 1 if share < 0.85 else 2 if weights[token] < 1.125 * length**3 else 3
        return token, (LENGTH_CLASS[length], unity, best[token] < self._prompt_length)


class _Hint:
    """A `core.drafter.Hint`. The path of its own guesses is walked twice a cycle, so it is remembered."""

    __slots__ = ("_index", "_matches", "_next", "_previous", "chance", "token")

    def __init__(self, index: _Index, matches: Matches, previous: int) -> None:
        self._index, self._matches, self._previous = index, matches, previous
        self._next: _Hint | None = None
        self.token: int | None = None
        self.chance = 0.0
        if matches:
            self.token, situation = index.vote(matches)
            self.chance = index.record.chance(situation)

    def after(self, token: int) -> "_Hint":
        if token == self.token and self._next:
            return self._next
        hint = _Hint(self._index, self._index.extended(self._matches, self._previous, token), token)
        if token == self.token:
            self._next = hint
        return hint


class LookupDrafter(Drafter):
    name = "lookup"
    pace = "free"

    def __init__(self) -> None:
        self._record = _Record()
        self._indexes: dict[Decoding, _Index] = {}
        self._hints: dict[Decoding, _Hint] = {}

    def observe(self, sequence: Decoding) -> None:
        if (index := self._indexes.get(sequence)) is None:
            index = self._indexes[sequence] = _Index(sequence, self._record)
        index.catch_up()
        self._hints[sequence] = _Hint(index, index.matches, sequence.tokens[-1])

    def propose(self, sequences: Sequence[Decoding], limits: Sequence[int], floor: float) -> list[Draft]:
        pairs = zip(sequences, limits, strict=True)
        drafts = [blend(Draft(), self._hints[s], self.name, limit, floor) for s, limit in pairs]
        return [Draft(tokens, chances, sources, chances) for tokens, chances, sources, _ in drafts]

    def hint(self, sequence: Decoding) -> Hint:
        return self._hints[sequence]

    def forget(self, sequence: Decoding) -> None:
        self._indexes.pop(sequence, None)
        self._hints.pop(sequence, None)
