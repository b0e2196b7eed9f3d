"""Every architecture and drafter on MLX, against the reference backend, which transformers vouches for."""

import os
from dataclasses import replace

import numpy as np
import pytest

import forerun
from forerun.backends.reference import ReferenceBackend
from forerun.contracts.sampling import Sampling
from forerun.drafters.dspark.drafter import BlockDrafter
from forerun.drafters.dspark.files import read_dspark
from forerun.engine import Engine
from forerun.models import read_architecture
from forerun.util import memory
from forerun.weights.source import open_checkpoint
from tests.support import command
from tests.support.converted import BUILT, CONVERTED, DEEPSEEK, HYBRIDS, SPARSE, converted_path
from tests.support.drafters import random_drafter, target_architecture
from tests.support.engines import EVERYTHING, Oracle, answer, drain, random_tokens
from tests.support.logits import file_logits, mean_kl, model_logits
from tests.support.tiny import FAMILIES, tiny_folder, tiny_model
from tools import synthetic_gguf

pytestmark = pytest.mark.metal
everyday = pytest.mark.everyday

TOKENS = random_tokens(140)


def assert_close(backend, source, quant):
    actual, expected = (file_logits(each, source, TOKENS, quant) for each in (backend, ReferenceBackend()))
    errors = np.abs(actual - expected).max(axis=1) / np.abs(expected).max(axis=1)
    print(f"median error {np.median(errors):.1e}, mean KL {mean_kl(actual, expected):.1e}")
    # The F16 cache can tip DeepSeek-V4's choice of experts or of groups, and then a row is quite different.
    assert np.quantile(errors, 0.9) < 3e-3
    assert mean_kl(actual, expected) < (1e-3 if "deepseek4" in str(source) else 1e-5)


@pytest.mark.parametrize(
    "name",
    [*CONVERTED, *HYBRIDS, *SPARSE, *DEEPSEEK, *(pytest.param(name, marks=everyday) for name in BUILT)],
)
def test_logits_of_each_converted_file(backend, name):
    assert_close(backend, converted_path(name), "none")


@pytest.mark.parametrize("quant", [pytest.param("q8_0", marks=everyday), "q4_0"])
@pytest.mark.parametrize("name", [*FAMILIES, "qwen35-x2-bare", *SPARSE, *DEEPSEEK])
def test_logits_of_each_family_when_quantized(backend, tmp_path, name, quant):
    special = (HYBRIDS | SPARSE | DEEPSEEK).get(name)
    (folder := tmp_path / name).mkdir()
    assert_close(backend, special.folder(folder) if special else tiny_folder(name, folder), quant)


@pytest.mark.parametrize("name", ["mistral", "qwen35-x2-bare", "qwen3moe", "deepseek4"])
def test_a_batch_with_rejected_drafts_has_the_logprobs_of_one_plain_pass(backend, name):
    model = read_architecture(open_checkpoint(converted_path(name))).build(backend, 512)
    backend.load()
    sampling = Sampling(temperature=1, seed=5, logprobs=0)
    text = answer(Engine(backend, model, context=512), TOKENS[:70], sampling, 40).tokens
    oracle = Oracle(text, lambda position, k: (position + k) % 5 == 0)
    engine = Engine(backend, model, context=512, drafters=[oracle], chunk=23)
    requests = [
        engine.submit(prompt, sampling, 40, policy=EVERYTHING) for prompt in (TOKENS[:9], TOKENS[:70])
    ]
    drain(engine)
    for request in requests:
        logits = model_logits(backend, model, request.tokens[:-1])[-40:]
        expected = logits[range(40), request.output] - np.logaddexp.reduce(logits, axis=1)
        assert np.quantile(np.abs(expected - [each.logprob for each in request.logprobs]), 0.9) < 5e-3
    assert 0 < requests[1].stats.accepted_draft < requests[1].stats.proposed


