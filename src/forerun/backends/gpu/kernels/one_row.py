"""Small products of a single row, in the same launch as the jobs that would have staged their input.

A program takes its weights into registers before the wait. It then stages its own segment of the row, as the
job would have, and so gives the same bits as `products.product` does.
"""

# mypy: disable-error-code="assignment, misc"
# (a tuple grows in an unrolled loop, and Triton takes no annotation for it)

from typing import Any, NamedTuple

import triton
import triton.language as tl

from forerun.backends.gpu.kernels.common import Fixed, Pointer, Read, Tile, await_inputs
from forerun.backends.gpu.kernels.jobs import Job, piece_of, run_piece, scaled_halves
from forerun.backends.gpu.kernels.prefetch import fetch_lines
from forerun.backends.gpu.kernels.products import Loop, Staged, multiply_slabs
from forerun.backends.gpu.kernels.rowwise import evaluate
from forerun.backends.gpu.kernels.unpack import BLOCK, LANES, Slab, inverse_gain, whole_lines

OUTPUTS = tl.constexpr(64)
WAIT = tl.constexpr(
    """{ .reg .pred again; waiting: griddepcontrol.wait; griddepcontrol.launch_dependents;
    mov.u32 $0, %nctaid.z; setp.gt.u32 again, $0, 1; @again bra.uni waiting; }"""
)
RUN = tl.constexpr(4)
WIDTH = tl.constexpr(16)
"""The columns of a tensor core's right operand. They hold the segment's blocks, each several times."""


class RowProduct(NamedTuple):
    """Its programs are (pieces of the job, tiles of outputs), and a piece is one segment of one fold."""

    slabs: Any
    job: Job
    out: Read
    """A row for each fold."""
    chosen: Pointer
    """Each fold's expert, which an earlier launch than the last wrote; or None."""
    first: Fixed
    """The programs before its own."""
    tiles: Fixed
    dealt: Fixed
    """The job needs no groups of columns, so runs of them are dealt to the threads lane by lane."""


@triton.jit
def _await_unpacked(CHAINED: tl.constexpr) -> None:
    """As `await_inputs`, in a loop that runs once: ptxas would move a plain wait above the unpacking."""
    if CHAINED:
        tl.inline_asm_elementwise(WAIT, "=r", [], tl.int32, False, 1)


