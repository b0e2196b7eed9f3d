"""A/B/A runs: each side against a baseline that runs before and after it, so that drift favours neither."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import fmean, geometric_mean, median
from typing import NamedTuple

from forerun.engine.statistics import Stats
from forerun.generation.reply import Completion

WORKLOADS = Path(__file__).with_name("workloads.jsonl")
"""Twelve model-written prompts in six families."""

Side = Callable[[list[int]], Completion]


class Trial(NamedTuple):
    """One side on one prompt."""

    baseline: Sequence[float]
    """Tokens a second: before the first round, and after each."""
    speeds: Sequence[float]
    stats: Sequence[Stats]
    output_match: bool

    @property
    def gains(self) -> list[float]:
        """The log of each round's speed-up."""
        around = pairwise(self.baseline)
        return [math.log(own / math.sqrt(a * b)) for own, (a, b) in zip(self.speeds, around, strict=True)]

    @property
    def gaps(self) -> list[float]:
        """The log of the ratio of each round's two baseline runs."""
        return [math.log(after / before) for before, after in pairwise(self.baseline)]


class Result(NamedTuple):
    """Of one prompt, or several. Speeds are medians over rounds, and geometric means over prompts."""

    plain_tps: float
    """The baseline's."""
    gen_tps: float
    speed_up: float
    noise: float
    """The band, as a ratio: a speed-up between this and its inverse means nothing."""
    significant: bool
    tokens_per_cycle: float
    net_saved_ms: float
    """What the baseline would have taken for the same replies, less what they took."""
    acceptance: list[float]
    """For each position in a draft, the share of the guesses verified there that were accepted."""
    output_match: bool


def run_trials(
    prompt: list[int], baseline: Side, sides: Mapping[str, Side], repeats: int, tick: Callable[[], None]
) -> dict[str, Trial]:
    """`tick` follows each reply. A reply of one token has no speed, and gives no trials."""

    def reply(side: Side) -> Completion:
        completion = side(prompt)
        tick()
        return completion

    around, rounds = [reply(baseline)], []
    for number in range(repeats if around[0].stats.gen_tps else 0):
        # The order turns round, so that no side is always the nearest to a baseline run.
        rounds.append({name: reply(sides[name]) for name in list(sides)[:: (-1) ** number]})
        around.append(reply(baseline))
    if not all(each.stats.gen_tps for each in around + [each for r in rounds for each in r.values()]):
        return {}
    return {
        name: Trial(
            [each.stats.gen_tps for each in around],
            [each[name].stats.gen_tps for each in rounds],
            [each[name].stats for each in rounds],
            all(each.tokens == around[0].tokens for each in around + [each[name] for each in rounds]),
        )
        for name in sides
    }


def _band(trials: Sequence[Trial], everything: Sequence[Trial]) -> float:
    """The widest gap between two baseline runs, averaged over the trials, as a log.

    A few runs may agree by luck. So it is never below three standard errors, as all the gaps give them;
    the factor grows as Student's t does when there are few.
    """
    own = max(abs(fmean(gaps)) for gaps in zip(*(trial.gaps for trial in trials), strict=True))
    squares = [gap * gap for trial in everything for gap in trial.gaps]
    error = math.sqrt(fmean(squares) / sum(len(trial.speeds) for trial in trials))
    return max(own, (3 + 12 / len(squares)) * error)


def acceptance_by_position(stats: Stats) -> list[float]:
    def reaching(lengths: Mapping[int, int], position: int) -> int:
        return sum(cycles for length, cycles in lengths.items() if length >= position)

    positions = range(1, max(stats.draft_depths, default=0) + 1)
    return [reaching(stats.accepted_lengths, k) / reaching(stats.draft_depths, k) for k in positions]


def summarise(trials: Sequence[Trial], everything: Sequence[Trial]) -> Result:
    """`everything` is the same side's trials on all the prompts, which tell how noisy the machine is."""
    gains, band, total = [median(trial.gains) for trial in trials], _band(trials, everything), Stats()
    saved = 0.0
    for trial, gain in zip(trials, gains, strict=True):
        saved += median(stats.gen_seconds for stats in trial.stats) * math.expm1(gain)
        for stats in trial.stats:
            total.add(stats)
    return Result(
        geometric_mean(median(trial.baseline) for trial in trials),
        geometric_mean(median(trial.speeds) for trial in trials),
        math.exp(fmean(gains)),
        math.exp(band),
        abs(fmean(gains)) > band,
        geometric_mean(median(stats.tokens_per_cycle for stats in trial.stats) for trial in trials),
        1000 * saved,
        acceptance_by_position(total),
        all(trial.output_match for trial in trials),
    )
