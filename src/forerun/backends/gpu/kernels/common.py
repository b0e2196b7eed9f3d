"""What several kernels share."""

from typing import NamedTuple, TypeAlias

import triton
import triton.language as tl

Fixed: TypeAlias = tl.constexpr
Pointer: TypeAlias = tl.tensor
Tile: TypeAlias = tl.tensor

LARGEST_HALF = tl.constexpr(65504.0)
INFINITY = tl.constexpr(float("inf"))


class Read(NamedTuple):
    """Rows in memory. A product's result is the sum of `parts` such arrays, `gap` apart."""

    at: Pointer
    stride: int
    gap: int = 0
    parts: Fixed = tl.constexpr(1)
    kind: Fixed = tl.constexpr("read")


@triton.jit
def await_inputs(CHAINED: tl.constexpr) -> None:
    """A chained kernel starts while the one before it runs. Wait for that one, then let the next start.

    Before it, a kernel may read only weights, constants and the step's inputs, and must not return.
    """
    if CHAINED:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def finite_half(x: Tile) -> Tile:
    return tl.where(x == x, tl.minimum(tl.maximum(x, -LARGEST_HALF), LARGEST_HALF), 0.0).to(tl.float16)


@triton.jit
def log1p(x: Tile) -> Tile:
    """The ratio undoes the rounding of `1 + x`."""
    rounded = 1.0 + x
    return tl.where(rounded == 1.0, x, tl.log(rounded) * (x / (rounded - 1.0)))


@triton.jit
def silu(x: Tile) -> Tile:
    return x / (1.0 + tl.exp(-x))


@triton.jit
def field(array: Read, row: Tile, column: Tile) -> Tile:
    return tl.load(array.at + row * array.stride + column)
