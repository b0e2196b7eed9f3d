"""The ops of mixtures of experts. Each choice of an expert by a row is one *assignment*."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear, softplus

from forerun.contracts.ops import LEAST_SUM, NO_AFFINES, SILU, Activation, Affine, Choice, Routing
from forerun.train.layers import glu, with_kernel
from forerun.train.teacher.weights import Bank, Matrix

_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(1),
    "sqrtsoftplus": lambda logits: softplus(logits).sqrt(),
    "sigmoid": torch.sigmoid,
}


def route(
    logits: Tensor, routing: Routing, bias: Tensor | None = None, fixed: Tensor | None = None
) -> Choice[Tensor]:
    scores = _SCORES[routing.scores](logits.float())
    keys = scores if bias is None else scores + bias
    chosen = keys.topk(routing.used, sorted=False).indices if fixed is None else fixed.long()
    shares = scores.gather(1, chosen)
    if routing.normalised:
        shares = shares / shares.sum(1, keepdim=True).clamp(min=LEAST_SUM)
    return Choice(chosen, shares if routing.scale == 1 else routing.scale * shares)


def experts(
    x: Tensor,
    bank: Bank,
    choice: Choice[Tensor],
    activation: Activation = SILU,
    affines: Sequence[Affine] = NO_AFFINES,
) -> Tensor:
    chosen = choice.experts.flatten()
    ranked, order = chosen.short().sort()
    bounds = torch.searchsorted(
        ranked, torch.arange(bank.down.copies + 1, dtype=ranked.dtype, device=x.device)
    )

    def products(rows: Tensor, matrix: Matrix, constants: Sequence[Affine]) -> list[Tensor]:
        if matrix.packed:
            parts = matrix.split(matrix.packed.by_expert(rows, order, bounds))
        else:
            parts = matrix.split(_by_expert(rows, matrix.weight(), order, bounds))
        for part, (scales, biases) in zip(parts, constants, strict=True):
            if scales is not None:
                part *= scales[chosen]
            if biases is not None:
                part += biases[chosen]
        return parts

    gate, up = products(x, bank.inputs, affines[:2])
    [results] = products(glu(gate, up, activation), bank.down, affines[2:])
    return sum_shares(results, choice.shares)


@with_kernel
def sum_shares(results: Tensor, shares: Tensor) -> Tensor:
    """From a row for each assignment to one for each row of `shares`."""
    return torch.sum(results.unflatten(0, shares.shape) * shares[..., None], 1)


def _by_expert(x: Tensor, weights: Tensor, order: Tensor, bounds: Tensor) -> Tensor:
    """A row for each assignment. Expert `e` has the assignments `order[bounds[e] : bounds[e + 1]]`."""
    out = x.new_empty(len(order), weights.shape[1])
    for weight, assignments in zip(weights, order.split(bounds.diff().tolist()), strict=True):
        out[assignments] = linear(x[assignments // (len(order) // len(x))], weight)
    return out
