"""The ops of mixtures of experts as an MLX graph."""

import mlx.core as mx

from forerun.backends.metal.arrays import Tensor, device, softplus, without_nan
from forerun.backends.metal.graph import Graph
from forerun.backends.metal.weights import Bank
from forerun.contracts.ops import LEAST_SUM, SILU, Activation, Choice, Routing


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
            scores = mx.sqrt(softplus(given))
        if fixed is None:
            keys = without_nan(scores if bias is None else scores + bias)
            fixed = mx.argsort(-keys, axis=1)[:, : routing.used].astype(mx.int32)  # the sort is stable
        shares = mx.take_along_axis(scores, device(fixed), axis=1)
        if routing.normalised:
            shares = shares / mx.maximum(shares.sum(axis=1, keepdims=True), LEAST_SUM)
        return Choice(device(fixed), routing.scale * shares)

    def experts(
        self, x: Tensor, bank: Bank, choice: Choice[Tensor], activation: Activation = SILU
    ) -> mx.array:
        if not len(x):
            return mx.zeros((0, bank.down.stored.shape[1]))
        chosen, inputs = device(choice.experts), device(x)[:, None, None]
        gate, up = bank.gate.chosen_times(inputs, chosen), bank.up.chosen_times(inputs, chosen)
        results = bank.down.chosen_times(self.glu(gate, up, activation), chosen)[:, :, 0]  # [rows, used, out]
        return (results * device(choice.shares)[..., None]).sum(axis=1)
