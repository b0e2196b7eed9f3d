"""Qwen2 is Llama with biases. Qwen3, dense or with experts, has a norm on each q and k head instead."""

from dataclasses import replace

from forerun.layers.attention import QKV
from forerun.layers.experts import MixtureSpec
from forerun.layers.transformer import ModelConfig
from forerun.layers.weights import Weights
from forerun.models.common.config import (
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


def _moe_from_json(config: Fields) -> ModelConfig:
    """A window is every layer's."""
    mixture = mixture_from_json(config)
    mixture = replace(mixture, routing=replace(mixture.routing, normalised=config.flag("norm_topk_prob")))
    return qwen3_from_json(config.with_values({"max_window_layers": 0}), mixture)


QWEN2 = Family(
    name="qwen2",
    model_types=("qwen2",),
    architectures=("qwen2",),
    example="Qwen/Qwen2.5-3B-Instruct",
    from_json=_qwen2_from_json,
    from_gguf=config_from_gguf,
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
