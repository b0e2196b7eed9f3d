"""Prompt lookup: guess that the text goes on as it did where it last looked like this.

Earlier places that end like the sequence vote on its next token: those in its own text, and those in the
model's earlier replies. How often such a vote wins is learned from every generated token, drafted or not, by
the length of the match, by where it is, and by how united the vote was.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import TypeAlias

from forerun.contracts.drafter import Decoding, Draft, Drafter, Hint
from forerun.drafters.history import CONTEXT, END, History

LONGEST = 24  # a longer match says no more
RECENT = 8  # occurrences of a token, or of a pair, that may start a match
VOTERS = 16
SETTLED = 10  # no new match starts beside one this long
WEIGHT = tuple(length**3 for length in range(LONGEST + 1))
LENGTH_CLASS = (0, 0, 1, 2, 3, 4, 4, *[5] * 3, *[6] * 6, *[7] * 9)
PRIOR = (0.27, 0.46, 0.58, 0.65, 0.72, 0.85, 0.87, 0.97)  # by length class, for a vote of one
UNITY_ODDS = (0.3, 0.4, 1, 2.5)
PRIOR_WEIGHT = 16.0
MEMORY = 0.99  # of each situation's counts, at each new one

Matches: TypeAlias = dict[int, int]
"""For each place whose preceding tokens equal the sequence's last ones, how many do, up to LONGEST.
Roughly longest first. Negative places are in the history."""

SITUATIONS = [(length, unity) for length in range(len(PRIOR)) for unity in range(4) for _ in range(3)]
"""A vote's situation is its place here: by the length class of the best match, the vote's unity, and whether
that match is in the reply, the prompt or the history.

Unity is 0: outvoted by all others together; 1: a majority; 2: a single voter; 3: several, and nearly all.
"""


class _Record:
    """How often votes have won, in each situation."""

    def __init__(self) -> None:
        odds = [PRIOR[length] / (1 - PRIOR[length]) * UNITY_ODDS[unity] for length, unity in SITUATIONS]
        self.chances = [each / (1 + each) for each in odds]
        self._priors = [PRIOR_WEIGHT * chance for chance in self.chances]
        self._counts = [(0.0, 0.0)] * len(odds)  # wins and votes

    def add(self, situation: int, won: bool) -> None:
        wins, votes = self._counts[situation]
        self._counts[situation] = wins, votes = wins * MEMORY + won, votes * MEMORY + 1
        self.chances[situation] = (wins + self._priors[situation]) / (votes + PRIOR_WEIGHT)


class _Index:
    """One sequence's tokens, indexed when a guess is wanted."""

    def __init__(self, sequence: Decoding, record: _Record, history: History) -> None:
        self.history = history
        self.tokens, self.record, self.prompt_length = sequence.tokens, record, sequence.prompt_length
        self.after: dict[int | tuple[int, int], list[int]] = defaultdict(list)
        self.after[self.tokens[0]].append(1)
        self._length = 1
        self._hint = _Hint(self, {}, END, self.tokens[0])

    def hint(self) -> "_Hint":
        """For the token after the last. The hints along a draft that came true are not worked out again."""
        tokens, after = self.tokens, self.after
        if self._length == len(tokens):
            return self._hint
        if self._length < (skipped := self.prompt_length - LONGEST):  # earlier matches need no following
            for place, pair in enumerate(pairwise(tokens[:skipped]), 2):
                after[pair[1]].append(place)
                after[pair].append(place)
            self._hint, self._length = _Hint(self, {}, END, tokens[skipped - 1]), skipped
        hint, start = self._hint, self._length
        unknown = set()  # tokens with places that those hints did not know
        previous = tokens[start - 1]
        for place, token in enumerate(tokens[start:], start):
            if hint.matches and place >= self.prompt_length:
                self.record.add(hint.situation, token == hint.token)
            unknown.add(previous)
            hint = hint.anew(token) if token in unknown else hint.after(token)
            after[token].append(place + 1)
            after[previous, token].append(place + 1)
            previous = token
        self._hint, self._length = hint, len(tokens)
        hint.chance, hint.following = self.record.chances[hint.situation] if hint.matches else 0.0, {}
        return hint

    @property
    def settled(self) -> bool:
        """As of the last hint."""
        return next(iter(self._hint.matches.values()), 0) >= SETTLED

    def close(self) -> None:
        """Its hint refers back to it, which would leave both to the garbage collector."""
        del self._hint


