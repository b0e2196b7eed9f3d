"""Int8 dot products on each instruction set. They are exact, so every path gives the same integers.

Each multiplies a *quad* of weights, `[16 lanes, 4]` unsigned codes, by four signed activations that all
lanes share, and adds the four products into the lane.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, product
from typing import NamedTuple, TypeVar

import llvmlite.binding as llvm
import numpy as np
from llvmlite.ir import Constant, VectorType

from forerun.backends.cpu.kernels import ir
from forerun.backends.cpu.kernels.ir import BYTES, FLOATS, I8, I16, I32, I64, INTS, SHORTS, Value
from forerun.backends.cpu.kernels.target import ISA
from forerun.backends.cpu.kernels.vectors import ROUNDER
from forerun.backends.cpu.layout import LANES
from forerun.weights.quant import WeightType

T = TypeVar("T")
Sums = list[list[Value]]  # by row, then half
Operands = Iterable[Sequence[Value]]  # in the order of `Dot.prepare`, then by half


class Part(NamedTuple):
    """The columns of one row's staged step that one group of weights multiplies."""

    activations: Value
    """Points to their int8 values."""
    bias: Value
    """Points to what `bias_of` made of them."""


class Dot:
    """The portable path. Codes have `bits` bits and stand for `code - zero`; `zero` is 0 or mid-range."""

    few_rows = 2
    """Up to this many rows get code of their own. With more, unpacking a step once for a loop is faster."""
    batch = 2, 1
    """The rows and the halves that such a loop takes at a time."""
    keeps_step = False
    """Whether the registers hold the whole step's weights throughout the loop."""

    def __init__(self, bits: int, zero: int) -> None:
        self.bits, self.zero = bits, zero

    def prepare(self, quads: Iterable[Value]) -> Iterator[Value]:
        """The work on a group's weights that all rows share. It yields the operands of `multiply`."""
        return (quad.bits_as(BYTES) - self.zero for quad in quads)

    def multiply(self, weights: Operands, rows: Sequence[Part], halves: int) -> Sums:
        """The sum of `(code - zero) * activation` over a group's columns, for every row and half."""
        return self._add_all([[self._start(row)] * halves for row in rows], enumerate(weights), rows)

    def to_floats(self, sums: Value) -> Value:
        """Of what `multiply` returns."""
        return sums.to_floats()

    def _start(self, row: Part) -> Value:
        return ir.like(0, INTS)

    def _add_all(
        self, sums: Sums, quads: Iterable[tuple[int, Sequence[Value]]], rows: Sequence[Part]
    ) -> Sums:
        """`quads` come with their numbers."""
        for number, halves in quads:
            activations = (_in_every_lane(row, number) for row in rows)
            sums = [
                [self._in_order(self._add(*pair, x), len(rows)) for pair in zip(totals, halves, strict=True)]
                for totals, x in zip(sums, activations, strict=True)
            ]
        return sums

    def _add(self, sums: Value, weights: Value, activations: Value) -> Value:
        w, x = weights.bits_as(SHORTS), activations.bits_as(SHORTS)
        evens = (w << 8).shift_signed(8) * (x << 8).shift_signed(8)
        pairs = (evens + w.shift_signed(8) * x.shift_signed(8)).bits_as(INTS)
        return sums + (pairs << 16).shift_signed(16) + pairs.shift_signed(16)

    def _in_order(self, sums: Value, rows: int) -> Value:
        """Left alone, LLVM finishes one sum before it starts the next. On x86 that stalls or spills."""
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


def _in_every_lane(row: Part, quad: int) -> Value:
    return ir.like(ir.load(I32, row.activations, 4 * quad), INTS).bits_as(BYTES)


def _in_pairs(values: Iterable[T]) -> Iterator[tuple[T, T]]:
    remaining = iter(values)
    return zip(remaining, remaining, strict=True)


class _Avx(Dot):
    """What the x86 paths share. They multiply unsigned bytes by signed ones, so codes keep their zero."""

    def prepare(self, quads: Iterable[Value]) -> Iterator[Value]:
        return (quad.bits_as(BYTES) for quad in quads)

    def _in_order(self, sums: Value, rows: int) -> Value:
        return ir.pinned(sums)

    def look_up(self, table: Sequence[int], quad: Value) -> Value:
        return self._shuffle_bytes("llvm.x86.avx2.pshuf.b", 256, table, quad)


