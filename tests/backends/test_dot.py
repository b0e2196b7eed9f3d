"""The CPU paths' integer sums at their limits, and bands of every thickness."""

import numpy as np
import pytest

from forerun.weights.quant import TYPES
from forerun.weights.stored import StoredTensor
from tests.support.ops import assert_same_bits, compiled, normal, random_weights, run


@pytest.fixture
def cpu(backend):
    if backend.name != "cpu":
        pytest.skip("only the CPU multiplies integers in bands")
    return backend


def product(weights):
    def declare(backend):
        matrix = backend.matrix(weights)
        return lambda ops, x: ops.linears(x, matrix)

    return declare


@pytest.mark.parametrize("rows", [1, 2, 11])
@pytest.mark.parametrize(
    ("kind", "codes"),
    [
        ("Q4_0", slice(2, None)),
        ("Q5_0", slice(2, None)),
        ("Q5_1", slice(4, None)),
        ("Q8_0", slice(2, None)),
        ("Q3_K", slice(96)),
        ("Q4_K", slice(16, None)),
        ("Q5_K", slice(16, None)),
        ("Q6_K", slice(192)),
    ],
)
def test_the_least_and_greatest_codes_do_not_overflow(cpu, kind, codes, rows):
    blocks = random_weights(kind, 2, 256).read(0, 2).reshape(2, -1, TYPES[kind].block_bytes).copy()
    blocks[0, :, codes], blocks[1, :, codes] = (0x80, 0x7F) if kind == "Q8_0" else (0, 0xFF)
    weights = StoredTensor.from_bytes("w", kind, (2, 256), blocks)
    signs = np.float32([[1, 1, 1, 1], [-1, -1, -1, -1], [1, 1, -1, -1], [1, -1, 1, -1]])
    x, exact = np.tile(127 * signs, (3, 64))[:rows], np.float64(weights.floats())
    error = np.abs(run(cpu, product(weights), x)[0] - x @ exact.T)
    assert (error <= 2e-6 * np.abs(x) @ np.abs(exact).T).all()


@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_K", "Q6_K"])
def test_a_row_has_the_same_bits_in_any_band(cpu, kind):
    x = normal(150, 512)
    multiply = compiled(cpu, product(random_weights(kind, 77, 512)), x)
    alone = np.concatenate([multiply(row[None])[0] for row in x])
    for count in (*range(18, 26), 32, 33, 49, 63, 64, 65, 71, 128, 150):
        assert_same_bits(multiply(x[:count])[0], alone[:count])
