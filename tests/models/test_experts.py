"""Qwen's mixtures of experts against transformers, their cost, and what must be refused."""

import json
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import forerun
from forerun.backends.cpu import CpuBackend
from forerun.backends.reference import ReferenceBackend
from forerun.contracts.errors import BackendError
from forerun.contracts.sampling import Sampling
from forerun.engine import Engine
from forerun.models import read_architecture
from forerun.scheduling.curve import CostCurve
from forerun.weights.source import open_checkpoint
from tests.support.command import forerun as command
from tests.support.converted import SPARSE, converted_path
from tests.support.engines import EVERYTHING, GPU, PLAIN, Oracle, answer, drain, new_backend, random_tokens
from tests.support.files import refused, write_gguf
from tests.support.logits import file_logits, mean_kl, relative_error, transformers_logits
from tests.support.ops import random_weights

TOKENS = random_tokens(70)


@pytest.mark.parametrize("name", SPARSE)
def test_logits_are_transformers(tmp_path, name):
    folders = [SPARSE[name].folder(tmp_path / str(fused), fused=fused) for fused in (False, True)]
    expected = transformers_logits(folders[0], TOKENS)
    for source in (*folders, converted_path(name)):
        error = relative_error(file_logits(ReferenceBackend(), source, TOKENS), expected)
        with closing(CpuBackend(1)) as backend:
            divergence = mean_kl(file_logits(backend, source, TOKENS), expected)
        print(f"relative error {error:.1e}, mean KL on the CPU {divergence:.1e}")
        assert error < 1e-4 and divergence < 1e-5


def test_shares_need_not_be_normalised(tmp_path):
    folder = SPARSE["qwen3moe"].folder(tmp_path, norm_topk_prob=False)
    assert (
        relative_error(file_logits(ReferenceBackend(), folder, TOKENS), transformers_logits(folder, TOKENS))
        < 1e-4
    )


@pytest.mark.parametrize("name", ["cpu", GPU])
def test_drafts_and_neighbours_change_no_bit(tmp_path, name):
    architecture = read_architecture(open_checkpoint(SPARSE["qwen35moe"].folder(tmp_path)))
    kinds = [architecture.weights[f"blk.0.ffn_{name}.weight"].kind for name in ("gate_inp", "up_exps")]
    assert kinds == ["F32", "Q8_0"]
    sampling = Sampling(temperature=1, seed=5, logprobs=20)
    with closing(new_backend(name)) as backend:
        model = architecture.build(backend, 512)
        backend.load()
        expected = answer(Engine(backend, model, context=512), TOKENS, sampling, 60, policy=PLAIN)
        oracle = Oracle(expected.tokens, lambda position, k: (position + k) % 9 == 0)
        engine = Engine(backend, model, context=512, drafters=[oracle], chunk=23)
        requests = [engine.submit(prompt, sampling, 60, policy=EVERYTHING) for prompt in (TOKENS[:9], TOKENS)]
        drain(engine)
    assert requests[1].logprobs == expected.logprobs and requests[1].stats.accepted_draft > 20


def test_an_mtp_head_with_experts_drafts_alike_from_both_formats(tmp_path):
    def drafts(source, **options):
        with forerun.load(source, backend="reference", draft="mtp", verbose=True, **options) as llm:
            reply = llm.generate(TOKENS[:9], temperature=0, max_tokens=12, dspark_confidence=0, pauses=False)
        return [token for cycle in reply.cycles for token in cycle.proposal.draft.tokens]

    expected = drafts(converted_path("qwen35moe"))
    assert len(expected) > 8 and drafts(SPARSE["qwen35moe"].folder(tmp_path), quant="none") == expected


def test_more_rows_read_more_experts_and_are_expected_to_cost_more():
    architecture = read_architecture(open_checkpoint(converted_path("qwen3moe")))
    expert = 2 * 3 * 32 * 32 * 2  # in both layers, as BF16
    extra = [(architecture.bytes_read(rows) - architecture.bytes_read(1)) / expert for rows in (2, 999)]
    assert np.allclose(extra, [2 * 4 / 6, 4], atol=1e-3)
    added = CostCurve(architecture.bytes_read).steps(4) - CostCurve().steps(4)
    assert added == pytest.approx(architecture.bytes_read(4) / architecture.bytes_read(1) - 1)


def test_a_backend_without_a_weight_type_refuses_by_name():
    architecture, backend = read_architecture(open_checkpoint(converted_path("qwen3moe"))), ReferenceBackend()
    backend.capabilities = replace(backend.capabilities, weight_types={"F32", "BF16"})
    weights = {**architecture.weights, "blk.0.attn_k.weight": random_weights("MXFP4", 32, 32)}
    with pytest.raises(BackendError, match="reference backend does not support MXFP4 weights; use"):
        replace(architecture, weights=weights).build(backend, 64)
    assert backend.weight_bytes() == 0


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"num_experts_per_tok": 7}, "num_experts_per_tok must be a whole number from 1 to 6"),
        ({"num_experts": 7}, "experts.6.gate_proj.weight is missing"),
        ({"num_experts": 1 << 30}, "num_experts"),
        ({"moe_intermediate_size": 64}, "has shape [32, 32]"),
        ({"mlp_only_layers": [0]}, "mlp_only_layers"),
    ],
)
def test_settings_that_do_not_fit_are_refused(tmp_path, config, cause):
    file = SPARSE["qwen3moe"].folder(tmp_path) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    with refused(cause):
        read_architecture(open_checkpoint(tmp_path))


def test_inspect_says_which_types_are_widened(tmp_path):
    source = open_checkpoint(converted_path("qwen3moe"))
    tensors = {name: tensor.floats() for name, tensor in source.tensors.items()}
    tensors["blk.0.attn_output.weight"] = "NVFP4", random_weights("NVFP4", 32, 64).read(0, 32)
    tensors["blk.1.attn_output.weight"] = "MXFP4", random_weights("MXFP4", 32, 64).read(0, 32)
    keys = {key: value for key, value in source.metadata.items() if key.startswith("qwen3moe.")}
    path = write_gguf(tmp_path / "mixed.gguf", tensors, keys, "qwen3moe")
    [widened] = [line for line in command("inspect", path, "--cpu").stdout.splitlines() if "widened" in line]
    assert "NVFP4" in widened and "1.11x" in widened