class _Vnni(_Avx):
    _register_bits: int

    def _start(self, row: Part) -> Value:
        bias = ir.like(ir.load(I32, row.bias), INTS)
        return bias.shift_signed(8 - self.bits) if self.zero else ir.like(0, INTS)

    def _add(self, sums: Value, weights: Value, activations: Value) -> Value:
        name = f"llvm.x86.avx512.vpdpbusd.{self._register_bits}"
        operand = BYTES if llvm.llvm_version_info[0] >= 22 else INTS
        return ir.piecewise(
            self._register_bits,
            lambda total, w, x: ir.call(name, total.type, total, w, x),
            *(sums, weights.bits_as(operand), activations.bits_as(operand)),
        )


class AvxVnni(_Vnni):
    """Sums start from `ROUNDER`'s bits, and so become floats by a subtraction.

    Intel converts on the two ports that multiply, but can subtract on a third.
    """

    few_rows, batch = 8, (2, 2)
    _register_bits = 256

    def to_floats(self, sums: Value) -> Value:
        return sums.bits_as(FLOATS) - ROUNDER

    def _start(self, row: Part) -> Value:
        return super()._start(row) + ir.like(ROUNDER, FLOATS).bits_as(INTS)


class Avx512Vnni(_Vnni):
    few_rows, batch, keeps_step = 8, (4, 2), True
    _register_bits = 512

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


class Avx2Narrow(_Avx):
    """Codes of up to 7 bits: the products of several quads are added in 16 bits before they are widened."""

    few_rows = 5

    def __init__(self, bits: int, zero: int, quads: int) -> None:
        """A group has so many `quads`."""
        super().__init__(bits, zero)
        self._quads = quads

    def multiply(self, weights: Operands, rows: Sequence[Part], halves: int) -> Sums:
        run, numbered = 2 ** (7 - self.bits), enumerate(weights)
        pair_sums = (ir.like(ir.load(I32, row.bias), INTS).bits_as(SHORTS) for row in rows)
        if self.zero and self._quads <= 2 * run:
            # Less their zero, codes are half as large, so the group's sums fit. On the way they may wrap.
            starts = [[pairs << self.bits - 1] * halves for pairs in pair_sums]
            return [[*map(_widen_pairs, row)] for row in self._add_all(starts, numbered, rows)]
        zero = ir.like(self.zero, SHORTS)
        sums = [
            [_avx2("pmadd.wd", I32, pairs, zero) if self.zero else ir.like(0, INTS)] * halves
            for pairs in pair_sums
        ]
        for _ in range(0, self._quads, run):
            shorts = self._add_all([[ir.like(0, SHORTS)] * halves] * len(rows), islice(numbered, run), rows)
            sums = [
                [total + _widen_pairs(pairs) for total, pairs in zip(*row, strict=True)]
                for row in zip(sums, shorts, strict=True)
            ]
        return sums

    def _add(self, sums: Value, weights: Value, activations: Value) -> Value:
        return sums + _avx2("pmadd.ub.sw", I16, weights, activations)

    def _in_order(self, sums: Value, rows: int) -> Value:
        return ir.pinned(sums) if rows > 1 else sums


class Avx2Wide(_Avx):
    """Full bytes would saturate, so the weights' signs move onto the activations."""

    few_rows, batch = 4, (4, 1)

    def prepare(self, quads: Iterable[Value]) -> Iterator[Value]:
        """Each quad's weights, and then their sizes."""
        for quad in quads:
            weights = quad.bits_as(BYTES) - self.zero
            yield weights
            yield ir.call(f"llvm.abs.v{4 * LANES}i8", BYTES, weights, ir.like(0, ir.MASK.element))

    def multiply(self, weights: Operands, rows: Sequence[Part], halves: int) -> Sums:
        sums = [[ir.like(0, INTS)] * halves for _ in rows]
        for number, (signs, sizes) in enumerate(_in_pairs(weights)):
            for row, totals in zip(rows, sums, strict=True):
                x = _in_every_lane(row, number)
                for h in range(halves):
                    signed = ir.pinned(_avx2("psign.b", I8, x, signs[h]))
                    pairs = _avx2("pmadd.ub.sw", I16, sizes[h], signed)
                    totals[h] = ir.pinned(totals[h] + _widen_pairs(pairs))
        return sums


