"""Matrix products, and embedding rows, for every weight layout.

A product's input is first *staged*: rows go in bands of `ISA.rows` (the last may be thinner), and a band is
`[steps, its rows, one step]`, so that the inner loop reads it in order. A step is 32 columns: plain floats
for float weights, and for quantized weights one cache line of

    32 int8 values; their scale; then for all 32, the first 16 and the last 16:
    3 biases (-128 times the int8 sum), and 3 float sums

A row's sum runs over the steps in order whatever band it is in, which is what makes products row-invariant.
"""

from collections.abc import Callable
from typing import Any

from numba import types

from forerun.backends.cpu.calls import FLOAT_STEP_BYTES, INT8_STEP_BYTES, Embed, Product, Stage
from forerun.backends.cpu.kernels import ir
from forerun.backends.cpu.kernels.ir import F32, FLOATS, I8, I32, INTS, Value
from forerun.backends.cpu.kernels.language import Pointer, floats, generated, helper, kernel
from forerun.backends.cpu.kernels.target import ISA
from forerun.backends.cpu.kernels.tiles import Tile
from forerun.backends.cpu.kernels.vectors import ROUNDER, advance, index, larger, load_up_to, row
from forerun.backends.cpu.layout import LANES, STEP, Layout

BAND = ISA.rows
SCALE, BIASES, SUMS = 32, 36, 48  # byte offsets in an int8 step

# Weights in one task. With one band, small tasks let the threads finish together. With more, a task's
# weights stay in the second-level cache while each band passes over them.
TASK_BYTES = 16 << 10
WIDE_TASK_BYTES = 192 << 10


@generated(types.void, None, floats, floats)
def _write_floats(step: Value, low: Value, high: Value) -> None:
    ir.store(low, step)
    ir.store(high, step, 4 * LANES)


@generated(types.void, None, floats, floats)
def _write_int8(step: Value, low: Value, high: Value) -> None:
    sizes = [(half.bits_as(INTS) & 0x7FFFFFFF).bits_as(FLOATS) for half in (low, high)]
    largest = ir.fold(larger(*sizes), larger)
    scale, inverse = largest * (1 / 127), ir.like(127, F32) / larger(largest, ir.like(1e-30, F32))
    ir.store(scale, step, SCALE)
    sums = []
    for i, half in enumerate((low, high)):
        rounded = (half * inverse + ROUNDER).bits_as(INTS) - ir.like(ROUNDER, F32).bits_as(I32)
        ir.store(Value(ir.builder().trunc(rounded.llvm, ir.ir.VectorType(I8, LANES))), step, i * LANES)
        sums.append(ir.fold(rounded, Value.__add__))
    for i, count in enumerate([sums[0] + sums[1], *sums]):
        ir.store(count * -128, step, BIASES + 4 * i)
        ir.store(Value(ir.builder().sitofp(count.llvm, F32)) * scale, step, SUMS + 4 * i)


def _stager(write: Any, step_bytes: int) -> Any:
    @kernel(Stage)
    def stage(a: Stage, task: int, _scratch: Pointer) -> None:
        first = task - task % BAND
        band_rows = min(BAND, a.x.length[0] - first)
        x, out = row(a.x, task), advance(a.staged, (first * a.steps + task - first) * step_bytes)
        for step in range(a.steps):
            low = load_up_to(x, step * STEP, a.x.width, 0.0)
            high = load_up_to(x, step * STEP + LANES, a.x.width, 0.0)
            write(advance(out, step * band_rows * step_bytes), low, high)

    return stage


stage_int8 = _stager(_write_int8, INT8_STEP_BYTES)
stage_floats = _stager(_write_floats, FLOAT_STEP_BYTES)


