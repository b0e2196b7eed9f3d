"""A step of one row has other launches than a wider one, and must give the same bits."""

from contextlib import closing
from dataclasses import replace

import pytest

from forerun.contracts.ops import Routing
from forerun.models import read_architecture
from forerun.weights.source import open_checkpoint
from tests.support.engines import new_backend, random_tokens
from tests.support.logits import model_logits
from tests.support.ops import (
    assert_conforms,
    assert_same_bits,
    compiled,
    normal,
    random_weights,
    tolerance,
)
from tools import synthetic_gguf

pytestmark = pytest.mark.gpu


@pytest.fixture
def backend():
    with closing(new_backend("gpu")) as backend:
        yield backend


def assert_conforms_and_each_row_is_as_alone(backend, declare, *inputs):
    assert_conforms(backend, declare, *inputs, tolerance=4 * tolerance(backend))
    step = compiled(backend, declare, *inputs)
    for alone, whole in zip(step(*(x[1:2] for x in inputs)), step(*inputs), strict=True):
        assert_same_bits(alone, whole[1:2])


@pytest.mark.parametrize(
    ("kind", "width"),
    [
        pytest.param("F16", 1100, marks=pytest.mark.interpreted),
        *((kind, 1280) for kind in ("Q8_0", "Q4_K", "Q6_K", "Q3_K", "IQ2_XXS", "IQ4_XS", "MXFP4")),
    ],
)
def test_a_norm_that_is_divided_by_after_its_product_and_a_residual_that_is_kept(backend, kind, width):
    def declare(backend):
        matrix, weight = backend.matrix(random_weights(kind, 40, width)), backend.constant(normal(width))

        def step(ops, x, branch):
            stream = ops.residual(x, branch)
            return [ops.linear(ops.rms_norm(stream, weight, 1e-5), matrix), stream]

        return step

    x = normal(2, width)
    x[:, 700] = 3e5  # beyond F16, in only one segment
    assert_conforms_and_each_row_is_as_alone(backend, declare, x, normal(2, width, seed=1))


def test_routed_and_shared_experts(backend):
    stacks = [
        replace(random_weights("Q4_K", 16 * rows, columns, seed), shape=(16, rows, columns))
        for seed, (rows, columns) in enumerate([(512, 1280), (512, 1280), (1280, 512)])
    ]

    def declare(backend):
        bank, weight = backend.bank(*stacks), backend.constant(normal(1280))
        inputs = backend.matrix(*(random_weights("Q6_K", 512, 1280, seed) for seed in range(2)))
        down = backend.matrix(random_weights("Q8_0", 1280, 512))

        def step(ops, x, logits):
            x = ops.rms_norm(x, weight, 1e-5)
            gate, up = ops.linears(x, inputs)
            routed = ops.experts(x, bank, ops.route(logits, Routing(3)))
            return [routed, ops.linear(ops.glu(gate, up), down)]

        return step

    assert_conforms_and_each_row_is_as_alone(backend, declare, normal(3, 1280), normal(3, 16))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("smollm2-360m", {"layers": 2}),
        ("35b-a3b", {"layers": 4, "experts": 16}),
        ("v4-flash", {"layers": 4, "experts": 8}),
        ("gemma4-26b-a4b-cut", {"experts": 16}),
        ("gpt-oss-20b-cut", {"layers": 2, "experts": 8}),
    ],
)
def test_layers_of_real_widths(backend, tmp_path, name, changes):
    if "interpreter" in backend.describe():
        pytest.skip("needs a card")
    shape = synthetic_gguf.SHAPES[name]._replace(vocabulary=512, **changes)
    synthetic_gguf.write(shape, tmp_path / "model.gguf")
    model = read_architecture(open_checkpoint(tmp_path / "model.gguf")).build(backend, 320)
    backend.load()
    tokens = random_tokens(150)
    assert_same_bits(model_logits(backend, model, tokens, 1), model_logits(backend, model, tokens, 150))
