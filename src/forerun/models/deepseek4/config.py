"""Reads a `DeepSeek4Config` from DeepSeek's or transformers' `config.json`, or from a GGUF's keys."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from forerun.contracts.latent import MAX_STREAMS
from forerun.contracts.ops import Activation
from forerun.layers.block import LayerSpec
from forerun.layers.experts import MixtureSpec
from forerun.layers.rope import Rope
from forerun.layers.weights import Weights
from forerun.models.common.config import (
    EPS_RANGE,
    MAX_HEAD_DIM,
    MAX_HEADS,
    MAX_LAYERS,
    MAX_VOCABULARY,
    MAX_WIDTH,
    read_mixture,
    vocabulary_of,
)
from forerun.models.common.fields import Fields
from forerun.models.common.rope import MAX_CONTEXT, rope_from_gguf, rope_from_json
from forerun.models.deepseek4.attention import COARSE, FINE, LatentSpec
from forerun.models.deepseek4.network import DeepSeek4Config

MAX_SEEN = 1 << 16
"""Of a window's tokens, and of the groups that an indexer keeps."""

_RATIOS = {
    "sliding_attention": 0,
    "compressed_sparse_attention": FINE,
    "heavily_compressed_attention": COARSE,
}

# Each setting's key in `config.json` and in a GGUF, and its largest value.
_COUNTS = {
    "max_context": ("max_position_embeddings", "context_length", MAX_CONTEXT),
    "width": ("hidden_size", "embedding_length", MAX_WIDTH),
    "heads": ("num_attention_heads", "attention.head_count", MAX_HEADS),
    "head_dim": ("head_dim", "attention.key_length", MAX_HEAD_DIM),
    "window": ("sliding_window", "attention.sliding_window", MAX_SEEN),
    "q_rank": ("q_lora_rank", "attention.q_lora_rank", MAX_WIDTH),
    "output_groups": ("o_groups", "attention.output_group_count", MAX_HEADS),
    "output_rank": ("o_lora_rank", "attention.output_lora_rank", MAX_WIDTH),
    "index_heads": ("index_n_heads", "attention.indexer.head_count", MAX_HEADS),
    "index_dim": ("index_head_dim", "attention.indexer.key_length", MAX_HEAD_DIM),
    "index_count": ("index_topk", "attention.indexer.top_k", MAX_SEEN),
    "streams": ("hc_mult", "hyper_connection.count", MAX_STREAMS),
    "sinkhorn_rounds": ("hc_sinkhorn_iters", "hyper_connection.sinkhorn_iterations", 1000),
}
_DEFAULTS = {
    "max_position_embeddings": 1 << 20,
    "hc_sinkhorn_iters": 20,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0,
}
_LIMITS = (0, 1e6)


def config_from_json(config: Fields) -> DeepSeek4Config:
    config = config.with_defaults(_DEFAULTS)
    for key, value in ("hidden_act", "silu"), ("scoring_func", "sqrtsoftplus"), ("topk_method", "noaux_tc"):
        config.only(key, value)
    for key in "num_key_value_heads", "n_shared_experts", "norm_topk_prob":
        config.only(key, 1)
    for key in "attention_bias", "mlp_bias":
        config.only(key, False)
    config.only("compress_rates", {name: ratio for name, ratio in _RATIOS.items() if ratio})
    config.only("compress_rate_csa", FINE)
    config.only("compress_rate_hca", COARSE)

    counts = {name: config.integer(key, 1, most) for name, (key, _, most) in _COUNTS.items()}
    layers = config.integer("num_hidden_layers", 1, MAX_LAYERS)
    if config.get("layer_types") is None:
        ratios = _per_layer(config, "compress_ratios", layers, *_RATIOS.values())
    else:
        ratios = [_RATIOS[kind] for kind in _per_layer(config, "layer_types", layers, *_RATIOS)]
    hash_layers = min(config.integer("num_hash_layers", 0, MAX_LAYERS, 3), layers)
    if config.get("mlp_layer_types") is not None:
        kinds = _per_layer(config, "mlp_layer_types", layers, "hash_moe", "moe")
        hash_layers = kinds.count("hash_moe")
        if kinds != sorted(kinds):
            raise config.bad("mlp_layer_types", "a list with the hash_moe layers first")
    share = config.number("partial_rotary_factor", 0, 1, 1 / 8)
    rotated = _rotated(config, "qk_rope_head_dim", counts, int(share * counts["head_dim"]))

    def rope(name: str, base: Any, flat: Fields) -> Rope:
        """transformers nests the two RoPEs' settings. Otherwise the scaling is the far one's."""
        nested = config.section("rope_parameters").section(name)
        given = nested if nested.values else flat.with_values({"rope_theta": base})
        values = {key.removeprefix(given.prefix): value for key, value in given.values.items()}
        section = {"attention_factor": 1} | values | {"partial_rotary_factor": 1}
        return rope_from_json(
            Fields({"rope_parameters": section}, config.source), rotated, counts["max_context"]
        )

    scaling = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    mixture = read_mixture(config, "n_routed_experts", "num_experts_per_tok", "moe_intermediate_size")
    return _config(
        config,
        counts,
        ratios,
        _scored(
            mixture, config.number("routed_scaling_factor", *_LIMITS), config.number("swiglu_limit", *_LIMITS)
        ),
        vocab_size=config.integer("vocab_size", 1, MAX_VOCABULARY),
        eps=config.number("rms_norm_eps", *EPS_RANGE, 1e-6),
        stream_eps=config.number("hc_eps", *EPS_RANGE, 1e-6),
        rope=rope("main", config.get("rope_theta"), Fields({}, config.source)),
        far_rope=rope("compress", config.get("compress_rope_theta", 160000), scaling),
        tied=config.flag("tie_word_embeddings"),
        hash_layers=hash_layers,
    )


