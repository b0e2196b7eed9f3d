"""With a given placement, drafts, trees, batching, chunking and cache hits change no token or logprob."""

from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest

from forerun.contracts.policy import Rollback
from forerun.contracts.sampling import Sampling
from forerun.drafters.mtp import MtpSource
from forerun.engine import Engine
from tests.support.engines import EVERYTHING, PLAIN, Oracle, TreeOracle, answer, drain, random_tokens
from tests.support.split import converted, split_model

PROMPT = random_tokens(150, vocabulary=200)
SAMPLING = Sampling(temperature=0.8, top_k=40, repeat_penalty=1.1, seed=7, logprobs=2)

CASES = [
    ("cpu", "qwen35moe", "cards and CPU"),
    ("cpu", "qwen35-x1-mtp", "layers"),
    *(
        pytest.param(("gpu", *case), marks=pytest.mark.gpu)
        for case in [
            ("granitemoe", "offloaded"),
            ("qwen35moe", "offloaded"),
            ("qwen35moe", "cards and CPU"),
            ("qwen35-x1-mtp", "layers"),
            ("deepseek4", "feed-forward"),
        ]
    ),
]


def outcome(request):
    return request.output, request.logprobs


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def placed(request):
    card, family, placement = request.param
    architecture = converted(family)
    if placement == "offloaded":
        from tests.support.offload import offloaded_model

        backend, model = offloaded_model(architecture, 0.5)
    else:
        backend, model = split_model(architecture, placement, card)
    with closing(backend):
        new_engine = partial(Engine, backend, model, context=512, sequences=3)
        yield architecture, new_engine, answer(new_engine(), PROMPT, SAMPLING, 40)


def test_drafts_and_trees(placed):
    _, new_engine, expected = placed
    chains = Oracle(expected.tokens, lambda position, k: position % 5 == 0)
    request = answer(engine := new_engine(drafters=[chains]), PROMPT, SAMPLING, 40, policy=EVERYTHING)
    assert outcome(request) == outcome(expected) and 0 < request.stats.accepted_draft < request.stats.proposed
    if engine.runner.cache.takes_trees:
        trees = new_engine(drafters=[TreeOracle(expected.tokens, 12, 4)])
        request = answer(trees, PROMPT, SAMPLING, 40, policy=EVERYTHING)
        assert outcome(request) == outcome(expected) and request.stats.branch_cycles


def test_batches_chunks_and_cache_hits(placed):
    _, new_engine, expected = placed
    engine = new_engine(chunk=23, rollback=Rollback(snapshots=8))
    others = [(PROMPT[:cut] + PROMPT[:30], replace(SAMPLING, seed=cut), 20) for cut in (70, 140)]
    requests = [engine.submit(*job) for job in (others[0], (PROMPT, SAMPLING, 40), others[1])]
    drain(engine)
    assert outcome(requests[1]) == outcome(expected)
    warm, cold = (answer(each, expected.tokens, SAMPLING, 5, policy=PLAIN) for each in (engine, new_engine()))
    assert outcome(warm) == outcome(cold) and warm.stats.cached_tokens == len(expected.tokens) - 1


@pytest.mark.parametrize("card", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_drafter_that_reads_hidden_states(card):
    architecture = converted("qwen35-x1-mtp")
    backend, model = split_model(architecture, "layers", card)
    with closing(backend):
        build = MtpSource(architecture.mtp, architecture).declare(backend, model, 512, 1)
        backend.load()
        engine = Engine(backend, model, context=512, sequences=1, drafters=[build()])
        drafted, plain = (answer(engine, PROMPT, SAMPLING, 12, policy=each) for each in (EVERYTHING, PLAIN))
    assert outcome(drafted) == outcome(plain) and drafted.stats.proposed
