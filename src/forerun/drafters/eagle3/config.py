"""The settings of an EAGLE-3 drafter: as SpecForge, speculators or DeepSpec saves them, or as a GGUF."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from forerun.drafters.layers import layer_settings, layers_from_gguf, layers_from_json, optional_scale
from forerun.drafters.tensors import layers_entered, layers_left
from forerun.layers.transformer import ModelConfig
from forerun.layers.weights import Listing, modules, prefixed
from forerun.models.common.config import MAX_LAYERS, MAX_WIDTH
from forerun.models.common.fields import Fields
from forerun.weights.checkpoint import Checkpoint

_TAPS = "eagle_aux_hidden_state_layer_ids"

_FIXED = {
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
    "parallel_drafting": False,
    "parallel_draft_step": 1,
    "is_neox_style": True,
}
"""Options that change the network, and the value that each has here."""


@dataclass(frozen=True, kw_only=True)
class Eagle3Config:
    trunk: ModelConfig
    """It has one layer."""
    taps: tuple[int, ...]
    """The target's layers whose output it reads. Empty until the target's depth decides the usual three."""
    target_width: int
    target_depth: int | None = None
    norm_before_residual: bool = False
    """The residual stream starts from the normalised state."""
    norm_before_fc: bool = False
    """The taps are normalised together."""
    fc_norm: bool = False
    """Each tap is normalised by itself."""
    norm_output: bool = False
    """The next guess goes on from the state after the final norm."""

    def for_depth(self, depth: int) -> "Eagle3Config":
        return replace(self, taps=self.taps or (1, depth // 2 - 1, depth - 4))

    def tensors(self, layer_prefix: str) -> Listing:
        """All but the tables of tokens. `layer_prefix` is that of a folder's names."""
        width, joined = self.trunk.width, len(self.taps) * self.target_width
        layer = [
            entry._replace(shape=(entry.shape[0], 2 * width))
            if entry.name in ("attn_q.weight", "attn_k.weight", "attn_v.weight")
            else entry
            for entry in self.trunk.layers[0].tensors(width)
            + modules([("attn_norm_2", "hidden_norm", (width,))])
        ]
        tap_norms = [f"fc_norm.{number}" for number in range(len(self.taps) * self.fc_norm)]
        return prefixed(layer, "blk.0.", layer_prefix) + modules(
            [
                ("fc", "fc", (width, joined)),
                ("output_norm", "norm", (width,)),
                *[("enc.output_norm", "input_norm", (joined,))] * self.norm_before_fc,
                *((name, name, (self.target_width,)) for name in tap_norms),
            ]
        )


def config_from_json(values: Mapping[str, Any], source: str) -> Eagle3Config:
    config = Fields(values, source)
    config.only("speculators_model_type", "eagle3")
    nested = config.section("eagle_config")
    settings = layer_settings(config)
    options = settings.with_values(config.get("eagle_config", {}))
    settings.only("num_hidden_layers", 1)
    settings.only("bias", False)
    for key, value in _FIXED.items():
        options.only(key, value)

    taps: tuple[int, ...] = ()
    if config.get(_TAPS):
        taps = layers_entered(config, _TAPS)
    elif nested.get(_TAPS):
        taps = layers_left(nested, _TAPS)
    elif config.get("target_layer_ids"):
        taps = layers_left(config, "target_layer_ids")
    trunk = layers_from_json(settings)
    flags = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
    depth = config.get("num_target_layers") and config.integer("num_target_layers", 1, MAX_LAYERS)
    return Eagle3Config(
        trunk=replace(trunk, logit_scale=optional_scale(settings, "logit_scale")),
        taps=taps,
        target_width=config.integer("target_hidden_size", 1, MAX_WIDTH, trunk.width),
        target_depth=depth or None,
        **{flag: options.flag(flag) for flag in flags},
    )


def config_from_gguf(checkpoint: Checkpoint) -> Eagle3Config:
    file = Fields(checkpoint.metadata, str(checkpoint.path))
    file.only("general.architecture", "eagle3")
    keys = replace(file, prefix="eagle3.")
    keys.only("block_count", 1)
    trunk = layers_from_gguf(keys, checkpoint)
    return Eagle3Config(
        trunk=replace(trunk, logit_scale=optional_scale(keys, "logit_scale")),
        taps=layers_entered(keys, "target_layers"),
        target_width=keys.integer("target_hidden_size", 1, MAX_WIDTH, trunk.width),
        norm_before_residual=keys.flag("norm_before_residual"),
        norm_before_fc=keys.flag("norm_before_fc"),
    )
