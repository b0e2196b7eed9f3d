"""Paged attention.

A sequence's cells are cut into blocks, and block `b` belongs to split `b % splits`. That spreads any length
of context evenly, with boundaries that depend on position alone. A program takes one split for a tile of
rows. A block that is hidden from a row leaves its sums exactly as they were, because the cache is finite.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from forerun.backends.gpu.kernels.common import INFINITY, Fixed, Pointer, Read, Tile, await_inputs, tanh
from forerun.backends.gpu.kernels.rowwise import PAGE

LOG2_E = tl.constexpr(1.4426950408889634)
NO_PEAK = tl.constexpr(-1e30)


class Attention(NamedTuple):
    keys: Pointer
    """`[pages, PAGE, heads, head_dim]` in F16, as are the cached values."""
    cached_values: Pointer
    page_stride: int
    slots: Pointer
    cells: Pointer
    kv_lens: Pointer
    pages: Read
    sums: Pointer
    """`[rows, query heads, splits, head_dim]`"""
    weights: Pointer
    """`[rows, query heads, splits, 2]`: the largest score, and the sum of the weights relative to it."""
    window: Fixed
    softcap: Fixed
    heads: Fixed
    group: Fixed
    head_dim: Fixed
    padded_dim: Fixed
    block: Fixed
    splits: Fixed


@triton.jit
def _larger(a: Tile, b: Tile) -> Tile:
    return tl.maximum(a, b)


@triton.jit
def tile_rows(
    slots: Pointer,
    length: Pointer,
    tiles: Pointer,
    HEIGHT: tl.constexpr,
    ROOM: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Cut each sequence's rows into tiles. `tiles` gets their number, each one's first row, and the end."""
    await_inputs(CHAINED)
    rows, count = tl.arange(0, ROOM), tl.load(length)
    real = rows < count
    new = tl.load(slots + rows, real, 0) != tl.load(slots + rows - 1, real & (rows > 0), -1)
    leads = real & ((rows - tl.associative_scan(tl.where(new, rows, 0), 0, _larger)) % HEIGHT == 0)
    total = tl.sum(leads.to(tl.int32))
    tl.store(tiles + tl.cumsum(leads.to(tl.int32)), rows, leads)
    tl.store(tiles, total)
    tl.store(tiles + 1 + total, count)


@triton.jit
def _lowest(cells: Tile, WINDOW: tl.constexpr) -> Tile:
    return tl.maximum(cells + 1 - WINDOW, 0) if WINDOW else tl.zeros_like(cells)


@triton.jit
def _first_block(layer: Attention, lowest: Tile, split: Tile) -> Tile:
    block = lowest // layer.block
    return block + (split + layer.splits - block % layer.splits) % layer.splits


@triton.jit
def attend(
    layer: Attention,
    queries: Read,
    tiles: Pointer,
    scale: float,
    LINES: tl.constexpr,
    STAGES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The grid is (programs that share the tiles, K/V heads, splits). A line is one query head of one row."""
    await_inputs(CHAINED)
    head, split = tl.program_id(1), tl.program_id(2)
    lines, within, dims = tl.arange(0, LINES), tl.arange(0, layer.block), tl.arange(0, layer.padded_dim)
    used = dims[None, :] < layer.head_dim
    in_block = within[:, None] * (layer.heads * layer.head_dim) + head * layer.head_dim + dims[None, :]
    for tile in range(tl.program_id(0), tl.load(tiles), tl.num_programs(0)):
        first = tl.load(tiles + 1 + tile)
        rows, query_heads = first + lines // layer.group, head * layer.group + lines % layer.group
        real = rows < tl.load(tiles + 2 + tile)
        kv_lens = tl.load(layer.kv_lens + rows, real, 0)
        lowest = _lowest(tl.load(layer.cells + rows, real, 1 << 30), layer.window)
        start, stop = _first_block(layer, tl.min(lowest), split), tl.cdiv(tl.max(kv_lens), layer.block)
        if start < stop:
            table = layer.pages.at + tl.load(layer.slots + first) * layer.pages.stride
            starts = rows * queries.stride + query_heads * layer.head_dim
            q = tl.load(queries.at + starts[:, None] + dims[None, :], real[:, None] & used, 0)
            peak, total = tl.full((LINES,), NO_PEAK, tl.float32), tl.zeros((LINES,), tl.float32)
            sums = tl.zeros((LINES, layer.padded_dim), tl.float32)
            tl.assume(start < stop)
            for block in tl.range(start, stop, layer.splits, num_stages=STAGES):
                cell = block * layer.block
                page = tl.load(table + cell // PAGE).to(tl.int64)
                at = page * layer.page_stride + cell % PAGE * (layer.heads * layer.head_dim)
                scores = tl.dot(q, tl.trans(tl.load(layer.keys + at + in_block, used, 0))) * (scale * LOG2_E)
                if layer.softcap > 0:
                    scores = tanh(scores / (layer.softcap * LOG2_E)) * (layer.softcap * LOG2_E)
                cells = (cell + within)[None, :]
                scores = tl.where((cells >= lowest[:, None]) & (cells < kv_lens[:, None]), scores, -INFINITY)
                higher = tl.maximum(peak, tl.max(scores, 1))
                fade, weights = tl.exp2(peak - higher), tl.exp2(scores - higher[:, None]).to(tl.float16)
                total = total * fade + tl.sum(weights.to(tl.float32), 1)
                sums = tl.dot(
                    weights, tl.load(layer.cached_values + at + in_block, used, 0), sums * fade[:, None]
                )
                peak = higher
            partials = ((rows * (layer.heads * layer.group) + query_heads) * layer.splits + split).to(
                tl.int64
            )
            tl.store(
                layer.sums + partials[:, None] * layer.head_dim + dims[None, :], sums, real[:, None] & used
            )
            tl.store(layer.weights + 2 * partials, peak, real)
            tl.store(layer.weights + 2 * partials + 1, total, real)


@triton.jit
def gather(layer: Attention, sinks: Pointer, out: Read, length: Pointer, CHAINED: tl.constexpr) -> None:
    """Merge the splits that a row can see. `sinks` may be None. The grid is (rows, query heads)."""
    row, head, count = tl.program_id(0), tl.program_id(1), tl.load(length)
    await_inputs(CHAINED)
    if row < count:
        splits, dims = tl.arange(0, layer.splits), tl.arange(0, layer.padded_dim)
        lowest, kv_len = _lowest(tl.load(layer.cells + row), layer.window), tl.load(layer.kv_lens + row)
        seen = (_first_block(layer, lowest, splits) * layer.block < kv_len) & (lowest < kv_len)
        partials = ((row * (layer.heads * layer.group) + head) * layer.splits + splits).to(tl.int64)
        used = dims < layer.head_dim
        at = layer.sums + partials[:, None] * layer.head_dim + dims[None, :]
        sums = tl.load(at, seen[:, None] & used[None, :], 0)
        peaks = tl.load(layer.weights + 2 * partials, seen, NO_PEAK)
        peak = tl.max(peaks)
        if sinks is not None:
            sink = tl.load(sinks + head) * LOG2_E
            peak = tl.maximum(peak, sink)
        fades = tl.exp2(peaks - peak)
        total = tl.sum(tl.load(layer.weights + 2 * partials + 1, seen, 0) * fades)
        if sinks is not None:
            total += tl.exp2(sink - peak)
        merged = tl.sum(sums * fades[:, None], 0) / tl.maximum(total, 1e-30)
        tl.store(out.at + row * out.stride + head * layer.head_dim + dims, merged, used)
