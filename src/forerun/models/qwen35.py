"""Qwen3.5 to 3.8: mostly Gated DeltaNet layers, a gated attention layer now and then, and an MTP head."""

from dataclasses import replace
from functools import partial

import numpy as np

from forerun.contracts.state import Recurrent
from forerun.layers.deltanet import DeltaNetSpec
from forerun.layers.mtp import mtp_tensors
from forerun.layers.transformer import ModelConfig
from forerun.layers.weights import Weights
from forerun.models.common.config import (
    MAX_HEAD_DIM,
    MAX_HEADS,
    MAX_LAYERS,
    config_from_gguf,
    config_from_json,
    every_few,
    mixture_from_gguf,
    text_config,
)
from forerun.models.common.fields import Fields
from forerun.models.common.inventory import Inventory
from forerun.models.common.rope import (
    partial_rope_from_gguf,
    partial_rope_from_json,
    without_rope_keys,
)
from forerun.models.family import Family
from forerun.models.qwen import mixture_from_json, with_normalised, with_shared_expert
from forerun.weights.stored import StoredTensor

MAX_TAPS = 64

# For text, the sections of the multimodal RoPE share one position, which makes it the ordinary one.
_MULTIMODAL_ROPE = ("mrope_section", "mrope_interleaved")


def hybrid_from_json(outer: Fields, sparse: bool = False, normalised: bool = True) -> ModelConfig:
    config = without_rope_keys(text_config(outer).with_defaults({"head_dim": 256}), *_MULTIMODAL_ROPE)
    config.only("attn_output_gate", True)
    config.only("output_gate_type", "swish", "silu")
    config.only("attention_bias", False)
    config.only("mtp_use_dedicated_embeddings", False)
    mixture = None
    if sparse:
        mixture = with_shared_expert(mixture_from_json(config), config, "shared_expert_intermediate_size")
        mixture = with_normalised(mixture, normalised)
    model = config_from_json(config, mixture=mixture, read_rope=partial(partial_rope_from_json, share=0.25))

    kinds = config.per_layer("layer_types", model.depth, "linear_attention", "full_attention")
    sizes = Recurrent(
        config.integer("linear_num_key_heads", 1, MAX_HEADS, 16),
        config.integer("linear_num_value_heads", 1, MAX_HEADS, 32),
        config.integer("linear_key_head_dim", 1, MAX_HEAD_DIM, 128),
        config.integer("linear_value_head_dim", 1, MAX_HEAD_DIM, 128),
        config.integer("linear_conv_kernel_dim", 1, MAX_TAPS, 4),
        tiled=False,
    )
    return _hybrid(config, model, sizes, kinds and [kind == "linear_attention" for kind in kinds])


def hybrid_from_gguf(keys: Fields, tensors: Weights, sparse: bool = False, tiled: bool = True) -> ModelConfig:
    """`block_count` includes the MTP block, if the file says that it has one."""
    blocks = keys.integer("block_count", 1, MAX_LAYERS)
    depth = blocks - keys.integer("nextn_predict_layers", 0, blocks - 1, 0)
    if "blk.0.attn_norm.weight" not in tensors and f"blk.{depth}.nextn.eh_proj.weight" in tensors:
        raise keys.error("this is only an MTP head: give the whole model to -m, and this file to --mtp")
    mixture = None
    if sparse:
        mixture = with_shared_expert(mixture_from_gguf(keys), keys, "expert_shared_feed_forward_length")
    recurrent = keys.per_layer("attention.recurrent_layers", depth, False, True)
    if isinstance(keys.get("attention.head_count_kv"), list):  # Ollama's has 0 for DeltaNet's layers
        counts = keys.integers("attention.head_count_kv", depth, 0, MAX_HEADS)
        recurrent = recurrent if all(counts) else [not count for count in counts]
        keys = keys.with_values({"attention.head_count_kv": max(counts)})

    plain = keys.without("rope.dimension_sections").with_values({"block_count": depth})
    model = config_from_gguf(plain, tensors, mixture=mixture, read_rope=partial_rope_from_gguf)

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
        tiled=keys.flag("ssm.v_head_reordered", tiled),
    )
    return _hybrid(keys, model, sizes, recurrent)


def _hybrid(
    fields: Fields, model: ModelConfig, sizes: Recurrent, recurrent: list[bool] | None
) -> ModelConfig:
    if sizes.value_heads % sizes.key_heads:
        raise fields.error(
            f"{sizes.value_heads} value heads cannot share {sizes.key_heads} key heads equally"
        )
    if recurrent is None:
        recurrent = every_few(fields.integer("full_attention_interval", 1, MAX_LAYERS, 4), model.depth)
    layers = zip(model.with_attention(qk_norm=True, gated=True).attention, recurrent, strict=True)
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


def move_ollamas_mtp(inventory: Inventory, config: ModelConfig) -> None:
    """Its GGUFs keep the head under `mtp.`, with a folder's values. Its experts are stacked later."""
    own = {f"mtp.{entry.folder_name}": entry.name for entry in mtp_tensors(config.width)}
    for name in inventory if inventory.gguf else ():
        if name.startswith("mtp.") and ".mlp.experts." not in name:
            moved = f"blk.{config.depth}.{own.get(name, name.removeprefix('mtp.layers.0.'))}"
            inventory.offer(moved, _from_folder(moved, inventory.pop(name)))


QWEN35 = Family(
    name="qwen35",
    model_types=("qwen3_5", "qwen3_5_text"),
    architectures=("qwen35",),
    example="Qwen/Qwen3.5-4B",
    from_json=hybrid_from_json,
    from_gguf=hybrid_from_gguf,
    renames={r"\.post_attention_norm\.": ".ffn_norm.", r"\.ssm_dt$": ".ssm_dt.bias"},
    rearrange=move_ollamas_mtp,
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
    from_json=partial(hybrid_from_json, sparse=True),
    from_gguf=partial(hybrid_from_gguf, sparse=True),
)
