"""Gated DeltaNet in torch, between a layer's projections: over packed conversations, or for one more token.

Each value head keeps a matrix `S`. A token decays it, writes `u = strength * (v - S'k)` to it as
`S += k u'`, and reads `S'q`.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus

from forerun.contracts.state import Recurrent
from forerun.layers.deltanet import L2_EPS
from forerun.train.layers import rms_norm

CHUNK = 64  # tokens whose writes are solved for at once


class DeltaWeights(NamedTuple):
    filters: Tensor
    """`[taps, channels]`, the oldest input's first."""
    dt_bias: Tensor
    rates: Tensor
    head_norm: Tensor


class Heads(NamedTuple):
    """Each is `[..., value heads, its width or 1]`."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    log_decays: Tensor
    strengths: Tensor


class DeltaNet:
    """`projected` has a row a token: the convolution's inputs, the gate, then alpha and beta."""

    def __init__(self, spec: Recurrent, eps: float) -> None:
        self._spec, self._eps = spec, eps
        self._widths = [sum(spec.widths), spec.widths[2], spec.value_heads, spec.value_heads]

    def state_shapes(self, rows: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of the latest convolution inputs, and of the matrices."""
        spec = self._spec
        return (rows, spec.taps, self._widths[0]), (rows, spec.value_heads, spec.key_dim, spec.value_dim)

    def forward(self, projected: Tensor, weights: DeltaWeights, positions: Tensor) -> Tensor:
        """Position 0 starts a conversation."""
        inputs, gate, alpha, beta = projected.float().split(self._widths, 1)
        mixed = torch.zeros_like(inputs)
        for age, weight in enumerate(weights.filters.flip(0)):
            mixed += inputs.roll(age, 0) * weight * (positions >= age)[:, None]
        return self._gated(_chunked(self._heads(mixed, alpha, beta, weights), positions), gate, weights)

    def step(
        self, projected: Tensor, weights: DeltaWeights, positions: Tensor, recent: Tensor, matrices: Tensor
    ) -> Tensor:
        """Each row is a conversation of its own, whose `recent` and `matrices` are updated in place."""
        inputs, gate, alpha, beta = projected.float().split(self._widths, 1)
        going_on = (positions > 0)[:, None, None]
        recent.copy_(torch.cat([recent[:, 1:] * going_on, inputs[:, None]], 1))
        q, k, v, log_decays, strengths = self._heads((recent * weights.filters).sum(1), alpha, beta, weights)
        matrices *= (log_decays.exp() * going_on)[..., None]
        written = strengths * (v - (k[..., None] * matrices).sum(2))
        matrices += k[..., None] * written[:, :, None]
        return self._gated((q[..., None] * matrices).sum(2), gate, weights)

    def _heads(self, mixed: Tensor, alpha: Tensor, beta: Tensor, weights: DeltaWeights) -> Heads:
        spec = self._spec
        heads = torch.arange(spec.value_heads, device=mixed.device)
        key_heads = heads % spec.key_heads if spec.tiled else heads // (spec.value_heads // spec.key_heads)

        def unit(x: Tensor) -> Tensor:
            x = x.unflatten(1, (spec.key_heads, -1))
            return (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_EPS))[:, key_heads]

        q, k, v = silu(mixed).split(list(spec.widths), 1)
        return Heads(
            unit(q) * spec.key_dim**-0.5,
            unit(k),
            v.unflatten(1, (spec.value_heads, -1)),
            (weights.rates * softplus(alpha + weights.dt_bias))[..., None],
            beta.sigmoid()[..., None],
        )

    def _gated(self, read: Tensor, gate: Tensor, weights: DeltaWeights) -> Tensor:
        return rms_norm(read, weights.head_norm, self._eps).flatten(1) * silu(gate)


def _chunked(heads: Heads, positions: Tensor) -> Tensor:
    """What each token reads. All is batched over `[chunks, heads]`, but for one product a chunk."""
    spare = -len(positions) % CHUNK
    q, k, v, log_decays, strengths = (
        pad(x, (0, 0, 0, 0, 0, spare)).unflatten(0, (-1, CHUNK)).transpose(1, 2) for x in heads
    )
    positions = pad(positions, (0, spare)).view(-1, 1, CHUNK, 1)
    places = torch.arange(CHUNK, device=positions.device)[:, None]
    ages, totals = places - places.T, log_decays.cumsum(2)
    # How much reaches token i of token j's write, and of the chunk's first matrix: none across conversations.
    left = torch.where((ages >= 0) & (ages <= positions), totals - totals.mT, -torch.inf).exp()
    carried = totals.exp() * (positions > places)

    # A chunk that starts from the matrix S writes `own - erased @ S`.
    own, erased = torch.linalg.solve_triangular(
        strengths * left * (k @ k.mT),
        strengths * torch.cat([v, carried * k], -1),
        upper=False,
        unitriangular=True,
    ).split([v.shape[-1], k.shape[-1]], -1)
    lasting = (k * left[:, :, -1, :, None]).mT
    kept = carried[:, :, -1:] * torch.eye(k.shape[-1], device=k.device) - lasting @ erased
    added = lasting @ own
    firsts = torch.zeros_like(added)
    for index in range(len(firsts) - 1):
        torch.baddbmm(added[index], kept[index], firsts[index], out=firsts[index + 1])

    read: Tensor = (carried * q) @ firsts + (left * (q @ k.mT)) @ (own - erased @ firsts)
    return read.transpose(1, 2).flatten(0, 1)[: len(heads.queries)]
