"""Muse-Glimmer: gated attention, a norm on both sides of each branch, and RoPE only in windows."""

from dataclasses import replace

import numpy as np

from forerun.contracts.backend import Backend
from forerun.contracts.batch import Tensor
from forerun.contracts.ops import Ops
from forerun.layers.transformer import ModelConfig, Transformer
from forerun.layers.weights import Scope, Weights
from forerun.models.common.config import (
    EPS_RANGE,
    PATTERN,
    SCALE_RANGE,
    config_from_gguf,
    config_from_json,
    flagged_biases,
    sliding_from_gguf,
    text_config,
    windows_from_json,
)
from forerun.models.common.fields import Fields
from forerun.models.common.inventory import Inventory
from forerun.models.common.rope import MAX_CONTEXT
from forerun.models.family import Family
from forerun.weights.stored import StoredTensor

PERIOD = 4
POST_NORM_EPS = 1e-8

_DEFAULTS = {
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "sliding_window": 2048,
    "final_logit_softcapping": 20,
    "qk_scale_factor": 3.87,
    "output_multiplier": 26**-0.5,
}


class MuseGlimmer(Transformer):
    """Its embeddings are normalised."""

    def __init__(self, backend: Backend, config: ModelConfig, weights: Weights, context: int) -> None:
        super().__init__(backend, config, weights, context)
        self.ones = Scope(backend, weights).filled(config.width, 1)

    def _embed(self, ops: Ops, tokens: Tensor) -> Tensor:
        return ops.rms_norm(ops.embed(self.embedding, tokens), self.ones, self.config.eps)


def _muse(
    model: ModelConfig, settings: Fields, scale_key: str, windows: list[int], turning: list[bool]
) -> ModelConfig:
    [rope] = model.ropes
    ropes = [rope if turns else None for turns in turning]
    model = model.with_attention(qk_norm=True, gated=True, window=windows, rope=ropes)
    return replace(
        model.with_layers(
            post_norms=True, post_norm_eps=settings.number("post_norm_eps", *EPS_RANGE, POST_NORM_EPS)
        ),
        logit_scale=settings.number(scale_key, *SCALE_RANGE),
        logit_softcap=settings.number("final_logit_softcapping", 0, SCALE_RANGE[1], 0),
    )


def _from_json(outer: Fields) -> ModelConfig:
    """The layers' pattern counts from the last."""
    config = text_config(outer).with_defaults(_DEFAULTS)
    config.only("hidden_activation", "silu", "swish")
    model = config_from_json(
        config.without("final_logit_softcapping"), biases=flagged_biases(config, mlp=False)
    )
    usual = [(model.depth - 1 - index) % PERIOD > 0 for index in range(model.depth)]
    windows = windows_from_json(config, config.integer("sliding_window", 0, MAX_CONTEXT, 0), usual)
    bases = config.per_layer("layer_rope_theta", model.depth, 0, model.ropes[0].base)
    scale = config.number("qk_scale_factor", *SCALE_RANGE) * model.attention[0].head_dim ** -0.5
    return _muse(
        model.with_attention(scale=scale), config, "output_multiplier", windows, [*map(bool, bases or usual)]
    )


def _from_gguf(keys: Fields, tensors: Weights) -> ModelConfig:
    """The converter makes the queries' factor the weights of their norm."""
    model = config_from_gguf(keys.without(PATTERN, "final_logit_softcapping"), tensors)
    keys.only("rope.freq_base_swa", model.ropes[0].base)
    sliding = sliding_from_gguf(keys, model.depth, PERIOD)
    return _muse(
        model, keys, "logit_scale", [model.attention[0].window * slides for slides in sliding], sliding
    )


def _rearrange(inventory: Inventory, config: ModelConfig) -> None:
    """In a folder, the norms of queries and keys have no weights."""
    for index, layer in enumerate(() if inventory.gguf else config.attention):
        for name in (f"model.layers.{index}.self_attn.{part}_norm.weight" for part in "qk"):
            if name not in inventory:
                inventory.offer(name, StoredTensor.from_floats(name, np.ones(layer.head_dim)))


def _from_folder(name: str, tensor: StoredTensor) -> StoredTensor:
    """Folders hold the weights of a layer's four norms less one."""
    shifted = name.endswith(
        ("attn_norm.weight", "attention_norm.weight", "ffn_norm.weight", "ffw_norm.weight")
    )
    return StoredTensor.from_floats(name, 1 + tensor.floats()) if shifted else tensor


MUSE_GLIMMER = Family(
    name="muse-glimmer",
    model_types=("muse_glimmer", "muse_glimmer_text"),
    architectures=("muse-glimmer",),
    example="meta-models/Muse-Glimmer-30B",
    from_json=_from_json,
    from_gguf=_from_gguf,
    build=MuseGlimmer,
    renames={r"\.attn_gate\.": ".attn_q_gate."},
    rearrange=_rearrange,
    interleaved_rope=True,
    from_folder=_from_folder,
)
