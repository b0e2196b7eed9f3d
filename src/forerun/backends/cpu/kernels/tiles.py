"""Reading a weight tile (see `layout.py`) as vectors, one output row to a lane."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from forerun.backends.cpu.kernels import ir
from forerun.backends.cpu.kernels.dot import dot_for
from forerun.backends.cpu.kernels.ir import FLOATS, HALVES, INTS, Value
from forerun.backends.cpu.layout import FIELDS, LANES, STEP, Layout
from forerun.backends.cpu.memory import LINE

import os

PREFETCH_BYTES = int(os.environ.get("X_PF", 4096))
PREFETCH_LEVEL = int(os.environ.get("X_PL", 2))
NEAR = int(os.environ.get("X_NEAR", 0))


@dataclass(frozen=True)
class Group:
    """Columns with one scale: `weight = scale * (code - zero) + minimum`."""

    quads: list[Value]
    scale: Value
    minimum: Value | None


def _quads(planes: Value, count: int, bits: int) -> list[Value]:
    """Undo `layout._planes`."""
    quads = [ir.like(0, INTS)] * count
    offset = low = 0
    for width in FIELDS[bits]:
        stacked = 8 // width
        for index in range(count):
            plane = ir.load(INTS, planes, offset + index // stacked * LINE)
            shift = index % stacked * width - low
            field = plane >> shift if shift >= 0 else plane << -shift
            quads[index] |= field & ((1 << width) - 1 << low) * 0x01010101
        offset += count // stacked * LINE
        low += width
    return quads


def byte_of(quad: Value, index: int) -> Value:
    return quad >> 8 * index & 255


class Tile:
    def __init__(self, layout: Layout, weights: Value) -> None:
        self.layout, self._weights = layout, weights
        kind = layout.type
        self.dot = dot_for(8, 128) if kind.codebook else dot_for(kind.bits, kind.zero)
        self._groups = layout.block // kind.group
        self._factors = ir.local(2 * self._groups)  # the current block's scales, then its minimums

    @contextmanager
    def steps(self, blocks: Value) -> Iterator[Value]:
        """Loop over the tile, 32 columns at a time. Yields the step's number, from 0."""
        layout, steps = self.layout, self.layout.block // STEP
        share = layout.block_bytes // steps
        with ir.repeat(blocks) as number:
            block = ir.at(self._weights, number * layout.block_bytes)
            if layout.quantized:
                self._read_factors(block)
            with ir.repeat(steps) as self._step:
                for line in range(0, share, LINE):
                    ir.prefetch(block, self._step * share + (PREFETCH_BYTES + line), PREFETCH_LEVEL)
                    if NEAR:
                        ir.prefetch(block, self._step * share + (NEAR + line), 1)
                self._codes = ir.at(block, self._step * layout.step_bytes + layout.header_bytes)
                yield number * steps + self._step

    def _read_factors(self, block: Value) -> None:
        layout, kind = self.layout, self.layout.type
        factors = [
            ir.widen_halves(ir.load(HALVES, block, at)) for at in range(0, layout.factor_bytes, 2 * LANES)
        ]
        if layout.subscales:
            quads = _quads(ir.at(block, layout.factor_bytes), layout.subscales // 4, layout.subbits)
            second = [(byte_of(quad, i) - kind.subzero).to_floats() for quad in quads for i in range(4)]
            signed = [factors[0], factors[-1] * -1]
            factors = [signed[i // self._groups] * value for i, value in enumerate(second)]
        for i, factor in enumerate(factors):
            ir.store(factor, self._factors, i * LINE)

    def groups(self) -> list[Group]:
        """The current step of a quantized tile: one group of 32 columns, or two of 16."""
        kind = self.layout.type
        quads = _quads(self._codes, STEP // 4, kind.bits)
        if kind.codebook:
            quads = [self.dot.look_up([entry + 128 for entry in kind.codebook], quad) for quad in quads]
        count, size = STEP // kind.group, kind.group // 4
        groups = []
        for i in range(count):
            scale = ir.at(self._factors, (self._step * count + i) * LINE)
            minimum = ir.load(FLOATS, scale, self._groups * LINE) if kind.minimums else None
            groups.append(Group(quads[i * size : (i + 1) * size], ir.load(FLOATS, scale), minimum))
        return groups

    def column(self, index: Value | int) -> Value:
        """One column of the current step of a float tile."""
        offset = ir.like(index, ir.I64) * (LANES * self.layout.type.block_bytes)
        if self.layout.kind == "F32":
            return ir.load(FLOATS, self._codes, offset)
        bits = ir.load(HALVES, self._codes, offset)
        if self.layout.kind == "F16":
            return ir.widen_halves(bits)
        return (Value(ir.builder().zext(bits.llvm, INTS)) << 16).bits_as(FLOATS)

    def columns(self) -> Iterator[Value]:
        """The current step's 32 columns, dequantized."""
        if not self.layout.quantized:
            yield from map(self.column, range(STEP))
            return
        for group in self.groups():
            for quad in group.quads:
                for i in range(4):
                    scaled = (byte_of(quad, i) - self.dot.zero).to_floats() * group.scale
                    yield scaled if group.minimum is None else scaled + group.minimum
