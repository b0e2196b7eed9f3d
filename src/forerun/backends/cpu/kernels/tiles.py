"""Reading a weight tile (see `layout.py`) as vectors, one output row to a lane."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

import numpy as np

from forerun.backends.cpu.kernels import ir
from forerun.backends.cpu.kernels.dot import Dot, dot_for
from forerun.backends.cpu.kernels.ir import FLOATS, INTS, Value
from forerun.backends.cpu.kernels.target import ISA
from forerun.backends.cpu.layout import FIELDS, HALVES, LANES, STEP, Layout
from forerun.backends.cpu.memory import LINE
from forerun.weights import quant

PREFETCH_BYTES = 8192 // ISA.streams
"""How far ahead each stream is requested."""


@dataclass(frozen=True)
class Group:
    """Columns with one scale: `weight = scale * (code - zero) + minimum`."""

    quads: Iterable[Value]
    """Unpacked as they are taken, which spreads the loads among the arithmetic."""
    factors: Callable[[], tuple[Value, Value | None]]
    """Loads the scale and the minimum, which so take no registers until they are needed."""


def _quads(line: Callable[[int], Value], count: int, bits: int) -> Iterator[Value]:
    """Undo `layout._planes`. Each vector is read, through `line`, only when a quad first needs it."""
    line = functools.cache(line)
    for index in range(count):
        quad, first_line, low = ir.like(0, INTS), 0, 0
        for width in FIELDS[bits]:
            stacked = 8 // width
            plane, shift = line(first_line + index // stacked), index % stacked * width - low
            field = plane >> shift if shift >= 0 else plane << -shift
            quad |= field & ((1 << width) - 1 << low) * 0x01010101
            first_line, low = first_line + count // stacked, low + width
        yield quad


def byte_of(quad: Value, index: int) -> Value:
    return quad >> 8 * index & 255


def _grid_quads(dot: Dot, kind: str, entries: Value, word: Value) -> Iterator[Value]:
    """Undo `layout._grid_words`, to codes of two bits of size and one of sign."""
    table = (quant.grid(kind).reshape(-1, 4) << np.arange(0, 8, 2)).sum(axis=1).astype(np.uint8)
    sizes, parities = dot.look_up_pairs(table.tobytes(), entries), word & 0x7F7F7F7F
    signs = parities ^ parities << 1
    for k in range(8):
        sign = signs >> k - 2 if k > 2 else signs << 2 - k
        yield sizes[k // 4] >> 2 * (k % 4) & 0x03030303 | sign & 0x04040404


def _grid_subscale(word: Value) -> Value:
    """The product brings the four top bits together, as `n` of the odd number `2n + 1`."""
    return ((word >> 7 & 0x01010101) * 0x01020408 >> 23 | 1).to_floats()


class Half:
    """Sixteen output rows of a tile, at the step that its tile has reached."""

    def __init__(self, layout: Layout, dot: Dot) -> None:
        self._layout, self._dot = layout, dot
        self._groups = layout.block // layout.type.group
        self._factors = ir.local(2 * self._groups)  # the current block's scales, then its minimums

    def read_header(self, header: Value) -> None:
        layout, kind = self._layout, self._layout.type
        if kind.exponents:
            factors = [(ir.load(ir.ir.VectorType(ir.I8, LANES), header).widened(INTS) << 23).bits_as(FLOATS)]
        else:
            factors = [ir.widen_halves(ir.load(ir.F16S, header, 2 * LANES * i)) for i in range(kind.factors)]
        if kind.unit != 1:
            factors = [factor * kind.unit for factor in factors]
        if layout.subscales:
            planes = ir.at(header, layout.factor_bytes)
            quads = _quads(lambda i: ir.load(INTS, planes, i * LINE), layout.subscales // 4, layout.subbits)
            second = [(byte_of(quad, i) - kind.subzero).to_floats() for quad in quads for i in range(4)]
            signed = [factors[0], factors[-1] * -1]
            factors = [signed[i // self._groups] * value for i, value in enumerate(second)]
        for i, factor in enumerate(factors):
            ir.store(factor, self._factors, i * LINE)

    def move_to(self, unit: Value, step_in_block: Value) -> None:
        self._unit, self._step = unit, step_in_block
        self._prefetched: set[int] = set()
        if not self._layout.quantized:
            _prefetch(unit, self._layout.unit_bytes)

    def _line(self, index: int) -> Value:
        if index not in self._prefetched:
            self._prefetched.add(index)
            _prefetch(ir.at(self._unit, index * LINE), LINE)
        return ir.load(INTS, self._unit, index * LINE)

    def groups(self) -> list[Group]:
        """A quantized unit: one group of 32 columns, or two of 16, to be read in order."""
        kind = self._layout.type
        if self._layout.gridded:
            entries, word = self._line(0), self._line(1)
            quads = self._decoded(_grid_quads(self._dot, self._layout.kind, entries, word))
            return [Group(quads, lambda: (ir.load(FLOATS, self._factors) * _grid_subscale(word), None))]
        quads = self._decoded(_quads(self._line, STEP // 4, kind.bits))
        count, size = STEP // kind.group, kind.group // 4
        return [
            Group(islice(quads, size), functools.partial(self._group_factors, self._step * count + i))
            for i in range(count)
        ]

    def _group_factors(self, group: Value) -> tuple[Value, Value | None]:
        scale = ir.at(self._factors, group * LINE)
        minimum = ir.load(FLOATS, scale, self._groups * LINE) if self._layout.type.minimums else None
        return ir.load(FLOATS, scale), minimum

    def _decoded(self, quads: Iterator[Value]) -> Iterator[Value]:
        table = [entry + self._dot.zero for entry in self._layout.type.codebook]
        return (self._dot.look_up(table, quad) for quad in quads) if table else quads

    def column(self, index: Value | int) -> Value:
        """One column of a float unit."""
        offset = ir.like(index, ir.I64) * (LANES * self._layout.type.block_bytes)
        if self._layout.kind == "F32":
            return ir.load(FLOATS, self._unit, offset)
        bits = ir.load(ir.F16S, self._unit, offset)
        if self._layout.kind == "F16":
            return ir.widen_halves(bits)
        return (Value(ir.builder().zext(bits.llvm, INTS)) << 16).bits_as(FLOATS)

    def columns(self) -> Iterator[Value]:
        """The unit's 32 columns, dequantized, in the order of its staging."""
        if not self._layout.quantized:
            yield from map(self.column, range(STEP))
            return
        for group in self.groups():
            scale, minimum = group.factors()
            for quad in group.quads:
                for i in range(4):
                    scaled = (byte_of(quad, i) - self._dot.zero).to_floats() * scale
                    yield scaled if minimum is None else scaled + minimum


