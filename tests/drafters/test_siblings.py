"""The runners-up beside a chain, against the specification of drawing a token."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun.backends.reference.sampling import sample
from forerun.contracts.drafter import ANCHOR, Decoding, Draft
from forerun.contracts.policy import Policy
from forerun.contracts.sampling import Path, Sampling, plan_draws
from forerun.drafters.siblings import TOP, with_siblings


@settings(max_examples=40)
@given(st.sampled_from([0.0, 0.6, 1.5]), st.integers(0, 999))
def test_the_first_leaf_is_what_would_be_drawn_without_the_chains_guess(temperature, seed):
    sampling, text = Sampling(temperature=temperature, seed=seed, logprobs=TOP), [1, 2, 3]
    logits = np.random.default_rng(seed).normal(0, 1, (3, TOP)).astype(np.float32)
    draws = plan_draws([Path(sampling, text, 1, [0, 0], 3)])
    drawn = sample(logits, draws)
    chain = Draft(drawn.tokens.tolist(), [0.7] * 3, ["own"] * 3)
    sequence = Decoding(text, 1, sampling, 99, Policy(), (), branches=True)
    tree = with_siblings(chain, sequence, drawn.top.tolist(), drawn.logprobs.tolist(), 0)
    logits[range(3), drawn.tokens] = -np.inf
    for parent, runner_up in enumerate(sample(logits, draws).tokens, ANCHOR):
        children = [guess for guess, each in enumerate(tree.parents) if each == parent]
        assert [tree.tokens[guess] for guess in children[:2]] == [chain.tokens[parent + 1], runner_up]
        assert abs(sum(tree.chances[guess] for guess in children) - 1) < 1e-4
