"""Looks for settings that beat the ones in use: first thread counts, then thresholds, then pauses."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from forerun.bench.compare import Result, summarise
from forerun.bench.sides import compare_settings
from forerun.config.settings import Settings
from forerun.contracts.errors import CapacityError, ForerunError
from forerun.contracts.policy import Rules
from forerun.contracts.progress import Progress
from forerun.llm import LLM
from forerun.loading.plan import LoadPlan

PROMPTS = Path(__file__).with_name("tuning.jsonl")
"""Six model-written prompts, apart from those of `bench spec`, which can therefore check the result."""

SCHEDULING = ("dspark", "scheduler", *Rules._fields)
"""The settings that a winner replaces, beside the threads."""

_NO_DRAFT = ("no_draft_skip", "short_accept_no_draft_skip", "cold_low_confidence_skip")
_DS4 = {"pauses": True} | {name: getattr(Rules(), name) for name in (*_NO_DRAFT, "review_skip", "slow_skip")}
PAUSES = {"pauses 3/4/7 and 2/4": _DS4, "pauses 0/0/0 and 2/4": _DS4 | dict.fromkeys(_NO_DRAFT, 0)}


_log = logging.getLogger(__name__)


class Candidate(NamedTuple):
    stage: str
    name: str
    options: Mapping[str, Any]
    result: Result
    """Against the `cost` scheduler, on the threads that had won so far."""


def thread_counts(usual: int, most: int) -> list[int]:
    """Fewer threads may fill the memory's bandwidth as well, and more may use sibling cores."""
    return sorted({max(1, usual // 2), max(1, 3 * usual // 4), max(1, usual - 1), usual, most})


def with_cost_scheduler(settings: Settings) -> Settings:
    return replace(settings, **{name: getattr(Settings, name) for name in SCHEDULING})


def winner(candidates: Sequence[Candidate]) -> dict[str, Any]:
    """The settings to change. Only a gain beyond the noise counts."""
    options: dict[str, Any] = {}
    for stages in ("threads",), ("threshold", "pauses"):
        better = [
            c for c in candidates if c.stage in stages and c.result.significant and c.result.speed_up > 1
        ]
        options |= _fastest(better).options if better else {}
    return options


def _fastest(candidates: Sequence[Candidate]) -> Candidate:
    return max(candidates, key=lambda candidate: candidate.result.speed_up)


def tune(
    llm: LLM,
    prompts: Sequence[list[int]],
    threads: Sequence[int],
    confidences: Sequence[float],
    repeats: int,
    progress: Progress,
) -> Iterator[Candidate]:
    """`llm` has the `cost` scheduler. Thread counts go one at a time, as each needs a copy of the model."""

    def stage(llm: LLM, stage: str, label: str, tried: Mapping[str, Mapping[str, Any]]) -> list[Candidate]:
        others = {name: llm.settings.changed(options) for name, options in tried.items()}
        trials = [
            *filter(None, compare_settings(llm, llm.settings, others, prompts, repeats, progress, label))
        ]
        by_name = {name: [each[name] for each in trials] for name in tried}
        found = [Candidate(stage, name, tried[name], summarise(own, own)) for name, own in by_name.items()]
        for candidate in found:
            if not candidate.result.output_match and llm.settings.rollback_policy.exact:
                raise ForerunError(f"the tokens changed with {candidate.name}")
        return found

    found: list[Candidate] = []
    for count in threads:
        name = f"{count} thread{'s' * (count != 1)}"
        try:
            found += stage(llm, "threads", f"Trying {name}", {name: {"threads": count}})
        except CapacityError as error:
            _log.warning("thread counts are not tried, as they need a second copy of the model: %s", error)
            break
        yield found[-1]
    if not llm.drafters:
        return
    with ExitStack() as stack:
        if better := winner(found):
            llm = stack.enter_context(LLM(LoadPlan(llm.settings.changed(better), progress), progress))
        cut = {"scheduler": "threshold", "pauses": False}
        tried = {f"confidence {each:g}": cut | {"dspark_confidence": each} for each in confidences}
        yield from (cuts := stage(llm, "threshold", "Trying thresholds", tried))
        best = _fastest(cuts)
        tried = {f"{best.name}, {name}": {**best.options, **pauses} for name, pauses in PAUSES.items()}
        yield from stage(llm, "pauses", "Trying pauses", tried)
