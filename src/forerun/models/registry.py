"""Which families there are, and what to tell someone whose model is of another."""

import re

from forerun.models import (
    deepseek4,
    gemma3,
    gemma4,
    glm,
    gpt_oss,
    granite,
    llama,
    mistral,
    muse_glimmer,
    phi3,
    qwen,
    qwen3next,
    qwen35,
    smollm3,
)
from forerun.models.common.fields import Fields
from forerun.models.family import Family
from forerun.weights.disk import quoted

FAMILIES = {
    family.name: family
    for family in (
        llama.LLAMA,
        mistral.MISTRAL,
        qwen.QWEN2,
        qwen.QWEN3,
        qwen.QWEN3_MOE,
        qwen.QWEN2_MOE,
        qwen3next.QWEN3_NEXT,
        qwen35.QWEN35,
        qwen35.QWEN35_MOE,
        mistral.MIXTRAL,
        mistral.MISTRAL3,
        smollm3.SMOLLM3,
        granite.GRANITE,
        granite.GRANITE_MOE,
        gemma3.GEMMA3,
        gemma4.GEMMA4,
        gpt_oss.GPT_OSS,
        glm.GLM4_MOE,
        glm.DEEPSEEK2,
        muse_glimmer.MUSE_GLIMMER,
        deepseek4.DEEPSEEK4,
        phi3.PHI3,
    )
}

_BY_KEY = {
    "model_type": {
        name: family for family in FAMILIES.values() for name in (family.name, *family.model_types)
    },
    "general.architecture": {name: family for family in FAMILIES.values() for name in family.architectures},
}
_FALLBACKS = (smollm3.SMOLLM3, granite.GRANITE_MOE)
_EXPERT_COUNTS = ("expert_count", "num_experts", "num_local_experts", "n_routed_experts")


def family_named(fields: Fields, key: str) -> Family:
    """`key` is `model_type` for a `config.json`, and `general.architecture` for a GGUF's keys."""
    name = fields.get(key)
    if not isinstance(name, str):
        raise fields.bad(key, "the name of an architecture")
    if name not in _BY_KEY[key]:
        similar = _similar(name, fields)
        raise fields.error(
            f"the architecture {quoted(name)} is not supported; the supported ones are "
            f"{', '.join(FAMILIES)}. A similar model that runs is {similar.example} ({similar.name})"
        )
    return _BY_KEY[key][name]


def _maker(name: str) -> str:
    """The letters that a name starts with, such as `gemma` of `gemma3n`."""
    return re.split("[^a-z]|moe", name.lower())[0]


def _similar(name: str, fields: Fields) -> Family:
    """The same maker's newest, or else a capable small model; either with experts if this one has them."""
    settings = (
        {**fields.values, **fields.get("text_config")}
        if isinstance(fields.get("text_config"), dict)
        else fields.values
    )
    sparse = any(value for key, value in settings.items() if key.rpartition(".")[2] in _EXPERT_COUNTS)
    relatives = [family for family in reversed(FAMILIES.values()) if _maker(family.name) == _maker(name)]
    return min(relatives or _FALLBACKS, key=lambda family: family.sparse != sparse)