def _prefetch(start: Value, size: int) -> None:
    for line in range(0, size, LINE):
        ir.prefetch(start, PREFETCH_BYTES + line)


class Tile:
    def __init__(self, layout: Layout, weights: Value, number: Value, rows: int | None = None) -> None:
        """`weights` is a `calls.Weights`, and `rows` is for `dot_for`."""
        self.dot = dot_for(layout.type, rows)
        self.halves = [Half(layout, self.dot) for _ in range(HALVES)]
        self.layout, self._weights, self._number = layout, weights, number

    @contextmanager
    def steps(self) -> Iterator[Value]:
        """Loop over the tile, 32 columns at a time. Yields the step's number, from 0."""
        layout, steps = self.layout, self.layout.block // STEP
        data, stream_bytes, _tiles, blocks = self._weights.fields()
        with ir.repeat(blocks) as block:
            overall = self._number * blocks + block
            if layout.quantized:
                headers = ir.at(
                    data, stream_bytes * layout.streams + overall * (HALVES * layout.header_bytes)
                )
                _prefetch(headers, HALVES * layout.header_bytes)
                for i, half in enumerate(self.halves):
                    half.read_header(ir.at(headers, i * layout.header_bytes))
            with ir.repeat(steps) as step:
                first = (overall * steps + step) * HALVES
                place = (first >> layout.streams.bit_length() - 1) * layout.unit_bytes
                for i, half in enumerate(self.halves):
                    unit = ir.at(data, ((first & layout.streams - 1) + i) * stream_bytes + place)
                    half.move_to(unit, step)
                yield block * steps + step
