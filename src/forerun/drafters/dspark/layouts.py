"""The four layouts of DSpark and DFlash files: DeepSpec's and z-lab's safetensors, and llama.cpp's and
lucebox's GGUFs. They differ in names, in how taps are counted, and in which row gives the first draft."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from forerun.contracts.drafter import MAX_DRAFT
from forerun.layers.transformer import ModelConfig
from forerun.models.common.config import MAX_LAYERS, MAX_VOCABULARY
from forerun.models.common.fields import Fields
from forerun.models.common.rope import MAX_CONTEXT
from forerun.models.qwen import qwen3_from_gguf, qwen3_from_json
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.disk import quoted

_LUCEBOX = ("qwen35-dflash-draft", "dflash-draft")

_SAFETENSORS_NAMES = {
    "enc.output_norm.weight": "hidden_norm.weight",
    "output_norm.weight": "norm.weight",
    "token_embd.weight": "embed_tokens.weight",
    "output.weight": "lm_head.weight",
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
_LUCEBOX_NAMES = {
    "fc.weight": "dflash.fc.weight",
    "enc.output_norm.weight": "dflash.hidden_norm.weight",
    **{f"markov_w{n}.weight": f"dflash.dspark.markov.w{n}" for n in (1, 2)},
    **{f"conf_proj.{part}": f"dflash.dspark.confidence.{part}" for part in ("weight", "bias")},
}


class Layout(NamedTuple):
    name: str
    names: Mapping[str, str]
    """The file's name for each tensor outside the layers that llama.cpp calls otherwise."""
    trunk: ModelConfig
    """Its `vocab_size` is 1 where the file does not say."""
    taps: tuple[int, ...] | int
    """Or only how many there are."""
    target_layers: int | None
    block: int
    mask_token: int
    first_row: int
    causal: bool | None
    """Whether rows are blind to the block's later rows. None: in the layers that have a window."""


def read_layout(checkpoint: Checkpoint) -> Layout:
    if checkpoint.format == "safetensors":
        return layout_from_json(checkpoint.metadata, str(checkpoint.path / "config.json"))
    keys = Fields(checkpoint.metadata, str(checkpoint.path))
    family = keys.get("general.architecture")
    if "selector_hidden.weight" in checkpoint.tensors:
        raise keys.error("this is a DFlash2 drafter, a different network, which is not supported")
    own = replace(keys, prefix=f"{family}.")
    if family not in ("dflash", *_LUCEBOX) or own.get("hyper_connection.count"):
        raise keys.error(f"this {quoted(family)} drafter is not made of Qwen3 layers, and is not supported")
    for key in ("embedding_scale", "logit_scale", "attention.scale", "attention.value_scale"):
        own.only(key, 0, 1)
    trunk = _gguf_trunk(own, checkpoint)
    if family == "dflash":
        markov = "markov_w1.weight" in checkpoint.tensors
        return Layout(
            name="llama.cpp",
            names={},
            trunk=trunk,
            taps=tuple(
                layer - 1 for layer in _layer_ids(own, "target_layers")
            ),  # the layer that a tap enters
            target_layers=None,
            block=_block(own),
            mask_token=keys.integer("tokenizer.ggml.mask_token_id", 0, MAX_VOCABULARY),
            first_row=not own.flag("sample_from_anchor", markov),
            causal=own.flag("attention.causal"),
        )
    own = replace(keys, prefix=f"{family}.dflash.")
    listed, block = own.get("target_layer_ids"), _block(own)
    # These files do not say. DeepSpec's blocks, with a Markov head, are odd; z-lab's are even.
    from_anchor = _LUCEBOX_NAMES["markov_w1.weight"] in checkpoint.tensors and block % 2 == 1
    return Layout(
        name="lucebox",
        names=_LUCEBOX_NAMES,
        trunk=trunk,
        taps=_layer_ids(own, "target_layer_ids") if listed else own.integer("n_target_layers", 1, MAX_LAYERS),
        target_layers=None,
        block=block,
        mask_token=own.integer("mask_token_id", 0, MAX_VOCABULARY),
        first_row=not own.flag("sample_from_anchor", from_anchor),
        causal=None,
    )


def layout_from_json(values: Mapping[str, Any], source: str) -> Layout:
    config = Fields(values, source)
    if "transformer_layer_config" in values or "aux_hidden_state_layer_ids" in values:
        raise config.error("vLLM's speculators layout is not supported; convert it to GGUF with llama.cpp")
    config.only("model_type", "qwen3")
    config.only("rope_is_neox_style", True)
    nested = config.section("dflash_config")
    if nested.get("selector_rank"):
        raise config.error("this is a DFlash2 drafter, a different network, which is not supported")

    def holder(key: str) -> Fields:
        return config if nested.get(key) is None else nested

    windowed = "sliding_attention" in str(config.get("layer_types")) or config.flag("use_sliding_window")
    plain = {**values, "architectures": None, "is_causal": None, "use_sliding_window": windowed}
    trunk = qwen3_from_json(Fields(plain, source))
    deepspec = "dspark" in str(config.get("architectures")).lower()
    taps = holder("target_layer_ids")
    depth = config.get("num_target_layers") and config.integer("num_target_layers", 1, MAX_LAYERS)
    causal = config.get("is_causal", nested.get("causal"))
    return Layout(
        name="DeepSpec" if deepspec else "z-lab",
        names=_SAFETENSORS_NAMES,
        trunk=trunk,
        taps=_layer_ids(taps, "target_layer_ids") if taps.get("target_layer_ids") else trunk.depth,
        target_layers=depth or None,
        block=_block(holder("block_size")),
        mask_token=holder("mask_token_id").integer("mask_token_id", 0, MAX_VOCABULARY),
        first_row=not config.flag("sample_from_anchor", deepspec),
        causal=None if causal is None else bool(causal),
    )


def _block(fields: Fields) -> int:
    return fields.integer("block_size", 1, MAX_DRAFT + 1)


def _layer_ids(fields: Fields, key: str) -> tuple[int, ...]:
    ids = fields.get(key)
    if not isinstance(ids, list) or not 0 < len(ids) <= MAX_LAYERS or any(type(i) is not int for i in ids):
        raise fields.bad(key, "a list of the target's layers")
    return tuple(ids)


def _gguf_trunk(keys: Fields, checkpoint: Checkpoint) -> ModelConfig:
    """Read as a Qwen3 model's, but for what only drafters have."""
    # A multimodal target's drafter lists RoPE sections, though it turns every pair by the text position.
    apart = ("attention.causal", "attention.sliding_window_pattern", "rope.dimension_sections")
    tokens = keys.values.get("tokenizer.ggml.tokens")
    values = {
        f"{keys.prefix}context_length": MAX_CONTEXT,
        f"{keys.prefix}vocab_size": len(tokens) if isinstance(tokens, list) and tokens else 1,
        **keys.values,
        **{keys.prefix + key: None for key in apart},
    }
    if not checkpoint.tensors:
        raise keys.error("the file holds no tensors")
    tensors = {"token_embd.weight": next(iter(checkpoint.tensors.values())), **checkpoint.tensors}
    trunk = qwen3_from_gguf(replace(keys, values=values), tensors)
    pattern = keys.get("attention.sliding_window_pattern", [True] * trunk.depth)
    if not isinstance(pattern, list) or len(pattern) != trunk.depth:
        raise keys.bad("attention.sliding_window_pattern", f"a flag for each of the {trunk.depth} layers")
    windows = [layer.window if flag else 0 for layer, flag in zip(trunk.attention, pattern, strict=True)]
    return trunk.with_attention(window=windows)
