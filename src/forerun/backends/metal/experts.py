"""`contracts.extras.ExpertOps` as an MLX graph."""

import mlx.core as mx

from forerun.backends.metal.arrays import Tensor, device, silu, softplus, split_rows, without_nan
from forerun.backends.metal.ops import MetalOps
from forerun.backends.metal.weights import Bank
from forerun.contracts.extras import LEAST_SUM, Choice, Routing


class MetalExpertOps(MetalOps):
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

    def experts(self, x: Tensor, bank: Bank, choice: Choice[Tensor], limit: float = 0) -> mx.array:
        if not len(x):
            return mx.zeros((0, bank.down.stored.shape[1]))
        chosen, inputs = device(choice.experts), device(x)[:, None, None]
        gate, up = bank.gate.chosen_times(inputs, chosen), bank.up.chosen_times(inputs, chosen)
        if limit:
            gate, up = mx.minimum(gate, limit), mx.clip(up, -limit, limit)
        results = bank.down.chosen_times(silu(gate) * up, chosen)[:, :, 0]  # [rows, used, out]
        return (results * device(choice.shares)[..., None]).sum(axis=1)

    def clip(self, x: Tensor, low: float, high: float) -> mx.array:
        return mx.clip(device(x), low, high)

    def mix(self, x: Tensor, weights: Tensor, parts: int) -> mx.array:
        by_row = split_rows(weights if weights.ndim > 1 else weights[None], parts)
        return (by_row @ split_rows(x, x.shape[1] // parts)).flatten(1)
