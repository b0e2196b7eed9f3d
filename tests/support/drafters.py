"""Tiny DSpark and DFlash drafters for the tiny Qwen2: their weights, and their files in each layout."""

import json
from functools import cache
from pathlib import Path

import numpy as np
from gguf import MODEL_ARCH, get_tensor_name_map
from safetensors.numpy import save_file

from forerun.models import read_architecture
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.stored import StoredTensor
from tests.support.files import write_gguf
from tests.support.tiny import tiny_checkpoint, tiny_config, tiny_weights

WIDTH, VOCABULARY, RANK, MASK = 128, 288, 32, 280


@cache
def target_architecture(quant="q8_0", **config):
    return read_architecture(tiny_checkpoint("qwen2", quant=quant, **config))


def drafter_config(**changes):
    """As DeepSpec writes it."""
    own = {
        "architectures": ["Qwen3DSparkModel"],
        "head_dim": 32,
        "tie_word_embeddings": False,
        "num_target_layers": 2,
        "target_layer_ids": [0, -1],
        "block_size": 7,
        "mask_token_id": MASK,
        "markov_rank": RANK,
        "markov_head_type": "vanilla",
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
    }
    return tiny_config("qwen3", **own | changes)


def drafter_weights(config, seed=1):
    """By DeepSpec's names, without the target's two tables."""
    random, rank = np.random.RandomState(seed), config["markov_rank"]
    weights = {name.removeprefix("model."): values for name, values in tiny_weights(config, seed).items()}
    del weights["embed_tokens.weight"], weights["lm_head.weight"]
    weights["hidden_norm.weight"] = weights["norm.weight"][::-1].copy()
    width, size = config["hidden_size"], config["vocab_size"]
    shapes = {"fc.weight": (width, len(config["target_layer_ids"]) * width)}
    if rank:
        shapes |= {f"markov_head.markov_w{n}.weight": (size, rank) for n in (1, 2)}
    linears = {
        "markov_head.gate_proj": config["markov_head_type"] == "gated" and (rank, width + rank),
        "markov_head.joint_proj": config["markov_head_type"] == "rnn" and (3 * rank, 2 * rank + width),
        "confidence_head.proj": config["enable_confidence_head"]
        and (1, width + rank * config["confidence_head_with_markov"]),
    }
    for name, shape in linears.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]} if shape else {}
    if config.get("dflash_config", {}).get("attention_sink_bias"):
        layers = range(config["num_hidden_layers"])
        shapes |= {
            f"layers.{n}.self_attn.attention_sink_bias": (config["num_attention_heads"],) for n in layers
        }
    for name, shape in shapes.items():
        spread = 1 if "markov_w1" in name else shape[-1] ** -0.5
        weights[name] = random.normal(0, spread, shape).astype(np.float32)
    return weights


def random_drafter(quant="q8_0", weights=None, **changes):
    """What opening a DeepSpec folder gives, without the files."""
    config = drafter_config(**changes)
    weights = weights or drafter_weights(config)
    tensors = {name: StoredTensor.from_floats(name, values) for name, values in weights.items()}
    return Checkpoint("tiny-drafter", Path("tiny-drafter"), "safetensors", config, tensors, quant)


def _write_folder(path, config, weights):
    path.mkdir()
    (path / "config.json").write_text(json.dumps(config))
    save_file(weights, path / "model.safetensors")
    return path


def write_deepspec(path, config, weights, **target_config):
    target = tiny_weights(tiny_config("qwen2", **target_config))
    copies = {
        "embed_tokens.weight": target["model.embed_tokens.weight"],
        "lm_head.weight": target["lm_head.weight"],
    }
    return _write_folder(path, config, weights | copies)


def write_zlab(path, config, weights):
    nested = ("target_layer_ids", "mask_token_id")
    kept = {key: value for key, value in config.items() if key not in nested and "markov" not in key}
    own = {"architectures": ["DFlashDraftModel"], "dflash_config": {key: config[key] for key in nested}}
    return _write_folder(path, kept | own, weights)


def _write_gguf(path, architecture, config, weights, names, keys):
    standard = {
        "embedding_length": "hidden_size",
        "block_count": "num_hidden_layers",
        "feed_forward_length": "intermediate_size",
        "attention.head_count": "num_attention_heads",
        "attention.head_count_kv": "num_key_value_heads",
        "attention.key_length": "head_dim",
        "attention.layer_norm_rms_epsilon": "rms_norm_eps",
        "rope.freq_base": "rope_theta",
    }
    shared = {key: config[theirs] for key, theirs in standard.items()}
    if config.get("sliding_window"):
        shared["attention.sliding_window"] = config["sliding_window"]
        shared["attention.sliding_window_pattern"] = [
            kind != "full_attention" for kind in config["layer_types"]
        ]
    usual = get_tensor_name_map(MODEL_ARCH.QWEN3, config["num_hidden_layers"])
    tensors = {
        names.get(name) or usual.get_name(f"model.{name}", [".weight"]): values
        for name, values in weights.items()
    }
    keys = {f"{architecture}.{key}": value for key, value in shared.items()} | keys
    return write_gguf(path, tensors, keys, architecture)


def write_llama_cpp(path, config, weights, **keys):
    names = {"fc.weight": "fc.weight", "hidden_norm.weight": "enc.output_norm.weight"}
    names |= {f"markov_head.markov_w{n}.weight": f"markov_w{n}.weight" for n in (1, 2)}
    names |= {f"confidence_head.proj.{part}": f"conf_proj.{part}" for part in ("weight", "bias")}
    own = {
        "dflash.target_layers": [tap + 1 for tap in config["target_layer_ids"]],
        "dflash.block_size": config["block_size"],
        "tokenizer.ggml.mask_token_id": config["mask_token_id"],
    }
    return _write_gguf(path, "dflash", config, weights, names, own | keys)


def write_lucebox(path, config, weights, architecture="qwen35-dflash-draft", renamed=()):
    names = {name: f"dflash.{name}" for name in ("fc.weight", "hidden_norm.weight")} | dict(renamed)
    names |= {f"markov_head.markov_w{n}.weight": f"dflash.dspark.markov.w{n}" for n in (1, 2)}
    names |= {
        f"confidence_head.proj.{part}": f"dflash.dspark.confidence.{part}" for part in ("weight", "bias")
    }
    keys = {key: config[key] for key in ("target_layer_ids", "block_size", "mask_token_id")}
    keys["n_target_layers"] = len(config["target_layer_ids"])
    keys = {f"{architecture}.dflash.{key}": value for key, value in keys.items()}
    return _write_gguf(path, architecture, config, weights, names, keys)


def write_lucebox_renamed(path, config, weights):
    """As the `dflash-draft` file for Qwen3.6 has its tensors."""
    names = {name: f"dflash_{name}" for name in ("fc.weight", "hidden_norm.weight")}
    for n in range(config["num_hidden_layers"]):
        names[f"layers.{n}.post_attention_layernorm.weight"] = f"blk.{n}.post_attention_norm.weight"
    return write_lucebox(path, config, weights, "dflash-draft", names)
