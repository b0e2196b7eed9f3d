"""What the cost scheduler has learnt, as bytes that a later process can start from.

Drafters' credit is left out. It says how the last few sentences went, and a debt from one run would pause a
good drafter at the start of the next.
"""

import json
from collections import defaultdict
from typing import Any

from forerun.scheduling.calibration import Calibrations
from forerun.scheduling.credit import BatchCosts, DrafterCosts, Mean
from forerun.scheduling.curve import CostCurve

VERSION = 1


class Learner:
    """What a scheduler measures and keeps."""

    def __init__(self, curve: CostCurve) -> None:
        self.curve, self.calibrations = curve, Calibrations()
        self.batches: dict[int, BatchCosts] = defaultdict(BatchCosts)
        """For 1 sequence, 2, up to 4, up to 8, and so on."""
        self.catching_up: dict[str, Mean] = defaultdict(lambda: Mean(0.03, 1))
        """The steps that each drafter takes for a token that it has missed."""


def dump(scheduler: Learner) -> bytes:
    batches = {
        size: {
            "plain_cycles": batch.plain_cycles,
            "own": _values(_batch_means(batch)),
            "drafters": {name: _values(_drafter_means(costs)) for name, costs in batch.drafters.items()},
        }
        for size, batch in scheduler.batches.items()
    }
    learnt = {
        "version": VERSION,
        "curve": scheduler.curve.state(),
        "calibrations": scheduler.calibrations.state(),
        "catching_up": {name: _values([mean]) for name, mean in scheduler.catching_up.items()},
        "batches": batches,
    }
    return json.dumps(learnt).encode()


def restore(scheduler: Learner, data: bytes) -> None:
    """`data` is whole, and from `dump`. That of another version is ignored."""
    learnt = json.loads(data)
    if learnt["version"] != VERSION:
        return
    scheduler.curve.restore(learnt["curve"])
    scheduler.calibrations.restore(learnt["calibrations"])
    for name, values in learnt["catching_up"].items():
        _fill([scheduler.catching_up[name]], values)
    for size, saved in learnt["batches"].items():
        batch = scheduler.batches[int(size)]
        batch.plain_cycles = saved["plain_cycles"]
        _fill(_batch_means(batch), saved["own"])
        for name, values in saved["drafters"].items():
            _fill(_drafter_means(batch.drafters[name]), values)


def _batch_means(batch: BatchCosts) -> list[Mean]:
    return [batch.tokens, batch.steps, batch.planning]


def _drafter_means(costs: DrafterCosts) -> list[Mean]:
    return [costs.steps, costs.blending, costs.steps_a_token]


def _values(means: list[Mean]) -> list[tuple[float, float]]:
    return [(mean.value, mean.weight) for mean in means]


def _fill(means: list[Mean], values: list[Any]) -> None:
    for mean, (value, weight) in zip(means, values, strict=True):
        mean.value, mean.weight = value, weight
