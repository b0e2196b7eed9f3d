"""The `cost` scheduler: each cycle, whatever gives the most tokens a second in the long run.

Time is counted in one-row steps, and priced at the tokens that a step has lately brought. This file decides
whom to ask for drafts: those that are in credit (`credit.py`). `rows.py` then gives out the rows.
Keyed sampling lets both read clocks and look at whole drafts: whatever they choose, the tokens are the same.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from forerun.contracts.drafter import MAX_DRAFT, Decoding, Draft, Drafter
from forerun.contracts.scheduler import Proposal, Room, Verdict
from forerun.scheduling.blend import blend
from forerun.scheduling.credit import Account, BatchCosts, DrafterCosts
from forerun.scheduling.curve import CostCurve
from forerun.scheduling.learnt import Learner
from forerun.scheduling.priority import FEW, Priorities
from forerun.scheduling.rows import (
    LEAST_SURVIVAL,
    Allotment,
    Offer,
    Offers,
    allot,
    better_offers,
    survival_floor,
)

PROBE_SHARE = 0.01
"""The time that goes on retrying drafters that do not pay: a third of the 3% that a useless one may cost."""

SAMPLE_PERIOD = 4
"""Work that only teaches the scheduler is done in one cycle of this many, since each bit costs about 2% of a
step: asking a discredited drafter, and finding what the others would have brought without the free one."""

MAX_REST = 12
"""The most cycles without planning, while no drafter is in credit. Lookup notices no copying meanwhile."""

BASELINE_CYCLES = 2
"""Cycles without drafts when a large batch of a new size first comes. They show what there is to beat."""

MAX_GROWTH = 3
"""A step is at most this many times as wide as any before it, beyond which the curve is only a guess."""


class _Candidate(NamedTuple):
    """What a drafter may be asked for, and where to book it."""

    drafter: Drafter
    limits: Mapping[Decoding, int]
    costs: DrafterCosts
    account: Account


@dataclass
class _Choice:
    """One cycle's drafts and rows, as they stand after the drafters asked so far."""

    room: Room
    price: float
    allotment: Allotment
    priorities: Mapping[Decoding, float]
    planning: float
    """Steps that only a cycle without any drafter is spared."""
    offers: Offers = field(default_factory=dict)
    spent: float = 0.0
    """Steps, as drafters usually take them."""
    booked: float = 0.0
    """Seconds, as they took them this time."""
    free: list[tuple[_Candidate, float]] = field(default_factory=list)
    """The free drafters that were asked, and what each saved on its own."""
    unblended: dict[Decoding, Draft] = field(default_factory=dict)
    blending: float = 0.0
    """Seconds."""

    def saved(self, other: Allotment, asking: float) -> float:
        """The time, in cycles, by which this beats another allotment that took `asking` less to make."""
        gained = (self.allotment.tokens - other.tokens) / self.price
        return (gained - (self.allotment.steps - other.steps) - asking) / other.steps


