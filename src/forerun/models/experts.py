"""A mixture of experts in place of a feed-forward network: a few routed ones, and perhaps a shared one."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import inf
from typing import cast

from forerun.contracts.extras import ExpertBackend, ExpertOps, Routing
from forerun.contracts.ops import Backend, Ops, Tensor
from forerun.weights.stored import StoredTensor

PARTS = ("gate", "up", "down")


@dataclass(frozen=True, kw_only=True)
class Mixture:
    experts: int
    width: int
    """Of one routed expert's hidden layer."""
    routing: Routing
    shared_width: int = 0
    """Of the expert that every row goes through; 0 if there is none."""
    shared_gate: bool = False
    """The input also gives a sigmoid gate on the shared expert's result."""
    limit: float = 0
    """As in `ExpertOps.experts`, for the shared expert too."""

    def touched(self, rows: int) -> float:
        """The share of the routed experts that so many rows choose, if they choose independently."""
        return 1 - (1 - self.routing.used / self.experts) ** rows


class Experts:
    def __init__(
        self, backend: Backend, mixture: Mixture, weights: Mapping[str, StoredTensor], index: int
    ) -> None:
        def tensors(*names: str) -> list[StoredTensor]:
            return [weights[f"blk.{index}.ffn_{name}.weight"] for name in names]

        self.mixture = mixture
        shared = ["gate_shexp", "up_shexp"] if mixture.shared_width else []
        self.inputs = backend.matrix(*tensors("gate_inp", *["gate_inp_shexp"] * mixture.shared_gate, *shared))
        self.shared_down = backend.matrix(*tensors("down_shexp")) if shared else None
        self.bank = cast(ExpertBackend, backend).bank(*tensors(*(f"{part}_exps" for part in PARTS)))
        bias = weights.get(f"blk.{index}.exp_probs_b.bias")
        self.bias = None if bias is None else backend.constant(bias.floats())

    def __call__(self, ops: Ops, x: Tensor, fixed: Tensor | None = None) -> Tensor:
        """`fixed` names each row's experts, where the router does not choose them."""
        ops, limit = cast(ExpertOps, ops), self.mixture.limit
        logits, *shared = ops.linears(x, self.inputs)
        routed = ops.experts(x, self.bank, ops.route(logits, self.mixture.routing, self.bias, fixed), limit)
        if not shared:
            return routed
        *openings, gate, up = shared
        if limit:
            gate, up = ops.clip(gate, -inf, limit), ops.clip(up, -limit, limit)
        y = ops.linear(ops.swiglu(gate, up), self.shared_down)
        for opening in openings:
            y = ops.mix(y, ops.sigmoid(opening), 1)
        return ops.add(routed, y)
