"""Plain against speculative decoding, prompt by prompt, through the engine that `run` uses."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from forerun.api import Completion

WORKLOADS = Path(__file__).with_name("workloads.jsonl")
"""Twelve model-written prompts in six families."""

Side = Callable[[list[int]], Completion]


class Result(NamedTuple):
    """One way of speculating on one prompt, or the geometric mean over several."""

    plain_tps: float
    gen_tps: float
    speed_up: float
    noise: float
    """The ratio of the plain runs before and after, the larger over the smaller."""
    tokens_per_cycle: float
    output_match: bool


def compare(prompt: list[int], plain: Side, sides: Mapping[str, Side], repeats: int) -> dict[str, Result]:
    """Each round runs every side between two plain runs, so that a drifting machine favours neither.

    A reply of one token has no speed, and gives no results.
    """
    plains = [plain(prompt)]
    if not plains[0].stats.cycles:
        return {}
    rounds = []
    for _ in range(repeats):
        rounds.append({name: side(prompt) for name, side in sides.items()})
        plains.append(plain(prompt))
    speeds = [reply.stats.gen_tps for reply in plains]
    around = list(pairwise(speeds))
    results = {}
    for name in sides:
        replies = [each[name] for each in rounds]
        ratios = (
            reply.stats.gen_tps / statistics.geometric_mean(pair)
            for reply, pair in zip(replies, around, strict=True)
        )
        results[name] = Result(
            statistics.median(speeds),
            statistics.median(reply.stats.gen_tps for reply in replies),
            statistics.median(ratios),
            statistics.median(max(pair) / min(pair) for pair in around),
            statistics.median(reply.stats.tokens_per_cycle for reply in replies),
            all(reply.tokens == plains[0].tokens for reply in replies + plains),
        )
    return results


def mean_of(results: Sequence[Result]) -> Result:
    *figures, matches = zip(*results, strict=True)
    return Result._make([*map(statistics.geometric_mean, figures), all(matches)])
