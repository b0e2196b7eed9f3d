"""Int8 dot products on each instruction set. They are exact, so every path gives the same integers.

Each multiplies a *quad* of weights, `[16 lanes, 4]` unsigned codes, by four signed activations that all
lanes share, and adds the four products into the lane.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import llvmlite.binding as llvm
import numpy as np
from llvmlite.ir import Constant, VectorType

from forerun.backends.cpu.kernels import ir
from forerun.backends.cpu.kernels.ir import BYTES, I8, I16, I32, I64, INTS, SHORTS, Value
from forerun.backends.cpu.kernels.target import ISA
from forerun.backends.cpu.layout import LANES
from forerun.weights.quant import WeightType

Sums = list[list[Value]]  # by row, then half
Quads = Iterable[Sequence[Value]]  # by column, then half


class Dot:
    """The portable path. Codes have `bits` bits and stand for `code - zero`; `zero` is 0 or mid-range."""

    few_rows = 8
    """Up to this many rows get unrolled code. With more, unpacking a step once for a loop is faster."""

    def __init__(self, bits: int, zero: int) -> None:
        self.bits, self.zero = bits, zero

    def prepare(self, quad: Value) -> Value:
        """Work on the weights that all rows share."""
        return quad.bits_as(BYTES) - self.zero

    def start(self, bias: Value) -> Value:
        """The first partial sum, given -128 times the sum of the activations."""
        return ir.like(0, INTS)

    def add(self, sums: Value, weights: Value, activations: Value) -> Value:
        w, x = weights.bits_as(SHORTS), activations.bits_as(SHORTS)
        evens = (w << 8).shift_signed(8) * (x << 8).shift_signed(8)
        pairs = (evens + w.shift_signed(8) * x.shift_signed(8)).bits_as(INTS)
        return sums + (pairs << 16).shift_signed(16) + pairs.shift_signed(16)

    def in_order(self, sums: Value, rows: int) -> Value:
        """Left alone, LLVM finishes one sum before it starts the next. On x86 that stalls or spills."""
        return sums

    def add_all(self, sums: Sums, weights: Quads, rows: Sequence[Value], offset: int) -> Sums:
        """Multiply every half's quads by every row's activations, from `offset` bytes past its pointer."""
        for index, quads in enumerate(weights):
            prepared = [self.prepare(quad) for quad in quads]
            sums = [
                [self.in_order(self.add(*pair, x), len(rows)) for pair in zip(totals, prepared, strict=True)]
                for totals, x in zip(sums, _shared(rows, offset + 4 * index), strict=True)
            ]
        return sums

    def look_up(self, table: Sequence[int], quad: Value) -> Value:
        """Replace each code by its entry of a table of up to 16 bytes."""
        codes, result = quad.bits_as(BYTES), ir.like(0, BYTES)
        for code, entry in enumerate(table):
            result = ir.select(codes.compare("==", code), ir.like(entry, BYTES), result)
        return result.bits_as(INTS)

    def look_up_pairs(self, table: bytes, quad: Value) -> tuple[Value, Value]:
        """For each byte, the first and the second byte of its entry, in a table of 256 pairs."""
        entries, codes, found = ir.table(table), ir.local(1), ir.local(2)
        ir.store(quad, codes)
        with ir.repeat(4 * LANES) as i:
            ir.store(ir.load(I16, entries, ir.load(I8, codes, i).widened(I64) * 2), found, i * 2)
        pairs = ir.load(VectorType(I8, 8 * LANES), found)
        first, second = (pairs.shuffle(range(part, 8 * LANES, 2)).bits_as(INTS) for part in (0, 1))
        return first, second

    @staticmethod
    def _shuffle_bytes(instruction: str, bits: int, table: Sequence[int], quad: Value) -> Value:
        entries = Value(Constant(BYTES, [*table, *[0] * (16 - len(table))] * 4))
        register = VectorType(I8, bits // 8)
        found = ir.piecewise(
            bits, lambda *pair: ir.call(instruction, register, *pair), entries, quad.bits_as(BYTES)
        )
        return found.bits_as(INTS)


def _shared(rows: Sequence[Value], offset: int) -> Iterator[Value]:
    return (ir.like(ir.load(I32, row, offset), INTS).bits_as(BYTES) for row in rows)


class _UnsignedDot(Dot):
    """x86 multiplies unsigned bytes by signed ones, so the zero point is taken off through the first sum."""

    def prepare(self, quad: Value) -> Value:
        return quad.bits_as(BYTES)

    def start(self, bias: Value) -> Value:
        return ir.like(bias, INTS).shift_signed(8 - self.bits) if self.zero else ir.like(0, INTS)


class Vnni(_UnsignedDot):
    def add(self, sums: Value, weights: Value, activations: Value) -> Value:
        operand = BYTES if llvm.llvm_version_info[0] >= 22 else INTS
        operands = weights.bits_as(operand), activations.bits_as(operand)
        return ir.call("llvm.x86.avx512.vpdpbusd.512", INTS, sums, *operands)

    def in_order(self, sums: Value, rows: int) -> Value:
        return ir.pinned(sums)

    def look_up(self, table: Sequence[int], quad: Value) -> Value:
        return self._shuffle_bytes("llvm.x86.avx512.pshuf.b.512", 512, table, quad)

    def look_up_pairs(self, table: bytes, quad: Value) -> tuple[Value, Value]:
        """The table fills eight registers, and one instruction chooses from two. Gathers are far slower."""
        parts = [
            Value(Constant(SHORTS, part)) for part in np.frombuffer(table, "<i2").reshape(8, -1).tolist()
        ]

        def find(codes: Value) -> Value:
            found = [
                ir.call("llvm.x86.avx512.vpermi2var.hi.512", SHORTS, low, codes, high)
                for low, high in zip(parts[::2], parts[1::2], strict=True)
            ]
            for bit in 64, 128:
                clear = (codes & bit).compare("==", 0)
                found = [ir.select(clear, *pair) for pair in zip(found[::2], found[1::2], strict=True)]
            return found[0]

        even, odd = find(quad.bits_as(SHORTS)), find(quad.bits_as(SHORTS) >> 8)
        return (even & 255 | odd << 8).bits_as(INTS), (even >> 8 | odd & -256).bits_as(INTS)


def _avx2(name: str, element: object, *operands: Value) -> Value:
    register = VectorType(element, 256 // element.width)  # type: ignore[attr-defined]
    return ir.piecewise(256, lambda *pieces: ir.call(f"llvm.x86.avx2.{name}", register, *pieces), *operands)


def _widen_pairs(shorts: Value) -> Value:
    return _avx2("pmadd.wd", I32, shorts, ir.like(1, SHORTS))


class _Avx2(Dot):
    def look_up(self, table: Sequence[int], quad: Value) -> Value:
        return self._shuffle_bytes("llvm.x86.avx2.pshuf.b", 256, table, quad)


class Avx2Narrow(_Avx2, _UnsignedDot):
    """Codes of up to 7 bits: one or more quads' products fit in 16 bits before they must be widened."""

    few_rows = 4

    def add(self, sums: Value, weights: Value, activations: Value) -> Value:
        return sums + _avx2("pmadd.ub.sw", I16, weights, activations)

    def in_order(self, sums: Value, rows: int) -> Value:
        return ir.pinned(sums) if rows > 1 else sums

    def add_all(self, sums: Sums, weights: Quads, rows: Sequence[Value], offset: int) -> Sums:
        run = 2 ** (7 - self.bits)
        remaining = iter(weights)
        while some := list(islice(remaining, run)):
            shorts = super().add_all([[ir.like(0, SHORTS)] * len(row) for row in sums], some, rows, offset)
            offset += 4 * run
            sums = [
                [total + _widen_pairs(pairs) for total, pairs in zip(*row, strict=True)]
                for row in zip(sums, shorts, strict=True)
            ]
        return sums


