"""Gated DeltaNet's ops: over packed conversations, or for one more token of each."""

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from forerun.contracts.batch import Delta
from forerun.contracts.state import Recurrent
from forerun.train.layers import with_kernel

CHUNK = 64  # tokens whose writes are solved for at once
LEAST_DECAY = 1e-12  # keeps sums of logarithms small enough to subtract


@with_kernel
def convolve_cells(store: Tensor, cells: Tensor, weights: Tensor) -> Tensor:
    """SiLU of the sum of `weights[tap] * store[cells[:, tap]]`, where a negative cell counts as zeros."""
    return silu((store[cells] * weights * (cells >= 0)[..., None]).sum(1))


@with_kernel
def delta_packed(bounds: Tensor, inputs: Delta[Tensor], spec: Recurrent) -> Tensor:
    """Conversation `i` has the rows from `bounds[i]` up to `bounds[i + 1]`."""
    starts = bounds[:-1].repeat_interleave(bounds.diff())
    return _chunked(_by_head(inputs, spec), torch.arange(len(starts), device=starts.device) - starts).flatten(
        1
    )


@with_kernel
def delta_step(matrices: Tensor, inputs: Delta[Tensor], spec: Recurrent, positions: Tensor) -> Tensor:
    """Each row is a conversation of its own, whose `matrices` are updated in place."""
    q, k, v, decays, strengths = _by_head(inputs, spec)
    matrices *= (decays * (positions > 0)[:, None, None])[..., None]
    written = strengths * (v - (matrices * k[:, :, None]).sum(3))
    matrices += written[..., None] * k[:, :, None]
    return (matrices * q[:, :, None]).sum(3).flatten(1)


def _by_head(inputs: Delta[Tensor], spec: Recurrent) -> Delta[Tensor]:
    """Each is `[rows, value heads, its width or 1]`."""
    heads = torch.arange(spec.value_heads, device=inputs.keys.device)
    key_heads = heads % spec.key_heads if spec.tiled else heads // (spec.value_heads // spec.key_heads)
    by_key = (each.float().unflatten(1, (spec.key_heads, -1))[:, key_heads] for each in inputs[:2])
    by_value = (each.float().unflatten(1, (spec.value_heads, -1)) for each in inputs[2:])
    return Delta._make((*by_key, *by_value))


def _chunked(heads: Delta[Tensor], positions: Tensor) -> Tensor:
    """What each token reads. All is batched over `[chunks, heads]`, but for one product a chunk."""
    spare = -len(positions) % CHUNK
    q, k, v, decays, strengths = (
        pad(x, (0, 0, 0, 0, 0, spare)).unflatten(0, (-1, CHUNK)).transpose(1, 2) for x in heads
    )
    positions = pad(positions, (0, spare)).view(-1, 1, CHUNK, 1)
    places = torch.arange(CHUNK, device=positions.device)[:, None]
    ages, totals = places - places.T, decays.clamp(min=LEAST_DECAY).log().cumsum(2)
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
