"""Between probabilities and log odds. Drafters' claims are added and scaled as the latter."""

import math

LEAST = 1e-3
MOST = 1 - LEAST


def log_odds(chance: float) -> float:
    """Bounded, and NaN counts as unlikely."""
    chance = MOST if chance > MOST else chance if chance > LEAST else LEAST
    return math.log(chance / (1 - chance))


def chance_of(odds: float) -> float:
    """The inverse. NaN gives 0."""
    return 1 / (1 + math.exp(-odds)) if odds > -30 else 0.0
