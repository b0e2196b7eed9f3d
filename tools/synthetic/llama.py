"""SmolLM2's and SmolLM3's shapes, whose layers are Llama's and whose embedding is also the head."""

from typing import NamedTuple

import numpy as np

from tools.synthetic.contents import Contents, Matrix, Tensors, has_finer_type, prefixed


class LlamaShape(NamedTuple):
    layers: int
    width: int
    ffn: int
    heads: int
    kv_heads: int
    vocabulary: int
    usual: str
    """The type of most matrices."""
    finer: str
    """Of the embedding, and of some layers' values and down projection."""
    family: str = "llama"
    context: int = 8192
    experts: int = 0


def llama(shape: LlamaShape, random: np.random.Generator) -> Contents:
    width, ffn, head_dim = shape.width, shape.ffn, shape.width // shape.heads
    tensors: Tensors = {"output_norm.weight": np.ones(width)}
    tensors["token_embd.weight"] = Matrix(shape.finer, (shape.vocabulary, width))
    for index in range(shape.layers):
        varied = shape.finer if has_finer_type(index, shape.layers) else shape.usual
        layer: Tensors = {name: np.ones(width) for name in ("attn_norm", "ffn_norm")}
        layer |= {name: Matrix(shape.usual, (width, width)) for name in ("attn_q", "attn_output")}
        layer |= {name: Matrix(shape.usual, (ffn, width)) for name in ("ffn_gate", "ffn_up")}
        layer["attn_k"] = Matrix(shape.usual, (shape.kv_heads * head_dim, width))
        layer["attn_v"] = Matrix(varied, (shape.kv_heads * head_dim, width))
        layer["ffn_down"] = Matrix(varied, (width, ffn))
        tensors |= {f"blk.{index}.{name}.weight": tensor for name, tensor in layer.items()}
    keys = {
        "vocab_size": shape.vocabulary,
        "context_length": shape.context,
        "block_count": shape.layers,
        "embedding_length": width,
        "feed_forward_length": ffn,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.dimension_count": head_dim,
        "rope.freq_base": 1e5,
    }
    return Contents(shape.family, prefixed(shape.family, keys), tensors)
