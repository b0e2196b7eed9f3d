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

NO_KEY = 2**30
"""An empty span runs from here to 0, so that it does not widen the range of keys that its tile visits."""
FP8 = torch.float8_e4m3fn


class Seen(NamedTuple):
    """Keys that some queries attend to. A batch is one sequence, or several that lie end to end."""

    keys: Tensor
    """`[batch, keys, kv_heads, head_dim]`, as are the values."""
    values: Tensor
    mask: Tensor
    """`[batch, queries, keys]`"""


class Shared(NamedTuple):
    """The keys of conversations' openings, which many queries attend to."""

    keys: Tensor
    """`[keys, kv_heads, head_dim]`, as are the values."""
    values: Tensor
    spans: Tensor
    """As `attend_spans` takes them."""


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
def to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Codes, and the `[rows, 1]` factors that take them back to the rows' values."""
    scales = x.float().abs().amax(1, True).clamp(min=1e-20) / torch.finfo(FP8).max
    return (x / scales).to(FP8), scales


def opening_span(openings: Tensor, oldest: Tensor) -> Tensor:
    """`[2, rows]`: the part of each row's opening (see `Batch.openings`) from position `oldest` on."""
    first, stop = openings[0] + oldest, openings[1]
    return torch.stack([torch.where(first < stop, first, NO_KEY), torch.where(first < stop, stop, 0)]).int()


def past_spans(starts: Tensor, stops: Tensor, oldest: Tensor, openings: Tensor | None = None) -> list[Tensor]:
    """The spans of each query's conversation from position `oldest` on, up to the row `stops`.

    `starts` is the row at which the conversation would start, if it shared no opening.
    """
    if openings is None:
        return [torch.stack([starts + oldest, stops]).int()]
    own = torch.stack([starts + oldest.maximum(openings[1] - openings[0]), stops]).int()
    return [opening_span(openings, oldest), own]


def span_mask(spans: Tensor, keys: int) -> Tensor:
    """`[rows, keys]`"""
    key = torch.arange(keys, device=spans.device)
    return ((key >= spans[:, 0, :, None]) & (key < spans[:, 1, :, None])).any(0)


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
    seen = Seen(keys[None], values[None], span_mask(spans, len(keys))[None])
    return attend(queries, [seen], scale, sinks, softcap)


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
