"""Mistral, which is Llama with a window, and Mixtral, which adds experts."""

from forerun.layers.experts import MixtureSpec
from forerun.layers.transformer import ModelConfig
from forerun.models import llama
from forerun.models.common.config import (
    config_from_json,
    read_mixture,
    windows_from_json,
)
from forerun.models.common.fields import Fields
from forerun.models.common.rope import MAX_CONTEXT
from forerun.models.family import Family

_MIXTRAL_DEFAULTS = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "sliding_window": None,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}


def _from_json(config: Fields, mixture: MixtureSpec | None = None) -> ModelConfig:
    model = config_from_json(config, mixture=mixture)
    window = config.with_defaults({"sliding_window": 4096}).integer("sliding_window", 0, MAX_CONTEXT, 0)
    return model.with_attention(window=windows_from_json(config, window, [True] * model.depth))


def _mixtral_from_json(config: Fields) -> ModelConfig:
    config = config.with_defaults(_MIXTRAL_DEFAULTS)
    return _from_json(
        config, read_mixture(config, "num_local_experts", "num_experts_per_tok", "intermediate_size")
    )


MISTRAL = Family(
    name="mistral",
    model_types=("mistral",),
    architectures=("mistral",),
    example="mistralai/Mistral-7B-Instruct-v0.3",
    from_json=_from_json,
    from_gguf=llama.from_gguf,
)

MIXTRAL = Family(
    name="mixtral",
    model_types=("mixtral",),
    architectures=(),
    example="mistralai/Mixtral-8x7B-Instruct-v0.1",
    sparse=True,
    from_json=_mixtral_from_json,
    from_gguf=llama.from_gguf,
    renames={
        "block_sparse_moe": "mlp",
        r"\.w1\.": ".gate_proj.",
        r"\.w3\.": ".up_proj.",
        r"\.w2\.": ".down_proj.",
    },
)
