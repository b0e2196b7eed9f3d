"""Qwen3.5 and 3.6: mostly Gated DeltaNet layers, a gated attention layer now and then, and an MTP head."""

from dataclasses import replace
from functools import partial

import numpy as np

from forerun.contracts.state import Recurrent
from forerun.layers.deltanet import DeltaNetSpec
from forerun.layers.experts import MixtureSpec
from forerun.layers.rope import Rope
from forerun.layers.transformer import ModelConfig
from forerun.layers.weights import Weights
from forerun.models.common.config import (
    MAX_EXPERT_WIDTH,
    MAX_HEAD_DIM,
    MAX_HEADS,
    MAX_LAYERS,
    MAX_WIDTH,
    mixture_from_gguf,
    text_config,
)
from forerun.models.common.fields import Fields
from forerun.models.common.rope import MAX_CONTEXT, rope_from_gguf, rope_from_json
from forerun.models.family import Family
from forerun.models.qwen import mixture_from_json, qwen3_from_gguf, qwen3_from_json
from forerun.weights.stored import StoredTensor

MAX_TAPS = 64

# For text, the sections of the multimodal RoPE share one position, which makes it the ordinary one.
_ROPE_KEYS = ("partial_rotary_factor", "mrope_section", "mrope_interleaved")


def _with_shared_expert(mixture: MixtureSpec, fields: Fields, key: str) -> MixtureSpec:
    return replace(mixture, shared_width=fields.integer(key, 1, MAX_EXPERT_WIDTH), shared_gate=True)


def _from_json(outer: Fields, sparse: bool = False) -> ModelConfig:
    config = text_config(outer).with_defaults({"head_dim": 256})
    config.only("attn_output_gate", True)
    config.only("attention_bias", False)
    config.only("mtp_use_dedicated_embeddings", False)
    mixture = None
    if sparse:
        mixture = _with_shared_expert(mixture_from_json(config), config, "shared_expert_intermediate_size")

    plain, share = config.without(*_ROPE_KEYS), config.number("partial_rotary_factor", 0, 1, 0.25)
    for key in ("rope_parameters", "rope_scaling"):
        share = config.section(key).number("partial_rotary_factor", 0, 1, share)
        plain = plain.with_values(
            {key: {k: v for k, v in config.get(key, {}).items() if k not in _ROPE_KEYS}}
        )
    model = qwen3_from_json(plain, mixture)
    rotated = _rotated(config, int(model.attention[0].head_dim * share), model)
    rope = rope_from_json(plain, rotated, config.integer("max_position_embeddings", 1, MAX_CONTEXT, 32768))

    kinds = config.per_layer("layer_types", model.depth, "linear_attention", "full_attention")
    sizes = Recurrent(
        config.integer("linear_num_key_heads", 1, MAX_HEADS, 16),
        config.integer("linear_num_value_heads", 1, MAX_HEADS, 32),
        config.integer("linear_key_head_dim", 1, MAX_HEAD_DIM, 128),
        config.integer("linear_value_head_dim", 1, MAX_HEAD_DIM, 128),
        config.integer("linear_conv_kernel_dim", 1, MAX_TAPS, 4),
        tiled=False,
    )
    return _hybrid(config, model, rope, sizes, kinds and [kind == "linear_attention" for kind in kinds])