@everyday
def test_a_block_drafter_guesses_as_on_the_reference(backend):
    def first_draft(backend):
        model = tiny_model(backend, "qwen2", context=128)
        network = read_dspark(random_drafter(), target_architecture()).build(backend, model, 128)
        backend.load()
        drafter = BlockDrafter(backend, network, context=128, sequences=8)
        engine, policy = (
            Engine(backend, model, context=128, drafters=[drafter]),
            replace(EVERYTHING, trace=True),
        )
        request = answer(engine, TOKENS[:20], Sampling(temperature=1, seed=3), 12, policy=policy)
        return request.cycles[0].proposal.draft

    actual, expected = first_draft(backend), first_draft(ReferenceBackend())
    assert len(actual.tokens) > 1 and actual.tokens == expected.tokens
    np.testing.assert_allclose(actual.confidences, expected.confidences, atol=5e-3)


@pytest.mark.parametrize("drafter", ["mtp", "model", "deepseek4"])
def test_the_other_drafters_guess_as_on_the_reference(tmp_path, drafter):
    from tests.models.test_deepseek4 import support_file

    source, options = {
        "mtp": lambda: (converted_path("qwen35-x2-mtp"), {"draft": "mtp"}),
        "model": lambda: (tiny_folder("llama", tmp_path), {"draft": "model", "draft_model": tmp_path}),
        "deepseek4": lambda: (
            converted_path("deepseek4"),
            {"mtp": support_file(tmp_path / "s.gguf"), "dspark": True},
        ),
    }[drafter]()

    def drafts(backend):
        with forerun.load(source, backend=backend, context=128, verbose=True, **options) as llm:
            asked = {
                "temperature": 0,
                "max_tokens": 10,
                "ignore_eos": True,
                "dspark_confidence": 0,
                "pauses": False,
            }
            cycles = llm.generate(TOKENS[:9], **asked).cycles
        return [token for cycle in cycles for token in cycle.proposal.draft.tokens]

    assert drafts("metal") == drafts("reference") != []


@everyday
def test_runs_repeat_by_default_and_a_profile_changes_nothing(tmp_path):
    def reply(**options):
        with forerun.load(tiny_folder("llama", tmp_path), backend="metal", context=128) as llm:
            policy = llm.policy()
            assert (policy.scheduler, policy.rules.dspark_confidence, *policy.rules[2:5]) == (
                "threshold",
                0.6,
                3,
                4,
                7,
            )
            assert llm.policy(llm.settings.changed({"scheduler": "cost"})).scheduler == "cost"
            return llm.generate(TOKENS[:9] * 3, seed=1, max_tokens=16, ignore_eos=True, logprobs=2, **options)

    plain, profiled = reply(), reply(profile=True)
    assert plain.logprobs == profiled.logprobs
    assert {"attention", "linear"} <= {op.op for op in profiled.profile.reply.ops if op.nbytes}


def test_inspect_says_what_is_widened(tmp_path):
    [report] = command.records("inspect", tiny_folder("llama", tmp_path), "--metal")
    assert report["types"]["Q8_0"]["widening"] == round(40 / 34, 2)


def test_the_default_model_answers_with_its_drafter():
    with forerun.load(backend="metal", context=256) as llm:
        question = [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "What is the capital of France?"},
        ]
        reply = llm.generate(question, temperature=0, max_tokens=8, tail_min_tokens=0)
    print(reply.text, reply.stats.as_dict())
    assert "Paris" in reply.text and reply.stats.accepted_by["dspark"] > 0


def test_the_memory_plan_refuses_v4_flash_in_256_gib(tmp_path, monkeypatch):
    """docs/apple.md's figures, from a file with a real header and a hole for its weights."""
    path = tmp_path / "v4.gguf"
    _, size = synthetic_gguf.write_header(synthetic_gguf.contents_of(synthetic_gguf.SHAPES["v4-flash"]), path)
    os.truncate(path, size)
    monkeypatch.setattr(memory, "available_memory", lambda: 256 << 30)
    assert round(size / 2**30, 1) == 80.8
    with pytest.raises(forerun.CapacityError, match=r"weights 312\.\d+ GiB"):
        forerun.load(path, backend="metal")
    path.unlink()
