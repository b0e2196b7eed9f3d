"""Phi-3 and Phi-4: Llama with fused projections, and perhaps LongRoPE on part of each head."""

from forerun.layers.feed_forward import FeedForwardSpec
from forerun.layers.transformer import ModelConfig
from forerun.layers.weights import Weights
from forerun.models.common.config import config_from_gguf, config_from_json
from forerun.models.common.fields import Fields
from forerun.models.common.inventory import Inventory
from forerun.models.common.rope import (
    MAX_CONTEXT,
    partial_rope_from_gguf,
    partial_rope_from_json,
)
from forerun.models.family import Family

_DEFAULTS = {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096}


def _with_window(model: ModelConfig, window: int) -> ModelConfig:
    """The long-context models name a window that their context never fills."""
    return model.with_attention(window=window if window < model.max_context else 0)


def _from_json(config: Fields) -> ModelConfig:
    config = config.with_defaults(_DEFAULTS)
    if config.section("rope_scaling").get("type") == "yarn":  # an early name of LongRoPE
        config = config.with_values({"rope_scaling": config.get("rope_scaling") | {"rope_type": "longrope"}})
    model = config_from_json(config, read_rope=partial_rope_from_json)
    return _with_window(model, config.integer("sliding_window", 0, MAX_CONTEXT, 0))


def _from_gguf(keys: Fields, tensors: Weights) -> ModelConfig:
    model = config_from_gguf(keys, tensors, read_rope=partial_rope_from_gguf)
    return _with_window(model, model.attention[0].window)


def _rearrange(inventory: Inventory, config: ModelConfig) -> None:
    """A GGUF calls the fused gate and up just `ffn_up`."""
    for index, layer in enumerate(config.layers):
        assert isinstance(layer.feed_forward, FeedForwardSpec)
        pattern = (
            f"blk.{index}.ffn_{{}}.weight" if inventory.gguf else f"model.layers.{index}.mlp.{{}}_proj.weight"
        )
        parts = dict.fromkeys(map(pattern.format, ("gate", "up")), layer.feed_forward.width)
        inventory.split(pattern.format("up" if inventory.gguf else "gate_up"), parts, config.width)


PHI3 = Family(
    name="phi3",
    model_types=("phi3",),
    architectures=("phi3",),
    example="microsoft/Phi-4-mini-instruct",
    from_json=_from_json,
    from_gguf=_from_gguf,
    rearrange=_rearrange,
)
