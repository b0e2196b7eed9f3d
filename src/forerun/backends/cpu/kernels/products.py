"""Matrix products, and embedding rows, for every weight layout.

A product's input is first *staged*: rows go in bands of `ISA.rows` (the last may be thinner), and a band is
`[steps, its rows, one step]`, so that the inner loop reads it in order. A step is 32 columns: plain floats
for float weights, and for quantized weights one cache line of

    32 int8 values; their scale; then for all 32, the first 16 and the last 16:
    3 biases (-128 times the int8 sum), and 3 float sums

A row's sum runs over the steps in order whatever band it is in, which is what makes products row-invariant.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from numba import types

from forerun.backends.cpu.calls import FLOAT_STEP_BYTES, INT8_STEP_BYTES, STEP_BYTES, Embed, Product, Stage
from forerun.backends.cpu.kernels import ir
from forerun.backends.cpu.kernels.dot import Dot, dot_for
from forerun.backends.cpu.kernels.ir import F32, FLOATS, I8, I32, INTS, Value
from forerun.backends.cpu.kernels.language import Pointer, floats, generated, helper, kernel
from forerun.backends.cpu.kernels.target import ISA
from forerun.backends.cpu.kernels.tiles import Group, Tile
from forerun.backends.cpu.kernels.vectors import ROUNDER, advance, index, larger, load_up_to, row, smaller
from forerun.backends.cpu.layout import HALVES, LANES, STEP, TILE, WOVEN, Layout
from forerun.backends.cpu.memory import LINE

BAND = ISA.rows
SCALE, BIASES, SUMS = 32, 36, 48  # byte offsets in an int8 step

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
        sums.append(ir.fold(rounded, Value.__add__))
    for i, count in enumerate([sums[0] + sums[1], *sums]):
        ir.store(count * -128, step, BIASES + 4 * i)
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


Totals = list[list[ir.Variable]]  # by row, then half


def _batches(count: int, most: int) -> list[slice]:
    """As few as possible, of nearly equal sizes."""
    parts = -(-count // most)
    return [slice(i * count // parts, (i + 1) * count // parts) for i in range(parts)]


def _add_group(dot: Dot, halves: Sequence[Group], rows: list[Value], totals: Totals, part: int) -> None:
    """`part` is 0 for a whole step, or 1 or 2 for its first or last 16 columns."""
    weights = zip(*(group.quads for group in halves), strict=True)
    starts = [[dot.start(ir.load(I32, x, BIASES + 4 * part))] * len(halves) for x in rows]
    sums = dot.add_all(starts, weights, rows, LANES if part == 2 else 0)
    for x, row_totals, row_sums in zip(rows, totals, sums, strict=True):
        scale, mass = (ir.like(ir.load(F32, x, offset), FLOATS) for offset in (SCALE, SUMS + 4 * part))
        for group, total, integer in zip(halves, row_totals, row_sums, strict=True):
            scaled = ir.fma(integer.to_floats(), group.scale * scale, total.value)
            total.value = scaled if group.minimum is None else ir.fma(group.minimum, mass, scaled)


def _add_groups(dot: Dot, groups: Sequence[Sequence[Group]], rows: list[Value], totals: Totals) -> None:
    """`groups` are one step's, by half."""
    for part, halves in enumerate(zip(*groups, strict=True), len(groups[0]) - 1):
        _add_group(dot, halves, rows, totals, part)


def _int8_step(tile: Tile, rows: list[Value], totals: Totals) -> None:
    most_rows, most_halves = ISA.together
    for halves, some in itertools.product(_batches(HALVES, most_halves), _batches(len(rows), most_rows)):
        ir.forget_memory()
        groups = [half.groups() for half in tile.halves[halves]]
        _add_groups(tile.dot, groups, rows[some], [row[halves] for row in totals[some]])


