"""The extra weight types and the experts' ops, against `gguf`'s dequantizer and the reference backend."""

from dataclasses import replace

import numpy as np
import pytest

from forerun.contracts.ops import Activation, Affine, Choice, Routing
from forerun.weights.quant import EXTRA_TYPES
from forerun.weights.stored import StoredTensor
from tests.support.extras import need
from tests.support.ops import (
    REFERENCE,
    assert_conforms,
    assert_same_bits,
    compiled,
    in_halves,
    ints,
    normal,
    random_weights,
    run,
    tolerance,
)

RELATIVES = ("IQ2_S", "IQ3_S", "TQ2_0")
"""Each unpacks to the same shapes as another, and so gets the same CPU kernel but for its codebook."""


@pytest.mark.parametrize("kind", EXTRA_TYPES)
def test_products_of_the_extra_types(backend, kind):
    if kind in RELATIVES and backend.name == "cpu":
        pytest.skip("a relative's kernel")
    need(backend, kind, every_path=kind == "IQ2_XXS")
    weights = random_weights(kind, 45, 512)
    x = np.random.default_rng(0).integers(-127, 128, (19, 512)).astype(np.float32)
    x[:, 5::32] = 127  # so that rounding to int8 loses nothing

    def declare(backend):
        matrix = backend.matrix(weights)
        return lambda ops, x: ops.linears(x, matrix)

    multiply = compiled(backend, declare, x)
    [whole], exact = multiply(x), np.float64(weights.floats())
    slack = tolerance(backend) if in_halves(backend) else 2e-6
    assert (np.abs(whole - x @ exact.T) <= slack * (np.abs(x) @ np.abs(exact).T)).all()
    for count in range(11):
        assert_same_bits(multiply(x[3 : 3 + count])[0], whole[3 : 3 + count])


@pytest.mark.parametrize("kind", EXTRA_TYPES)
def test_embedding_rows_of_the_extra_types(backend, kind):
    if kind not in ("IQ2_XXS", "IQ3_S") and backend.name == "cpu":
        pytest.skip("slow to compile, and unpacked as for a product")
    need(backend, kind)
    weights, ids = random_weights(kind, 40, 512), ints([39, 0, 16])

    def declare(backend):
        table = backend.matrix(weights)
        return lambda ops, ids: [ops.embed(table, ids)]

    np.testing.assert_allclose(run(backend, declare, ids)[0], weights.floats()[ids], 1e-6)


def router(routing, bias=None):
    def declare(backend):
        offsets = None if bias is None else backend.constant(bias)
        return lambda ops, logits, *fixed: ops.route(logits, routing, offsets, *fixed)

    return declare


@pytest.mark.parametrize("experts", [3, 16, 37, 256])
def test_routing(backend, experts):
    need(backend)
    logits = 3 * normal(9, experts)
    logits[1], logits[2], logits[3] = 0.5, np.round(logits[2]), logits[3] - 40  # ties, and the sum's floor
    scored = Routing(3, "sqrtsoftplus", scale=1.5)
    for declare in router(Routing(3)), router(Routing(2, normalised=False)), router(scored, normal(experts)):
        assert_conforms(backend, declare, logits)
    assert_conforms(backend, router(Routing(3, "sigmoid", scale=1.8), normal(experts)), logits)
    assert_conforms(backend, router(scored), logits, ints([[2, 0, 2]] * 9))
    assert run(backend, router(Routing(3)), logits)[0][1].tolist() == [0, 1, 2]


def test_broken_logits_still_choose_real_experts(backend):
    need(backend)
    logits = np.float32([[np.nan] * 5, [np.inf] * 5, [-np.inf] * 5, [0, np.nan, np.inf, 1, 2]])
    for scores in "softmax", "sqrtsoftplus", "sigmoid":
        chosen, _ = run(backend, router(Routing(5, scores)), logits)
        assert (np.sort(chosen) == np.arange(5)).all()


