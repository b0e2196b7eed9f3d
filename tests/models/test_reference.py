"""What the comparisons with transformers' logits leave unchecked in the reference backend."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from forerun.backends.reference import ReferenceBackend
from forerun.backends.reference.ops import ReferenceOps
from forerun.contracts.batch import PAGE, Rows
from forerun.contracts.sampling import Path, Sampling, largest_draws, plan_draws
from forerun.contracts.state import KeyValues
from tests.support.logits import model_logits
from tests.support.tiny import FAMILIES, tiny_model

OPS = ReferenceOps()
INF = np.inf


def ints(*values):
    return np.array(values, np.int32)


@cache
def whole_text(family):
    backend, tokens = ReferenceBackend(), list(range(3, 73))
    model = tiny_model(backend, family)
    return backend, model, tokens, model_logits(backend, model, tokens, len(tokens))


@settings(max_examples=15)
@given(st.sampled_from(list(FAMILIES)), st.integers(1, 69))
def test_logits_have_the_same_bits_in_any_chunks(family, chunk):
    backend, model, tokens, expected = whole_text(family)
    np.testing.assert_array_equal(model_logits(backend, model, tokens, chunk), expected, strict=True)


def test_a_step_may_have_no_rows_but_not_too_many():
    backend, model, _, _ = whole_text("qwen3")
    state = backend.state(model.state, 1)

    def step(ops, inputs):
        rows, wanted, draws = inputs
        return ops.sample(
            model.logits(ops, ops.take(model.forward(ops, rows, state.caches).hidden, wanted)), draws
        )

    def rows(count):
        cells = np.arange(count, dtype=np.int32)
        return Rows(cells, cells, 0 * cells, cells, cells + 1, ints([0]))

    program = backend.compile(step, (rows(2), ints(0), largest_draws(1, 0)))
    for count in (0, 2):
        assert program((rows(count), ints(), plan_draws([]))).tokens.shape == (0,)
    with pytest.raises(ValueError, match="at most 2"):
        program((rows(3), ints(), plan_draws([])))


def test_take_keeps_integers():
    np.testing.assert_array_equal(OPS.take(ints(7, 8, 9), ints(2, 0)), ints(9, 7), strict=True)


def test_rope_passes_the_unrotated_columns_through():
    quarter_turn = np.float32([[0, 1]])
    assert OPS.rope(np.float32([[1, 2, 3, 4, 5, 6]]), quarter_turn, 3).tolist() == [[-2, 1, 3, -5, 4, 6]]


def test_attention_follows_slots_horizons_and_copied_pages():
    backend, spec = ReferenceBackend(), (KeyValues(1, 1),)
    state, cells, pages = backend.state(spec, 3), np.arange(PAGE + 2, dtype=np.int32), ints([2, 0], [1, 1])
    [cache] = state.caches
    values = cells[:, None].astype(np.float32)
    OPS.store(cache, 0 * values, values, Rows(cells, cells, 0 * cells, cells, cells + 1, pages))
    state.copy_page(0, 1)
    # With equal keys, a row's result is the mean of the values that it sees.
    rows = Rows(None, None, ints(0, 0, 1), ints(65, 0, 1), ints(66, 5, 2), pages)
    np.testing.assert_allclose(OPS.attention(values[:3], cache, rows, 1.0).ravel(), [32.5, 2, 64.5])
    np.testing.assert_allclose(OPS.attention(values[:3], cache, rows, 1.0, 3).ravel(), [64, 2, 64.5])
    assert backend.page_bytes(spec) == cache.keys[0].nbytes + cache.values[0].nbytes


def draw(logits, count=1, prompt=(), reply=(), ids=None, **sampling):
    paths = [Path(Sampling(seed=seed, **sampling), (*prompt, *reply), len(prompt)) for seed in range(count)]
    return OPS.sample(np.tile(np.float32(logits), (count, 1)), plan_draws(paths), ids)


@pytest.mark.parametrize(
    ("logits", "options", "tokens"),
    [
        ([np.nan, 2, 2], {}, {1}),
        ([np.nan, -INF], {"temperature": 1}, {0}),
        ([0, INF, INF], {"temperature": 1, "top_p": 0.5}, {1}),
        ([0, 0, 0, 0], {"temperature": 1, "top_k": 2}, {0, 1}),
        (np.log([0.1, 0.2, 0.2, 0.5]), {"temperature": 1, "top_p": 0.6}, {1, 2, 3}),
        (np.log([0.1, 0.2, 0.2, 0.5]), {"temperature": 1, "top_p": 0}, {3}),
        (np.log([0.1, 0.2, 0.2, 0.5]), {"temperature": 1, "top_p": 0.7, "top_k": 2}, {3}),
        (np.log([0.1, 0.2, 0.2, 0.5]), {"temperature": 1, "min_p": 0.3}, {1, 2, 3}),
        ([3, 2], {"repeat_penalty": 2, "prompt": [0]}, {1}),
        ([-2, -3], {"repeat_penalty": 2, "reply": [0]}, {1}),
        ([3, 2], {"presence_penalty": 5, "frequency_penalty": 5, "prompt": [0]}, {0}),
        ([3, 2], {"frequency_penalty": 0.6, "reply": [0, 0]}, {1}),
        ([3, 2], {"presence_penalty": 0.6, "reply": [0, 0]}, {0}),
        ([3, 2], {"presence_penalty": 2, "reply": [40, 1], "ids": ints(40, 50)}, {50}),
    ],
)
def test_which_tokens_can_be_drawn(logits, options, tokens):
    assert set(draw(logits, 100, **options).tokens.tolist()) == tokens


def test_draws_follow_the_softmax():
    logits = np.float32([0, 1, 2, 0.5, -1])
    counts = np.bincount(draw(logits, 3000, temperature=1.5).tokens)
    assert stats.chisquare(counts, 3000 * special.softmax(np.float64(logits) / 1.5)).pvalue > 0.01


def test_a_partial_head_gets_its_tokens_noise():
    logits, ids = np.float32([-INF, 1, -INF, 0, 1]), ints(1, 3, 4)
    whole, part = draw(logits, 50, temperature=1), draw(logits[ids], 50, ids=ids, temperature=1)
    np.testing.assert_array_equal(part.tokens, whole.tokens)


def test_logprobs_come_before_penalties():
    logits = [1.0, 3.0, 2.0, 3.0]
    drawn = draw(logits, reply=[1, 3], presence_penalty=5, logprobs=2)
    assert (drawn.tokens[0], drawn.top[0, :2].tolist()) == (2, [1, 3])
    np.testing.assert_allclose(drawn.logprobs[0, :3], special.log_softmax(logits)[[2, 1, 3]], rtol=1e-6)