class _Hint:
    """A `contracts.drafter.Hint`: the vote of the matches at one place on a path."""

    __slots__ = ("_before", "_index", "_previous", "chance", "following", "matches", "situation", "token")

    def __init__(self, index: _Index, matches: Matches, before: int, previous: int) -> None:
        """`before` and `previous` are the path's last two tokens."""
        self._index, self.matches, self._before, self._previous = index, matches, before, previous
        self.following: dict[int, _Hint] = {}
        self.token: int | None = None
        self.chance, self.situation = 0.0, 0
        if not matches:
            return
        tokens, old = index.tokens, index.history.tokens
        if len(matches) == 1:
            [(place, length)] = matches.items()
            self.token, unity = tokens[place] if place >= 0 else old[place], 2
        else:
            weights: dict[int, int] = {}
            for place, length in matches.items():
                token = tokens[place] if place >= 0 else old[place]
                weights[token] = weights[token] + WEIGHT[length] if token in weights else WEIGHT[length]
            most = total = 0
            for token, weight in weights.items():
                total += weight
                if weight > most:
                    self.token, most = token, weight
            for place in matches:
                if (tokens[place] if place >= 0 else old[place]) == self.token:
                    break
            length, share = matches[place], most / total
            unity = 0 if share <= 0.5 else 1 if share < 0.85 else 2 if most < 1.125 * WEIGHT[length] else 3
        if self.token == END:  # a newer reply has been written over the place
            self.token = None
        self.situation = 12 * LENGTH_CLASS[length] + 3 * unity + (place < index.prompt_length) + (place < 0)
        self.chance = index.record.chances[self.situation]

    def after(self, token: int) -> "_Hint":
        if token not in self.following:
            self.following[token] = _Hint(self._index, self._extended(token), self._previous, token)
        return self.following[token]

    def anew(self, token: int) -> "_Hint":
        """`after`, by the index as it is now."""
        known, matches = self.following.get(token), self._extended(token)
        if known and [*known.matches.items()] == [*matches.items()]:
            return known
        return _Hint(self._index, matches, self._previous, token)

    def _extended(self, token: int) -> Matches:
        """The matches once `token` has come. One token alone counts only if no pair matches."""
        tokens, after, history = self._index.tokens, self._index.after, self._index.history
        longer, end, settled, old = {}, len(tokens), False, history.tokens
        for place, length in self.matches.items():
            if (
                tokens[place] == token and place + 1 < end  # nothing follows the end yet
                if place >= 0
                else old[place] == token and old[place + 1] != END
            ):
                longer[place + 1] = length + (length < LONGEST)
                settled = settled or length >= SETTLED
        if not settled and len(longer) < VOTERS - RECENT:
            for place in history.places((self._before, self._previous, token)) if history.added else ():
                if place not in longer:
                    longer[place] = CONTEXT
            for place in after.get((self._previous, token), ())[: -RECENT - 1 : -1]:
                if place not in longer and place < end:
                    longer[place] = 2
        if not longer and token in after:
            longer = dict.fromkeys(after[token][: -RECENT - 1 : -1], 1)
            longer.pop(end, None)
        return longer


class LookupDrafter(Drafter):
    name = "lookup"
    pace = "free"
    loops = True

    def __init__(self, history: int = 0) -> None:
        self.history = History(history)
        """The earlier replies that it draws on: at most so many tokens of them."""
        self._record = _Record()
        self._indexes: dict[Decoding, _Index] = {}

    @property
    def replies(self) -> int:  # type: ignore[override]
        return self.history.size

    def observe(self, sequence: Decoding) -> None:
        if sequence not in self._indexes:
            self._indexes[sequence] = _Index(sequence, self._record, self.history)

    def run_deferred(self) -> None:
        for sequence, index in self._indexes.items():
            if not sequence.in_loop:
                index.hint()

    def propose(self, sequences: Sequence[Decoding], limits: Sequence[int], floor: float) -> list[Draft]:
        drafts = []
        for sequence, limit in zip(sequences, limits, strict=True):
            hint, tokens, chances, survival = self._indexes[sequence].hint(), [], [], 1.0
            while hint.token is not None:
                tokens.append(hint.token)
                chances.append(hint.chance)
                survival *= hint.chance
                if survival < floor or len(tokens) >= limit:
                    break
                hint = hint.after(hint.token)
            drafts.append(Draft(tokens, chances, [self.name] * len(tokens), chances))
        return drafts

    def hint(self, sequence: Decoding) -> Hint:
        return self._indexes[sequence].hint()

    def on_track(self, sequence: Decoding) -> bool:
        return self._indexes[sequence].settled

    def forget(self, sequence: Decoding) -> None:
        if index := self._indexes.pop(sequence, None):
            index.close()
            self.history.add(sequence.tokens, sequence.prompt_length)
