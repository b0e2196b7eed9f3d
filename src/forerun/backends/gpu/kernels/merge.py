"""The end of attention, as an expression's leaf: the partial results of `attention.attend`, merged."""

from typing import NamedTuple

import triton
import triton.language as tl

from forerun.backends.gpu.kernels.common import Fixed, Pointer, Tile

LOG2_E = tl.constexpr(1.4426950408889634)
NO_PEAK = tl.constexpr(-1e30)


class Merged(NamedTuple):
    """Needs a tile with one head a line. The last of the `splits` is a row's tail."""

    sums: Pointer
    """`[rows, splits, heads, head_dim]`"""
    weights: Pointer
    """`[rows, heads, splits, 2]`: the largest score, and the sum of the weights relative to it."""
    limits: Pointer
    """`[rows, 4]`: the first position that a row sees, the first of its tail, their end, and its slot."""
    sinks: Pointer | None
    heads: Fixed
    """Of the queries."""
    head_dim: Fixed
    block: Fixed
    splits: Fixed
    kind: Fixed = tl.constexpr("merged")


@triton.jit
def first_block(node: Merged, lowest: Tile, split: Tile) -> Tile:
    """The split's first that ends after position `lowest`."""
    block = lowest // node.block
    return block + (split + node.splits - 1 - block % (node.splits - 1)) % (node.splits - 1)


@triton.jit
def _total(x: Tile) -> Tile:
    """Over the first axis, in pairs: so the order is the same in any layout."""
    if x.shape[0] > 2:
        total = _total(tl.sum(tl.reshape(x, (2, x.shape[0] // 2, x.shape[1], x.shape[2])), 0))
    else:
        total = tl.sum(x, 0)
    return total


@triton.jit
def merged(node: Merged, row: Tile, columns: Tile, mask: Tile) -> Tile:
    """Only the splits in which the row sees something have been written."""
    limits, splits = node.limits + 4 * row, tl.arange(0, node.splits)[:, None, None]
    lowest, tail, end = tl.load(limits), tl.load(limits + 1), tl.load(limits + 2)
    before_tail = tl.maximum(first_block(node, lowest, splits) * node.block, lowest) < tail
    seen = tl.where(splits == node.splits - 1, lowest < end, before_tail)
    lines = (row * node.splits + splits).to(tl.int64) * (node.heads * node.head_dim)
    sums = tl.load(node.sums + lines + columns[None, :, :], seen & mask[None, :, :], 0)
    heads = tl.minimum(tl.min(columns, 1, keep_dims=True) // node.head_dim, node.heads - 1)
    weights = node.weights + 2 * ((row * node.heads + heads[None, :, :]) * node.splits + splits)
    peaks, totals = tl.load(weights, seen, NO_PEAK), tl.load(weights + 1, seen, 0)
    peak = tl.max(peaks, 0)
    if node.sinks is not None:
        sink = tl.load(node.sinks + heads) * LOG2_E
        peak = tl.maximum(peak, sink)
    fades = tl.exp2(peaks - peak[None, :, :])
    total = _total(totals * fades)
    if node.sinks is not None:
        total += tl.exp2(sink - peak)
    return _total(sums * fades) / tl.maximum(total, 1e-30)
