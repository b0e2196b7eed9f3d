from dataclasses import replace

import numpy as np
import pytest

from forerun.backends.reference import ReferenceBackend
from forerun.backends.reference.ops import ReferenceOps
from forerun.contracts.batch import Rows
from forerun.contracts.state import KeyValues
from forerun.models import read_architecture, vet_config
from forerun.models.registry import FAMILIES
from forerun.weights.source import open_checkpoint
from forerun.weights.stored import StoredTensor
from tests.support.converted import CONVERTED, converted_path
from tests.support.files import refused
from tests.support.tiny import tiny_checkpoint, tiny_folder, tiny_model


def changed(checkpoint, metadata=None, tensors=None):
    """A tensor of None is removed."""
    new = {
        name: None if w is None else StoredTensor.from_floats(name, w) for name, w in (tensors or {}).items()
    }
    kept = {name: tensor for name, tensor in {**checkpoint.tensors, **new}.items() if tensor}
    return replace(checkpoint, metadata={**checkpoint.metadata, **(metadata or {})}, tensors=kept)


@pytest.mark.parametrize("name", CONVERTED)
def test_both_formats_give_the_same_weights(tmp_path, name):
    folder = read_architecture(open_checkpoint(CONVERTED[name].folder(tmp_path), quant="none"))
    gguf = read_architecture(open_checkpoint(converted_path(name)))
    assert (gguf.vocab_size, gguf.max_context) == (288, 4096)
    assert name == "mistral" or gguf.state == folder.state  # the converter drops Mistral's window
    assert gguf.weights.keys() == folder.weights.keys()
    for key, tensor in gguf.weights.items():
        np.testing.assert_array_equal(tensor.floats(), folder.weights[key].floats(), strict=True)


def test_no_matrix_is_read_before_loading():
    def unreadable(start, stop):
        pytest.fail("a matrix was read")

    checkpoint = open_checkpoint(converted_path("llama-fused-split"))
    tensors = {n: replace(t, read=unreadable) if t.rows > 1 else t for n, t in checkpoint.tensors.items()}
    architecture = read_architecture(replace(checkpoint, tensors=tensors))
    assert architecture.build(ReferenceBackend(), 64).state == (KeyValues(2, 16),) * 2


def test_what_is_rounded():
    weights = read_architecture(tiny_checkpoint("qwen2", quant="q4_0", intermediate_size=100)).weights
    kinds = {
        "token_embd.weight": "Q4_0",
        "blk.0.ffn_up.weight": "Q4_0",
        "output.weight": "Q8_0",
        "blk.0.ffn_down.weight": "F32",  # 100 columns fill no whole number of blocks
        "blk.0.attn_q.bias": "F32",
        "output_norm.weight": "F32",
    }
    assert {name: weights[name].kind for name in kinds} == kinds


def test_tied_embeddings_are_held_once():
    tied, untied = ReferenceBackend(), ReferenceBackend()
    tiny_model(tied, tie_word_embeddings=True)
    tiny_model(untied, tie_word_embeddings=False)
    assert untied.weight_bytes() - tied.weight_bytes() == 288 * 128 * 4


def test_a_stored_head_is_used_only_if_it_differs():
    checkpoint = tiny_checkpoint(tie_word_embeddings=True)
    table = checkpoint.tensors["model.embed_tokens.weight"].floats()
    assert read_architecture(changed(checkpoint, tensors={"lm_head.weight": table})).config.tied
    assert (
        "output.weight" in read_architecture(changed(checkpoint, tensors={"lm_head.weight": -table})).weights
    )


def test_old_checkpoints_rope_buffers_are_ignored():
    buffers = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(16)}
    assert len(read_architecture(changed(tiny_checkpoint(), tensors=buffers)).weights) == 2 * 9 + 2


def test_yarn_extends_the_context():
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
    assert read_architecture(tiny_checkpoint(rope_scaling=yarn)).max_context == 16384


def test_a_gguf_that_states_a_window_has_one():
    checkpoint = changed(open_checkpoint(converted_path("mistral")), {"llama.attention.sliding_window": 24})
    assert read_architecture(checkpoint).config.summary()["windows"] == [24, 24]


def test_the_rope_table_does_not_depend_on_its_length():
    rope = read_architecture(tiny_checkpoint("llama3")).config.ropes[0]
    np.testing.assert_array_equal(rope.table(4099)[:77], rope.table(77))


def test_taps_are_transformers_hidden_states(tmp_path):
    import torch
    from transformers import AutoModelForCausalLM

    tokens = np.arange(5, 25, dtype=np.int32)
    theirs = AutoModelForCausalLM.from_pretrained(tiny_folder("qwen3", tmp_path, num_hidden_layers=3))
    with torch.no_grad():
        states = theirs(torch.tensor([tokens.tolist()]), output_hidden_states=True).hidden_states

    backend, cells = ReferenceBackend(), np.arange(20, dtype=np.int32)
    model = tiny_model(backend, "qwen3", quant="none", num_hidden_layers=3)
    rows = Rows(tokens, cells, 0 * cells, cells, cells + 1, np.zeros((1, 1), np.int32))
    hidden, taps = model.forward(ReferenceOps(), rows, backend.state(model.state, 1).caches, (1, -1, 0, 2))
    for tap, state in zip(taps, (states[2], states[0], states[1]), strict=False):
        np.testing.assert_allclose(tap, state[0].numpy(), atol=1e-4)
    np.testing.assert_array_equal(taps[3], hidden)


LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 4, "high_freq_factor": 4}
BAD_CONFIGS = {
    "'gemma' is not supported; the supported ones are llama, mistral, qwen2, qwen3": {"model_type": "gemma"},
    "model_type is missing": {"model_type": None},
    "hidden_size is missing": {"hidden_size": None},
    "hidden_size must be a whole number": {"hidden_size": "128"},
    "num_hidden_layers must be a whole number from 1 to 1,024": {"num_hidden_layers": 10**9},
    "vocab_size must be": {"vocab_size": -1},
    "rms_norm_eps must be": {"rms_norm_eps": float("nan")},
    "rope_theta must be": {"rope_theta": 0},
    "num_key_value_heads must be a divisor of the 4": {"num_key_value_heads": 3},
    "must be even": {"head_dim": 31},
    "hidden_act = 'gelu' is not supported": {"hidden_act": "gelu"},
    "num_local_experts = 8 is not supported": {"num_local_experts": 8},
    "partial_rotary_factor = 0.5 is not supported": {"partial_rotary_factor": 0.5},
    "rope_interleaved = True is not supported": {"rope_interleaved": True},
    "rope_scaling.short_factor must be a list of 16": {"rope_scaling": {"type": "longrope"}},
    "'ntk' is not supported": {"rope_parameters": {"rope_type": "ntk", "factor": 2}},
    "rope_scaling.factor is missing": {"rope_scaling": {"type": "yarn"}},
    "above low_freq_factor": {"rope_scaling": LLAMA3},
    "a causal language model": {"architectures": ["LlamaForSequenceClassification"]},
    "[256, 128], but the model's settings call for [512, 128]": {"intermediate_size": 512},
    "model.layers.2.input_layernorm.weight is missing": {"num_hidden_layers": 3},
    "(and 8 more) has no place": {"num_hidden_layers": 1},
    "lm_head.weight is missing": {"tie_word_embeddings": False},
    "q_proj.bias is missing": {"attention_bias": True},
}


@pytest.mark.parametrize("cause", BAD_CONFIGS)
def test_a_bad_config_is_refused(cause):
    with refused("tiny-llama", cause):
        read_architecture(changed(tiny_checkpoint(), BAD_CONFIGS[cause]))


BAD_GGUFS = {
    "'mamba2' is not supported; the supported": ({"general.architecture": "mamba2"}, {}),
    "general.type = 'adapter' is not supported": ({"general.type": "adapter"}, {}),
    "llama.block_count is missing": ({"llama.block_count": None}, {}),
    "llama.expert_used_count is missing": ({"llama.expert_count": 8}, {}),
    "llama.rope.dimension_count = 8 is not": ({"llama.rope.dimension_count": 8}, {}),
    "llama.rope.scaling.type = 'longrope' is not": ({"llama.rope.scaling.type": "longrope"}, {}),
    "llama.attention.value_length = 8 is not": ({"llama.attention.value_length": 8}, {}),
    "llama.attention.causal = False is not": ({"llama.attention.causal": False}, {}),
    "llama.feed_forward_length must be": ({"llama.feed_forward_length": [64, 64]}, {}),
    "token_embd.weight is missing": ({}, {"token_embd.weight": None}),
    "blk.1.ffn_up.weight is missing": ({}, {"blk.1.ffn_up.weight": None}),
    "'blk.0.attn_sinks.weight' has no place": ({}, {"blk.0.attn_sinks.weight": np.ones(4)}),
    "rope_freqs.weight has shape [3]": ({}, {"rope_freqs.weight": np.ones(3)}),
    "cannot be divisors": ({}, {"rope_freqs.weight": np.zeros(8)}),
}


@pytest.mark.parametrize("cause", BAD_GGUFS)
def test_a_bad_gguf_is_refused(cause):
    with refused("llama3.gguf", cause):
        read_architecture(changed(open_checkpoint(converted_path("llama3")), *BAD_GGUFS[cause]))


@pytest.mark.parametrize(
    ("keys", "similar"),
    [
        ({"model_type": "gemma2"}, "gemma4"),
        ({"model_type": "granitemoehybrid", "num_local_experts": 62}, "granitemoe"),
        ({"model_type": "qwen2_vl"}, "qwen35"),
        ({"model_type": "bloom"}, "smollm3"),
        ({"general.architecture": "olmoe", "olmoe.expert_count": 64}, "granitemoe"),
    ],
)
def test_a_refusal_names_the_architecture_and_a_similar_model_that_runs(keys, similar):
    with refused(f"'{next(iter(keys.values()))}' is not supported", f"runs is {FAMILIES[similar].example}"):
        vet_config(keys, "owner/repo")


@pytest.mark.parametrize(
    ("language", "vision"),
    [("language_model.model.", "vision_tower.x.weight"), ("model.language_model.", "model.vision_tower.x")],
)
def test_a_multimodal_checkpoint_gives_its_text_model_with_a_notice(caplog, language, vision):
    text = tiny_checkpoint("gemma3")
    tensors = {name.replace("model.", language, 1): tensor for name, tensor in text.tensors.items()}
    config = {
        "model_type": "gemma3",
        "architectures": ["Gemma3ForConditionalGeneration"],
        "text_config": text.metadata,
    }
    with caplog.at_level("INFO", "forerun"):
        found = read_architecture(
            changed(replace(text, metadata=config, tensors=tensors), {}, {vision: np.ones(3)})
        )
    assert found == replace(read_architecture(text), weights=found.weights)
    assert (
        found.weights.keys() == read_architecture(text).weights.keys()
        and "only its text model" in caplog.text
    )
