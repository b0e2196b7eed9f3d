"""The card computes the CPU's experts with the CPU's bits, so the CPU backend is the reference here."""

import re
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from forerun.backends.cpu import isa
from forerun.contracts.ops import Activation
from forerun.weights.quant import TYPES
from forerun.weights.stored import StoredTensor
from tests.support.engines import random_tokens
from tests.support.logits import model_logits
from tests.support.ops import assert_same_bits, ints, normal, random_weights
from tests.support.split import converted

pytest.importorskip("triton")

from forerun.backends.gpu.offload import policy
from tests.support.offload import INTERPRETING, offloaded, offloaded_model

pytestmark = pytest.mark.skipif(
    isa.choose(None).portable, reason="the portable path has no fused multiply-add"
)

QUANTIZED = [kind for kind, layout in TYPES.items() if layout.unpack]
FEED_FORWARD = re.compile(r"ffn_(gate|up|down)(_exps)?\.weight")
EVERY_TIME = ("Q4_K",)


def stacks(kinds, experts, width, hidden, seed=0):
    def stack(number, rows, columns):
        flat = random_weights(kinds[number], max(experts, 1) * rows, columns, 3 * seed + number)
        shape = (experts, rows, columns) if experts else (rows, columns)
        return StoredTensor.from_bytes(f"{seed}.{number}", flat.kind, shape, flat.read(0, flat.rows))

    return stack(0, hidden, width), stack(1, hidden, width), stack(2, width, hidden)


def choices(rows, experts, used, seed=0):
    random = np.random.default_rng(seed)
    chosen = ints([random.permutation(experts)[:used] for _ in range(rows)])
    return chosen, random.random((rows, used), np.float32)