@triton.jit
def _line(slab: Slab, job: Job, row: Tile, start: Tile, INDEX: tl.constexpr) -> Tile:
    """A block beyond the matrix repeats the last one, and meets zeros."""
    return tl.cast(tl.minimum(start // BLOCK + INDEX, (job.width - 1) // BLOCK) * slab.rows + row, tl.int64)


@triton.jit
def _column(sums: Tile, INDEX: tl.constexpr) -> Tile:
    return tl.sum(tl.where(tl.arange(0, WIDTH)[None, :] == INDEX, sums, 0.0), 1)


@triton.jit
def _operand(halves: Tile, DEALT: tl.constexpr) -> Tile:
    """`[BLOCK, WIDTH]`, in the weights' order. Joining makes the copies adjacent in shared memory."""
    BLOCKS: tl.constexpr = halves.shape[0] * halves.shape[1] // BLOCK
    if DEALT:
        by_place = tl.permute(tl.reshape(halves, (BLOCKS, BLOCK // LANES // RUN, LANES, RUN)), (1, 3, 2, 0))
    else:
        by_place = tl.permute(tl.reshape(halves, (BLOCKS, LANES, BLOCK // LANES)), (2, 1, 0))
    right = tl.reshape(by_place, (BLOCK, BLOCKS))
    for _ in tl.static_range(4):
        if right.shape[1] < WIDTH:
            right = tl.reshape(tl.join(right, right), (BLOCK, 2 * right.shape[1]))
    return right


@triton.jit
def _multiply(
    task: RowProduct, slab: Slab, piece: Tile, output: Tile, PTX: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    BLOCKS: tl.constexpr = task.job.span // BLOCK
    SIZE: tl.constexpr = task.job.lines * task.job.lanes
    fold, start, columns, mask = piece_of(task.job, piece)
    if task.dealt:
        index = tl.arange(0, SIZE)[None, :]
        within = index // RUN % LANES * (BLOCK // LANES) + index // (RUN * LANES) % LANES * RUN + index % RUN
        columns = start + index // BLOCK * BLOCK + within
        mask = (index < task.job.span) & (columns < task.job.width)
    row = output - slab.first
    if task.chosen is not None:
        row += tl.load(task.chosen + fold) * slab.height
    if CHAINED:
        for block in tl.static_range(BLOCKS):
            fetch_lines(slab, _line(slab, task.job, row, start, block), True, OUTPUTS)
    if task.job.out.kind == "weighted":
        factors = tl.load(task.job.out.weight + columns, mask, 0)
    weights, inverse = (), inverse_gain(slab)
    for block in tl.static_range(BLOCKS):
        weights += (whole_lines(slab, _line(slab, task.job, row, start, block), OUTPUTS, PTX),)
    _await_unpacked(CHAINED)
    value = tl.where(mask, evaluate(task.job.value, 0 * piece, columns + fold * task.job.pitch, mask), 0.0)
    halves, power = scaled_halves(task.job, value * factors if task.job.out.kind == "weighted" else value)
    right, sums = _operand(halves, task.dealt), tl.zeros((OUTPUTS,), tl.float32)
    for block in tl.static_range(BLOCKS):
        before = tl.broadcast_to(sums[:, None], (OUTPUTS, WIDTH))
        sums = _column(tl.dot(weights[block], right, before), block * (WIDTH * BLOCK // SIZE))
    at = task.out.at + start // task.job.span * task.out.gap + fold * task.out.stride
    tl.store(at + output + tl.arange(0, OUTPUTS), sums * inverse * power)


@triton.jit
def _take(task: RowProduct, own: Tile, PTX: tl.constexpr, CHAINED: tl.constexpr) -> None:
    output = own % task.tiles * OUTPUTS
    for index in tl.static_range(len(task.slabs)):
        if (output >= task.slabs[index].first) & (
            output < task.slabs[index].first + task.slabs[index].height
        ):
            _multiply(task, task.slabs[index], own // task.tiles, output, PTX, CHAINED)


@triton.jit
def row_products(
    jobs: tl.tuple,
    tasks: tl.tuple,
    JOBS: tl.constexpr,
    TASKS: tl.constexpr,
    PTX: tl.constexpr,
    EAGER: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The grid is (the pieces of all jobs, then the programs of all tasks).

    An `EAGER` launch lets the next start at once, which leaves that one more time to take in its weights.
    """
    if CHAINED and EAGER:
        tl.extra.cuda.gdc_launch_dependents()
    program = tl.program_id(0)
    if program < tasks[0].first:
        run_piece(jobs, 0 * program, program, JOBS, CHAINED)
    for index in tl.static_range(TASKS):
        own = program - tasks[index].first
        if (own >= 0) & (own < tasks[index].tiles * tasks[index].job.pieces):
            if tl.load(tasks[index].job.length) > 0:
                _take(tasks[index], own, PTX, CHAINED)
            else:
                await_inputs(CHAINED)


@triton.jit
def product_and_jobs(
    slabs: tl.tuple,
    x: Staged,
    out: Read,
    length: Pointer,
    jobs: tl.tuple,
    loop: Loop,
    JOBS: tl.constexpr,
    PIECES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """`products.product` beside slow jobs. The grid is (1, their `PIECES` and then its tiles, segments)."""
    tile = tl.program_id(1) - PIECES
    if tile >= 0:
        multiply_slabs(slabs, x, out, tl.load(length), tile * loop.outputs, loop, CHAINED)
    elif tl.program_id(2) == 0:
        run_piece(jobs, tl.program_id(0), tl.program_id(1), JOBS, CHAINED)
