"""What a drafter is worth: its speed-up over plain decoding, by the costs that the scheduler starts with."""

from typing import NamedTuple

import numpy as np

from forerun.models import Architecture
from forerun.scheduling.curve import CostCurve
from forerun.train.acceptance import Cycles
from forerun.train.network import NetworkConfig
from forerun.train.plan import drafter_weights
from forerun.weights.quant import TYPES

USEFUL = 1.1
"""The least speed-up that is worth a drafter's memory. Prompt lookup gives about as much."""

DRAW_LAYERS = 0.5
"""Drawing one draft takes a GPU about as long as this many small layers do."""


def drafting_bytes(target: Architecture, shape: NetworkConfig, vocabulary: int) -> float:
    """What drafting one block from so many tokens reads."""
    four_bit, head = (
        TYPES["Q4_0"].row_bytes(32) / 32,
        target.weights.get("output.weight") or target.weights["token_embd.weight"],
    )
    by_token = head.nbytes / head.rows + shape.drafts * shape.rank * four_bit
    return drafter_weights(shape)[0] * four_bit + vocabulary * by_token


class SpeedUp(NamedTuple):
    """Over plain decoding. The two differ only for a mixture, whose rows may each need other experts."""

    least: float
    """If the time goes to reading those experts, as on a CPU."""
    most: float
    """If it goes to waiting for small products, as it largely does on a GPU."""

    def __str__(self) -> str:
        least, most = (f"{each:.1f}" for each in self)
        return f"about {most}" if least == most else f"from {least} to {most}"


def speed_up(cycles: Cycles, target: Architecture, shape: NetworkConfig, vocabulary: int) -> SpeedUp:
    """If every cycle verifies the count of drafts that suits them best."""
    drafting = (
        CostCurve().steps(shape.block) * drafting_bytes(target, shape, vocabulary) / target.bytes_read()
    )
    drafting += (shape.layers + DRAW_LAYERS * shape.drafts) / target.config.depth / 2

    def with_costs(curve: CostCurve) -> float:
        return max(
            float(np.minimum(cycles.gained, rows).mean()) / (curve.steps(rows) + drafting)
            for rows in range(2, shape.drafts + 2)
        )

    return SpeedUp(with_costs(CostCurve(target.bytes_read)), with_costs(CostCurve()))
