"""LLVM values with Python's operators, for the inner loops that are generated rather than compiled by Numba.

Python control flow around these values runs while compiling, so it unrolls; `repeat` and `cases` make
loops and branches that run in the kernel. Nothing here permits LLVM to reorder float arithmetic.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir as ir
from numba.core import cgutils

from forerun.backends.cpu.kernels.target import ISA
from forerun.backends.cpu.layout import LANES

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()
FLOATS, INTS, MASK = (ir.VectorType(element, LANES) for element in (F32, I32, ir.IntType(1)))
F16S = ir.VectorType(I16, LANES)
SHORTS = ir.VectorType(I16, 2 * LANES)
BYTES = ir.VectorType(I8, 4 * LANES)

_builders: list[Any] = []


def builder() -> Any:
    return _builders[-1]


@contextmanager
def building(llvm_builder: Any) -> Iterator[None]:
    _builders.append(llvm_builder)
    try:
        yield
    finally:
        _builders.pop()


def _is_float(kind: Any) -> bool:
    return isinstance(getattr(kind, "element", kind), ir.FloatType)


def _operator(on_ints: str, on_floats: str = "") -> Callable[["Value", "Value | float"], "Value"]:
    def apply(left: "Value", right: "Value | float") -> "Value":
        instruction = getattr(builder(), on_floats if _is_float(left.type) else on_ints)
        return Value(instruction(left.llvm, like(right, left.type).llvm))

    return apply


class Value:
    """A scalar or a vector. A right operand may be a scalar or a Python number. `>>` shifts in zeros."""

    def __init__(self, llvm: Any) -> None:
        self.llvm = llvm
        self.type = llvm.type

    __add__ = _operator("add", "fadd")
    __sub__ = _operator("sub", "fsub")
    __mul__ = _operator("mul", "fmul")
    __floordiv__ = _operator("udiv")
    __truediv__ = _operator("", "fdiv")
    __and__ = _operator("and_")
    __or__ = _operator("or_")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr")
    shift_signed = _operator("ashr")

    def compare(self, relation: str, other: "Value | float") -> "Value":
        instruction = builder().fcmp_ordered if _is_float(self.type) else builder().icmp_signed
        return Value(instruction(relation, self.llvm, like(other, self.type).llvm))

    def bits_as(self, kind: Any) -> "Value":
        return Value(builder().bitcast(self.llvm, kind))

    def widened(self, kind: Any) -> "Value":
        """Unsigned integers, with more bits."""
        return Value(builder().zext(self.llvm, kind))

    def to_floats(self) -> "Value":
        return Value(builder().sitofp(self.llvm, FLOATS))

    def lane(self, index: "Value | int") -> "Value":
        return Value(builder().extract_element(self.llvm, like(index, I64).llvm))

    def fields(self) -> list["Value"]:
        """The members of a record."""
        return [Value(builder().extract_value(self.llvm, i)) for i in range(len(self.type.elements))]

    def shuffle(self, order: Iterable[int], other: "Value | None" = None) -> "Value":
        pattern = _pattern(tuple(order))
        return Value(builder().shuffle_vector(self.llvm, (other or self).llvm, pattern))


@functools.cache  # llvmlite is slow to build and print a vector's elements, but prints each object only once
def _pattern(lanes: tuple[int, ...]) -> Any:
    return ir.Constant(ir.VectorType(I32, len(lanes)), lanes if any(lanes) else None)


@functools.cache
def _constant(kind: Any, number: float, _text: str) -> Value:
    """The text tells -0.0 from 0.0."""
    return Value(ir.Constant(kind, [number] * kind.count if isinstance(kind, ir.VectorType) else number))


def like(value: Value | float, kind: Any) -> Value:
    """A number or a scalar in every lane of `kind`."""
    is_vector = isinstance(kind, ir.VectorType)
    if not isinstance(value, Value):
        number = float(value) if _is_float(kind) else value
        return _constant(kind, number, str(number))
    if not is_vector or isinstance(value.type, ir.VectorType):
        return value
    first = Value(builder().insert_element(ir.Constant(kind, None), value.llvm, I32(0)))
    return first.shuffle([0] * kind.count)


def call(name: str, result: Any, *arguments: Value) -> Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder().module, signature, name)
    return Value(builder().call(function, [argument.llvm for argument in arguments]))


def select(mask: Value, yes: Value, no: Value | float) -> Value:
    return Value(builder().select(mask.llvm, yes.llvm, like(no, yes.type).llvm))


def fma(x: Value, y: Value | float, z: Value | float) -> Value:
    if ISA.portable:
        return x * y + z
    return call(f"llvm.fma.v{LANES}f32", FLOATS, x, like(y, FLOATS), like(z, FLOATS))


def fold_to(lanes: int, x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Reduce a vector to so many lanes, by halves."""
    while (half := x.type.count // 2) >= lanes:
        x = combine(x.shuffle(range(half)), x.shuffle(range(half, 2 * half)))
    return x


def fold(x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    return fold_to(1, x, combine).lane(0)


def piecewise(bits: int, function: Callable[..., Value], *vectors: Value) -> Value:
    """Apply an instruction on `bits`-wide registers to wider vectors."""
    count = 32 * LANES // bits
    if count == 1:
        return function(*vectors)
    cuts = [
        [v.shuffle(range(i * v.type.count // count, (i + 1) * v.type.count // count)) for v in vectors]
        for i in range(count)
    ]
    pieces = [function(*cut) for cut in cuts]
    while len(pieces) > 1:
        pairs = zip(pieces[::2], pieces[1::2], strict=True)
        pieces = [low.shuffle(range(2 * low.type.count), high) for low, high in pairs]
    return pieces[0]


# Memory. Offsets count bytes.


def at(pointer: Value, offset: Value | int) -> Value:
    start = builder().bitcast(pointer.llvm, I8.as_pointer())
    return Value(builder().gep(start, [like(offset, I64).llvm]) if offset != 0 else start)


def load(kind: Any, pointer: Value, offset: Value | int = 0) -> Value:
    return Value(builder().load(at(pointer, offset).bits_as(kind.as_pointer()).llvm, align=1))


def store(value: Value, pointer: Value, offset: Value | int = 0) -> None:
    builder().store(value.llvm, at(pointer, offset).bits_as(value.type.as_pointer()).llvm, align=1)


def prefetch(pointer: Value, offset: Value | int, level: int = 1) -> None:
    """Ask for a line in cache `level`. Any address is allowed."""
    flags = (like(flag, I32) for flag in (0, 4 - level, 1))
    call("llvm.prefetch.p0", ir.VoidType(), at(pointer, offset), *flags)


def _stack_slot(kind: Any) -> Any:
    """Not cleared, unlike Numba's: a product has many, and a task uses few."""
    with builder().goto_entry_block():
        return builder().alloca(kind)


def local(vectors: int) -> Value:
    """Room for vectors on the stack."""
    return Value(_stack_slot(ir.ArrayType(FLOATS, vectors)))


def table(data: bytes) -> Value:
    """A pointer to constant bytes."""
    name = builder().module.get_unique_name("table")
    return Value(cgutils.global_constant(builder(), name, cgutils.make_bytearray(data)))


def widen_halves(bits: Value) -> Value:
    """F16 bit patterns to floats. The portable path takes them to be finite."""
    if not ISA.portable:
        return Value(builder().fpext(bits.bits_as(ir.VectorType(ir.HalfType(), LANES)).llvm, FLOATS))
    wide = Value(builder().zext(bits.llvm, INTS))
    normal = (((wide & 0x7FFF) << 13) + (112 << 23)).bits_as(FLOATS)
    size = select((wide & 0x7C00).compare("==", 0), (wide & 0x3FF).to_floats() * 2.0**-24, normal)
    return (size.bits_as(INTS) | (wide & 0x8000) << 16).bits_as(FLOATS)


def narrow_to_halves(x: Value) -> Value:
    """Floats within F16's range to F16 bit patterns, rounded to even."""
    if not ISA.portable:
        return Value(builder().fptrunc(x.llvm, ir.VectorType(ir.HalfType(), LANES))).bits_as(F16S)
    size = x.bits_as(INTS) & 0x7FFFFFFF
    normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13
    subnormal = (size.bits_as(FLOATS) + 0.5).bits_as(INTS) & 0x7FF  # at 0.5, a float's last bit is 2**-24
    bits = select(size.compare("<", 113 << 23), subnormal, normal) | x.bits_as(INTS) >> 16 & 0x8000
    return Value(builder().trunc(bits.llvm, F16S))


# Holding the optimiser back, where its idea of a good order is slower


def pinned(vector: Value) -> Value:
    """On x86: a vector that is computed here, in program order with the other pinned ones."""
    bits, constraint = (512, "=v,0") if "avx512f" in ISA.needs else (256, "=x,0")

    def pin(register: Value) -> Value:
        signature = ir.FunctionType(register.type, [register.type])
        return Value(builder().asm(signature, "", constraint, [register.llvm], True))

    return piecewise(bits, pin, vector)


def forget_memory() -> None:
    """Load anew after this point, rather than keep values in registers."""
    builder().asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], True)


def in_memory(vectors: int) -> Value:
    """Room on the stack whose vectors stay there. LLVM would take them into registers, and spill others."""
    return opaque(at(local(vectors), 0))


def opaque(pointer: Value) -> Value:
    """The same address, in a register of its own. On Intel, adding two registers makes a load dearer."""
    signature = ir.FunctionType(pointer.type, [pointer.type])
    return Value(builder().asm(signature, "", "=r,0", [pointer.llvm], False))


# Control flow


class Variable:
    """A value that changes inside a loop."""

    def __init__(self, initial: Value | None = None, home: Value | None = None) -> None:
        """It lives in a register, unless it is the vector of floats at `home`."""
        self._slot = home.bits_as(FLOATS.as_pointer()).llvm if home else _stack_slot(initial and initial.type)
        if initial:
            self.value = initial

    @property
    def value(self) -> Value:
        return Value(builder().load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        builder().store(new.llvm, self._slot)


@contextmanager
def repeat(count: Value | int) -> Iterator[Value]:
    with cgutils.for_range(builder(), like(count, I64).llvm) as loop:
        yield Value(loop.index)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with builder().if_then(condition.llvm, likely=True):
        yield


@contextmanager
def while_(condition: Callable[[], Value]) -> Iterator[None]:
    test = builder().append_basic_block("while")
    builder().branch(test)
    builder().position_at_end(test)
    with when(condition()):
        yield
        builder().branch(test)


def cases(selector: Value, options: Sequence[int]) -> Iterator[int]:
    """Generate the loop's body once for each option, and run the one that equals `selector`."""
    end = builder().append_basic_block("end")
    switch = builder().switch(selector.llvm, end)
    for option in options:
        block = builder().append_basic_block(f"case{option}")
        switch.add_case(I64(option), block)
        builder().position_at_end(block)
        yield option
        builder().branch(end)
    builder().position_at_end(end)
