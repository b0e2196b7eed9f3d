"""The `cost` scheduler: each cycle, whatever gives the most tokens a second in the long run.

Time is counted in one-row steps, and priced at the tokens that a step has lately brought. A row or a drafter
is used when it is expected to bring more than it costs at that price. Keyed sampling lets the scheduler read
clocks and look at whole drafts: whatever it chooses, the tokens are the same.
"""

from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from forerun.core.drafter import Decoding, Draft, Drafter, Proposal, Room, Verdict
from forerun.speculation.blend import blend
from forerun.speculation.calibration import Calibrations
from forerun.speculation.curve import CostCurve

LEAST_SURVIVAL = 0.04
"""A row that is less likely than this to be accepted is within the noise of what it costs."""

ALLOWANCE = (1.0, 4.0)
"""The cycles' worth of time that a drafter may lose before it is paused: when new, and once it is proven."""

PROVEN = 100
"""Uses."""

PROBE_SHARE = 0.01
"""The share of the time that may go on retrying a drafter that does not pay."""

SHUNNED_CYCLES = 4
"""A discredited drafter takes part in only one cycle of this many: even a free one costs 2% of a step."""

CATCH_UP_SHARE = 0.1
"""The share of the coming tokens' time that a drafter in good standing may spend on text that it missed."""

HORIZON = 256
"""The most tokens that count as coming."""

WARM_UP = 4
"""A drafter's first calls touch new memory, so its cost is the least of this many."""

STRENGTHS = (3, 6, 10)
"""A drafter's accounts are kept apart by the tokens a sequence that were to be expected without it."""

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
class _Account:
    """The time, in cycles, that asking a drafter has saved. It is asked while the balance is positive.

    Savings are capped, so a drafter that stops paying is soon paused, but not by a few unlucky cycles.
    """

    balance: float = ALLOWANCE[0]
    uses: int = 0
    overdrawn: bool = False
    """Since it was last at its cap."""

    def enter(self, saved: float) -> None:
        self.uses += 1
        cap = ALLOWANCE[0] + (ALLOWANCE[1] - ALLOWANCE[0]) * min(1, self.uses / PROVEN)
        self.balance = min(self.balance + saved, max(cap, self.balance))
        self.overdrawn = self.balance <= 0 or (self.overdrawn and self.balance < cap)


@dataclass
class _Record:
    """What a drafter that takes time has cost and brought."""

    steps: dict[int, _Mean] = field(default_factory=lambda: defaultdict(_Mean))
    """By the number of sequences."""
    steps_a_token: _Mean = field(default_factory=_Mean)
    steps_a_late_token: _Mean = field(default_factory=lambda: _Mean(0.03, 1))
    accounts: dict[int, _Account] = field(default_factory=lambda: defaultdict(_Account))


class CostScheduler:
    def __init__(self, curve: CostCurve, clock: Callable[[], float]) -> None:
        self._curve, self._clock = curve, clock
        self._calibrations = Calibrations()
        self._records: dict[Drafter, _Record] = defaultdict(_Record)
        self._yields: dict[int, tuple[_Mean, _Mean]] = {}  # by anchors: a cycle's tokens, and its steps
        self._price = 1.0  # tokens a step
        self._cycles = 0
        self._asked: dict[Decoding, list[Draft]] = {}  # this cycle's drafts, verified or not

    def plan(self, sequences: Sequence[Decoding], room: Room) -> list[Proposal]:
        self._cycles += 1
        self._asked = {sequence: [] for sequence in sequences}
        wanted: dict[Drafter, dict[Decoding, int]] = defaultdict(dict)
        for sequence, limit in zip(sequences, room.limits, strict=True):
            for drafter in sequence.drafters if limit else ():
                if not (self._cycles % SHUNNED_CYCLES and self._calibrations.discredited(drafter.name)):
                    wanted[drafter][sequence] = limit
        if not wanted:
            return [Proposal()] * len(sequences)

        if room.anchors not in self._yields:
            self._yields[room.anchors] = _Mean(room.anchors, 1), _Mean(self._curve.steps(room.anchors), 1)
        tokens, steps = self._yields[room.anchors]
        self._price = tokens.value / steps.value

        offers: Offers = {}
        plan, spent = self._share_rows(offers, room), 0.0
        for drafter in sorted(wanted, key=lambda drafter: drafter.pace != "free"):
            limits, record = wanted[drafter], self._records[drafter]
            if drafter.pace == "free":
                drafts = drafter.propose(list(limits), list(limits.values()), self._floor(room))
                offers = self._merge(offers, self._offers(limits, drafts), room)
                plan = self._share_rows(offers, room)
                continue
            account = record.accounts[bisect(STRENGTHS, plan.tokens / room.anchors)]
            if self._pays(drafter, limits, account, plan):
                offers = self._merge(offers, self._ask_timed(drafter, limits, room), room)
                before, plan = plan, self._share_rows(offers, room)
                usual = record.steps[len(limits)]
                asking = usual.value if usual.weight > 1 else 0.0  # one sample is no measure
                saved = (plan.tokens - before.tokens) / self._price - (plan.steps - before.steps) - asking
                account.enter(saved / before.steps)
                spent += asking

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
            if 0 < usual.weight < WARM_UP:
                usual.value = steps = min(steps, usual.value)
            usual.add(min(steps, 2 * usual.value or steps))  # it may have been descheduled
            if drafter.pace == "token":
                record.steps_a_token.add(steps / max(1, *(len(draft.tokens) for draft in drafts)))
        elif usual.weight:
            record.steps_a_late_token.add(max(0.0, steps - usual.value) / backlog)
        pairs = zip(limits.items(), drafts, strict=True)
        return self._offers(limits, (_hinted(draft, s, limit, floor) for (s, limit), draft in pairs))

    def _pays(self, drafter: Drafter, sequences: Collection[Decoding], account: _Account, plan: Plan) -> bool:
        """Whether the drafter is in credit, and can afford to catch up. If not, it saves up for a retry."""
        if not self._curve.measured:
            return False
        due = self._records[drafter].steps_a_late_token.value * _backlog(drafter, sequences) / plan.steps
        if due and not account.overdrawn:
            coming = min(HORIZON, max(sequence.longest - len(sequence.tokens) for sequence in sequences))
            due *= due > CATCH_UP_SHARE * coming
        if account.balance > due:
            account.balance -= due
            return True
        account.balance += PROBE_SHARE
        return False

    def _merge(self, old: Offers, new: Offers, room: Room) -> Offers:
        """The better offer for each sequence."""

        def value(sequence: Decoding, offer: Offer) -> float:
            plan = self._share_rows({sequence: offer}, room)
            return plan.tokens - self._price * plan.steps

        kept = {s: old[s] for s in old if s not in new or value(s, old[s]) > value(s, new[s]) + LEAD}
        return {**new, **kept}

    def _share_rows(self, offers: Offers, room: Room) -> Plan:
        """Give rows to the likeliest tokens of all the drafts, and stop at the best count of all."""
        if not offers:
            return Plan({}, room.anchors, self._curve.steps(room.rows))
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
