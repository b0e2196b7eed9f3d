"""What the teacher and the drafter share. Rows are flat: conversations lie end to end.

Each function here is the specification of a kernel in `train/kernels`, and what a CPU runs.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from importlib import import_module
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from forerun.contracts.ops import SILU, Activation

Function = TypeVar("Function", bound=Callable[..., Any])


class Seen(NamedTuple):
    """Keys that some queries attend to. A batch is one sequence, or several that lie end to end."""

    keys: Tensor
    """`[batch, keys, kv_heads, head_dim]`, as are the values."""
    values: Tensor
    mask: Tensor
    """`[batch, queries, keys]`"""


def uses_kernels(device: torch.device) -> bool:
    return device.type == "cuda"


def product_dtype(device: torch.device) -> torch.dtype:
    """Of what matrix products read and write. The residual stream is float32 everywhere."""
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def with_kernel(plain: Function) -> Function:
    """On a GPU, the function of the same name in `train.kernels` runs in its place."""

    @wraps(plain)
    def chosen(x: Tensor, *arguments: Any, **named: Any) -> Any:
        if uses_kernels(x.device):
            return getattr(import_module("forerun.train.kernels"), plain.__name__)(x, *arguments, **named)
        return plain(x, *arguments, **named)

    return cast(Function, chosen)


@with_kernel
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """As `Ops.rms_norm`."""
    runs: Tensor = x.float().unflatten(1, (-1, len(weight)))
    return (runs * torch.rsqrt(runs.square().mean(-1, keepdim=True) + eps) * weight).flatten(1)


@with_kernel
def rope(x: Tensor, cos_sin: Tensor, head_dim: int) -> Tensor:
    """As `Ops.rope`."""
    cos, sin = cos_sin[:, None].chunk(2, -1)
    pairs = cos.shape[-1]
    low, high, rest = x.unflatten(1, (-1, head_dim)).split([pairs, pairs, head_dim - 2 * pairs], -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1).flatten(1)


@with_kernel
def glu(gate: Tensor, up: Tensor, activation: Activation = SILU) -> Tensor:
    if limit := activation.limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    logits = gate if activation.is_silu else gate * (activation.slope + activation.cubic * gate * gate)
    return gate * logits.sigmoid() * (up + activation.shift)


@with_kernel
def attend_spans(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    spans: Tensor,
    scale: float,
    sinks: Tensor | None = None,
    softcap: float = 0,
) -> Tensor:
    """From `[rows, heads, head_dim]` to `[rows, heads * head_dim]`.

    `spans` is `[any, 2, rows]` int32: each names a query's first key, and the one after its last.
    """
    key = torch.arange(len(keys), device=keys.device)
    mask = ((key >= spans[:, 0, :, None]) & (key < spans[:, 1, :, None])).any(0)
    return attend(queries, [Seen(keys[None], values[None], mask[None])], scale, sinks, softcap)


def attend(
    queries: Tensor, parts: Sequence[Seen], scale: float, sinks: Tensor | None = None, softcap: float = 0
) -> Tensor:
    """One softmax over all the parts. From `[rows, heads, head_dim]` to `[rows, heads * head_dim]`."""
    batch, _, kv_heads, head_dim = parts[0].keys.shape
    if len(parts) == 1 and sinks is None and not softcap:
        q, k, v = (each.transpose(1, 2) for each in (queries.unflatten(0, (batch, -1)), *parts[0][:2]))
        usual = scaled_dot_product_attention(q, k, v, parts[0].mask[:, None], scale=scale, enable_gqa=True)
        return usual.transpose(1, 2).reshape(len(queries), -1)
    grouped = queries.to(parts[0].keys.dtype).reshape(batch, len(queries) // batch, kv_heads, -1, head_dim)
    scores = []  # each is [batch, kv_heads, query heads that share one, queries, keys]
    for keys, _, mask in parts:
        own = torch.einsum("bqhgd,bkhd->bhgqk", grouped, keys).float() * scale
        own = softcap * (own / softcap).tanh() if softcap else own
        scores.append(own.masked_fill(~mask[:, None, None], -torch.inf))
    if sinks is not None:
        scores.append(sinks.view(kv_heads, -1, 1, 1).expand(*scores[0].shape[:-1], 1))
    shares = torch.cat(scores, -1).softmax(-1).split([each.shape[-1] for each in scores], -1)
    mixed = [
        torch.einsum("bhgqk,bkhd->bqhgd", share.to(part.values.dtype), part.values)
        for share, part in zip(shares, parts, strict=False)
    ]
    return sum(mixed[1:], mixed[0]).reshape(len(queries), -1)