def _float_step(tile: Tile, rows: list[Value], totals: Totals) -> None:
    most_rows, most_halves = ISA.together
    for halves, some in itertools.product(_batches(HALVES, most_halves), _batches(len(rows), most_rows)):
        with ir.repeat(STEP) as column:
            weights = [half.column(column) for half in tile.halves[halves]]
            for x, row_totals in zip(rows[some], totals[some], strict=True):
                value = ir.like(ir.load(F32, x, column * 4), FLOATS)
                for weight, total in zip(weights, row_totals[halves], strict=True):
                    total.value = ir.fma(weight, value, total.value)


def _few_rows(tile: Tile, band: Value, count: int, out: Value, stride: Value) -> None:
    """Code for exactly `count` rows: their totals stay in registers, and the weights stream past."""
    step_bytes, add_step = (
        (INT8_STEP_BYTES, _int8_step) if tile.layout.quantized else (FLOAT_STEP_BYTES, _float_step)
    )
    totals = [[ir.Variable(ir.like(0, FLOATS)) for _ in range(HALVES)] for _ in range(count)]
    with tile.steps() as step:
        inputs = ir.at(band, step * (count * step_bytes))
        add_step(tile, [ir.at(inputs, r * step_bytes) for r in range(count)], totals)
    for r, h in itertools.product(range(count), range(HALVES)):
        ir.store(totals[r][h].value, out, (stride * r + h * LANES) * 4)


def _many_rows(tile: Tile, band: Value, count: Value, out: Value, stride: Value) -> None:
    """Code for any count: a step's weights stay in registers, unpacked, and the rows stream past."""
    stack = ir.local(BAND * HALVES)
    with ir.repeat(count * HALVES) as i:
        ir.store(ir.like(0, FLOATS), stack, i * LINE)
    with tile.steps() as step:
        inputs = ir.at(band, step * count * INT8_STEP_BYTES)
        groups = [[replace(g, quads=list(g.quads)) for g in half.groups()] for half in tile.halves]

        def add_rows(first: Value, size: int) -> None:
            rows = [first + r for r in range(size)]
            totals = [
                [ir.Variable(home=ir.at(stack, (r * HALVES + h) * LINE)) for h in range(HALVES)] for r in rows
            ]
            _add_groups(tile.dot, groups, [ir.at(inputs, r * INT8_STEP_BYTES) for r in rows], totals)

        with ir.repeat(count >> 1) as pair:
            add_rows(pair * 2, 2)
        with ir.repeat(count & 1):
            add_rows(count - 1, 1)
    with ir.repeat(count) as r:
        for h in range(HALVES):
            ir.store(ir.load(FLOATS, stack, (r * HALVES + h) * LINE), out, (stride * r + h * LANES) * 4)


def multiplier(layout: Layout) -> Any:
    few = dot_for(layout.type).few_rows if layout.quantized else BAND

    @generated(types.void, None, index, None, index, None, index)
    def multiply(
        out: Value, stride: Value, band: Value, band_rows: Value, weights: Value, number: Value
    ) -> None:
        """`out[band_rows, 32] = band @ tile.T`"""
        for count in ir.cases(smaller(band_rows, ir.like(few + 1, ir.I64)), range(1, min(few + 1, BAND) + 1)):
            tile = Tile(layout, weights, number)
            if count <= few:
                _few_rows(tile, band, count, out, stride)
            else:
                _many_rows(tile, band, band_rows, out, stride)

    return multiply


def product(kind: str) -> Callable[[], Any]:
    layout = Layout(kind, ISA.streams)
    multiply, block_steps, step_bytes = multiplier(layout), layout.block // STEP, STEP_BYTES[layout.staging]
    block_bytes = HALVES * block_steps * layout.unit_bytes

    @helper
    def tiles_a_task(a: Product) -> int:
        budget = TASK_BYTES if a.out.length[0] <= BAND else WIDE_TASK_BYTES
        return max(1, min(budget // (a.weights.blocks * block_bytes), a.weights.tiles // 16))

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
