"""A tiny random DeepSeek-V4 and its drafter. Every value is exact in each type that its files store it in."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from forerun.models.architecture import read_config
from forerun.models.deepseek4.network import layer_tensors, model_tensors
from forerun.weights import quant
from forerun.weights.stored import StoredTensor
from tests.support.files import write_gguf
from tests.support.tiny import write_folder

CONFIG = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "vocab_size": 288,
    "hidden_size": 32,
    "num_hidden_layers": 4,
    "compress_ratios": [0, 4, 128, 4, 0],
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "qk_rope_head_dim": 8,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 16,
    "sliding_window": 12,
    "index_n_heads": 16,
    "index_head_dim": 16,
    "index_topk": 6,
    "hc_mult": 4,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 5,
    "n_routed_experts": 6,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "num_hash_layers": 1,
    "moe_intermediate_size": 32,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "scoring_func": "sqrtsoftplus",
    "swiglu_limit": 1.0,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "compress_rope_theta": 1.6e5,
    "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256},
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
BLOCK, RANK, NOISE, TAPS = 5, 16, 287, [1, 3]

E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_FP8 = re.compile(r".*(wq_a|wq_b|attn\.wkv|wo_a|wo_b|shared_experts\.w\d)\.weight")


def _drawn(random, *shape, spread=None, mean=0.0):
    """Four significant bits, in multiples of 2 ** -12."""
    values = random.normal(mean, spread or shape[-1] ** -0.5, shape).astype(np.float32)
    return np.trunc((values.view(np.uint32) & 0xFFF00000).view(np.float32) * 4096) / 4096


def _streams(random, name, gates, scales):
    shapes = {"fn": (gates, 4 * 32), "base": (gates,), "scale": (scales,)}
    return {f"{name}_{part}": _drawn(random, *shape) for part, shape in shapes.items()}


def _layer(random, ratio, hashed):
    shapes = dict.fromkeys(["attn.wq_a", "attn.wkv", "attn.wo_b"], (32, 32))
    shapes |= {"attn.wq_b": (128, 32), "attn.wo_a": (32, 64), "ffn.gate": (6, 32)}
    shapes |= {f"ffn.shared_experts.w{n}": (32, 32) for n in (1, 2, 3)}
    norms = dict.fromkeys(["attn_norm", "ffn_norm", "attn.q_norm", "attn.kv_norm"], 32)
    weights = _streams(random, "hc_attn", 24, 3) | _streams(random, "hc_ffn", 24, 3)
    weights["attn.attn_sink"] = _drawn(random, 4, spread=1)
    compressors = {0: {}, 128: {"attn": 32}, 4: {"attn": 32, "attn.indexer": 16}}[ratio]
    for owner, width in compressors.items():
        inputs = 2 * width if ratio == 4 else width
        shapes |= {f"{owner}.compressor.{part}": (inputs, 32) for part in ("wkv", "wgate")}
        weights[f"{owner}.compressor.ape"] = _drawn(random, ratio, inputs, spread=1)
        norms[f"{owner}.compressor.norm"] = width
    if ratio == 4:
        shapes |= {"attn.indexer.wq_b": (256, 32), "attn.indexer.weights_proj": (16, 32)}
    if hashed:
        weights["ffn.gate.tid2eid"] = np.argsort(random.rand(288, 6))[:, :2].copy()
    else:
        weights["ffn.gate.bias"] = _drawn(random, 6)
    for expert, part in np.ndindex(6, 3):
        weights[f"ffn.experts.{expert}.w{part + 1}.weight"] = E2M1[random.randint(0, 16, (32, 32))] / 16
    weights |= {f"{name}.weight": _drawn(random, *shape) for name, shape in shapes.items()}
    return weights | {
        f"{name}.weight": _drawn(random, size, spread=0.2, mean=1) for name, size in norms.items()
    }


def deepseek_weights():
    """By DeepSeek's names."""
    random = np.random.RandomState(0)
    weights = {f"{name}.weight": _drawn(random, 288, 32, spread=0.4) for name in ("embed", "head")}
    weights |= _streams(random, "hc_head", 4, 1) | {"norm.weight": _drawn(random, 32, spread=0.2, mean=1)}
    for index, ratio in enumerate(CONFIG["compress_ratios"][:4]):
        weights |= {f"layers.{index}.{name}": w for name, w in _layer(random, ratio, index == 0).items()}
    return weights


def drafter_weights():
    """Two stages, named as the layers of a model; and the rest, named as in ds4's file."""
    random = np.random.RandomState(1)
    stages = {f"layers.{n}.{name}": w for n in range(2) for name, w in _layer(random, 0, False).items()}
    rest = {f"mtp.1.{name}": w for name, w in _streams(random, "hc_head", 4, 1).items()}
    rest |= {f"mtp.{name}": _drawn(random, 32, spread=0.2, mean=1) for name in ("0.main_norm", "1.norm")}
    rest |= {f"mtp.1.markov_head.markov_w{n}": _drawn(random, 288, RANK, spread=0.5) for n in (1, 2)}
    rest |= {
        "mtp.0.main_proj": _drawn(random, 32, 64),
        "mtp.1.confidence_head.proj": _drawn(random, 1, 32 + RANK),
    }
    return stages, {f"{name}.weight": w for name, w in rest.items()}


