"""Qwen3.5's shapes, in the types of Q4_K_M."""

from typing import NamedTuple

import numpy as np

from tools.synthetic.contents import MARKOV_RANK, Contents, Matrix, Tensors, has_finer_type, prefixed

VOCABULARY, HEAD_DIM, KEY_HEADS, STATE, TAPS = 248320, 256, 16, 128, 4


class Shape(NamedTuple):
    layers: int
    width: int
    ffn: int
    heads: int
    kv_heads: int
    value_heads: int
    tied: bool
    experts: int = 0
    """Of which 8 are used. Each has the width `ffn`, as has a shared one."""
    vocabulary: int = VOCABULARY


def matrix(kind: str, *shape: int) -> Matrix:
    return Matrix(kind, shape)


def listing(shape: Shape, random: np.random.Generator) -> Tensors:
    width, values = shape.width, shape.value_heads * STATE
    mixed, queries, keys = 2 * KEY_HEADS * STATE + values, shape.heads * HEAD_DIM, shape.kv_heads * HEAD_DIM
    tensors: Tensors = {"output_norm.weight": np.ones(width)}
    tensors["token_embd.weight"] = matrix("Q6_K" if shape.tied else "Q4_K", shape.vocabulary, width)
    if not shape.tied:
        tensors["output.weight"] = matrix("Q6_K", shape.vocabulary, width)
    for index in range(shape.layers):
        varied = "Q6_K" if has_finer_type(index, shape.layers) else "Q4_K"
        layer: Tensors = {
            "attn_norm": np.ones(width),
            "post_attention_norm": np.ones(width),
            "ffn_gate": matrix("Q4_K", shape.ffn, width),
            "ffn_up": matrix("Q4_K", shape.ffn, width),
            "ffn_down": matrix(varied, width, shape.ffn),
        }
        if shape.experts:
            for part in "gate", "up", "down":
                kind, sizes, _ = layer[f"ffn_{part}_shexp"] = layer.pop(f"ffn_{part}")
                layer[f"ffn_{part}_exps"] = matrix(kind, shape.experts, *sizes)
            layer["ffn_gate_inp"] = random.normal(size=(shape.experts, width)) / width**0.5
            layer["ffn_gate_inp_shexp"] = random.normal(size=width) / width**0.5
        if index % 4 == 3:
            layer |= {f"attn_{part}_norm": np.ones(HEAD_DIM) for part in "qk"}
            layer |= {
                "attn_q": matrix("Q4_K", 2 * queries, width),
                "attn_output": matrix("Q4_K", width, queries),
            }
            layer |= {"attn_k": matrix("Q4_K", keys, width), "attn_v": matrix(varied, keys, width)}
        else:
            layer |= {f"ssm_{part}": matrix("Q4_K", shape.value_heads, width) for part in ("alpha", "beta")}
            layer |= {"attn_qkv": matrix(varied, mixed, width), "attn_gate": matrix("Q4_K", values, width)}
            layer |= {"ssm_out": matrix("Q4_K", width, values), "ssm_norm": np.ones(STATE)}
            layer["ssm_conv1d"] = random.normal(size=(mixed, TAPS)) / 2
            tensors[f"blk.{index}.ssm_a"] = -random.uniform(0.5, 2, shape.value_heads)
            tensors[f"blk.{index}.ssm_dt.bias"] = random.uniform(-4, -1, shape.value_heads)
        tensors |= {f"blk.{index}.{name}.weight": tensor for name, tensor in layer.items()}
    return tensors


def qwen(shape: Shape, random: np.random.Generator) -> Contents:
    keys = {
        "vocab_size": shape.vocabulary,
        "context_length": 262144,
        "block_count": shape.layers,
        "embedding_length": shape.width,
        "feed_forward_length": shape.ffn,
        "full_attention_interval": 4,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": HEAD_DIM,
        "attention.value_length": HEAD_DIM,
        "rope.dimension_count": 64,
        "ssm.conv_kernel": TAPS,
        "ssm.state_size": STATE,
        "ssm.group_count": KEY_HEADS,
        "ssm.time_step_rank": shape.value_heads,
        "ssm.inner_size": shape.value_heads * STATE,
    }
    if shape.experts:
        keys |= {"expert_count": shape.experts, "expert_used_count": 8}
        keys |= {"expert_feed_forward_length": shape.ffn, "expert_shared_feed_forward_length": shape.ffn}
    keys |= {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e7}
    keys["rope.dimension_sections"] = [11, 11, 10, 0]
    family = "qwen35moe" if shape.experts else "qwen35"
    return Contents(family, prefixed(family, keys), listing(shape, random))


def qwen_drafter(shape: Shape, random: np.random.Generator) -> Contents:
    """DSpark in Q4_0, as large as a 27B model's: five layers, five taps and the whole vocabulary."""
    width, ffn, layers, queries, keys = shape.width, shape.ffn, 5, 32 * 128, 8 * 128
    taps = sorted({*np.linspace(1, shape.layers - 1, 5, dtype=int).tolist()})
    sizes = {"fc": (width, len(taps) * width), "conf_proj": (1, width + MARKOV_RANK)}
    sizes |= dict.fromkeys(("markov_w1", "markov_w2"), (shape.vocabulary, MARKOV_RANK))
    sizes |= dict.fromkeys(("output_norm", "enc.output_norm"), (width,))
    layer = {"attn_q": (queries, width), "attn_k": (keys, width), "attn_v": (keys, width)}
    layer |= {"attn_output": (width, queries), "attn_q_norm": (128,), "attn_k_norm": (128,)}
    layer |= {"ffn_gate": (ffn, width), "ffn_up": (ffn, width), "ffn_down": (width, ffn)}
    layer |= {"attn_norm": (width,), "ffn_norm": (width,)}
    sizes |= {f"blk.{index}.{name}": size for index in range(layers) for name, size in layer.items()}
    own = {"block_count": layers, "embedding_length": width, "feed_forward_length": ffn, "block_size": 7}
    own |= {"attention.head_count": 32, "attention.head_count_kv": 8, "attention.key_length": 128}
    own |= {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6, "target_layers": taps}
    tensors = {
        f"{name}.weight": Matrix("Q4_0", size) if len(size) > 1 else np.ones(size)
        for name, size in sizes.items()
    }
    return Contents("dflash", prefixed("dflash", own) | {"tokenizer.ggml.mask_token_id": 0}, tensors)
