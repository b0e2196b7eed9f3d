"""The `cost` scheduler: each cycle, whatever gives the most tokens a second in the long run.

Time is counted in one-row steps, and priced at the tokens that a step has lately brought. A row or a drafter
is used when it is expected to bring more than it costs at that price. Keyed sampling lets the scheduler read
clocks and look at whole drafts: whatever it chooses, the tokens are the same.
"""

from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from forerun.core.drafter import Decoding, Draft, Drafter, Proposal, Room, Verdict
from forerun.speculation.blend import blend
from forerun.speculation.calibration import Calibrations
from forerun.speculation.curve import CostCurve

LEAST_SURVIVAL = 0.04
"""A row that is less likely than this to be accepted is within the noise of what it costs."""

TRIAL = 4
"""Cycles that a drafter gets before it is judged."""

TRIAL_GAIN = 0.1
"""The share of the rest of a reply's time that an untried drafter may spend on catching up."""

PROBE_SHARE = 0.01
"""The share of the time that may go on retrying a drafter that does not pay."""

HORIZON = 256
"""Tokens over which a drafter's catching up must pay off, if the reply can last so long."""

STRENGTHS = (3, 6, 10)
"""A drafter's worth is kept apart by the tokens a sequence that were to be expected without it."""

LEAD = 2.0
"""Tokens by which lookup's own draft must beat a later one, which has its opinion blended in."""

MEMORY = 0.95


class Offer(NamedTuple):
    draft: Draft
    survivals: Sequence[float]


Offers: TypeAlias = Mapping[Decoding, Offer]


class Plan(NamedTuple):
    lengths: Mapping[Decoding, int]
    tokens: float
    """Expected, anchors included."""
    steps: float


@dataclass
class _Mean:
    """A mean that forgets."""

    value: float = 0.0
    weight: float = 0.0

    def add(self, sample: float) -> None:
        self.weight = self.weight * MEMORY + 1
        self.value += (sample - self.value) / self.weight


@dataclass
class _Worth:
    """The tokens and the steps of verifying, for each sequence, that asking a drafter has added to plans."""

    uses: int = 0
    tokens: _Mean = field(default_factory=_Mean)
    steps: _Mean = field(default_factory=_Mean)


@dataclass
class _Record:
    """What a drafter that takes time has cost and brought."""

    steps: dict[int, _Mean] = field(default_factory=lambda: defaultdict(_Mean))
    """By the number of sequences."""
    steps_a_token: _Mean = field(default_factory=_Mean)
    steps_a_late_token: _Mean = field(default_factory=lambda: _Mean(0.03, 1))
    worths: dict[int, _Worth] = field(default_factory=lambda: defaultdict(_Worth))
    credit: float = 0.0
    """Steps saved up for the next probe."""


