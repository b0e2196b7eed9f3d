"""Correcting the probabilities that a drafter claims, by how its drafts turn out."""

import math
from collections.abc import Sequence

from forerun.core.drafter import Draft

DOUBT = (1.0, 0.04)  # the variances that the shift and the slope start with
DRIFT = (2e-3, 2e-5)  # and gain at each outcome, so that they follow a change of subject


def _log_odds(chance: float) -> float:
    chance = min(max(chance, 1e-3), 1 - 1e-3) if chance == chance else 1e-3  # noqa: PLR0124
    return math.log(chance / (1 - chance))


class Calibration:
    """Online logistic regression, `log odds = shift + slope * claimed log odds`, as an extended Kalman filter."""

    def __init__(self) -> None:
        self._shift, self._slope = 0.0, 1.0
        self._doubt = (DOUBT[0], 0.0, DOUBT[1])  # the covariance's three entries

    def chance(self, claimed: float) -> float:
        odds = self._shift + self._slope * _log_odds(claimed)
        return 1 / (1 + math.exp(-min(max(odds, -30), 30)))

    def survivals(self, draft: Draft) -> list[float]:
        """Each token's probability of being accepted, which needs all before it to be."""
        survivals, alive = [], 1.0
        for claimed in draft.chances:
            alive *= self.chance(claimed)
            survivals.append(alive)
        return survivals

    def settle(self, draft: Draft, actual: Sequence[int]) -> Draft:
        """Learn from the tokens that really came. Returns the part of the draft that is still undecided."""
        for guess, claimed, token in zip(draft.tokens, draft.chances, actual, strict=False):
            self._learn(claimed, guess == token)
            if guess != token:
                return Draft()
        return Draft(draft.tokens[len(actual) :], draft.chances[len(actual) :], draft.source)

    def _learn(self, claimed: float, right: bool) -> None:
        x, chance = _log_odds(claimed), self.chance(claimed)
        a, b, c = self._doubt
        a, c = min(a + DRIFT[0], DOUBT[0]), min(c + DRIFT[1], DOUBT[1])
        for_shift, for_slope = a + b * x, b + c * x
        information = chance * (1 - chance)
        damping = 1 + information * (for_shift + for_slope * x)
        self._shift += for_shift * (right - chance) / damping
        self._slope += for_slope * (right - chance) / damping
        shrink = information / damping
        self._doubt = a - shrink * for_shift**2, b - shrink * for_shift * for_slope, c - shrink * for_slope**2
