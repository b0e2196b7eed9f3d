"""gpt-oss's shapes, with MXFP4 experts and the rest in Q8_0."""

from typing import NamedTuple

import numpy as np

from tools.synthetic.contents import Contents, Matrix, Tensors, prefixed

WIDTH, HEADS, KV_HEADS, HEAD_DIM = 2880, 64, 8, 64


class GptOssShape(NamedTuple):
    layers: int = 24
    experts: int = 32
    """Of which 4 are used."""
    vocabulary: int = 201088


def _layer(experts: int, random: np.random.Generator) -> Tensors:
    queries, keys = HEADS * HEAD_DIM, KV_HEADS * HEAD_DIM
    matrices: Tensors = {
        "attn_q": Matrix("Q8_0", (queries, WIDTH)),
        "attn_k": Matrix("Q8_0", (keys, WIDTH)),
        "attn_v": Matrix("Q8_0", (keys, WIDTH)),
        "attn_output": Matrix("Q8_0", (WIDTH, queries), gain=0.25),
        "ffn_gate_inp": random.normal(size=(experts, WIDTH)) / WIDTH**0.5,
    }
    matrices |= {
        f"ffn_{part}_exps": Matrix("MXFP4", (experts, WIDTH, WIDTH)) for part in ("gate", "up", "down")
    }
    layer: Tensors = {f"{name}_norm.weight": np.ones(WIDTH) for name in ("attn", "post_attention")}
    layer["attn_sinks.weight"] = random.normal(size=HEADS)
    for name, matrix in matrices.items():
        layer |= {f"{name}.weight": matrix, f"{name}.bias": random.normal(0, 0.01, matrix.shape[:-1])}
    return layer


def gpt_oss(shape: GptOssShape, random: np.random.Generator) -> Contents:
    keys = {
        "vocab_size": shape.vocabulary,
        "context_length": 131072,
        "block_count": shape.layers,
        "embedding_length": WIDTH,
        "feed_forward_length": WIDTH,
        "expert_count": shape.experts,
        "expert_used_count": 4,
        "expert_feed_forward_length": WIDTH,
        "attention.head_count": HEADS,
        "attention.head_count_kv": KV_HEADS,
        "attention.key_length": HEAD_DIM,
        "attention.value_length": HEAD_DIM,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "attention.sliding_window": 128,
        "rope.freq_base": 150000.0,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 32.0,
        "rope.scaling.original_context_length": 4096,
    }
    tensors: Tensors = {
        "token_embd.weight": Matrix("Q8_0", (shape.vocabulary, WIDTH), gain=WIDTH**0.5),
        "output.weight": Matrix("Q8_0", (shape.vocabulary, WIDTH)),
        "output_norm.weight": np.ones(WIDTH),
    }
    for index in range(shape.layers):
        tensors |= {f"blk.{index}.{name}": tensor for name, tensor in _layer(shape.experts, random).items()}
    return Contents("gpt-oss", prefixed("gpt-oss", keys), tensors)
