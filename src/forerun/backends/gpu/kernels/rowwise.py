"""Row-wise ops, as expression trees that the compiler flattens, and the one kernel that writes them out."""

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
    log1p,
    silu,
)
from forerun.backends.gpu.kernels.products import MAX_SEGMENTS
from forerun.backends.gpu.kernels.unpack import BLOCK, LANES, Slab, weights_at
from forerun.core import batch

PAGE = tl.constexpr(batch.PAGE)
RUN_FIELDS = tl.constexpr(len(batch.Run._fields))


class Map(NamedTuple):
    x: Any
    kind: Fixed
    """sigmoid or tanh"""


class Pair(NamedTuple):
    x: Any
    y: Any
    kind: Fixed
    """add, multiply, swiglu or decay"""


class Keep(NamedTuple):
    """Also writes `x` to memory, for later readers."""

    x: Any
    copy: Read
    kind: Fixed = tl.constexpr("keep")


class Norm(NamedTuple):
    """Needs a tile with one group a line."""

    x: Any
    weight: Pointer
    eps: Fixed
    group: Fixed
    kind: Fixed = tl.constexpr("norm")


class Rope(NamedTuple):
    x: Any
    turns: Read
    head_dim: Fixed
    pairs: Fixed
    kind: Fixed = tl.constexpr("rope")


class Take(NamedTuple):
    x: Any
    rows: Pointer
    kind: Fixed = tl.constexpr("take")


class Embed(NamedTuple):
    slab: Slab
    ids: Pointer
    kind: Fixed = tl.constexpr("embed")


class Cell(NamedTuple):
    """`page * PAGE + offset` of the row's K/V."""

    slots: Pointer
    cells: Pointer
    pages: Read
    kind: Fixed = tl.constexpr("cell")


class Entry(NamedTuple):
    """`log * depth + entry` for a draft row that its log has room for, else -1."""

    runs: Pointer
    length: Pointer
    room: Fixed
    """A power of two, no less than the number of runs."""
    depth: Fixed
    kind: Fixed = tl.constexpr("entry")


class Scatter(NamedTuple):
    """Row `i` goes to line `places[i] % lines` of item `places[i] // lines`, unless that is negative."""

    at: Pointer
    stride: int
    item_stride: int
    places: Pointer
    lines: Fixed
    kind: Fixed = tl.constexpr("scatter")


class Job(NamedTuple):
    """Each row is cut into `pieces` of `span` columns. A piece is `lines` groups, padded to `lanes`."""

    value: Any
    out: Any
    """A `Read`, a `Scatter` or a `products.Staged`."""
    length: Pointer
    width: Fixed
    span: Fixed
    group: Fixed
    lines: Fixed
    lanes: Fixed
    pieces: Fixed
    first: Fixed
    """The pieces of the jobs before it in the launch."""


