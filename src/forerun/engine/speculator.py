"""The engine's drafters and schedulers: what they propose for a step, and what they learn from it."""

from collections.abc import Callable, Mapping, Sequence

from forerun.cache.pages import Slot
from forerun.cache.windows import WindowPool
from forerun.contracts.batch import PAGE
from forerun.contracts.drafter import MAX_DRAFT, Draft, Drafter
from forerun.contracts.errors import SettingsError
from forerun.contracts.policy import Policy
from forerun.contracts.scheduler import Proposal, Room, Scheduler
from forerun.engine.request import Request
from forerun.engine.runner import Runner, Span
from forerun.engine.step import Step
from forerun.scheduling.cost import CostScheduler
from forerun.scheduling.curve import CostCurve
from forerun.scheduling.threshold import ThresholdScheduler

FORCED = "grammar"
"""The source of a draft that is the text that the grammar expects."""

NOTHING = Proposal()


class Speculator:
    def __init__(
        self,
        runner: Runner,
        drafters: Sequence[Drafter],
        draft_rows: int,
        clock: Callable[[], float],
        traffic: Callable[[int], float] | None,
    ) -> None:
        self.drafters = {drafter.name: drafter for drafter in drafters}
        self.curve = CostCurve(traffic)
        self.cost_scheduler = CostScheduler(self.curve, clock)
        # Thresholds go first, so that their drafts do not depend on what the clock made the other take.
        self._schedulers: dict[str, Scheduler] = {
            "threshold": ThresholdScheduler(),
            "cost": self.cost_scheduler,
        }
        self._pool, self._draft_rows, self._clock = runner.pool, draft_rows, clock
        self._reach = max([MAX_DRAFT, *(drafter.reach for drafter in drafters)])
        self._longest, self._replayed = MAX_DRAFT, 0
        if rollback := runner.rollback:
            self._longest = rollback.rows - 1
            self._replayed = sum(not rollback.is_fast(rows) for rows in range(2, rollback.rows + 1))

    def drafters_for(self, policy: Policy) -> list[Drafter]:
        names = self.drafters if policy.drafters is None else policy.drafters
        if missing := [name for name in names if name not in self.drafters]:
            raise SettingsError(f"the drafter {missing[0]} is not loaded")
        return [self.drafters[name] for name in names]

    def propose(
        self, decoding: Mapping[Request, Slot], prompts: Mapping[Request, Span], looped: int
    ) -> dict[Request, Proposal]:
        """A proposal for each decoding request, beside the `prompts` and `looped` further anchors."""
        proposals = dict.fromkeys(decoding, NOTHING)
        if not self.drafters or not decoding:
            return proposals
        rows, spare = self.room(prompts)
        rows += len(decoding) + looped
        guessing: dict[str, list[Request]] = {name: [] for name in self._schedulers}
        for request, slot in decoding.items():
            if not request.drafters:
                continue
            if request.grammar and (forced := request.forced()):  # no guess could be better
                count = min(len(forced), self._make_room(request, slot), spare)
                draft = Draft(forced, [1.0] * len(forced), [FORCED] * len(forced))
                proposals[request] = Proposal(draft, count)
                rows, spare = rows + count, spare - count
            else:
                guessing[request.policy.scheduler].append(request)
        for name, scheduler in self._schedulers.items():
            if (own := guessing[name]) and not scheduler.rests():
                limits = [self._make_room(request, decoding[request]) for request in own]
                room = Room(limits, rows, len(decoding) + looped, spare, self._replayed)
                for request, proposal in zip(own, scheduler.plan(own, room), strict=True):
                    proposals[request] = proposal
                    rows, spare = rows + proposal.length, spare - proposal.length
        return proposals

    def room(self, spans: Mapping[Request, Span]) -> tuple[int, int]:
        """The rows of these spans, and the guesses that fit beside them."""
        rows, spare = 0, self._draft_rows
        for request, span in spans.items():
            rows += len(span.tokens)
            spare -= span.path.draws - (not request.unscored) if span.path else 0
        return rows, spare

    def _make_room(self, request: Request, slot: Slot) -> int:
        """The longest draft. A cycle yields a token more than it accepts; drafts get only spare pages."""
        length = len(request.tokens)
        limit = min(self._longest, request.longest - length - 1)
        if request.branches:
            limit = min(limit, request.policy.tree_nodes)
        if length + self._reach > len(slot.pages) * PAGE:
            reach = max(drafter.reach for drafter in request.drafters)
            self._pool.reserve(slot, length + max(limit, reach - 1))
            limit = min(limit, len(slot.pages) * PAGE - length)
        request.pages = slot.pages
        if isinstance(self._pool, WindowPool):
            request.window_pages = self._pool.window_pages(slot, slot.length)
        return limit

    def observe(self, request: Request) -> None:
        """It has new committed tokens."""
        for drafter in request.drafters:
            drafter.observe(request)
        request.observed = True

    def review(self, step: Step) -> None:
        if not self.drafters:
            return
        tokens, planned = 0, False
        for outcome in step.outcomes:
            request, _, _, verdict = outcome
            if verdict:
                tokens += 1 + verdict.accepted
                planned |= not request.in_loop
                if request.drafters and not request.in_loop and FORCED not in verdict.proposal.draft.sources:
                    self._schedulers[request.policy.scheduler].review(request, verdict)
            elif outcome.is_prefill:
                self.curve.unsettle()
        if planned and not step.prefill_rows:
            # Taking a token costs the same however it came, so only the anchors' share is the step's.
            taking = (self._clock() - step.times.forwarded) * len(step.outcomes) / tokens
            self.curve.record(step.rows, step.times.forwarded - step.times.drafted + taking)

    def run_deferred(self) -> None:
        """What can wait: until the device runs the next step, if the host is free then."""
        if not self.drafters:
            return
        self.curve.run_deferred()
        for scheduler in self._schedulers.values():
            scheduler.run_deferred()
        for drafter in self.drafters.values():
            drafter.run_deferred()

    def forget(self, request: Request) -> None:
        """It has left the batch, for now or for good."""
        request.observed = False
        for drafter in request.drafters:
            drafter.forget(request)
        self._schedulers[request.policy.scheduler].forget(request)
