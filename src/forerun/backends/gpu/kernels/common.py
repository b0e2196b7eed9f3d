"""What several kernels share."""

from typing import Any, NamedTuple, TypeAlias

import triton
import triton.language as tl

Fixed: TypeAlias = tl.constexpr
Pointer: TypeAlias = tl.tensor
Tile: TypeAlias = tl.tensor

LARGEST_HALF = tl.constexpr(65504.0)
INFINITY = tl.constexpr(float("inf"))
LOWEST = tl.constexpr(-(2**31))
PREFETCH = tl.constexpr("{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }")


def fixed_all(*values: Any) -> list[Any]:
    return [*map(tl.constexpr, values)]


class Read(NamedTuple):
    """Rows in memory. A product's result is the sum of `parts` such arrays, `gap` apart."""

    at: Pointer
    stride: int
    gap: int = 0
    parts: Fixed = tl.constexpr(1)
    kind: Fixed = tl.constexpr("read")


class LateNorm(NamedTuple):
    """A norm commutes with a product. This divides the product of a row of `group` columns by its length."""

    x: Read
    squares: Read
    """Read without a mask, so every row that is asked for must exist."""
    eps: Fixed
    group: Fixed
    kind: Fixed = tl.constexpr("late norm")


@triton.jit
def summed(node: tl.tuple, row: Tile, columns: Tile, mask: Tile) -> Tile:
    """Rows in memory, or a product's result."""
    if node.kind == "late norm":
        at = node.squares.at + row * node.squares.stride
        squares = tl.load(at)
        for part in tl.static_range(1, node.squares.parts):
            squares += tl.load(at + part)
        value = summed(node.x, row, columns, mask) * tl.rsqrt(squares / node.group + node.eps)
    else:
        at = node.at + row * node.stride + columns
        value = tl.load(at, mask, 0)
        for part in tl.static_range(1, node.parts):
            value += tl.load(at + part * node.gap, mask, 0)
    return value


@triton.jit
def await_inputs(CHAINED: tl.constexpr) -> None:
    """A chained kernel starts while the one before it runs. Wait for that one, then let the next start.

    Before it, a kernel may read only weights, constants, the step's inputs and what was written two launches
    back, and must not return.
    """
    if CHAINED:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def prefetch(pointers: Tile, mask: Tile, CHAINED: tl.constexpr) -> None:
    """A hint to bring these addresses' cache lines into L2. It reads nothing, so it may precede the wait."""
    if CHAINED:
        tl.inline_asm_elementwise(PREFETCH, "=r,l,r", [pointers, mask.to(tl.int32)], tl.int32, False, 1)


@triton.jit
def finite_half(x: Tile) -> Tile:
    return tl.where(x == x, tl.minimum(tl.maximum(x, -LARGEST_HALF), LARGEST_HALF), 0.0).to(tl.float16)


@triton.jit
def log1p(x: Tile) -> Tile:
    """The ratio undoes the rounding of `1 + x`."""
    rounded = 1.0 + x
    return tl.where(rounded == 1.0, x, tl.log(rounded) * (x / (rounded - 1.0)))


@triton.jit
def softplus(x: Tile) -> Tile:
    return tl.maximum(x, 0.0) + log1p(tl.exp(-tl.abs(x)))


@triton.jit
def sigmoid(x: Tile) -> Tile:
    return 1.0 / (1.0 + tl.exp(-x))


@triton.jit
def tanh(x: Tile) -> Tile:
    return 1.0 - 2.0 / (1.0 + tl.exp(2.0 * x))


@triton.jit
def softmax(x: Tile, real: Tile, AXIS: tl.constexpr) -> Tile:
    """If the largest value is infinite, its equals share everything."""
    peak = tl.max(tl.where(real, x, -INFINITY), AXIS, keep_dims=True)
    weights = tl.where(real, tl.where(x == peak, 1.0, tl.exp(x - peak)), 0.0)
    return weights / tl.maximum(tl.sum(weights, AXIS, keep_dims=True), 1.0)


@triton.jit
def ordered(x: Tile) -> Tile:
    """Integers in the floats' order, with one zero. NaN comes last, and only `LOWEST` is below it."""
    bits = tl.where(x == 0.0, 0, x.to(tl.int32, bitcast=True))
    return tl.where(x == x, bits ^ (bits >> 31 & 0x7FFFFFFF), LOWEST + 1)


@triton.jit
def silu(x: Tile) -> Tile:
    return x / (1.0 + tl.exp(-x))


@triton.jit
def address(at: Pointer, offsets: Tile) -> Tile:
    """As an integer. AMD's compiler cannot choose between pointers into different arrays."""
    return at.to(tl.int64) + offsets * (at.dtype.element_ty.primitive_bitwidth // 8)


@triton.jit
def field(array: Read, row: Tile, column: Tile) -> Tile:
    return tl.load(array.at + row * array.stride + column)