class CostScheduler:
    def __init__(self, curve: CostCurve, clock: Callable[[], float]) -> None:
        self._curve, self._clock = curve, clock
        self._calibrations = Calibrations()
        self._records: dict[Drafter, _Record] = defaultdict(_Record)
        self._yields: dict[int, tuple[_Mean, _Mean]] = {}  # by anchors: a cycle's tokens, and its steps
        self._price = 1.0  # tokens a step
        self._asked: dict[Decoding, list[Draft]] = {}  # this cycle's drafts, verified or not

    def plan(self, sequences: Sequence[Decoding], room: Room) -> list[Proposal]:
        if room.anchors not in self._yields:
            self._yields[room.anchors] = _Mean(room.anchors, 1), _Mean(self._curve.steps(room.anchors), 1)
        tokens, steps = self._yields[room.anchors]
        self._price = tokens.value / steps.value

        wanted: dict[Drafter, dict[Decoding, int]] = defaultdict(dict)
        self._asked = {sequence: [] for sequence in sequences}
        for sequence, limit in zip(sequences, room.limits, strict=True):
            for drafter in sequence.drafters if limit else ():
                wanted[drafter][sequence] = limit
        offers: Offers = {}
        plan, spent = self._share_rows(offers, room), 0.0
        for drafter in sorted(wanted, key=lambda drafter: drafter.pace != "free"):
            limits, record = wanted[drafter], self._records[drafter]
            if drafter.pace == "free":
                drafts = drafter.propose(list(limits), list(limits.values()), self._floor(room))
                offers = self._merge(offers, self._offers(limits, drafts), room)
                plan = self._share_rows(offers, room)
                continue
            worth = record.worths[bisect(STRENGTHS, plan.tokens / room.anchors)]
            if self._pays(drafter, limits, worth, plan):
                offers = self._merge(offers, self._ask_timed(drafter, limits, room), room)
                before, plan = plan, self._share_rows(offers, room)
                worth.uses += 1
                if self._calibrations.alarmed(drafter.name):  # the earlier plans hoped for too much
                    worth.tokens.weight = worth.steps.weight = worth.tokens.weight / 3
                worth.tokens.add((plan.tokens - before.tokens) / len(limits))
                worth.steps.add((plan.steps - before.steps) / len(limits))
                spent += record.steps[len(limits)].value

        if room.rows == room.anchors:
            tokens.add(plan.tokens)
            steps.add(plan.steps + spent)
        return [
            Proposal(offers[sequence].draft, plan.lengths[sequence]) if sequence in offers else Proposal()
            for sequence in sequences
        ]

    def review(self, sequence: Decoding, verdict: Verdict) -> None:
        """Every draft is checked against the text, so a drafter that gets no rows can still earn them."""
        for draft in self._asked.pop(sequence):
            self._calibrations.settle(draft, sequence.tokens[-1 - verdict.accepted :])

    def forget(self, sequence: Decoding) -> None:
        self._asked.pop(sequence, None)
        self._calibrations.sober()

    def _floor(self, room: Room) -> float:
        """The survival below which a token is unlikely to pay for its row."""
        a_row = (self._curve.steps(room.rows + 3) - self._curve.steps(room.rows)) / 3
        return max(LEAST_SURVIVAL, self._price * a_row / 4)

    def _offers(self, limits: Mapping[Decoding, int], drafts: Iterable[Draft]) -> Offers:
        offers = {}
        for (sequence, limit), draft in zip(limits.items(), drafts, strict=True):
            if draft.tokens:
                self._asked[sequence].append(draft := draft.cut(limit))
                offers[sequence] = Offer(draft, self._calibrations.survivals(draft, LEAST_SURVIVAL))
        return offers

    def _ask_timed(self, drafter: Drafter, limits: Mapping[Decoding, int], room: Room) -> Offers:
        record, backlog = self._records[drafter], _backlog(drafter, limits)
        floor, usual = self._floor(room), record.steps[len(limits)]
        own_floor = floor + record.steps_a_token.value * self._price / len(limits)
        start = self._clock()
        drafts = drafter.propose(list(limits), list(limits.values()), own_floor)
        steps = (self._clock() - start) / self._curve.step_seconds
        if not backlog:
            usual.add(min(steps, 3 * usual.value) if usual.weight > TRIAL else steps)  # it may be descheduled
            if drafter.pace == "token":
                record.steps_a_token.add(steps / max(1, *(len(draft.tokens) for draft in drafts)))
        elif usual.weight:
            record.steps_a_late_token.add(max(0.0, steps - usual.value) / backlog)
        pairs = zip(limits.items(), drafts, strict=True)
        return self._offers(limits, (_hinted(draft, s, limit, floor) for (s, limit), draft in pairs))

    def _pays(self, drafter: Drafter, limits: Mapping[Decoding, int], worth: _Worth, without: Plan) -> bool:
        """Whether asking should beat the plan that we have, or it is time to try the drafter again."""
        if not self._curve.measured:
            return False
        record = self._records[drafter]
        asking = record.steps[len(limits)].value
        catching_up = record.steps_a_late_token.value * _backlog(drafter, limits)
        ahead = min(HORIZON, max(sequence.longest - len(sequence.tokens) for sequence in limits))
        if worth.uses < TRIAL:
            if catching_up <= TRIAL_GAIN * ahead:
                return True
        else:
            gain = len(limits) * (worth.tokens.value / self._price - worth.steps.value)
            if gain > asking + catching_up * (1 + worth.tokens.value) / ahead:
                return True
        record.credit += PROBE_SHARE * without.steps
        if record.credit < asking + catching_up:
            return False
        record.credit = 0.0
        return True

    def _merge(self, old: Offers, new: Offers, room: Room) -> Offers:
        """The better offer for each sequence."""

        def value(sequence: Decoding, offer: Offer) -> float:
            plan = self._share_rows({sequence: offer}, room)
            return plan.tokens - self._price * plan.steps

        kept = {s: old[s] for s in old if s not in new or value(s, old[s]) > value(s, new[s]) + LEAD}
        return {**new, **kept}

    def _share_rows(self, offers: Offers, room: Room) -> Plan:
        """Give rows to the likeliest tokens of all the drafts, and stop at the best count of all."""
        rows = [(survival, sequence) for sequence, offer in offers.items() for survival in offer.survivals]
        if len(offers) > 1:
            rows.sort(key=lambda row: -row[0])
        steps, price = self._curve.steps, self._price
        tokens = best_tokens = float(room.anchors)
        best_count, best_value = 0, tokens - price * steps(room.rows)
        for count, (survival, _) in enumerate(rows[: room.spare], 1):
            tokens += survival
            if (value := tokens - price * steps(room.rows + count)) > best_value:
                best_count, best_value, best_tokens = count, value, tokens
        lengths = dict.fromkeys(offers, 0)
        for _, sequence in rows[:best_count]:
            lengths[sequence] += 1
        return Plan(lengths, best_tokens, steps(room.rows + best_count))


def _hinted(draft: Draft, sequence: Decoding, limit: int, floor: float) -> Draft:
    for drafter in sequence.drafters if draft.tokens else ():
        if hint := drafter.hint(sequence):
            return blend(draft, hint, drafter.name, limit, floor)
    return draft


def _backlog(drafter: Drafter, sequences: Iterable[Decoding]) -> int:
    """A token or two ride along with a draft's first row for nothing."""
    return sum(backlog for sequence in sequences if (backlog := drafter.backlog(sequence)) > 2)
