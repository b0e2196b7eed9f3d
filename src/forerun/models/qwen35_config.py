"""Reads a `Qwen35Config` from `config.json` or GGUF's keys. What it shares with Qwen3 is read as Qwen3's."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from forerun.contracts.ops import Recurrent
from forerun.models import llama_config
from forerun.models.experts_files import mixture_from_json
from forerun.models.fields import Fields
from forerun.models.llama import LlamaConfig
from forerun.models.llama_config import MAX_HEAD_DIM, MAX_HEADS, MAX_LAYERS, MAX_WIDTH
from forerun.models.qwen35 import Qwen35Config
from forerun.models.rope import Rope, rope_from_gguf, rope_from_json
from forerun.weights.stored import StoredTensor

MAX_TAPS = 64

# For text, the sections of the multimodal RoPE share one position, which makes it the ordinary one.
_ROPE_KEYS = ("partial_rotary_factor", "mrope_section", "mrope_interleaved")
_KINDS = ("linear_attention", "full_attention")


def _without(values: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}


def config_from_json(outer: Fields, sparse: bool = False) -> Qwen35Config:
    """A multimodal checkpoint has the language model's settings under `text_config`."""
    outer.section("text_config")  # refuses one that is not an object
    nested = outer.get("text_config")
    usual = {"head_dim": 256, "tie_word_embeddings": outer.flag("tie_word_embeddings")}
    text = replace(
        outer, values=usual | _without(nested, "architectures") if nested else usual | {**outer.values}
    )
    mixture, text = mixture_from_json(text, shared=True) if sparse else (None, text)
    text.only("attn_output_gate", True)
    text.only("attention_bias", False)
    text.only("mtp_use_dedicated_embeddings", False)

    values, share = _without(text.values, *_ROPE_KEYS), text.number("partial_rotary_factor", 0, 1, 0.25)
    for key in ("rope_parameters", "rope_scaling"):
        share = text.section(key).number("partial_rotary_factor", 0, 1, share)
        values[key] = _without(text.get(key, {}), *_ROPE_KEYS)
    plain = replace(text, values=values)
    base = replace(llama_config.config_from_json("qwen3", plain), mixture=mixture)
    rotated = _rotated(text, int(base.head_dim * share), base)
    rope = rope_from_json(plain, rotated, text.integer("max_position_embeddings", 1, 1 << 26, 32768))

    kinds = text.get("layer_types")
    if kinds is not None and not (_is_list(kinds, base.layers) and all(kind in _KINDS for kind in kinds)):
        raise text.bad("layer_types", f"{' or '.join(_KINDS)} for each of the {base.layers} layers")
    delta = Recurrent(
        text.integer("linear_num_key_heads", 1, MAX_HEADS, 16),
        text.integer("linear_num_value_heads", 1, MAX_HEADS, 32),
        text.integer("linear_key_head_dim", 1, MAX_HEAD_DIM, 128),
        text.integer("linear_value_head_dim", 1, MAX_HEAD_DIM, 128),
        text.integer("linear_conv_kernel_dim", 1, MAX_TAPS, 4),
        tiled=False,
    )
    return _hybrid(text, base, rope, delta, kinds and [kind == _KINDS[0] for kind in kinds])


def config_from_gguf(keys: Fields, tensors: Mapping[str, StoredTensor]) -> Qwen35Config:
    """`block_count` includes the MTP block, if the file says that it has one."""
    blocks = keys.integer("block_count", 1, MAX_LAYERS)
    layers = blocks - keys.integer("nextn_predict_layers", 0, blocks - 1, 0)
    if "blk.0.attn_norm.weight" not in tensors and f"blk.{layers}.nextn.eh_proj.weight" in tensors:
        raise keys.error("this is only an MTP head: give the whole model to -m, and this file to --mtp")
    dropped = (f"{keys.prefix}rope.dimension_{name}" for name in ("count", "sections"))
    plain = replace(keys, values=_without(keys.values, *dropped) | {f"{keys.prefix}block_count": layers})
    base = llama_config.config_from_gguf("qwen3", plain, tensors)
    rotated = _rotated(keys, keys.integer("rope.dimension_count", 0, MAX_WIDTH, base.head_dim), base)
    rope = rope_from_gguf(plain, rotated, keys.integer("context_length", 1, 1 << 26), None)

    flags = keys.get("attention.recurrent_layers")
    if flags is not None and not (_is_list(flags, layers, blocks) and all(f in (0, 1) for f in flags)):
        raise keys.bad("attention.recurrent_layers", f"true or false for each of the {layers} layers")
    value_heads = keys.integer("ssm.time_step_rank", 1, MAX_HEADS)
    values = keys.integer("ssm.inner_size", value_heads, value_heads * MAX_HEAD_DIM)
    if values % value_heads:
        raise keys.bad("ssm.inner_size", f"a multiple of the {value_heads} value heads")
    delta = Recurrent(
        keys.integer("ssm.group_count", 1, MAX_HEADS),
        value_heads,
        keys.integer("ssm.state_size", 1, MAX_HEAD_DIM),
        values // value_heads,
        keys.integer("ssm.conv_kernel", 1, MAX_TAPS),
        tiled=True,
    )
    return _hybrid(keys, base, rope, delta, None if flags is None else [*map(bool, flags[:layers])])


def _is_list(value: Any, *lengths: int) -> bool:
    return getattr(value, "ndim", isinstance(value, list | tuple)) == 1 and len(value) in lengths


def _rotated(fields: Fields, columns: int, base: LlamaConfig) -> int:
    if columns % 2 or not 2 <= columns <= base.head_dim:
        raise fields.error(f"RoPE must turn an even count of a head's {base.head_dim} columns, not {columns}")
    return columns


def _hybrid(
    fields: Fields, base: LlamaConfig, rope: Rope, delta: Recurrent, recurrent: list[bool] | None
) -> Qwen35Config:
    if delta.value_heads % delta.key_heads:
        raise fields.error(
            f"{delta.value_heads} value heads cannot share {delta.key_heads} key heads equally"
        )
    if recurrent is None:
        interval = fields.integer("full_attention_interval", 1, MAX_LAYERS, 4)
        recurrent = [(index + 1) % interval > 0 for index in range(base.layers)]
    shared: dict[str, Any] = vars(base) | {"rope": rope, "gated": True}
    return Qwen35Config(**shared, recurrent=tuple(recurrent), delta=delta)
