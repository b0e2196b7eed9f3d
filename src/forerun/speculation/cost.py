"""The `cost` scheduler: each cycle, whatever gives the most expected tokens a second.

Costs are counted in one-row steps. Keyed sampling lets it read clocks and look at whole drafts: whatever it
chooses, the tokens are the same.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from forerun.core.drafter import Decoding, Draft, Drafter, Room, Verdict
from forerun.speculation.calibration import Calibration
from forerun.speculation.curve import CostCurve

LEAST_SURVIVAL = 0.04
"""A row that is less likely than this to be accepted is within the noise of what it costs."""

TRIAL = 4
"""Cycles that a drafter gets before it is judged."""

PROBE_SHARE = 0.01
"""The share of the time that may go on retrying a drafter that does not pay."""

HORIZON = 64
"""Cycles over which a drafter's catching up is expected to pay off."""

MEMORY = 0.95


class Offer(NamedTuple):
    draft: Draft
    survivals: Sequence[float]


NOTHING = Offer(Draft(), ())


class Plan(NamedTuple):
    lengths: list[int]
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
class _Record:
    """What a drafter that takes time has cost and brought. Tokens and rows are for one sequence."""

    uses: int = 0
    steps: _Mean = field(default_factory=_Mean)
    steps_a_token: _Mean = field(default_factory=_Mean)
    steps_a_late_token: _Mean = field(default_factory=lambda: _Mean(0.03, 1))
    tokens: _Mean = field(default_factory=_Mean)
    rows: _Mean = field(default_factory=_Mean)
    credit: float = 0.0
    """Steps saved up for the next probe."""


class CostScheduler:
    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self._curve = CostCurve()
        self._calibrations: dict[str, Calibration] = defaultdict(Calibration)
        self._records: dict[str, _Record] = defaultdict(_Record)
        # Every draft is checked against the text as it comes, verified or not: where it starts, and what is left.
        self._undecided: dict[Decoding, dict[str, tuple[int, Draft]]] = {}

    def plan(self, drafters: Sequence[Drafter], sequences: Sequence[Decoding], room: Room) -> list[Draft]:
        for sequence in sequences:
            if sequence not in self._undecided:
                self._undecided[sequence] = {}
                self._curve.unsettle()
        offers, spent = [NOTHING] * len(sequences), 0.0
        plan = self._share_rows(offers, room, spent)
        for drafter in sorted(drafters, key=lambda drafter: drafter.pace != "free"):
            if drafter.pace == "free":
                new = self._ask(drafter, sequences, room, LEAST_SURVIVAL)
            elif self._pays(drafter, sequences, room, plan):
                new, steps = self._ask_timed(drafter, sequences, room)
                spent += steps
            else:
                continue
            offers = [self._better(old, offer, room, spent) for old, offer in zip(offers, new, strict=True)]
            plan = self._share_rows(offers, room, spent)
        return [offer.draft.cut(length) for offer, length in zip(offers, plan.lengths, strict=True)]

    def review(self, verdict: Verdict) -> None:
        if not verdict.prefill_rows:
            self._curve.record(verdict.rows, verdict.seconds)
        for sequence in verdict.sequences:
            undecided = self._undecided[sequence]
            for name, (start, draft) in undecided.items():
                rest = self._calibrations[name].settle(draft, sequence.tokens[start:])
                undecided[name] = len(sequence.tokens), rest

    def forget(self, sequence: Decoding) -> None:
        self._undecided.pop(sequence, None)

    def _ask(self, drafter: Drafter, sequences: Sequence[Decoding], room: Room, floor: float) -> list[Offer]:
        offers = []
        drafts = drafter.propose(sequences, room.limits, floor)
        for sequence, limit, draft in zip(sequences, room.limits, drafts, strict=True):
            draft = draft.cut(limit)
            self._undecided[sequence][drafter.name] = len(sequence.tokens), draft
            survivals = self._calibrations[drafter.name].survivals(draft)
            offers.append(Offer(draft, [survival for survival in survivals if survival >= LEAST_SURVIVAL]))
        return offers

    def _ask_timed(
        self, drafter: Drafter, sequences: Sequence[Decoding], room: Room
    ) -> tuple[list[Offer], float]:
        """Also returns what drafting usually costs: this cycle's share of catching up is left out."""
        record, backlog = self._records[drafter.name], _backlog(drafter, sequences)
        floor = LEAST_SURVIVAL
        if drafter.pace == "token":
            floor += record.steps_a_token.value * max(1.0, record.tokens.value / (1 + record.steps.value))
        start = self._clock()
        offers = self._ask(drafter, sequences, room, floor)
        steps = (self._clock() - start) / self._curve.step_seconds
        if not backlog:
            record.steps.add(min(steps, 3 * record.steps.value) if record.uses > TRIAL else steps)
            record.steps_a_token.add(steps / max(1, *(len(offer.draft.tokens) for offer in offers)))
        elif record.steps.weight:
            record.steps_a_late_token.add(max(0.0, steps - record.steps.value) / backlog)
        alone = self._share_rows(offers, room, record.steps.value)
        record.tokens.add(alone.tokens / len(sequences))
        record.rows.add(sum(alone.lengths) / len(sequences))
        record.uses += 1
        return offers, record.steps.value

    def _pays(self, drafter: Drafter, sequences: Sequence[Decoding], room: Room, without: Plan) -> bool:
        """Whether asking should beat the plan that we have, or it is time to try the drafter again."""
        if not self._curve.measured or not any(room.limits):
            return False
        record = self._records[drafter.name]
        catching_up = record.steps_a_late_token.value * _backlog(drafter, sequences)
        rate = without.tokens / without.steps
        if record.uses < TRIAL:
            return True
        rows = room.rows + min(room.spare, round(record.rows.value * len(sequences)))
        steps = self._curve.steps(rows) + record.steps.value + catching_up / HORIZON
        if record.tokens.value * len(sequences) / steps > rate:
            return True
        record.credit += PROBE_SHARE * without.steps
        if record.credit < record.steps.value + catching_up:
            return False
        record.credit = 0.0
        return True

    def _better(self, first: Offer, second: Offer, room: Room, spent: float) -> Offer:
        def rate(offer: Offer) -> float:
            plan = self._share_rows([offer], room, spent, others=len(room.limits) - 1)
            return plan.tokens / plan.steps

        return (
            max(first, second, key=rate)
            if first.survivals and second.survivals
            else first
            if first.survivals
            else second
        )

    def _share_rows(self, offers: Sequence[Offer], room: Room, spent: float, others: int = 0) -> Plan:
        """Give rows to the likeliest tokens of all the drafts, and stop at the best count of all."""
        rows = [(-survival, number) for number, offer in enumerate(offers) for survival in offer.survivals]
        rows = sorted(rows)[: room.spare]
        tokens = float(len(offers) + others)
        best = 0, tokens, self._curve.steps(room.rows) + spent
        for count, (negated, _) in enumerate(rows, 1):
            tokens -= negated
            steps = self._curve.steps(room.rows + count) + spent
            if tokens / steps > best[1] / best[2]:
                best = count, tokens, steps
        lengths = [0] * len(offers)
        for _, number in rows[: best[0]]:
            lengths[number] += 1
        return Plan(lengths, best[1], best[2])


def _backlog(drafter: Drafter, sequences: Sequence[Decoding]) -> int:
    """A token or two ride along with a draft's first row for nothing."""
    return sum(backlog for sequence in sequences if (backlog := drafter.backlog(sequence)) > 2)
