"""Llama 2 and 3, and the many models that call themselves Llama, such as SmolLM2."""

from forerun.layers.transformer import ModelConfig
from forerun.layers.weights import Weights
from forerun.models.common.config import (
    config_from_gguf,
    config_from_json,
    flagged_biases,
    mixture_from_gguf,
)
from forerun.models.common.fields import Fields
from forerun.models.family import Family


def from_json(config: Fields) -> ModelConfig:
    config = config.with_values({"max_position_embeddings": config.get("max_position_embeddings", 2048)})
    return config_from_json(config, biases=flagged_biases(config))


def from_gguf(keys: Fields, tensors: Weights) -> ModelConfig:
    """llama.cpp also files Mistral and Mixtral under this name."""
    mixture = mixture_from_gguf(keys, "feed_forward_length") if keys.get("expert_count") else None
    return config_from_gguf(keys, tensors, mixture=mixture)


LLAMA = Family(
    name="llama",
    model_types=("llama",),
    architectures=("llama",),
    example="HuggingFaceTB/SmolLM2-1.7B-Instruct",
    from_json=from_json,
    from_gguf=from_gguf,
    interleaved_rope=True,
)
