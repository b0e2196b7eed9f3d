"""Tiny random Qwen3.5 models. `ratio` is the value heads for each key head; the rest are config keys."""

from pathlib import Path

import numpy as np

from forerun.models import read_architecture
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.stored import StoredTensor
from tests.support.tiny import tiny_config, tiny_weights, write_folder

KINDS = ["linear_attention", "linear_attention", "full_attention", "linear_attention"]
ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_interleaved": True}


def hybrid_config(ratio=2, mtp=False, **config):
    own = {
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "hidden_size": 64,
        "intermediate_size": 96,
        "head_dim": 32,
        "num_hidden_layers": len(KINDS),
        "layer_types": KINDS,
        "full_attention_interval": 3,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2 * ratio,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 32,
        "linear_conv_kernel_dim": 4,
        "mtp_num_hidden_layers": int(mtp),
        "tie_word_embeddings": ratio == 1,
    } | config
    own["rope_parameters"] = ROPE | {"mrope_section": [own["head_dim"] // 4 - 2, 1, 1]}
    return tiny_config("qwen3", **own)


def hybrid_weights(config, seed=0):
    """Qwen3's, with the differences put in. Every value is exact in BF16."""
    random, width, layers = np.random.RandomState(seed), config["hidden_size"], config["num_hidden_layers"]
    keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
    heads = config["linear_num_value_heads"]
    values, queries = (
        heads * config["linear_value_head_dim"],
        config["num_attention_heads"] * config["head_dim"],
    )
    kinds = config["layer_types"] + ["full_attention"]  # the last is the MTP head's
    weights = tiny_weights(config | {"model_type": "qwen3", "num_hidden_layers": len(kinds)}, seed)
    weights = {name: w - 1 if name.endswith("norm.weight") else w for name, w in weights.items()}

    def add(name, *shape, spread=None, mean=0.0):
        weights[name] = random.normal(mean, spread or shape[-1] ** -0.5, shape).astype(np.float32)

    for index, kind in enumerate(kinds):
        attention, delta = (f"model.layers.{index}.{part}_attn." for part in ("self", "linear"))
        if kind == "full_attention":
            add(f"{attention}q_proj.weight", 2 * queries, width)
            continue
        weights = {name: w for name, w in weights.items() if not name.startswith(attention)}
        for name, rows in ("qkv", 2 * keys + values), ("z", values), ("a", heads), ("b", heads):
            add(f"{delta}in_proj_{name}.weight", rows, width)
        add(f"{delta}conv1d.weight", 2 * keys + values, 1, config["linear_conv_kernel_dim"])
        add(f"{delta}A_log", heads, spread=1, mean=-1)
        add(f"{delta}dt_bias", heads, spread=1, mean=-2)
        add(f"{delta}norm.weight", config["linear_value_head_dim"], spread=0.2, mean=1)
        add(f"{delta}out_proj.weight", width, values)
    add("mtp.fc.weight", width, 2 * width)
    for name in "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm":
        add(f"mtp.{name}.weight", width, spread=0.2)
    weights = {name.replace(f"model.layers.{layers}.", "mtp.layers.0."): w for name, w in weights.items()}
    return {
        name: (w.view(np.uint32) & 0xFFFF0000).view(np.float32)
        for name, w in weights.items()
        if config["mtp_num_hidden_layers"] or not name.startswith("mtp.")
    }


def hybrid_folder(path, seed=0, multimodal=False, **config):
    """A multimodal one has the names and nesting of the released checkpoints, and a vision tensor."""
    config = hybrid_config(**config)
    weights = hybrid_weights(config, seed)
    if multimodal:
        weights = {name.replace("model.", "model.language_model.", 1): w for name, w in weights.items()}
        weights["model.visual.pos_embed.weight"] = np.zeros((4, 8), np.float32)
        outer = {"architectures": ["Qwen3_5ForConditionalGeneration"], "model_type": "qwen3_5"}
        del config["architectures"]
        config = outer | {"tie_word_embeddings": config.pop("tie_word_embeddings"), "text_config": config}
    return write_folder(path, config, weights)


def hybrid_architecture(seed=0, quant="q8_0", **config):
    config = hybrid_config(**config)
    tensors = {name: StoredTensor.from_floats(name, w) for name, w in hybrid_weights(config, seed).items()}
    return read_architecture(Checkpoint("hybrid", Path("hybrid"), "safetensors", config, tensors, quant))