def write_safetensors(path, tensors):
    """Each tensor is a type's name, and an array of its shape and item size."""
    header, end = {}, 0
    for name, (kind, array) in tensors.items():
        header[name] = {"dtype": kind, "shape": array.shape, "data_offsets": [end, end := end + array.nbytes]}
    text = json.dumps(header).encode()
    data = b"".join(array.tobytes() for _, array in tensors.values())
    Path(path).write_bytes(len(text).to_bytes(8, "little") + text + data)


def deepseek_folder(path, stored="F32", weights=None, **config):
    """`stored` is F32; or FP4 for the experts, and BF16; or `released`, which adds FP8 for large matrices."""
    weights, config = weights or deepseek_weights(), CONFIG | config
    if stored == "F32":
        return write_folder(path, config, weights)
    tensors = {}
    for name, values in weights.items():
        scale = name.replace(".weight", ".scale")
        if ".experts." in name:
            codes = np.argmax(values[..., None] * 16 == E2M1, axis=-1).astype(np.uint8)
            tensors[name] = "I8", codes[:, ::2] | codes[:, 1::2] << 4
            tensors[scale] = "F8_E8M0", np.full((32, 1), 127 - 4, np.uint8)
        elif stored == "released" and _FP8.fullmatch(name):
            import torch

            tensors[name] = (
                "F8_E4M3",
                torch.tensor(values * 8).to(torch.float8_e4m3fn).view(torch.uint8).numpy(),
            )
            tensors[scale] = "F8_E8M0", np.full([-(-size // 128) for size in values.shape], 127 - 3, np.uint8)
        elif "tid2eid" in name:
            tensors[name] = "I64", values.astype(np.int64)
        else:
            tensors[name] = "BF16", (values.view(np.uint32) >> 16).astype(np.uint16)
    scheme = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    path = write_folder(path, config | ({"quantization_config": scheme} if stored == "released" else {}), {})
    write_safetensors(path / "model.safetensors", tensors)
    return path


_SAVED_AS = {
    "mlp.": "ffn.",
    "shared_expert.": "shared_experts.",
    "gate_proj": "w1",
    "up_proj": "w3",
    "down_proj": "w2",
}


def support_file(path, **keys):
    """As ds4 lays it out."""
    (stages, tensors), stage = drafter_weights(), replace(read_config(CONFIG, "")[1], hash_layers=0)
    for number in range(2):
        for ours, name, _ in layer_tensors(stage, 0):
            for listed, saved in _SAVED_AS.items():
                name = name.replace(listed, saved)
            stem, _, part = f"layers.{number}.{name}".rpartition(".")
            stack = [stages[f"{stem}.{e}.{part}.weight"] for e in range(6)] if "_exps" in ours else None
            tensors[f"mtp.{number}.{ours}"] = np.stack(stack) if stack else stages[f"{stem}.{part}"]
    own = {
        "block_size": BLOCK,
        "markov_rank": RANK,
        "noise_token_id": NOISE,
        "target_layer_ids": TAPS,
    }
    own |= {"stage_count": 2, "n_layers": 2} | keys
    return write_gguf(
        path, tensors, {f"dspark.{key}": value for key, value in own.items()}, "deepseek4-dspark"
    )


def hollow_flash(ratios=(0, 0, *[4, 128] * 20, 4), hash_layers=3):
    """V4-Flash's config, and its tensors in ds4's types. They are made of ones when they are read."""
    flash = {"vocab_size": 129280, "hidden_size": 4096, "num_attention_heads": 64, "head_dim": 512}
    flash |= {"compress_ratios": [*ratios], "num_hidden_layers": len(ratios), "num_hash_layers": hash_layers}
    flash |= {"q_lora_rank": 1024, "o_groups": 8, "o_lora_rank": 1024, "qk_rope_head_dim": 64}
    flash |= {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 512, "sliding_window": 128}
    flash |= {"n_routed_experts": 256, "num_experts_per_tok": 6, "moe_intermediate_size": 2048}
    _, config = read_config(CONFIG | flash, "")
    kinds = {"down_exps": "Q2_K", "_exps": "IQ2_XXS", "tid2eid": "F32", "indexer": "F16", "output.": "Q8_0"}
    kinds |= dict.fromkeys(["hc_", "compressor", "gate_inp", "token_embd"], "F16") | {"": "Q8_0"}

    def hollow(name, shape):
        kind = next(kind for word, kind in kinds.items() if word in name) if shape[1:] else "F32"
        return StoredTensor(
            name,
            kind,
            shape,
            name,
            lambda start, stop: quant.quantize(kind, np.ones((stop - start, shape[-1]), np.float32)),
        )

    return config, {name: hollow(name, shape) for name, _, shape in model_tensors(config)}