def _int8_step(tile: Tile, rows: list[Value], sums: list[ir.Variable]) -> None:
    dot, groups = tile.dot, tile.groups()
    prepared = [[dot.prepare(quad) for quad in group.quads] for group in groups]
    for first in range(0, len(rows), dot.together):
        some = slice(first, first + dot.together)
        for i, (group, weights) in enumerate(zip(groups, prepared, strict=True)):
            which = 0 if len(groups) == 1 else 4 * (1 + i)
            starts = [dot.start(ir.load(I32, x, BIASES + which)) for x in rows[some]]
            dots = dot.add_all(starts, weights, rows[some], i * LANES)
            for x, total, integer in zip(rows[some], sums[some], dots, strict=True):
                total.value = ir.fma(integer.to_floats(), group.scale * ir.load(F32, x, SCALE), total.value)
                if group.minimum is not None:
                    total.value = ir.fma(group.minimum, ir.load(F32, x, SUMS + which), total.value)


def _float_step(tile: Tile, rows: list[Value], sums: list[ir.Variable]) -> None:
    with ir.repeat(STEP) as column:
        weights = tile.column(column)
        for x, total in zip(rows, sums, strict=True):
            total.value = ir.fma(weights, ir.load(F32, x, column * 4), total.value)


def product(kind: str) -> Callable[[], Any]:
    layout = Layout(kind)
    block_bytes, block_steps = layout.block_bytes, layout.block // STEP
    step_bytes, add_step = (
        (INT8_STEP_BYTES, _int8_step) if layout.quantized else (FLOAT_STEP_BYTES, _float_step)
    )

    @generated(types.void, None, index, None, index, None, index)
    def multiply(
        out: Value, stride: Value, band: Value, band_rows: Value, weights: Value, blocks: Value
    ) -> None:
        """`out[band_rows, 16] = band @ tile.T`"""
        for count in ir.cases(band_rows, range(1, BAND + 1)):
            tile = Tile(layout, weights)
            sums = [ir.Variable(ir.like(0, FLOATS)) for _ in range(count)]
            with tile.steps(blocks) as step:
                inputs = ir.at(band, step * (count * step_bytes))
                add_step(tile, [ir.at(inputs, r * step_bytes) for r in range(count)], sums)
            for r, total in enumerate(sums):
                ir.store(total.value, out, stride * (4 * r))

    @helper
    def tiles_a_task(a: Product) -> int:
        budget = TASK_BYTES if a.out.length[0] <= BAND else WIDE_TASK_BYTES
        return max(1, min(budget // (a.blocks * block_bytes), a.tiles // 16))

    @helper
    def tasks(a: Product) -> int:
        return -(-a.tiles // tiles_a_task(a)) if a.out.length[0] else 0

    @kernel(Product, tasks)
    def run(a: Product, task: int, _scratch: Pointer) -> None:
        rows, size = a.out.length[0], tiles_a_task(a)
        for first in range(0, rows, BAND):
            band = advance(a.staged, first * a.blocks * block_steps * step_bytes)
            for tile in range(task * size, min((task + 1) * size, a.tiles)):
                out = advance(row(a.out, first), tile * LANES)
                weights = advance(a.weights, tile * a.blocks * block_bytes)
                multiply(out, a.out.stride, band, min(BAND, rows - first), weights, a.blocks)

    return run


def embed(kind: str) -> Callable[[], Any]:
    layout = Layout(kind)
    block_bytes = layout.block_bytes

    @generated(types.void, None, None, index, index)
    def read_lane(out: Value, weights: Value, blocks: Value, lane: Value) -> None:
        tile = Tile(layout, weights)
        with tile.steps(blocks) as step:
            for i, column in enumerate(tile.columns()):
                ir.store(column.lane(lane), out, (step * STEP + i) * 4)

    @kernel(Embed)
    def run(a: Embed, task: int, _scratch: Pointer) -> None:
        token = row(a.ids, task)[0]
        weights = advance(a.weights, token // LANES * a.blocks * block_bytes)
        read_lane(row(a.out, task), weights, a.blocks, token % LANES)

    return run
