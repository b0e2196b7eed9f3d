"""The executable specification of `contracts.extras`, under the rules of `reference.py`."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.contracts.extras import LEAST_SUM, Choice, Routing

Floats = NDArray[np.float32]
Ints = NDArray[np.int32]


def stack(rows: Iterable[NDArray[Any]], width: int) -> Floats:
    """`[rows, width]`, even of no rows."""
    return np.array(list(rows), np.float32).reshape(-1, width)


def log_softmax(x: NDArray[Any]) -> NDArray[np.float64]:
    """Along the last axis, in F64. If the largest value is infinite, its equals share everything."""
    x = x.astype(np.float64)
    peak = x.max(axis=-1, keepdims=True)
    shifted = np.subtract(x, peak, out=np.zeros_like(x), where=x != peak)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


class Bank(NamedTuple):
    experts: int
    inputs: Any
    """A matrix of two parts: all the gates, and all the ups."""
    down: Any


class ReferenceExtras:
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

    def experts(self, x: Floats, bank: Bank, choice: Choice[Any], limit: float = 0) -> Floats:
        parts = (*bank.inputs.parts, *bank.down.parts)
        gates, ups, downs = (part.reshape(bank.experts, -1, part.shape[1]) for part in parts)
        out, limit = np.zeros((len(x), downs.shape[1]), np.float32), limit or np.inf
        for (number, place), expert in np.ndenumerate(choice.experts):
            row = x[number].copy()
            gate, up = np.minimum(gates[expert] @ row, limit), np.clip(ups[expert] @ row, -limit, limit)
            with np.errstate(over="ignore"):  # an infinite denominator gives the right limit
                hidden = gate / (1 + np.exp(-gate)) * up
            out[number] += choice.shares[number, place] * (downs[expert] @ hidden)
        return out

    def clip(self, x: Floats, low: float, high: float) -> Floats:
        return np.clip(x, np.float32(low), np.float32(high))

    def mix(self, x: Floats, weights: Floats, parts: int) -> Floats:
        pairs = zip(np.broadcast_to(weights, (len(x), weights.shape[-1])), x, strict=True)
        mixed = ((w.reshape(-1, parts, 1) * row.reshape(parts, -1)).sum(axis=1) for w, row in pairs)
        return stack(mixed, weights.shape[-1] // parts * (x.shape[1] // parts))
