"""The record of one step: what each request got, and how long the phases took."""

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Concatenate, NamedTuple, ParamSpec, Protocol, TypeVar

from forerun.contracts.policy import Rollback
from forerun.contracts.scheduler import Proposal, Verdict
from forerun.engine.request import Cycle, Request, Taken
from forerun.engine.runner import Span
from forerun.scheduling.curve import CostCurve


class Times(NamedTuple):
    """The clock's readings at the start of a step, and after three of its phases."""

    started: float = 0.0
    drafted: float = 0.0
    scheduled: float = 0.0
    forwarded: float = 0.0


class Stopwatch:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.laps: list[float] = []

    def start(self) -> None:
        self.laps = [self.clock()]

    def times(self) -> Times:
        return Times(*self.laps)


class _Timed(Protocol):
    stopwatch: Stopwatch


Owner = TypeVar("Owner", bound=_Timed)
Given = ParamSpec("Given")
Result = TypeVar("Result")


def lap(phase: Callable[Concatenate[Owner, Given], Result]) -> Callable[Concatenate[Owner, Given], Result]:
    """Makes a method note on its owner's stopwatch when it ends."""

    @wraps(phase)
    def timed(owner: Owner, /, *arguments: Given.args, **options: Given.kwargs) -> Result:
        result = phase(owner, *arguments, **options)
        owner.stopwatch.laps.append(owner.stopwatch.clock())
        return result

    return timed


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
        spans: Mapping[Request, Span],
        proposals: Mapping[Request, Proposal],
        taken: Sequence[Taken],
        times: Times,
        curve: CostCurve,
    ) -> "Step":
        rows = sum([len(span.tokens) for span in spans.values()])
        plain_rows = rows - sum([proposal.length for proposal in proposals.values()])
        proposing, verifying = times.scheduled - times.started, times.forwarded - times.scheduled
        plain = verifying if plain_rows == rows else verifying * curve.steps(plain_rows) / curve.steps(rows)
        outcomes = []
        for (request, span), (tokens, path) in zip(spans.items(), taken, strict=True):
            verdict = None
            if request in proposals:
                own = proposing if request.drafters else 0.0
                verdict = Verdict(proposals[request], path, own, verifying, plain)
            outcomes.append(Outcome(request, len(span.tokens), tokens, verdict))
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
