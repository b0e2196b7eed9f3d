"""The record of one step: what each request got, and how long the phases took."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from forerun.contracts.policy import Rollback
from forerun.contracts.scheduler import Proposal, Verdict
from forerun.engine.request import Cycle, Request, Taken
from forerun.scheduling.curve import CostCurve


class Times(NamedTuple):
    """The clock's readings at the start of a step, and after three of its phases."""

    started: float = 0.0
    drafted: float = 0.0
    scheduled: float = 0.0
    forwarded: float = 0.0

    def after(self, earlier: float, drafting: float) -> "Times":
        """For a step that could not begin before the `earlier` one was read, and drafted on the device."""
        started, drafted, scheduled = (max(reading, earlier) for reading in self[:3])
        drafting = min(drafting, self.forwarded - scheduled)
        return Times(started, drafted + drafting, scheduled + drafting, self.forwarded)


class Outcome(NamedTuple):
    request: Request
    rows: int = 0
    tokens: Sequence[int] = ()
    verdict: Verdict | None = None
    """None if the rows were known tokens: a prompt's, or a reply's that had to be fed again."""

    @property
    def is_prefill(self) -> bool:
        return self.verdict is None and len(self.tokens) == len(self.request.output)


class Step(NamedTuple):
    outcomes: Sequence[Outcome] = ()
    times: Times = Times()
    rows: int = 0
    prefill_rows: int = 0
    """Those that were neither an anchor nor a guess."""

    @classmethod
    def of(
        cls,
        fed: Mapping[Request, int],
        proposals: Mapping[Request, Proposal],
        taken: Sequence[Taken],
        times: Times,
        curve: CostCurve,
    ) -> "Step":
        """`fed` has each request's rows."""
        rows = sum(fed.values())
        plain_rows = rows - sum([proposal.length for proposal in proposals.values()])
        proposing, verifying = times.scheduled - times.started, times.forwarded - times.scheduled
        plain = verifying if plain_rows == rows else verifying * curve.steps(plain_rows) / curve.steps(rows)
        outcomes = []
        for (request, count), (tokens, path) in zip(fed.items(), taken, strict=True):
            verdict = None
            if request in proposals:
                own = proposing if request.drafters else 0.0
                verdict = Verdict(proposals[request], path, own, verifying, plain)
            outcomes.append(Outcome(request, count, tokens, verdict))
        return cls(outcomes, times, rows, plain_rows - len(proposals))

    def tally(self, rollback: Rollback | None) -> None:
        """Add the step to the statistics of its requests, and to the traces of those that keep one."""
        started, _, _, forwarded = self.times
        for outcome in self.outcomes:
            request, rows, tokens, verdict = outcome
            stats = request.stats
            if verdict:
                stats.count_cycle(verdict, len(tokens), rollback)
                if request.policy.trace:
                    request.cycles.append(Cycle(verdict.proposal, verdict.accepted, tokens))
            elif outcome.is_prefill:
                stats.prefill_tokens += rows
                stats.prefill_seconds += forwarded - started
                request.first_token_time = forwarded
            else:
                stats.late_tokens += len(tokens)
                if tokens and request.policy.trace:
                    request.cycles.append(Cycle(Proposal(), 0, tokens))
            stats.gen_seconds = forwarded - request.first_token_time
