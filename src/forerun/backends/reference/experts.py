"""The ops of mixtures of experts."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from forerun.backends.reference.arrays import Floats, Ints, gated, log_softmax
from forerun.contracts.ops import LEAST_SUM, NO_AFFINES, SILU, Activation, Affine, Choice, Routing

_SCORES: dict[str, Callable[[Any], Any]] = {
    "softmax": lambda logits: np.exp(log_softmax(logits)),
    "sqrtsoftplus": lambda logits: np.logaddexp(0, logits) ** 0.5,
    "sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),
}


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
            scores = _SCORES[routing.scores](row)
            keys = scores if bias is None else scores + bias
            chosen = np.argsort(-keys, kind="stable")[: routing.used] if fixed is None else fixed[number]
            divisor = max(scores[chosen].sum(), LEAST_SUM) if routing.normalised else 1
            experts[number], shares[number] = chosen, routing.scale * scores[chosen] / divisor
        return Choice(experts, shares)

    def experts(
        self,
        x: Floats,
        bank: Bank,
        choice: Choice[Any],
        activation: Activation = SILU,
        affines: Sequence[Affine] = NO_AFFINES,
    ) -> Floats:
        stacks = [
            part.reshape(bank.experts, -1, part.shape[1]) for part in (*bank.inputs.parts, *bank.down.parts)
        ]

        def product(part: int, expert: int, row: Floats) -> Any:
            result, (scales, biases) = stacks[part][expert] @ row, affines[part]
            result = result if scales is None else result * scales[expert]
            return result if biases is None else result + biases[expert]

        out = np.zeros((len(x), stacks[2].shape[1]), np.float32)
        for (number, place), expert in np.ndenumerate(choice.experts):
            row = x[number].copy()
            hidden = gated(product(0, expert, row), product(1, expert, row), activation)
            out[number] += choice.shares[number, place] * product(2, expert, hidden)
        return out
