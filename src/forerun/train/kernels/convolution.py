"""DFlash2's convolution along a block, and its gradients. A program's tile is `[rows, groups, GROUP]`."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.backends.gpu.kernels.common import Pointer, Tile
from forerun.train.kernels.common import new_rows, padded, tiles

ROWS, COLUMNS = 16, 128


@triton.jit
def _shifted(
    x: Pointer, place: Tile, row: Tile, real: Tile, BY: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> Tile:
    """The rows that stand `BY` later, or zeros where that is outside the block."""
    offset = row % BLOCK + BY
    return tl.load(x + place + BY * WIDTH, real & (offset >= 0) & (offset < BLOCK), 0).to(tl.float32)


@triton.jit
def _convolve(
    x: Pointer,
    bases: Pointer,
    extras: Pointer,
    out: Pointer,
    d_x: Pointer,
    d_bases: Pointer,
    d_extras: Pointer,
    rows: int,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_PADDED: tl.constexpr,
) -> None:
    """Writes `out`; or, given places for the gradients, reads the result's gradient from there.

    `d_bases` is `[tiles of rows, TAPS, WIDTH]`.
    """
    COUNT: tl.constexpr = WIDTH // GROUP
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None, None]
    group, member = (
        tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)[None, :, None],
        tl.arange(0, GROUP_PADDED)[None, None, :],
    )
    column, has_column = group * GROUP + member, (group < COUNT) & (member < GROUP)
    place, real, has_group = row * WIDTH + column, (row < rows) & has_column, (row < rows) & (group < COUNT)
    total = tl.zeros((ROWS, GROUPS, GROUP_PADDED), tl.float32)
    for tap in tl.static_range(TAPS):
        base, extra = tl.load(bases + tap * WIDTH + column, has_column, 0), (row * TAPS + tap) * COUNT + group
        earlier = _shifted(x, place, row, real, -tap, WIDTH, BLOCK)
        if d_x is None:
            total += earlier * (base + tl.load(extras + extra, has_group, 0).to(tl.float32))
        else:
            kernel = base + _shifted(extras, extra, row, has_group, tap, TAPS * COUNT, BLOCK)
            total += _shifted(out, place, row, real, tap, WIDTH, BLOCK) * kernel
            d_kernel = earlier * _shifted(out, place, row, real, 0, WIDTH, BLOCK)
            tl.store(d_extras + extra, tl.sum(d_kernel, 2, keep_dims=True), has_group)
            own = d_bases + (tl.program_id(0) * TAPS + tap) * WIDTH + column
            tl.store(own, tl.sum(d_kernel, 0, keep_dims=True), has_column)
    if d_x is None:
        tl.store(out + place, total, real)
    else:
        tl.store(d_x + place, total, real)


def _launch(x: Tensor, bases: Tensor, extras: Tensor, block: int, *results: Tensor | None) -> None:
    (rows, width), (taps, count) = x.shape, extras.shape[1:]
    group = width // count
    groups = max(1, COLUMNS // padded(group))
    sizes = rows, width, group, taps, block, ROWS, groups, padded(group)
    _convolve[tiles(rows, ROWS), tiles(count, groups)](x, bases, extras, *results, *sizes)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, bases: Tensor, extras: Tensor, block: int) -> Tensor:
        context.save_for_backward(x, bases, extras)
        context.block, out = block, new_rows(x)
        _launch(x, bases, extras, block, out, None, None, None)
        return out

    @staticmethod
    def backward(context: Any, d_out: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, bases, extras = context.saved_tensors
        d_x, d_extras = torch.empty_like(x), torch.empty_like(extras)
        d_bases = bases.new_empty(tiles(len(x), ROWS), *bases.shape)
        _launch(x, bases, extras, context.block, d_out.contiguous(), d_x, d_bases, d_extras)
        return d_x, d_bases.sum(0), d_extras, None


def convolve_block(x: Tensor, bases: Tensor, extras: Tensor, block: int) -> Any:
    return _Convolution.apply(x.contiguous(), bases.contiguous(), extras.contiguous(), block)
