"""What the conformance suite checks bit for bit, within a tolerance; and the memory that weights take."""

import numpy as np
import pytest

from forerun.contracts.batch import Run
from forerun.contracts.latent import LatentKV
from forerun.contracts.state import KeyValues, Pooled, Recurrence, Ring
from forerun.weights.quant import TYPES
from tests.backends.test_attention import TABLE, attention, inputs, rows_of
from tests.backends.test_latent import feed, halves
from tests.backends.test_products import product
from tests.backends.test_recurrent import SPECS, Layer
from tests.support.ops import REFERENCE, compiled, ints, normal, random_weights

pytestmark = [pytest.mark.metal, pytest.mark.everyday]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, 0, 1e-5 * np.abs(expected).max(initial=0), strict=True)


@pytest.mark.parametrize("kind", TYPES)
def test_no_type_is_rounded_and_any_row_count_is_right(backend, kind):
    weights, x = random_weights(kind, 41, 512), normal(40, 512)
    exact = np.float64(weights.floats())

    def declare(backend):
        table = backend.matrix(weights)
        return lambda ops, ids: [ops.embed(table, ids)]

    ids = ints(range(41))
    np.testing.assert_allclose(compiled(backend, declare, ids)(ids)[0], exact, 0, 1e-6 * np.abs(exact).max())
    multiply = compiled(backend, product(weights), x)
    for rows in (x[:count] for count in (0, 1, 2, 6, 17, 40)):
        assert (np.abs(multiply(rows)[0] - rows @ exact.T) <= 2e-6 * (np.abs(rows) @ np.abs(exact).T)).all()


BITS = {"F16": 32, "Q8_0": 10, "Q4_0": 6, "Q4_K": 6, "Q5_K": 7, "Q6_K": 16, "Q3_K": 10, "Q2_K": 8}
BITS |= {"IQ4_XS": 10, "IQ2_XXS": 10, "MXFP4": 4.25}


@pytest.mark.parametrize("kind", BITS)
def test_weights_take_what_the_plan_and_the_manual_say(backend, kind):
    import gc

    import mlx.core as mx

    weights = random_weights(kind, 256, 512)
    backend.matrix(weights)
    assert backend.weight_bytes() == 256 * 512 * BITS[kind] / 8
    gc.collect(0)
    mx.clear_cache()
    before = mx.get_active_memory()
    backend.load()
    assert mx.get_active_memory() - before == pytest.approx(backend.weight_bytes(), rel=0.02)


@pytest.mark.parametrize("window", [0, 270])
def test_attention_for_any_choice_of_rows_after_a_rejection_and_from_a_copied_page(backend, window):
    states, tensors = [], inputs(2, 2, 32)
    step = compiled(backend, attention(2, 32, window, states), *tensors, rows_of(slice(None)))
    [whole] = step(*tensors, rows_of(slice(None)))
    for chosen in ints([]), ints([599]), ints([3, 4, 400, 601, 602, 670]):
        assert_close(step(*(tensor[chosen] for tensor in tensors), rows_of(chosen))[0], whole[chosen])
    later, last = slice(41, 60), slice(40, 41)
    step(*(np.full_like(tensor[later], np.nan) for tensor in tensors), rows_of(later))
    states[0].copy_page(int(TABLE[0, 0]), int(TABLE[2, 0]))
    for slot in 0, 2:
        rows = rows_of(last)._replace(slots=ints([slot]))
        assert_close(step(*(tensor[last] for tensor in tensors), rows)[0], whole[last])


def test_pages_and_states_come_back_as_written(backend):
    spec = KeyValues(2, 8), Pooled(6, 4), Ring(6, 5), Ring(3, 4, exact=True), SPECS["tiled"], SPECS["one tap"]
    state, random = backend.state(spec, 3, Recurrence(2)), np.random.default_rng(0)
    page = random.integers(0, 100, backend.page_bytes(spec), np.uint8).tobytes()
    saved = random.integers(0, 100, backend.recurrent_bytes(spec, Recurrence(1)), np.uint8).tobytes()
    state.write_page(2, page)
    state.copy_page(2, 0)
    state.write_recurrent(1, saved)
    assert [*map(state.read_page, range(3))] == [page, bytes(len(page)), page]
    assert [*map(state.read_recurrent, range(2))] == [bytes(len(saved)), saved]


@pytest.mark.parametrize("entries", ["journal", "f32"])
def test_rolling_back_and_resuming_give_plain_decodings_results(backend, entries):
    layer = Layer(backend, SPECS["grouped"], entries)
    expected = layer.plain()
    assert_close(layer.speculate([(2, 3, 2), (1, 0, 7), (0, 5, 0), (0, 0, 0)])[0], expected)
    layer.feed(layer.text[:9], Run(0, 9, 9, -1, 0, 0, 0))
    layer.state.write_recurrent(1, layer.state.read_recurrent(0))
    for _ in range(2):
        assert_close(layer.feed(layer.text[9:], Run(0, 15, 15, 1, 2, 0, 0)), expected[9:])


def test_latent_ops_in_short_steps_with_rejected_drafts(backend):
    def step(backend, caches):
        sinks = backend.constant(normal(3))

        def attend(ops, rows, queries, weights, latest, wide):
            ops.store_pooled(caches[1], latest, rows)
            chosen = ops.select(queries, weights, caches[1], rows, 5)
            latent_kv = LatentKV(latest, caches[0], caches[1], chosen)
            return (
                chosen,
                ops.latent_attention(queries, sinks, latent_kv, rows, 0.3),
                ops.pool(wide, caches[2], rows, 4),
            )

        return attend

    spec = Ring(8, 10), Pooled(8, 4), Ring(32, 8, exact=True)
    tensors = normal(90, 24), normal(90, 3), halves(90, 8), normal(90, 32)
    for actual, expected in zip(
        *(feed(each, spec, step, tensors, 3) for each in (backend, REFERENCE)), strict=True
    ):
        assert_close(actual, expected)
