"""The GPU backend on whole models, and at sizes that the conformance suite does not reach."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from forerun.backends.reference import ReferenceBackend
from forerun.contracts.batch import PAGE, Rows
from forerun.contracts.errors import CapacityError
from forerun.contracts.sampling import Path, Sampling, largest_draws, plan_draws
from forerun.contracts.state import KeyValues
from forerun.drafters.dspark.drafter import BlockDrafter
from forerun.drafters.dspark.files import read_dspark
from forerun.drafters.mtp import MtpDrafter
from forerun.engine import Engine
from forerun.layers.mtp import Mtp
from tests.support.drafters import random_drafter, target_architecture
from tests.support.engines import EVERYTHING, PLAIN, Oracle, answer, new_backend, random_tokens
from tests.support.hybrid import hybrid_architecture
from tests.support.logits import model_logits, relative_error
from tests.support.ops import (
    REFERENCE,
    assert_conforms,
    assert_same_bits,
    compiled,
    ints,
    normal,
    random_weights,
    tolerance,
)
from tests.support.tiny import tiny_model

pytestmark = pytest.mark.gpu

SAMPLED = Sampling(temperature=1, top_p=0.9, seed=3, logprobs=3)
TWO_KINDS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}


@pytest.fixture
def backend():
    with closing(new_backend("gpu")) as backend:
        yield backend


def hybrid_model(backend, **config):
    model = hybrid_architecture(**config).build(backend, 512)
    backend.load()
    return model


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "hybrid"])
def test_logits_are_the_references_with_the_same_bits_in_any_chunks(backend, family):
    tokens = random_tokens(300)
    ours, theirs = (
        hybrid_model(each) if family == "hybrid" else tiny_model(each, family)
        for each in (backend, REFERENCE)
    )
    whole = model_logits(backend, ours, tokens, 300)
    assert relative_error(whole, model_logits(REFERENCE, theirs, tokens, 300)) < 0.02
    for chunk in 1, 7, 16, 50:
        assert_same_bits(model_logits(backend, ours, tokens, chunk), whole)


@pytest.mark.interpreted
def test_drafts_change_no_bit_of_a_hybrids_reply_which_is_the_references(backend):
    prompt, reference = random_tokens(5), ReferenceBackend()
    expected = answer(Engine(reference, hybrid_model(reference, **TWO_KINDS), context=64), prompt, SAMPLED, 4)
    oracle = Oracle(expected.tokens, lambda position, k: k == 1, length=2)
    model = hybrid_model(backend, **TWO_KINDS)
    plain, drafted = (
        answer(
            Engine(backend, model, context=64, drafters=[oracle], sequences=1),
            prompt,
            SAMPLED,
            4,
            policy=policy,
        )
        for policy in (PLAIN, EVERYTHING)
    )
    assert plain.output == expected.output
    assert drafted.logprobs == plain.logprobs and 0 < drafted.stats.accepted_draft < drafted.stats.proposed


def block_engine(backend, **changes):
    architecture = target_architecture()
    model = architecture.build(backend, 128)
    network = read_dspark(random_drafter(**changes), architecture).build(backend, model, 128)
    backend.load()
    return Engine(
        backend, model, context=128, drafters=[BlockDrafter(backend, network, context=128, sequences=8)]
    )


def mtp_engine(backend):
    architecture = hybrid_architecture(mtp=True)
    model = architecture.build(backend, 128)
    head = Mtp(backend, architecture.mtp, model)
    backend.load()
    return Engine(backend, model, context=128, drafters=[MtpDrafter(backend, head, context=128, sequences=8)])


@pytest.mark.parametrize("kind", ["vanilla", "gated", "rnn", "mtp"])
def test_drafts_are_the_references(backend, kind):
    def first_draft(backend):
        engine = mtp_engine(backend) if kind == "mtp" else block_engine(backend, markov_head_type=kind)
        policy = replace(EVERYTHING, trace=True)
        request = answer(engine, random_tokens(9), Sampling(temperature=1, seed=2), 10, policy=policy)
        return request.cycles[0].proposal.draft

    ours, expected = first_draft(backend), first_draft(ReferenceBackend())
    assert ours.tokens == expected.tokens and len(ours.tokens) > 1
    np.testing.assert_allclose(ours.chances, expected.chances, atol=0.01)


def test_a_large_product_has_the_same_bits_in_every_bucket(backend):
    parts = [random_weights(kind, rows, 4352) for kind, rows in (("Q6_K", 200), ("Q4_K", 300))]

    def declare(backend):
        matrix = backend.matrix(*parts)
        return lambda ops, x: ops.linears(x, matrix)

    x = normal(400, 4352)
    assert_conforms(backend, declare, x, tolerance=2 * tolerance(backend))
    multiply = compiled(backend, declare, x)
    whole = np.hstack(multiply(x))
    for count in 1, 8, 9, 17, 33, 65, 128, 129, 200, 257:
        assert_same_bits(np.hstack(multiply(x[5 : 5 + count])), whole[5 : 5 + count])


@pytest.mark.parametrize("kind", ["F16", "Q4_K", "IQ2_XXS", "IQ3_S"])
def test_a_large_table_takes_none_of_the_cards_memory(backend, monkeypatch, kind):
    monkeypatch.setattr("forerun.backends.gpu.backend.LEAST_ON_HOST", 0)
    weights, ids = random_weights(kind, 40, 512), ints([39, 0, 16])
    table = backend.table(weights)
    [rows] = compiled(backend, lambda _: lambda ops, ids: [ops.embed(table, ids)], ids)(ids)
    np.testing.assert_allclose(rows, weights.floats()[ids], 1e-6, 1e-6)
    assert backend.weight_bytes() == 0 or backend.device.card.integrated


def test_attention_over_many_blocks_a_split(backend):
    length, last = 9000, slice(-23, None)
    cells, table = ints(range(length)), ints([range(-(-length // PAGE))])[:, ::-1].copy()
    keys, values = (np.float32(np.float16(normal(length, 512, seed=seed))) for seed in (1, 2))
    queries = np.float32(np.float16(normal(23, 12 * 256)))

    def rows(chosen):
        return Rows(cells[chosen], cells[chosen], 0 * cells[chosen], cells[chosen], cells[chosen] + 1, table)

    def declare(backend):
        [cache] = backend.state((KeyValues(2, 256),), table.size).caches

        def step(ops, k, v, stored, q, asking):
            ops.store(cache, k, v, stored)
            return [ops.attention(q, cache, asking, 0.2)]

        return step

    inputs = keys, values, rows(slice(None)), queries, rows(last)
    assert_conforms(backend, declare, *inputs, tolerance=tolerance(backend))
    step = compiled(backend, declare, *inputs)
    [whole] = step(*inputs)
    assert_same_bits(
        step(keys[:0], values[:0], rows(slice(0)), queries[-1:], rows(slice(-1, None)))[0], whole[-1:]
    )


@pytest.mark.parametrize("width", [pytest.param(1300, marks=pytest.mark.interpreted), 248320])
def test_draws_from_many_chunks_are_the_references(backend, width):
    options = [{"top_k": 5, "top_p": 0.8}, {"top_p": 0.9, "presence_penalty": 2}, {"min_p": 0.01}]
    options += [{}, {"top_k": 40}, {"top_k": 3000, "min_p": 0.1}, {"temperature": 0}] * (4 * (width > 2000))
    logits = 3 * normal(len(options), width)
    history = np.argsort(-logits[1])[:1100].tolist()
    draws = plan_draws(
        [
            Path(Sampling(**{"temperature": 1, "seed": seed, "logprobs": 4} | each), history, 3)
            for seed, each in enumerate(options)
        ]
    )
    largest = logits, largest_draws(len(options), len(draws.history))
    (tokens, logprobs, top), expected = (
        compiled(each, lambda _: lambda ops, logits, draws: ops.sample(logits, draws), *largest)(
            logits, draws
        )
        for each in (backend, REFERENCE)
    )
    np.testing.assert_array_equal(tokens, expected[0])
    np.testing.assert_allclose(logprobs[:, :5], expected[1][:, :5], atol=1e-5)
    np.testing.assert_array_equal(top[:, :4], expected[2][:, :4])


def test_a_profile_changes_no_bit_and_counts_what_is_read(backend):
    model, tokens, timings = tiny_model(backend), random_tokens(5), []
    expected = model_logits(backend, model, tokens)
    backend.profile(timings.append)
    assert_same_bits(model_logits(backend, model, tokens), expected)
    [timing] = timings
    assert sum(cost.nbytes for cost in timing.ops if cost.op.startswith("linear")) == backend.weight_bytes()
    assert (
        sum(cost.nbytes for cost in timing.ops if cost.op == "attention")
        == 5 * backend.page_bytes(model.state) // PAGE
    )


def test_memory_that_the_card_lacks_is_refused_and_the_backend_goes_on(backend):
    if backend.device.where.type == "cpu":
        pytest.skip("needs a card")
    with pytest.raises(CapacityError, match=r"of memory free, but 64\.00 TiB more is needed"):
        backend.state((KeyValues(1, 256),), 1 << 30)
    assert_conforms(backend, lambda _: lambda ops, x: [ops.tanh(x)], normal(2, 9))
    for probe in backend.probes(1 << 20):
        probe()
