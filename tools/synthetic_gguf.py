"""Write a GGUF with a Qwen3.5 model's shapes and random weights, for measuring speed. llama.cpp loads it too.

    python tools/synthetic_gguf.py 0.8b OUT.gguf

Each tensor has the type that llama.cpp's Q4_K_M gives it. There is no tokenizer; the output means nothing.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

from forerun.core import quant
from forerun.core.files import replacing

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


SHAPES = {
    "0.8b": Shape(24, 1024, 3584, 8, 2, 16, True),
    "27b": Shape(64, 5120, 17408, 24, 4, 48, False),
    "35b-a3b-cut": Shape(4, 2048, 512, 16, 2, 32, False, 256, VOCABULARY // 10),  # a tenth of Qwen3.6-35B-A3B
}

Matrix = tuple[str, *tuple[int, ...]]
"""Type and shape."""


def listing(shape: Shape, random: np.random.Generator) -> dict[str, Matrix | np.ndarray]:
    width, values = shape.width, shape.value_heads * STATE
    mixed, queries, keys = 2 * KEY_HEADS * STATE + values, shape.heads * HEAD_DIM, shape.kv_heads * HEAD_DIM
    tensors: dict[str, Matrix | np.ndarray] = {"output_norm.weight": np.ones(width)}
    tensors["token_embd.weight"] = ("Q6_K" if shape.tied else "Q4_K", shape.vocabulary, width)
    if not shape.tied:
        tensors["output.weight"] = ("Q6_K", shape.vocabulary, width)
    eighth = shape.layers // 8
    for index in range(shape.layers):
        finer = not eighth <= index < shape.layers - eighth or (index - eighth) % 3 == 2
        varied = "Q6_K" if finer else "Q4_K"
        layer: dict[str, Matrix | np.ndarray] = {
            "attn_norm": np.ones(width),
            "post_attention_norm": np.ones(width),
            "ffn_gate": ("Q4_K", shape.ffn, width),
            "ffn_up": ("Q4_K", shape.ffn, width),
            "ffn_down": (varied, width, shape.ffn),
        }
        if shape.experts:
            for part in "gate", "up", "down":
                kind, *sizes = layer[f"ffn_{part}_shexp"] = layer.pop(f"ffn_{part}")
                layer[f"ffn_{part}_exps"] = (kind, shape.experts, *sizes)
            layer["ffn_gate_inp"] = random.normal(size=(shape.experts, width)) / width**0.5
            layer["ffn_gate_inp_shexp"] = random.normal(size=width) / width**0.5
        if index % 4 == 3:
            layer |= {f"attn_{part}_norm": np.ones(HEAD_DIM) for part in "qk"}
            layer |= {"attn_q": ("Q4_K", 2 * queries, width), "attn_output": ("Q4_K", width, queries)}
            layer |= {"attn_k": ("Q4_K", keys, width), "attn_v": (varied, keys, width)}
        else:
            layer |= {f"ssm_{part}": ("Q4_K", shape.value_heads, width) for part in ("alpha", "beta")}
            layer |= {"attn_qkv": (varied, mixed, width), "attn_gate": ("Q4_K", values, width)}
            layer |= {"ssm_out": ("Q4_K", width, values), "ssm_norm": np.ones(STATE)}
            layer["ssm_conv1d"] = random.normal(size=(mixed, TAPS)) / 2
            tensors[f"blk.{index}.ssm_a"] = -random.uniform(0.5, 2, shape.value_heads)
            tensors[f"blk.{index}.ssm_dt.bias"] = random.uniform(-4, -1, shape.value_heads)
        tensors |= {f"blk.{index}.{name}.weight": tensor for name, tensor in layer.items()}
    return tensors


def random_blocks(matrix: Matrix, random: np.random.Generator) -> np.ndarray:
    """Random codes, with factors that centre the weights and give a row a length of about 1."""
    kind, rows, columns = matrix[0], int(np.prod(matrix[1:-1])), matrix[-1]
    size = quant.TYPES[kind].block_bytes
    blocks = np.frombuffer(random.bytes(rows * columns // 256 * size), np.uint8).reshape(-1, size).copy()
    factors, ratios = (slice(0, 4), [1, 7.5]) if kind == "Q4_K" else (slice(size - 2, size), [1])
    blocks[:, factors] = np.float16(ratios).view(np.uint8)
    spread = quant.dequantize(kind, blocks[:256]).std()
    blocks[:, factors] = np.float16(np.divide(ratios, spread * columns**0.5)).view(np.uint8)
    return blocks.reshape(rows, -1)


def write(shape: Shape, path: Path) -> None:
    family = "qwen35moe" if shape.experts else "qwen35"
    random, writer = np.random.default_rng(0), gguf.GGUFWriter(path, family)
    counts = {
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
        counts |= {"expert_count": shape.experts, "expert_used_count": 8}
        counts |= {"expert_feed_forward_length": shape.ffn, "expert_shared_feed_forward_length": shape.ffn}
    for key, count in counts.items():
        writer.add_uint32(f"{family}.{key}", count)
    writer.add_float32(f"{family}.attention.layer_norm_rms_epsilon", 1e-6)
    writer.add_float32(f"{family}.rope.freq_base", 1e7)
    writer.add_array(f"{family}.rope.dimension_sections", [11, 11, 10, 0])
    writer.add_string("tokenizer.ggml.model", "none")
    tensors = listing(shape, random)
    for name, tensor in tensors.items():
        kind, *sizes = tensor if isinstance(tensor, tuple) else ("F32", *tensor.shape)
        nbytes = quant.TYPES[kind].row_bytes(int(np.prod(sizes)))
        writer.add_tensor_info(name, sizes, np.dtype(np.float32), nbytes, gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in tensors.values():
        writer.write_tensor_data(
            random_blocks(tensor, random) if isinstance(tensor, tuple) else np.float32(tensor)
        )
    writer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    with replacing(arguments.out) as temporary:
        write(SHAPES[arguments.shape], temporary)
