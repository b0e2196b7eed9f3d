"""Mistral is Llama with a window, and Mixtral adds experts. Ministral 3's queries grow with the position."""

from dataclasses import replace

from forerun.layers.experts import MixtureSpec
from forerun.layers.transformer import ModelConfig
from forerun.layers.weights import Weights
from forerun.models import llama
from forerun.models.common.config import (
    config_from_json,
    read_mixture,
    text_config,
    windows_from_json,
)
from forerun.models.common.fields import Fields
from forerun.models.common.rope import MAX_CONTEXT, rope_section, without_rope_keys, yarn_magnitude
from forerun.models.family import Family

_MIXTRAL_DEFAULTS = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "sliding_window": None,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}


_OLLAMAS_KEYS = {
    "rope.scaling.yarn_beta_fast": "rope.scaling.beta_fast",
    "rope.scaling.yarn_beta_slow": "rope.scaling.beta_slow",
    "rope.scaling.yarn_log_multiplier": "rope.scaling.mscale_all_dim",
    "attention.temperature_scale": "rope.scaling_beta",
}


def _from_json(config: Fields, mixture: MixtureSpec | None = None) -> ModelConfig:
    config = config.with_defaults({"num_key_value_heads": 8})
    model = config_from_json(config, mixture=mixture)
    window = config.with_defaults({"sliding_window": 4096}).integer("sliding_window", 0, MAX_CONTEXT, 0)
    return model.with_attention(window=windows_from_json(config, window, [True] * model.depth))


def _mixtral_from_json(config: Fields) -> ModelConfig:
    config = config.with_defaults(_MIXTRAL_DEFAULTS)
    return _from_json(
        config, read_mixture(config, "num_local_experts", "num_experts_per_tok", "intermediate_size")
    )


def _with_query_growth(model: ModelConfig, fields: Fields, growth_key: str, original_key: str) -> ModelConfig:
    if not (growth := fields.number(growth_key, 0, 100, 0)):
        return model
    [rope], original = model.ropes, fields.integer(original_key, 1, MAX_CONTEXT)
    return model.with_attention(rope=replace(rope, query_growth=growth, original=original))


def _mistral3_from_json(outer: Fields) -> ModelConfig:
    """The multimodal checkpoints hold a Mistral or a Ministral 3."""
    config = text_config(outer)
    config.only("model_type", "mistral", "ministral", "ministral3")
    if config.get("model_type") != "ministral3":
        return _from_json(config)
    config = config.with_defaults({"sliding_window": None, "head_dim": 128, "rms_norm_eps": 1e-5})
    rope, key = rope_section(config), "llama_4_scaling_beta"
    if not rope.values:
        raise config.bad("rope_parameters", "an object")
    return _with_query_growth(
        _from_json(without_rope_keys(config, key)), rope, key, "original_max_position_embeddings"
    )


def _mistral3_from_gguf(keys: Fields, tensors: Weights) -> ModelConfig:
    keys, key = keys.with_aliases(_OLLAMAS_KEYS), "rope.scaling.yarn_log_multiplier"
    if weight := keys.number(key, 0, 100, 0):
        factor = keys.number("rope.scaling.factor", 0, MAX_CONTEXT, 1)
        magnitude = yarn_magnitude(factor) / yarn_magnitude(factor, weight)
        keys = keys.without(key).with_defaults({"rope.scaling.yarn_attn_factor": magnitude})
    model = llama.from_gguf(keys, tensors)
    return _with_query_growth(
        model, keys, "attention.temperature_scale", "rope.scaling.original_context_length"
    )


MISTRAL = Family(
    name="mistral",
    model_types=("mistral", "ministral"),
    architectures=("mistral",),
    example="mistralai/Mistral-7B-Instruct-v0.3",
    from_json=_from_json,
    from_gguf=llama.from_gguf,
)

MISTRAL3 = Family(
    name="mistral3",
    model_types=("mistral3", "ministral3"),
    architectures=("mistral3",),
    example="mistralai/Ministral-3-3B-Instruct-2512",
    from_json=_mistral3_from_json,
    from_gguf=_mistral3_from_gguf,
    interleaved_rope=True,
)

MIXTRAL = Family(
    name="mixtral",
    model_types=("mixtral",),
    architectures=(),
    example="mistralai/Mixtral-8x7B-Instruct-v0.1",
    sparse=True,
    from_json=_mixtral_from_json,
    from_gguf=llama.from_gguf,
    renames={
        "block_sparse_moe": "mlp",
        r"\.w1\.": ".gate_proj.",
        r"\.w3\.": ".up_proj.",
        r"\.w2\.": ".down_proj.",
    },
)
