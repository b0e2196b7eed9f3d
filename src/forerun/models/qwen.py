"""Qwen2 is Llama with biases. Qwen3 has a norm on each q and k head instead. Both may have experts."""

from dataclasses import replace

from forerun.layers.attention import QKV
from forerun.layers.experts import MixtureSpec
from forerun.layers.transformer import ModelConfig
from forerun.layers.weights import Weights
from forerun.models.common.config import (
    MAX_EXPERT_WIDTH,
    MAX_LAYERS,
    config_from_gguf,
    config_from_json,
    flagged_biases,
    mixture_from_gguf,
    read_mixture,
    windows_from_json,
)
from forerun.models.common.fields import Fields
from forerun.models.common.rope import MAX_CONTEXT
from forerun.models.family import Family


def _with_windows(config: Fields, model: ModelConfig) -> ModelConfig:
    if not config.flag("use_sliding_window"):
        return model
    window = config.with_defaults({"sliding_window": 4096}).integer("sliding_window", 0, MAX_CONTEXT, 0)
    first = config.integer("max_window_layers", 0, MAX_LAYERS, 28)
    sliding = [index >= first for index in range(model.depth)]
    return model.with_attention(window=windows_from_json(config, window, sliding))


def _qwen2_from_json(config: Fields) -> ModelConfig:
    return _with_windows(config, config_from_json(config, biases=QKV))


def qwen3_from_json(config: Fields, mixture: MixtureSpec | None = None) -> ModelConfig:
    if not mixture:  # whose heads share the width, by default
        config = config.with_values({"head_dim": config.get("head_dim", 128)})
    model = config_from_json(config, biases=flagged_biases(config, mlp=False), mixture=mixture)
    return _with_windows(config, model).with_attention(qk_norm=True)


def qwen3_from_gguf(keys: Fields, tensors: Weights, mixture: MixtureSpec | None = None) -> ModelConfig:
    return config_from_gguf(keys, tensors, mixture=mixture).with_attention(qk_norm=True)


def mixture_from_json(config: Fields) -> MixtureSpec:
    config.only("decoder_sparse_step", 1)
    config.only("mlp_only_layers", [])
    count_key = "num_local_experts" if config.get("num_local_experts") else "num_experts"
    return read_mixture(config, count_key, "num_experts_per_tok", "moe_intermediate_size")


def with_shared_expert(mixture: MixtureSpec, fields: Fields, key: str) -> MixtureSpec:
    return replace(mixture, shared_width=fields.integer(key, 1, MAX_EXPERT_WIDTH), shared_gate=True)


def with_normalised(mixture: MixtureSpec, normalised: bool) -> MixtureSpec:
    return replace(mixture, routing=replace(mixture.routing, normalised=normalised))


def _qwen2_moe_from_json(config: Fields) -> ModelConfig:
    """Here a window is every other layer's, below `max_window_layers`."""
    mixture = with_shared_expert(mixture_from_json(config), config, "shared_expert_intermediate_size")
    mixture = with_normalised(mixture, config.flag("norm_topk_prob"))
    model = config_from_json(config, biases=QKV * config.flag("qkv_bias", True), mixture=mixture)
    window = config.integer("sliding_window", 0, MAX_CONTEXT, 4096) * config.flag("use_sliding_window")
    end = config.integer("max_window_layers", 0, MAX_LAYERS, 28)
    sliding = [index < end and index % 2 == 0 for index in range(model.depth)]
    return model.with_attention(window=windows_from_json(config, window, sliding))


def _qwen2_moe_from_gguf(keys: Fields, tensors: Weights) -> ModelConfig:
    """Older files lack the experts' widths."""
    shared = "expert_shared_feed_forward_length"
    keys = keys.with_aliases({shared: "feed_forward_length"})
    if downs := tensors.get("blk.0.ffn_down_exps.weight"):
        keys = keys.with_defaults({"expert_feed_forward_length": downs.columns})
    mixture = with_normalised(with_shared_expert(mixture_from_gguf(keys), keys, shared), False)
    return config_from_gguf(keys, tensors, mixture=mixture)


def _moe_from_json(config: Fields) -> ModelConfig:
    """A window is every layer's."""
    mixture = with_normalised(mixture_from_json(config), config.flag("norm_topk_prob"))
    return qwen3_from_json(config.with_values({"max_window_layers": 0}), mixture)


QWEN2 = Family(
    name="qwen2",
    model_types=("qwen2",),
    architectures=("qwen2",),
    example="Qwen/Qwen2.5-3B-Instruct",
    from_json=_qwen2_from_json,
    from_gguf=config_from_gguf,
)

QWEN2_MOE = Family(
    name="qwen2moe",
    model_types=("qwen2_moe",),
    architectures=("qwen2moe",),
    example="Qwen/Qwen1.5-MoE-A2.7B-Chat",
    sparse=True,
    from_json=_qwen2_moe_from_json,
    from_gguf=_qwen2_moe_from_gguf,
)

QWEN3 = Family(
    name="qwen3",
    model_types=("qwen3",),
    architectures=("qwen3",),
    example="Qwen/Qwen3-4B",
    from_json=qwen3_from_json,
    from_gguf=qwen3_from_gguf,
)

QWEN3_MOE = Family(
    name="qwen3moe",
    model_types=("qwen3_moe",),
    architectures=("qwen3moe",),
    example="Qwen/Qwen3-30B-A3B",
    sparse=True,
    from_json=_moe_from_json,
    from_gguf=lambda keys, tensors: qwen3_from_gguf(keys, tensors, mixture_from_gguf(keys)),
)
