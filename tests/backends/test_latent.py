"""DeepSeek-V4's ops against the reference backend, and its roundings against torch and SciPy."""

import numpy as np
import pytest

from forerun.contracts.batch import Rows, Run
from forerun.contracts.latent import LatentKV
from forerun.contracts.state import Pooled, Recurrence, Ring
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


def halves(*shape, seed=0):
    """Values that a cache holds exactly."""
    return normal(*shape, seed=seed).astype(np.float16).astype(np.float32)


def feed(backend, spec, step, inputs, chunk):
    """One sequence, on pages out of order. Each chunk leaves its state behind, and has 5 wrong drafts."""
    length, pages = len(inputs[0]), len(inputs[0]) // 64 + 2
    state, table = backend.state(spec, pages, Recurrence(2, 1, 15)), ints([range(pages)[::-1]])

    def arguments(start):
        sure, turn = min(chunk, length - start), start // chunk
        cells = ints(range(start, start + sure + 5))
        runs = ints([Run(0, sure + 5, sure, 1 - turn % 2 if turn else -1, turn % 2, 0, 0)])
        rows = Rows(cells, cells, 0 * cells, cells, cells + 1, table, runs)
        return rows, *(np.vstack([x[start : start + sure], 9 + x[:5]]) for x in inputs)

    program = compiled(backend, lambda backend: step(backend, state.caches), *arguments(0))
    steps = [[result[:-5] for result in program(*arguments(start))] for start in range(0, length, chunk)]
    return [np.concatenate(parts) for parts in zip(*steps, strict=True)]


def check(backend, spec, step, *inputs, tolerance=1e-5):
    """Against the reference, and bit for bit however the rows are cut into steps."""
    actual = feed(backend, spec, step, inputs, 150)
    for ours, expected in zip(actual, feed(REFERENCE, spec, step, inputs, 150), strict=True):
        np.testing.assert_allclose(ours, expected, 0, tolerance * np.abs(expected).max(), strict=True)
    for ours, other in zip(actual, feed(backend, spec, step, inputs, 3), strict=True):
        assert_same_bits(other, ours)
    return actual


@pytest.mark.parametrize(("ratio", "groups"), [(4, 2), (128, 1), (3, 1)])
def test_pooling(backend, ratio, groups):
    need(backend)
    width = 2 * groups * 21
    [pooled] = check(
        backend,
        (Ring(width, groups * ratio, exact=True),),
        lambda _, caches: lambda ops, rows, x: [ops.pool(x, caches[0], rows, ratio)],
        3 * normal(270, width),
    )
    assert np.flatnonzero(pooled.any(axis=1)).tolist() == [*range(ratio - 1, 270, ratio)]


@pytest.mark.parametrize(
    ("heads", "width", "ratio", "reach"), [(19, 40, 4, 0), (2, 16, 128, 0), (3, 64, 1, 9)]
)
def test_attention(backend, heads, width, ratio, reach):
    need(backend)

    def step(backend, caches):
        sinks = backend.constant(2 * normal(heads))

        def attend(ops, rows, queries, latest, far):
            ops.store_pooled(caches[1], far, rows)
            latent_kv = LatentKV(pooled=caches[1]) if reach else LatentKV(latest, caches[0], caches[1])
            return [ops.latent_attention(queries, sinks, latent_kv, rows, 0.3)]

        return attend

    spec = Ring(width, 20), Pooled(width, ratio, reach)
    queries = (halves if in_halves(backend) else normal)(270, heads * width)
    inputs = queries, halves(270, width), halves(270, width, seed=1)
    check(backend, spec, step, *inputs, tolerance=tolerance(backend))


def test_selection_with_ties(backend):
    """Small whole numbers make every score exact, and many of them equal."""
    need(backend)

    def step(backend, caches):
        sinks = backend.constant(normal(18))

        def attend(ops, rows, queries, weights, keys):
            ops.store_pooled(caches[0], keys, rows)
            chosen = ops.select(queries, weights, caches[0], rows, 21)
            return [
                chosen,
                ops.latent_attention(queries, sinks, LatentKV(pooled=caches[0], chosen=chosen), rows, 0.2),
            ]

        return attend

    inputs = (np.round(normal(300, width) * 0.6) for width in (18 * 8, 18, 8))
    chosen, _ = check(backend, (Pooled(8, 1),), step, *inputs, tolerance=tolerance(backend))
    assert chosen[2].tolist() == [0, 1, 2] + [-1] * 18 and chosen.max() > 256


@pytest.mark.parametrize("streams", [1, 4, 16])
def test_hyper_gates(backend, streams):
    need(backend)
    logits = 4 * normal(5, (2 + streams) * streams)
    assert_conforms(backend, lambda _: lambda ops, x: ops.hyper_gates(x, streams, 20, 1e-6), logits)


def test_pairs_turn_and_turn_back_and_blocks_multiply(backend):
    need(backend)

    def declare(backend):
        matrices = [backend.matrix(random_weights("F32", 11, 21, seed)) for seed in range(2)]
        return lambda ops, x, cos_sin: [
            *(ops.rope_pairs(x, cos_sin, 14, backwards) for backwards in (False, True)),
            ops.block_linear(x, matrices),
        ]

    assert_conforms(backend, declare, normal(3, 42), normal(3, 6), tolerance=tolerance(backend))


def test_roundings_are_fp8_and_fp4(backend):
    import torch
    from scipy.linalg import hadamard

    need(backend)
    x = normal(6, 256) * np.float32([[1], [1e-7], [300], [1], [0], [1]])
    x[3] = np.round(x[3] * 16) * 2.0 ** np.random.default_rng(0).integers(-16, 0, 256)  # ties, and subnormals
    x[5] = (np.round(x[5] * 8).reshape(-1, 64) @ hadamard(64)).ravel() / 8  # ties after the transform

    def declare(_):
        return lambda ops, x: [ops.round_fp8(x, 192), ops.round_fp4(x, 64)]

    def scales(blocks, largest, floor):
        return 2 ** np.ceil(np.log2(np.maximum(np.abs(blocks).max(axis=2, keepdims=True), floor) / largest))

    blocks = np.float64(x[:, :192]).reshape(6, -1, 64)
    scale = scales(blocks, 448, 1e-4)
    fp8 = torch.tensor(blocks / scale).float().to(torch.float8_e4m3fn).float().numpy() * scale
    blocks = (np.float64(x).reshape(-1, 64) @ hadamard(64) / 8).reshape(6, -1, 32)
    scale, levels = scales(blocks, 6, 1e-30), np.array([0, 1, 2, 4, 0.5, 1.5, 3, 6])  # the even ones first
    fp4 = levels[np.abs(np.abs(blocks / scale)[..., None] - levels).argmin(axis=-1)] * np.sign(blocks) * scale
    for each in REFERENCE, backend:
        first, second = run(each, declare, x)
        np.testing.assert_array_equal(first, np.hstack([fp8.reshape(6, -1), x[:, 192:]]))
        np.testing.assert_array_equal(second, fp4.reshape(6, -1))
