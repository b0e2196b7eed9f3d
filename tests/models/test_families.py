"""The families of `support/families.py` against transformers, from both formats and on each backend."""

import json
from contextlib import closing
from functools import cache

import numpy as np
import pytest
from safetensors.numpy import load_file

import forerun
from forerun.backends.reference import ReferenceBackend
from forerun.bench.sizes import size_of_header
from forerun.models.source import Source
from tests.support import command
from tests.support.converted import converted_path
from tests.support.engines import GPU, new_backend, random_tokens
from tests.support.families import CONFIGS, WINDOW, family_folder
from tests.support.logits import (
    file_logits,
    mean_kl,
    model_logits,
    relative_error,
    transformers_logits,
    transformers_model,
)
from tests.support.ops import assert_same_bits
from tests.support.tiny import write_folder
from tools import synthetic_gguf

TOKENS = random_tokens(80)  # past a page, every window, and Ministral's and Phi's original contexts

VARIANTS = {
    "gpt-oss-other-gate": ("gpt-oss", {"swiglu_limit": 2.0, "swiglu_alpha": 1.0, "intermediate_size": 48}),
    "gemma4-biases": ("gemma4-moe", {"attention_bias": True, "attention_k_eq_v": False}),
    "qwen3next-unnormalised": ("qwen3next", {"norm_topk_prob": False}),
    "glm-plain": ("glm4moe", {"use_qk_norm": False, "attention_bias": False, "norm_topk_prob": False}),
    "qwen2moe-window": (
        "qwen2moe",
        {"use_sliding_window": True, "sliding_window": WINDOW, "qkv_bias": False},
    ),
    "phi3-short": ("phi3", {"original_max_position_embeddings": 128}),
    "mistral-small": (
        "ministral3",
        {"model_type": "mistral", "rope_parameters": None, "sliding_window": None},
    ),
    "ministral-8b": (
        "ministral3",
        {"model_type": "ministral", "rope_parameters": None, "sliding_window": WINDOW}
        | {"layer_types": ["full_attention", "sliding_attention"]},
    ),
}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    @cache
    def folder_and_logits(name):
        folder = family_folder(name, tmp_path_factory.mktemp(name))
        return folder, transformers_logits(folder, TOKENS)

    return folder_and_logits


def assert_exact(source, expected):
    error = relative_error(file_logits(ReferenceBackend(), source, TOKENS), expected)
    print(f"relative error {error:.1e}")
    assert error < 1e-4


@pytest.mark.parametrize("name", CONFIGS)
def test_the_reference_backend_from_both_formats(built, name):
    folder, expected = built(name)
    assert_exact(folder, expected)
    assert_exact(converted_path(name), expected)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_folder_that_transformers_saved_again(built, name, tmp_path):
    folder, expected = built(name)
    transformers_model(folder).save_pretrained(tmp_path, save_original_format=False)
    assert_exact(tmp_path, expected)


def test_gpt_oss_with_experts_in_mxfp4(built, tmp_path):
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    random, plain = np.random.default_rng(0), load_file(built("gpt-oss")[0] / "model.safetensors")
    packed = dict(plain)
    for name in [name for name in plain if name.endswith("_proj")]:
        experts, columns, rows = packed.pop(name).shape
        blocks = packed[f"{name}_blocks"] = random.integers(
            0, 256, (experts, rows, columns // 32, 16), np.uint8
        )
        scales = packed[f"{name}_scales"] = random.integers(122, 125, blocks.shape[:-1], np.uint8)
        plain[name] = (
            convert_moe_packed_tensors(*map(torch.from_numpy, (blocks, scales))).float().contiguous().numpy()
        )
    config = CONFIGS["gpt-oss"]
    released = write_folder(
        tmp_path / "packed", config | {"quantization_config": {"quant_method": "mxfp4"}}, packed
    )
    assert Source(str(released)).architecture.weights["blk.1.ffn_up_exps.weight"].kind == "MXFP4"
    assert_exact(released, transformers_logits(write_folder(tmp_path / "plain", config, plain), TOKENS))


@pytest.mark.parametrize("name", CONFIGS)
def test_inspect_and_the_roofline_count_alike(name):
    report = json.loads(command.forerun("inspect", converted_path(name), "--cpu", "--json").stdout)
    assert size_of_header(converted_path(name)).parameters == report["parameters"]


@pytest.mark.parametrize("variant", VARIANTS)
def test_other_settings(variant, tmp_path):
    name, changes = VARIANTS[variant]
    assert_exact(family_folder(name, tmp_path, **changes), transformers_logits(tmp_path, TOKENS))


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("device", ["cpu", GPU])
def test_the_tuned_backends(built, device, name):
    folder, expected = built(name)
    with closing(new_backend(device)) as backend:
        exact = mean_kl(file_logits(backend, converted_path(name), TOKENS), expected)
        errors = np.abs(file_logits(backend, folder, TOKENS, "q8_0") - expected).max(axis=1)
    rounded = np.median(errors / np.abs(expected).max(axis=1))  # rounding tips some rows' choice of experts
    print(f"mean KL {exact:.1e}; median relative error in Q8_0 {rounded:.1e}")
    assert exact < (1e-5 if device == "cpu" else 1e-3) and rounded < 0.1


def test_qwen3_nexts_mtp_head_drafts_alike_from_both_formats(built):
    def drafts(source, **options):
        with forerun.load(source, backend="reference", draft="mtp", verbose=True, **options) as llm:
            reply = llm.generate(
                TOKENS[:9], temperature=0, max_tokens=12, dspark_confidence=0, pauses=False, ignore_eos=True
            )
        return [token for cycle in reply.cycles for token in cycle.proposal.draft.tokens]

    expected = drafts(converted_path("qwen3next"))
    assert len(expected) > 8 and drafts(built("qwen3next")[0], quant="none") == expected


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gemma4-e", "gemma4-moe", "gpt-oss", "glm4-flash", "muse-glimmer"])
def test_a_few_tokens_on_the_gpu(name):
    """Short enough for Triton's interpreter."""
    with closing(new_backend("gpu")) as backend:
        ours, theirs = (
            file_logits(each, converted_path(name), TOKENS[:3]) for each in (backend, ReferenceBackend())
        )
    assert relative_error(ours, theirs) < 0.02


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gemma4-26b-a4b", "gemma4-31b", "gpt-oss-20b"])
def test_rows_of_the_real_widths_have_the_same_bits_in_any_step(request, tmp_path, name):
    if request.config.option.gpu != "card":
        pytest.skip("too large for the interpreter")
    shape, tokens = synthetic_gguf.SHAPES[name], random_tokens(150)
    shape = shape._replace(layers=2, vocabulary=512, experts=min(shape.experts, 16))
    synthetic_gguf.write(shape, path := tmp_path / "model.gguf")
    expected = file_logits(ReferenceBackend(), path, tokens[:8])
    with closing(new_backend("gpu")) as backend:
        model = Source(str(path)).architecture.build(backend, len(tokens))
        backend.load()
        whole = model_logits(backend, model, tokens, 128)
        for chunk in 1, 20, 50:
            assert_same_bits(model_logits(backend, model, tokens, chunk), whole)
    assert np.median(np.abs(whole[:8] - expected).max(axis=1) / np.abs(expected).max(axis=1)) < 0.02
