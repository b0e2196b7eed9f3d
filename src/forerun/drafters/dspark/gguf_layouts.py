"""The settings of llama.cpp's and lucebox's GGUFs of block drafters."""

from dataclasses import replace

from forerun.drafters.dspark.config import DFlash2Spec, Layout, block_size
from forerun.drafters.layers import layers_from_gguf, optional_scale
from forerun.drafters.tensors import layers_entered, layers_left
from forerun.layers.transformer import ModelConfig
from forerun.models.common.config import MAX_LAYERS, MAX_VOCABULARY
from forerun.models.common.fields import Fields
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.disk import quoted

LUCEBOX_NAMES = {
    "fc.weight": "dflash.fc.weight",
    "enc.output_norm.weight": "dflash.hidden_norm.weight",
    **{f"markov_w{n}.weight": f"dflash.dspark.markov.w{n}" for n in (1, 2)},
    **{f"conf_proj.{part}": f"dflash.dspark.confidence.{part}" for part in ("weight", "bias")},
}

_LUCEBOX = ("qwen35-dflash-draft", "dflash-draft")


def layout_from_gguf(checkpoint: Checkpoint) -> Layout:
    keys = Fields(checkpoint.metadata, str(checkpoint.path))
    family = keys.get("general.architecture")
    if family not in ("dflash", *_LUCEBOX):
        raise keys.error(f"this {quoted(family)} drafter is not made of Qwen3 layers, and is not supported")
    own = replace(keys, prefix=f"{family}.")
    trunk, value_scale = _trunk(own, checkpoint), optional_scale(own, "attention.value_scale")
    if family == "dflash":
        markov, selector, convolved = (
            name in checkpoint.tensors
            for name in ("markov_w1.weight", "selector_hidden.weight", "blk.0.attn_conv_base")
        )
        return Layout(
            name="llama.cpp",
            names={},
            trunk=trunk,
            taps=layers_entered(own, "target_layers"),
            target_layers=None,
            block=block_size(own),
            mask_token=keys.integer("tokenizer.ggml.mask_token_id", 0, MAX_VOCABULARY),
            first_row=not own.flag("sample_from_anchor", markov),
            causal=_causal(own, trunk.depth),
            value_scale=value_scale,
            dflash2=DFlash2Spec.read(own, trunk.width, selector) if selector or convolved else None,
        )
    causal = tuple(own.flag("attention.causal", layer.window > 0) for layer in trunk.attention)
    own, names = replace(keys, prefix=f"{family}.dflash."), _lucebox_names(checkpoint, trunk.depth)
    block, fc = block_size(own), checkpoint.tensors.get(names["fc.weight"])
    count = own.integer("n_target_layers", 1, MAX_LAYERS, max(1, fc.columns // trunk.width) if fc else 1)
    # These files do not say. DeepSpec's blocks, with a Markov head, are odd; z-lab's are even.
    from_anchor = names["markov_w1.weight"] in checkpoint.tensors and block % 2 == 1
    return Layout(
        name="lucebox",
        names=names,
        trunk=trunk,
        taps=layers_left(own, "target_layer_ids") if own.get("target_layer_ids") else count,
        target_layers=None,
        block=block,
        mask_token=own.integer("mask_token_id", 0, MAX_VOCABULARY),
        first_row=not own.flag("sample_from_anchor", from_anchor),
        causal=causal,
        value_scale=value_scale,
        dflash2=None,
    )


def _causal(keys: Fields, depth: int) -> tuple[bool, ...]:
    """`forerun train` writes a list for a published drafter whose layers differ."""
    if isinstance(keys.get("attention.causal"), list):
        return tuple(keys.per_layer("attention.causal", depth, True, False) or ())
    return (keys.flag("attention.causal"),) * depth


def _lucebox_names(checkpoint: Checkpoint, depth: int) -> dict[str, str]:
    """Some published files spell a few of them otherwise."""
    others = {"fc.weight": "dflash_fc.weight", "enc.output_norm.weight": "dflash_hidden_norm.weight"}
    others |= {f"blk.{n}.ffn_norm.weight": f"blk.{n}.post_attention_norm.weight" for n in range(depth)}
    return LUCEBOX_NAMES | {
        ours: theirs
        for ours, theirs in others.items()
        if theirs in checkpoint.tensors and LUCEBOX_NAMES.get(ours, ours) not in checkpoint.tensors
    }


def _trunk(keys: Fields, checkpoint: Checkpoint) -> ModelConfig:
    trunk = layers_from_gguf(keys.without("attention.causal", "final_logit_softcapping"), checkpoint)
    scale = optional_scale(keys, "attention.scale", 0) or None
    return replace(
        trunk.with_attention(
            qk_norm=True, scale=scale, sinks="blk.0.attn_sinks.weight" in checkpoint.tensors
        ),
        embedding_scale=optional_scale(keys, "embedding_scale"),
        logit_scale=optional_scale(keys, "logit_scale"),
        logit_softcap=optional_scale(keys, "final_logit_softcapping", 0),
    )
