"""Gemma 4's larger shapes, in the types of Q4_K_M."""

from typing import NamedTuple

import numpy as np

from forerun.models.common.config import every_few
from tools.synthetic.contents import Contents, Matrix, Tensors, has_finer_type, prefixed

NEAR_DIM, FAR_DIM, EXPERT_WIDTH = 256, 512, 704


class GemmaShape(NamedTuple):
    layers: int
    width: int
    ffn: int
    heads: int
    kv_heads: int
    far_kv_heads: int
    experts: int = 0
    """Of which 8 are used."""
    vocabulary: int = 262144


def _matrix(finer: bool, *shape: int) -> Matrix:
    """Where the columns do not fill blocks of 256, llama.cpp takes the next larger type."""
    return Matrix((("Q5_0", "Q8_0") if shape[-1] % 256 else ("Q4_K", "Q6_K"))[finer], shape)


def _layer(shape: GemmaShape, near: bool, finer: bool, random: np.random.Generator) -> Tensors:
    """Attention adds much the same to every token. Kept small, it leaves them to choose their own experts."""
    width, dim = shape.width, NEAR_DIM if near else FAR_DIM
    queries, keys = shape.heads * dim, (shape.kv_heads if near else shape.far_kv_heads) * dim
    layer: Tensors = {f"{name}_norm": np.ones(width) for name in ("attn", "ffn", "post_ffw")}
    layer |= {"post_attention_norm": np.full(width, 0.25), "layer_output_scale": np.full(1, 0.9)}
    layer |= {f"attn_{part}_norm": np.full(dim, dim**-0.25) for part in "qk"}
    layer |= {"attn_q": _matrix(False, queries, width), "attn_output": _matrix(False, width, queries)}
    layer |= {f"attn_{part}": _matrix(finer and part == "v", keys, width) for part in ("kv" if near else "k")}
    layer |= {f"ffn_{part}": _matrix(False, shape.ffn, width) for part in ("gate", "up")}
    layer["ffn_down"] = _matrix(finer, width, shape.ffn)
    scales = {}
    if shape.experts:
        layer |= {name: np.ones(width) for name in ("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")}
        layer["ffn_gate_inp"] = random.normal(size=(shape.experts, width))
        layer["ffn_gate_up_exps"] = _matrix(False, shape.experts, 2 * EXPERT_WIDTH, width)
        layer["ffn_down_exps"] = _matrix(finer, shape.experts, width, EXPERT_WIDTH)
        scales = {"ffn_gate_inp.scale": np.ones(width), "ffn_down_exps.scale": np.ones(shape.experts)}
    return {f"{name}.weight": tensor for name, tensor in layer.items()} | scales


def gemma4(shape: GemmaShape, random: np.random.Generator) -> Contents:
    sliding = [*every_few(6, shape.layers - 1), False]
    keys = {
        "vocab_size": shape.vocabulary,
        "context_length": 262144,
        "block_count": shape.layers,
        "embedding_length": shape.width,
        "embedding_length_per_layer_input": 0,
        "feed_forward_length": shape.ffn,
        "final_logit_softcapping": 30.0,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": [shape.kv_heads if near else shape.far_kv_heads for near in sliding],
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.sliding_window": 1024,
        "attention.sliding_window_pattern": sliding,
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
    }
    for name in "attention.key_length", "attention.value_length", "rope.dimension_count":
        keys |= {name: FAR_DIM, f"{name}_swa": NEAR_DIM}
    if shape.experts:
        keys |= {
            "expert_count": shape.experts,
            "expert_used_count": 8,
            "expert_feed_forward_length": EXPERT_WIDTH,
        }
    tensors: Tensors = {
        "token_embd.weight": _matrix(True, shape.vocabulary, shape.width),
        "output_norm.weight": np.ones(shape.width),
        "rope_freqs.weight": np.where(np.arange(FAR_DIM // 2) < FAR_DIM // 8, 1, 1e30),
    }
    for index, near in enumerate(sliding):
        layer = _layer(shape, near, has_finer_type(index, shape.layers), random)
        tensors |= {f"blk.{index}.{name}": tensor for name, tensor in layer.items()}
    return Contents("gemma4", prefixed("gemma4", keys), tensors)
