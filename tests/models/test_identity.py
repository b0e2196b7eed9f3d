"""Each family gives the same tokens and logprobs however it is drafted for, batched, chunked or cached."""

from contextlib import closing
from dataclasses import replace

import pytest

import forerun
from forerun.cache.windows import WindowPool
from forerun.contracts.policy import Rollback
from forerun.contracts.sampling import Sampling
from forerun.drafters.model import ModelDrafter
from forerun.engine import Engine
from forerun.models import read_architecture
from forerun.weights.source import open_checkpoint
from tests.support.converted import BUILT, converted_path
from tests.support.engines import EVERYTHING, GPU, Oracle, answer, drain, new_backend, random_tokens
from tests.support.tiny import tiny_folder, tiny_model

FAMILIES = ("mistral", "mixtral", "smollm3", "granite", "granitemoe", "gemma3", *BUILT)
WINDOWED = ("mistral", "gemma", "gpt-oss", "muse", "phi3")
CONTEXT = 2048
"""Long enough that windowed layers get a smaller pool."""

PROMPT = random_tokens(200)
SAMPLING = Sampling(temperature=0.8, top_k=40, repeat_penalty=1.1, seed=7, logprobs=2)


def outcome(request):
    return request.output, request.logprobs


@pytest.fixture(scope="module", params=["cpu", GPU])
def backend(request):
    with closing(new_backend(request.param)) as backend:
        yield backend


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def new_engine(backend, family):
    if family in BUILT:
        model = read_architecture(open_checkpoint(converted_path(family))).build(backend, CONTEXT)
        backend.load()
    else:
        model = tiny_model(backend, family, context=CONTEXT)
    return lambda **options: Engine(backend, model, **{"context": CONTEXT, "sequences": 3} | options)


@pytest.fixture(scope="module")
def expected(new_engine):
    """With a context so short that every layer keeps all of it."""
    engine = new_engine(context=320)
    assert not isinstance(engine.runner.pool, WindowPool)
    return answer(engine, PROMPT, SAMPLING, 80)


def test_drafts_rejected_at_every_position(new_engine, family, expected):
    oracle = Oracle(expected.tokens)
    engine = new_engine(drafters=[oracle])
    assert isinstance(engine.runner.pool, WindowPool) == family.startswith(WINDOWED)
    for wrong_at in range(8):
        oracle.wrong = lambda position, k, wrong_at=wrong_at: k == wrong_at
        request = answer(engine, PROMPT, SAMPLING, 80, policy=EVERYTHING)
        assert outcome(request) == outcome(expected) and request.stats.accepted_lengths[wrong_at] > 8


def test_batches_chunks_and_cache_hits(new_engine, family, expected):
    engine = new_engine(chunk=23, rollback=Rollback(snapshots=8))
    others = [(PROMPT[:cut] + random_tokens(40, cut), replace(SAMPLING, seed=cut), 30) for cut in (70, 190)]
    requests = [engine.submit(*job) for job in (others[0], (PROMPT, SAMPLING, 80), others[1])]
    drain(engine)
    assert outcome(requests[1]) == outcome(expected)
    recurrent = family == "qwen3next"  # whose state is kept only at the end of a reply
    for kept in [len(expected.tokens) - 1] if recurrent else [130, 199, 250]:
        again = answer(engine, expected.tokens[: kept + 1], SAMPLING, 5)
        cold = answer(new_engine(context=320), expected.tokens[: kept + 1], SAMPLING, 5)
        assert again.stats.cached_tokens == kept and outcome(again) == outcome(cold)


def test_a_windowed_model_drafts_for_itself(backend):
    model = tiny_model(backend, "gemma3", context=CONTEXT)
    drafter = ModelDrafter(backend, model, context=CONTEXT, sequences=1)
    engine = Engine(backend, model, context=CONTEXT, sequences=1, drafters=[drafter])
    request = answer(engine, random_tokens(1200), SAMPLING, 150, policy=EVERYTHING)
    assert request.stats.accepted_draft == request.stats.proposed > 100


def test_windowed_pages_come_back_from_the_disk(tmp_path):
    folder, prompt = tiny_folder("gemma3", tmp_path / "model"), random_tokens(1500)

    def reply(prompt, **settings):
        with forerun.load(folder, threads=1, sequences=1, **settings) as llm:
            done = llm.generate(prompt, max_tokens=8, seed=1, logprobs=0, ignore_eos=True)
        return done.stats.cached_tokens, done.logprobs

    cold = reply(prompt, kv_disk_dir=tmp_path / "cache")[1]
    assert reply(prompt, kv_disk_dir=tmp_path / "cache") == (1472, cold)
    assert reply(prompt[:700], kv_disk_dir=tmp_path / "cache") == (640, reply(prompt[:700])[1])
