"""A mixture of experts in place of a feed-forward network: a few routed ones, and perhaps a shared one."""

from dataclasses import dataclass
from typing import Any

from forerun.contracts.batch import Tensor
from forerun.contracts.ops import SILU, Activation, Affine, Ops, Routing
from forerun.layers.feed_forward import PARTS, part_shape
from forerun.layers.weights import Entry, Listing, Projections, Scope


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
    biases: bool = False
    """The router and each routed expert's projections have one."""
    score_bias: bool = False
    """A bias on the scores decides the choice of experts, but not their shares."""

    def touched(self, rows: int) -> float:
        """The share of the routed experts that so many rows choose, if they choose independently."""
        return 1 - (1 - self.routing.used / self.experts) ** rows

    def tensors(self, width: int) -> Listing:
        listing = [Entry("ffn_gate_inp.weight", "mlp.gate.weight", (self.experts, width))]
        if self.biases:
            listing.append(Entry("ffn_gate_inp.bias", "mlp.gate.bias", (self.experts,)))
        if self.score_bias:
            listing.append(Entry("exp_probs_b.bias", "mlp.gate.e_score_correction_bias", (self.experts,)))
        for part in PARTS:
            shape = (self.experts, *part_shape(part, self.width, width))
            listing.append(Entry(f"ffn_{part}_exps.weight", f"mlp.experts.{part}_proj", shape))
            if self.biases:
                listing.append(Entry(f"ffn_{part}_exps.bias", f"mlp.experts.{part}_proj_bias", shape[:2]))
            if self.shared_width:
                shared = part_shape(part, self.shared_width, width)
                listing.append(
                    Entry(f"ffn_{part}_shexp.weight", f"mlp.shared_expert.{part}_proj.weight", shared)
                )
        if self.shared_gate:
            listing.append(Entry("ffn_gate_inp_shexp.weight", "mlp.shared_expert_gate.weight", (1, width)))
        return listing

    def summary(self) -> dict[str, Any]:
        unusual = [name for name in ("biases", "score_bias") if getattr(self, name)]
        names = "experts", "width", "routing", "shared_width", "shared_gate", *unusual
        mixture = {name: getattr(self, name) for name in names}
        return {"ffn_width": self.width, "mixture": mixture | {"limit": self.activation.limit}}

    def build(self, own: Scope) -> "Mixture":
        return Mixture(own, self)


def _affine(own: Scope, name: str) -> Affine:
    scales = own.stored(name, ".scale").floats()[:, None] if own.has(name, ".scale") else None
    return Affine(None if scales is None else own.backend.constant(scales), own.bias(name))


class Mixture:
    def __init__(self, own: Scope, spec: MixtureSpec) -> None:
        self.spec, ffn = spec, own.under("ffn_")
        shared = ["gate_shexp", "up_shexp"] if spec.shared_width else []
        self.inputs = Projections(ffn, "gate_inp", *["gate_inp_shexp"] * spec.shared_gate, *shared)
        self.shared_down = Projections(ffn, "down_shexp") if shared else None
        self.bank = own.backend.bank(*(ffn.stored(f"{part}_exps") for part in PARTS))
        self.affines = [_affine(ffn, f"{part}_exps") for part in PARTS]
        self.bias = own.bias("exp_probs_b")

    def __call__(self, ops: Ops, x: Tensor, fixed: Tensor | None = None) -> Tensor:
        """`fixed` names each row's experts, where the router does not choose them."""
        logits, *shared = self.inputs(ops, x)
        routed = self.routed(ops, x, logits, fixed)
        if not self.shared_down:
            return routed
        *openings, gate, up = shared
        [y] = self.shared_down(ops, ops.glu(gate, up, self.spec.activation))
        for opening in openings:
            y = ops.mix(y, ops.sigmoid(opening), 1)
        return ops.add(routed, y)

    def routed(self, ops: Ops, x: Tensor, logits: Tensor, fixed: Tensor | None = None) -> Tensor:
        choice = ops.route(logits, self.spec.routing, self.bias, fixed)
        return ops.experts(x, self.bank, choice, self.spec.activation, self.affines)