class Avx2Wide(_Avx2):
    """Full bytes would saturate, so the weights' signs move onto the activations."""

    def add(self, sums: Value, weights: Value, activations: Value) -> Value:
        sizes = ir.call(f"llvm.abs.v{4 * LANES}i8", BYTES, weights, ir.like(0, ir.MASK.element))
        return sums + _widen_pairs(
            _avx2("pmadd.ub.sw", I16, sizes, _avx2("psign.b", I8, activations, weights))
        )

    def in_order(self, sums: Value, rows: int) -> Value:
        return ir.pinned(sums)


class ArmDot(Dot):
    def add(self, sums: Value, weights: Value, activations: Value) -> Value:
        def sdot(*pieces: Value) -> Value:
            return ir.call("llvm.aarch64.neon.sdot.v4i32.v16i8", VectorType(I32, 4), *pieces)

        return ir.piecewise(128, sdot, sums, weights, activations)

    def look_up(self, table: Sequence[int], quad: Value) -> Value:
        return self._shuffle_bytes("llvm.aarch64.neon.tbl1.v16i8", 128, table, quad)


def dot_for(kind: WeightType) -> Dot:
    bits, zero = kind.bits, kind.zero
    if kind.codebook:  # its entries are what is multiplied
        size_bits = max(map(abs, kind.codebook)).bit_length()
        bits, zero = size_bits + 1, 1 << size_bits
    paths = {"avx512-vnni": Vnni, "avx2": Avx2Wide if bits == 8 else Avx2Narrow, "arm-dot": ArmDot}
    return paths.get(ISA.name, Dot)(bits, zero)
