"""The one kernel that writes row-wise expressions out, and the places that they may go to."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from forerun.backends.gpu.kernels.common import Fixed, Pointer, Read, Tile, await_inputs, finite_half
from forerun.backends.gpu.kernels.planes import store_quantized
from forerun.backends.gpu.kernels.products import MAX_SEGMENTS
from forerun.backends.gpu.kernels.rowwise import evaluate, run_of
from forerun.backends.gpu.kernels.unpack import BLOCK, LANES, Slab

THIN_OUTPUTS = tl.constexpr(32)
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


class Thin(NamedTuple):
    """A product with few outputs, in F32. Each piece gives one part of the sums and of the row's squares."""

    sums: Read
    squares: Read
    slab: Slab
    weight: Pointer
    """A norm's. Its division by the squares is left to the reader."""
    kind: Fixed = tl.constexpr("thin")


class Scatter(NamedTuple):
    """Row `i` goes to line `places[i] % lines` of item `places[i] // lines`, unless that is negative."""

    at: Pointer
    stride: int
    item_stride: int
    places: Pointer
    lines: Fixed
    kind: Fixed = tl.constexpr("scatter")


class Job(NamedTuple):
    """Each row is `folds` runs of `width` columns, `pitch` apart, and all are cut into `pieces` of `span`.

    A piece is `lines` groups, padded to `lanes`.
    """

    value: Any
    out: Any
    """A `Read`, `Scatter`, `Quantized`, `RingRows`, `Thin` or `Staged`. Only the last has several folds."""
    length: Pointer
    width: Fixed
    folds: Fixed
    pitch: Fixed
    span: Fixed
    group: Fixed
    lines: Fixed
    lanes: Fixed
    pieces: Fixed
    first: Fixed
    """The pieces of the jobs before it in the launch."""


@triton.jit
def _reordered(value: Tile) -> Tile:
    """Flat, with each block in the weights' order."""
    SIZE: tl.constexpr = value.shape[0] * value.shape[1]
    by_lane = tl.reshape(value, (SIZE // BLOCK, LANES, BLOCK // LANES))
    return tl.reshape(tl.permute(by_lane, (0, 2, 1)), (SIZE,))


@triton.jit
def _stage(job: Job, value: Tile, row: Tile, start: Tile) -> None:
    """Scale the piece so that its largest value is just under 2 ** 15, and reorder each block."""
    SIZE: tl.constexpr = job.lines * job.lanes
    if job.value.kind == "half":  # it needs no scale, so its pieces need not be whole segments
        exponent = tl.full((), 141, tl.int32)
    else:
        exponent = tl.maximum(tl.max(tl.abs(value).to(tl.int32, bitcast=True)) >> 23 & 255, 15)
    halves = (value * (268 - exponent << 23).to(tl.float32, bitcast=True)).to(tl.float16)
    places, width = tl.arange(0, SIZE), job.out.blocks * BLOCK
    inside = (places < job.span) & (start + places < width)
    tl.store(job.out.halves + row * width + start + places, _reordered(halves), inside)
    segments = tl.arange(0, MAX_SEGMENTS)
    covered = (segments * job.out.segment * BLOCK // job.span == start // job.span) | (
        job.pieces == job.folds or job.value.kind == "half"
    )
    power = (exponent - 14 << 23).to(tl.float32, bitcast=True)
    tl.store(job.out.powers + row * MAX_SEGMENTS + segments, power, covered)


@triton.jit
def _multiply_thin(job: Job, value: Tile, row: Tile, start: Tile) -> None:
    piece, places, outputs = start // job.span, start + tl.arange(0, job.span), tl.arange(0, THIN_OUTPUTS)
    columns = places[None, :]
    weighted = value * tl.load(job.out.weight + columns, columns < job.width, 0)
    lines = columns // BLOCK * job.out.slab.rows + outputs[:, None]
    halves = job.out.slab.low.to(tl.pointer_type(tl.float16))
    weights = tl.load(halves + lines * BLOCK + columns % BLOCK, columns // BLOCK * BLOCK < job.width, 0)
    sums = tl.sum(weights.to(tl.float32) * _reordered(weighted)[None, :], 1)
    tl.store(job.out.sums.at + row * job.out.sums.stride + piece * job.out.sums.gap + outputs, sums)
    tl.store(job.out.squares.at + row * job.out.squares.stride + piece, tl.sum(value * value))


@triton.jit
def _remember(ring: RingRows, value: Tile, row: Tile, columns: Tile, mask: Tile) -> None:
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
def _run(job: Job, row: Tile, piece: Tile) -> None:
    fold, start = 0, piece * job.span
    if job.folds > 1:
        fold, start = piece // (job.pieces // job.folds), piece % (job.pieces // job.folds) * job.span
    lanes = tl.arange(0, job.lanes)[None, :]
    offsets = tl.arange(0, job.lines)[:, None] * job.group + lanes
    columns = start + offsets
    mask = (lanes < job.group) & (offsets < job.span) & (columns < job.width)
    value = evaluate(job.value, row, columns + fold * job.pitch, mask)
    if job.out.kind == "staged":
        _stage(job, tl.where(mask, value, 0.0), row * job.folds + fold, start)
    elif job.out.kind == "thin":
        _multiply_thin(job, tl.where(mask, value, 0.0), row, start)
    elif job.out.kind == "quantized":
        store_quantized(job.out, value, row, tl.where(mask, columns, -1))
    elif job.out.kind == "ring":
        _remember(job.out, value, row, columns, mask)
    else:
        if job.out.kind == "scatter":
            place = tl.load(job.out.places + row)
            mask &= place >= 0
            item = (place // job.out.lines).to(tl.int64)
            line = job.out.at + item * job.out.item_stride + place % job.out.lines * job.out.stride
        else:
            line = job.out.at + row * job.out.stride
        if job.out.at.dtype.element_ty == tl.float16:
            value = finite_half(value)
        tl.store(line + columns, value, mask)


@triton.jit
def run_jobs(jobs: tl.tuple, JOBS: tl.constexpr, CHAINED: tl.constexpr) -> None:
    """The grid is (rows, the pieces of all jobs). No job may read what another writes."""
    row, piece = tl.program_id(0), tl.program_id(1)
    count = 0
    for index in tl.static_range(JOBS):
        count = tl.where(piece >= jobs[index].first, tl.load(jobs[index].length), count)
    await_inputs(CHAINED)
    for index in tl.static_range(JOBS):
        own = piece - jobs[index].first
        if (own >= 0) & (own < jobs[index].pieces) & (row < count):
            _run(jobs[index], row, own)
