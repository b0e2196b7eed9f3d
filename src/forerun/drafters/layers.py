"""Reads the settings of a drafter's own layers. They are Llama's, and a kind of drafter then adds to them."""

from dataclasses import replace

from forerun.contracts.ops import GELU_TANH
from forerun.layers.transformer import ModelConfig
from forerun.models.common.config import (
    MAX_LAYERS,
    SCALE_RANGE,
    config_from_gguf,
    config_from_json,
    flagged_biases,
    windows_from_json,
)
from forerun.models.common.fields import Fields
from forerun.models.common.rope import (
    MAX_CONTEXT,
    partial_rope_from_gguf,
    partial_rope_from_json,
    without_rope_keys,
)
from forerun.weights.checkpoint import Checkpoint

_GELU = "gelu_pytorch_tanh"


def optional_scale(fields: Fields, key: str, default: float = 1.0) -> float:
    """Writers put 0 for a scale that is not set."""
    return fields.number(key, *SCALE_RANGE) if fields.get(key) else default


def layer_settings(config: Fields) -> Fields:
    """A speculators folder keeps the layers' settings in a section. This has them beside the others."""
    config.section("transformer_layer_config")  # which refuses one that is not an object
    return config.with_values(config.get("transformer_layer_config", {}))


def layers_from_json(config: Fields) -> ModelConfig:
    if config.get("model_type") == "qwen3":
        config = config.with_values({"head_dim": config.get("head_dim", 128)})
    gelu = config.get("hidden_act") == _GELU
    plain = config.without("architectures", *["hidden_act"] * gelu)
    # Turning each pair by the text's position is all that a multimodal target's RoPE sections come to.
    plain = without_rope_keys(plain, "mrope_section", "mrope_interleaved")
    trunk = config_from_json(plain, biases=flagged_biases(config), read_rope=partial_rope_from_json)
    if "sliding_attention" in str(config.get("layer_types")) or config.flag("use_sliding_window"):
        window = config.with_defaults({"sliding_window": 4096}).integer("sliding_window", 0, MAX_CONTEXT, 0)
        first = config.integer("max_window_layers", 0, MAX_LAYERS, 28)
        sliding = [index >= first for index in range(trunk.depth)]
        trunk = trunk.with_attention(window=windows_from_json(config, window, sliding))
    return _with_gelu(trunk) if gelu else trunk


def layers_from_gguf(keys: Fields, checkpoint: Checkpoint) -> ModelConfig:
    """Its `vocab_size` is 1 where the file does not say."""
    if not checkpoint.tensors:
        raise keys.error("the file holds no tensors")
    tokens = keys.values.get("tokenizer.ggml.tokens")
    listed = len(tokens) if isinstance(tokens, list) and tokens else 1
    gelu = keys.get("hidden_activation") in (_GELU, "gelu")
    apart = ("attention.sliding_window_pattern", "rope.dimension_sections", *["hidden_activation"] * gelu)
    plain = keys.with_defaults({"context_length": MAX_CONTEXT, "vocab_size": listed}).without(*apart)
    tensors = {"token_embd.weight": next(iter(checkpoint.tensors.values())), **checkpoint.tensors}
    trunk = config_from_gguf(plain, tensors, read_rope=partial_rope_from_gguf)
    sliding = keys.per_layer("attention.sliding_window_pattern", trunk.depth, True, False)
    if sliding:
        windows = [layer.window * flag for layer, flag in zip(trunk.attention, sliding, strict=True)]
        trunk = trunk.with_attention(window=windows)
    return _with_gelu(trunk) if gelu else trunk


def _with_gelu(trunk: ModelConfig) -> ModelConfig:
    networks = [replace(layer.feed_forward, activation=GELU_TANH) for layer in trunk.layers]
    return trunk.with_layers(feed_forward=networks)
