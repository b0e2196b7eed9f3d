"""Latent attention: each visible row is every head's key and value.

A row's keys are its window, oldest first, then its pooled rows, each cut into blocks from its own start. So
the order of a sum depends on the row alone. A head is too wide to keep its sums in registers for long, so one
kernel scores the blocks side by side, and another sums them for a strip of columns.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from forerun.backends.gpu.kernels.common import INFINITY, Fixed, Pointer, Read, Tile, address, await_inputs
from forerun.backends.gpu.kernels.merge import LOG2_E, NO_PEAK
from forerun.backends.gpu.kernels.rings import RingRows, span_addresses
from forerun.backends.gpu.latent.pooled import KEYS, PooledRows, group_offsets, visible

ALIGNED = tl.constexpr(16)
"""Every key's address is a multiple of this."""


class Latent(NamedTuple):
    scores: Pointer
    """`[rows, blocks, head tiles * head_tile, KEYS]`, in powers of two."""
    addresses: Pointer
    """`[rows, blocks, KEYS]`: each key's address over `ALIGNED`, or 0 where there is none."""
    counts: Pointer
    """`[rows]`: the blocks in use."""
    length: Pointer
    blocks: int
    heads: Fixed
    head_tile: Fixed
    width: Fixed
    strip: Fixed


@triton.jit
def _keys(layer: Latent, addresses: Tile, dims: Tile) -> Tile:
    """`[KEYS, dims]`"""
    rows = tl.multiple_of((addresses * ALIGNED).to(tl.pointer_type(tl.float16)), ALIGNED)
    return tl.load(
        rows[:, None] + dims[None, :], (addresses != 0)[:, None] & (dims < layer.width)[None, :], 0
    )


@triton.jit
def _scores_at(layer: Latent, row: Tile, block: Tile, heads: Tile) -> Pointer:
    padded = tl.num_programs(1) * layer.head_tile
    start = (row * layer.blocks + block).to(tl.int64) * (padded * KEYS)
    return layer.scores + start + (heads[:, None] * KEYS + tl.arange(0, KEYS)[None, :])


@triton.jit
def score_latents(
    layer: Latent,
    queries: Read,
    latest: Read,
    ring: RingRows,
    pooled: PooledRows,
    chosen: Read,
    scale: float,
    DIMS: tl.constexpr,
    NEAR: tl.constexpr,
    FAR: tl.constexpr,
    CHOSEN: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The grid is (rows, tiles of heads, programs that share the blocks).

    The window has `NEAR` blocks. `FAR` says whether there are pooled rows, and `CHOSEN` how many are chosen.
    A source that the layer lacks is None.
    """
    row, count = tl.program_id(0), tl.load(layer.length)
    await_inputs(CHAINED)
    if row < count:
        heads, within = tl.program_id(1) * layer.head_tile + tl.arange(0, layer.head_tile), tl.arange(0, KEYS)
        lowest, far = 0, 0
        if FAR:
            lowest, far = visible(pooled, row)
        if CHOSEN:
            far = tl.minimum(far, CHOSEN)
        blocks = NEAR + (far + KEYS - 1) // KEYS
        tl.store(layer.counts + row, blocks)
        for block in tl.range(tl.program_id(2), blocks, tl.num_programs(2), num_stages=1):
            addresses = tl.zeros((KEYS,), tl.int64)
            if NEAR:
                found, real = span_addresses(ring, latest, row, block * KEYS + within)
                addresses += tl.where(real, found // ALIGNED, 0)
            if FAR:
                index = (block - NEAR) * KEYS + within
                real = (index >= 0) & (index < far)
                if CHOSEN:
                    index = tl.load(chosen.at + row * chosen.stride + index, real, 0)
                found = address(pooled.at, group_offsets(pooled, row, lowest + index, real))
                addresses += tl.where(real, found // ALIGNED, 0)
            tl.store(layer.addresses + (row * layer.blocks + block) * KEYS + within, addresses)
            scores = tl.zeros((layer.head_tile, KEYS), tl.float32)
            for start in tl.static_range(0, layer.width, DIMS):
                dims = start + tl.arange(0, DIMS)
                at = queries.at + row * queries.stride + heads[:, None] * layer.width + dims[None, :]
                q = tl.load(at, (heads < layer.heads)[:, None] & (dims < layer.width)[None, :], 0)
                scores = tl.dot(q, tl.trans(_keys(layer, addresses, dims)), scores)
            scores = tl.where(addresses[None, :] != 0, scores * (scale * LOG2_E), -INFINITY)
            tl.store(_scores_at(layer, row, block, heads), scores)


@triton.jit
def sum_latents(
    layer: Latent,
    latest: Pointer,
    sinks: Pointer,
    out: Read,
    STAGES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The grid is (rows, tiles of heads, strips). Addresses point into `latest`: naming it keeps it alive."""
    row, count = tl.program_id(0), tl.load(layer.length)
    heads = tl.program_id(1) * layer.head_tile + tl.arange(0, layer.head_tile)
    peak = tl.maximum(tl.load(sinks + heads, heads < layer.heads, 0) * LOG2_E, NO_PEAK)
    await_inputs(CHAINED)
    if row < count:
        dims = tl.program_id(2) * layer.strip + tl.arange(0, layer.strip)
        total = tl.full((layer.head_tile,), 1.0, tl.float32)
        sums = tl.zeros((layer.head_tile, layer.strip), tl.float32)
        for block in tl.range(tl.load(layer.counts + row), num_stages=STAGES):
            addresses = tl.load(layer.addresses + (row * layer.blocks + block) * KEYS + tl.arange(0, KEYS))
            scores = tl.load(_scores_at(layer, row, block, heads))
            higher = tl.maximum(peak, tl.max(scores, 1))
            fade, weights = tl.exp2(peak - higher), tl.exp2(scores - higher[:, None]).to(tl.float16)
            total = total * fade + tl.sum(weights.to(tl.float32), 1)
            sums = tl.dot(weights, _keys(layer, addresses, dims), sums * fade[:, None])
            peak = higher
        at = out.at + row * out.stride + heads[:, None] * layer.width + dims[None, :]
        tl.store(at, sums / total[:, None], (heads < layer.heads)[:, None] & (dims < layer.width)[None, :])