def assert_all_agree(pair, x, choice):
    expected, (shared, misses) = pair.on_cpu(x, *choice), pair.shared(x, *choice)
    assert np.isfinite(expected).all() and np.all(expected)
    for results in shared, pair.streamed(x, *choice):
        assert_same_bits(np.array(results), np.array(expected))
    return np.array(misses)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.interpreted] * (kind in EVERY_TIME)) for kind in QUANTIZED]
)
def test_every_weight_type_gives_the_cpus_bits(kind):
    width = max(TYPES[kind].block, 96 // TYPES[kind].block * TYPES[kind].block)
    with offloaded([stacks((kind, kind, "Q8_0"), 2, width, 32)], 0.5) as pair:
        misses = assert_all_agree(pair, normal(1, width) / 20, choices(1, 2, 2))
    assert sorted(misses.ravel()) == [-1, 1]


@pytest.mark.gpu
@pytest.mark.parametrize("early", [True, pytest.param(False, marks=pytest.mark.interpreted)])
def test_layers_take_turns_in_the_room_for_streaming(early):
    layers = [stacks(("Q8_0", "Q4_0", "Q8_0"), 2, 32, 32), stacks(("Q8_0",) * 3, 2, 32, 32, 1)]
    with offloaded(layers, 0, early=early) as pair:
        x, choice = normal(3, 32), choices(3, 2, 1)
        assert_same_bits(np.array(pair.streamed(x, *choice)), np.array(pair.on_cpu(x, *choice)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "activation", [Activation(1.702, 0, 1, 7), Activation(1.6, 0.07), Activation(limit=2)]
)
def test_activations_scales_and_biases(activation):
    tables = [
        (normal(3, 1, seed=n) if n != 1 else None, normal(3, size, seed=n))
        for n, size in enumerate((64, 64, 96))
    ]
    with offloaded([stacks(("MXFP4",) * 3, 3, 96, 64)], 0.7, activation, tables) as pair:
        assert_all_agree(pair, normal(2, 96), choices(2, 3, 2))


@pytest.mark.gpu
def test_many_rows_and_several_blocks():
    layers = [stacks(("Q4_K", "Q4_K", down), 3, 512, 256, seed) for seed, down in enumerate(("Q6_K", "Q4_K"))]
    with offloaded(layers, 0.4) as pair:
        x = normal(150, 512) / 50
        x[3], x[4] = x[3] * 1e-36, x[4] * 1e4  # subnormal scales, and gates far from zero
        expected, choice = pair.on_cpu(x, *choices(150, 3, 2)), choices(150, 3, 2)
        assert_same_bits(np.array(pair.streamed(x, *choice)), np.array(expected))
        assert_same_bits(
            np.array(pair.shared(x[:6], *(each[:6] for each in choice))[0]), np.array(expected)[:, :6]
        )


@pytest.mark.gpu
def test_a_dense_layer_streams_too():
    with offloaded([stacks(("Q4_K", "Q4_K", "Q5_0"), 0, 256, 96, seed) for seed in range(2)], 0) as pair:
        x = normal(70, 256) / 20
        assert_same_bits(np.array(pair.streamed(x)), np.array(pair.on_cpu(x)))


@pytest.mark.gpu
@pytest.mark.interpreted
def test_busy_experts_move_in_and_no_result_changes_on_the_way():
    with offloaded([stacks(("Q8_0",) * 3, 4, 32, 32)], 0.25, early=False) as pair:
        x, choice = normal(4, 32), (ints([[3]] * 4), np.ones((4, 1), np.float32))
        expected, seen = pair.on_cpu(x, *choice), []
        while len(seen) < 2 * policy.CALM_STEPS and (not seen or seen[-1] != [3]):
            results, _ = pair.shared(x, *choice)
            assert_same_bits(results[0], expected[0])
            pair.cache.tend()
            seen.append(np.flatnonzero(pair.cache.cached).tolist())
        results, misses = pair.shared(x, *choice)
        assert_same_bits(results[0], expected[0])
    assert seen[0] == [0] and [] in seen and seen[-1] == [3]
    assert (misses[0] == -1).all()


@given(
    st.lists(st.tuples(st.sampled_from([64, 96, 640]), st.integers(2, 9)), min_size=1), st.integers(0, 9999)
)
def test_pools_hold_every_expert_once_and_fit_their_room(layers, room):
    sizes, counts = zip(*layers, strict=True)
    pools = policy.pools_for(sizes, counts, room)
    assert sorted(np.concatenate([pool.experts for pool in pools])) == [*range(sum(counts))]
    taken = sum(pool.slots * pool.nbytes for pool in pools)
    assert min(room, np.dot(sizes, counts)) - sum(set(sizes)) < taken <= room


def follow(popularity, cached, draws):
    """The share of each round's choices that missed, and the number of swaps."""
    missed, moved = [], 0
    for uses in draws:
        missed.append(uses[~cached].sum() / uses.sum())
        popularity.add(uses)
        arriving, leaving = popularity.swaps(cached, 1 << 20)
        assert not cached[arriving].any() and cached[leaving].all()
        cached[arriving], cached[leaving], moved = True, False, moved + len(arriving)
    return missed, moved


def test_the_cache_follows_a_change_of_subject_and_rests_when_choices_are_even():
    random, pools = np.random.default_rng(0), policy.pools_for([64] * 4, [64] * 4, 64 * 64)
    popularity, cached = policy.Popularity(pools, 256), np.isin(np.arange(256), pools[0].experts[:64])
    for _ in range(2):
        odds = random.permutation(1 / np.arange(1, 257))
        odds /= odds.sum()
        missed, _ = follow(popularity, cached, random.multinomial(256, odds, 80))
        least = 1 - np.sort(odds)[-64:].sum()
        assert missed[0] > 2 * least and np.mean(missed[-20:]) < 1.2 * least
    follow(popularity, cached, random.multinomial(256, np.ones(256) / 256, 100))
    missed, moved = follow(popularity, cached, random.multinomial(256, np.ones(256) / 256, 100))
    assert moved < 0.02 * 256 * sum(missed)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["granitemoe", "gpt-oss", "qwen35moe", "granite"])
def test_a_split_models_logits_depend_neither_on_the_cache_nor_on_streaming(family):
    architecture, tokens = converted(family), random_tokens(5 if INTERPRETING else 40, vocabulary=200)
    rounded = {
        name: x.quantized("Q8_0") for name, x in architecture.weights.items() if FEED_FORWARD.search(name)
    }
    architecture = replace(architecture, weights=architecture.weights | rounded)

    def logits(share, chunk):
        backend, model = offloaded_model(architecture, share)
        with closing(backend):
            if share:
                assert (family != "granite") == (0 < backend.experts[0].cache.cached.mean() <= share)
            return model_logits(backend, model, tokens, chunk=chunk)

    expected = logits(None, 8)
    for share, chunk in (0.5, 1), (0.5, 4), (1, 2):
        assert_same_bits(logits(share, chunk), expected)