def config_from_gguf(keys: Fields, tensors: Weights) -> DeepSeek4Config:
    """ds4's files count an MTP block that they do not have, and that `block_count` leaves out."""
    for key in "attention.head_count_kv", "expert_shared_count", "expert_weights_norm":
        keys.only(key, 1)
    keys.only("expert_gating_func", 4)
    keys.only("expert_group_count", 0, 1)
    counts = {name: keys.integer(key, 1, most) for name, (_, key, most) in _COUNTS.items()}
    keys.only("attention.value_length", counts["head_dim"])
    blocks = keys.integer("block_count", 1, MAX_LAYERS)
    layers = blocks - (blocks > 1 and f"blk.{blocks - 1}.nextn.eh_proj.weight" in tensors)

    rotated, context = _rotated(keys, "rope.dimension_count", counts), counts["max_context"]
    far = {
        "rope.freq_base": keys.number("attention.compress_rope_freq_base", 1.001, 1e15),
        "rope.scaling.type": keys.get("rope.scaling.type", "yarn"),
        "rope.scaling.yarn_attn_factor": 1,
    }
    mixture = read_mixture(keys, "expert_count", "expert_used_count", "expert_feed_forward_length")
    limit = _limit(keys, "swiglu_clamp_exp", layers)
    if keys.get("swiglu_clamp_shexp") is not None and _limit(keys, "swiglu_clamp_shexp", layers) != limit:
        raise keys.bad("swiglu_clamp_shexp", "the same as swiglu_clamp_exp")
    return _config(
        keys,
        counts,
        _per_layer(keys, "attention.compress_ratios", layers, *_RATIOS.values()),
        _scored(mixture, keys.number("expert_weights_scale", *_LIMITS), limit),
        vocab_size=vocabulary_of(keys, tensors),
        eps=keys.number("attention.layer_norm_rms_epsilon", *EPS_RANGE),
        stream_eps=keys.number("hyper_connection.epsilon", *EPS_RANGE),
        rope=rope_from_gguf(keys.with_values({"rope.scaling.type": "none"}), rotated, context, {}),
        far_rope=rope_from_gguf(keys.with_values(far), rotated, context, {}),
        tied="output.weight" not in tensors,
        hash_layers=min(keys.integer("hash_layer_count", 0, MAX_LAYERS), layers),
        mtp_block=f"blk.{layers}.nextn.eh_proj.weight" in tensors,
    )


def _per_layer(fields: Fields, key: str, layers: int, *known: Any) -> list[Any]:
    if (values := fields.per_layer(key, layers, *known)) is None:
        raise fields.bad(key, "a list")
    return values


def _limit(keys: Fields, key: str, layers: int) -> float:
    if isinstance(values := keys.get(key), list) and values:
        keys = keys.with_values({key: _per_layer(keys, key, layers, values[0])[0]})
    return keys.number(key, *_LIMITS)


def _rotated(fields: Fields, key: str, counts: Mapping[str, int], usual: int | None = None) -> int:
    columns = fields.integer(key, 2, min(counts["head_dim"], counts["index_dim"]), usual)
    if columns % 2:
        raise fields.error(f"RoPE must turn an even count of columns, not {columns}")
    return columns


def _scored(mixture: MixtureSpec, scale: float, limit: float) -> MixtureSpec:
    routing = replace(mixture.routing, scores="sqrtsoftplus", scale=scale)
    return replace(mixture, routing=routing, shared_width=mixture.width, activation=Activation(limit=limit))


def _config(
    fields: Fields,
    counts: dict[str, Any],
    ratios: list[int],
    mixture: MixtureSpec,
    rope: Rope,
    far_rope: Rope,
    **rest: Any,
) -> DeepSeek4Config:
    if counts["heads"] % counts["output_groups"]:
        raise fields.error(f"{counts['heads']} heads cannot make {counts['output_groups']} equal groups")
    if counts["index_dim"].bit_count() != 1:
        raise fields.error(f"the indexer's width must be a power of two, not {counts['index_dim']}")
    sizes = {name: counts.pop(name) for name in LatentSpec.__annotations__ if name in counts}
    mixers = (LatentSpec(**sizes, ratio=ratio, rope=far_rope if ratio else rope) for ratio in ratios)
    layers = tuple(LayerSpec(mixer=mixer, feed_forward=mixture) for mixer in mixers)
    return DeepSeek4Config(layers=layers, near_rope=rope, **counts | rest)
