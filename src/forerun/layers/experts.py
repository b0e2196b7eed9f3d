"""A mixture of experts in place of a feed-forward network: a few routed ones, and perhaps a shared one."""

from dataclasses import dataclass
from typing import Any

from forerun.contracts.batch import Tensor
from forerun.contracts.ops import SILU, Activation, Ops, Routing
from forerun.layers.feed_forward import PARTS, part_shape
from forerun.layers.weights import Entry, Listing, Scope


@dataclass(frozen=True, kw_only=True)
class MixtureSpec:
    experts: int
    width: int
    """Of one routed expert's hidden layer."""
    routing: Routing
    shared_width: int = 0
    """Of the expert that every row goes through; 0 if there is none."""
    shared_gate: bool = False
    """The input also gives a sigmoid gate on the shared expert's result."""
    activation: Activation = SILU

    def touched(self, rows: int) -> float:
        """The share of the routed experts that so many rows choose, if they choose independently."""
        return 1 - (1 - self.routing.used / self.experts) ** rows

    def tensors(self, width: int) -> Listing:
        listing = [Entry("ffn_gate_inp.weight", "mlp.gate.weight", (self.experts, width))]
        for part in PARTS:
            shape = (self.experts, *part_shape(part, self.width, width))
            listing.append(Entry(f"ffn_{part}_exps.weight", f"mlp.experts.{part}_proj", shape))
            if self.shared_width:
                shared = part_shape(part, self.shared_width, width)
                listing.append(
                    Entry(f"ffn_{part}_shexp.weight", f"mlp.shared_expert.{part}_proj.weight", shared)
                )
        if self.shared_gate:
            listing.append(Entry("ffn_gate_inp_shexp.weight", "mlp.shared_expert_gate.weight", (1, width)))
        return listing

    def summary(self) -> dict[str, Any]:
        mixture = {name: value for name, value in vars(self).items() if name != "activation"}
        return {"ffn_width": self.width, "mixture": mixture | {"limit": self.activation.limit}}

    def build(self, own: Scope) -> "Mixture":
        return Mixture(own, self)


class Mixture:
    def __init__(self, own: Scope, spec: MixtureSpec) -> None:
        self.spec, ffn = spec, own.under("ffn_")
        shared = ["gate_shexp", "up_shexp"] if spec.shared_width else []
        self.inputs = ffn.matrix("gate_inp", *["gate_inp_shexp"] * spec.shared_gate, *shared)
        self.shared_down = ffn.matrix("down_shexp") if shared else None
        self.bank = own.backend.bank(*(ffn.stored(f"{part}_exps") for part in PARTS))
        self.bias = own.bias("exp_probs_b")

    def __call__(self, ops: Ops, x: Tensor, fixed: Tensor | None = None) -> Tensor:
        """`fixed` names each row's experts, where the router does not choose them."""
        logits, *shared = ops.linears(x, self.inputs)
        choice = ops.route(logits, self.spec.routing, self.bias, fixed)
        routed = ops.experts(x, self.bank, choice, self.spec.activation)
        if not shared:
            return routed
        *openings, gate, up = shared
        y = ops.linear(ops.glu(gate, up, self.spec.activation), self.shared_down)
        for opening in openings:
            y = ops.mix(y, ops.sigmoid(opening), 1)
        return ops.add(routed, y)