def _from_gguf(keys: Fields, tensors: Weights, sparse: bool = False) -> ModelConfig:
    """`block_count` includes the MTP block, if the file says that it has one."""
    blocks = keys.integer("block_count", 1, MAX_LAYERS)
    depth = blocks - keys.integer("nextn_predict_layers", 0, blocks - 1, 0)
    if "blk.0.attn_norm.weight" not in tensors and f"blk.{depth}.nextn.eh_proj.weight" in tensors:
        raise keys.error("this is only an MTP head: give the whole model to -m, and this file to --mtp")
    mixture = None
    if sparse:
        mixture = _with_shared_expert(mixture_from_gguf(keys), keys, "expert_shared_feed_forward_length")
    recurrent = keys.per_layer("attention.recurrent_layers", depth, False, True)
    if isinstance(
        counts := keys.get("attention.head_count_kv"), list
    ):  # Ollama's has 0 for DeltaNet's layers
        kv_heads = next(filter(None, counts), 1)
        recurrent = [
            not count for count in keys.per_layer("attention.head_count_kv", depth, 0, kv_heads) or ()
        ]
        keys = keys.with_values({"attention.head_count_kv": kv_heads})

    plain = keys.without("rope.dimension_count", "rope.dimension_sections").with_values(
        {"block_count": depth}
    )
    model = qwen3_from_gguf(plain, tensors, mixture)
    head_dim = model.attention[0].head_dim
    rotated = _rotated(keys, keys.integer("rope.dimension_count", 0, MAX_WIDTH, head_dim), model)
    rope = rope_from_gguf(plain, rotated, keys.integer("context_length", 1, MAX_CONTEXT), None)

    value_heads = keys.integer("ssm.time_step_rank", 1, MAX_HEADS)
    values = keys.integer("ssm.inner_size", value_heads, value_heads * MAX_HEAD_DIM)
    if values % value_heads:
        raise keys.bad("ssm.inner_size", f"a multiple of the {value_heads} value heads")
    sizes = Recurrent(
        keys.integer("ssm.group_count", 1, MAX_HEADS),
        value_heads,
        keys.integer("ssm.state_size", 1, MAX_HEAD_DIM),
        values // value_heads,
        keys.integer("ssm.conv_kernel", 1, MAX_TAPS),
        tiled=keys.flag("ssm.v_head_reordered", True),
    )
    return _hybrid(keys, model, rope, sizes, recurrent)


def _rotated(fields: Fields, columns: int, model: ModelConfig) -> int:
    head_dim = model.attention[0].head_dim
    if columns % 2 or not 2 <= columns <= head_dim:
        raise fields.error(f"RoPE must turn an even count of a head's {head_dim} columns, not {columns}")
    return columns


def _hybrid(
    fields: Fields, model: ModelConfig, rope: Rope, sizes: Recurrent, recurrent: list[bool] | None
) -> ModelConfig:
    if sizes.value_heads % sizes.key_heads:
        raise fields.error(
            f"{sizes.value_heads} value heads cannot share {sizes.key_heads} key heads equally"
        )
    if recurrent is None:
        interval = fields.integer("full_attention_interval", 1, MAX_LAYERS, 4)
        recurrent = [(index + 1) % interval > 0 for index in range(model.depth)]
    layers = zip(model.with_attention(rope=rope, gated=True).attention, recurrent, strict=True)
    return model.with_layers(
        mixer=[DeltaNetSpec(sizes) if delta else attention for attention, delta in layers]
    )


def _from_folder(name: str, tensor: StoredTensor) -> StoredTensor:
    """Folders hold the logarithm of the decay rates, and norms' weights less one."""
    if name.endswith("ssm_a"):
        return StoredTensor.from_floats(name, -np.exp(tensor.floats()))
    if name.endswith("norm.weight") and not name.endswith("ssm_norm.weight"):
        return StoredTensor.from_floats(name, 1 + tensor.floats())
    return tensor


QWEN35 = Family(
    name="qwen35",
    model_types=("qwen3_5", "qwen3_5_text"),
    architectures=("qwen35",),
    example="Qwen/Qwen3.5-4B",
    from_json=_from_json,
    from_gguf=_from_gguf,
    renames={r"\.post_attention_norm\.": ".ffn_norm.", r"\.ssm_dt$": ".ssm_dt.bias"},
    from_folder=_from_folder,
    mtp=True,
)

QWEN35_MOE = replace(
    QWEN35,
    name="qwen35moe",
    model_types=("qwen3_5_moe", "qwen3_5_moe_text"),
    architectures=("qwen35moe",),
    example="Qwen/Qwen3.6-35B-A3B",
    sparse=True,
    from_json=partial(_from_json, sparse=True),
    from_gguf=partial(_from_gguf, sparse=True),
)
