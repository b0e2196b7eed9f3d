"""The vocabulary of the kernels: loads, stores and maths on 16 lanes. Indices count values, not bytes."""

import math
from typing import Any

from numba import types

from forerun.backends.cpu.kernels import ir
from forerun.backends.cpu.kernels.ir import FLOATS, INTS, Value
from forerun.backends.cpu.kernels.language import Pointer, Vector, floats, generated, helper, ints, mask
from forerun.backends.cpu.layout import LANES

index = types.int64
ROUNDER = 1.5 * 2**23
"""Adding this rounds a float to the nearest integer, which then sits in the low bits."""

_FLOAT_ONE = 127 << 23
_HALF_MAX = 65504.0


def _same(first: Any, *_others: Any) -> Any:
    return first


def _element(pointer: Value, offset: Value) -> Value:
    return Value(ir.builder().gep(pointer.llvm, [offset.llvm]))


advance = generated(_same, None, index)(_element)


@helper
def row(view: Any, number: int) -> Pointer:
    return advance(view.data, number * view.stride)


@generated(lambda pointer, _offset: ints if pointer.dtype == types.int32 else floats, None, index)
def load(pointer: Value, offset: Value) -> Value:
    return ir.load(INTS if pointer.type.pointee == ir.I32 else FLOATS, _element(pointer, offset))


@generated(types.void, None, index, None)
def store(pointer: Value, offset: Value, vector: Value) -> None:
    ir.store(vector, _element(pointer, offset))


@generated(types.void, None, index, floats)
def store_halves(pointer: Value, offset: Value, vector: Value) -> None:
    """Saturate, and turn NaN into a number: a stored value is always safe to multiply by zero."""
    finite = smaller(larger(vector, ir.like(-_HALF_MAX, FLOATS)), ir.like(_HALF_MAX, FLOATS))
    ir.store(ir.narrow_to_halves(finite), _element(pointer, offset))


@generated(floats, None, index)
def load_halves(pointer: Value, offset: Value) -> Value:
    return ir.widen_halves(ir.load(ir.F16S, _element(pointer, offset)))


@generated(types.void, None, index)
def prefetch(pointer: Value, offset: Value) -> None:
    ir.prefetch(_element(pointer, offset), 0)


def pointer_to(element: Any) -> Any:
    """A function for kernels that reads any pointer as one to `element`."""
    llvm = ir.F32 if element == types.float32 else ir.ir.IntType(element.bitwidth)
    return generated(types.CPointer(element), None)(lambda pointer: pointer.bits_as(llvm.as_pointer()))


as_halves, as_ints, as_floats = map(pointer_to, (types.uint16, types.int32, types.float32))


def larger(x: Value, y: Value) -> Value:
    """`y` if either is NaN."""
    return ir.select(x.compare(">", y), x, y)


def smaller(x: Value, y: Value) -> Value:
    return ir.select(x.compare("<", y), x, y)


maximum = generated(floats, floats, floats)(larger)
minimum = generated(floats, floats, floats)(smaller)
fma = generated(floats, floats, floats, floats)(ir.fma)
where = generated(floats, mask, floats, floats)(ir.select)
where_ints = generated(ints, mask, ints, ints)(ir.select)
spread = generated(floats, floats)(lambda x: x)
spread_int = generated(ints, ints)(lambda x: x)
bits_of = generated(ints, floats)(lambda x: x.bits_as(INTS))
floats_of = generated(floats, ints)(lambda x: x.bits_as(FLOATS))
to_floats = generated(floats, ints)(lambda x: x.to_floats())
square_root = generated(floats, floats)(lambda x: ir.call(f"llvm.sqrt.v{LANES}f32", FLOATS, x))
total = generated(types.float32, floats)(lambda x: ir.fold(x, Value.__add__))
peak = generated(types.float32, floats)(lambda x: ir.fold(x, larger))
least = generated(types.int32, ints)(lambda x: ir.fold(x, smaller))


@generated(ints, ints)
def count_from(first: Value) -> Value:
    return first + Value(ir.ir.Constant(INTS, list(range(LANES))))


@helper
def load_up_to(pointer: Pointer, offset: int, end: int, otherwise: float) -> Vector:
    """`otherwise` stands in the lanes from `end` on."""
    return where(count_from(offset) < end, load(pointer, offset), otherwise)


def _polynomial(x: Value, coefficients: list[float]) -> Value:
    """Lowest power first."""
    result = ir.like(coefficients[-1], FLOATS)
    for coefficient in reversed(coefficients[:-1]):
        result = ir.fma(result, x, coefficient)
    return result


@generated(floats, floats)
def exp(x: Value) -> Value:
    """Within 2e-7, exactly 1 at 0, exactly 0 below -80, and finite everywhere."""
    bounded = smaller(larger(x, ir.like(-80, FLOATS)), ir.like(88, FLOATS))
    shifted = ir.fma(bounded, math.log2(math.e), ROUNDER)
    power = shifted - ROUNDER
    ln2_high = 0.693359375  # few enough bits that its product with the power is exact
    rest = ir.fma(power, ln2_high - math.log(2), ir.fma(power, -ln2_high, bounded))
    two_to_power = ((shifted.bits_as(INTS) << 23) + _FLOAT_ONE).bits_as(FLOATS)
    result = _polynomial(rest, [1 / math.factorial(n) for n in range(7)]) * two_to_power
    return ir.select(x.compare(">", -80), result, 0)


def _twice_atanh(x: Value) -> Value:
    """`log((1 + x) / (1 - x))`, for `|x|` up to 0.18."""
    return _polynomial(x * x, [2 / n for n in (1, 3, 5, 7, 9)]) * x


twice_atanh = generated(floats, floats)(_twice_atanh)


@generated(floats, floats)
def log(x: Value) -> Value:
    """For positive, normal floats."""
    root_half = 0x3F3504F3
    power = (x.bits_as(INTS) - root_half).shift_signed(23)
    near_one = (x.bits_as(INTS) - (power << 23)).bits_as(FLOATS)
    return ir.fma(power.to_floats(), math.log(2), _twice_atanh((near_one - 1) / (near_one + 1)))


@helper
def softplus(x: Vector) -> Vector:
    small = exp(minimum(x, 0 - x))
    return maximum(x, 0) + where(small < 0.4, twice_atanh(small / (2 + small)), log(1 + small))
