"""The loop on the device, with the host a step behind: it gives the tokens and logprobs of the host's own."""

from contextlib import closing
from dataclasses import replace
from functools import cache
from itertools import count

import pytest

from forerun.contracts.policy import Policy, Rollback
from forerun.contracts.sampling import Sampling
from forerun.drafters.dspark.drafter import BlockDrafter
from forerun.drafters.dspark.files import read_dspark
from forerun.drafters.lookup import LookupDrafter
from forerun.drafters.model import ModelDrafter
from forerun.drafters.mtp import MtpDrafter
from forerun.engine import Engine
from forerun.layers.mtp import Mtp
from tests.support.drafters import random_drafter
from tests.support.engines import EVERYTHING, GPU, PLAIN, answer, drain, new_backend, random_tokens
from tests.support.hybrid import hybrid_architecture
from tests.support.tiny import tiny_model

PROMPT = random_tokens(50)
HOST, ALL = replace(PLAIN, device_loop=False), Policy(verifies_all=True, trace=True)
GREEDY = Sampling(logprobs=2)
SAMPLED = Sampling(
    temperature=0.3,
    top_k=40,
    top_p=0.95,
    repeat_penalty=1.1,
    frequency_penalty=0.02,
    presence_penalty=0.1,
    logit_bias=((5, 0.4), (17, -100.0)),
    seed=(1 << 63) + 7,
    logprobs=2,
)


@pytest.fixture(scope="module", params=["ahead", GPU])
def engines(request):
    """Makes engines for `qwen2`, the windowed `mistral` or the `hybrid`, with the drafters named."""
    with closing(new_backend(request.param)) as backend:
        hybrid = hybrid_architecture(mtp=True)

        @cache
        def model(family, quant="q8_0"):
            built = (
                hybrid.build(backend, 2048)
                if family == "hybrid"
                else tiny_model(backend, family, context=2048, quant=quant)
            )
            backend.load()
            return built

        def drafter(name, family, **room):
            if name == "lookup":
                return LookupDrafter(history=512)
            if name in ("model", "itself"):  # rounded more coarsely, it is often right, or nearly
                return ModelDrafter(
                    backend, model(family, "q4_0") if name == "model" else model(family), **room
                )
            if name == "mtp":
                network = Mtp(backend, hybrid.mtp, model(family))
            else:
                sizes = {"hidden_size": 64, "num_target_layers": 4, "target_layer_ids": [0, 2]}
                file = read_dspark(random_drafter(markov_head_type=name, **sizes), hybrid)
                network = file.build(backend, model(family), 2048)
            backend.load()
            return (MtpDrafter if name == "mtp" else BlockDrafter)(backend, network, **room)

        def engines(family, *names, context=2048, sequences=3, **options):
            room = {"context": context, "sequences": sequences}
            drafters = [drafter(name, family, **room) for name in names]
            return Engine(
                backend, model(family), drafters=drafters, rollback=Rollback(snapshots=4), **room, **options
            )

        yield engines


def outcome(request):
    return request.output, request.logprobs, request.finish_reason


def side_by_side(engine, sampling, length, policy, **options):
    expected = answer(engine, PROMPT, sampling, length, policy=HOST, **options)
    request = answer(engine, PROMPT, sampling, length, policy=policy, **options)
    assert request.in_loop and not expected.in_loop and outcome(request) == outcome(expected)
    return request


@pytest.mark.parametrize("family", ["qwen2", "hybrid"])
def test_plain_decoding_starts_each_step_before_the_last_is_read(engines, family, monkeypatch):
    engine, events = engines(family), []
    for name in "start", "finish":
        call = getattr(engine.runner, name)
        monkeypatch.setattr(
            engine.runner, name, lambda *given, n=name, call=call: (events.append(n[0]), call(*given))[1]
        )
    side_by_side(engine, SAMPLED, 20, PLAIN)
    assert "".join(events).endswith("sf" * 21 + "s" + "sf" * 18 + "f")


@pytest.mark.parametrize(
    ("family", "sampling"), [("qwen2", SAMPLED), ("mistral", GREEDY)], ids=["qwen2", "mistral"]
)
def test_trees_of_a_draft_model(engines, family, sampling):
    engine = engines(family, "model", sequences=1, chunk=64)
    stats = side_by_side(engine, sampling, 40, ALL).stats
    assert stats.branch_cycles and stats.tokens_per_cycle > 2 and 31 in stats.draft_lengths


@pytest.mark.parametrize("family", ["qwen2", "hybrid"])
def test_the_target_as_its_own_drafter_has_its_noise(engines, family):
    sampling = Sampling(temperature=0.5, top_k=4, seed=3)
    stats = side_by_side(engines(family, "itself"), sampling, 46, replace(ALL, tree_nodes=0)).stats
    assert stats.tokens_per_cycle > 6 and not stats.tree_cycles


