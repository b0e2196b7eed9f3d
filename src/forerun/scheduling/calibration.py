"""Correcting the probabilities that drafters claim, by how their drafts turn out."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import exp, log

from forerun.contracts.drafter import ANCHOR, Draft
from forerun.scheduling.odds import LEAST, MOST, chance_of, log_odds

VARIANCE = (1.0, 0.04)  # the variances that the shift and the slope start with
DRIFT = (2e-3, 2e-5)  # and gain at each outcome, so that they follow a change of subject
YOUTH = 24  # outcomes
FLUKES = (0.02, 1e-4)  # in youth and after it, a run of misses less likely than this discredits the fit
HOPELESS = 0.05
ALARM = 6.0  # the shift's variance during such a run


class Calibration:
    """Online logistic regression, `log odds = shift + slope * claimed`, as an extended Kalman filter."""

    def __init__(self) -> None:
        self._shift, self._slope = 0.0, 1.0
        self._covariance = (VARIANCE[0], 0.0, VARIANCE[1])  # the covariance's three entries
        self._outcomes = 0
        self._run = 1.0  # the probability of the misses since the last hit, none counted as a shock

    def chance(self, claimed: float) -> float:
        """`chance_of(shift + slope * log_odds(claimed))`, spelled out: every token of a draft comes here."""
        claimed = MOST if claimed > MOST else claimed if claimed > LEAST else LEAST
        odds = self._shift + self._slope * log(claimed / (1 - claimed))
        return 1 / (1 + exp(-odds)) if odds > -30 else 0.0

    def drop_optimism(self) -> None:
        """Drop what luck with one text has taught. Distrust stays, so a bad drafter is tried once."""
        self._shift, self._slope = min(self._shift, 0.0), min(self._slope, 1.0)
        self._covariance = max(self._covariance[0], VARIANCE[0] / 3), 0.0, self._covariance[2]

    def state(self) -> list[float]:
        return [self._shift, self._slope, *self._covariance, self._outcomes]

    def restore(self, state: Sequence[float]) -> None:
        self._shift, self._slope, a, b, c, outcomes = state
        self._covariance, self._outcomes = (a, b, c), int(outcomes)
        self.drop_optimism()

    def learn(self, claimed: float, right: bool) -> None:
        x = log_odds(claimed)
        chance = chance_of(self._shift + self._slope * x)
        a, b, c = self._covariance
        a, c = min(a + DRIFT[0], VARIANCE[0]), min(c + DRIFT[1], VARIANCE[1])
        self._outcomes += 1
        self._run *= 1.0 if right else max(1 - chance, 0.25)
        if self._run < FLUKES[self._outcomes > YOUTH]:
            a = ALARM  # also for the hit that ends the run, which may undo a false alarm
        if right:
            self._run = 1.0
        for_shift, for_slope = a + b * x, b + c * x
        information = chance * (1 - chance)
        damping = 1 + information * (for_shift + for_slope * x)
        self._shift += for_shift * (right - chance) / damping
        self._slope += for_slope * (right - chance) / damping
        shrink = information / damping
        self._covariance = (
            a - shrink * for_shift**2,
            b - shrink * for_shift * for_slope,
            c - shrink * for_slope**2,
        )


class Calibrations:
    """One for each drafter."""

    def __init__(self) -> None:
        self._by_source: dict[str, Calibration] = defaultdict(Calibration)

    def survivals(self, draft: Draft, floor: float, weight: float = 1.0) -> list[float]:
        """Each token's probability of being accepted, which needs all before it to be, down to `floor`.

        They come multiplied by `weight`.
        """
        survivals, alive, last = [], 1.0, None
        for claimed, source in zip(draft.chances, draft.sources, strict=True):
            if source is not last:
                chance, last = self._by_source[source].chance, source
            alive *= chance(claimed)
            if alive < floor:
                break
            survivals.append(alive * weight)
        return survivals

    def ranked(self, draft: Draft, floor: float, weight: float = 1.0) -> tuple[Draft, list[float]]:
        """`survivals` for any draft. A tree's guesses are put in their order, so that they never rise."""
        if not draft.is_tree():
            return draft, self.survivals(draft, floor, weight)
        alive = {ANCHOR: 1.0}
        for guess, (claimed, source) in enumerate(zip(draft.chances, draft.sources, strict=True)):
            alive[guess] = alive[draft.parents[guess]] * self._by_source[source].chance(claimed)
        order = sorted(range(len(draft.tokens)), key=lambda guess: -alive[guess])
        return draft.only(order), [alive[guess] * weight for guess in order if alive[guess] >= floor]

    def correction(self, source: str) -> tuple[float, float]:
        """The shift and the slope."""
        shift, slope, *_ = self._by_source[source].state()
        return shift, slope

    def discredited(self, source: str) -> bool:
        """Whether even the guesses that the drafter is sure of are expected to fail."""
        return source in self._by_source and self._by_source[source].chance(0.9) < HOPELESS

    def drop_optimism(self) -> None:
        for calibration in self._by_source.values():
            calibration.drop_optimism()

    def state(self) -> dict[str, list[float]]:
        return {source: calibration.state() for source, calibration in self._by_source.items()}

    def restore(self, state: Mapping[str, Sequence[float]]) -> None:
        for source, own in state.items():
            self._by_source[source].restore(own)

    def settle(self, draft: Draft, actual: Sequence[int]) -> None:
        """Learn from the tokens that really came: from each guess whose ancestors were all right."""
        depths = {guess: depth for depth, guess in enumerate([ANCHOR, *draft.follow(actual)][: len(actual)])}
        for token, claimed, source, parent in zip(*draft[:3], draft.parent_of_each, strict=True):
            if parent in depths:
                self._by_source[source].learn(claimed, token == actual[depths[parent]])
