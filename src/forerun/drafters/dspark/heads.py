"""DSpark's two heads: one ties each guess to the token before it, and one rates it."""

import numpy as np

from forerun.contracts.batch import Tensor
from forerun.contracts.ops import Ops
from forerun.drafters.dspark.config import DSparkConfig, MarkovKind
from forerun.drafters.tensors import DrafterTensors
from forerun.layers.weights import Projections, Scope
from forerun.weights.stored import StoredTensor

GATES = {"gated": ("markov_gate",), "rnn": ("markov_keep", "markov_update", "markov_out")}


class Markov:
    """A low-rank bias on the logits, from the token before."""

    def __init__(self, own: Scope, config: DSparkConfig) -> None:
        self.kind, self.w1, self.w2 = config.markov, own.matrix("markov_w1"), own.matrix("markov_w2")
        if self.kind in GATES:
            self.gates = Projections(own, *GATES[self.kind])
            self.zero, self.minus = own.filled(config.rank, 0), own.filled(config.rank, -1)

    def __call__(self, ops: Ops, h: Tensor, e: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """What `w2` turns into the bias, and the next state. `e` is the previous token's row of `w1`."""
        if self.kind == "vanilla":
            return e, None
        if self.kind == "gated":
            [gate] = self.gates(ops, ops.concat([h, e]))
            return ops.multiply(ops.sigmoid(gate), e), None
        if state is None:
            state = ops.multiply(e, self.zero)
        keep, update, out = self.gates(ops, ops.concat([state, e, h]))
        keep, fresh = ops.sigmoid(keep), ops.sigmoid(ops.multiply(keep, self.minus))
        return ops.tanh(out), ops.add(ops.multiply(keep, state), ops.multiply(fresh, ops.tanh(update)))


def take_markov(
    tensors: DrafterTensors, size: int, columns: int, width: int, rank: int | None = None
) -> tuple[MarkovKind, int]:
    """Its kind and its rank. It reads `size` tokens, and gives a bias for each of the logits' `columns`."""
    if not (first := tensors.peek("markov_w1.weight")):
        return "none", 0
    rank = rank or first.columns
    tensors.take("markov_w1.weight", size, rank)
    tensors.take("markov_w2.weight", columns, rank)
    if tensors.peek("markov_gate.weight"):
        tensors.take("markov_gate.weight", rank, width + rank)
        tensors.take("markov_gate.bias", rank)
        return "gated", rank
    if tensors.peek("markov_joint.weight"):
        for suffix, inputs in (("weight", [2 * rank + width]), ("bias", [])):
            joint = tensors.take(f"markov_joint.{suffix}", 3 * rank, *inputs)
            del tensors.taken[f"markov_joint.{suffix}"]
            for name, part in zip(GATES["rnn"], np.split(joint.floats(), 3), strict=True):
                tensors.taken[f"{name}.{suffix}"] = StoredTensor.from_floats(f"{name}.{suffix}", part)
        return "rnn", rank
    return "vanilla", rank


def take_confidence(tensors: DrafterTensors, width: int, rank: int) -> bool:
    """Whether there is a head that reads the Markov embedding beside the state."""
    if not (head := tensors.peek("conf_proj.weight")):
        return False
    columns = width if head.columns == width else width + rank
    row = (1,) if len(head.shape) > 1 else ()  # GGUF writers may drop an axis of one
    weight = tensors.take("conf_proj.weight", *row, columns).floats().reshape(1, columns)
    tensors.taken["conf_proj.weight"] = StoredTensor.from_floats("conf_proj.weight", weight)
    if tensors.peek("conf_proj.bias"):
        tensors.take("conf_proj.bias", 1)
    return columns > width
