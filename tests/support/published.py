"""The sizes and switches of released models, under the keys of their configs, and their makers' counts."""

from typing import NamedTuple


class Published(NamedTuple):
    config: dict
    billions: float
    """Of the language model's parameters, to as many digits as were published."""


def _sizes(model_type, vocabulary, width, ffn, layers, heads, kv_heads, **rest):
    names = (
        "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    )
    sizes = zip(names.split(), (vocabulary, width, ffn, layers, heads, kv_heads), strict=True)
    return {"model_type": model_type, **dict(sizes), **rest}


def _multimodal(model_type, text):
    return {"model_type": model_type, "text_config": text, "vision_config": {}}


def _gpt_oss(layers, experts):
    yarn = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
    own = {"head_dim": 64, "num_local_experts": experts, "num_experts_per_tok": 4, "swiglu_limit": 7.0}
    return _sizes("gpt_oss", 201088, 2880, 2880, layers, 64, 8, rope_scaling=yarn, attention_bias=True, **own)


def _gemma4(kind, *sizes, **rest):
    usual = {"head_dim": 256, "global_head_dim": 512, "hidden_size_per_layer_input": 0, "num_experts": None}
    usual |= {
        "final_logit_softcapping": 30.0,
        "use_bidirectional_attention": "vision",
        "sliding_window": 1024,
    }
    if "num_global_key_value_heads" in rest:
        usual["attention_k_eq_v"] = True
    return _multimodal(kind, _sizes(f"{kind}_text", 262144, *sizes, **usual | rest))


def _long_rope(pairs):
    return {"type": "longrope", "short_factor": [1.0] * pairs, "long_factor": [2.0] * pairs}


_EDGE = {"hidden_size_per_layer_input": 256, "sliding_window": 512, "use_bidirectional_attention": None}
_QWEN38 = {
    "head_dim": 256,
    "linear_num_value_heads": 48,
    "output_gate_type": "swish",
    "attn_output_gate": True,
}
_QWEN38["rope_parameters"] = {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}
_NEXT = {"head_dim": 256, "num_experts": 512, "num_experts_per_tok": 10, "partial_rotary_factor": 0.25}
_NEXT |= {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, "mlp_only_layers": []}
_GLM = {"n_shared_experts": 1, "first_k_dense_replace": 1, "n_group": 1, "num_nextn_predict_layers": 1}
_AIR = _GLM | {"n_routed_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1408}
_AIR |= {"head_dim": 128, "attention_bias": True, "partial_rotary_factor": 0.5}
_FLASH = _GLM | {"n_routed_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1536}
_FLASH |= {"q_lora_rank": 768, "kv_lora_rank": 512, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64}
_FLASH |= {"v_head_dim": 256, "partial_rotary_factor": 1.0}
_MINISTRAL = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
}
_MINISTRAL |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
_QWEN_MOE = {"num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408}
_LONG = {"max_position_embeddings": 131072, "sliding_window": 262144, "rope_scaling": _long_rope(48)}

PUBLISHED = {
    "gpt-oss-20b": Published(_gpt_oss(24, 32), 20.9),
    "gpt-oss-120b": Published(_gpt_oss(36, 128), 116.8),
    "gemma-4-E4B": Published(_gemma4("gemma4", 2560, 10240, 42, 8, 2, num_kv_shared_layers=18, **_EDGE), 7.5),
    "gemma-4-12B": Published(
        _gemma4("gemma4_unified", 3840, 15360, 48, 16, 8, num_global_key_value_heads=1), 12
    ),
    "gemma-4-26B-A4B": Published(
        _gemma4(
            "gemma4",
            2816,
            2112,
            30,
            16,
            8,
            num_global_key_value_heads=2,
            enable_moe_block=True,
            num_experts=128,
            top_k_experts=8,
            moe_intermediate_size=704,
        ),
        25.2,
    ),
    "gemma-4-31B": Published(_gemma4("gemma4", 5376, 21504, 60, 32, 16, num_global_key_value_heads=4), 30.7),
    "Qwen3.8-27B": Published(
        _multimodal("qwen3_5", _sizes("qwen3_5_text", 248320, 5120, 17408, 64, 24, 4, **_QWEN38)), 27
    ),
    "Qwen3-Coder-Next": Published(_sizes("qwen3_next", 151936, 2048, 5120, 48, 16, 2, **_NEXT), 80),
    "GLM-4.5-Air": Published(_sizes("glm4_moe", 151552, 4096, 10944, 46, 96, 8, **_AIR), 106),
    "GLM-4.7-Flash": Published(_sizes("glm4_moe_lite", 154880, 2048, 10240, 47, 20, 20, **_FLASH), 30),
    "Muse-Glimmer-30B": Published(
        _multimodal("muse_glimmer", _sizes("muse_glimmer_text", 202048, 6656, 19968, 52, 32, 2)), 28
    ),
    "Mistral-Small-3.2": Published(
        _multimodal(
            "mistral3", _sizes("mistral", 131072, 5120, 32768, 40, 32, 8, head_dim=128, sliding_window=None)
        ),
        24,
    ),
    "Ministral-3-8B": Published(
        _multimodal(
            "mistral3", _sizes("ministral3", 131072, 4096, 14336, 34, 32, 8, rope_parameters=_MINISTRAL)
        ),
        8.4,
    ),
    "Mixtral-8x7B": Published(_sizes("mixtral", 32000, 4096, 14336, 32, 32, 8), 46.7),
    "Qwen1.5-MoE-A2.7B": Published(
        _sizes(
            "qwen2_moe", 151936, 2048, 5632, 24, 16, 16, shared_expert_intermediate_size=5632, **_QWEN_MOE
        ),
        14.3,
    ),
    "Phi-3.5-mini": Published(_sizes("phi3", 32064, 3072, 8192, 32, 32, 32, **_LONG), 3.8),
    "Phi-4-mini": Published(
        _sizes(
            "phi3",
            200064,
            3072,
            8192,
            32,
            24,
            8,
            partial_rotary_factor=0.75,
            tie_word_embeddings=True,
            **_LONG,
        ),
        3.8,
    ),
    "phi-4": Published(_sizes("phi3", 100352, 5120, 17920, 40, 40, 10, max_position_embeddings=16384), 14),
}
