"""The GPU backend on whole models with experts, DeepSeek-V4 among them, and on its ops at real sizes."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from forerun.backends.reference import ReferenceBackend
from forerun.contracts.batch import PAGE, Rows, Run
from forerun.contracts.latent import LatentKV
from forerun.contracts.ops import Choice, Routing
from forerun.contracts.sampling import Sampling
from forerun.contracts.state import Pooled, Recurrence, Ring
from forerun.drafters.dspark.drafter import BlockDrafter
from forerun.drafters.dspark.files import read_dspark
from forerun.engine import Engine
from forerun.models import read_architecture
from forerun.weights.source import open_checkpoint
from tests.support.converted import SPARSE
from tests.support.deepseek import deepseek_folder, support_file
from tests.support.engines import EVERYTHING, PLAIN, answer, new_backend, random_tokens
from tests.support.logits import model_logits
from tests.support.ops import (
    REFERENCE,
    assert_conforms,
    assert_same_bits,
    compiled,
    ints,
    normal,
    random_weights,
    run,
    tolerance,
)

pytestmark = pytest.mark.gpu


@pytest.fixture
def backend():
    with closing(new_backend("gpu")) as backend:
        yield backend


def tiny(name, folder, **changes):
    folder = deepseek_folder(folder) if name == "deepseek4" else SPARSE[name].folder(folder)
    architecture = read_architecture(open_checkpoint(folder, quant="none"))
    return replace(architecture, config=replace(architecture.config, **changes))


def built(backend, architecture):
    model = architecture.build(backend, 320)
    backend.load()
    return model


def row_errors(actual, expected):
    return np.abs(actual - expected).max(axis=1) / np.abs(expected).max(axis=1)


@pytest.mark.parametrize("name", [*SPARSE, "deepseek4"])
def test_logits_are_the_references_with_the_same_bits_in_any_chunks(backend, tmp_path, name):
    """F16 can tip a choice of experts or of groups, and then that row is quite different.

    A recurrent state hands that on. Qwen3.5's router has near ties, 2e-4 apart, from row 188 on.
    """
    architecture, tokens = tiny(name, tmp_path), random_tokens(270, seed=1)
    compared = 180 if name == "qwen35moe" else None
    model = built(backend, architecture)
    whole = model_logits(backend, model, tokens, 270)
    errors = row_errors(whole, model_logits(REFERENCE, built(REFERENCE, architecture), tokens))[:compared]
    print(f"median error {np.median(errors):.1e}, ninth decile {np.quantile(errors, 0.9):.1e}")
    assert np.median(errors) < 3e-3 and np.quantile(errors, 0.9) < 0.02
    for chunk in 1, 7, 50:
        assert_same_bits(model_logits(backend, model, tokens, chunk), whole)


@pytest.mark.interpreted
def test_two_layers_of_deepseek_v4_give_the_references_logits(backend, tmp_path):
    architecture, tokens = tiny("deepseek4", tmp_path), random_tokens(5)
    architecture = architecture.with_option("layers", architecture.config.layers[:2])
    ours, theirs = (model_logits(each, built(each, architecture), tokens, 3) for each in (backend, REFERENCE))
    assert architecture.config.summary()["ratios"][:2] == [0, 4] and row_errors(ours, theirs).max() < 0.01


def test_cache_rounding_moves_the_logits_as_in_the_reference(backend, tmp_path):
    plain, rounding = (tiny("deepseek4", tmp_path / str(on), cache_rounding=on) for on in (False, True))
    ours, theirs, unrounded = (
        model_logits(each, built(each, architecture), random_tokens(60, seed=1))
        for each, architecture in ((backend, rounding), (REFERENCE, rounding), (REFERENCE, plain))
    )
    assert np.median(row_errors(ours, theirs)) < 0.75 * np.median(row_errors(unrounded, theirs))


def test_deepseek_v4s_drafts_are_the_references_and_change_no_bit(backend, tmp_path):
    architecture, sampling = tiny("deepseek4", tmp_path), Sampling(temperature=1, seed=2, logprobs=20)
    file = read_dspark(open_checkpoint(support_file(tmp_path / "support.gguf")), architecture)

    def replies(backend, *policies):
        model = architecture.build(backend, 128)
        network = file.build(backend, model, 128)
        backend.load()
        drafter = BlockDrafter(backend, network, context=128, sequences=8)
        engine = Engine(backend, model, context=128, drafters=[drafter])
        return [answer(engine, random_tokens(20), sampling, 30, policy=policy) for policy in policies]

    traced = replace(EVERYTHING, trace=True)
    (drafted, plain), [expected] = replies(backend, traced, PLAIN), replies(ReferenceBackend(), traced)
    ours, theirs = (each.cycles[0].proposal.draft for each in (drafted, expected))
    assert drafted.logprobs == plain.logprobs and ours.tokens == theirs.tokens and len(ours.tokens) > 1
    np.testing.assert_allclose(ours.chances, theirs.chances, atol=0.01)

    alone = Engine(backend, built(backend, architecture), context=128)  # without taps, jobs fuse otherwise
    assert answer(alone, random_tokens(20), sampling, 30, policy=PLAIN).logprobs == plain.logprobs


@pytest.mark.parametrize("kinds", [("IQ2_XXS", "IQ2_XXS", "Q2_K"), ("MXFP4",) * 3, ("Q4_K", "Q4_K", "Q6_K")])
def test_many_wide_experts_have_the_same_bits_in_every_bucket(backend, kinds):
    shapes = (512, 1024), (512, 1024), (1024, 512)
    stacks = [
        replace(random_weights(kind, 20 * rows, columns, seed), shape=(20, rows, columns))
        for seed, (kind, (rows, columns)) in enumerate(zip(kinds, shapes, strict=True))
    ]

    def declare(backend):
        bank = backend.bank(*stacks)
        return lambda ops, x, *choice: [ops.experts(x, bank, Choice(*choice))]

    inputs = normal(150, 1024), ints(np.random.default_rng(0).integers(0, 20, (150, 6))), normal(150, 6)
    assert_conforms(backend, declare, *inputs, tolerance=4 * tolerance(backend))
    apply = compiled(backend, declare, *inputs)
    [whole] = apply(*inputs)
    for count in 1, 8, 9, 33, 129:
        assert_same_bits(apply(*(part[5 : 5 + count] for part in inputs))[0], whole[5 : 5 + count])


@pytest.mark.parametrize(("count", "used", "rows"), [(512, 10, 420), (4096, 64, 3)])
def test_routing_and_bands_at_their_largest(backend, count, used, rows):
    stacks = [
        replace(random_weights("F16", count * 16, 16, seed), shape=(count, 16, 16)) for seed in range(3)
    ]

    def declare(backend):
        bank = backend.bank(*stacks)
        return lambda ops, x, logits: [ops.experts(x, bank, ops.route(logits, Routing(used)))]

    assert_conforms(backend, declare, normal(rows, 16), normal(rows, count), tolerance=4 * tolerance(backend))


def test_choosing_512_of_9000_groups_and_attending_to_them_at_v4_flashs_sizes(backend):
    """Whole numbers make every score exact, so the choice must be the reference's."""
    length, last = 9000, slice(-5, None)
    cells, table = ints(range(length)), ints([range(-(-length // PAGE))])[:, ::-1].copy()
    keys, index_queries, weights = (np.round(normal(*shape)) for shape in ((length, 128), (5, 8192), (5, 64)))
    latents, queries = (np.float32(np.float16(normal(*shape))) for shape in ((length, 512), (5, 64 * 512)))

    def rows(chosen):
        return Rows(cells[chosen], cells[chosen], 0 * cells[chosen], cells[chosen], cells[chosen] + 1, table)

    def declare(backend):
        index, far = backend.state((Pooled(128, 1), Pooled(512, 1)), table.size).caches
        sinks = backend.constant(normal(64))

        def step(ops, keys, latents, stored, index_queries, weights, queries, asking):
            ops.store_pooled(index, keys, stored)
            ops.store_pooled(far, latents, stored)
            chosen = ops.select(index_queries, weights, index, asking, 512)
            return chosen, ops.latent_attention(
                queries, sinks, LatentKV(pooled=far, chosen=chosen), asking, 0.1
            )

        return step

    inputs = keys, latents, rows(slice(None)), index_queries, weights, queries, rows(last)
    (chosen, attended), expected = (run(each, declare, *inputs) for each in (backend, REFERENCE))
    np.testing.assert_array_equal(chosen, expected[0])
    np.testing.assert_allclose(attended, expected[1], 0, tolerance(backend) * np.abs(expected[1]).max())


@pytest.mark.interpreted
def test_sequences_that_share_a_step_and_a_snapshot_keep_their_own_rings(backend):
    """Each turn lists `(slot, first cell, rows, sure rows, source)`. A slot's target is its own number."""
    cos_sin = [
        [(3, 0, 5, 5, -1)],
        [(1, 5, 3, 1, 3), (0, 0, 2, 2, -1), (2, 5, 41, 39, 3)],
        [],
        [(2, 44, 2, 2, 2), (1, 6, 2, 2, 1), (0, 5, 1, 1, 3)],
    ]
    spec, table = (Ring(16, 4), Ring(32, 4, exact=True)), ints([[0]] * 4)

    def inputs(turn):
        slots, cells, runs = [], [], []
        for slot, start, count, sure, source in turn:
            runs.append(Run(len(cells), count, sure, source, slot, 0, 0))
            slots, cells = slots + [slot] * count, [*cells, *range(start, start + count)]
        cells, runs = ints(cells), ints(runs).reshape(-1, len(Run._fields))
        values = (np.float32(np.float16(normal(len(cells), width))) for width in (48, 16, 32))
        return Rows(cells, cells, ints(slots), cells, cells + 1, table, runs), *values

    def declare(backend):
        window, groups = backend.state(spec, 1, Recurrence(states=4)).caches
        sinks = backend.constant(normal(3))
        return lambda ops, rows, queries, latest, x: (
            ops.latent_attention(queries, sinks, LatentKV(latest, window), rows, 0.3),
            ops.pool(x, groups, rows, 2),
        )

    ours, theirs = (compiled(each, declare, *inputs(cos_sin[1])) for each in (backend, REFERENCE))
    for given in map(inputs, cos_sin):
        for actual, expected in zip(ours(*given), theirs(*given), strict=True):
            np.testing.assert_allclose(actual, expected, 0, 4 * tolerance(backend), strict=True)
