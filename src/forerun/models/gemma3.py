"""Gemma 3's text model: five layers of six see only a window, and each branch has a norm on both sides."""

from dataclasses import replace

from forerun.contracts.ops import GELU_TANH
from forerun.layers.rope import Rope
from forerun.layers.transformer import ModelConfig
from forerun.layers.weights import Weights
from forerun.models.common.config import (
    MAX_LAYERS,
    PATTERN,
    SCALE_RANGE,
    config_from_gguf,
    config_from_json,
    every_few,
    flagged_biases,
    sliding_from_gguf,
    text_config,
    windows_from_json,
)
from forerun.models.common.fields import Fields
from forerun.models.common.rope import MAX_CONTEXT, rope_from_gguf, rope_from_json
from forerun.models.family import Family
from forerun.weights.stored import StoredTensor

PERIOD = 6
"""The last of each so many layers sees the whole context."""

LOCAL_BASE = 1e4
"""Of the windowed layers' RoPE. Only the other layers' is scaled."""

_DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
"""As in transformers. The published multimodal configs state only what differs from these."""

_LAYERS_OF_27B = 62
_SCALED_CONTEXT = 131072


def _gemma(
    model: ModelConfig, settings: Fields, windows: list[int], local: Rope, scale: float
) -> ModelConfig:
    [far] = model.ropes
    ropes = [local if window else far for window in windows]
    model = model.with_attention(qk_norm=True, window=windows, rope=ropes, scale=scale)
    feed_forward = replace(model.layers[0].feed_forward, activation=GELU_TANH)
    return replace(
        model.with_layers(post_norms=True, feed_forward=feed_forward),
        embedding_scale=model.width**0.5,
        logit_softcap=settings.number("final_logit_softcapping", 0, SCALE_RANGE[1], 0),
    )


def _from_json(outer: Fields) -> ModelConfig:
    config = text_config(outer).with_defaults(_DEFAULTS)
    config.only("hidden_activation", "gelu_pytorch_tanh")
    config.only("use_bidirectional_attention", False)
    plain = config.without("hidden_act", "final_logit_softcapping")
    by_kind = config.section("rope_parameters")
    far = plain.with_values({"rope_parameters": by_kind.get("full_attention")})
    model = config_from_json(far, biases=flagged_biases(config, mlp=False))

    base = config.get("rope_local_base_freq", LOCAL_BASE)
    near = Fields({"rope_theta": base, "rope_parameters": by_kind.get("sliding_attention")}, config.source)
    local = rope_from_json(near, model.attention[0].head_dim, model.max_context)
    sliding = every_few(config.integer("sliding_window_pattern", 1, MAX_LAYERS, PERIOD), model.depth)
    windows = windows_from_json(config, config.integer("sliding_window", 0, MAX_CONTEXT, 0), sliding)
    return _gemma(model, config, windows, local, config.number("query_pre_attn_scalar", *SCALE_RANGE) ** -0.5)


def _with_ollamas_omissions(keys: Fields) -> Fields:
    """Its files name the two bases otherwise. The older ones lack the scaling that all but the 1B have."""
    usual: dict[str, object] = {"attention.layer_norm_rms_epsilon": 1e-6}
    marks = "mm.tokens_per_image", "vision.block_count", "rope.global.freq_base"
    if any(map(keys.get, marks)) and keys.integer("context_length", 1, MAX_CONTEXT) >= _SCALED_CONTEXT:
        usual["rope.scaling.factor"] = 8
    usual["rope.freq_base"] = keys.get("rope.global.freq_base", _DEFAULTS["rope_theta"])
    usual["rope.freq_base_swa"] = keys.get("rope.local.freq_base", LOCAL_BASE)
    return keys.with_defaults(usual)


def _from_gguf(keys: Fields, tensors: Weights) -> ModelConfig:
    """No file gives the scores' scale, so the size decides."""
    keys = _with_ollamas_omissions(keys)
    model = config_from_gguf(keys.without(PATTERN, "final_logit_softcapping", "hidden_activation"), tensors)
    attention, near = (
        model.attention[0],
        Fields({"rope.freq_base": keys.get("rope.freq_base_swa")}, keys.source),
    )
    local = rope_from_gguf(near, attention.head_dim, model.max_context, {})
    sliding = sliding_from_gguf(keys, model.depth, PERIOD)
    scalar = model.width // attention.heads if model.depth == _LAYERS_OF_27B else attention.head_dim
    return _gemma(model, keys, [attention.window * slides for slides in sliding], local, scalar**-0.5)


def _from_folder(name: str, tensor: StoredTensor) -> StoredTensor:
    """Folders hold norms' weights less one."""
    return StoredTensor.from_floats(name, 1 + tensor.floats()) if name.endswith("norm.weight") else tensor


GEMMA3 = Family(
    name="gemma3",
    model_types=("gemma3", "gemma3_text"),
    architectures=("gemma3",),
    example="ggml-org/gemma-3-4b-it-GGUF",
    from_json=_from_json,
    from_gguf=_from_gguf,
    from_folder=_from_folder,
)
