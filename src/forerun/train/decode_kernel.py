"""Attention for one new token a conversation, in Triton. It reads only the cells in use, once a K/V head."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit  # type: ignore[untyped-decorator]
def _kernel(  # type: ignore[no-untyped-def]
    queries,
    keys,
    values,
    positions,
    out,
    scale,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    LENGTH: tl.constexpr,
    WINDOW: tl.constexpr,
    GROUP_PADDED: tl.constexpr,
    DIM_PADDED: tl.constexpr,
    CELLS: tl.constexpr,
) -> None:
    head = tl.program_id(0).to(tl.int64)  # counts the K/V heads of all conversations
    stop = tl.load(positions + head // HEADS).to(tl.int32) + 1
    member, column = tl.arange(0, GROUP_PADDED)[:, None], tl.arange(0, DIM_PADDED)[None, :]
    place, real = (head * GROUP + member) * DIM + column, (member < GROUP) & (column < DIM)
    q = tl.load(queries + place, real, 0.0)

    peak = tl.full([GROUP_PADDED], float("-inf"), tl.float32)
    total = tl.zeros([GROUP_PADDED], tl.float32)
    mixed = tl.zeros([GROUP_PADDED, DIM_PADDED], tl.float32)
    for start in range(tl.maximum(stop - WINDOW, 0), stop, CELLS):
        cell = start + tl.arange(0, CELLS)
        stored, used = (head * LENGTH + cell[:, None]) * DIM + column, (cell[:, None] < stop) & (column < DIM)
        k, v = tl.load(keys + stored, used, 0.0), tl.load(values + stored, used, 0.0)
        scores = tl.where(cell[None, :] < stop, tl.dot(q, tl.trans(k)) * scale, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        total = total * shrink + tl.sum(weights, 1)
        mixed = mixed * shrink[:, None] + tl.dot(weights.to(v.dtype), v)
        peak = higher
    tl.store(out + place, (mixed / total[:, None]).to(q.dtype), real)


def attend_newest(queries: Tensor, keys: Tensor, values: Tensor, positions: Tensor, window: int) -> Tensor:
    """`[rows, heads, dim]` over contiguous `[rows, kv_heads, length, dim]`, up to each row's position."""
    rows, heads, length, dim = keys.shape
    group = queries.shape[1] // heads
    queries = queries.contiguous()
    out = queries.new_empty(rows, heads * group * dim)
    padded = [max(16, triton.next_power_of_2(size)) for size in (group, dim)]  # tl.dot's least size
    cells = max(16, min(64, 4096 // padded[1]))  # wide heads take fewer, to fit in shared memory
    _kernel[(rows * heads,)](
        queries, keys, values, positions, out, dim**-0.5, heads, group, dim, length, window, *padded, cells,
        num_warps=2, num_stages=2,
    )  # fmt: skip
    return out
