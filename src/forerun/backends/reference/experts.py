"""The ops of mixtures of experts."""

from typing import Any, NamedTuple

import numpy as np

from forerun.backends.reference.arrays import Floats, Ints, gated, log_softmax
from forerun.contracts.ops import LEAST_SUM, SILU, Activation, Choice, Routing


class Bank(NamedTuple):
    experts: int
    inputs: Any
    """A matrix of two parts: all the gates, and all the ups."""
    down: Any


class ExpertOps:
    def route(
        self, logits: Floats, routing: Routing, bias: Floats | None = None, fixed: Ints | None = None
    ) -> Choice[Any]:
        shape = len(logits), routing.used
        experts, shares = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
        for number, row in enumerate(logits.astype(np.float64)):
            scores = np.exp(log_softmax(row)) if routing.scores == "softmax" else np.logaddexp(0, row) ** 0.5
            keys = scores if bias is None else scores + bias
            chosen = np.argsort(-keys, kind="stable")[: routing.used] if fixed is None else fixed[number]
            divisor = max(scores[chosen].sum(), LEAST_SUM) if routing.normalised else 1
            experts[number], shares[number] = chosen, routing.scale * scores[chosen] / divisor
        return Choice(experts, shares)

    def experts(self, x: Floats, bank: Bank, choice: Choice[Any], activation: Activation = SILU) -> Floats:
        parts = (*bank.inputs.parts, *bank.down.parts)
        gates, ups, downs = (part.reshape(bank.experts, -1, part.shape[1]) for part in parts)
        out = np.zeros((len(x), downs.shape[1]), np.float32)
        for (number, place), expert in np.ndenumerate(choice.experts):
            row = x[number].copy()
            hidden = gated(gates[expert] @ row, ups[expert] @ row, activation)
            out[number] += choice.shares[number, place] * (downs[expert] @ hidden)
        return out
