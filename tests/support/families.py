"""Tiny random models whose tensors transformers names and shapes. Each has all of its family's switches on.

The configs are in the form in which the families were released, not the one that transformers saves.
"""

import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from tests.support.logits import auto_class
from tests.support.tiny import fill_vocabulary, write_folder

WINDOW = 24

_SHARED = {
    "vocab_size": 288,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_NEAR, _FAR = "sliding_attention", "full_attention"
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN_EXPERTS = _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 64}
_GLM = _EXPERTS | {
    "n_routed_experts": 4,
    "n_shared_experts": 2,
    "routed_scaling_factor": 1.8,
    "norm_topk_prob": True,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "num_nextn_predict_layers": 0,
    "rope_theta": 1e4,
}
_GEMMA = {
    "head_dim": 8,
    "global_head_dim": 16,
    "sliding_window": WINDOW,
    "layer_types": [_NEAR, _FAR],
    "final_logit_softcapping": 5.0,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "moe_intermediate_size": None,
    "tie_word_embeddings": True,
    "rope_parameters": {
        _NEAR: {"rope_type": "default", "rope_theta": 100.0},
        _FAR: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e4},
    },
}
_KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}


def _text(model_type, name, **config):
    return {"architectures": [f"{name}ForCausalLM"], "model_type": model_type, **_SHARED, **config}


def _multimodal(model_type, name, text_type, outer, **config):
    text = {"model_type": text_type, **_SHARED, **config}
    own = {
        "architectures": [f"{name}ForConditionalGeneration"],
        "model_type": model_type,
        "text_config": text,
    }
    return own | {"tie_word_embeddings": text["tie_word_embeddings"]} | outer


CONFIGS = {
    "gpt-oss": _text(
        "gpt_oss",
        "GptOss",
        head_dim=16,
        num_local_experts=4,
        num_experts_per_tok=2,
        sliding_window=WINDOW,
        attention_bias=True,
        swiglu_limit=7.0,
        rope_theta=150000,
        rope_scaling={
            "rope_type": "yarn",
            "factor": 32.0,
            "original_max_position_embeddings": 128,
            "truncate": False,
        },
    ),
    "gemma4-e": _multimodal(
        "gemma4",
        "Gemma4",
        "gemma4_text",
        {},
        **_GEMMA
        | {
            "num_hidden_layers": 5,
            "layer_types": [_NEAR, _FAR, _NEAR, _NEAR, _FAR],
            "num_kv_shared_layers": 2,
        }
        | {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 288, "use_double_wide_mlp": True},
    ),
    "gemma4-moe": _text(
        "gemma4_text",
        "Gemma4",
        **_GEMMA
        | _KEYS_AS_VALUES
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
        | {"moe_intermediate_size": 32},
    ),
    "gemma4-unified": _multimodal(
        "gemma4_unified", "Gemma4Unified", "gemma4_unified_text", {}, **_GEMMA | _KEYS_AS_VALUES
    ),
    "qwen3next": _text(
        "qwen3_next",
        "Qwen3Next",
        **_QWEN_EXPERTS | {"shared_expert_intermediate_size": 32, "num_experts": 3},
        head_dim=8,
        partial_rotary_factor=0.5,
        full_attention_interval=2,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=4,
        linear_value_head_dim=8,
        linear_conv_kernel_dim=4,
        rope_theta=1e4,
    ),
    "glm4moe": _text(
        "glm4_moe",
        "Glm4Moe",
        **_GLM,
        head_dim=16,
        partial_rotary_factor=0.5,
        attention_bias=True,
        use_qk_norm=True,
    ),
    "glm4-flash": _text(
        "glm4_moe_lite",
        "Glm4MoeLite",
        **_GLM,
        num_key_value_heads=4,
        q_lora_rank=24,
        kv_lora_rank=32,
        qk_nope_head_dim=12,
        qk_rope_head_dim=8,
        v_head_dim=16,
    ),
    "muse-glimmer": _multimodal(
        "muse_glimmer",
        "MuseGlimmer",
        "muse_glimmer_text",
        {"vision_config": _VISION, "out_hidden_size": 64, "projector_hidden_size": 16},
        head_dim=16,
        sliding_window=WINDOW,
        layer_types=[_NEAR, _FAR],
        layer_rope_theta=[500.0, 0],
        rope_parameters={"rope_type": "default", "rope_theta": 500.0},
        final_logit_softcapping=4.0,
        qk_scale_factor=1.5,
        output_multiplier=0.75,
    ),
    "ministral3": _multimodal(
        "mistral3",
        "Mistral3",
        "ministral3",
        {"vision_config": _VISION | {"model_type": "pixtral"}},
        head_dim=16,
        tie_word_embeddings=True,
        rope_parameters={
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 128.0,
            "original_max_position_embeddings": 32,
        }
        | {
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.3,
            "beta_fast": 4.0,
            "beta_slow": 1.0,
        },
    ),
    "qwen2moe": _text("qwen2_moe", "Qwen2Moe", **_QWEN_EXPERTS, rope_theta=1e4),
    "phi3": _text(
        "phi3",
        "Phi3",
        hidden_size=64,
        partial_rotary_factor=0.5,
        sliding_window=WINDOW,
        tie_word_embeddings=True,
        original_max_position_embeddings=64,
        rope_theta=1e4,
        rope_scaling={
            "type": "longrope",
            "short_factor": [1.0, 1.25, 1.5, 2.0],
            "long_factor": [1.5, 3.0, 8.0, 20.0],
        },
    ),
}


def _values(name, shape, config):
    """Exact in BF16. Gates reach gpt-oss's limit."""
    random = np.random.RandomState(zlib.crc32(name.encode()))
    if len(shape) > 1:
        gain = 4 if name.endswith("gate_up_proj") and config["model_type"] == "gpt_oss" else 1.5
        values = random.normal(0, gain * shape[-1] ** -0.5, shape)
    else:
        around_one = "norm" in name or name.endswith(("scale", "scalar"))
        values = random.normal(around_one * 0.7, 0.2, shape)
    return (np.float32(values).view(np.uint32) & 0xFFFF0000).view(np.float32)


def _with_mtp(weights, config):
    """transformers has no such head. Its layer is shaped as the last."""
    last, width = f"model.layers.{config['num_hidden_layers'] - 1}.", config["hidden_size"]
    shapes = {
        name.replace(last, "layers.0."): w.shape for name, w in weights.items() if name.startswith(last)
    }
    shapes |= {f"{name}.weight": (width,) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    shapes["fc.weight"] = width, 2 * width
    return weights | {f"mtp.{name}": _values(name, shape, config) for name, shape in shapes.items()}


def family_folder(name, path, **changes):
    import torch
    from transformers import AutoConfig

    config, path = CONFIGS[name], Path(path)
    config = config | (
        {"text_config": config["text_config"] | changes} if "text_config" in config else changes
    )
    path.mkdir(parents=True, exist_ok=True)
    (path / "config.json").write_text(json.dumps(config))
    settings = AutoConfig.from_pretrained(path)
    model = auto_class(settings).from_config(settings)
    for key, tensor in model.state_dict().items():
        tensor.copy_(torch.from_numpy(_values(key, tuple(tensor.shape), config)))
    model.save_pretrained(path)
    weights = load_file(path / "model.safetensors")
    fill_vocabulary(
        write_folder(path, config, _with_mtp(weights, config) if name == "qwen3next" else weights)
    )
    return path
