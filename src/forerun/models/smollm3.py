"""SmolLM3: Llama, with no RoPE in every fourth layer."""

from forerun.layers.transformer import ModelConfig
from forerun.layers.weights import Weights
from forerun.models.common.config import (
    MAX_LAYERS,
    config_from_gguf,
    config_from_json,
    every_few,
    flagged_biases,
    windows_from_json,
)
from forerun.models.common.fields import Fields
from forerun.models.common.rope import MAX_CONTEXT
from forerun.models.family import Family

NO_ROPE_INTERVAL = 4

_DEFAULTS = {"num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True}


def _with_rope_in(model: ModelConfig, rotating: list[bool]) -> ModelConfig:
    [rope] = model.ropes
    return model.with_attention(rope=[rope if rotates else None for rotates in rotating])


def _from_json(config: Fields) -> ModelConfig:
    config = config.with_defaults(_DEFAULTS)
    model = config_from_json(config, biases=flagged_biases(config))
    # Despite its name, `no_rope_layers` has 1 for a layer with RoPE.
    rotating = config.per_layer("no_rope_layers", model.depth, False, True) or every_few(
        config.integer("no_rope_layer_interval", 1, MAX_LAYERS, NO_ROPE_INTERVAL), model.depth
    )
    window = config.integer("sliding_window", 0, MAX_CONTEXT, 0)
    sliding = [config.flag("use_sliding_window") and not rotates for rotates in rotating]
    return _with_rope_in(model, rotating).with_attention(window=windows_from_json(config, window, sliding))


def _from_gguf(keys: Fields, tensors: Weights) -> ModelConfig:
    """The converter records neither which layers lack RoPE nor which have a window, so both are as usual."""
    model = config_from_gguf(keys.without("attention.sliding_window"), tensors)
    return _with_rope_in(model, every_few(NO_ROPE_INTERVAL, model.depth))


SMOLLM3 = Family(
    name="smollm3",
    model_types=("smollm3",),
    architectures=("smollm3",),
    example="HuggingFaceTB/SmolLM3-3B",
    from_json=_from_json,
    from_gguf=_from_gguf,
    interleaved_rope=True,
)
