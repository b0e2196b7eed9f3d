"""What a step costs at each row count, learned from the steps themselves.

A machine's speed drifts by tens of percent within seconds, while the cost of more rows relative to one hardly
moves. So a Kalman filter tracks `log(seconds) = level + rises`, with a level that wanders quickly, and a slow
rise between each pair of knots.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

KNOTS = (1, 2, 4, 5, 8, 9, 12, 13, 16, 17, 24, 32, 64, 128, 256, 512)
"""Kernels work on tiles of rows, so the row after a multiple of four may cost far more than the next."""

LEVEL_SPREAD = 10.0  # so wide that the first step alone sets the level
RISE_SPREAD = 0.03
STAIR_SPREAD = 0.1
STEEPNESS_SPREAD = 0.3  # of the exponent in `rows ** exponent`: machines differ in all their rises at once
WIDE = 32
"""Beyond this many rows a processor pays for each in full, while a graphics card may hardly notice them."""

WIDE_SPREAD = 0.15
RISE_DRIFT = 0.002
LEVEL_DRIFT = 0.015
NOISE = 0.06
LEAST_RISE = 0.004

MAX_BATCH = 24
"""Steps that may wait to be learned from. A step empties the CPU's caches, after which the first update takes
0.2 ms and each further one a tenth of that."""

_ROWS = np.arange(KNOTS[-1] + 1)[:, None]
_FEATURES = np.hstack([np.ones_like(_ROWS), np.clip((_ROWS - KNOTS[:-1]) / np.diff(KNOTS), 0, 1)])
_WIDTHS = np.array([0.0, *np.diff(np.log(KNOTS))])
_IS_WIDE = np.array([False, *(knot >= WIDE for knot in KNOTS[:-1])])
_DRIFT = np.diag([LEVEL_DRIFT**2] + [RISE_DRIFT**2] * (len(KNOTS) - 1))


class Prior(NamedTuple):
    """The curve before any step has been timed, in one-row steps."""

    a_row: float = 0.035
    """Beside the reading of the weights."""
    arithmetic: float = 0.09
    """The least that a row takes."""
    wide_exponent: float = 0.6


class CostCurve:
    def __init__(self, traffic: Callable[[int], float] | None = None, prior: Prior | None = None) -> None:
        """`traffic(rows)` is the bytes that a step reads: more rows may touch more experts."""
        # A flat start errs towards trying wide steps, which is how their cost is found out.
        reads = [traffic(rows) / traffic(1) if traffic else 1 for rows in KNOTS]
        a_row, arithmetic, wide_exponent = prior or Prior()
        costs = [
            max(read + a_row * (rows - 1), arithmetic * rows) for rows, read in zip(KNOTS, reads, strict=True)
        ]
        self._mean = np.where(_IS_WIDE, wide_exponent * _WIDTHS, [0.0, *np.diff(np.log(costs))])
        spreads = [STAIR_SPREAD if knot in (4, 8, 12, 16) else RISE_SPREAD for knot in KNOTS[:-1]]
        self._covariance = np.diag(np.where(_IS_WIDE, WIDE_SPREAD, [LEVEL_SPREAD, *spreads])) ** 2
        self._covariance += STEEPNESS_SPREAD**2 * np.outer(_WIDTHS, _WIDTHS)
        self._relative: list[float] = np.exp(_FEATURES[:, 1:] @ self._mean[1:]).tolist()
        self._waiting: list[tuple[int, float]] = []
        self._seen, self._step_seconds = 0, 1.0
        self.widest = 0
        """The most rows that a recorded step has had."""

    @property
    def measured(self) -> bool:
        return self._seen > 0

    @property
    def step_seconds(self) -> float:
        """The time of a one-row step, once `measured`."""
        return self._step_seconds

    def steps(self, rows: int) -> float:
        """The cost of `rows`, in one-row steps."""
        return self._relative[rows] if rows <= KNOTS[-1] else self._relative[-1] * rows / KNOTS[-1]

    def onwards(self, rows: int, more: int) -> list[float]:
        """The costs of `rows`, and of up to `more` more."""
        if rows + more <= KNOTS[-1]:
            return self._relative[rows : rows + more + 1]
        return [self.steps(rows + count) for count in range(more + 1)]

    def unsettle(self) -> None:
        """The level may have jumped, as when another sequence with another context takes over."""
        self._learn()
        self._covariance[0, 0] += 0.1**2

    def record(self, rows: int, seconds: float) -> None:
        self._waiting.append((rows, seconds))
        self._seen += 1
        self.widest = max(self.widest, rows)
        if len(self._waiting) >= min(self._seen // 6, MAX_BATCH):
            self._learn()

    def run_deferred(self) -> None:
        """Learn from a wide step without waiting for more: a batch has few, and they are long."""
        if self._waiting and self._waiting[-1][0] > WIDE:
            self._learn()

    def state(self) -> dict[str, Any]:
        """The rises, for `restore`. The level is the machine's speed of the moment, and is measured anew."""
        self._learn()
        covariance = self._covariance[1:, 1:].tolist()
        return {"rises": self._mean[1:].tolist(), "covariance": covariance, "widest": self.widest}

    def restore(self, state: dict[str, Any]) -> None:
        """Before any step is recorded."""
        self._mean[1:], self._covariance[1:, 1:] = state["rises"], state["covariance"]
        self.widest = state["widest"]
        self._tabulate()

    def _tabulate(self) -> None:
        self._relative = np.exp(_FEATURES[:, 1:] @ np.maximum(self._mean[1:], LEAST_RISE)).tolist()

    def _learn(self) -> None:
        if not self._waiting:
            return
        for rows, seconds in self._waiting:
            features = _FEATURES[min(rows, KNOTS[-1])]
            self._covariance += _DRIFT
            shared = self._covariance @ features
            variance = float(features @ shared) + NOISE**2
            bound = 2 * math.sqrt(variance)  # a step that was descheduled says little about the next
            surprise = min(max(math.log(max(seconds, 1e-9)) - float(features @ self._mean), -bound), bound)
            self._mean += shared * (surprise / variance)
            self._covariance -= shared[:, None] * (shared / variance)
        self._waiting.clear()
        self._tabulate()
        # By way of the last step's size: the level alone may be offset by rises that are below the least.
        self._step_seconds = math.exp(features @ self._mean) / self.steps(rows)
