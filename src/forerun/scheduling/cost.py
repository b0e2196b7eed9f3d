"""The `cost` scheduler: each cycle, whatever gives the most tokens a second in the long run.

Time is counted in one-row steps, and priced at the tokens that a step has lately brought. A row or a drafter
is used when it is expected to bring more than it costs at that price, the work on the host included. Keyed
sampling lets the scheduler read clocks and look at whole drafts: whatever it chooses, the tokens are the
same.
"""

from bisect import bisect, bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain
from operator import neg
from typing import NamedTuple, TypeAlias

from forerun.contracts.drafter import MAX_DRAFT, Decoding, Draft, Drafter
from forerun.contracts.scheduler import Proposal, Room, Verdict
from forerun.scheduling.blend import blend
from forerun.scheduling.calibration import Calibrations
from forerun.scheduling.curve import CostCurve
from forerun.scheduling.ledger import Account, Ledger, Mean, Record
from forerun.scheduling.urgency import FEW, Urgency

LEAST_SURVIVAL = 0.04
"""A row that is less likely than this to be accepted is within the noise of what it costs."""

PROBE_SHARE = 0.01
"""The share of the time that may go on retrying a drafter that does not pay."""

SHUNNED_CYCLES = 4
"""A discredited drafter takes part in only one cycle of this many: even a free one costs 2% of a step."""

CATCH_UP_SHARE = 0.1
"""The share of the coming tokens' time that a drafter in good standing may spend on text that it missed."""

REST = 12
"""The most cycles that pass without any planning, once no drafter is in credit."""

CROWD = 8
PLAIN_FIRST = 2
"""Cycles without drafts when a new size of batch above CROWD first comes: they show what there is to beat."""

VENTURE = 3
"""A step is at most this many times as wide as any before it, though one whole draft always fits."""

HORIZON = 256
"""The most tokens that count as coming."""

STRENGTHS = (3, 6, 10)
"""A drafter's accounts are kept apart by the tokens a sequence that were to be expected without it."""

FLOOR_SHARE = 0.25
"""A token is worked out if it claims this share of the survival that would pay for its row."""

AUDIT = 4
"""One cycle of this many works out what the others' drafts would have brought without the free drafter's."""

LEAD = 2.0
"""Tokens by which lookup's own draft must beat a later one, which has its opinion blended in."""


class Offer(NamedTuple):
    draft: Draft
    worths: Sequence[float]
    """Each token's probability of being accepted, times its sequence's weight."""


Offers: TypeAlias = Mapping[Decoding, Offer]


class Plan(NamedTuple):
    lengths: Mapping[Decoding, int]
    tokens: float
    """Expected and weighted, anchors included."""
    steps: float


class _Query(NamedTuple):
    """What a drafter is asked for, and where to book it."""

    drafter: Drafter
    limits: Mapping[Decoding, int]
    record: Record
    account: Account


@dataclass
class _Cycle:
    """A plan in the making."""

    room: Room
    plan: Plan
    weights: Mapping[Decoding, float]
    planning: float
    """Steps that only a cycle without any drafter is spared."""
    offers: Offers = field(default_factory=dict)
    spent: float = 0.0
    """Steps, as drafters usually take them."""
    booked: float = 0.0
    """Seconds, as they took them this time."""
    free: list[tuple[_Query, float]] = field(default_factory=list)
    """The free drafters that were asked, and what each saved on its own."""
    unblended: dict[Decoding, Draft] = field(default_factory=dict)
    blending: float = 0.0
    """Seconds."""


