"""The runners-up beside each guess of a chain, as the leaves of a tree.

Siblings stand at one position, and so share its noise: the runners-up are ranked once that is added.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.contracts.drafter import Decoding, Draft
from forerun.contracts.sampling import MIN_TEMPERATURE, SHARPNESS, gumbel, noise_key

TOP = 4
"""The likeliest tokens that a draw should report, for a sequence that `branches`."""


def top_logprobs(sequence: Decoding) -> int:
    return TOP if sequence.branches else 0


def noise(sequence: Decoding, tokens: NDArray[np.int32]) -> NDArray[np.float32]:
    """The target's, for `[places, candidates]` tokens that would follow the anchor."""
    positions = range(len(sequence.tokens), len(sequence.tokens) + len(tokens))
    keys = np.array([noise_key(sequence.sampling.seed, position) for position in positions], np.uint64)
    return gumbel(keys.view(np.int32).reshape(-1, 2).T[..., None], tokens)


def with_siblings(chain: Draft, sequence: Decoding, top: Any, logprobs: Any, floor: float) -> Draft:
    """`top` and `logprobs` have the line of `Drawn` for each guess. The leaves come last, the best first."""
    if not sequence.branches or not chain.tokens:
        return chain
    top, logprobs = np.array(top)[:, :TOP], np.array(logprobs, np.float64)[:, : 1 + TOP]
    with np.errstate(all="ignore"):
        others = np.where(top == np.array(chain.tokens)[:, None], -np.inf, logprobs[:, 1:])
        shares = np.fmin(np.exp(others) / -np.expm1(logprobs[:, :1]), 1)  # of what the chain's guess leaves
        if (temperature := sequence.sampling.temperature) >= MIN_TEMPERATURE:
            weights = np.exp(SHARPNESS * (others + min(temperature, 2) * noise(sequence, top)))
            shares = weights * (np.fmin(shares.sum(axis=1), 1) / weights.sum(axis=1))[:, None]
        chances = np.where(others > -np.inf, shares, 0) * (1 - np.array(chain.chances))[:, None]
        worths = chances * np.cumprod([1, *chain.chances[:-1]])[:, None]
        places, ranks = np.nonzero(worths > floor)
    order = np.argsort(-worths[places, ranks])
    places, ranks = places[order], ranks[order]
    tokens = [*chain.tokens, *top[places, ranks].tolist()]
    return Draft(
        tokens,
        [*chain.chances, *chances[places, ranks].tolist()],
        [chain.sources[0]] * len(tokens),
        (),
        [*chain.parent_of_each, *(places - 1).tolist()],
    )
