"""The sampler against the reference backend draw by draw, and against the distribution it should have."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from forerun.contracts.sampling import Path, Sampling, largest_draws, plan_draws
from tests.support.ops import REFERENCE, compiled, examples, ints, normal

WIDTH = 150


def sampler(backend, rows, width=WIDTH, ids=None):
    def declare(backend):
        names = None if ids is None else backend.constant(ids)
        return lambda ops, logits, draws: ops.sample(logits, draws, names)

    return compiled(backend, declare, normal(rows, width), largest_draws(rows, 400, 3 * width))


def mask_of(tokens, words):
    return np.packbits(np.isin(np.arange(32 * words), tokens), bitorder="little").view(np.int32)


SETTINGS = st.builds(
    Sampling,
    temperature=st.sampled_from([0, 0.3, 1, 5]),
    top_k=st.sampled_from([0, 1, 7, 1000]),
    top_p=st.sampled_from([1, 0.9, 0.31, 0]),
    min_p=st.sampled_from([0, 0.05, 1]),
    repeat_penalty=st.sampled_from([1, 1.3, 0.5]),
    frequency_penalty=st.sampled_from([0, 0.7, -0.2]),
    presence_penalty=st.sampled_from([0, 1.5]),
    seed=st.integers(0, 2**64 - 1),
    logprobs=st.sampled_from([None, 0, 5, 20]),
    logit_bias=st.sampled_from([(), ((3, 100.0),), ((0, -100.0), (7, 1.5), (8, 2.0), (7, 0.5), (999, 9.0))]),
)


@pytest.mark.parametrize("ids", [None, ints(range(1, 2 * WIDTH, 2))], ids=["whole", "shortlist"])
def test_draws_are_the_references(backend, ids):
    ours, reference = (sampler(each, 4, ids=ids) for each in (backend, REFERENCE))

    @settings(max_examples=examples(backend, 120))
    @given(SETTINGS, st.integers(0, 1000), st.booleans(), st.booleans())
    def check(sampling, seed, tied, masked):
        random, logits = np.random.default_rng(seed), 2 * normal(4, WIDTH, seed=seed)
        logits = np.round(logits) if tied else logits
        masks = [mask_of([3, *random.integers(0, 128, 9)], 4) for _ in range(4 * masked)]
        tokens = random.integers(0, WIDTH + 9, 63).tolist()
        draws = plan_draws([Path(sampling, tokens[:60], 20, tokens[60:], 4, masks)])
        (drawn, logprobs, top), expected = ours(logits, draws), reference(logits, draws)
        np.testing.assert_array_equal(drawn, expected[0])
        if (count := sampling.logprobs) is not None:
            np.testing.assert_allclose(logprobs[:, : 1 + count], expected[1][:, : 1 + count], atol=1e-5)
            np.testing.assert_array_equal(top[:, :count], expected[2][:, :count])

    check()


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_still_give_a_token(backend, temperature):
    logits = np.float32([[np.nan, 90, 2], [np.nan] * 3, [-np.inf] * 3, [0, 1, np.inf], [9, -np.inf, np.nan]])
    masks = [mask_of([0, 1, 2], 1)] * 4 + [mask_of([1], 1)]
    draws = plan_draws([Path(Sampling(temperature=temperature, top_p=0.9), [0] * 5, 0, (), 5, masks)])
    tokens = sampler(backend, 5, 3)(logits, draws)[0].tolist()
    assert (tokens[0], *tokens[3:]) == (1, 2, 1) and set(tokens) <= {0, 1, 2}


LOGITS = np.float64([0, 1, 2, 0.5, -1, 1.5, -3, 0.2])


@pytest.mark.parametrize("vary", ["seed", "position"])
@pytest.mark.parametrize(
    ("options", "shift", "kept"),
    [
        ({}, {}, range(8)),
        ({"top_k": 3}, {}, [1, 2, 5]),
        ({"top_p": 0.8}, {}, [1, 2, 3, 5]),
        ({"min_p": 0.15}, {}, [0, 1, 2, 3, 5, 7]),
        ({"presence_penalty": 1.0, "repeat_penalty": 2.0}, {2: -2}, range(8)),
    ],
)
def test_goodness_of_fit(backend, vary, options, shift, kept):
    count, temperature, kept = 20_000, 1.2, list(kept)
    draws = plan_draws([Path(Sampling(temperature=temperature, **options), [2], 0)])
    seeds, positions = (range(count), [0] * count) if vary == "seed" else ([7] * count, range(count))
    keyed = [
        Path(Sampling(temperature=1, seed=s), range(p), 0) for s, p in zip(seeds, positions, strict=True)
    ]
    draws = draws._replace(
        keys=plan_draws(keyed).keys,
        **{
            name: np.repeat(getattr(draws, name), count, 0)
            for name in ("shaping", "counts", "spans", "masks")
        },
    )
    tokens = sampler(backend, count, 8)(np.tile(np.float32(LOGITS), (count, 1)), draws)[0]
    seen = np.bincount(tokens, minlength=8)[kept]
    scores = LOGITS + [shift.get(token, 0) for token in range(8)]
    assert stats.chisquare(seen, count * special.softmax(scores[kept] / temperature)).pvalue > 0.001


def test_a_bias_decides_the_token_and_leaves_the_logprobs(backend):
    logits = np.zeros((2, WIDTH), np.float32)
    logits[:, 5] = 3
    biases = ((5, -2.5), (9, 1.0)), ()
    draws = plan_draws([Path(Sampling(logit_bias=each, logprobs=1), (), 0) for each in biases])
    tokens, logprobs, top = sampler(backend, 2)(logits, draws)
    assert (tokens.tolist(), top[:, 0].tolist()) == ([9, 5], [5, 5])
    np.testing.assert_allclose(logprobs[:, 0], special.log_softmax(logits[0])[[9, 5]], atol=1e-5)
