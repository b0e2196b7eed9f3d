"""The small ops against the reference backend, at widths that do and do not fill vectors."""

import numpy as np
import pytest

from tests.support.ops import assert_conforms, assert_same_bits, compiled, ints, normal

WIDTHS = [1, 18, 64, 200]


@pytest.mark.parametrize("width", WIDTHS)
def test_add_concat_and_swiglu(backend, width):
    def declare(backend):
        bias = backend.constant(normal(width))
        return lambda ops, x, y: [ops.add(x, y), ops.add(x, bias), ops.concat([x, y, x]), ops.swiglu(x, y)]

    assert_conforms(backend, declare, 4 * normal(5, width), normal(5, width, seed=1))


@pytest.mark.parametrize("width", WIDTHS)
def test_multiply_sigmoid_and_tanh(backend, width):
    def declare(backend):
        factor = backend.constant(normal(width))
        return lambda ops, x, y: [ops.multiply(x, y), ops.multiply(x, factor), ops.sigmoid(x), ops.tanh(x)]

    x = normal(5, width) * np.float32([[1], [0], [5], [-50], [1000]])
    assert_conforms(backend, declare, x, normal(5, width, seed=1))


def test_swiglu_of_extreme_gates(backend):
    gates = np.float32([[-1e30, -100, -20, 0, 20, 100]])
    assert_conforms(backend, lambda _: lambda ops, x, y: [ops.swiglu(x, y)], gates, normal(1, 6))


@pytest.mark.parametrize("heads", [1, 3])
@pytest.mark.parametrize("width", WIDTHS)
def test_rms_norm(backend, width, heads):
    def declare(backend):
        weight = backend.constant(normal(width))
        return lambda ops, x: [ops.rms_norm(x, weight, 1e-5)]

    assert_conforms(backend, declare, normal(3, heads * width) * np.float32([[1], [0], [1e-3]]))


@pytest.mark.parametrize(("head_dim", "turned"), [(2, 2), (24, 24), (64, 64), (80, 20), (256, 64)])
def test_rope(backend, head_dim, turned):
    def declare(_):
        return lambda ops, x, cos_sin: [ops.rope(x, cos_sin, head_dim)]

    assert_conforms(backend, declare, normal(3, 3 * head_dim), normal(3, turned))


def test_take_reads_constants_integers_and_rows_just_computed(backend):
    def declare(backend):
        table = backend.constant(normal(9, 20))

        def step(ops, x, order):
            taken = ops.take(table, order)
            return taken, ops.take(order, order), ops.take(ops.add(taken, taken), order), ops.take(x, order)

        return step

    assert_conforms(backend, declare, normal(7, 33), ints([4, 0, 0, 3, 1]), tolerance=0)


def test_a_row_has_the_same_bits_alone(backend):
    def declare(backend):
        weight = backend.constant(normal(25))
        return lambda ops, x: [ops.swiglu(ops.rms_norm(x, weight, 1e-5), x)]

    x = normal(20, 100)
    step = compiled(backend, declare, x)
    assert_same_bits(np.concatenate([step(row[None])[0] for row in x]), step(x)[0])
