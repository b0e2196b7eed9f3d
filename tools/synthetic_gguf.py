"""Write a GGUF with a real model's shapes and random weights, for measuring speed. llama.cpp loads it too.

    python tools/synthetic_gguf.py 27b OUT.gguf [--drafter DRAFTER.gguf]
    python tools/synthetic_gguf.py v4-flash OUT.gguf --layers 28 [--drafter SUPPORT.gguf]

Qwen's tensors have the types of llama.cpp's Q4_K_M, and DeepSeek-V4's those of ds4's 2-bit file. There is no
tokenizer; the output means nothing, and neither does a drafter's acceptance.
"""

import argparse
import math
import mmap
import multiprocessing
import shutil
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import gguf
import numpy as np

from forerun.backends.cpu import cores
from forerun.models.common.fields import Fields
from forerun.models.deepseek4 import network
from forerun.models.deepseek4.config import config_from_gguf
from forerun.models.deepseek4.network import DeepSeek4Config
from forerun.util.files import replacing
from forerun.util.memory import format_bytes
from forerun.weights import quant

VOCABULARY, HEAD_DIM, KEY_HEADS, STATE, TAPS = 248320, 256, 16, 128, 4
MARKOV_RANK = 256

RUN_BYTES = 4 << 20
"""A matrix is runs of this size, each from a random place in a pool of twice the size."""

PIECE_BYTES = 64 << 20
MADV_POPULATE_WRITE = 23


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


class V4Shape(NamedTuple):
    layers: int = 43
    width: int = 4096
    ffn: int = 2048
    heads: int = 64
    rank: int = 1024
    experts: int = 256
    """Of which 6 are used."""
    vocabulary: int = 129280


