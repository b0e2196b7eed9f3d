"""DeepSeek-V4: several residual streams, experts, and attention to a short window plus a compressed past."""

import numpy as np

from forerun.layers.weights import Weights
from forerun.models.deepseek4.config import config_from_gguf, config_from_json
from forerun.models.deepseek4.network import DeepSeek4, DeepSeek4Config, model_tensors
from forerun.models.deepseek4.stages import StagesSpec
from forerun.models.family import Family

# From DeepSeek's names and from those that transformers saves. GGUF's need none of this.
_RENAMES = {
    r"^(?=(embed(_tokens)?|norm|layers|mtp)\.|hc_head)": "model.",
    r"^(model\.)?(lm_)?head\.": "lm_head.",
    r"embed_tokens\.": "embed.",
    r"hc_head\.hc_": "hc_head_",
    r"\.attn\.norm\.": ".attn.kv_norm.",
    r"\.ffn\.": ".mlp.",
    r"\.shared_experts\.": ".shared_expert.",
    r"\.w1\.": ".gate_proj.",
    r"\.w3\.": ".up_proj.",
    r"\.w2\.": ".down_proj.",
}


def _unread(config: DeepSeek4Config) -> tuple[str, ...]:
    """The MTP block, and the routers' biases for pictures and in the layers where the token decides."""
    biases = (f"model.layers.{index}.mlp.gate.bias" for index in range(config.hash_layers))
    patterns = "blk.{}.exp_probs_b_vl.", "model.layers.{}.mlp.gate.bias_vl"
    for_pictures = (pattern.format(index) for pattern in patterns for index in range(config.depth))
    return "model.mtp.", "mtp.", *[f"blk.{config.depth}."] * config.mtp_block, *biases, *for_pictures


def _check(config: DeepSeek4Config, weights: Weights) -> str | None:
    assert config.mixture
    count = config.mixture.experts
    for name, tensor in weights.items():
        if "tid2eid" in name and not np.isin(tensor.floats(), np.arange(count)).all():
            return f"tensor {name} names experts other than 0 to {count - 1}"
    return None


DEEPSEEK4 = Family(
    name="deepseek4",
    model_types=("deepseek_v4",),
    architectures=("deepseek4",),
    example="deepseek-ai/DeepSeek-V4-Flash",
    sparse=True,
    from_json=config_from_json,
    from_gguf=config_from_gguf,
    tensors=model_tensors,
    build=DeepSeek4,
    renames=_RENAMES,
    unread=_unread,
    check=_check,
    drafter_trunk=StagesSpec,
)
