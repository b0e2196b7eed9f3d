"""`Ops` on torch tensors, computed at once, as far as a model's forward pass needs them.

Unlike a backend's, they are not row-invariant: nothing that they compute reaches a user's reply.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, softplus

from forerun.contracts.batch import Delta, Rows
from forerun.contracts.state import KeyValues, Recurrent
from forerun.train import layers
from forerun.train.layers import Seen, Shared, with_kernel
from forerun.train.teacher import deltanet
from forerun.train.teacher.experts import experts, route
from forerun.train.teacher.latent import TorchLatentOps
from forerun.train.teacher.layouts import Cache, Packed, Stepping
from forerun.train.teacher.weights import Matrix


@with_kernel
def attend_newest(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    scale: float,
    window: int,
    sinks: Tensor | None,
    softcap: float,
    shared: Shared | None = None,
) -> Tensor:
    """`[rows, heads, head_dim]` over `[rows, length, kv_heads, head_dim]`, up to each row's position."""
    used = int(positions.max()) + 1
    ages = positions[:, None, None] - torch.arange(used, device=keys.device)
    seen = [Seen(keys[:, :used], values[:, :used], (ages >= 0) & (ages < (window or used)))]
    if shared:
        k, v = (each.to(keys.dtype).expand(len(keys), *each.shape) for each in (shared.keys, shared.values))
        seen.append(Seen(k, v, layers.span_mask(shared.spans, len(shared.keys))[:, None]))
    return layers.attend(queries, seen, scale, sinks, softcap)


class TorchOps(TorchLatentOps):
    rms_norm = staticmethod(layers.rms_norm)
    rope = staticmethod(layers.rope)
    glu = staticmethod(layers.glu)
    route = staticmethod(route)
    experts = staticmethod(experts)
    add = staticmethod(torch.add)
    multiply = scale = staticmethod(torch.mul)
    clip = staticmethod(torch.clamp)
    sigmoid = staticmethod(torch.sigmoid)
    tanh = staticmethod(torch.tanh)

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        return table.weight()[ids].float()

    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        return x[rows]

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([*parts], 1)

    def pick(self, x: Tensor, columns: Tensor) -> Tensor:
        return x[:, columns]

    def residual(self, x: Tensor, branch: Tensor, scale: Tensor | None = None) -> Tensor:
        total = x.float() + branch
        return total if scale is None else total * scale

    def mix(self, x: Tensor, weights: Tensor, parts: int) -> Tensor:
        shares, pieces = weights.unflatten(-1, (-1, parts, 1)), x.unflatten(1, (1, parts, -1))
        return torch.sum(shares * pieces, 2).flatten(1)

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        [y] = self.linears(x, matrix)
        return y if residual is None else self.residual(residual, y)

    def linears(self, x: Tensor, matrix: Matrix) -> Sequence[Tensor]:
        if matrix.fp8:
            (codes, scales), (weights, factors) = layers.to_fp8(x), matrix.fp8
            products = torch._scaled_mm(
                codes, weights.T, scales, factors.T, out_dtype=torch.bfloat16, use_fast_accum=True
            )
            return matrix.split(products)
        weight = matrix.weight()
        x = x.to(weight.dtype)
        if matrix.gives_logits and x.is_cuda:
            return [torch.mm(x, weight.T, out_dtype=torch.float32)]
        return matrix.split(linear(x, weight))

    def block_linear(self, x: Tensor, matrices: Sequence[Matrix]) -> Tensor:
        return self.concat([*map(self.linear, x.chunk(len(matrices), 1), matrices)])

    def store(self, cache: Cache, keys: Tensor, values: Tensor, rows: Rows[Any]) -> None:
        self.layout.keep(cache, keys, values)

    def attention(
        self,
        queries: Tensor,
        cache: Cache,
        rows: Rows[Any],
        scale: float,
        window: int = 0,
        sinks: Tensor | None = None,
        softcap: float = 0,
    ) -> Tensor:
        assert isinstance(cache.spec, KeyValues)
        layout, everything = self.layout, (queries, *cache.stores, *cache.shared)
        q, k, v, *opening = (each.unflatten(-1, (-1, cache.spec.head_dim)) for each in everything)
        if not isinstance(layout, Stepping):
            return layers.attend_spans(q, k[0], v[0], layout.spans(window), scale, sinks, softcap)
        shared = Shared(opening[0], opening[1], layout.spans(window)) if opening else None
        return attend_newest(q, k, v, layout.places, scale, window, sinks, softcap, shared)

    def convolve(self, x: Tensor, weights: Tensor, cache: Cache, rows: Rows[Any]) -> Sequence[Tensor]:
        assert isinstance(cache.spec, Recurrent)
        self.layout.keep(cache, x)
        [store] = cache.stores
        mixed = deltanet.convolve_cells(store.flatten(0, 1), self.layout.latest(store, len(weights)), weights)
        return torch.split(mixed, [*cache.spec.widths], 1)

    def decay(self, x: Tensor, rates: Tensor) -> Tensor:
        return (rates * softplus(x.float())).exp()

    def delta_rule(self, inputs: Delta[Tensor], cache: Cache, rows: Rows[Any]) -> Tensor:
        assert isinstance(cache.spec, Recurrent)
        if isinstance(self.layout, Packed):
            return deltanet.delta_packed(self.layout.bounds, inputs, cache.spec)
        assert cache.matrices is not None
        return deltanet.delta_step(cache.matrices, inputs, cache.spec, self.layout.positions)
