"""The inner loops of a product: one band of rows times one tile of weights.

Staged rows go in *bands* of `BAND` (the last may be thinner), and a band is `[steps, its rows, one step]`,
so that these loops read it in order. A step is 32 columns: plain floats for float weights, and for quantized
weights one cache line of

    32 int8 values; their scale; then for all 32, the first 16 and the last 16:
    3 biases (`dot.bias_of`), and 3 float sums

A row's sum runs over the steps in order whatever band it is in, which is what makes products row-invariant.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import product

from forerun.backends.cpu.calls import STEP_BYTES
from forerun.backends.cpu.kernels import ir
from forerun.backends.cpu.kernels.dot import Dot, Part, dot_for
from forerun.backends.cpu.kernels.ir import BYTES, F32, FLOATS, Value
from forerun.backends.cpu.kernels.target import ISA
from forerun.backends.cpu.kernels.tiles import Group, Half, Tile
from forerun.backends.cpu.kernels.vectors import smaller
from forerun.backends.cpu.layout import HALVES, LANES, STEP, Layout
from forerun.backends.cpu.memory import LINE

BAND = 64
"""Rows that share one unpacking of a tile. Their totals take 8 KiB of the first-level cache."""

PREFETCH_BYTES = 2048
"""How far ahead a wide band of int8 is requested. It comes from the second-level cache or beyond."""

SCALE, BIASES, SUMS = 32, 36, 48  # byte offsets in an int8 step

_FLOAT_BATCH = ISA.float_rows, ISA.together[1]

Totals = list[list[ir.Variable]]  # by row, then half
AddStep = Callable[[slice, list[Value], Totals], None]
"""Given some of the tile's halves, pointers to some rows' steps, and their totals, adds the products."""


def most_unrolled(layout: Layout) -> int:
    """The most rows for which `few_rows` is faster than `many_rows`."""
    if layout.kind == "F32":  # mostly routers and small heads, where more would not repay their compiling
        return 1
    if not layout.quantized:
        return 2 * ISA.float_rows
    kind, whole_steps = layout.type, layout.type.group == STEP
    if ISA.name == "amx" and whole_steps and kind.minimums:
        return 7
    if ISA.name == "avx512-vnni" and whole_steps:
        return 9
    if ISA.name == "avx-vnni" and not whole_steps:
        return 5
    return dot_for(kind).few_rows


def _batches(count: int, most: int) -> list[slice]:
    """As few as possible, of nearly equal sizes."""
    parts = -(-count // most)
    return [slice(i * count // parts, (i + 1) * count // parts) for i in range(parts)]


def _add_groups(dot: Dot, groups: Sequence[Sequence[Group]], rows: list[Value], totals: Totals) -> None:
    """`groups` are one step's, by half, with their quads prepared."""
    for part, halves in enumerate(zip(*groups, strict=True), len(groups[0]) - 1):
        # Part 0 is a whole step, and parts 1 and 2 are its first and last 16 columns.
        parts = [Part(ir.at(x, LANES if part == 2 else 0), ir.at(x, BIASES + 4 * part)) for x in rows]
        sums = dot.multiply(zip(*(group.quads for group in halves), strict=True), parts, len(halves))
        factors = [group.factors() for group in halves]
        for x, row_totals, row_sums in zip(rows, totals, sums, strict=True):
            row_scale, mass = (ir.like(ir.load(F32, x, at), FLOATS) for at in (SCALE, SUMS + 4 * part))
            for (scale, minimum), total, integer in zip(factors, row_totals, row_sums, strict=True):
                scaled = ir.fma(dot.to_floats(integer), scale * row_scale, total.value)
                total.value = scaled if minimum is None else ir.fma(minimum, mass, scaled)


def _add_columns(halves: Sequence[Half], rows: list[Value], totals: Totals) -> None:
    """One step of float weights. The totals are in registers meanwhile."""
    sums = [[ir.Variable(total.value) for total in row] for row in totals]
    with ir.repeat(STEP) as column:
        weights = [half.column(column) for half in halves]
        for x, row_sums in zip(rows, sums, strict=True):
            value = ir.like(ir.load(F32, x, column * 4), FLOATS)
            for weight, partial in zip(weights, row_sums, strict=True):
                partial.value = ir.fma(weight, value, partial.value)
    for r, h in product(range(len(rows)), range(len(halves))):
        totals[r][h].value = sums[r][h].value


def _prepared(dot: Dot, half: Half) -> list[Group]:
    return [replace(group, quads=dot.prepare(group.quads)) for group in half.groups()]


def _unpacking(tile: Tile) -> AddStep:
    """Each call unpacks the tile's current step as it goes."""

    def add(halves: slice, rows: list[Value], totals: Totals) -> None:
        if tile.layout.quantized:
            _add_groups(tile.dot, [_prepared(tile.dot, half) for half in tile.halves[halves]], rows, totals)
        else:
            _add_columns(tile.halves[halves], rows, totals)

    return add


