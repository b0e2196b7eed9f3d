"""Matrices that stay on a GPU as its inference backend packs them (see `backends/gpu/layout.py`)."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.backends.common.memory import round_up
from forerun.backends.gpu import layout, weights
from forerun.backends.gpu.device import Device, current_card
from forerun.backends.gpu.kernels.common import Pointer, Tile, finite_half
from forerun.backends.gpu.kernels.unpack import BLOCK, LANES, SLICE, Slab, half_lines, weight_tile
from forerun.backends.gpu.kernels.words import beside
from forerun.backends.gpu.memory import Place
from forerun.contracts.progress import Progress
from forerun.train.kernels.common import dense_rows, padded, tiles
from forerun.train.layers import product_dtype
from forerun.weights.stored import StoredTensor

UNPACKED_LINES, STAGED_ROWS, EXPERT_OUTPUTS = 16, 8, 64


@triton.jit
def _transposed(lines: Tile, FIRST: tl.constexpr) -> Tile:
    """Each line as `[FIRST, any]`, transposed: that turns columns into places, or back."""
    by_first = tl.reshape(lines, (lines.shape[0], FIRST, BLOCK // FIRST))
    return tl.reshape(tl.permute(by_first, (0, 2, 1)), (lines.shape[0], BLOCK))


@triton.jit
def _unpack(slab: Slab, out: Pointer, columns: int, LINES: tl.constexpr, PTX: tl.constexpr) -> None:
    first, block = tl.program_id(0).to(tl.int64) * LINES, tl.program_id(1)
    line = block.to(tl.int64) * slab.rows + first
    if slab.form.low_bits == 16:
        places = beside(half_lines(slab, line, LINES, 0), half_lines(slab, line, LINES, 1))
    else:
        places = weight_tile(slab, line, LINES, 0, BLOCK // SLICE, PTX)
    row, column = (
        slab.first + first + tl.arange(0, LINES)[:, None],
        block * BLOCK + tl.arange(0, BLOCK)[None, :],
    )
    tl.store(
        out + row * columns + column, _transposed(places, BLOCK // LANES).to(tl.float32), column < columns
    )


@triton.jit
def _stage(x: Pointer, out: Pointer, rows: int, columns: int, stride: int, ROWS: tl.constexpr) -> None:
    """To F16, in the weights' order, filling whole blocks."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    values = finite_half(
        tl.load(x + row * stride + column, (row < rows) & (column < columns), 0).to(tl.float32)
    )
    tl.store(out + row * tl.num_programs(1) * BLOCK + column, _transposed(values, LANES), row < rows)


@triton.jit
def _by_expert(
    slab: Slab,
    staged: Pointer,
    order: Pointer,
    bounds: Pointer,
    out: Pointer,
    stride: int,
    EXPERTS: tl.constexpr,
    EXPERTS_PADDED: tl.constexpr,
    BLOCKS: tl.constexpr,
    USED: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """The grid is (tiles of outputs, tiles of assignments). No tile has assignments of two experts."""
    experts, tile = tl.arange(0, EXPERTS_PADDED), tl.program_id(1)
    counts = tl.load(bounds + experts + 1, experts < EXPERTS, 0) - tl.load(
        bounds + experts, experts < EXPERTS, 0
    )
    own_tiles = tl.cdiv(counts.to(tl.int32), ROWS)
    earlier = tl.cumsum(own_tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32))
    if expert < EXPERTS:
        ranks = (
            tl.load(bounds + expert)
            + (tile - tl.sum(tl.where(earlier, own_tiles, 0))) * ROWS
            + tl.arange(0, ROWS)
        )
        real = ranks < tl.load(bounds + expert + 1)
        assignments = tl.load(order + ranks, real, 0)
        rows = staged + (assignments // USED * (BLOCKS * BLOCK))[None, :]
        output = tl.program_id(0) * OUTPUTS
        first_line, sums = expert * slab.height + output, tl.zeros((OUTPUTS, ROWS), tl.float32)
        if slab.form.low_bits == 16:
            for half in range(2 * BLOCKS):
                line = tl.cast(half // 2 * slab.rows + first_line, tl.int64)
                inputs = tl.load(rows + half * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[:, None])
                sums = tl.dot(half_lines(slab, line, OUTPUTS, half % 2), inputs, sums)
        else:
            for block in tl.range(BLOCKS, num_stages=2):
                line = tl.cast(block * slab.rows + first_line, tl.int64)
                for index in tl.static_range(BLOCK // SLICE):
                    inputs = tl.load(rows + block * BLOCK + index * SLICE + tl.arange(0, SLICE)[:, None])
                    sums = tl.dot(weight_tile(slab, line, OUTPUTS, index, 1, PTX), inputs, sums)
        outputs = slab.first + output + tl.arange(0, OUTPUTS)[:, None]
        tl.store(out + assignments[None, :] * stride + outputs, sums, real[None, :])


class Packed:
    """A matrix that has been loaded."""

    def __init__(self, matrix: weights.PackedMatrix, device: Device) -> None:
        self.starts, self._matrix, self._device = matrix.starts, matrix, device
        self._slabs = [
            Slab._make(each.tensor() if isinstance(each, Place) else each for each in slab)
            for slab in matrix.slabs
        ]

    def unpack(self) -> Tensor:
        matrix = self._matrix
        out = self._new(matrix.outputs, matrix.columns)
        for slab in self._slabs:
            grid = slab.height // UNPACKED_LINES, matrix.blocks
            _unpack[grid](slab, out, matrix.columns, UNPACKED_LINES, self._device.tuning.ptx)
        return out[: matrix.starts[-1] + round_up(matrix.parts[-1].rows, 16)]

    def by_expert(self, x: Tensor, order: Tensor, bounds: Tensor) -> Tensor:
        """A row for each assignment. Expert `e` has the assignments `order[bounds[e] : bounds[e + 1]]`."""
        matrix, x = self._matrix, dense_rows(x)
        staged = x.new_empty(len(x), matrix.blocks * layout.BLOCK, dtype=torch.float16)
        _stage[tiles(len(x), STAGED_ROWS), matrix.blocks](x, staged, *x.shape, x.stride(0), STAGED_ROWS)

        out, experts = self._new(len(order), matrix.outputs), matrix.copies
        most = 128 if self._device.card.shared_bytes > 200 << 10 else 64
        rows = min(most, padded(tiles(len(order), experts), 16))
        outputs = EXPERT_OUTPUTS * (2 if rows == 128 else 1)
        sizes = experts, padded(experts), matrix.blocks, len(order) // len(x), rows, outputs
        for slab in self._slabs:
            _by_expert[slab.height // outputs, min(len(order), len(order) // rows + experts)](
                slab, staged, order, bounds, out, matrix.outputs, *sizes, self._device.tuning.ptx,
                num_warps=outputs // 16, num_stages=2,
            )  # fmt: skip
        return out

    def _new(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=product_dtype(self._device.where), device=self._device.where)


def current_device() -> Device:
    return Device(current_card())


def load_packed(
    matrices: Sequence[tuple[Sequence[StoredTensor], int]], progress: Progress | None
) -> list[Packed]:
    """Each is its parts, and the count of experts in them. They share one block of memory."""
    device, declared = current_device(), [weights.PackedMatrix(*each) for each in matrices]
    weights.load(declared, device, progress)
    return [Packed(matrix, device) for matrix in declared]
