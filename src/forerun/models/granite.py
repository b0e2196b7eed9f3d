"""Granite 3, dense or with experts: Llama, with factors on its embedding, scores, branches and logits."""

from dataclasses import replace

from forerun.layers.experts import MixtureSpec
from forerun.layers.transformer import ModelConfig
from forerun.layers.weights import Weights
from forerun.models.common.config import (
    SCALE_RANGE,
    config_from_gguf,
    config_from_json,
    flagged_biases,
    mixture_from_gguf,
    read_mixture,
)
from forerun.models.common.fields import Fields
from forerun.models.family import Family


def _with_factors(
    model: ModelConfig, fields: Fields, keys: tuple[str, ...], usual_scale: float
) -> ModelConfig:
    """`keys` name the embedding's, the branches' and the scores' factor, and what divides the logits."""
    defaults = 1, 1, usual_scale, 1
    embedding, residual, scores, logits = (
        fields.number(key, *SCALE_RANGE, default) for key, default in zip(keys, defaults, strict=True)
    )
    model = model.with_layers(residual_scale=residual).with_attention(scale=scores)
    return replace(model, embedding_scale=embedding, logit_scale=1 / logits)


def _from_json(config: Fields, mixture: MixtureSpec | None = None) -> ModelConfig:
    config = config.with_defaults({"max_position_embeddings": 2048})
    model = config_from_json(config, biases=flagged_biases(config, mlp=not mixture), mixture=mixture)
    keys = "embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling"
    return _with_factors(model, config, keys, usual_scale=1)


def _moe_from_json(config: Fields) -> ModelConfig:
    config = config.with_defaults({"num_local_experts": 8, "num_experts_per_tok": 2})
    return _from_json(
        config, read_mixture(config, "num_local_experts", "num_experts_per_tok", "intermediate_size")
    )


def _from_gguf(keys: Fields, tensors: Weights) -> ModelConfig:
    keys.only("rope.scaling.finetuned", True)  # false turns RoPE off, as some of Granite 4 has it
    keys.only("deepstack_mapping")
    mixture = mixture_from_gguf(keys, "feed_forward_length") if keys.get("expert_count") else None
    model = config_from_gguf(keys, tensors, mixture=mixture)
    names = "embedding_scale", "residual_scale", "attention.scale", "logit_scale"
    return _with_factors(model, keys, names, usual_scale=model.attention[0].head_dim ** -0.5)


GRANITE = Family(
    name="granite",
    model_types=("granite",),
    architectures=("granite",),
    example="ibm-granite/granite-3.3-2b-instruct",
    from_json=_from_json,
    from_gguf=_from_gguf,
    interleaved_rope=True,
)

GRANITE_MOE = replace(
    GRANITE,
    name="granitemoe",
    model_types=("granitemoe",),
    architectures=("granitemoe",),
    example="ibm-granite/granite-3.1-1b-a400m-instruct",
    sparse=True,
    from_json=_moe_from_json,
    renames={
        "block_sparse_moe": "mlp",
        r"input_linear\.weight": "experts.gate_up_proj",
        r"output_linear\.weight": "experts.down_proj",
        r"router(\.layer)?\.weight": "gate.weight",
    },
)