class CostScheduler:
    def __init__(self, curve: CostCurve, clock: Callable[[], float]) -> None:
        self._curve, self._clock = curve, clock
        self._calibrations, self._urgency = Calibrations(), Urgency()
        self._ledgers: dict[int, Ledger] = defaultdict(Ledger)  # for 1 sequence, 2, up to 4, up to 8, ...
        self._steps_a_late_token: dict[Drafter, Mean] = defaultdict(lambda: Mean(0.03, 1))
        self._price = 1.0  # tokens a step
        self._cycles = self._rest = 0
        self._asked: dict[Decoding, list[Draft]] = {}  # this cycle's drafts, verified or not
        self._outcomes: list[tuple[list[Draft], Sequence[int]]] = []  # not yet learned from

    def rests(self) -> bool:
        if not self._rest:
            return False
        self._rest -= 1
        return True

    def plan(self, sequences: Sequence[Decoding], room: Room) -> list[Proposal]:
        start = self._clock()
        self._cycles += 1
        self._asked = defaultdict(list)
        ledger, nothing = self._ledgers[(room.anchors - 1).bit_length()], Proposal()
        if room.rows == room.anchors > CROWD and ledger.plain_cycles < PLAIN_FIRST:
            ledger.plain_cycles += 1
            return [nothing] * len(sequences)
        room = room._replace(spare=min(room.spare, max(MAX_DRAFT, VENTURE * self._curve.widest - room.rows)))
        plain = self._curve.steps(room.anchors)
        self._price = ledger.tokens.value * room.anchors / (ledger.steps.value * plain)

        weights = self._urgency.weights(sequences, 1 / plain)
        cycle = _Cycle(room, self._share_rows({}, room), weights, ledger.planning.usual)
        wanted, paused, asked = self._wanted(sequences, room), [], False
        for drafter, limits in wanted.items():
            backlog = 0 if drafter.pace == "free" else _backlog(drafter, limits)
            for query in self._queries(drafter, limits, ledger, cycle):
                if self._pays(query, backlog, cycle.plan):
                    self._consult(query, backlog, cycle)
                    asked = True
                    break
                paused.append(query)
        self._audit(cycle)
        self._save_up(paused, resting=not asked)

        offers, plan = cycle.offers, cycle.plan
        if asked and len(sequences) > FEW:
            offered = {s: sum(offer.worths) / weights[s] for s, offer in offers.items()}
            self._urgency.note(dict.fromkeys(sequences, 0.0) | offered)
        for _ in range(1 + self._rest if wanted and room.rows == room.anchors else 0):
            ledger.tokens.add(plan.tokens / room.anchors)
            ledger.steps.add((plan.steps + cycle.spent + cycle.planning * asked) / plain)
        proposals = [
            Proposal(offers[s].draft, plan.lengths[s]) if s in offers else nothing for s in sequences
        ]
        if asked and self._curve.measured:
            ledger.planning.note(max(0.0, self._clock() - start - cycle.booked) / self._curve.step_seconds)
        return proposals

    def review(self, sequence: Decoding, verdict: Verdict) -> None:
        """Every draft is checked against the text, so a drafter that gets no rows can still earn them."""
        if sequence in self._asked:
            self._outcomes.append((self._asked.pop(sequence), sequence.tokens[-1 - verdict.accepted :]))

    def run_deferred(self) -> None:
        for drafts, actual in self._outcomes:
            for draft in drafts:
                self._calibrations.settle(draft, actual)
        self._outcomes.clear()

    def forget(self, sequence: Decoding) -> None:
        self._asked.pop(sequence, None)
        self._calibrations.sober()
        self._urgency.forget(sequence)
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
            if not (self._cycles % SHUNNED_CYCLES and self._calibrations.discredited(drafter.name))
        }

    def _save_up(self, paused: Sequence[_Query], resting: bool) -> None:
        """For a retry. If no drafter was asked, there is nothing to plan until the first can be."""
        if not paused:
            return
        share = PROBE_SHARE / len(paused)
        if resting and self._curve.measured:
            debt = -max(query.account.balance for query in paused)
            self._rest = min(REST, int(debt / share)) if debt > 0 else REST  # else it must catch up first
        for drafter, _, _, account in paused:
            shunned = self._calibrations.discredited(drafter.name)
            account.balance += share * (1 + self._rest / (SHUNNED_CYCLES if shunned else 1))

    def _floor(self, room: Room) -> float:
        """The survival below which a token is unlikely to pay for its row."""
        a_row = (self._curve.steps(room.rows + 3) - self._curve.steps(room.rows)) / 3
        return max(LEAST_SURVIVAL, self._price * a_row * FLOOR_SHARE)

    def _queries(
        self, drafter: Drafter, limits: Mapping[Decoding, int], ledger: Ledger, cycle: _Cycle
    ) -> Iterator[_Query]:
        """About every sequence; and failing that, about those whose text it is copying."""
        record, strength = ledger.records[drafter], bisect(STRENGTHS, cycle.plan.tokens / cycle.room.anchors)
        yield _Query(drafter, limits, record, record.accounts[strength])
        if drafter.pace == "free" and (few := {s: limits[s] for s in limits if drafter.on_track(s)}):
            record = ledger.on_track[drafter]
            yield _Query(drafter, few, record, record.accounts[strength])

    def _consult(self, query: _Query, backlog: int, cycle: _Cycle) -> None:
        """Ask a drafter, plan anew, and book the time that all this took."""
        (drafter, limits, record, account), room = query, cycle.room
        start, floor = self._clock(), self._floor(room)
        own_floor = floor + record.steps_a_token.value * self._price / len(limits)
        proposed = drafter.propose(list(limits), list(limits.values()), own_floor)
        drafts = {s: draft.cut(limits[s]) for s, draft in zip(limits, proposed, strict=True) if draft.tokens}
        if drafter.pace != "free" and cycle.free:
            cycle.unblended |= drafts
            drafted, hinters = self._clock(), [free for free, _ in cycle.free]
            drafts = {s: _hinted(draft, s, hinters, limits[s], floor) for s, draft in drafts.items()}
            blending = self._clock() - drafted
            cycle.blending, start = cycle.blending + blending, start + blending  # the hinters pay for it
        for sequence, draft in drafts.items():
            self._asked[sequence].append(draft)
        cycle.offers = self._merge(cycle.offers, self._offers(drafts, cycle), room)
        before, cycle.plan = cycle.plan, self._share_rows(cycle.offers, room)

        cycle.booked += (seconds := self._clock() - start)
        steps = seconds / self._curve.step_seconds
        if backlog and record.steps.weight:  # catching up was paid for in advance
            self._steps_a_late_token[drafter].add(max(0.0, steps - record.steps.value) / backlog)
        elif not backlog and self._curve.measured:
            record.steps.note(steps)
            if drafter.pace == "token":
                longest = max(1, *(len(draft.tokens) for draft in proposed))
                record.steps_a_token.add(min(steps, 2 * record.steps.value) / longest)
        cycle.spent += record.steps.usual
        saved = self._saved(cycle, before, record.steps.usual + cycle.planning)
        if drafter.pace == "free":
            cycle.free.append((query, saved))
        else:
            account.enter(saved)

    def _audit(self, cycle: _Cycle) -> None:
        """Free drafters are asked first, but credited only with what the others would not have brought."""
        cycle.booked += cycle.blending
        for (_, _, record, account), saved in cycle.free:
            if not cycle.unblended:
                account.enter(saved)
                continue
            record.blending.note(cycle.blending / len(cycle.free) / self._curve.step_seconds)
            cycle.spent += record.blending.usual
            if not self._cycles % AUDIT:
                without = self._share_rows(self._offers(cycle.unblended, cycle), cycle.room)
                account.enter(self._saved(cycle, without, record.steps.usual + record.blending.usual), AUDIT)

    def _saved(self, cycle: _Cycle, other: Plan, asking: float) -> float:
        """The time, in cycles, by which the plan beats another that took `asking` less to make."""
        gained = (cycle.plan.tokens - other.tokens) / self._price
        return (gained - (cycle.plan.steps - other.steps) - asking) / other.steps

    def _offers(self, drafts: Mapping[Decoding, Draft], cycle: _Cycle) -> Offers:
        survivals, weights = self._calibrations.survivals, cycle.weights
        return {s: Offer(draft, survivals(draft, LEAST_SURVIVAL, weights[s])) for s, draft in drafts.items()}

    def _pays(self, query: _Query, backlog: int, plan: Plan) -> bool:
        """Whether the drafter is in credit, and can afford to catch up."""
        drafter, sequences, _, account = query
        if not self._curve.measured:
            return drafter.pace == "free"
        due = self._steps_a_late_token[drafter].value * backlog / plan.steps
        if due and not account.overdrawn:
            coming = min(HORIZON, max(sequence.longest - len(sequence.tokens) for sequence in sequences))
            due *= due > CATCH_UP_SHARE * coming
        if account.balance <= due:
            return False
        account.balance -= due
        return True

    def _merge(self, old: Offers, new: Offers, room: Room) -> Offers:
        """The better offer for each sequence."""

        def leads(own: Offer, other: Offer) -> bool:
            return sum(own.worths) > LEAD and value(own) > value(other) + LEAD

        def value(offer: Offer) -> float:
            return max(self._values(offer.worths, room))

        kept = {s: offer for s, offer in old.items() if s not in new or leads(offer, new[s])}
        return {**new, **kept}

    def _values(self, worths: Sequence[float], room: Room) -> list[float]:
        """Tokens less the price of their time, if none of these rows is verified, or one, and so on."""
        costs, price = self._curve.onwards(room.rows, min(len(worths), room.spare)), self._price
        gains = accumulate(worths, initial=0.0)
        return [tokens - price * steps for tokens, steps in zip(gains, costs, strict=False)]

    def _share_rows(self, offers: Offers, room: Room) -> Plan:
        """Give rows to the likeliest tokens of all the drafts, and stop at the best count of all."""
        if not offers:
            return Plan({}, room.anchors, self._curve.steps(room.rows))
        rows = sorted(chain.from_iterable(offer.worths for offer in offers.values()), reverse=True)
        values = self._values(rows, room)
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
        plan = Plan(lengths, room.anchors + sum(rows[:count]), self._curve.steps(room.rows + count))
        return self._with_replays(plan, offers, room) if room.replayed and count else plan

    def _with_replays(self, plan: Plan, offers: Offers, room: Room) -> Plan:
        """Adds the steps that feed accepted drafts again, and bring a token each. No drafts may be better."""
        replays = rows = 0.0
        for sequence, length in plan.lengths.items():
            if worths := offers[sequence].worths[:length]:
                spared = worths[room.replayed] if length > room.replayed else 0.0
                replays += worths[0] - spared
                rows += sum(worths[: room.replayed]) - room.replayed * spared
        plain, steps = self._curve.steps(room.rows), self._curve.steps
        a_row = (plan.steps - plain) / sum(plan.lengths.values())
        tokens, cost = plan.tokens + replays, replays * steps(room.anchors) / room.anchors + rows * a_row
        if tokens - room.anchors > self._price * (plan.steps + cost - plain):
            return Plan(plan.lengths, tokens, plan.steps + cost)
        return Plan(dict.fromkeys(offers, 0), room.anchors, plain)


def _hinted(draft: Draft, sequence: Decoding, hinters: Iterable[_Query], limit: int, floor: float) -> Draft:
    for drafter, asked, *_ in hinters:
        if sequence in asked and (hint := drafter.hint(sequence)):
            return blend(draft, hint, drafter.name, limit, floor)
    return draft


def _backlog(drafter: Drafter, sequences: Iterable[Decoding]) -> int:
    """A token or two ride along with a draft's first row for nothing."""
    return sum(backlog for sequence in sequences if (backlog := drafter.backlog(sequence)) > 2)