@pytest.mark.parametrize(
    ("kinds", "width", "hidden", "limit", "slack"),
    [
        (("F32", "F32", "F32"), 37, 50, 0, 1e-5),
        (("F32", "F32", "F32"), 32, 32, 1.5, 1e-5),
        (("IQ2_XXS", "MXFP4", "Q2_K"), 256, 256, 0, 0.03),
    ],
)
def test_experts_are_right_and_have_the_same_bits_in_any_company(backend, kinds, width, hidden, limit, slack):
    need(backend, *kinds)
    shapes = (hidden, width), (hidden, width), (width, hidden)
    stacks = [
        replace(random_weights(kind, 5 * rows, columns, seed), shape=(5, rows, columns))
        for seed, (kind, (rows, columns)) in enumerate(zip(kinds, shapes, strict=True))
    ]

    def declare(backend):
        bank = backend.bank(*stacks)
        return lambda ops, x, *choice: [ops.experts(x, bank, Choice(*choice), Activation(limit=limit))]

    chosen = np.random.default_rng(0).choice(
        [0, 1, 1, 1, 3, 4], (23, 3)
    )  # one is idle, one has several bands
    inputs = normal(23, width), ints(chosen), normal(23, 3)
    assert_conforms(
        backend, declare, *inputs, tolerance=max(slack, 4 * tolerance(backend) * in_halves(backend))
    )
    apply = compiled(backend, declare, *inputs)
    [whole] = apply(*inputs)
    for count in 0, 1, 2, 5, 13:
        assert_same_bits(apply(*(part[4 : 4 + count] for part in inputs))[0], whole[4 : 4 + count])


def test_each_experts_scales_and_biases(backend):
    need(backend)
    shapes = (5, 40, 24), (5, 40, 24), (5, 24, 40)
    stacks = [
        StoredTensor.from_floats("", normal(*shape, seed=seed) / 5) for seed, shape in enumerate(shapes)
    ]
    scales = [normal(5, 1, seed=seed) for seed in range(3)]
    biases = [normal(*shape[:2], seed=seed) for seed, shape in enumerate(shapes)]
    activation = Activation(slope=1.702, shift=1, limit=2)

    def declare(backend):
        bank = backend.bank(*stacks)
        affines = [Affine(*map(backend.constant, pair)) for pair in zip(scales, biases, strict=True)]
        return lambda ops, x, *choice: [ops.experts(x, bank, Choice(*choice), activation, affines)]

    inputs = x, chosen, shares = normal(7, 24), ints(np.random.default_rng(0).choice(5, (7, 3))), normal(7, 3)

    def product(part, x):
        plain = np.einsum("ruoi,rui->ruo", stacks[part].floats()[chosen], x)
        return plain * scales[part][chosen] + biases[part][chosen]

    gate, up = np.minimum(product(0, x[:, None]), 2), np.clip(product(1, x[:, None]), -2, 2)
    expected = (shares[..., None] * product(2, gate / (1 + np.exp(-1.702 * gate)) * (up + 1))).sum(axis=1)
    apply = compiled(backend, declare, *inputs)
    [whole] = apply(*inputs)
    np.testing.assert_allclose(whole, expected, 0, 4 * tolerance(backend) * np.abs(expected).max())
    for count in 0, 1, 4:
        assert_same_bits(apply(*(part[2 : 2 + count] for part in inputs))[0], whole[2 : 2 + count])


def test_picked_columns_and_a_scaled_stream(backend):
    need(backend)
    columns, factors, x, y = ints([20, 0, 0, 7, 3]), normal(21), normal(4, 21), normal(4, 21, seed=1)

    def declare(backend):
        wanted, scale = backend.constant(columns), backend.constant(factors)

        def step(ops, x, y):
            stream = ops.residual(x, y, scale)
            return ops.pick(stream, wanted), stream

        return step

    picked, stream = run(backend, declare, x, y)
    np.testing.assert_allclose(stream, (x + y) * factors, 1e-6)
    np.testing.assert_array_equal(picked, stream[:, columns])


def test_mix_and_clip(backend):
    need(backend)

    def declare(backend):
        mean = backend.constant(np.full(3, 1 / 3, np.float32))
        return lambda ops, x, weights: [
            ops.mix(x, weights, 3),
            ops.mix(x, mean, 3),
            ops.clip(x, -np.inf, 0.5),
        ]

    x, weights = normal(4, 3 * 21), normal(4, 2 * 3)
    assert_conforms(backend, declare, x, weights)
    expected = weights.reshape(4, 2, 3) @ x.reshape(4, 3, 21)
    np.testing.assert_allclose(run(REFERENCE, declare, x, weights)[0], expected.reshape(4, -1), atol=1e-6)