class CostScheduler(Learner):
    def __init__(self, curve: CostCurve, clock: Callable[[], float]) -> None:
        super().__init__(curve)
        self._clock, self._priorities = clock, Priorities()
        self._cycles = self._rest = 0
        self._asked: dict[Decoding, list[Draft]] = {}  # this cycle's drafts, verified or not
        self._outcomes: list[tuple[list[Draft], Sequence[int]]] = []  # not yet learned from

    def rests(self) -> bool:
        if not self._rest:
            return False
        self._rest -= 1
        return True

    def plan(self, sequences: Sequence[Decoding], room: Room) -> list[Proposal]:
        start, curve, nothing = self._clock(), self.curve, Proposal()
        self._cycles += 1
        self._asked = defaultdict(list)
        batch = self.batches[(room.anchors - 1).bit_length()]
        if room.rows == room.anchors > FEW and batch.plain_cycles < BASELINE_CYCLES:
            batch.plain_cycles += 1
            return [nothing] * len(sequences)
        room = room._replace(spare=min(room.spare, max(MAX_DRAFT, MAX_GROWTH * curve.widest - room.rows)))
        plain = curve.steps(room.anchors)
        price = batch.tokens.value * room.anchors / (batch.steps.value * plain)
        priorities = self._priorities.of(sequences, 1 / plain)
        choice = _Choice(room, price, allot({}, room, curve, price), priorities, batch.planning.usual)

        wanted = self._wanted(sequences, room)
        asked = self._ask(wanted, batch, choice)

        offers, allotment = choice.offers, choice.allotment
        if asked and len(sequences) > FEW:
            offered = {s: sum(offer.worths) / priorities[s] for s, offer in offers.items()}
            self._priorities.note(dict.fromkeys(sequences, 0.0) | offered)
        for _ in range(1 + self._rest if wanted and room.rows == room.anchors else 0):
            batch.tokens.add(allotment.tokens / room.anchors)
            batch.steps.add((allotment.steps + choice.spent + choice.planning * asked) / plain)
        proposals = [
            Proposal(offers[s].draft, allotment.lengths[s]) if s in offers else nothing for s in sequences
        ]
        if asked and curve.measured:
            batch.planning.note(max(0.0, self._clock() - start - choice.booked) / curve.step_seconds)
        return proposals

    def review(self, sequence: Decoding, verdict: Verdict) -> None:
        """Every draft is checked against the text, so a drafter that gets no rows can still earn them."""
        if sequence in self._asked:
            self._outcomes.append((self._asked.pop(sequence), sequence.tokens[-1 - verdict.accepted :]))

    def run_deferred(self) -> None:
        for drafts, actual in self._outcomes:
            for draft in drafts:
                self.calibrations.settle(draft, actual)
        self._outcomes.clear()

    def forget(self, sequence: Decoding) -> None:
        self._asked.pop(sequence, None)
        self.calibrations.drop_optimism()
        self._priorities.forget(sequence)
        self._rest = 0

    def _wanted(self, sequences: Sequence[Decoding], room: Room) -> dict[Drafter, dict[Decoding, int]]:
        """The longest draft that each drafter may give each sequence. Free drafters come first."""
        wanted: dict[Drafter, dict[Decoding, int]] = defaultdict(dict)
        for sequence, limit in zip(sequences, room.limits, strict=True):
            for drafter in sequence.drafters if limit else ():
                wanted[drafter][sequence] = limit
        return {
            drafter: wanted[drafter]
            for drafter in sorted(wanted, key=lambda drafter: drafter.pace != "free")
            if not (self._cycles % SAMPLE_PERIOD and self.calibrations.discredited(drafter.name))
        }

    def _ask(
        self, wanted: Mapping[Drafter, Mapping[Decoding, int]], batch: BatchCosts, choice: _Choice
    ) -> bool:
        """Consult each drafter that can pay. Returns whether any could."""
        paused, asked = [], False
        for drafter, limits in wanted.items():
            backlog = 0 if drafter.pace == "free" else _backlog(drafter, limits)
            for candidate in _candidates(drafter, limits, batch, choice):
                if self._pays(candidate, backlog, choice.allotment):
                    self._consult(candidate, backlog, choice)
                    asked = True
                    break
                paused.append(candidate)
        self._credit_free_drafters(choice)
        if paused:
            self._save_up(paused, resting=not asked)
        return asked

    def _pays(self, candidate: _Candidate, backlog: int, allotment: Allotment) -> bool:
        drafter, sequences, _, account = candidate
        if not self.curve.measured:
            return drafter.pace == "free"
        if not backlog:
            return account.balance > 0
        coming = max(sequence.longest - len(sequence.tokens) for sequence in sequences)
        return account.pay_to_catch_up(
            self.catching_up[drafter.name].value * backlog / allotment.steps, coming
        )

    def _consult(self, candidate: _Candidate, backlog: int, choice: _Choice) -> None:
        """Ask a drafter, allot the rows anew, and book the time that all this took."""
        (drafter, limits, costs, account), start = candidate, self._clock()
        room, curve, price = choice.room, self.curve, choice.price
        floor = survival_floor(room, curve, price)
        own_floor = floor + costs.steps_a_token.value * price / len(limits)
        proposed = drafter.propose(list(limits), list(limits.values()), own_floor)
        drafts = {s: draft.cut(limits[s]) for s, draft in zip(limits, proposed, strict=True) if draft.tokens}
        if drafter.pace != "free" and choice.free:
            choice.unblended |= drafts
            drafted, hinters = self._clock(), [free for free, _ in choice.free]
            drafts = {s: _hinted(draft, s, hinters, limits[s], floor) for s, draft in drafts.items()}
            blending = self._clock() - drafted
            choice.blending, start = choice.blending + blending, start + blending  # the hinters pay for it
        for sequence, draft in drafts.items():
            self._asked[sequence].append(draft)
        choice.offers = better_offers(choice.offers, self._offers(drafts, choice), room, curve, price)
        before, choice.allotment = choice.allotment, allot(choice.offers, room, curve, price)

        choice.booked += (seconds := self._clock() - start)
        steps = seconds / curve.step_seconds
        if backlog and costs.steps.weight:  # catching up was paid for in advance
            self.catching_up[drafter.name].add(max(0.0, steps - costs.steps.value) / backlog)
        elif not backlog and curve.measured:
            costs.steps.note(steps)
            if drafter.pace == "token":
                longest = max(1, *(len(draft.tokens) for draft in proposed))
                costs.steps_a_token.add(min(steps, 2 * costs.steps.value) / longest)
        choice.spent += costs.steps.usual
        saved = choice.saved(before, costs.steps.usual + choice.planning)
        if drafter.pace == "free":
            choice.free.append((candidate, saved))
        else:
            account.enter(saved)

    def _offers(self, drafts: Mapping[Decoding, Draft], choice: _Choice) -> Offers:
        ranked, weights = self.calibrations.ranked, choice.priorities
        return {s: Offer(*ranked(draft, LEAST_SURVIVAL, weights[s])) for s, draft in drafts.items()}

    def _credit_free_drafters(self, choice: _Choice) -> None:
        """They are asked first, but credited only with what the others would not have brought."""
        choice.booked += choice.blending
        for (_, _, costs, account), saved in choice.free:
            if not choice.unblended:
                account.enter(saved)
                continue
            costs.blending.note(choice.blending / len(choice.free) / self.curve.step_seconds)
            choice.spent += costs.blending.usual
            if not self._cycles % SAMPLE_PERIOD:
                without = allot(self._offers(choice.unblended, choice), choice.room, self.curve, choice.price)
                account.enter(choice.saved(without, costs.steps.usual + costs.blending.usual), SAMPLE_PERIOD)

    def _save_up(self, paused: Sequence[_Candidate], resting: bool) -> None:
        """For a retry. If no drafter was asked, there is nothing to plan until the first can be."""
        share = PROBE_SHARE / len(paused)
        if resting and self.curve.measured:
            debt = -max(candidate.account.balance for candidate in paused)
            self._rest = min(MAX_REST, int(debt / share)) if debt > 0 else MAX_REST  # else it must catch up
        for drafter, _, _, account in paused:
            period = SAMPLE_PERIOD if self.calibrations.discredited(drafter.name) else 1
            account.balance += share * (1 + self._rest / period)


def _candidates(
    drafter: Drafter, limits: Mapping[Decoding, int], batch: BatchCosts, choice: _Choice
) -> Iterator[_Candidate]:
    """To ask about every sequence; and failing that, about those whose text the drafter is copying."""
    costs, expected = batch.drafters[drafter.name], choice.allotment.tokens / choice.room.anchors
    yield _Candidate(drafter, limits, costs, costs.account(expected))
    if drafter.pace == "free" and (few := {s: limits[s] for s in limits if drafter.on_track(s)}):
        costs = batch.on_track[drafter.name]
        yield _Candidate(drafter, few, costs, costs.account(expected))


def _hinted(
    draft: Draft, sequence: Decoding, hinters: Iterable[_Candidate], limit: int, floor: float
) -> Draft:
    for drafter, asked, *_ in hinters:
        if sequence in asked and (hint := drafter.hint(sequence)):
            return blend(draft, hint, drafter.name, limit, floor, sequence.branches)
    return draft


def _backlog(drafter: Drafter, sequences: Iterable[Decoding]) -> int:
    """A token or two ride along with a draft's first row for nothing."""
    return sum(backlog for sequence in sequences if (backlog := drafter.backlog(sequence)) > 2)
