"""The one kernel that writes row-wise expressions out, and the places that they may go to."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from forerun.backends.gpu.kernels.common import (
    Fixed,
    Pointer,
    Read,
    Tile,
    await_inputs,
    finite_half,
    prefetch,
)
from forerun.backends.gpu.kernels.planes import store_quantized
from forerun.backends.gpu.kernels.prefetch import fetch_lines
from forerun.backends.gpu.kernels.products import MAX_SEGMENTS, Staged
from forerun.backends.gpu.kernels.rings import remember
from forerun.backends.gpu.kernels.rowwise import evaluate
from forerun.backends.gpu.kernels.unpack import BLOCK, LANES, Slab

THIN_OUTPUTS = tl.constexpr(32)


class Thin(NamedTuple):
    """A product with few outputs, in F32. Each piece gives one part of the sums and of the row's squares."""

    sums: Read
    squares: Read
    slab: Slab
    weight: Pointer
    """A norm's. Its division by the squares is left to the reader."""
    kind: Fixed = tl.constexpr("thin")


class Weighted(NamedTuple):
    """A norm's weights are applied before staging. Its division is left to the product's reader."""

    staged: Staged
    squares: Read
    """Each piece gives one part."""
    weight: Pointer
    kind: Fixed = tl.constexpr("weighted")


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
    """A `schedule.Target`. Only a `Staged` has several folds."""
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
def scaled_halves(job: Job, value: Tile) -> tuple[Tile, Tile]:
    """In F16, scaled so that the largest is just under 2 ** 15; and the power of two that undoes this."""
    if job.value.kind == "half":  # it needs no scale, so its pieces need not be whole segments
        exponent = tl.full((), 141, tl.int32)
    else:
        exponent = tl.maximum(tl.max(tl.abs(value).to(tl.int32, bitcast=True)) >> 23 & 255, 15)
    halves = (value * (268 - exponent << 23).to(tl.float32, bitcast=True)).to(tl.float16)
    return halves, (exponent - 14 << 23).to(tl.float32, bitcast=True)


@triton.jit
def _stage(job: Job, out: Staged, value: Tile, row: Tile, start: Tile) -> None:
    halves, power = scaled_halves(job, value)
    places, width = tl.arange(0, job.lines * job.lanes), out.blocks * BLOCK
    inside = (places < job.span) & (start + places < width)
    tl.store(out.halves + row * width + start + places, _reordered(halves), inside)
    segments = tl.arange(0, MAX_SEGMENTS)
    covered = (segments * out.segment * BLOCK // job.span == start // job.span) | (
        job.pieces == job.folds or job.value.kind == "half"
    )
    tl.store(out.powers + row * MAX_SEGMENTS + segments, power, covered)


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
def piece_of(job: Job, piece: Tile) -> tuple[Tile, ...]:
    """Its fold, its first column within that, all its columns, and which of them exist."""
    fold, start = 0, piece * job.span
    if job.folds > 1:
        fold, start = piece // (job.pieces // job.folds), piece % (job.pieces // job.folds) * job.span
    lanes = tl.arange(0, job.lanes)[None, :]
    offsets = tl.arange(0, job.lines)[:, None] * job.group + lanes
    columns = start + offsets
    return fold, start, columns, (lanes < job.group) & (offsets < job.span) & (columns < job.width)


@triton.jit
def _run(job: Job, row: Tile, piece: Tile) -> None:
    fold, start, columns, mask = piece_of(job, piece)
    if job.out.kind == "quantized" or job.out.kind == "scatter":
        place = tl.load(job.out.places + row)  # here, since no load moves ahead of the value's barriers
    value = evaluate(job.value, row, columns + fold * job.pitch, mask)
    if job.out.kind == "staged":
        _stage(job, job.out, tl.where(mask, value, 0.0), row * job.folds + fold, start)
    elif job.out.kind == "weighted":
        value = tl.where(mask, value, 0.0)
        _stage(job, job.out.staged, value * tl.load(job.out.weight + columns, mask, 0), row, start)
        tl.store(job.out.squares.at + row * job.out.squares.stride + piece, tl.sum(value * value))
    elif job.out.kind == "thin":
        _multiply_thin(job, tl.where(mask, value, 0.0), row, start)
    elif job.out.kind == "quantized":
        store_quantized(job.out, value, place, start, job.group)
    elif job.out.kind == "ring":
        remember(job.out, value, row, columns, mask)
    else:
        if job.out.kind == "scatter":
            mask &= place >= 0
            item = (place // job.out.lines).to(tl.int64)
            line = job.out.at + item * job.out.item_stride + place % job.out.lines * job.out.stride
        else:
            line = job.out.at + row * job.out.stride
        if job.out.at.dtype.element_ty == tl.float16:
            value = finite_half(value)
        tl.store(line + columns, value, mask)


@triton.jit
def _fetch_weights(job: Job, row: Tile, piece: Tile, CHAINED: tl.constexpr) -> None:
    """The weights that stream through L2 will have pushed these out since the last step."""
    wanted, start = (row == 0) & (piece >= 0) & (piece < job.pieces), piece * job.span
    if job.out.kind == "thin" or job.out.kind == "weighted":
        columns = start + tl.arange(0, job.lanes // 8) * 8
        prefetch(
            job.out.weight + columns, wanted & (columns < tl.minimum(start + job.span, job.width)), CHAINED
        )
        if CHAINED and job.out.kind == "thin":
            for block in tl.static_range(job.span // BLOCK):
                line = tl.cast((start // BLOCK + block) * job.out.slab.rows, tl.int64)
                fetch_lines(job.out.slab, line, wanted & (start + block * BLOCK < job.width), THIN_OUTPUTS)


@triton.jit
def run_piece(jobs: tl.tuple, row: Tile, piece: Tile, JOBS: tl.constexpr, CHAINED: tl.constexpr) -> None:
    count = 0
    for index in tl.static_range(JOBS):
        count = tl.where(piece >= jobs[index].first, tl.load(jobs[index].length), count)
        _fetch_weights(jobs[index], row, piece - jobs[index].first, CHAINED)
    await_inputs(CHAINED)
    for index in tl.static_range(JOBS):
        own = piece - jobs[index].first
        if (own >= 0) & (own < jobs[index].pieces) & (row < count):
            _run(jobs[index], row, own)


@triton.jit
def run_jobs(jobs: tl.tuple, JOBS: tl.constexpr, CHAINED: tl.constexpr) -> None:
    """The grid is (rows, the pieces of all jobs). No job may read what another writes."""
    run_piece(jobs, tl.program_id(0), tl.program_id(1), JOBS, CHAINED)
