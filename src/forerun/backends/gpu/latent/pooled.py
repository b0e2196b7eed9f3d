"""DeepSeek-V4's compressed past: finding the pooled rows, and choosing among them."""

from typing import NamedTuple

import triton
import triton.language as tl

from forerun.backends.gpu.kernels.common import (
    LOWEST,
    Fixed,
    Pointer,
    Read,
    Tile,
    await_inputs,
    ordered,
)
from forerun.backends.gpu.kernels.rowwise import PAGE, evaluate

KEYS = tl.constexpr(64)
"""The rows in a block of keys."""

DIGIT = tl.constexpr(4)
"""The bits of a score that one pass of `choose` settles."""


class PooledRows(NamedTuple):
    """A `contracts.ops.Pooled`, as a step's rows see it."""

    at: Pointer
    """`[pages, rows a page, stride]` in F16."""
    stride: int
    page_stride: int
    slots: Pointer
    kv_lens: Pointer
    pages: Read
    width: Fixed
    ratio: Fixed
    reach: Fixed


@triton.jit
def visible(pooled: PooledRows, row: Tile) -> tuple[Tile, Tile]:
    """The first group that the row sees, and how many it does."""
    finished = tl.load(pooled.kv_lens + row) // pooled.ratio
    count = tl.minimum(finished, pooled.reach) if pooled.reach else finished
    return finished - count, count


@triton.jit
def group_offsets(pooled: PooledRows, row: Tile, groups: Tile, real: Tile) -> Tile:
    last = (groups + 1) * pooled.ratio - 1
    table = pooled.pages.at + tl.load(pooled.slots + row) * pooled.pages.stride
    page = tl.load(table + last // PAGE, real, 0).to(tl.int64)
    return page * pooled.page_stride + last % PAGE // pooled.ratio * pooled.stride


@triton.jit
def score_groups(
    queries: Read,
    weights: tl.tuple,
    keys: PooledRows,
    scores: Read,
    length: Pointer,
    WANTED: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_ROOM: tl.constexpr,
    WIDTH_ROOM: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """As `ordered` integers, if the row has to choose. The grid is (rows, programs that share its blocks)."""
    row, count = tl.program_id(0), tl.load(length)
    await_inputs(CHAINED)
    if row < count:
        lowest, seen = visible(keys, row)
        if (seen > WANTED) & (tl.program_id(1) * KEYS < seen):
            heads, dims = tl.arange(0, HEAD_ROOM)[None, :], tl.arange(0, WIDTH_ROOM)
            at = queries.at + row * queries.stride + heads * keys.width + dims[:, None]
            q = tl.load(at, (heads < HEADS) & (dims[:, None] < keys.width), 0)
            weight = evaluate(weights, row, heads, heads < HEADS)
            for start in range(tl.program_id(1) * KEYS, seen, tl.num_programs(1) * KEYS):
                index = start + tl.arange(0, KEYS)
                rows = keys.at + group_offsets(keys, row, lowest + index, index < seen)
                k = tl.load(
                    rows[:, None] + dims[None, :], (index < seen)[:, None] & (dims < keys.width)[None, :], 0
                )
                total = tl.sum(tl.where(heads < HEADS, tl.maximum(tl.dot(k, q), 0.0) * weight, 0.0), 1)
                tl.store(scores.at + row * scores.stride + index, ordered(total), index < seen)


@triton.jit
def _threshold(scores: Pointer, seen: Tile, WANTED: tl.constexpr, CHUNK: tl.constexpr) -> tuple[Tile, Tile]:
    """The least score that is chosen, and how many of its equals are. It is found digit by digit."""
    bins = tl.arange(0, 2 * 2**DIGIT)  # the upper half takes the scores that are out of the running
    prefix, left = tl.full((), 0, tl.uint32), tl.full((), WANTED, tl.int32)
    for done in range(0, 32, DIGIT):
        counts = tl.zeros_like(bins)
        for start in range(0, seen, CHUNK):
            index = start + tl.arange(0, CHUNK)
            unsigned = (tl.load(scores + index, index < seen, 0) ^ LOWEST).to(tl.uint32, bitcast=True)
            top = unsigned >> (32 - DIGIT - done)
            running = (index < seen) & (top >> DIGIT == prefix)
            counts += tl.histogram(tl.where(running, top % 2**DIGIT, 2**DIGIT).to(tl.int32), 2 * 2**DIGIT)
        counts = tl.where(bins < 2**DIGIT, counts, 0)
        digit = tl.max(tl.where(tl.cumsum(counts, reverse=True) >= left, bins, 0))
        left -= tl.sum(tl.where(bins > digit, counts, 0))
        prefix = prefix << DIGIT | digit.to(tl.uint32)
    return prefix.to(tl.int32, bitcast=True) ^ LOWEST, left


@triton.jit
def choose_groups(
    keys: PooledRows,
    scores: Read,
    out: Read,
    length: Pointer,
    WANTED: tl.constexpr,
    CHUNK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The grid is (rows)."""
    row, count = tl.program_id(0), tl.load(length)
    await_inputs(CHAINED)
    if row < count:
        _, seen = visible(keys, row)
        own, chosen = scores.at + row * scores.stride, out.at + row * out.stride
        if seen <= WANTED:
            for start in range(0, WANTED, CHUNK):
                places = start + tl.arange(0, CHUNK)
                tl.store(chosen + places, tl.where(places < seen, places, -1), places < WANTED)
        else:
            least, ties = _threshold(own, seen, WANTED, CHUNK)
            written = 0
            for start in range(0, seen, CHUNK):
                index = start + tl.arange(0, CHUNK)
                score = tl.load(own + index, index < seen, LOWEST)
                tied = (score == least).to(tl.int32)
                taken = ((score > least) | ((tied > 0) & (tl.cumsum(tied) <= ties))).to(tl.int32)
                tl.store(chosen + written + tl.cumsum(taken) - 1, index, taken > 0)
                written, ties = written + tl.sum(taken), ties - tl.sum(tied)
