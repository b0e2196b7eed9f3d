"""Paged attention against the reference backend, and its bits however the rows are grouped."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun.contracts.batch import PAGE, Rows
from forerun.contracts.state import KeyValues
from tests.support.engines import GPU
from tests.support.ops import (
    assert_conforms,
    assert_same_bits,
    compiled,
    examples,
    ints,
    normal,
    run,
    tolerance,
)

LENGTHS = (600, 70, 1)
PAGES = -(-max(LENGTHS) // PAGE)
TABLE = ints(np.random.default_rng(0).permutation(len(LENGTHS) * PAGES).reshape(-1, PAGES))
SLOTS = ints(np.repeat(range(len(LENGTHS)), LENGTHS))
CELLS = ints(np.concatenate([np.arange(length) for length in LENGTHS]))


def rows_of(chosen, kv_lens=CELLS + 1):
    return Rows(CELLS[chosen], CELLS[chosen], SLOTS[chosen], CELLS[chosen], kv_lens[chosen], TABLE)


def halves(*shape, seed=0):
    """Values that a cache of any precision holds exactly."""
    return np.float32(np.float16(normal(*shape, seed=seed)))


def attention(heads, head_dim, window, states=None, sinks=None, softcap=0):
    def declare(backend):
        state = backend.state((KeyValues(1, 8), KeyValues(heads, head_dim)), TABLE.size)
        if states is not None:
            states.append(state)
        constant = None if sinks is None else backend.constant(sinks)

        def step(ops, q, k, v, rows):
            ops.store(state.caches[1], k, v, rows)
            return [ops.attention(q, state.caches[1], rows, 2 * head_dim**-0.5, window, constant, softcap)]

        return step

    return declare


def inputs(heads, group, head_dim):
    keys = len(CELLS), heads * head_dim
    return halves(len(CELLS), heads * group * head_dim), halves(*keys, seed=1), halves(*keys, seed=2)


@pytest.mark.parametrize(
    ("heads", "group", "head_dim", "window"),
    [
        (2, 3, 64, 0),
        (3, 1, 18, 0),
        (1, 7, 128, 0),
        (1, 2, 80, 100),
        (2, 2, 256, 1),
        (1, 1, 32, 300),
        (1, 8, 512, 0),
    ],
)
def test_causal_rows(backend, heads, group, head_dim, window):
    declare = attention(heads, head_dim, window)
    assert_conforms(
        backend, declare, *inputs(heads, group, head_dim), rows_of(slice(None)), tolerance=tolerance(backend)
    )


@pytest.mark.parametrize(("sinks", "softcap"), [(True, 0), (False, 2.5), (True, 2.5)])
def test_sinks_and_a_soft_cap(backend, sinks, softcap):
    logits, (q, k, v), last = 3 * normal(4), inputs(2, 2, 32), slice(LENGTHS[0], None)
    declare = attention(2, 32, 50, sinks=logits if sinks else None, softcap=softcap)
    [actual] = run(backend, declare, q[last], k[last], v[last], rows_of(last))
    row, seen = LENGTHS[0] + 69, slice(LENGTHS[0] + 20, LENGTHS[0] + 70)
    keys, values = (x[seen].reshape(50, 2, 32).repeat(2, axis=1) for x in (k, v))
    scores = np.einsum("hd,chd->hc", q[row].reshape(4, 32), keys) * 2 * 32**-0.5
    weights = np.exp(softcap * np.tanh(scores / softcap) if softcap else scores)
    expected = np.einsum("hc,chd->hd", weights, values) / (weights.sum(1) + sinks * np.exp(logits))[:, None]
    np.testing.assert_allclose(actual[69], expected.ravel(), atol=4 * tolerance(backend))


@pytest.mark.parametrize("window", [0, 20])
def test_rows_that_see_their_whole_block(backend, window):
    kv_lens = np.minimum(CELLS // 7 * 7 + 7, ints(LENGTHS)[SLOTS])
    assert_conforms(
        backend,
        attention(2, 32, window),
        *inputs(2, 2, 32),
        rows_of(slice(None), kv_lens),
        tolerance=tolerance(backend),
    )


@pytest.mark.parametrize("window", [0, 270])
def test_any_choice_of_rows_gives_the_same_bits(backend, window):
    tensors = inputs(2, 3, 64)
    step = compiled(backend, attention(2, 64, window), *tensors, rows_of(slice(None)))
    [whole] = step(*tensors, rows_of(slice(None)))

    @settings(max_examples=examples(backend, 25))
    @given(st.lists(st.tuples(st.integers(0, len(CELLS) - 1), st.integers(1, 20)), max_size=3))
    def check(runs):
        chosen = ints(sorted({i for start, n in runs for i in range(start, min(start + n, len(CELLS)))}))
        assert_same_bits(step(*(tensor[chosen] for tensor in tensors), rows_of(chosen))[0], whole[chosen])

    check()


@pytest.mark.parametrize("backend", [GPU], indirect=True, scope="session")
def test_a_long_step_has_the_same_bits_in_sections(backend, monkeypatch):
    chosen = ints([*range(72), *range(LENGTHS[0], LENGTHS[0] + 11)])
    given = *(tensor[chosen] for tensor in inputs(1, 3, 18)), rows_of(chosen)
    declare = attention(1, 18, 0, sinks=normal(3))
    [whole] = run(backend, declare, *given)
    monkeypatch.setattr("forerun.backends.gpu.attention.PARTIAL_BYTES", 0)
    monkeypatch.setattr("forerun.backends.gpu.attention.LEAST_SECTION", 32)
    step = compiled(backend, declare, *given)
    for count in len(chosen), 33, 8:
        assert_same_bits(step(*(x[:count] for x in given[:3]), rows_of(chosen[:count]))[0], whole[:count])


def test_what_a_rejected_draft_left_behind_is_never_seen(backend):
    q, k, v = inputs(1, 2, 64)
    step = compiled(backend, attention(1, 64, 0), q, k, v, rows_of(slice(None)))
    [whole] = step(q, k, v, rows_of(slice(None)))
    later = slice(41, 60)
    step(q[later], np.full_like(k[later], np.inf), np.full_like(v[later], np.nan), rows_of(later))
    assert_same_bits(step(q[40:41], k[40:41], v[40:41], rows_of(slice(40, 41)))[0], whole[40:41])


def test_a_copied_page_reads_the_same(backend):
    states, tensors, last = [], inputs(2, 1, 32), slice(50, 51)
    step = compiled(backend, attention(2, 32, 0, states), *tensors, rows_of(slice(None)))
    [whole] = step(*tensors, rows_of(slice(None)))
    states[0].copy_page(int(TABLE[0, 0]), int(TABLE[2, 0]))
    moved = rows_of(last)._replace(slots=ints([2]))
    assert_same_bits(step(*(tensor[last] for tensor in tensors), moved)[0], whole[last])
