"""Rings of a sequence's latest rows: taking rows in, finding them again, and pooling a group of them."""

from typing import NamedTuple

import triton
import triton.language as tl

from forerun.backends.gpu.kernels.common import Fixed, Pointer, Read, Tile, address, finite_half, softmax

COPIED_PLACES = tl.constexpr(8)


class RingRows(NamedTuple):
    """A `Ring`, as a step's rows see it. As a job's target, it takes them in."""

    at: Pointer
    """`[states, size, stride]`"""
    stride: int
    state_stride: int
    runs: Read
    """Each row's `batch.Run`."""
    cells: Pointer
    span: Fixed
    size: Fixed
    kind: Fixed = tl.constexpr("ring")


class Pool(NamedTuple):
    """`Ops.pool`, as an expression's leaf. Needs a tile of one line."""

    own: Read
    """The step's rows."""
    ring: RingRows
    width: Fixed
    ratio: Fixed
    room: Fixed
    """A power of two that covers the span."""
    kind: Fixed = tl.constexpr("pool")


@triton.jit
def run_of(runs: Read, row: Tile) -> tuple[Tile, ...]:
    """From a stored `OwnRun`: `first`, `rows`, `sure`, `source` and `target`."""
    at = runs.at + row * runs.stride
    return (
        tl.load(at),
        tl.load(at + 1),
        tl.load(at + 2),
        tl.load(at + 3).to(tl.int64),
        tl.load(at + 4).to(tl.int64),
    )


@triton.jit
def remember(ring: RingRows, value: Tile, row: Tile, columns: Tile, mask: Tile) -> None:
    """The first row of a run also copies, from its source state, the places that no row fills."""
    first, rows, sure, source, target = run_of(ring.runs, row)
    cell, taken = tl.load(ring.cells + row), tl.minimum(rows, sure + ring.size - ring.span)
    state = ring.at + target * ring.state_stride + columns
    if ring.at.dtype.element_ty == tl.float16:
        value = finite_half(value)
    if (row - first < taken) & (row - first >= taken - ring.size):
        tl.store(state + cell % ring.size * ring.stride, value, mask)
    if (row == first) & (source >= 0) & (source != target):
        for start in range(taken, ring.size, COPIED_PLACES):
            later = start + tl.arange(0, COPIED_PLACES)[:, None]
            places, copied = (cell + later) % ring.size * ring.stride, mask & (later < ring.size)
            old = tl.load(ring.at + source * ring.state_stride + columns + places, copied)
            tl.store(state + places, old, copied)


@triton.jit
def span_addresses(ring: RingRows, own: Read, row: Tile, index: Tile) -> tuple[Tile, Tile]:
    """Of these places of the row's span, in the step's `own` rows or the ring; and which exist."""
    first, _, _, source, _ = run_of(ring.runs, row)
    back = ring.span - 1 - index
    cells = tl.load(ring.cells + row) - back
    old = address(ring.at, tl.maximum(source, 0) * ring.state_stride + cells % ring.size * ring.stride)
    return tl.where(row - back >= first, address(own.at, (row - back) * own.stride), old), (back >= 0) & (
        cells >= 0
    )


@triton.jit
def pooled(node: Pool, row: Tile, columns: Tile, mask: Tile) -> Tile:
    value = tl.zeros(columns.shape, tl.float32)
    if (tl.load(node.ring.cells + row) + 1) % node.ratio == 0:
        index = tl.arange(0, node.room)[:, None]
        addresses, exist = span_addresses(node.ring, node.own, row, index)
        at, real = addresses.to(node.own.at.dtype) + index // node.ratio * node.width + columns, exist & mask
        weights = softmax(tl.load(at + node.ring.span // node.ratio * node.width, real, 0), real, 0)
        value = tl.sum(weights * tl.load(at, real, 0), 0, keep_dims=True)
    return value
