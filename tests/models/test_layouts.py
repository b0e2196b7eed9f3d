"""The same model, in the other layouts that converters, Ollama and fine-tuning tools write."""

import re
from dataclasses import replace

import numpy as np
import pytest

from forerun.backends.reference import ReferenceBackend
from forerun.models import read_architecture
from forerun.weights.source import open_checkpoint
from forerun.weights.stored import StoredTensor
from tests.support.converted import SPARSE, converted_path
from tests.support.engines import random_tokens
from tests.support.files import refused
from tests.support.logits import model_logits, relative_error
from tests.support.ops import random_weights
from tests.support.tiny import tiny_checkpoint

TOKENS = random_tokens(30)


def logits(checkpoint):
    backend = ReferenceBackend()
    model = read_architecture(checkpoint).build(backend, len(TOKENS))
    backend.load()
    return model_logits(backend, model, TOKENS)


def converted(name):
    return open_checkpoint(converted_path(name))


def changed(checkpoint, keys=(), renames=(), added=(), architecture=None):
    """A GGUF's keys lack their architecture, and None removes one. An empty name removes a tensor."""
    old = checkpoint.metadata.get("general.architecture")
    metadata = {**checkpoint.metadata, **{f"{old}.{key}" if old else key: x for key, x in dict(keys).items()}}
    if architecture:
        metadata = {key.replace(old, architecture, 1): x for key, x in metadata.items()}
        metadata["general.architecture"] = architecture
    tensors = {}
    for name, tensor in checkpoint.tensors.items():
        for pattern, replacement in dict(renames).items():
            name = re.sub(pattern, replacement, name)
        tensors |= {name: tensor} if name else {}
    tensors |= {name: StoredTensor.from_floats(name, np.asarray(x)) for name, x in dict(added).items()}
    return replace(
        checkpoint,
        metadata={key: x for key, x in metadata.items() if x is not None or not old},
        tensors=tensors,
    )


def assert_same_weights(actual, expected):
    assert actual.keys() == expected.keys() and actual
    for name, tensor in actual.items():
        np.testing.assert_array_equal(tensor.floats(), expected[name].floats(), name)


BUNDLED = {"v.blk.0.attn_q.weight": np.ones((2, 2)), "mm.0.weight": np.ones((2, 2))}
OLLAMA = {
    "qwen35-x2-bare": (
        {"attention.head_count_kv": [0, 0, 2, 0], "attention.recurrent_layers": None}
        | {
            "full_attention_interval": None,
            "rope.dimension_sections": [2, 1, 1],
            "ssm.v_head_reordered": True,
        },
        {r"ssm_dt\.bias": "ssm_dt"},
        BUNDLED,
    ),
    "qwen3next": ({"attention.head_count_kv": [0, 2, 2]}, {r"ssm_dt\.bias": "ssm_dt"}),
    "gemma3": (
        {"rope.freq_base": None, "rope.global.freq_base": 1e6, "rope.local.freq_base": 1e4}
        | {"context_length": 131072, "rope.scaling.type": None, "rope.scaling.factor": None},
        {},
        BUNDLED,
    ),
    "gemma4-moe": (
        {},
        {r"ffn_down_exps\.scale": "ffn_gate_inp.per_expert_scale"},
        BUNDLED | {"a.conv.weight": [1]},
    ),
    "gpt-oss": (
        {"expert_feed_forward_length": None, "rope.scaling.type": None},
        {r"sinks\.weight": "sinks", "attn_output": "attn_out", "post_attention_norm": "ffn_norm"},
        {},
        "gptoss",
    ),
    "glm4-flash": (
        {"attention.key_length": 20, "attention.value_length": 16, "attention.head_count_kv": 4}
        | {"attention.key_length_mla": 40, "attention.value_length_mla": 32},
        {},
        {},
        "glm4moelite",
    ),
    "ministral3": (
        {"rope.scaling.yarn_beta_fast": None, "rope.scaling.beta_fast": 4.0}
        | {"rope.scaling.yarn_log_multiplier": None, "rope.scaling.mscale_all_dim": 1.0}
        | {"attention.temperature_scale": None, "rope.scaling_beta": float(np.float32(0.3))},
        {},
        BUNDLED,
    ),
}


@pytest.mark.parametrize("name", OLLAMA)
def test_ollamas_layout(name):
    np.testing.assert_array_equal(logits(changed(converted(name), *OLLAMA[name])), logits(converted(name)))


def test_ollamas_mtp_head(tmp_path):
    """It has GGUF's names within the layer, the folder's names outside it, and the folder's values."""
    whole, folder = (
        converted("qwen35moe"),
        open_checkpoint(SPARSE["qwen35moe"].folder(tmp_path), quant="none"),
    )
    added = {
        n: t.floats() for n, t in folder.tensors.items() if re.match(r"mtp\.(?!layers)|mtp.*\.experts\.", n)
    }
    for name, tensor in whole.tensors.items():
        if name.startswith("blk.4.") and "nextn" not in name and "_exps" not in name:
            added[name.replace("blk.4.", "mtp.layers.0.")] = tensor.floats() - name.endswith("norm.weight")
    theirs = changed(whole, {"block_count": 4, "nextn_predict_layers": None}, {r"blk\.4\..*": ""}, added)
    assert_same_weights(read_architecture(theirs).mtp, read_architecture(whole).mtp)