class _Stacked:
    """Operands that are stored on the stack once, and loaded each time that they are iterated over."""

    def __init__(self, operands: Iterable[Value], quads: int) -> None:
        self._room, self._count = ir.in_memory(2 * quads), 0  # no path makes more than two of a quad
        for operand in operands:
            ir.store(operand, self._room, self._count * LINE)
            self._count += 1

    def __iter__(self) -> Iterator[Value]:
        return (ir.load(BYTES, self._room, i * LINE) for i in range(self._count))


def _unpacked(tile: Tile) -> AddStep:
    """Unpack the tile's current step of quantized weights now, for every call."""

    def kept(group: Group) -> Group:
        quads = tile.layout.type.group // 4
        return replace(
            group, quads=list(group.quads) if tile.dot.keeps_step else _Stacked(group.quads, quads)
        )

    groups = [[*map(kept, _prepared(tile.dot, half))] for half in tile.halves]
    return lambda halves, rows, totals: _add_groups(tile.dot, groups[halves], rows, totals)


def _add_in_batches(add: AddStep, rows: list[Value], totals: Totals, together: tuple[int, int]) -> None:
    for halves, some in product(_batches(HALVES, together[1]), _batches(len(rows), together[0])):
        ir.forget_memory()
        add(halves, rows[some], [row[halves] for row in totals[some]])


def _totals_at(stack: Value, rows: int) -> Totals:
    """`stack` is `[rows, halves, 16]`."""
    return [
        [ir.Variable(home=ir.at(stack, (r * HALVES + h) * LINE)) for h in range(HALVES)] for r in range(rows)
    ]


def few_rows(tile: Tile, band: Value, count: int, out: Value, stride: Value) -> None:
    """Code for exactly `count` rows, which multiplies the weights as they stream past."""
    step_bytes, quantized = STEP_BYTES[tile.layout.staging], tile.layout.quantized
    crowded = quantized and count > 2 and not tile.dot.keeps_step  # no registers are left for the totals
    totals = _totals_at((ir.in_memory if crowded else ir.local)(count * HALVES), count)
    places = list(product(range(count), range(HALVES)))
    for r, h in places:
        totals[r][h].value = ir.like(0, FLOATS)
    with tile.steps() as step:
        rows = [ir.at(band, (step * count + r) * step_bytes) for r in range(count)]
        _add_in_batches(_unpacking(tile), rows, totals, ISA.together if quantized else _FLOAT_BATCH)
    for r, h in places:
        ir.store(totals[r][h].value, out, (stride * r + h * LANES) * 4)


@contextmanager
def totals_for(count: Value, out: Value, stride: Value) -> Iterator[Value]:
    """`[rows, halves, 16]` totals on the stack, which start as zeros and end up in `out`."""
    stack = ir.in_memory(BAND * HALVES)
    with ir.repeat((count + 1 & -2) * HALVES) as i:  # AMX takes rows in pairs
        ir.store(ir.like(0, FLOATS), stack, i * LINE)
    yield stack
    with ir.repeat(count) as r:
        for h in range(HALVES):
            ir.store(ir.load(FLOATS, stack, (r * HALVES + h) * LINE), out, (stride * r + h * LANES) * 4)


def prefetch_results(step: Value, count: Value, out: Value, stride: Value) -> None:
    """A row a step, or all the results would wait for memory at the end."""
    for h in range(HALVES):
        ir.prefetch(out, (smaller(step, count - 1) * stride + h * LANES) * 4, 2)


def many_rows(tile: Tile, band: Value, count: Value, out: Value, stride: Value) -> None:
    """Code for any count: at each step, the rows stream past the weights in batches."""
    step_bytes = STEP_BYTES[tile.layout.staging]
    size, halves = tile.dot.batch if tile.layout.quantized else _FLOAT_BATCH
    # A lone row waits for its own sums. Where there are registers for it, it joins the batch before it.
    rests = range(2, size + 2) if tile.layout.quantized and tile.dot.keeps_step else range(size)
    batches = (count - rests.start) // size
    with totals_for(count, out, stride) as stack, tile.steps() as step:
        add = _unpacked(tile) if tile.layout.quantized else _unpacking(tile)
        prefetch_results(step, count, out, stride)

        def add_rows(first: Value, length: int) -> None:
            inputs = ir.at(band, (step * count + first) * step_bytes)
            rows = [ir.at(inputs, r * step_bytes) for r in range(length)]
            if tile.layout.quantized:
                for x in rows:
                    ir.prefetch(x, PREFETCH_BYTES)
            totals = _totals_at(ir.at(stack, first * (HALVES * LINE)), length)
            _add_in_batches(add, rows, totals, (length, halves))

        with ir.repeat(batches) as number:
            add_rows(number * size, size)
        for rest in ir.cases(count - batches * size, [*filter(None, rests)]):
            add_rows(batches * size, rest)
