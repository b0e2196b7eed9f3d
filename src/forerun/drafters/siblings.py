"""The runners-up beside each guess of a chain, as the leaves of a tree.

Siblings stand at one position, and so share its noise: the runners-up are ranked once that is added.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from forerun.contracts.drafter import Decoding, Draft
from forerun.contracts.sampling import MIN_TEMPERATURE, SHARPNESS, gumbel, noise_key

TOP = 4
"""The likeliest tokens that a draw should report, for a sequence that `branches`."""


LEAF_FLOOR = 2.5
"""Nothing can raise a leaf's chance much, so it must be this many times as likely as the drafter's floor."""

HOPELESS = 30
"""A logprob so far below 0 counts as nothing."""


def top_logprobs(sequence: Decoding) -> int:
    return TOP if sequence.branches else 0


def noise(sequence: Decoding, tokens: NDArray[np.int32]) -> NDArray[np.float32]:
    """The target's, for `[places, candidates]` tokens that would follow the anchor."""
    positions = range(len(sequence.tokens), len(sequence.tokens) + len(tokens))
    keys = np.array([noise_key(sequence.sampling.seed, position) for position in positions], np.uint64)
    return gumbel(keys.view(np.int32).reshape(-1, 2).T[..., None], tokens)


def with_siblings(
    chain: Draft, sequence: Decoding, top: Sequence[list[int]], logprobs: Sequence[list[float]], floor: float
) -> Draft:
    """`top` and `logprobs` have the line of `Drawn` for each guess. The leaves come last, the best first."""
    if not sequence.branches or not chain.tokens:
        return chain
    temperature, leaves, survival, floor = sequence.sampling.temperature, [], 1.0, floor * LEAF_FLOOR
    noises = (
        noise(sequence, np.array(top, np.int32)[:, :TOP]).tolist() if temperature >= MIN_TEMPERATURE else ()
    )
    for place, (guess, chance) in enumerate(zip(chain.tokens, chain.chances, strict=True)):
        own, *others = logprobs[place]
        if survival * (1 - chance) > floor and own < 0:
            ranks = [rank for rank in range(TOP) if top[place][rank] != guess and others[rank] > -HOPELESS]
            shares = [math.exp(others[rank]) / -math.expm1(own) for rank in ranks]  # of what the guess leaves
            if noises:
                weights = [
                    math.exp(SHARPNESS * (others[n] + min(temperature, 2) * noises[place][n])) for n in ranks
                ]
                shares = [weight * sum(shares) / sum(weights) for weight in weights]
            for rank, share in zip(ranks, shares, strict=True):
                if survival * (its := min(share, 1) * (1 - chance)) > floor:
                    leaves.append((survival * its, top[place][rank], its, place - 1))
        survival *= chance
    if not leaves:
        return chain
    _, tokens, chances, parents = zip(*sorted(leaves, reverse=True), strict=True)
    sources = [chain.sources[0]] * (len(chain.tokens) + len(leaves))
    return Draft(
        [*chain.tokens, *tokens], [*chain.chances, *chances], sources, (), [*chain.parent_of_each, *parents]
    )
