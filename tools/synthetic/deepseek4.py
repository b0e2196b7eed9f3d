"""DeepSeek-V4's shapes, in the types of ds4's 2-bit file."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from forerun.models.common.fields import Fields
from forerun.models.deepseek4 import network
from forerun.models.deepseek4.config import config_from_gguf
from forerun.models.deepseek4.network import DeepSeek4Config
from tools.synthetic.contents import MARKOV_RANK, Contents, Matrix, prefixed


class V4Shape(NamedTuple):
    layers: int = 43
    width: int = 4096
    ffn: int = 2048
    heads: int = 64
    rank: int = 1024
    experts: int = 256
    """Of which 6 are used."""
    vocabulary: int = 129280


def v4_keys(shape: V4Shape) -> dict[str, Any]:
    keys = {
        "vocab_size": shape.vocabulary,
        "context_length": 1 << 20,
        "block_count": shape.layers,
        "embedding_length": shape.width,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": 1,
        "attention.key_length": 512,
        "attention.value_length": 512,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.q_lora_rank": shape.rank,
        "attention.output_lora_rank": shape.rank,
        "attention.output_group_count": 8,
        "attention.sliding_window": 128,
        "attention.compress_ratios": [0, 0, *[4, 128] * shape.layers][: shape.layers],
        "attention.compress_rope_freq_base": 160000.0,
        "attention.indexer.head_count": 64,
        "attention.indexer.key_length": 128,
        "attention.indexer.top_k": 512,
        "rope.dimension_count": 64,
        "rope.freq_base": 10000.0,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 16.0,
        "rope.scaling.original_context_length": 65536,
        "rope.scaling.yarn_beta_fast": 32.0,
        "rope.scaling.yarn_beta_slow": 1.0,
        "hyper_connection.count": 4,
        "hyper_connection.sinkhorn_iterations": 20,
        "hyper_connection.epsilon": 1e-6,
        "hash_layer_count": min(3, shape.layers),
        "expert_count": shape.experts,
        "expert_used_count": 6,
        "expert_shared_count": 1,
        "expert_feed_forward_length": shape.ffn,
        "expert_gating_func": 4,
        "expert_weights_scale": 1.5,
        "expert_weights_norm": True,
        "swiglu_clamp_exp": [10.0] * shape.layers,
    }
    return prefixed("deepseek4", keys)


def _v4_config(shape: V4Shape) -> DeepSeek4Config:
    table = SimpleNamespace(rows=shape.vocabulary)
    tables = dict.fromkeys(("token_embd.weight", "output.weight"), table)
    return config_from_gguf(Fields(v4_keys(shape), "v4", "deepseek4."), tables)


def _v4_tensor(
    name: str, size: tuple[int, ...], experts: int, random: np.random.Generator
) -> Matrix | np.ndarray:
    """Attention adds much the same to every token. Kept small, it leaves them to choose their own experts."""
    if "tid2eid" in name:
        ranks = random.integers(experts - size[1] + 1, size=size)
        return np.int32(random.permutation(experts)[np.sort(ranks) + np.arange(size[1])])
    if len(size) == 1:
        spread = 0.01 if "exp_probs_b" in name else 0.5
        return (
            np.ones(size)
            if name.endswith(("norm.weight", "scale.weight"))
            else random.normal(0, spread, size)
        )
    if "_exps" in name:
        return Matrix("Q2_K" if "down" in name else "IQ2_XXS", size)
    if "token_embd" in name:
        return Matrix("F16", size, size[1] ** 0.5)
    steering = any(word in name for word in ("hc_", "compressor", "indexer", "gate_inp", "_head."))
    return Matrix("F16" if steering else "Q8_0", size, 0.25 if "attn_output_b" in name else 1)


def v4(shape: V4Shape, random: np.random.Generator) -> Contents:
    listed = network.model_tensors(_v4_config(shape))
    tensors = {name: _v4_tensor(name, size, shape.experts, random) for name, _, size in listed}
    return Contents("deepseek4", v4_keys(shape), tensors)


def v4_drafter(shape: V4Shape, random: np.random.Generator) -> Contents:
    """As ds4's support file: three stages, which read the last three layers."""
    stage, width = replace(_v4_config(shape), hash_layers=0), shape.width
    taps = list(range(shape.layers))[-3:]
    layer = network.layer_tensors(stage, 0)
    sizes = {f"mtp.{index}.{name}": size for index in range(3) for name, _, size in layer}
    sizes |= {"mtp.0.main_proj.weight": (width, len(taps) * width), "mtp.0.main_norm.weight": (width,)}
    last = {name: size for name, _, size in network.stream_tensors(stage, "hc_head", "", final=True)}
    last |= {f"markov_head.markov_w{n}.weight": (shape.vocabulary, MARKOV_RANK) for n in (1, 2)}
    last |= {"norm.weight": (width,), "confidence_head.proj.weight": (1, width + MARKOV_RANK)}
    sizes |= {f"mtp.2.{name}": size for name, size in last.items()}
    keys = {"block_size": 5, "markov_rank": MARKOV_RANK, "target_layer_ids": taps, "stage_count": 3}
    keys["noise_token_id"] = min(128799, shape.vocabulary - 1)
    tensors = {name: _v4_tensor(name, size, shape.experts, random) for name, size in sizes.items()}
    return Contents("deepseek4-dspark", prefixed("dspark", keys), tensors)
