"""The settings of block drafters that come as safetensors: DeepSpec's, z-lab's and those of speculators."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from forerun.drafters.dspark.config import DFlash2Spec, Layout, block_size
from forerun.drafters.layers import layer_settings, layers_from_json, optional_scale
from forerun.drafters.tensors import FOLDER_NAMES, folder_names, layers_entered, layers_left
from forerun.layers.transformer import ModelConfig
from forerun.layers.weights import prefixed
from forerun.models.common.config import MAX_LAYERS, MAX_VOCABULARY
from forerun.models.common.fields import Fields
from forerun.models.common.rope import MAX_CONTEXT

_NAMES = {
    **FOLDER_NAMES,
    "enc.output_norm.weight": "hidden_norm.weight",
    **{f"markov_w{n}.weight": f"markov_head.markov_w{n}.weight" for n in (1, 2)},
    **{
        f"{ours}.{part}": f"{theirs}.{part}"
        for ours, theirs in (
            ("conf_proj", "confidence_head.proj"),
            ("markov_gate", "markov_head.gate_proj"),
            ("markov_joint", "markov_head.joint_proj"),
        )
        for part in ("weight", "bias")
    },
}

_FIXED = {
    "rope_is_neox_style": (True,),
    "is_neox_style": (True,),
    "use_aux_hidden_state": (True,),
    "attention_k_eq_v": (False,),
    "shift_label": (False,),
    "projector_type": ("dspark",),
}
"""Options that change the network, and the values that it has here."""

_KNOWN = {
    *_FIXED,
    *("target_layer_ids", "block_size", "mask_token_id", "sample_from_anchor", "num_target_layers"),
    *("causal", "is_causal", "use_swa", "swa_window_size", "attention_sink_bias", "attention_value_scale"),
    *("input_embedding_scale", "output_multiplier", "logit_scale", "final_logit_softcapping"),
    *("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"),
    # The tensors tell these.
    *("markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_with_markov"),
    # Only training reads these.
    *("num_anchors", "loss_decay_gamma"),
}
"""Of `dflash_config`."""

_DFLASH2_DEFAULTS = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16}


def layout_from_json(values: Mapping[str, Any], source: str) -> Layout:
    """An option may stand in `dflash_config` or beside it."""
    config = Fields(values, source)
    config.section("dflash_config")  # which refuses one that is not an object
    nested = {key: value for key, value in config.get("dflash_config", {}).items() if value is not None}
    options = layer_settings(config).with_values(nested)
    speculators = config.get("transformer_layer_config") is not None
    config.only("speculators_model_type", "dflash", "dflash2", "dspark")
    for key, supported in _FIXED.items():
        options.only(key, *supported)

    trunk = _trunk(options)
    kind = str(config.get("speculators_model_type") or config.get("architectures")).lower()
    dflash2 = None
    if "dflash2" in kind or options.get("selector_rank"):
        dflash2 = DFlash2Spec.read(
            options.with_defaults(_DFLASH2_DEFAULTS if speculators else {}), trunk.width
        )
    block, depth = block_size(options), options.get("num_target_layers")
    from_anchor = _drafts_whole_block(config, block) if speculators else "dspark" in kind
    return Layout(
        name="speculators" if speculators else "DeepSpec" if from_anchor else "z-lab",
        names=_names(trunk, dflash2),
        trunk=trunk,
        taps=_taps(options) or trunk.depth,
        target_layers=options.integer("num_target_layers", 1, MAX_LAYERS) if depth else None,
        block=block,
        mask_token=options.integer("mask_token_id", 0, MAX_VOCABULARY),
        first_row=not options.flag("sample_from_anchor", from_anchor),
        causal=_causal(options, trunk, speculators and dflash2 is not None),
        value_scale=optional_scale(options, "attention_value_scale"),
        dflash2=dflash2,
        unknown=tuple(sorted(nested.keys() - _KNOWN)),
    )


def _trunk(options: Fields) -> ModelConfig:
    """Its queries and keys are normalised, even where speculators describes the layers as Llama's."""
    if options.get("swa_window_size"):
        options = options.with_values({"sliding_window": options.integer("swa_window_size", 1, MAX_CONTEXT)})
    trunk = layers_from_json(options.without("is_causal", "final_logit_softcapping"))
    if options.flag("use_swa") and not any(layer.window for layer in trunk.attention):
        trunk = trunk.with_attention(window=options.integer("sliding_window", 1, MAX_CONTEXT))
    sinks = options.flag("attention_sink_bias", options.flag("add_swa_attention_sink_bias"))
    return replace(
        trunk.with_attention(qk_norm=True, sinks=sinks),
        embedding_scale=optional_scale(options, "input_embedding_scale"),
        logit_scale=optional_scale(options, "output_multiplier", optional_scale(options, "logit_scale")),
        logit_softcap=optional_scale(options, "final_logit_softcapping", 0),
    )


def _taps(options: Fields) -> tuple[int, ...] | None:
    if options.get("aux_hidden_state_layer_ids"):
        return layers_entered(options, "aux_hidden_state_layer_ids")
    return layers_left(options, "target_layer_ids") if options.get("target_layer_ids") else None


def _drafts_whole_block(config: Fields, block: int) -> bool:
    """For a speculators folder from before `sample_from_anchor`, going by how many drafts it proposes."""
    match config.get("speculators_config"):
        case {"proposal_methods": [{"speculative_tokens": count}, *_]}:
            return bool(count == block)
    return False


def _causal(options: Fields, trunk: ModelConfig, non_causal: bool) -> tuple[bool, ...]:
    """Unless an option says, in the layers that are listed as sliding. `use_swa` alone does not list them."""
    for key in "is_causal", "causal":
        if options.get(key) is not None:
            return (options.flag(key),) * trunk.depth
    listed = "sliding_attention" in str(options.get("layer_types")) or not options.flag("use_swa")
    causal = listed and not options.flag("sliding_window_non_causal", non_causal)
    return tuple(causal and layer.window > 0 for layer in trunk.attention)


def _names(trunk: ModelConfig, dflash2: DFlash2Spec | None) -> dict[str, str]:
    names = _NAMES | folder_names(dflash2.tensors(trunk, trunk.vocab_size) if dflash2 else [])
    for index, layer in enumerate(trunk.layers):
        names |= folder_names(prefixed(layer.tensors(trunk.width), f"blk.{index}.", f"layers.{index}."))
        names[f"blk.{index}.attn_sinks.weight"] = f"layers.{index}.self_attn.attention_sink_bias"
    return names
