"""The small ops against the reference backend, at widths that do and do not fill vectors."""

import numpy as np
import pytest
from scipy import special

from forerun.contracts.ops import GELU_TANH, Activation
from tests.support.ops import assert_conforms, assert_same_bits, compiled, ints, normal, run

WIDTHS = [1, 18, 64, 200]


@pytest.mark.parametrize("width", WIDTHS)
def test_add_concat_and_swiglu(backend, width):
    def declare(backend):
        bias = backend.constant(normal(width))
        return lambda ops, x, y: [ops.add(x, y), ops.add(x, bias), ops.concat([x, y, x]), ops.glu(x, y)]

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
    assert_conforms(backend, lambda _: lambda ops, x, y: [ops.glu(x, y)], gates, normal(1, 6))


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
        return lambda ops, x: [ops.glu(ops.rms_norm(x, weight, 1e-5), x)]

    x = normal(20, 100)
    step = compiled(backend, declare, x)
    assert_same_bits(np.concatenate([step(row[None])[0] for row in x]), step(x)[0])


@pytest.mark.parametrize("width", [18, 200])
def test_activations_are_their_published_formulas(backend, width):
    x, y = 3 * normal(3, width), 3 * normal(3, width, seed=1)
    clamped = Activation(slope=1.702, shift=1, limit=4)  # gpt-oss's

    def step(ops, x, y):
        return ops.glu(x, y, GELU_TANH), ops.glu(x, y, clamped), ops.gelu(x)

    gate = np.minimum(x, 4)
    expected = (
        x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) * y,
        gate * special.expit(1.702 * gate) * (np.clip(y, -4, 4) + 1),
        x * special.ndtr(x),
    )
    np.testing.assert_allclose(run(backend, lambda _: step, x, y), expected, 1e-5, 1e-5)


@pytest.mark.parametrize("width", [18, 200])
def test_a_layer_norm_of_a_scaled_residual(backend, width):
    x, y, weight = normal(3, width) + 2, normal(3, width, seed=1), normal(width)

    def declare(backend):
        constant = backend.constant(weight)

        def step(ops, x, y):
            stream = ops.residual(x, ops.scale(ops.rms_norm(y, constant, 1e-6), 0.3))
            return ops.rms_norm(ops.center(stream), constant, 1e-6), stream

        return step

    stream = x + 0.3 * y / np.sqrt(np.mean(y * y, axis=1, keepdims=True)) * weight
    normed = (stream - stream.mean(axis=1, keepdims=True)) / stream.std(axis=1, keepdims=True) * weight
    np.testing.assert_allclose(run(backend, declare, x, y), [normed, stream], 1e-4, 1e-5)


def test_programs_share_a_buffer_on_the_device(backend):
    buffer, x, rows = backend.buffer(6, 40), normal(3, 40), ints([2, 0, 1])

    def move(ops, sources, targets):
        doubled = ops.scale(ops.gather(buffer, sources), 2)
        ops.scatter(buffer, doubled, ops.take(targets, sources))
        return [doubled]

    def write(ops, x):
        ops.scatter(buffer, x)
        return [ops.scale(x, 1)]

    run(backend, lambda _: write, x)
    run(backend, lambda _: move, rows[:2], ints([0, 3, 5]))
    [held] = run(backend, lambda _: lambda ops, rows: [ops.gather(buffer, rows)], ints(range(6)))
    np.testing.assert_array_equal(held, [2 * x[0], x[1], x[2], 0 * x[0], 0 * x[0], 2 * x[2]])
