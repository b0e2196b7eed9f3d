"""Matrix products, and embedding rows, for every weight layout.

A product's input is first *staged*, in the layout of `bands.py`. Then each task multiplies every band of
rows by a few tiles.
"""

from collections.abc import Callable
from typing import Any

from numba import types

from forerun.backends.cpu.calls import STEP_BYTES, Embed, Product, Stage
from forerun.backends.cpu.kernels import amx, bands, ir
from forerun.backends.cpu.kernels.bands import BIASES, SCALE, SUMS
from forerun.backends.cpu.kernels.dot import bias_of
from forerun.backends.cpu.kernels.ir import F32, FLOATS, I8, I32, INTS, Value
from forerun.backends.cpu.kernels.language import Pointer, floats, generated, helper, kernel
from forerun.backends.cpu.kernels.target import ISA
from forerun.backends.cpu.kernels.tiles import Tile
from forerun.backends.cpu.kernels.vectors import ROUNDER, advance, index, larger, load_up_to, row, smaller
from forerun.backends.cpu.layout import HALVES, LANES, STEP, TILE, WOVEN, Layout

BAND = bands.BAND

# Weights in one task. With one band, small tasks let the threads finish together. With more, a task's
# weights stay in the second-level cache while each band passes over them.
TASK_BYTES = 48 << 10
WIDE_TASK_BYTES = 192 << 10


def _write_floats(step: Value, low: Value, high: Value) -> None:
    ir.store(low, step)
    ir.store(high, step, 4 * LANES)


def _write_int8(step: Value, low: Value, high: Value) -> None:
    sizes = [(half.bits_as(INTS) & 0x7FFFFFFF).bits_as(FLOATS) for half in (low, high)]
    largest = ir.fold(larger(*sizes), larger)
    scale, inverse = largest * (1 / 127), ir.like(127, F32) / larger(largest, ir.like(1e-30, F32))
    ir.store(scale, step, SCALE)
    sums = []
    for i, half in enumerate((low, high)):
        rounded = (half * inverse + ROUNDER).bits_as(INTS) - ir.like(ROUNDER, F32).bits_as(I32)
        ir.store(Value(ir.builder().trunc(rounded.llvm, ir.ir.VectorType(I8, LANES))), step, i * LANES)
        sums.append(ir.fold_to(4, rounded, Value.__add__))
    for i, by_place in enumerate([sums[0] + sums[1], *sums]):
        count = ir.fold(by_place, Value.__add__)
        ir.store(bias_of(by_place), step, BIASES + 4 * i)
        ir.store(Value(ir.builder().sitofp(count.llvm, F32)) * scale, step, SUMS + 4 * i)


def _write_woven(step: Value, low: Value, high: Value) -> None:
    _write_int8(step, low.shuffle(WOVEN[:LANES], high), low.shuffle(WOVEN[LANES:], high))


def row_stager(staging: str) -> Any:
    writer = {"floats": _write_floats, "int8": _write_int8, "woven": _write_woven}[staging]
    write, step_bytes = generated(types.void, None, floats, floats)(writer), STEP_BYTES[staging]

    @helper
    def stage_row(a: Stage, source: int, number: int, first: int, band_rows: int) -> None:
        """The input's row `source` becomes row `number`, whose band starts at `first`."""
        x, out = row(a.x, source), advance(a.staged, (first * a.steps + number - first) * step_bytes)
        for step in range(a.steps):
            low = load_up_to(x, step * STEP, a.x.width, 0.0)
            high = load_up_to(x, step * STEP + LANES, a.x.width, 0.0)
            write(advance(out, step * band_rows * step_bytes), low, high)

    return stage_row


def _stager(staging: str) -> Any:
    stage_row = row_stager(staging)

    @kernel(Stage)
    def stage(a: Stage, task: int, _scratch: Pointer) -> None:
        first = task - task % BAND
        stage_row(a, task, task, first, min(BAND, a.x.length[0] - first))

    return stage


stage_int8, stage_woven, stage_floats = map(_stager, ("int8", "woven", "floats"))


def multiplier(layout: Layout) -> Any:
    few = bands.most_unrolled(layout)
    many_rows = amx.many_rows if ISA.name == "amx" and layout.quantized else bands.many_rows

    @generated(types.void, None, index, None, index, None, index)
    def multiply(
        out: Value, stride: Value, band: Value, band_rows: Value, weights: Value, number: Value
    ) -> None:
        """`out[band_rows, 32] = band @ tile.T`"""
        for count in ir.cases(smaller(band_rows, ir.like(few + 1, ir.I64)), range(1, few + 2)):
            if count <= few:
                bands.few_rows(Tile(layout, weights, number, count), band, count, out, stride)
            else:
                many_rows(Tile(layout, weights, number), band, band_rows, out, stride)

    return multiply


def product(kind: str) -> Callable[[], Any]:
    layout = Layout(kind, ISA.streams)
    multiply, block_steps, step_bytes = multiplier(layout), layout.block // STEP, STEP_BYTES[layout.staging]
    block_bytes = HALVES * block_steps * layout.unit_bytes

    @helper
    def tiles_a_task(a: Product) -> int:
        budget, least_tasks = (TASK_BYTES, 16) if a.out.length[0] <= BAND else (WIDE_TASK_BYTES, 64)
        return max(1, min(budget // (a.weights.blocks * block_bytes), a.weights.tiles // least_tasks))

    @helper
    def tasks(a: Product) -> int:
        return -(-a.weights.tiles // tiles_a_task(a)) if a.out.length[0] else 0

    @kernel(Product, tasks)
    def run(a: Product, task: int, _scratch: Pointer) -> None:
        rows, size = a.out.length[0], tiles_a_task(a)
        for first in range(0, rows, BAND):
            band = advance(a.staged, first * a.weights.blocks * block_steps * step_bytes)
            for tile in range(task * size, min((task + 1) * size, a.weights.tiles)):
                out = advance(row(a.out, first), tile * TILE)
                multiply(out, a.out.stride, band, min(BAND, rows - first), a.weights, tile)

    return run


def embed(kind: str) -> Callable[[], Any]:
    layout = Layout(kind, ISA.streams)

    @generated(types.void, None, None, index, index, index)
    def read_lane(out: Value, weights: Value, number: Value, half: Value, lane: Value) -> None:
        tile = Tile(layout, weights, number)
        with tile.steps() as step:
            for which in ir.cases(half, range(HALVES)):
                order = WOVEN if layout.gridded else range(STEP)
                for i, column in zip(order, tile.halves[which].columns(), strict=True):
                    ir.store(column.lane(lane), out, (step * STEP + i) * 4)

    @kernel(Embed)
    def run(a: Embed, task: int, _scratch: Pointer) -> None:
        token = row(a.ids, task)[0]
        read_lane(row(a.out, task), a.weights, token // TILE, token % TILE // LANES, token % LANES)

    return run