@triton.jit
def evaluate(node: tl.tuple, row: Tile, columns: Tile, mask: Tile) -> Tile:
    """`columns` and `mask` are `[lines, lanes]`; `row` is a scalar or `[lines, 1]`."""
    if node.kind == "read":
        at = node.at + row * node.stride + columns
        value = tl.load(at, mask, 0)
        for part in tl.static_range(1, node.parts):
            value += tl.load(at + part * node.gap, mask, 0)
    elif node.kind == "take":
        value = evaluate(node.x, tl.load(node.rows + row), columns, mask)
    elif node.kind == "embed":
        value = weights_at(node.slab, tl.load(node.ids + row), columns, mask)
    elif node.kind == "cell":
        cell = tl.load(node.cells + row)
        page = tl.load(node.pages.at + tl.load(node.slots + row) * node.pages.stride + cell // PAGE)
        value = page * PAGE + cell % PAGE + columns
    elif node.kind == "entry":
        value = _entry(node, row) + columns
    else:
        value = _apply(node, evaluate(node.x, row, columns, mask), row, columns, mask)
    return value


@triton.jit
def _apply(node: tl.tuple, x: Tile, row: Tile, columns: Tile, mask: Tile) -> Tile:
    if node.kind == "keep":
        tl.store(node.copy.at + row * node.copy.stride + columns, x, mask)
        value = x
    elif node.kind == "sigmoid":
        value = 1.0 / (1.0 + tl.exp(-x))
    elif node.kind == "tanh":
        value = 1.0 - 2.0 / (1.0 + tl.exp(2.0 * x))
    elif node.kind == "norm":
        mean = tl.sum(tl.where(mask, x * x, 0.0), 1, keep_dims=True) / node.group
        value = x * tl.rsqrt(mean + node.eps) * tl.load(node.weight + columns % node.group, mask, 0)
    elif node.kind == "rope":
        within = columns % node.head_dim
        turned = within < 2 * node.pairs
        step = tl.where(within < node.pairs, node.pairs, tl.where(turned, -node.pairs, 0))
        partner = evaluate(node.x, row, columns + step, mask)
        turn = node.turns.at + row * node.turns.stride + within % node.pairs
        cosine, sine = tl.load(turn, mask & turned, 0), tl.load(turn + node.pairs, mask & turned, 0)
        value = tl.where(turned, x * cosine + partner * tl.where(step > 0, -sine, sine), x)
    else:
        y = evaluate(node.y, row, columns, mask)
        if node.kind == "add":
            value = x + y
        elif node.kind == "multiply":
            value = x * y
        elif node.kind == "swiglu":
            value = silu(x) * y
        else:
            tl.static_assert(node.kind == "decay")
            value = tl.exp(y * (tl.maximum(x, 0.0) + log1p(tl.exp(-tl.abs(x)))))
    return value


@triton.jit
def _entry(node: Entry, row: Tile) -> Tile:
    real = tl.arange(0, node.room) < tl.load(node.length)
    runs = node.runs + tl.arange(0, node.room) * RUN_FIELDS
    within, sure = row - tl.load(runs, real, 0), tl.load(runs + 2, real, 0)
    logged = (within >= sure) & (within < tl.minimum(tl.load(runs + 1, real, 0), sure + node.depth))
    return tl.max(tl.where(logged, tl.load(runs + 5, real, 0) * node.depth + within - sure, -1))


@triton.jit
def _stage(job: Job, value: Tile, row: Tile, start: Tile) -> None:
    """Scale the piece so that its largest value is just under 2 ** 15, and reorder each block."""
    SIZE: tl.constexpr = job.lines * job.lanes
    exponent = tl.maximum(tl.max(tl.abs(value).to(tl.int32, bitcast=True)) >> 23 & 255, 15)
    halves = (value * (268 - exponent << 23).to(tl.float32, bitcast=True)).to(tl.float16)
    halves = tl.permute(tl.reshape(halves, (SIZE // BLOCK, LANES, BLOCK // LANES)), (0, 2, 1))
    places, width = tl.arange(0, SIZE), job.out.blocks * BLOCK
    inside = (places < job.span) & (start + places < width)
    tl.store(job.out.halves + row * width + start + places, tl.reshape(halves, (SIZE,)), inside)
    segments = tl.arange(0, MAX_SEGMENTS)
    covered = segments * job.out.segment * BLOCK // job.span == start // job.span
    power = (exponent - 14 << 23).to(tl.float32, bitcast=True)
    tl.store(job.out.powers + row * MAX_SEGMENTS + segments, power, covered)


@triton.jit
def _run(job: Job, row: Tile, start: Tile) -> None:
    lanes = tl.arange(0, job.lanes)[None, :]
    offsets = tl.arange(0, job.lines)[:, None] * job.group + lanes
    columns = start + offsets
    mask = (lanes < job.group) & (offsets < job.span) & (columns < job.width)
    value = evaluate(job.value, row, columns, mask)
    if job.out.kind == "staged":
        _stage(job, tl.where(mask, value, 0.0), row, start)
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
            _run(jobs[index], row, own * jobs[index].span)
