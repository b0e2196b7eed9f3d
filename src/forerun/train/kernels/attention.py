"""Attention over spans of keys, and its gradients. A tile of queries visits only the keys that it may see.

Queries are `[rows, heads, DIM]`, keys and values `[keys, kv heads, DIM]`, and spans `[SPANS, 2, rows]`.
No score is stored: the backward pass computes them again, from each query's log of its sum of weights.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from forerun.backends.gpu.kernels.common import Pointer, Tile, tanh
from forerun.train import layers
from forerun.train.kernels.common import dense_rows, new_rows, padded, tiles

FAR_BELOW = tl.constexpr(-1e30)
"""A peak that any score beats, and that unlike minus infinity can be subtracted from itself."""
NO_KEY = tl.constexpr(layers.NO_KEY)


@triton.jit
def load_heads(
    at: Pointer, rows: Tile, real: Tile, stride: int, DIM: tl.constexpr, PADDED: tl.constexpr
) -> Tile:
    """`[rows, PADDED]`, of the head that starts at `at`."""
    column = tl.arange(0, PADDED)[None, :]
    return tl.load(at + rows.to(tl.int64)[:, None] * stride + column, real[:, None] & (column < DIM), 0.0)


@triton.jit
def store_heads(at: Pointer, heads: Tile, rows: Tile, real: Tile, stride: int, DIM: tl.constexpr) -> None:
    column = tl.arange(0, heads.shape[1])[None, :]
    tl.store(at + rows.to(tl.int64)[:, None] * stride + column, heads, real[:, None] & (column < DIM))


@triton.jit
def start_softmax(sinks: Pointer, heads: Tile, real: Tile) -> tuple[Tile, Tile]:
    """Each query's peak and sum of weights before any key."""
    if sinks is None:
        peak, total = tl.full(heads.shape, FAR_BELOW, tl.float32), tl.zeros(heads.shape, tl.float32)
    else:
        peak, total = tl.load(sinks + heads, real, 0.0), tl.full(heads.shape, 1.0, tl.float32)
    return peak, total


@triton.jit
def add_keys(
    peak: Tile,
    total: Tile,
    mixed: Tile,
    q: Tile,
    k: Tile,
    v: Tile,
    seen: Tile,
    scale: float,
    SOFTCAP: tl.constexpr,
) -> tuple[Tile, Tile, Tile]:
    """One step of a running softmax."""
    scores = tl.dot(q, tl.trans(k)) * scale
    if SOFTCAP > 0:
        scores = SOFTCAP * tanh(scores / SOFTCAP)
    scores = tl.where(seen, scores, float("-inf"))
    higher = tl.maximum(peak, tl.max(scores, 1))
    weights, shrink = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
    return (
        higher,
        total * shrink + tl.sum(weights, 1),
        tl.dot(weights.to(v.dtype), v, mixed * shrink[:, None]),
    )


@triton.jit
def _span(spans: Pointer, span: int, row: Tile, rows: int) -> tuple[Tile, Tile]:
    first = tl.load(spans + 2 * span * rows + row, row < rows, NO_KEY)
    return first, tl.load(spans + (2 * span + 1) * rows + row, row < rows, 0)