SHAPES: dict[str, Shape | V4Shape] = {
    "0.8b": Shape(24, 1024, 3584, 8, 2, 16, True),
    "27b": Shape(64, 5120, 17408, 24, 4, 48, False),
    "35b-a3b-cut": Shape(4, 2048, 512, 16, 2, 32, False, 256, VOCABULARY // 10),  # a tenth of Qwen3.6-35B-A3B
    "v4-flash": V4Shape(),
    "v4-narrow": V4Shape(width=256, ffn=256, heads=8, rank=256, vocabulary=4096),  # for rehearsals
}


class Matrix(NamedTuple):
    kind: str
    shape: tuple[int, ...]
    gain: float = 1
    """About the length of a row."""

    @property
    def nbytes(self) -> int:
        return quant.TYPES[self.kind].row_bytes(math.prod(self.shape))


def matrix(kind: str, *shape: int) -> Matrix:
    return Matrix(kind, shape)


Tensors = dict[str, Matrix | np.ndarray]


class Contents(NamedTuple):
    family: str
    keys: dict[str, Any]
    tensors: Tensors


def _prefixed(family: str, keys: dict[str, Any]) -> dict[str, Any]:
    return {f"{family}.{key}": value for key, value in keys.items()} | {"tokenizer.ggml.model": "none"}


def listing(shape: Shape, random: np.random.Generator) -> Tensors:
    width, values = shape.width, shape.value_heads * STATE
    mixed, queries, keys = 2 * KEY_HEADS * STATE + values, shape.heads * HEAD_DIM, shape.kv_heads * HEAD_DIM
    tensors: Tensors = {"output_norm.weight": np.ones(width)}
    tensors["token_embd.weight"] = matrix("Q6_K" if shape.tied else "Q4_K", shape.vocabulary, width)
    if not shape.tied:
        tensors["output.weight"] = matrix("Q6_K", shape.vocabulary, width)
    eighth = shape.layers // 8
    for index in range(shape.layers):
        finer = not eighth <= index < shape.layers - eighth or (index - eighth) % 3 == 2
        varied = "Q6_K" if finer else "Q4_K"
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
    return Contents(family, _prefixed(family, keys), listing(shape, random))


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
    return Contents("dflash", _prefixed("dflash", own) | {"tokenizer.ggml.mask_token_id": 0}, tensors)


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
    return _prefixed("deepseek4", keys)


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
    return Contents("deepseek4-dspark", _prefixed("dspark", keys), tensors)


@cache
def random_blocks(kind: str, spread: float) -> np.ndarray:
    """A pool, a block to a row. Its weights have this spread, and no mean, which would outgrow all else."""
    random, size = np.random.default_rng(0), quant.TYPES[kind].block_bytes
    count = 2 * (RUN_BYTES // size)
    if kind == "F16":
        return np.float16(spread * random.standard_normal((count, 1), np.float32)).view(np.uint8)
    blocks = np.frombuffer(random.bytes(count * size), np.uint8).reshape(count, size).copy()
    start, ratios = {"Q4_K": (0, [1, 7.5]), "Q2_K": (80, [1, 1.5]), "Q6_K": (208, [1])}.get(kind, (0, [1]))
    factors = blocks[:, start : start + 2 * len(ratios)]
    factors[:] = np.float16(ratios).view(np.uint8)
    if kind == "Q4_K":  # each group's minimum follows its scale
        blocks[:, 8:12], blocks[:, 12:16] = blocks[:, 4:8], (blocks[:, 12:16] & 15) * 17
    elif kind == "Q2_K":
        blocks[:, :16] = (blocks[:, :16] & 15) * 17
    scale = spread / quant.dequantize(kind, blocks[:256]).std()
    factors[:] = np.float16(np.multiply(ratios, scale)).view(np.uint8)
    if kind == "Q4_0":  # its codes lean to one side, so half of the factors are negative
        factors[::2, 1] |= 128
    return blocks


class Piece(NamedTuple):
    """Whole blocks of a matrix, and their place in the file."""

    matrix: Matrix
    start: int
    nbytes: int


def _fill(path: Path, piece: Piece) -> None:
    """Through a mapping, since writes to one file wait for each other."""
    (kind, shape, gain), start, nbytes = piece
    pool, random = random_blocks(kind, gain / shape[-1] ** 0.5), np.random.default_rng(start)
    lead, run = start % mmap.ALLOCATIONGRANULARITY, len(pool) // 2
    with path.open("r+b") as file, mmap.mmap(file.fileno(), lead + nbytes, offset=start - lead) as mapped:
        if sys.platform == "linux":
            with suppress(OSError):  # an older kernel takes a fault for each page instead
                mapped.madvise(MADV_POPULATE_WRITE)
        for done in range(0, nbytes, run * pool.shape[1]):
            source = pool[random.integers(run) :][:run].reshape(-1)[: nbytes - done]
            mapped[lead + done : lead + done + len(source)] = source.data


def write_header(contents: Contents, path: Path) -> tuple[dict[str, int], int]:
    """Returns where each tensor goes, and the size that the file will have."""
    writer, offsets, end = gguf.GGUFWriter(path, contents.family), {}, 0
    adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32}
    adders |= {str: writer.add_string, list: writer.add_array}
    for key, value in contents.keys.items():
        adders[type(value)](key, value)
    for name, tensor in contents.tensors.items():
        if isinstance(tensor, Matrix):
            kind, nbytes = tensor.kind, tensor.nbytes
        else:
            kind, nbytes = "I32" if tensor.dtype == np.int32 else "F32", 4 * tensor.size
        writer.add_tensor_info(name, tensor.shape, np.dtype("f4"), nbytes, gguf.GGMLQuantizationType[kind])
        offsets[name], end = end, end + writer.ggml_pad(nbytes, writer.data_alignment)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    first = writer.ggml_pad(path.stat().st_size, writer.data_alignment)
    return {name: first + offset for name, offset in offsets.items()}, first + end


def contents_of(shape: Shape | V4Shape, drafter: bool = False) -> Contents:
    makers = (v4, v4_drafter) if isinstance(shape, V4Shape) else (qwen, qwen_drafter)
    return makers[drafter](shape, np.random.default_rng(0))


def write(shape: Shape | V4Shape, path: Path, drafter: bool = False) -> None:
    """The model, or its drafter. The bytes are the same with any number of cores."""
    contents, pieces = contents_of(shape, drafter), []
    offsets, size = write_header(contents, path)
    if size > (free := shutil.disk_usage(path).free):
        raise OSError(f"the file needs {format_bytes(size)}, but {path.parent} has {format_bytes(free)} free")
    with path.open("r+b") as file:
        file.truncate(size)
        for name, tensor in contents.tensors.items():
            if isinstance(tensor, Matrix):
                step = PIECE_BYTES - PIECE_BYTES % quant.TYPES[tensor.kind].block_bytes
                starts = range(0, tensor.nbytes, step)
                pieces += [Piece(tensor, offsets[name] + at, min(step, tensor.nbytes - at)) for at in starts]
            else:
                file.seek(offsets[name])
                file.write((tensor if tensor.dtype == np.int32 else np.float32(tensor)).tobytes())
    if size < 4 * PIECE_BYTES:
        for piece in pieces:
            _fill(path, piece)
        return
    with ProcessPoolExecutor(cores.thread_limit(), multiprocessing.get_context("spawn")) as workers:
        list(workers.map(partial(_fill, path), pieces))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("out", type=Path)
    parser.add_argument("--drafter", type=Path, metavar="FILE", help="write a DSpark drafter for it too")
    least = {"layers": 2, "experts": 8, "vocabulary": 256}
    for name in least:
        parser.add_argument(f"--{name}", type=int, metavar="N", help="in place of the real number")
    options = parser.parse_args()
    changes = {name: value for name in least if (value := getattr(options, name)) is not None}
    for name, value in changes.items():
        if value < least[name]:
            parser.error(f"--{name} must be at least {least[name]}")
    if "experts" in changes and not SHAPES[options.shape].experts:
        parser.error(f"{options.shape} has no experts")
    if options.drafter and options.drafter.resolve() == options.out.resolve():
        parser.error("the drafter needs a file of its own")
    for drafter, path in enumerate(filter(None, (options.out, options.drafter))):
        started = time.perf_counter()
        try:
            with replacing(path) as temporary:
                write(SHAPES[options.shape]._replace(**changes), temporary, bool(drafter))
        except OSError as error:
            sys.exit(f"cannot write {path}: {error}")
        print(
            f"{path}: {format_bytes(path.stat().st_size)} in {time.perf_counter() - started:.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
