"""Bands of many rows with AMX, which multiplies 16 rows by half a tile's group of weights at once.

AMX gives only the integer sums, which are exact. The vector unit scales and adds them as in `bands.py`, so
the bits are the same. A band is cut into *batches* of up to 16 rows. AMX's operands and results go through
memory and are slow to arrive, so the work is staggered: while one batch is multiplied, the one before it is
stored, the one before that is scaled, and the next group of weights is unpacked.
"""

import operator
import struct
from collections.abc import Sequence
from typing import NamedTuple

from forerun.backends.cpu.calls import AMX_ROWS, INT8_STEP_BYTES
from forerun.backends.cpu.kernels import ir
from forerun.backends.cpu.kernels.bands import SCALE, SUMS, prefetch_results, totals_for
from forerun.backends.cpu.kernels.dot import Dot
from forerun.backends.cpu.kernels.ir import F32, FLOATS, I8, I64, Value
from forerun.backends.cpu.kernels.tiles import Group, Tile
from forerun.backends.cpu.kernels.vectors import ROUNDER, smaller
from forerun.backends.cpu.layout import HALVES, LANES
from forerun.backends.cpu.memory import LINE

_SUMS, _ACTIVATIONS, _WEIGHTS = (0, 1), 2, (3, 4)  # AMX's registers, by half
_ROW_BYTES = HALVES * LINE  # of sums and of totals
_WORDS = ir.ir.VectorType(I64, LINE // 8)


def _instruction(name: str, *operands: Value | int) -> None:
    """A plain integer names a register."""
    values = (each if isinstance(each, Value) else ir.like(each, I8) for each in operands)
    ir.call(f"llvm.x86.{name}", ir.ir.VoidType(), *values)


def _load(register: int, start: Value, stride: int) -> None:
    _instruction("tileloadd64", register, ir.at(start, 0), ir.like(stride, I64))


def _configure(rows: Value, columns: int) -> None:
    """Give the registers their shapes, unless they have them: that takes as long as several steps."""
    # The record is a palette's number, 15 zeros, 16 widths of two bytes, and 16 heights of one.
    bytes_a_row, weight_rows = [LINE, LINE, columns, LINE, LINE], [columns // 4] * HALVES
    fixed = ir.load(_WORDS, ir.table(struct.pack("<B15x5H22x3x2B11x", 1, *bytes_a_row, *weight_rows)))
    first_three_heights = Value(ir.ir.Constant(_WORDS, [0, 0, 0, 0, 0, 0, 0x010101, 0]))
    wanted, room = fixed | first_three_heights * rows, ir.at(ir.local(1), 0)
    _instruction("sttilecfg", room)
    differences = ir.fold(wanted ^ ir.load(_WORDS, room), operator.or_)
    with ir.when(differences.compare("!=", 0)):
        ir.store(wanted, room)
        _instruction("ldtilecfg", room)


class _Batch(NamedTuple):
    """Some rows at one group of columns."""

    rows: Value
    inputs: Value
    """Points to the first row's staged step."""
    part: Value
    """Which 16 columns of that step the group starts at."""
    totals: Value
    factors: Sequence[Value]
    """The halves' scales, and then any minimums."""


class _Held:
    """A batch that is kept from one turn of a loop to the next."""

    def __init__(self, batch: _Batch) -> None:
        self._variables = [ir.Variable(value) for value in (*batch[:-1], *batch.factors)]

    def get(self) -> _Batch:
        rows, inputs, part, totals, *factors = (variable.value for variable in self._variables)
        return _Batch(rows, inputs, part, totals, factors)

    def set(self, batch: _Batch) -> None:
        for variable, value in zip(self._variables, (*batch[:-1], *batch.factors), strict=True):
            variable.value = value


class _Pipeline:
    def __init__(self, tile: Tile, count: Value, totals: Value) -> None:
        kind = tile.layout.type
        self._columns, self._signed = kind.group, Dot(tile.dot.bits, tile.dot.zero)
        self._count, self._totals = count, totals
        batches = (count + (AMX_ROWS - 1)) // AMX_ROWS
        self._size = (count + batches * 2 - 1) // (batches * 2) * 2  # nearly equal, and even
        _configure(self._size, kind.group)

        self._weights = ir.in_memory(HALVES * kind.group // 4)  # [halves, quads]
        self._sums = [ir.Variable(ir.in_memory(AMX_ROWS * HALVES)) for _ in range(2)]  # [rows, halves]
        # As in `dot.AvxVnni`, sums start from `ROUNDER`'s bits. While AMX works, only one port multiplies.
        self._start, self._rounder = ir.in_memory(1), ir.pinned(ir.like(-ROUNDER, FLOATS))
        ir.store(ir.like(ROUNDER, FLOATS), self._start)
        zero, factors = ir.like(0, I64), [ir.like(0, FLOATS)] * (HALVES * (1 + kind.minimums))
        self._unpacked, self._multiplied, self._stored = (
            _Held(_Batch(zero, totals, zero, totals, factors)) for _ in range(3)
        )

    def add(self, inputs: Value, part: int, halves: Sequence[Group]) -> None:
        """Unpack a group of weights, and multiply the band by the group before it."""
        self._load_weights()
        quads = (quad for group in halves for quad in self._signed.prepare(group.quads))
        for i, quad in enumerate(quads):
            ir.store(quad, self._weights, i * LINE)
        self._multiply_band()
        scales, minimums = zip(*(group.factors() for group in halves), strict=True)
        factors = [*scales, *filter(None, minimums)]
        self._unpacked.set(_Batch(self._count, inputs, ir.like(part, I64), self._totals, factors))

    def finish(self) -> None:
        self._load_weights()
        self._multiply_band()
        for half in range(HALVES):
            self._store(half, self._sums[1].value)
        for held, sums in zip((self._stored, self._multiplied), self._sums, strict=True):
            batch = held.get()
            with ir.repeat(batch.rows) as row:
                self._scale(batch, sums.value, row)

    def _load_weights(self) -> None:
        for half, register in enumerate(_WEIGHTS):
            _load(register, ir.at(self._weights, half * self._columns // 4 * LINE), LINE)

    def _multiply_band(self) -> None:
        band, first = self._unpacked.get(), ir.Variable(ir.like(0, I64))
        with ir.while_(lambda: first.value.compare("<", band.rows)):
            batch = band._replace(
                rows=smaller(self._size, band.rows - first.value),
                inputs=ir.opaque(ir.at(band.inputs, first.value * INT8_STEP_BYTES)),
                totals=ir.opaque(ir.at(band.totals, first.value * _ROW_BYTES)),
            )
            self._advance(batch)
            first.value += self._size

    def _advance(self, batch: _Batch) -> None:
        """Each AMX instruction is followed by a quarter of the vector unit's work, which hides its wait."""
        stored, (ready, free) = self._stored.get(), (sums.value for sums in self._sums)

        def scale_quarter(number: int) -> None:
            for first in 2 * number, AMX_ROWS // 2 + 2 * number:  # so that a thin batch is spread out too
                with ir.when(stored.rows.compare(">", first)):
                    for row in first, first + 1:
                        self._scale(stored, ready, ir.like(row, I64))

        _load(_ACTIVATIONS, ir.at(batch.inputs, batch.part * LANES), INT8_STEP_BYTES)
        for half in range(HALVES):
            self._store(half, free)
            scale_quarter(2 * half)
            _load(_SUMS[half], self._start, 0)
            _instruction("tdpbssd", _SUMS[half], _ACTIVATIONS, _WEIGHTS[half])
            scale_quarter(2 * half + 1)
        self._sums[0].value, self._sums[1].value = free, ready
        self._stored.set(self._multiplied.get())
        self._multiplied.set(batch)

    def _store(self, half: int, sums: Value) -> None:
        _instruction("tilestored64", _SUMS[half], ir.at(sums, half * LINE), ir.like(_ROW_BYTES, I64))

    def _scale(self, batch: _Batch, sums: Value, row: Value) -> None:
        step = ir.at(batch.inputs, row * INT8_STEP_BYTES)
        row_scale = ir.like(ir.load(F32, step, SCALE), FLOATS)
        for half in range(HALVES):
            place = row * _ROW_BYTES + half * LINE
            integer = ir.load(FLOATS, sums, place) + self._rounder
            total = ir.fma(integer, batch.factors[half] * row_scale, ir.load(FLOATS, batch.totals, place))
            if minimums := batch.factors[HALVES:]:
                mass = ir.load(F32, step, SUMS if self._columns > LANES else batch.part * 4 + (SUMS + 4))
                total = ir.fma(minimums[half], mass, total)
            ir.store(total, batch.totals, place)


def many_rows(tile: Tile, band: Value, count: Value, out: Value, stride: Value) -> None:
    """As `bands.many_rows`, for quantized weights."""
    with totals_for(count, out, stride) as totals:
        pipeline = _Pipeline(tile, count, totals)
        with tile.steps() as step:
            prefetch_results(step, count, out, stride)
            inputs = ir.at(band, step * count * INT8_STEP_BYTES)
            for part, halves in enumerate(zip(*(half.groups() for half in tile.halves), strict=True)):
                pipeline.add(inputs, part, halves)
        pipeline.finish()