def test_qwen35_with_fused_projections():
    fused, plain = converted("qwen35-fused"), converted("qwen35-x3-mtp")
    assert "blk.2.attn_q.weight" in plain.tensors.keys() - fused.tensors.keys()
    for part in "weights", "mtp":
        assert_same_weights(*(getattr(read_architecture(each), part) for each in (fused, plain)))


def test_deepseek_v4_with_routing_biases_for_pictures():
    plain = converted("deepseek4")
    seeing = changed(plain, added={f"blk.{index}.exp_probs_b_vl.bias": np.ones(8) for index in range(3)})
    assert_same_weights(read_architecture(seeing).weights, read_architecture(plain).weights)


@pytest.mark.parametrize(
    "name", ["llama-fused-split", "qwen35-fused", "qwen35moe", "qwen3next", "gpt-oss", "phi3"]
)
def test_nvfp4s_scales_are_applied(name):
    """Matrices whose width allows it are NVFP4. Each gives what its values, multiplied out, give."""
    source, random = converted(name), np.random.default_rng(0)
    scaled, multiplied = dict(source.tensors), dict(source.tensors)
    for key, tensor in source.tensors.items():
        if len(tensor.shape) > 1 and not re.search("embd|conv1d|gate_inp|bias", key):
            if tensor.columns % 64 == 0:
                tensor = replace(random_weights("NVFP4", tensor.rows, tensor.columns), shape=tensor.shape)
            values = tensor.floats()
            scales = random.uniform(0.5, 1, tensor.shape[:-2] or 1) / values.std() / tensor.columns**0.5
            scaled[key] = tensor
            for kind, factors in ("scale", scales), ("input_scale", 3 * scales):
                scaled[key.replace("weight", kind)] = StoredTensor.from_floats(kind, factors)
            multiplied[key] = StoredTensor.from_floats(key, (values.T * scales).T)
    assert relative_error(*(logits(replace(source, tensors=each)) for each in (scaled, multiplied))) < 1e-4


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("llama3", "token_embd.scale", "has no place"),
        ("llama3", "blk.0.attn_norm.scale", "has no place"),
        ("qwen3moe", "blk.0.ffn_up_exps.scale", "call for [6]"),
        ("deepseek4", "blk.0.attn_output_a.scale", "attn_output_a.scale is not supported"),
    ],
)
def test_a_scale_that_would_be_ignored_is_refused(name, tensor, cause):
    with refused(cause):
        logits(changed(converted(name), added={tensor: [2]}))


SAVED_AGAIN = {
    "no prefix": ({"architectures": ["LlamaModel"]}, {r"^model\.": ""}),
    "compiled": ({}, {"^": "_orig_mod."}),
    "nested twice": ({}, {r"^model\.": "model.language_model.language_model."}),
    "only the head": ({}, {r"model\.embed_tokens": "lm_head"}),
    "buffers": (
        {},
        {},
        {f"model.layers.0.self_attn.rotary_emb.{x}": [1] for x in ("inv_freq", "cos_cached")},
    ),
    "a value head": ({}, {}, {"v_head.summary.weight": np.ones((1, 128))}),
    "nulls": (
        dict.fromkeys(["head_dim", "rope_scaling", "attention_bias", "architectures", "sliding_window"]),
    ),
    "a tool's keys": (
        {"unsloth_version": "2026.1", "pretraining_tp": 2, "use_cache": False, "dtype": "float16"},
    ),
    "dynamic RoPE": ({"rope_scaling": {"type": "dynamic", "factor": 2.0}},),
}


@pytest.mark.parametrize("case", SAVED_AGAIN)
def test_a_folder_as_a_tool_saved_it(case):
    plain = tiny_checkpoint(quant="none")
    np.testing.assert_array_equal(logits(changed(plain, *SAVED_AGAIN[case])), logits(plain))


@pytest.mark.parametrize(
    ("name", "keys", "cause"),
    [
        ("glm4-flash", {"expert_group_count": 8}, "expert_group_count = 8"),
        ("glm4-flash", {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}, "with YaRN"),
        ("glm4moe", {"expert_gating_func": 1}, "expert_gating_func = 1"),
        ("gemma4-e", {"attention.shared_kv_layers": 4}, "layer 1 shares K/V"),
        ("gemma4-moe", {"attention.head_count_kv": [2]}, "one for each of the 2 layers"),
        ("phi3", {"rope.dimension_count": 18}, "even count of a head's 16 columns"),
    ],
)
def test_settings_that_would_change_the_result_are_refused(name, keys, cause):
    with refused(cause):
        read_architecture(changed(converted(name), keys))
