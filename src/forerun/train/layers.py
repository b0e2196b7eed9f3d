"""The pieces that the teacher and the drafter share. Rows are flat: conversations lie end to end."""

from collections.abc import Callable
from typing import TypeAlias, TypeVar, cast

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

Mask: TypeAlias = Tensor | BlockMask
Function = TypeVar("Function", bound=Callable[..., object])

TILE = 128  # on a GPU, the counts of queries and keys must be multiples of this


def fused(function: Function, device: torch.device) -> Function:
    """Compile for a GPU. On a CPU that would need a C++ compiler, and gain little."""
    return cast(Function, torch.compile(function, dynamic=False)) if device.type == "cuda" else function


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def cos_sin_at(positions: Tensor, frequencies: Tensor) -> Tensor:
    """`[rows, 1, turned columns]`: cosines, then sines."""
    angles = positions[:, None, None].float() * frequencies
    return torch.cat([angles.cos(), angles.sin()], -1)


def rope(x: Tensor, cos_sin: Tensor) -> Tensor:
    """Rotate the first columns of `[rows, heads, head_dim]`, pairing their two halves."""
    if (turned := cos_sin.shape[-1]) < x.shape[-1]:
        return torch.cat([rope(x[..., :turned], cos_sin), x[..., turned:]], -1)
    (low, high), (cos, sin) = x.chunk(2, -1), cos_sin.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def tiled_mask(first: Tensor, stop: Tensor, own: Tensor, width: int, keys: int) -> BlockMask:
    """`span_mask` for the GPU's kernel, which skips the tiles that no query sees."""

    def sees(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return ((key >= first[query]) & (key < stop[query])) | (
            (key >= own[query]) & (key < own[query] + width)
        )

    def touched(low: Tensor, high: Tensor) -> Tensor:
        edges = torch.arange(0, keys, TILE, device=low.device)
        return (edges + TILE > low.view(-1, TILE).amin(1, True)) & (edges < high.view(-1, TILE).amax(1, True))

    tiles = (touched(first, stop) | touched(own, own + width)).int()[None, None]
    order = tiles.argsort(dim=-1, descending=True, stable=True)
    return BlockMask.from_kv_blocks(tiles.sum(-1).int(), order.int(), BLOCK_SIZE=TILE, mask_mod=sees)


def span_mask(first: Tensor, stop: Tensor, own: Tensor, width: int, keys: int) -> Mask:
    """Query `i` sees the keys from `first[i]` up to `stop[i]`, and `width` more from `own[i]` on."""
    if first.is_cuda:
        return tiled_mask(first.int(), stop.int(), own.int(), width, keys)
    key = torch.arange(keys)
    first, stop, own = first[:, None], stop[:, None], own[:, None]
    return ((key >= first) & (key < stop)) | ((key >= own) & (key < own + width))


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Mask) -> Tensor:
    """From `[rows, heads, head_dim]` to `[rows, heads * head_dim]`."""
    q, k, v = (x.to(values.dtype).transpose(0, 1)[None] for x in (queries, keys, values))
    if isinstance(mask, BlockMask):
        mixed = flex_attention(q, k, v, block_mask=mask, enable_gqa=True)
    else:
        mixed = scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
    return mixed[0].transpose(0, 1).flatten(1)
