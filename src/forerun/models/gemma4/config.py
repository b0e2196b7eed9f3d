"""Reads Gemma 4's settings. Each layer is read as a model of its own, from the settings that apply to it."""

from dataclasses import replace
from typing import Any

from forerun.contracts.ops import GELU_TANH
from forerun.layers.experts import MixtureSpec
from forerun.layers.feed_forward import FeedForwardSpec
from forerun.layers.transformer import ModelConfig
from forerun.layers.weights import Weights
from forerun.models.common.config import (
    MAX_HEADS,
    MAX_LAYERS,
    MAX_WIDTH,
    PATTERN,
    SCALE_RANGE,
    config_from_gguf,
    config_from_json,
    every_few,
    flagged_biases,
    mixture_from_gguf,
    read_mixture,
    sliding_from_gguf,
    text_config,
    windows_from_json,
)
from forerun.models.common.fields import Fields
from forerun.models.common.rope import MAX_CONTEXT
from forerun.models.gemma4.network import Gemma4AttentionSpec, Gemma4Config, Gemma4LayerSpec

PERIOD = 6

_DEFAULTS = {
    "vocab_size": 262144,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "tie_word_embeddings": True,
}
_UNIFIED_DEFAULTS = {
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
}
_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def _layer(
    alone: ModelConfig, window: int, projected: str, mixture: MixtureSpec | None, input_width: int
) -> Gemma4LayerSpec:
    [plain] = alone.layers
    assert isinstance(plain.feed_forward, FeedForwardSpec)
    dense = replace(plain.feed_forward, activation=GELU_TANH)
    own: dict[str, Any] = {"window": window, "scale": 1.0, "qk_norm": True, "projected": projected}
    return Gemma4LayerSpec(
        mixer=Gemma4AttentionSpec(**vars(plain.mixer) | own),
        feed_forward=replace(mixture, activation=GELU_TANH) if mixture else dense,
        post_norms=True,
        dense=dense,
        input_width=input_width,
    )


def _model(alone: ModelConfig, settings: Fields, layers: list[Gemma4LayerSpec]) -> Gemma4Config:
    cap = settings.number("final_logit_softcapping", 0, SCALE_RANGE[1], 0)
    own = {"layers": tuple(layers), "embedding_scale": alone.width**0.5, "logit_softcap": cap}
    model, latest = Gemma4Config(**vars(alone) | own), {}
    for index, spec in enumerate(model.attention):
        if spec.state:
            latest[spec.window] = spec.kv_heads, spec.head_dim
        elif latest.get(spec.window) != (spec.kv_heads, spec.head_dim):
            raise settings.error(f"layer {index} shares K/V, but no layer before it has any of its kind")
    return model


def _overrides(config: Fields, windows: list[int]) -> dict[int, dict[str, Any]]:
    """By layer, what differs from the model's settings. Older configs name only the far layers' sizes."""
    if config.get("per_layer_config") is not None:
        listed = config.section("per_layer_config")
        names = [*config.get("per_layer_config")]
        if not all(name.isdecimal() and len(name) < 9 and listed.section(name) for name in names):
            raise config.bad("per_layer_config", "an object for each layer's number")
        return {int(name): listed.get(name, {}) for name in names}
    far = {"head_dim": config.get("global_head_dim")}
    if config.flag("attention_k_eq_v") and config.get("num_global_key_value_heads"):
        far["num_key_value_heads"] = config.get("num_global_key_value_heads")
    return {index: far for index, window in enumerate(windows) if not window}


def from_json(outer: Fields) -> Gemma4Config:
    config = text_config(outer)
    if "unified" in outer.get("model_type"):
        config = config.with_defaults(_UNIFIED_DEFAULTS)
    config = config.with_defaults(_DEFAULTS)
    config.only("hidden_activation", "gelu_pytorch_tanh")
    config.only("use_bidirectional_attention", "vision", False)
    depth = config.integer("num_hidden_layers", 1, MAX_LAYERS)
    windows = windows_from_json(
        config, config.integer("sliding_window", 1, MAX_CONTEXT), every_few(PERIOD, depth)
    )
    windows[-1] = 0  # as transformers makes it, whatever the config says
    first_borrower = depth - config.integer("num_kv_shared_layers", 0, depth - 1, 0)
    input_width = config.integer("hidden_size_per_layer_input", 0, MAX_WIDTH, 0)
    mixture = None
    if config.flag("enable_moe_block"):
        config = config.with_aliases({"moe_intermediate_size": "expert_intermediate_size"})
        mixture = read_mixture(config, "num_experts", "top_k_experts", "moe_intermediate_size")

    plain = config.without("hidden_act", "final_logit_softcapping", "num_experts", "rope_scaling")
    overrides, layers = _overrides(config, windows), []
    for index, window in enumerate(windows):
        kind, borrows = "sliding_attention" if window else "full_attention", index >= first_borrower
        doubled = borrows and config.flag("use_double_wide_mlp")
        own = {
            "num_hidden_layers": 1,
            "rope_parameters": config.section("rope_parameters").get(kind, _ROPES[kind]),
            "intermediate_size": config.integer("intermediate_size", 1, MAX_WIDTH) * (1 + doubled),
        }
        alone = config_from_json(
            plain.with_values(own | overrides.get(index, {})), biases=flagged_biases(config, mlp=False)
        )
        projected = "q" if borrows else "qk" if config.flag("attention_k_eq_v") and not window else "qkv"
        layers.append(_layer(alone, window, projected, mixture, input_width))
    return _model(alone, config, layers)


def from_gguf(keys: Fields, tensors: Weights) -> Gemma4Config:
    depth = keys.integer("block_count", 1, MAX_LAYERS)
    window = keys.integer("attention.sliding_window", 1, MAX_CONTEXT)
    first_borrower = depth - keys.integer("attention.shared_kv_layers", 0, depth - 1, 0)
    input_width = keys.integer("embedding_length_per_layer_input", 0, MAX_WIDTH, 0)
    mixture = mixture_from_gguf(keys) if keys.get("expert_count") else None
    kv_heads = keys.integers("attention.head_count_kv", depth, 1, MAX_HEADS)
    widths = keys.integers("feed_forward_length", depth, 1, MAX_WIDTH)

    far = keys.without(PATTERN, "final_logit_softcapping", "hidden_activation", "expert_count")
    names = "attention.key_length", "attention.value_length", "rope.dimension_count", "rope.freq_base"
    near = far.with_values({name: keys.get(f"{name}_swa") for name in names})
    unscaled = {name: tensor for name, tensor in tensors.items() if name != "rope_freqs.weight"}
    layers = []
    for index, slides in enumerate(sliding_from_gguf(keys, depth, PERIOD)):
        own = {
            "block_count": 1,
            "attention.head_count_kv": kv_heads[index],
            "feed_forward_length": widths[index],
        }
        alone = config_from_gguf((near if slides else far).with_values(own), unscaled if slides else tensors)
        has_values = any(f"blk.{index}.attn_{name}.weight" in tensors for name in ("v", "qkv"))
        projected = "q" if index >= first_borrower else "qkv" if has_values or slides else "qk"
        layers.append(_layer(alone, window * slides, projected, mixture, input_width))
    return _model(alone, keys, layers)
