"""The `cost` scheduler for the loop on the device, which must decide a step before its guesses exist.

It chooses whom to ask, and how wide the step may be, from the trees of the last few cycles. The device then
gives those rows to the likeliest guesses of the batch. Time is counted in one-row steps, as in `cost.py`.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.contracts.drafter import MAX_DRAFT, Decoding, Drafter
from forerun.contracts.loop import NODES, Result, Trees
from forerun.contracts.scheduler import Proposal
from forerun.scheduling.cost import BASELINE_CYCLES, PROBE_SHARE, SAMPLE_PERIOD
from forerun.scheduling.credit import Account, BatchCosts, Mean
from forerun.scheduling.curve import CostCurve, Prior
from forerun.scheduling.learnt import Learner
from forerun.scheduling.priority import FEW

CARD = Prior(a_row=0.008, arithmetic=0.0, wide_exponent=0.35)

WIDTHS = (8, 16, 32, *range(64, 513, 64))
"""A card works on tiles of rows, so a step costs as much as one of the next of these widths."""

SPARSE = 1.1
"""If 8 rows read so many times the bytes of one, then even a row within the width has its price."""

LEAST_WORTH = 0.002
LEAST_DEEPER = 0.05
"""A chain whose chance is below this brings too little for another guess, however cheap."""

MEMORY = 0.85
"""Of what the last trees were worth."""

COPYING = 6
"""Tokens from lookup at which a step is made wide at once, since a passage is soon copied."""

TRIAL_PERIODS, YOUTH, TRIAL_LOSS = (8, 32), 128, 0.1
"""One cycle in so many tries the second best width, if that should lose less than this share of tokens.
The first period holds for the cycles of youth."""

SETTLED = 2
"""The drafts of a step that calibration learns from."""

DEEPEST = 8

_ROWS, _DEPTH = map(Result._fields.index, ("rows", "depth"))

Floats = NDArray[np.float64]


class Plan(NamedTuple):
    drafters: Mapping[Drafter, Sequence[Decoding]] = {}
    looks_up: bool = False
    spare: int = 0
    """Rows for guesses."""
    least: float = 0.0
    floor: float = 0.0
    deeper: float = 0.0
    """`loop.Rates` describes these three."""
    depth: int = DEEPEST
    # The rest is for `review`.
    rows: int = 0
    anchors: int = 0
    room: int = 0
    price: float = 1.0
    accounts: Mapping[str, Account] = {}

    @property
    def guesses(self) -> bool:
        return self.looks_up or bool(self.drafters)


NO_DRAFTS = Plan()


class _Option(NamedTuple):
    value: float
    """Tokens, less the price of the time."""
    spare: int
    tokens: float
    steps: float


class AheadScheduler(Learner):
    def __init__(self, traffic: Callable[[int], float] | None) -> None:
        super().__init__(CostCurve(traffic, CARD))
        self._sparse = bool(traffic and traffic(8) > SPARSE * traffic(1))
        self._cycles = 0
        self._gains: dict[tuple[Drafter, ...], Floats] = {}
        """By the networks that are asked: what `_profile` has lately been."""
        self._hinted = 0.0
        """The tokens that a sequence could expect of lookup in the last two cycles or so."""
        self._latest: Floats | None = None
        """The last profile, if it says more than those means: lookup was copying."""
        self._depths: dict[str, Mean] = defaultdict(lambda: Mean(DEEPEST, 1))

    def plan(self, sequences: Sequence[Decoding], rows: int, room: int) -> Plan:
        """For a step that has `rows` without any guess, and `room` for so many."""
        self._cycles += 1
        anchors, curve = len(sequences), self.curve
        batch = self.batches[(anchors - 1).bit_length()]
        price = batch.tokens.value * anchors / (batch.steps.value * curve.steps(anchors))
        plan = Plan(rows=rows, anchors=anchors, room=room, price=price)
        if any(sequence.policy.verifies_all for sequence in sequences):
            return plan._replace(
                drafters=_first_networks(sequences, lambda _: True), looks_up=True, spare=room
            )
        if rows == anchors > FEW and batch.plain_cycles < BASELINE_CYCLES:
            batch.plain_cycles += 1
            return plan

        loaded = {drafter: None for sequence in sequences for drafter in sequence.drafters}
        accounts = self._in_credit(
            [drafter for drafter in loaded if drafter.pace != "free"], sequences, batch
        )
        drafters = _first_networks(sequences, lambda drafter: drafter.name in accounts)
        lookups = [drafter.name for drafter in loaded if drafter.pace == "free"]
        trusted = not self._cycles % SAMPLE_PERIOD or not all(map(self.calibrations.discredited, lookups))
        if not (plan := plan._replace(drafters=drafters, looks_up=bool(lookups) and trusted)).guesses:
            return plan

        a_row = (curve.steps(rows + 4 * anchors) - curve.steps(rows + anchors)) / (3 * anchors)
        floor = max(LEAST_WORTH, price * a_row * self._sparse)
        plan = plan._replace(least=max(LEAST_WORTH, floor / 2), floor=floor, accounts=accounts)
        if stepwise := [drafter.name for drafter in drafters if drafter.pace == "token"]:
            a_token = max(batch.drafters[name].steps_a_token.value for name in stepwise)
            depth = min(DEEPEST, 1 + math.ceil(max(self._depths[name].value for name in stepwise)))
            plan = plan._replace(
                depth=depth, deeper=max(LEAST_DEEPER, (floor + a_token * price / anchors) / 0.7)
            )
        # Nothing is known yet of a reply's first two cycles, and a short one may have few more.
        is_new = len(sequences[0].tokens) <= sequences[0].prompt_length + 1 and anchors == 1
        return plan._replace(spare=room if is_new and self._trusts_any(drafters) else self._spare(plan))

    def review(
        self,
        plan: Plan,
        trees: Trees[Any] | tuple[()],
        results: Any,
        drafting: Mapping[str, float],
        seconds: float,
    ) -> None:
        """`drafting` has the device's time for each network, and `seconds` that for the model's step."""
        if not plan.anchors or not results[:, _ROWS].all():
            return
        curve, batch, alone = (
            self.curve,
            self.batches[(plan.anchors - 1).bit_length()],
            plan.rows == plan.anchors,
        )
        if alone and (plan.guesses or not self._cycles % SAMPLE_PERIOD or plan.anchors > FEW):
            used = max(int(results[:, _ROWS].sum()), plan.rows + bool(plan.spare))
            curve.record(used if self._sparse else plan.rows + plan.spare, seconds)
            curve.run_deferred()
        best, spent = _Option(0.0, 0, 0.0, curve.steps(plan.rows)), 0.0
        if plan.guesses and trees:
            profile, key = _profile(trees.worths, plan.floor), tuple(plan.drafters)
            memory = MEMORY if not key or self._trusts_any(key) else 0  # or old hopes would widen each retry
            self._gains[key] = memory * self._gains.get(key, profile) + (1 - memory) * profile
            without = best = max(self._options(plan, profile))
            lookups = _profile(trees.worths * trees.hinted, plan.floor) if drafting else profile
            if drafting:
                without = max(self._options(plan, lookups))
                spent = self._book(
                    plan, batch, drafting, best.value - without.value, results[:, _DEPTH].max()
                )
            hinted = float(lookups[0, -1])
            self._hinted, self._latest = (self._hinted + hinted) / 2, profile if hinted >= COPYING else None
        if alone:
            batch.tokens.add(1 + best.tokens / plan.anchors)
            batch.steps.add((best.steps + spent) / curve.steps(plan.anchors))

    def settle(self, outcomes: Iterable[tuple[Proposal, Sequence[int]]]) -> None:
        """Every draft is checked against the text, so a drafter that gets no rows can still earn them."""
        drafted = [(proposal.draft, tokens) for proposal, tokens in outcomes if proposal.draft.tokens]
        first = self._cycles * SETTLED % len(drafted) if drafted else 0
        for draft, tokens in islice(drafted[first:] + drafted[:first], SETTLED):
            self.calibrations.settle(draft, tokens)

    def _trusts_any(self, networks: Iterable[Drafter]) -> bool:
        return not all(self.calibrations.discredited(drafter.name) for drafter in networks)

    def _in_credit(
        self, networks: Sequence[Drafter], sequences: Sequence[Decoding], batch: BatchCosts
    ) -> dict[str, Account]:
        """The accounts of those that may be asked. The others save up for a retry."""
        accounts = {}
        for drafter in networks:
            account = batch.drafters[drafter.name].account(1 + self._hinted)
            missed = [drafter.backlog(sequence) for sequence in sequences if drafter in sequence.drafters]
            if backlog := sum(each for each in missed if each > NODES):
                coming = max(sequence.longest - len(sequence.tokens) for sequence in sequences)
                # A card reads a whole chunk in about the time of a step, or far less for a small model.
                pays = account.pay_to_catch_up(len(missed) * 0.5 + backlog / 256, coming)
            else:
                pays = account.balance > 0
            if pays:
                accounts[drafter.name] = account
                if all(drafter in sequence.drafters for sequence in sequences):
                    break
            else:
                hopeless = self.calibrations.discredited(drafter.name)
                account.balance += PROBE_SHARE / len(networks) / (2 if hopeless else 1)
        return accounts

    def _spare(self, plan: Plan) -> int:
        gains = self._gains.get(tuple(plan.drafters)) if self._latest is None else self._latest
        if gains is None:
            return min(plan.room, 7 * plan.anchors)
        best, *others = sorted(self._options(plan, gains), reverse=True)
        if (
            others
            and best.spare
            and self._latest is None
            and not self._cycles % TRIAL_PERIODS[self._cycles > YOUTH]
        ):
            close = best.value - others[0].value < TRIAL_LOSS * (plan.anchors + best.tokens)
            return others[0].spare if close else best.spare
        return best.spare

    def _options(self, plan: Plan, profile: Floats) -> list[_Option]:
        """No guesses, and each width that there is room for."""
        rows, anchors, steps = plan.rows, plan.anchors, self.curve.steps
        (gains, used), options = profile.tolist(), [_Option(-plan.price * steps(rows), 0, 0.0, steps(rows))]
        if anchors * gains[-1] <= plan.price * (steps(rows + 1) - steps(rows)):
            return options  # all the guesses together would not pay for one row
        for spare in *(width - rows for width in WIDTHS if 0 < width - rows < plan.room), plan.room:
            tokens = anchors * _between(gains, spare / anchors)
            cost = steps(rows + spare)
            if self._sparse and spare:  # the width still decides the tiles of the shared layers
                count = max(1, round(anchors * _between(used, spare / anchors)))
                cost = 0.95 * steps(rows + count) + 0.05 * cost
            options.append(_Option(tokens - plan.price * cost, spare, tokens, cost))
        return options

    def _book(
        self, plan: Plan, batch: BatchCosts, drafting: Mapping[str, float], gained: float, depth: int
    ) -> float:
        """Credit the networks with what they `gained` over lookup alone. Returns the steps that they took."""
        spent = 0.0
        for name, seconds in drafting.items():
            costs = batch.drafters[name]
            if self.curve.measured:
                costs.steps.note(steps := seconds / self.curve.step_seconds)
                costs.steps_a_token.add(min(steps, 2 * costs.steps.value) / max(1, depth))
            self._depths[name].add(depth)
            spent += costs.steps.usual
            if name in plan.accounts:
                saved = gained / plan.price / len(drafting) - costs.steps.usual
                plan.accounts[name].enter(saved / self.curve.steps(plan.rows))
        return spent


def _first_networks(
    sequences: Sequence[Decoding], may: Callable[[Drafter], bool]
) -> dict[Drafter, list[Decoding]]:
    """Each sequence goes to the first of its networks that may be asked."""
    asked = defaultdict(list)
    for sequence in sequences:
        for drafter in sequence.drafters:
            if drafter.pace != "free" and may(drafter):
                asked[drafter].append(sequence)
                break
    return asked


def _between(values: Sequence[float], place: float) -> float:
    """`np.interp`, which would take most of the time of a plan."""
    below = min(int(place), len(values) - 2)
    return values[below] + (values[below + 1] - values[below]) * min(place - below, 1)


def _profile(worths: NDArray[np.float32], floor: float) -> Floats:
    """The tokens that a sequence would gain, and the rows it would use, with room for 0, 1, 2... each."""
    ranked = np.sort(worths, axis=None)[::-1]
    profile, floor = np.zeros((2, NODES)), max(floor, 1e-9)
    if ranked[0] >= floor:
        paying = ranked >= floor
        sums = np.array([ranked * paying, paying]).cumsum(axis=1)
        profile[:, 1:] = sums[:, len(worths) - 1 :: len(worths)][:, :MAX_DRAFT] / len(worths)
    return profile
