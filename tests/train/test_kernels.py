"""Each of training's kernels against the plain function that it stands in for, gradients included."""

import numpy as np
import pytest
import torch

from forerun.contracts.batch import Delta
from forerun.contracts.ops import GELU_TANH, SILU, Activation
from forerun.contracts.state import Recurrent
from forerun.train import layers, loss, network, writer
from forerun.train.teacher import deltanet, experts, ops
from tests.support.ops import random_weights

kernels = pytest.importorskip("forerun.train.kernels")

pytestmark = [pytest.mark.gpu, pytest.mark.interpreted, pytest.mark.usefixtures("card")]
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
NARROW = layers.product_dtype(DEVICE)
TOLERANCE = 2e-2 if DEVICE.type == "cuda" else 1e-4


def rows(*shape):
    return torch.randn(shape, device=DEVICE).to(NARROW).requires_grad_()


def floats(*shape):
    return torch.randn(shape, device=DEVICE)


def integers(values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def assert_near(actual, expected, tolerance=TOLERANCE):
    assert actual.shape == expected.shape
    assert (actual.float() - expected.float()).abs().max() <= tolerance * expected.float().abs().max()


def assert_stands_in(function, *arguments, wrt=()):
    widened = [
        each.float() if isinstance(each, torch.Tensor) and each.dtype == NARROW else each
        for each in arguments
    ]
    actual, expected = getattr(kernels, function.__name__)(*arguments), function.__wrapped__(*widened)
    assert_near(actual, expected)
    if wrt:
        given = floats(*expected.shape)
        gradients = (torch.autograd.grad((each * given).sum(), wrt) for each in (actual, expected))
        for pair in zip(*gradients, strict=True):
            assert_near(*pair)


@pytest.mark.parametrize("width", [24, 72])
def test_rms_norm(width):
    whole, weight = rows(70, 80), floats(width).requires_grad_()
    assert_stands_in(layers.rms_norm, whole[:, 8:], weight, 1e-3, wrt=(whole, weight))


@pytest.mark.parametrize("turned", [12, 24])
def test_rope(turned):
    whole = rows(3, 80)
    assert_stands_in(layers.rope, whole[:, 8:], floats(3, turned), 24, wrt=(whole,))


@pytest.mark.parametrize("activation", [SILU, GELU_TANH, Activation(slope=1.7, shift=1, limit=0.8)])
def test_glu(activation):
    whole = rows(5, 1200)
    assert_stands_in(layers.glu, *whole.chunk(2, 1), activation, wrt=() if activation.limit else (whole,))


def test_the_sum_of_experts_shares():
    assert_stands_in(experts.sum_shares, rows(6, 64)[:, :40], floats(2, 3))


def test_attention_over_a_context_and_a_block():
    """Anchors lie in two conversations, the first has no context, and the last share an opening."""
    anchors, starts = integers([0, 3, 40, 41, 69, 75, 76, 90, 98, 99]), integers([0] * 5 + [70] * 5)
    own = 100 + 7 * torch.arange(10, device=DEVICE)
    opening = layers.opening_span(integers([[0] * 10, [0] * 6 + [20] * 4]), 0 * starts)
    spans = (
        torch.stack([*opening, starts, anchors, own, own + 7]).repeat_interleave(7, 1).view(3, 2, -1).int()
    )
    q, k, v = rows(70, 4, 24), rows(170, 2, 24), rows(170, 2, 24)
    assert_stands_in(layers.attend_spans, q, k, v, spans, 0.3, wrt=(q, k, v))


def test_attention_with_a_window_sinks_and_a_cap():
    numbers = torch.arange(80, device=DEVICE)
    spans = torch.stack([(numbers - 5).clamp(min=0), numbers + 1]).int()[None]
    q, k, v = rows(80, 4, 16).split([2, 1, 1], 1)
    assert_stands_in(layers.attend_spans, q, k, v, spans, 1.0, floats(2), 2.0)


@pytest.mark.parametrize("unusual", [False, True])
def test_attention_for_the_newest_token(unusual):
    options = (20, floats(6), 2.0) if unusual else (0, None, 0)
    q, k, v = rows(3, 8, 24)[:, :6], rows(3, 90, 2, 24), rows(3, 90, 2, 24)
    assert_stands_in(ops.attend_newest, q, k, v, integers([0, 89, 30]), 0.3, *options)


@pytest.mark.parametrize("unusual", [False, True])
def test_attention_for_the_newest_token_goes_on_from_a_shared_opening(unusual):
    options = (0, floats(6), 2.0) if unusual else (0, None, 0)
    q, k, v = rows(3, 8, 24)[:, :6], rows(3, 9, 2, 24), rows(3, 9, 2, 24)
    span = layers.opening_span(integers([[0, 0, 70], [70, 0, 75]]), integers([2, 0, 0]))
    shared = layers.Shared(rows(75, 2, 24), rows(75, 2, 24), span[None])
    assert_stands_in(ops.attend_newest, q, k, v, integers([0, 8, 3]), 0.3, *options, shared)


def test_fp8_keeps_four_bits_of_each_value_whatever_its_rows_size():
    x = (rows(3, 80).detach() * integers([[1], [0], [4096]]))[:, 8:]
    (codes, scales), (plain, expected) = kernels.to_fp8(x), layers.to_fp8.__wrapped__(x)
    torch.testing.assert_close(scales, expected)
    for each in [codes, plain] if DEVICE.type == "cuda" else [plain]:  # the interpreter rounds wrongly
        assert ((each.float() * scales - x).abs() <= x.abs() / 16 + scales / 512).all()


def test_deltanets_convolution():
    cells = integers([[-1, -1, 0], [-1, 0, 1], [4, 2, 3]])
    assert_stands_in(deltanet.convolve_cells, rows(5, 48)[:, :40], cells, floats(3, 40))


@pytest.mark.parametrize("tiled", [False, True])
def test_the_delta_rule(tiled):
    spec, count = Recurrent(2, 4, 12, 20, 4, tiled), 5
    q, k = (torch.nn.functional.normalize(floats(count, 2, 12), dim=2).flatten(1).to(NARROW) for _ in "qk")
    inputs = Delta(q, k, rows(count, 80).detach(), floats(count, 4).sigmoid(), floats(count, 4).sigmoid())
    assert_stands_in(deltanet.delta_packed, integers([0, 1, 5]), inputs, spec)

    ours, positions = floats(count, 4, 20, 12), integers([3, 0, 1, 9, 0])
    theirs = ours.clone()
    read = kernels.delta_step(ours, inputs, spec, positions)
    assert_near(read, deltanet.delta_step.__wrapped__(theirs, inputs, spec, positions))
    assert_near(ours, theirs)


@pytest.mark.parametrize(("taps", "groups"), [(2, 9), (3, 12)])
def test_the_convolution_along_a_block(taps, groups):
    x, bases, extras = rows(21, 144), floats(taps, 144).requires_grad_(), rows(21, taps, groups)
    assert_stands_in(network.convolve_block, x, bases, extras, 7, wrt=(x, bases, extras))


def test_the_loss():
    logits, given = rows(6, 300), floats(6)
    rest = (
        2 * floats(4, 300),
        floats(300).relu(),
        integers([0, 0, 3, 1, 2, 3]),
        integers([5, 299, 0, 7, 7, 8]),
        0.6,
        0.3,
        0.2,
    )
    actual, expected = kernels.compare(logits, *rest), loss.compare.__wrapped__(logits, *rest)
    for pair in zip(actual, expected, strict=True):
        assert_near(*pair, 1e-4)
    assert_near(*(torch.autograd.grad(each[0] @ given, logits)[0] for each in (actual, expected)))


@pytest.mark.parametrize("draw", [kernels.draw, writer.draw.__wrapped__], ids=["kernel", "plain"])
def test_draws_follow_the_likely_tokens_probabilities(draw):
    count, logits = 60 if DEVICE.type == "cpu" else 4000, torch.full((5000,), -2.3, device=DEVICE)
    logits[[7, 4500]] = torch.tensor([0, 0.5 * np.log(3)], dtype=logits.dtype, device=DEVICE)
    drawn = draw(logits.expand(count, -1), 0.5 * (torch.arange(count, device=DEVICE) >= 4), -4.5).tolist()
    assert drawn[:4] == [4500] * 4
    assert set(drawn) == {7, 4500}
    assert drawn[4:].count(7) / (count - 4) == pytest.approx(0.25, abs=1.3 / count**0.5)


@pytest.mark.parametrize("kinds", [("Q4_K", "Q6_K"), ("Q8_0", "F16")])
def test_packed_weights_unpack_and_multiply_by_expert(kinds):
    from forerun.train.kernels.packed import load_packed

    columns = 256 if "Q4_K" in kinds else 288
    parts = [random_weights(kind, 3 * 8, columns) for kind in kinds]
    whole, by_expert = load_packed([(parts, 1), (parts, 3)], None)
    weights = [torch.tensor(part.floats(), device=DEVICE) for part in parts]
    unpacked = whole.unpack()
    for start, expected in zip(whole.starts, weights, strict=True):
        assert_near(unpacked[start : start + 24], expected, max(TOLERANCE, 2e-3))

    x, order, bounds = (
        rows(12, columns).detach(),
        torch.randperm(24, device=DEVICE),
        integers([0, 19, 19, 24]),
    )
    products = by_expert.by_expert(x, order, bounds)
    for start, stacked in zip(by_expert.starts, weights, strict=True):
        expected = experts._by_expert(x.float(), stacked.view(3, 8, -1), order, bounds)
        assert_near(products[:, start : start + 8], expected, max(TOLERANCE, 3e-3))