def _neon(name: str, sums: Value, left: Value, right: Value) -> Value:
    intrinsic, register = f"llvm.aarch64.neon.{name}.v4i32.v16i8", VectorType(I32, 4)
    return ir.piecewise(128, lambda *pieces: ir.call(intrinsic, register, *pieces), sums, left, right)


class ArmDot(Dot):
    few_rows, batch = 4, (4, 1)

    def _add(self, sums: Value, weights: Value, activations: Value) -> Value:
        return _neon("sdot", sums, weights, activations)

    def look_up(self, table: Sequence[int], quad: Value) -> Value:
        return self._shuffle_bytes("llvm.aarch64.neon.tbl1.v16i8", 128, table, quad)


class ArmI8mm(ArmDot):
    """`smmla` multiplies `[2 rows, 8 columns]` by `[2 lanes, 8 columns]`, into `[2 rows, 2 lanes]`."""

    def prepare(self, quads: Iterable[Value]) -> Iterator[Value]:
        """Two quads become `[8 lanes, 8 columns]` twice: the low lanes, and then the high ones."""
        for first, second in _in_pairs(quad.bits_as(INTS) for quad in super().prepare(quads)):
            for lanes in range(LANES // 2), range(LANES // 2, LANES):
                order = (place for lane in lanes for place in (lane, LANES + lane))
                yield first.shuffle(order, second).bits_as(BYTES)

    def multiply(self, weights: Operands, rows: Sequence[Part], halves: int) -> Sums:
        pairs = list(
            _in_pairs([*rows, rows[-1]] if len(rows) % 2 else rows)
        )  # an odd row is paired with itself
        sums = [[[ir.like(0, INTS)] * 2 for _ in range(halves)] for _ in pairs]  # by pair, half, low or high
        for number, low_and_high in enumerate(_in_pairs(weights)):
            for pair, totals in zip(pairs, sums, strict=True):
                upper, lower = (ir.load(VectorType(I8, 8), row.activations, 8 * number) for row in pair)
                x = upper.shuffle([*range(16)] * 4, lower)
                for h, side in product(range(halves), range(2)):
                    totals[h][side] = _neon("smmla", totals[h][side], x, low_and_high[side][h])
        orders = [[4 * (lane // 2) + 2 * row + lane % 2 for lane in range(LANES)] for row in range(2)]
        by_row = [[low.shuffle(order, high) for low, high in totals] for totals in sums for order in orders]
        return by_row[: len(rows)]


def bias_of(sums: Value) -> Value:
    """What takes the codes' zero off, in 32 bits. `sums` has the activations' sums by place in a quad.

    It is -128 times their sum. AVX2 adds in 16 bits, and has minus the sums of places 0 to 1 and 2 to 3.
    """
    if ISA.name == "avx2":
        pairs = sums.shuffle([0, 2]) + sums.shuffle([1, 3])
        return Value(ir.builder().trunc((pairs * -1).llvm, VectorType(I16, 2))).bits_as(I32)
    return ir.fold(sums, Value.__add__) * -128


def dot_for(kind: WeightType, rows: int | None = None) -> Dot:
    """`rows` is their number, where the code is for just one number."""
    bits, zero = kind.bits, kind.zero
    if kind.codebook:  # its entries are what is multiplied
        size_bits = max(map(abs, kind.codebook)).bit_length()
        bits, zero = size_bits + 1, 1 << size_bits
    if ISA.name == "avx2" and bits < 8:
        return Avx2Narrow(bits, zero, kind.group // 4)
    paths = {
        "amx": Avx512Vnni,  # for the bands that are too thin for `amx.py`
        "avx512-vnni": Avx512Vnni,
        "avx-vnni": AvxVnni,
        "avx2": Avx2Wide,
        "arm-i8mm": ArmDot if rows == 1 else ArmI8mm,
        "arm-dot": ArmDot,
    }
    return paths.get(ISA.name, Dot)(bits, zero)
