"""Where a reply's time goes: step by step, and op by op."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from forerun.contracts.profile import OpCost, Timing
from forerun.engine import Request
from forerun.engine.step import Step as EngineStep
from forerun.loading.plan import Loaded

PARTS = ("encode", "draft", "execute", "read")

MAX_WAITING = 256
"""Steps whose ops are not yet summed. A step empties the CPU's caches, so summing is far cheaper in bulk."""


class Step(NamedTuple):
    """Times are in seconds, and are the whole step's even if other requests shared it."""

    drafts: int
    tokens: int
    encode: float
    """On the host, before the model runs: admission, lookup, scheduling, and laying out the rows."""
    draft: float
    """On the device, in the drafters' programs."""
    execute: float
    """On the device, in the model's step, sampling included."""
    read: float
    """On the host, afterwards: reading the tokens, accepting, committing and detokenizing."""
    total: float
    """Those four, and the profile's own bookkeeping."""


class Stage:
    """The steps of the prompt, or those of the reply."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._seconds: dict[str, float] = defaultdict(float)
        self._bytes: dict[str, int] = defaultdict(int)
        self._waiting: list[Sequence[Timing]] = []

    def add(self, step: Step, calls: Sequence[Timing]) -> None:
        """The last call is the model's, and any others are drafters'."""
        self.steps.append(step)
        self._waiting.append(calls)
        if len(self._waiting) == MAX_WAITING:
            self._sum_up()

    def _sum_up(self) -> None:
        for calls in self._waiting:
            for timing in calls:
                prefix = "" if timing is calls[-1] else "draft: "
                for op, seconds, nbytes in timing.ops:
                    self._seconds[prefix + op] += seconds
                    self._bytes[prefix + op] += nbytes
        self._waiting.clear()

    @property
    def ops(self) -> list[OpCost]:
        """Summed over the steps, the costliest first."""
        self._sum_up()
        costs = (OpCost(op, seconds, self._bytes[op]) for op, seconds in self._seconds.items())
        return sorted(costs, key=lambda cost: -cost.seconds)

    def as_dict(self, wall_seconds: float) -> dict[str, Any]:
        """Ready for JSON. `parts_ms` has the ops in place of the device's time."""
        ops, host = self.ops, sum(step.total - step.draft - step.execute for step in self.steps)
        return {
            "wall_ms": 1000 * wall_seconds,
            "parts_ms": 1000 * (host + sum(cost.seconds for cost in ops)),
            "steps": [
                {"drafts": step.drafts, "tokens": step.tokens}
                | {f"{part}_ms": 1000 * getattr(step, part) for part in (*PARTS, "total")}
                for step in self.steps
            ],
            "ops": [{"op": op, "ms": 1000 * seconds, "bytes": nbytes} for op, seconds, nbytes in ops],
        }


class Profile:
    def __init__(self) -> None:
        self.prompt, self.reply = Stage(), Stage()


def profiled_step(loaded: Loaded, profiles: Mapping[Request, Profile]) -> EngineStep:
    """One step of the engine, which goes into the profiles of those requests that it moves on."""
    calls: list[tuple[Timing, float]] = []  # with the time at which the backend had done its sums
    loaded.backend.profile(lambda timing: calls.append((timing, time.perf_counter())))
    try:
        started = time.perf_counter()
        step = loaded.engine.step()
        ended = time.perf_counter()
    finally:
        loaded.backend.profile(None)
    if not calls:
        return step
    *drafting, (model, summed) = calls  # drafters run first, and only buffer afterwards
    encode = model.started - started - sum(end - timing.started for timing, end in drafting)
    draft = sum(timing.finished - timing.started for timing, _ in drafting)
    times = encode, draft, model.finished - model.started, ended - summed, ended - started
    for outcome in step.outcomes:
        request, rows, tokens, verdict = outcome
        if request in profiles and (tokens or (rows and outcome.is_prefill)):
            stage = profiles[request].prompt if outcome.is_prefill else profiles[request].reply
            drafts = verdict.proposal.length if verdict else 0
            stage.add(Step(drafts, len(tokens), *times), [timing for timing, _ in calls])
    return step
