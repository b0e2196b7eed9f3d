"""The end of attention, as an expression's leaf: the partial results of `attention.attend`, merged."""

# mypy: disable-error-code="assignment, misc"
# (a tuple grows in an unrolled loop, and Triton takes no annotation for it)

from typing import NamedTuple

import triton
import triton.language as tl

from forerun.backends.gpu.kernels.common import Fixed, Pointer, Tile, await_inputs

LOG2_E = tl.constexpr(1.4426950408889634)
NO_PEAK = tl.constexpr(-1e30)
MERGED_TOGETHER = tl.constexpr(8)
"""Splits whose loads are in flight at once."""


class Merged(NamedTuple):
    """Needs a tile with one head a line. The last of the `splits` is a row's tail."""

    sums: Pointer
    """`[section, splits, heads, head_dim]`"""
    weights: Pointer
    """`[section, heads, splits, 2]`: the largest score, and the sum of the weights relative to it."""
    limits: Pointer
    """`[rows, 4]`: the first position that a row sees, the first of its tail, their end, and its slot."""
    sinks: Pointer | None
    later: Pointer | None
    """`[rows - section, heads, head_dim]`: the results of the rows after the first section."""
    section: int
    heads: Fixed
    """Of the queries."""
    head_dim: Fixed
    block: Fixed
    splits: Fixed
    windowed: Fixed
    kind: Fixed = tl.constexpr("merged")


@triton.jit
def first_block(node: Merged, lowest: Tile, split: Tile) -> Tile:
    """The split's first that ends after position `lowest`."""
    if node.windowed:
        block = lowest // node.block
        split = block + (split + node.splits - 1 - block % (node.splits - 1)) % (node.splits - 1)
    return split


@triton.jit
def _added_up(node: Merged, row: Tile, columns: Tile, mask: Tile) -> Tile:
    """Only the splits in which the row sees something have been written. The tail is added first."""
    TOGETHER: tl.constexpr = min(MERGED_TOGETHER, node.splits)
    limits = node.limits + 4 * row
    lowest, tail, end = tl.load(limits), tl.load(limits + 1), tl.load(limits + 2)
    heads = tl.minimum(tl.min(columns, 1, keep_dims=True) // node.head_dim, node.heads - 1)
    weights = node.weights.to(tl.pointer_type(tl.int64)) + (row * node.heads + heads) * node.splits
    at = node.sums + row.to(tl.int64) * (node.splits * node.heads * node.head_dim) + columns
    peak, total = tl.full(heads.shape, NO_PEAK, tl.float32), tl.zeros(heads.shape, tl.float32)
    if node.sinks is not None:
        peak = tl.maximum(peak, tl.load(node.sinks + heads) * LOG2_E)
        total += 1.0
    sums = tl.zeros(columns.shape, tl.float32)
    for start in tl.range(0, tl.minimum(1 + tl.cdiv(tail, node.block), node.splits), TOGETHER, num_stages=1):
        peaks, totals, parts, higher = (), (), (), peak
        for index in tl.static_range(TOGETHER):
            split = start + index - 1
            seen = tl.maximum(first_block(node, lowest, split) * node.block, lowest) < tail
            if node.splits % TOGETHER != 0:
                seen &= split < node.splits - 1
            if index == 0:
                split, seen = (
                    tl.where(start == 0, node.splits - 1, split),
                    tl.where(start == 0, lowest < end, seen),
                )
            pair = tl.load(weights + split, seen, 0)
            peaks += (tl.where(seen, pair.to(tl.int32).to(tl.float32, bitcast=True), NO_PEAK),)
            totals += ((pair >> 32).to(tl.int32).to(tl.float32, bitcast=True),)
            parts += (tl.load(at + split * (node.heads * node.head_dim), mask & seen, 0),)
            higher = tl.maximum(higher, peaks[index])
        fade = tl.exp2(peak - higher)
        peak, total, sums = higher, total * fade, sums * fade
        for index in tl.static_range(TOGETHER):
            fade = tl.exp2(peaks[index] - peak)
            total, sums = total + totals[index] * fade, sums + parts[index] * fade
    return sums / tl.maximum(total, 1e-30)


@triton.jit
def merged(node: Merged, row: Tile, columns: Tile, mask: Tile) -> Tile:
    if node.later is None or row < node.section:
        value = _added_up(node, row, columns, mask)
    else:
        value = tl.load(node.later + (row - node.section) * (node.heads * node.head_dim) + columns, mask, 0)
    return value


@triton.jit
def merge_section(
    node: Merged, start: int, length: Pointer, LINES: tl.constexpr, LANES: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    """The grid is (rows, runs of `LINES` heads). The node's `limits` and `later` begin at row `start`."""
    row, count = tl.program_id(0), tl.load(length) - start
    heads, lanes = tl.program_id(1) * LINES + tl.arange(0, LINES)[:, None], tl.arange(0, LANES)[None, :]
    columns, mask = heads * node.head_dim + lanes, (heads < node.heads) & (lanes < node.head_dim)
    await_inputs(CHAINED)
    if row < count:
        at = node.later + row * (node.heads * node.head_dim)
        tl.store(at + columns, _added_up(node, row, columns, mask), mask)
