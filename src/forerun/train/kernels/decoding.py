"""For one new token a conversation: attention, which reads only the cells in use, and the draw."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.backends.gpu.kernels.common import Pointer
from forerun.train.kernels.attention import (
    add_keys,
    attend_with_totals,
    load_heads,
    start_softmax,
    store_heads,
)
from forerun.train.kernels.common import dense_rows, new_rows, padded
from forerun.train.layers import Shared


@triton.jit
def _attend(
    queries: Pointer,
    keys: Pointer,
    values: Pointer,
    positions: Pointer,
    sinks: Pointer,
    log_totals: Pointer,
    out: Pointer,
    rows: int,
    stride: int,
    scale: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    LENGTH: tl.constexpr,
    WINDOW: tl.constexpr,
    GROUP_PADDED: tl.constexpr,
    PADDED: tl.constexpr,
    CELLS: tl.constexpr,
    SOFTCAP: tl.constexpr,
) -> None:
    """A program has one K/V head of one row. That head's query heads are the rows of its tile.

    Given `[heads, rows]` `log_totals`, it goes on from the result that `out` holds for other keys.
    """
    row, kv_head = tl.program_id(0).to(tl.int64) // KV_HEADS, tl.program_id(0) % KV_HEADS
    member, stop = tl.arange(0, GROUP_PADDED), tl.load(positions + row).to(tl.int32) + 1
    heads, real, own = kv_head * GROUP + member, member < GROUP, (row * LENGTH * KV_HEADS + kv_head) * DIM
    q = load_heads(queries + row * stride, heads, real, DIM, DIM, PADDED)
    result = out + row * KV_HEADS * GROUP * DIM
    if log_totals is None:
        peak, total = start_softmax(sinks, heads, real)
        mixed = tl.zeros((GROUP_PADDED, PADDED), tl.float32)
    else:
        peak, total = start_softmax(log_totals + row, heads * rows, real)
        mixed = load_heads(result, heads, real, DIM, DIM, PADDED).to(tl.float32)
    for start in range(tl.maximum(stop - WINDOW, 0), stop, CELLS):
        cell = start + tl.arange(0, CELLS)
        k = load_heads(keys + own, cell, cell < stop, KV_HEADS * DIM, DIM, PADDED)
        v = load_heads(values + own, cell, cell < stop, KV_HEADS * DIM, DIM, PADDED)
        peak, total, mixed = add_keys(peak, total, mixed, q, k, v, cell[None, :] < stop, scale, SOFTCAP)
    store_heads(result, mixed / total[:, None], heads, real, DIM, DIM)


def attend_newest(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    scale: float,
    window: int,
    sinks: Tensor | None,
    softcap: float,
    shared: Shared | None = None,
) -> Tensor:
    rows, length, kv_heads, dim = keys.shape
    queries, group = dense_rows(queries.to(keys.dtype)), queries.shape[1] // kv_heads
    if shared:  # many rows read these keys together
        out, log_totals = attend_with_totals(queries, *shared, scale, sinks, softcap)
    else:
        out, log_totals = new_rows(queries, rows, kv_heads * group * dim), None
    cells = max(16, min(64, 4096 // padded(dim)))  # wide heads take fewer, to fit in shared memory
    sizes = kv_heads, group, dim, length, window or length, padded(group, 16), padded(dim, 16), cells
    arguments = (
        queries,
        keys,
        values,
        positions.contiguous(),
        sinks,
        log_totals,
        out,
        rows,
        queries.stride(0),
        scale,
        *sizes,
        softcap,
    )
    _attend[(rows * kv_heads,)](*arguments, num_warps=2, num_stages=3)
    return out


@triton.jit
def _draw(
    logits: Pointer,
    temperatures: Pointer,
    seeds: Pointer,
    out: Pointer,
    log_min_p: float,
    VOCABULARY: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    own, temperature, seed = logits + row * VOCABULARY, tl.load(temperatures + row), tl.load(seeds + row)
    best = tl.full((COLUMNS,), float("-inf"), tl.float32)
    for start in range(0, VOCABULARY, COLUMNS):
        best = tl.maximum(best, tl.load(own + start + column, start + column < VOCABULARY, float("-inf")))
    floor = tl.max(best) + log_min_p * temperature

    best, tokens = tl.full((COLUMNS,), float("-inf"), tl.float32), tl.zeros((COLUMNS,), tl.int32)
    for start in range(0, VOCABULARY, COLUMNS):
        token = start + column
        values = tl.load(own + token, token < VOCABULARY, float("-inf"))
        if tl.max(values) >= floor:  # most tiles have no likely token, and need no noise
            gumbel = -tl.log(-tl.log(tl.minimum(tl.maximum(tl.rand(seed, token), 1e-10), 1 - 1e-6)))
            values = tl.where(values >= floor, values + temperature * gumbel, float("-inf"))
            best, tokens = tl.maximum(best, values), tl.where(values > best, token, tokens)
    tl.store(out + row, tl.min(tl.where(best < tl.max(best), VOCABULARY - 1, tokens)))


def draw(logits: Tensor, temperatures: Tensor, log_min_p: float) -> Tensor:
    (rows, vocabulary), out = logits.shape, logits.new_empty(len(logits), dtype=torch.int64)
    seeds, columns = torch.randint_like(out, 2**62), min(padded(vocabulary), 4096)
    _draw[(rows,)](logits.contiguous(), temperatures, seeds, out, log_min_p, vocabulary, columns, num_warps=8)
    return out
