"""The dense feed-forward network: a gated linear unit between two projections."""

from dataclasses import dataclass
from typing import Any

from forerun.contracts.batch import Tensor
from forerun.contracts.ops import SILU, Activation, Ops
from forerun.layers.weights import Listing, Projections, Scope, modules

PARTS = ("gate", "up", "down")


def part_shape(part: str, hidden: int, width: int) -> tuple[int, int]:
    return (width, hidden) if part == "down" else (hidden, width)


@dataclass(frozen=True, kw_only=True)
class FeedForwardSpec:
    width: int
    """Of the hidden layer."""
    activation: Activation = SILU
    biases: frozenset[str] = frozenset()
    """The projections that have one, such as `ffn_up`."""

    def tensors(self, width: int) -> Listing:
        listed = ((f"ffn_{part}", f"mlp.{part}_proj", part_shape(part, self.width, width)) for part in PARTS)
        return modules(listed, self.biases)

    def summary(self) -> dict[str, Any]:
        return {"ffn_width": self.width, "biases": [*self.biases]}

    def build(self, own: Scope) -> "FeedForward":
        return FeedForward(own, self)


class FeedForward:
    def __init__(self, own: Scope, spec: FeedForwardSpec) -> None:
        self.activation = spec.activation
        self.gate_up, self.down = Projections(own, "ffn_gate", "ffn_up"), Projections(own, "ffn_down")

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        gate, up = self.gate_up(ops, x)
        return self.down(ops, ops.glu(gate, up, self.activation))[0]