@triton.jit
def _forward(
    queries: Pointer,
    keys: Pointer,
    values: Pointer,
    spans: Pointer,
    sinks: Pointer,
    out: Pointer,
    log_totals: Pointer,
    query_stride: int,
    key_stride: int,
    value_stride: int,
    rows: int,
    scale: float,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    SPANS: tl.constexpr,
    TILE: tl.constexpr,
    SOFTCAP: tl.constexpr,
) -> None:
    """The grid is (tiles of queries times heads), so that the heads that share keys run together."""
    head, row = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS * TILE + tl.arange(0, TILE)
    q = load_heads(queries + head * DIM, row, row < rows, query_stride, DIM, PADDED)
    peak, total = start_softmax(sinks, head + 0 * row, row < rows)
    mixed = tl.zeros((TILE, PADDED), tl.float32)
    for span in tl.static_range(SPANS):
        first, stop = _span(spans, span, row, rows)
        last = tl.max(stop)
        for start in range(tl.min(first), last, TILE):
            key = start + tl.arange(0, TILE)
            k = load_heads(keys + head // GROUP * DIM, key, key < last, key_stride, DIM, PADDED)
            v = load_heads(values + head // GROUP * DIM, key, key < last, value_stride, DIM, PADDED)
            seen = (key[None, :] >= first[:, None]) & (key[None, :] < stop[:, None])
            peak, total, mixed = add_keys(peak, total, mixed, q, k, v, seen, scale, SOFTCAP)
    total = tl.where(total > 0, total, 1.0)  # a query may see no key
    store_heads(out + head * DIM, mixed / total[:, None], row, row < rows, HEADS * DIM, DIM)
    tl.store(log_totals + head * rows + row, peak + tl.log(total), row < rows)


@triton.jit
def _backward_queries(
    queries: Pointer,
    keys: Pointer,
    values: Pointer,
    spans: Pointer,
    out: Pointer,
    d_out: Pointer,
    log_totals: Pointer,
    means: Pointer,
    d_queries: Pointer,
    rows: int,
    scale: float,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    SPANS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """It also writes `means`: for each query, the weighted mean of its weights' gradients."""
    head, row = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS * TILE + tl.arange(0, TILE)
    q = load_heads(queries + head * DIM, row, row < rows, HEADS * DIM, DIM, PADDED)
    given = load_heads(d_out + head * DIM, row, row < rows, HEADS * DIM, DIM, PADDED)
    result = load_heads(out + head * DIM, row, row < rows, HEADS * DIM, DIM, PADDED)
    mean = tl.sum(given.to(tl.float32) * result.to(tl.float32), 1)
    tl.store(means + head * rows + row, mean, row < rows)
    log_total = tl.load(log_totals + head * rows + row, row < rows, 0.0)
    d_q = tl.zeros((TILE, PADDED), tl.float32)
    for span in tl.static_range(SPANS):
        first, stop = _span(spans, span, row, rows)
        last = tl.max(stop)
        for start in range(tl.min(first), last, TILE):
            key = start + tl.arange(0, TILE)
            k = load_heads(keys + head // GROUP * DIM, key, key < last, HEADS // GROUP * DIM, DIM, PADDED)
            v = load_heads(values + head // GROUP * DIM, key, key < last, HEADS // GROUP * DIM, DIM, PADDED)
            seen = (key[None, :] >= first[:, None]) & (key[None, :] < stop[:, None])
            weights = tl.exp(
                tl.where(seen, tl.dot(q, tl.trans(k)) * scale - log_total[:, None], float("-inf"))
            )
            d_scores = weights * (tl.dot(given, tl.trans(v)) - mean[:, None])
            d_q = tl.dot(d_scores.to(k.dtype), k, d_q)
    store_heads(d_queries + head * DIM, d_q * scale, row, row < rows, HEADS * DIM, DIM)


@triton.jit
def _backward_keys(
    queries: Pointer,
    keys: Pointer,
    values: Pointer,
    spans: Pointer,
    viewers: Pointer,
    d_out: Pointer,
    log_totals: Pointer,
    means: Pointer,
    d_keys: Pointer,
    d_values: Pointer,
    count: int,
    rows: int,
    scale: float,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
    SPANS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`viewers` is `[tiles of keys, SPANS, 2]`: the first tile of queries to see one, and their count.

    Each query head has a program and gradients of its own, since all queries may see an opening's keys.
    """
    KV_HEADS: tl.constexpr = HEADS // GROUP
    head, tile = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS
    kv_head, key = head // GROUP, tile * TILE + tl.arange(0, TILE)
    k = load_heads(keys + kv_head * DIM, key, key < count, KV_HEADS * DIM, DIM, PADDED)
    v = load_heads(values + kv_head * DIM, key, key < count, KV_HEADS * DIM, DIM, PADDED)
    d_k, d_v = tl.zeros((TILE, PADDED), tl.float32), tl.zeros((TILE, PADDED), tl.float32)
    for span in tl.static_range(SPANS):
        first_viewer = tl.load(viewers + (tile * SPANS + span) * 2)
        for visit in range(tl.load(viewers + (tile * SPANS + span) * 2 + 1)):
            row = (first_viewer + visit) * TILE + tl.arange(0, TILE)
            first, stop = _span(spans, span, row, rows)
            q = load_heads(queries + head * DIM, row, row < rows, HEADS * DIM, DIM, PADDED)
            given = load_heads(d_out + head * DIM, row, row < rows, HEADS * DIM, DIM, PADDED)
            log_total = tl.load(log_totals + head * rows + row, row < rows, 0.0)
            mean = tl.load(means + head * rows + row, row < rows, 0.0)
            # These tiles are [keys, queries].
            seen = (key[:, None] >= first[None, :]) & (key[:, None] < stop[None, :])
            weights = tl.exp(
                tl.where(seen, tl.dot(k, tl.trans(q)) * scale - log_total[None, :], float("-inf"))
            )
            d_v = tl.dot(weights.to(q.dtype), given, d_v)
            d_scores = weights * (tl.dot(v, tl.trans(given)) - mean[None, :])
            d_k = tl.dot(d_scores.to(q.dtype), q, d_k)
    store_heads(d_keys + head * DIM, d_k * scale, key, key < count, HEADS * DIM, DIM)
    store_heads(d_values + head * DIM, d_v, key, key < count, HEADS * DIM, DIM)


def _viewers(spans: Tensor, keys: int, tile: int) -> Tensor:
    by_tile = pad(spans.float(), (0, -spans.shape[2] % tile), "replicate").unflatten(2, (-1, tile))
    edges = torch.arange(0, keys, tile, device=spans.device)[:, None, None]
    touched = (edges + tile > by_tile[:, 0].amin(2)) & (edges < by_tile[:, 1].amax(2))
    numbers = torch.arange(by_tile.shape[2], dtype=torch.int32, device=spans.device)
    first, last = (
        torch.where(touched, numbers, len(numbers)).amin(2),
        torch.where(touched, numbers, -1).amax(2),
    )
    return torch.stack([first, (last + 1 - first).clamp(min=0)], 2)


def _sizes(q: Tensor, k: Tensor, spans: Tensor, scale: float) -> tuple[Any, ...]:
    rows, heads, dim = q.shape
    tile = min(64, 8192 // padded(dim))  # wide heads get fewer rows, so that their sums fit the registers
    return rows, scale, heads, heads // k.shape[1], dim, padded(dim, 16), len(spans), tile


def attend_with_totals(
    q: Tensor, k: Tensor, v: Tensor, spans: Tensor, scale: float, sinks: Tensor | None, softcap: float
) -> tuple[Tensor, Tensor]:
    """The result, and `[heads, rows]` logs of the sums of weights, from which a softmax can go on."""
    (rows, heads, dim), sizes = q.shape, _sizes(q, k, spans, scale)
    out, log_totals = new_rows(q, rows, heads * dim), q.new_empty(heads, rows, dtype=torch.float32)
    arguments = q, k, v, spans, sinks, out, log_totals, q.stride(0), k.stride(0), v.stride(0)
    _forward[(tiles(rows, sizes[-1]) * heads,)](*arguments, *sizes, softcap, num_stages=2)
    return out, log_totals


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, q: Tensor, k: Tensor, v: Tensor, spans: Tensor, scale: float, sinks: Any, softcap: float
    ) -> Tensor:
        out, log_totals = attend_with_totals(q, k, v, spans, scale, sinks, softcap)
        context.sizes, context.is_plain = _sizes(q, k, spans, scale), sinks is None and not softcap
        context.save_for_backward(q, k, v, spans, out, log_totals)
        return out

    @staticmethod
    def backward(context: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        assert context.is_plain, "no drafter that is trained has sinks or a cap"
        q, k, v, spans, out, log_totals = (each.contiguous() for each in context.saved_tensors)
        d_q, means = map(torch.empty_like, (q, log_totals))
        d_k, d_v = k.new_empty(2, len(k), k.shape[1], q.shape[1] // k.shape[1], k.shape[2])
        shared, tile = (d_out.contiguous(), log_totals, means), context.sizes[-1]
        _backward_queries[(tiles(len(q), tile) * q.shape[1],)](
            q, k, v, spans, out, *shared, d_q, *context.sizes, num_stages=2
        )
        _backward_keys[(tiles(len(k), tile) * q.shape[1],)](
            q,
            k,
            v,
            spans,
            _viewers(spans, len(k), tile),
            *shared,
            d_k,
            d_v,
            len(k),
            *context.sizes,
            num_stages=2,
        )
        return d_q, d_k.sum(2), d_v.sum(2), None, None, None, None


def attend_spans(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    spans: Tensor,
    scale: float,
    sinks: Tensor | None = None,
    softcap: float = 0,
) -> Any:
    q, k, v = (dense_rows(each.to(values.dtype)) for each in (queries, keys, values))
    return _Attention.apply(q, k, v, spans.contiguous(), scale, sinks, softcap)
