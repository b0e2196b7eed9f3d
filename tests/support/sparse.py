"""Tiny random Qwen models with experts: the dense ones, with their feed-forward networks replaced."""

import numpy as np

from tests.support.hybrid import hybrid_config, hybrid_weights
from tests.support.tiny import tiny_config, tiny_weights, write_folder

_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "hidden_size": 32}
_QWEN3 = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "norm_topk_prob": True}
_QWEN35 = {
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "model_type": "qwen3_5_moe_text",
    "shared_expert_intermediate_size": 64,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "mtp": True,
}


def sparse_folder(family, path, fused=False, **config):
    """`fused` stores a layer's experts as two tensors, as Qwen3.5's releases do."""
    own = _EXPERTS | {"head_dim": 16} | (_QWEN3 if family == "qwen3moe" else _QWEN35) | config
    config = tiny_config("qwen3", **own) if family == "qwen3moe" else hybrid_config(**own)
    dense = tiny_weights(config | {"model_type": "qwen3"}) if family == "qwen3moe" else hybrid_weights(config)
    weights = {name: values for name, values in dense.items() if ".mlp." not in name}
    random, width, count = np.random.RandomState(1), config["hidden_size"], config["num_experts"]

    def drawn(*shape):
        values = random.normal(0, shape[-1] ** -0.5, shape).astype(np.float32)
        return (values.view(np.uint32) & 0xFFFF0000).view(np.float32)

    def networks(hidden, *stack):
        shapes = {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
        return {f"{part}_proj": drawn(*stack, *shape) for part, shape in shapes.items()}

    for mlp in (name.removesuffix("up_proj.weight") for name in dense if name.endswith("up_proj.weight")):
        weights[f"{mlp}gate.weight"] = 2 * drawn(count, width)
        experts = networks(config["moe_intermediate_size"], count)
        if fused:
            weights[f"{mlp}experts.down_proj"] = experts.pop("down_proj")
            weights[f"{mlp}experts.gate_up_proj"] = np.concatenate([*experts.values()], axis=1)
        else:
            weights |= {
                f"{mlp}experts.{n}.{k}.weight": w[n] for k, w in experts.items() for n in range(count)
            }
        if shared := config.get("shared_expert_intermediate_size"):
            weights |= {f"{mlp}shared_expert.{name}.weight": w for name, w in networks(shared).items()}
            weights[f"{mlp}shared_expert_gate.weight"] = drawn(1, width)
    if family == "qwen35moe":
        del config["intermediate_size"]
    return write_folder(path, config, weights)
