"""gpt-oss: experts with biases and a clamped gate, attention sinks, and a window in every other layer."""

from dataclasses import replace
from functools import partial

import numpy as np

from forerun.contracts.ops import Activation
from forerun.layers.experts import MixtureSpec
from forerun.layers.transformer import ModelConfig
from forerun.layers.weights import Weights
from forerun.models.common.config import (
    PATTERN,
    SCALE_RANGE,
    config_from_gguf,
    config_from_json,
    every_few,
    flagged_biases,
    mixture_from_gguf,
    read_mixture,
    sliding_from_gguf,
    windows_from_json,
)
from forerun.models.common.fields import Fields
from forerun.models.common.inventory import Inventory, transposed
from forerun.models.common.rope import MAX_CONTEXT, rope_from_gguf
from forerun.models.family import Family
from forerun.weights.stored import StoredTensor

PERIOD = 2
ACTIVATION = Activation(slope=1.702, shift=1, limit=7)

_DEFAULTS = {
    "head_dim": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000,
    "sliding_window": 128,
    "attention_bias": True,
    "num_experts_per_tok": 4,
}
_YARN = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}


def _from_json(config: Fields) -> ModelConfig:
    config = config.with_defaults(_DEFAULTS).with_aliases({"num_local_experts": "num_experts"})
    config = config.with_values({"rope_parameters": config.get("rope_parameters", _YARN)})
    slope = config.number("swiglu_alpha", *SCALE_RANGE, ACTIVATION.slope)
    limit = config.number("swiglu_limit", *SCALE_RANGE, ACTIVATION.limit)
    mixture = read_mixture(config, "num_local_experts", "num_experts_per_tok", "intermediate_size")
    mixture = replace(mixture, biases=True, activation=replace(ACTIVATION, slope=slope, limit=limit))
    model = config_from_json(config, biases=flagged_biases(config, mlp=False), mixture=mixture)
    window = config.integer("sliding_window", 0, MAX_CONTEXT, 0)
    return model.with_attention(
        sinks=True, window=windows_from_json(config, window, every_few(PERIOD, model.depth))
    )


def _from_gguf(keys: Fields, tensors: Weights) -> ModelConfig:
    """Ollama's files lack the kind of scaling and the experts' width."""
    usual: dict[str, object] = {"rope.scaling.type": "yarn"}
    if downs := tensors.get("blk.0.ffn_down_exps.weight"):
        usual["expert_feed_forward_length"] = downs.columns
    keys = keys.with_defaults(usual)
    mixture = replace(mixture_from_gguf(keys), biases=True, activation=ACTIVATION)
    read_rope = partial(rope_from_gguf, truncate=False)
    model = config_from_gguf(keys.without(PATTERN), tensors, mixture=mixture, read_rope=read_rope)
    first, sliding = model.attention[0], sliding_from_gguf(keys, model.depth, PERIOD)
    biases = first.biases | {"attn_output"} if "blk.0.attn_out.bias" in tensors else first.biases
    return model.with_attention(
        sinks=True, biases=biases, window=[first.window * slides for slides in sliding]
    )


def _rearrange(inventory: Inventory, config: ModelConfig) -> None:
    for index, layer in enumerate(() if inventory.gguf else config.layers):
        assert isinstance(layer.feed_forward, MixtureSpec)
        _unfuse_experts(inventory, f"model.layers.{index}.mlp.experts.", layer.feed_forward, config.width)


def _unfuse_experts(inventory: Inventory, prefix: str, spec: MixtureSpec, width: int) -> None:
    """A folder's gate and up rows alternate. Experts that are not in MXFP4 are `[experts, in, out]`."""
    fused, shape = f"{prefix}gate_up_proj", (spec.experts, 2 * spec.width, width)
    for name, (count, rows, columns) in (
        (fused, shape),
        (f"{prefix}down_proj", (spec.experts, width, spec.width)),
    ):
        if name in inventory:
            inventory.offer(f"{name}.weight", transposed(inventory.take(name, count, columns, rows)))
    halves = np.arange(2 * spec.experts * spec.width).reshape(spec.experts, -1, 2)
    biases = inventory.take(f"{fused}_bias", *shape[:2]).floats()
    names = [f"{prefix}{part}_proj" for part in ("gate", "up")]
    inventory.divide(f"{fused}.weight", {name: halves[..., half] for half, name in enumerate(names)}, *shape)
    for half, name in enumerate(names):
        inventory.offer(f"{name}_bias", StoredTensor.from_floats(f"{name}_bias", biases[:, half::2]))


GPT_OSS = Family(
    name="gpt-oss",
    model_types=("gpt_oss",),
    architectures=("gpt-oss", "gptoss"),
    example="openai/gpt-oss-20b",
    sparse=True,
    from_json=_from_json,
    from_gguf=_from_gguf,
    renames={
        r"\.router\.": ".gate.",
        r"\.post_attention_norm\.": ".ffn_norm.",
        r"\.attn_out\.": ".attn_output.",
        r"\.attn_sinks$": ".attn_sinks.weight",
    },
    rearrange=_rearrange,
)
