"""The ops of mixtures of experts as an MLX graph."""

from collections.abc import Sequence

import mlx.core as mx

from forerun.backends.metal.arrays import Tensor, device, gather, softplus, without_nan
from forerun.backends.metal.graph import Graph
from forerun.backends.metal.weights import Bank, Part
from forerun.contracts.ops import LEAST_SUM, NO_AFFINES, SILU, Activation, Affine, Choice, Routing


def _product(part: Part, x: mx.array, chosen: mx.array, affine: Affine) -> mx.array:
    """`[rows, used, 1, out]`"""

    def of_chosen(table: mx.array) -> mx.array:
        return gather(table, chosen.flatten()).reshape(*chosen.shape, 1, -1)

    result = part.chosen_times(x, chosen)
    result = result if affine.scales is None else result * of_chosen(affine.scales)
    return result if affine.biases is None else result + of_chosen(affine.biases)


class ExpertOps(Graph):
    def route(
        self, logits: Tensor, routing: Routing, bias: mx.array | None = None, fixed: Tensor | None = None
    ) -> Choice[mx.array]:
        if not len(logits):
            return Choice(mx.zeros((0, routing.used), mx.int32), mx.zeros((0, routing.used)))
        given = device(logits)
        if routing.scores == "softmax":
            scores = mx.softmax(given, axis=1, precise=True)
        else:
            scores = mx.sigmoid(given) if routing.scores == "sigmoid" else mx.sqrt(softplus(given))
        if fixed is None:
            keys = without_nan(scores if bias is None else scores + bias)
            fixed = mx.argsort(-keys, axis=1)[:, : routing.used].astype(mx.int32)  # the sort is stable
        shares = mx.take_along_axis(scores, device(fixed), axis=1)
        if routing.normalised:
            shares = shares / mx.maximum(shares.sum(axis=1, keepdims=True), LEAST_SUM)
        return Choice(device(fixed), routing.scale * shares)

    def experts(
        self,
        x: Tensor,
        bank: Bank,
        choice: Choice[Tensor],
        activation: Activation = SILU,
        affines: Sequence[Affine] = NO_AFFINES,
    ) -> mx.array:
        if not len(x):
            return mx.zeros((0, bank.down.stored.shape[1]))
        chosen, inputs = device(choice.experts), device(x)[:, None, None]
        gate, up = (
            _product(bank.gate, inputs, chosen, affines[0]),
            _product(bank.up, inputs, chosen, affines[1]),
        )
        results = _product(bank.down, self.glu(gate, up, activation), chosen, affines[2])[:, :, 0]
        return (results * device(choice.shares)[..., None]).sum(axis=1)
