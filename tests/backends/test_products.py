"""Products and embeddings of every weight type, against `gguf`'s dequantizer and float64 arithmetic."""

import numpy as np
import pytest

from forerun.weights.quant import BASIC_TYPES
from forerun.weights.stored import StoredTensor
from tests.support.ops import (
    assert_conforms,
    assert_same_bits,
    compiled,
    examples,
    in_halves,
    ints,
    normal,
    random_weights,
    run,
    tolerance,
)


def product(*parts):
    def declare(backend):
        matrix = backend.matrix(*parts)
        return lambda ops, x: ops.linears(x, matrix)

    return declare


def whole_numbers(rows, columns):
    """Activations that lose nothing as int8: each run of 32 reaches 127 times its own power of two."""
    random = np.random.default_rng(0)
    runs = random.integers(-127, 128, (rows, columns // 32, 32))
    runs[..., 5] = random.choice([-127, 127], runs.shape[:2])
    return np.float32(runs * 2.0 ** random.integers(-9, -5, (*runs.shape[:2], 1))).reshape(rows, columns)


@pytest.mark.parametrize("kind", BASIC_TYPES)
def test_a_product_is_right_and_has_the_same_bits_at_any_row_count(backend, kind):
    weights, x = random_weights(kind, 77, 768), whole_numbers(35, 768)
    multiply = compiled(backend, product(weights), x)
    [whole], exact = multiply(x), np.float64(weights.floats())
    share = tolerance(backend) if in_halves(backend) else 2e-6
    assert (np.abs(whole - x @ exact.T) <= share * (np.abs(x) @ np.abs(exact).T)).all()
    for count in range(18)[-examples(backend, 18) :]:
        assert_same_bits(multiply(x[3 : 3 + count])[0], whole[3 : 3 + count])


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0", "Q4_K", "Q6_K", "IQ4_XS"])
def test_embedding_rows_are_the_dequantized_ones(backend, kind):
    weights, ids = random_weights(kind, 77, 512), ints([76, 0, 16, 31, 32, 76])

    def declare(backend):
        table = backend.matrix(weights)
        return lambda ops, ids: [ops.embed(table, ids)]

    expected = weights.floats()[ids]
    np.testing.assert_allclose(run(backend, declare, ids)[0], expected, 0, 1e-6 * np.abs(expected).max())


def test_rounded_activations_stay_within_half_a_step(backend):
    weights, x = (
        random_weights("Q4_0", 40, 256),
        normal(5, 256) * np.float32([[1], [1e-20], [1e20], [0], [3]]),
    )
    exact = np.float64(weights.floats())
    half_steps = np.repeat(np.abs(x).reshape(5, -1, 32).max(axis=2), 32, axis=1) / 254
    assert (np.abs(run(backend, product(weights), x)[0] - x @ exact.T) <= half_steps @ np.abs(exact).T).all()


@pytest.mark.parametrize("code", [-128, 127])
def test_the_largest_products_do_not_saturate(backend, code):
    block = np.float16([1]).tobytes() + np.full(32, code, np.int8).tobytes()
    weights = StoredTensor.from_bytes("w", "Q8_0", (1, 32), np.frombuffer(block, np.uint8))
    x = np.float32([[127] * 32, [-127] * 32])
    assert run(backend, product(weights), x)[0].ravel().tolist() == [code * 127 * 32, -code * 127 * 32]


def test_parts_may_differ_in_type_and_need_not_fill_a_tile(backend):
    shapes = ("Q8_0", 33), ("Q8_0", 1), ("F16", 20), ("Q4_K", 64)
    parts = [random_weights(kind, rows, 256) for kind, rows in shapes]
    assert_conforms(backend, product(*parts), whole_numbers(3, 256), tolerance=tolerance(backend))


def test_float_columns_need_not_fill_a_step_and_a_residual_is_added(backend):
    def declare(backend):
        matrix = backend.matrix(random_weights("F32", 50, 37))
        return lambda ops, x, residual: [ops.linear(x, matrix, residual)]

    assert_conforms(backend, declare, normal(4, 37), normal(4, 50), tolerance=tolerance(backend))


def test_one_rows_infinity_reaches_no_other(backend):
    x = normal(4, 256)
    multiply = compiled(backend, product(random_weights("Q4_K", 32, 256)), x)
    [clean] = multiply(x)
    x[1, 7], x[2, 9] = np.inf, np.nan
    assert_same_bits(multiply(x)[0][::3], clean[::3])
