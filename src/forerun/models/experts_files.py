"""The settings and tensors of Qwen's mixtures of experts, in either format."""

from dataclasses import replace

import numpy as np

from forerun.contracts.extras import Routing
from forerun.models.experts import PARTS, Mixture
from forerun.models.fields import Fields
from forerun.models.weights import Inventory, Listing

MAX_EXPERTS = 1 << 12
MAX_USED = 64
MAX_EXPERT_WIDTH = 1 << 16


def read_mixture(fields: Fields, count_key: str, used_key: str, width_key: str) -> Mixture:
    """With the usual routing, and no shared expert."""
    experts = fields.integer(count_key, 1, MAX_EXPERTS)
    routing = Routing(fields.integer(used_key, 1, min(experts, MAX_USED)))
    return Mixture(experts=experts, width=fields.integer(width_key, 1, MAX_EXPERT_WIDTH), routing=routing)


def mixture_from_json(config: Fields, shared: bool) -> tuple[Mixture, Fields]:
    """Also the settings as a dense model would have them."""
    config.only("decoder_sparse_step", 1)
    config.only("mlp_only_layers", [])
    count_key = "num_local_experts" if config.get("num_local_experts") else "num_experts"
    mixture = read_mixture(config, count_key, "num_experts_per_tok", "moe_intermediate_size")
    if shared:
        width = config.integer("shared_expert_intermediate_size", 1, MAX_EXPERT_WIDTH)
        mixture = replace(mixture, shared_width=width, shared_gate=True)
    else:
        mixture = replace(mixture, routing=replace(mixture.routing, normalised=config.flag("norm_topk_prob")))
    dense = {"num_experts": 0, "num_local_experts": 0, "intermediate_size": mixture.width}
    return mixture, config.with_values(dense)


def mixture_from_gguf(keys: Fields, shared: bool) -> tuple[Mixture, Fields]:
    keys.only("expert_gating_func", 1)
    keys.only("expert_weights_scale", 0, 1)
    keys.only("expert_group_count", 0, 1)
    mixture = read_mixture(keys, "expert_count", "expert_used_count", "expert_feed_forward_length")
    if shared:
        width = keys.integer("expert_shared_feed_forward_length", 1, MAX_EXPERT_WIDTH)
        mixture = replace(mixture, shared_width=width, shared_gate=True)
    return mixture, keys.with_values({"expert_count": 0, "feed_forward_length": mixture.width})


def expert_shape(part: str, hidden: int, width: int) -> tuple[int, int]:
    return (width, hidden) if part == "down" else (hidden, width)


def mixture_tensors(mixture: Mixture, width: int) -> Listing:
    """As `regroup` leaves them."""
    listing: Listing = [("ffn_gate_inp.weight", "mlp.gate.weight", (mixture.experts, width))]
    for part in PARTS:
        shape = (mixture.experts, *expert_shape(part, mixture.width, width))
        listing.append((f"ffn_{part}_exps.weight", f"mlp.experts.{part}_proj", shape))
        if mixture.shared_width:
            shared = expert_shape(part, mixture.shared_width, width)
            listing.append((f"ffn_{part}_shexp.weight", f"mlp.shared_expert.{part}_proj.weight", shared))
    if mixture.shared_gate:
        listing.append(("ffn_gate_inp_shexp.weight", "mlp.shared_expert_gate.weight", (1, width)))
    return listing


def regroup(inventory: Inventory, mixture: Mixture, width: int, prefix: str) -> None:
    """Offer a layer's experts as three stacks. Files also store them one by one, or fuse gate and up."""
    for part in PARTS:
        each = [f"{prefix}mlp.experts.{number}.{part}_proj.weight" for number in range(mixture.experts)]
        if each[0] in inventory:
            inventory.stack(
                f"{prefix}mlp.experts.{part}_proj", each, *expert_shape(part, mixture.width, width)
            )
    for pattern in (f"{prefix}mlp.experts.{{}}_proj", f"{prefix}ffn_{{}}_exps.weight"):
        if pattern.format("gate_up") in inventory and pattern.format("gate") not in inventory:
            fused = inventory.take(pattern.format("gate_up"), mixture.experts, 2 * mixture.width, width)
            halves = np.arange(fused.rows).reshape(-1, 2, mixture.width).swapaxes(0, 1)
            for part, rows in zip(PARTS, halves, strict=False):
                inventory.offer(
                    pattern.format(part), replace(fused.take_rows(rows.ravel()), shape=(*rows.shape, width))
                )
    inventory.as_row(f"{prefix}ffn_gate_inp_shexp.weight")
