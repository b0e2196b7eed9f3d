"""Reads the settings of a drafter's own layers: plain attention, and a dense feed-forward network."""

from dataclasses import replace

from forerun.contracts.ops import GELU_TANH
from forerun.layers.attention import AttentionSpec
from forerun.layers.block import LayerSpec
from forerun.layers.feed_forward import FeedForwardSpec
from forerun.layers.transformer import ModelConfig
from forerun.models.common.config import (
    MAX_LAYERS,
    SCALE_RANGE,
    config_from_gguf,
    windows_from_json,
)
from forerun.models.common.fields import Fields
from forerun.models.common.rope import (
    MAX_CONTEXT,
    partial_rope_from_gguf,
    partial_rope_from_json,
    without_rope_keys,
)
from forerun.models.registry import family_named
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.disk import quoted

_GELU = "gelu_pytorch_tanh"


def optional_scale(fields: Fields, key: str, default: float = 1.0) -> float:
    """Writers put 0 for a scale that is not set."""
    return fields.number(key, *SCALE_RANGE) if fields.get(key) else default


def layer_settings(config: Fields) -> Fields:
    """A speculators folder keeps the layers' settings in a section. This has them beside the others."""
    config.section("transformer_layer_config")  # which refuses one that is not an object
    return config.with_values(config.get("transformer_layer_config", {}))


def layers_from_json(config: Fields) -> ModelConfig:
    """The family that `model_type` names reads them, but for the options that any drafter may have."""
    gelu = config.get("hidden_act") == _GELU
    # Turning each pair by the text's position is all that a multimodal target's RoPE sections come to.
    config = without_rope_keys(config, "mrope_section", "mrope_interleaved")
    plain = without_rope_keys(
        config.without("architectures", *["hidden_act"] * gelu), "partial_rotary_factor"
    )
    trunk = family_named(config, "model_type").from_json(plain)
    if not all(map(_is_plain, trunk.layers)) or (trunk.embedding_scale, trunk.logit_scale) != (1, 1):
        raise config.error(f"a drafter whose layers are {quoted(config.get('model_type'))} is not supported")
    trunk = trunk.with_attention(
        rope=partial_rope_from_json(config, trunk.attention[0].head_dim, _context(config))
    )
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


def _context(config: Fields) -> int:
    return config.integer("max_position_embeddings", 1, MAX_CONTEXT, 32768)


def _is_plain(layer: LayerSpec) -> bool:
    mixer, dense = layer.mixer, layer.feed_forward
    attends = type(mixer) is AttentionSpec and mixer.rope is not None and not mixer.gated
    return (
        attends and isinstance(dense, FeedForwardSpec) and layer == LayerSpec(mixer=mixer, feed_forward=dense)
    )


def _with_gelu(trunk: ModelConfig) -> ModelConfig:
    networks = [replace(layer.feed_forward, activation=GELU_TANH) for layer in trunk.layers]
    return trunk.with_layers(feed_forward=networks)
