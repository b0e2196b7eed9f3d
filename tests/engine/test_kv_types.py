"""With quantized K/V too, no draft, batch, chunk or cache hit changes a token or a logprob."""

from contextlib import closing
from dataclasses import replace

import pytest

import forerun
from forerun.contracts.kv_types import KeyValueTypes
from forerun.contracts.policy import Rollback
from forerun.contracts.sampling import Sampling
from forerun.drafters.model import ModelDrafter
from forerun.engine import Engine
from tests.support.engines import EVERYTHING, GPU, TreeOracle, answer, drain, new_backend, random_tokens
from tests.support.hybrid import hybrid_architecture
from tests.support.tiny import tiny_folder, tiny_model

PROMPT = random_tokens(120)
SAMPLING = Sampling(temperature=0.8, top_k=40, seed=7, logprobs=2)
MIXED = KeyValueTypes("q8_0", "q4_0"), KeyValueTypes("q4_0", "q8_0")


def outcome(request):
    return request.output, request.logprobs


def engines(backend, family):
    if family == "hybrid":
        model = hybrid_architecture(head_dim=32).build(backend, 2048)
        backend.load()
    else:
        model = tiny_model(backend, family, context=2048)
    return model, lambda **options: Engine(backend, model, context=2048, sequences=2, **options)


@pytest.mark.parametrize(("family", "types"), [("mistral", MIXED[0]), ("hybrid", MIXED[1])])
@pytest.mark.parametrize("name", ["cpu", GPU])
def test_identity(name, family, types):
    with closing(new_backend(name, kv_types=types)) as backend, closing(new_backend("cpu")) as plain:
        model, new_engine = engines(backend, family)
        assert backend.page_bytes(model.state) < plain.page_bytes(model.state) * 0.45
        expected = answer(new_engine(), PROMPT, SAMPLING, 80)

        oracle = TreeOracle(expected.tokens, 15, 3)
        engine = new_engine(drafters=[oracle], chunk=23, rollback=Rollback(snapshots=4))
        other = engine.submit(PROMPT[:70] + random_tokens(9, 1), replace(SAMPLING, seed=1), 30)
        drafted = engine.submit(PROMPT, SAMPLING, 80, policy=EVERYTHING)
        drain(engine)
        assert outcome(drafted) == outcome(expected) and drafted.stats.branch_cycles and other.output

        longer = [*expected.tokens, 5]
        again = answer(engine, longer, SAMPLING, 5)
        assert again.stats.cached_tokens > 100
        assert outcome(again) == outcome(answer(new_engine(), longer, SAMPLING, 5))

        itself = ModelDrafter(backend, model, context=2048, sequences=2)
        own = answer(new_engine(drafters=[itself]), PROMPT, SAMPLING, 80, policy=EVERYTHING)
        assert outcome(own) == outcome(expected) and own.stats.accepted_draft > 40


def test_pages_on_disk_are_used_only_with_their_own_types(tmp_path):
    """The two mixed types' pages have the same size."""
    folder = tiny_folder("qwen2", tmp_path / "model", num_attention_heads=2)

    def reply(keys, values):
        settings = {"cache_type_k": keys, "cache_type_v": values, "kv_disk_dir": tmp_path / "cache"}
        with forerun.load(folder, threads=1, sequences=1, context=256, **settings) as llm:
            done = llm.generate(PROMPT, max_tokens=4, seed=1, logprobs=0, ignore_eos=True)
        return done.stats.cached_tokens, done.logprobs

    kinds = [KeyValueTypes(), *MIXED]
    cold = [reply(*types) for types in kinds]
    assert [cached for cached, _ in cold] == [0, 0, 0] and cold[0] != cold[1] != cold[2]
    assert [reply(*types) for types in kinds] == [(64, logprobs) for _, logprobs in cold]
