"""GLM's mixtures, which score experts by a sigmoid: 4.5 to 4.7, and 4.7-Flash with latent attention.

llama.cpp files 4.7-Flash under `deepseek2`. DeepSeek's own models of that name need more, and are refused.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from forerun.contracts.ops import Routing
from forerun.layers.attention import QKV
from forerun.layers.experts import MixtureSpec
from forerun.layers.feed_forward import FeedForwardSpec
from forerun.layers.latent_attention import LatentAttentionSpec
from forerun.layers.transformer import ModelConfig
from forerun.layers.weights import Weights
from forerun.models.common.config import (
    MAX_HEAD_DIM,
    MAX_LAYERS,
    MAX_USED_EXPERTS,
    MAX_WIDTH,
    SCALE_RANGE,
    config_from_gguf,
    config_from_json,
    read_mixture,
)
from forerun.models.common.fields import Fields
from forerun.models.common.inventory import Inventory, transposed
from forerun.models.common.rope import partial_rope_from_gguf, partial_rope_from_json
from forerun.models.family import Family

_SIGMOID = 2
"""As GGUF numbers the ways to score experts."""

_DEFAULTS = {"rms_norm_eps": 1e-5, "n_shared_experts": 1, "norm_topk_prob": True}


def _scored(
    mixture: MixtureSpec, fields: Fields, shared_key: str, normalised_key: str, scale_key: str
) -> MixtureSpec:
    scale = fields.number(scale_key, *SCALE_RANGE, 1)
    routing = Routing(mixture.routing.used, "sigmoid", fields.flag(normalised_key), scale)
    shared = fields.integer(shared_key, 0, MAX_USED_EXPERTS, 0) * mixture.width
    return replace(mixture, routing=routing, shared_width=shared, score_bias=True)


def _mixture_from_json(config: Fields) -> MixtureSpec:
    config.only("n_group", 1)
    config = config.with_aliases({"n_routed_experts": "num_local_experts"})
    mixture = read_mixture(config, "n_routed_experts", "num_experts_per_tok", "moe_intermediate_size")
    return _scored(mixture, config, "n_shared_experts", "norm_topk_prob", "routed_scaling_factor")


def _with_dense(model: ModelConfig, fields: Fields, width_key: str, dense: list[bool]) -> ModelConfig:
    network = FeedForwardSpec(width=fields.integer(width_key, 1, MAX_WIDTH))
    return model.with_layers(feed_forward=[network if each else model.mixture for each in dense])


def _leading(fields: Fields, key: str, default: int, depth: int) -> list[bool]:
    count = fields.integer(key, 0, MAX_LAYERS, default)
    return [index < count for index in range(depth)]


def _from_json(config: Fields) -> ModelConfig:
    config = config.with_defaults(_DEFAULTS | {"num_key_value_heads": 8, "max_position_embeddings": 131072})
    biases, read_rope = QKV * config.flag("attention_bias"), partial(partial_rope_from_json, share=0.5)
    model = config_from_json(config, biases=biases, mixture=_mixture_from_json(config), read_rope=read_rope)
    dense = _leading(config, "first_k_dense_replace", 1, model.depth)
    return _with_dense(model, config, "intermediate_size", dense).with_attention(
        qk_norm=config.flag("use_qk_norm")
    )


def _trunk_from_gguf(keys: Fields, tensors: Weights) -> ModelConfig:
    """`block_count` includes the MTP block. Without a key for the scores, their bias tells."""
    blocks = keys.integer("block_count", 1, MAX_LAYERS)
    depth = blocks - keys.integer("nextn_predict_layers", 0, blocks - 1, 0)
    keys.only("expert_gating_func", _SIGMOID)
    keys.only("expert_group_count", 0, 1)
    keys.only("attention.temperature_scale", 0)
    mixture = read_mixture(keys, "expert_count", "expert_used_count", "expert_feed_forward_length")
    mixture = _scored(mixture, keys, "expert_shared_count", "expert_weights_norm", "expert_weights_scale")
    trunk = keys.with_values({"block_count": depth})
    model = config_from_gguf(trunk, tensors, mixture=mixture, read_rope=partial_rope_from_gguf)
    return _with_dense(
        model, keys, "feed_forward_length", _leading(keys, "leading_dense_block_count", 0, depth)
    )


def _from_gguf(keys: Fields, tensors: Weights) -> ModelConfig:
    return _trunk_from_gguf(keys, tensors).with_attention(qk_norm="blk.0.attn_q_norm.weight" in tensors)


def _with_latents(model: ModelConfig, fields: Fields, *keys: str) -> ModelConfig:
    """`keys` name the queries' rank, the latents' rank, a key's columns without RoPE, and a value's."""
    [rope] = model.ropes
    if rope.scaling == "yarn":
        raise fields.error("latent attention with YaRN is not supported")
    limits = MAX_WIDTH, *[MAX_HEAD_DIM] * 3
    query_rank, kv_rank, plain, values = (
        fields.integer(key, 1, limit) for key, limit in zip(keys, limits, strict=True)
    )
    spec = LatentAttentionSpec(
        heads=model.attention[0].heads,
        query_rank=query_rank,
        kv_rank=kv_rank,
        plain_dim=plain,
        value_dim=values,
        rope=rope,
    )
    return model.with_layers(mixer=spec)


def _latent_from_json(config: Fields) -> ModelConfig:
    config = config.with_defaults(
        _DEFAULTS | {"routed_scaling_factor": 1.8, "max_position_embeddings": 202752}
    )
    config.only("rope_interleave", True)
    config.only("attention_bias", False)
    turned = config.with_values({"head_dim": config.integer("qk_rope_head_dim", 2, MAX_HEAD_DIM)})
    model = config_from_json(turned, mixture=_mixture_from_json(config))
    kinds = config.per_layer("mlp_layer_types", model.depth, "dense", "sparse")
    dense = (
        [kind == "dense" for kind in kinds]
        if kinds
        else _leading(config, "first_k_dense_replace", 1, model.depth)
    )
    model = _with_dense(model, config, "intermediate_size", dense)
    return _with_latents(model, config, "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim")


def _latent_from_gguf(keys: Fields, tensors: Weights) -> ModelConfig:
    """llama.cpp and Ollama give the keys for a head's widths opposite meanings, so the tensors tell."""
    turned = keys.integer("rope.dimension_count", 2, MAX_HEAD_DIM)
    model = _trunk_from_gguf(
        keys.with_values({"attention.key_length": turned, "attention.value_length": turned}), tensors
    )
    k_b, v_b = (tensors.get(f"blk.0.attn_{part}_b.weight") for part in "kv")
    if not k_b or not v_b:
        raise keys.error(
            "tensors attn_k_b and attn_v_b are missing; convert the model with a newer llama.cpp"
        )
    widths = {"attention.plain_length": k_b.columns, "attention.value_length_mla": v_b.rows // v_b.shape[0]}
    return _with_latents(
        model, keys.with_values(widths), "attention.q_lora_rank", "attention.kv_lora_rank", *widths
    )


def _split_keys_from_values(inventory: Inventory, config: ModelConfig) -> None:
    """A folder has each head's key matrix, not yet transposed, and then its value matrix."""
    for index, layer in enumerate(() if inventory.gguf else config.layers):
        spec, pattern = layer.mixer, f"model.layers.{index}.self_attn.{{}}_b_proj.weight"
        assert isinstance(spec, LatentAttentionSpec)
        both, keys, values = map(pattern.format, ("kv", "k", "v"))
        rows = np.arange(spec.heads * (spec.plain_dim + spec.value_dim)).reshape(spec.heads, -1)
        parts = {keys: rows[:, : spec.plain_dim], values: rows[:, spec.plain_dim :]}
        if both in inventory:
            inventory.divide(both, parts, rows.size, spec.kv_rank)
            inventory.offer(keys, transposed(inventory.pop(keys)))


GLM4_MOE = Family(
    name="glm4moe",
    model_types=("glm4_moe",),
    architectures=("glm4moe",),
    example="zai-org/GLM-4.5-Air",
    sparse=True,
    from_json=_from_json,
    from_gguf=_from_gguf,
    renames={r"\.post_attention_norm\.": ".ffn_norm.", r"\.shared_experts\.": ".shared_expert."},
    unread=lambda config: (f"blk.{config.depth}.", f"model.layers.{config.depth}."),  # the MTP block
)

DEEPSEEK2 = replace(
    GLM4_MOE,
    name="deepseek2",
    model_types=("glm4_moe_lite",),
    architectures=("deepseek2", "glm4moelite"),
    example="zai-org/GLM-4.7-Flash",
    from_json=_latent_from_json,
    from_gguf=_latent_from_gguf,
    rearrange=_split_keys_from_values,
)