@pytest.mark.parametrize("name", ["vanilla", "rnn", "mtp"])
def test_networks_guess_as_they_do_for_the_host(engines, name):
    engine = engines("hybrid", name)
    ours = side_by_side(engine, Sampling(), 14, replace(ALL, tree_nodes=0)).cycles
    theirs = answer(engine, PROMPT, Sampling(), 14, policy=replace(EVERYTHING, trace=True)).cycles
    for own, other in zip(ours[:3], theirs, strict=False):
        assert len(own.proposal.tokens) >= 7 and own.proposal.tokens == other.proposal.tokens


def test_lookup_is_a_branch_beside_a_network_on_a_recurrent_model(engines):
    """The first reply is in lookup's history, and the network is random."""
    engine = engines("hybrid", "vanilla", "lookup")
    answer(engine, PROMPT, SAMPLED, 40, policy=replace(EVERYTHING, drafters=("lookup",)))
    stats = side_by_side(engine, SAMPLED, 44, ALL).stats
    assert stats.accepted_by["lookup"] > 20 and stats.proposed_by["dspark"] and stats.tree_cycles > 2


@pytest.mark.parametrize("ending", ["stop", "watch"])
@pytest.mark.parametrize("length", [9, 15])
def test_an_ending_leaves_a_cache_that_the_next_turn_can_use(engines, ending, length):
    engine = engines("hybrid", "lookup")
    text = answer(
        engine, PROMPT, Sampling(temperature=1, seed=4), 40, policy=replace(ALL, device_loop=False)
    ).output
    engine.runner.pool.snapshots.clear()
    last = text[length - 1]
    assert text.index(last) == length - 1
    options = {"stop_tokens": {last}} if ending == "stop" else {"watch": last.__eq__}
    request = answer(engine, PROMPT, Sampling(temperature=1, seed=4), 40, policy=ALL, **options)
    assert (request.output, request.finish_reason) == (text[:length], "stop") and request.stats.accepted_draft
    warm, cold = (
        answer(each, [*request.tokens, 7], GREEDY, 3, policy=PLAIN) for each in (engine, engines("hybrid"))
    )
    assert outcome(warm) == outcome(cold)
    assert ending == "watch" or warm.stats.cached_tokens > len(PROMPT)


@pytest.mark.parametrize(
    ("family", "context"), [("qwen2", 192), ("hybrid", 2048)], ids=["preempting", "recurrent"]
)
def test_requests_of_every_kind_come_and_go(engines, family, context):
    policies = [
        Policy(),
        PLAIN,
        ALL,
        replace(EVERYTHING, drafters=("lookup",)),
        replace(ALL, drafters=("lookup",)),
    ]
    jobs = [
        (PROMPT[: 11 * n] + random_tokens(3 + 4 * n, n), replace(SAMPLED, seed=n, temperature=n % 2), 36 - n)
        for n in range(len(policies))
    ]
    engine = engines(family, "itself", "lookup", context=context, sequences=4, chunk=24)
    alone = [outcome(answer(engine, *job, policy=HOST)) for job in jobs]
    cancelled, requests = engine.submit(PROMPT, SAMPLED, policy=PLAIN), []
    for job, policy in zip(jobs, policies, strict=True):
        for _ in range(4):
            engine.step()
        requests.append(engine.submit(*job, policy=policy))
    engine.cancel(cancelled)
    drain(engine)
    assert [*map(outcome, requests)] == alone and cancelled.output
    assert requests[2].stats.accepted_draft and engine.runner.pool.available == context // 64


@pytest.mark.parametrize(("method", "at"), [("start", 3), ("start", 4), ("finish", 4)])
def test_running_out_of_memory_with_a_step_under_way_fails_the_youngest(engines, monkeypatch, method, at):
    engine, calls = engines("hybrid", "mtp"), count(1)
    expected, honest = (
        answer(engine, PROMPT[:9], SAMPLED, 8, policy=HOST),
        getattr(engine.runner._step, method),
    )

    def failing(*inputs):
        if method == "start" and next(calls) == at:
            raise MemoryError
        results = honest(*inputs)
        if method == "finish" and next(calls) == at:
            raise MemoryError
        return results

    monkeypatch.setattr(engine.runner._step, method, failing)
    first, second = (engine.submit(PROMPT[:n], SAMPLED, 8, policy=replace(ALL, tree_nodes=2)) for n in (9, 5))
    drain(engine)
    assert outcome(first) == outcome(expected) and second.finish_reason == "error" and second.output


def test_a_reply_fills_the_whole_context(engines):
    request = side_by_side(engines("qwen2", "model", "lookup", context=100), SAMPLED, None, ALL)
    assert len(request.tokens) == 100 and request.stats.accepted_draft
