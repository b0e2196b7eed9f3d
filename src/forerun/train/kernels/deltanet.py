"""Gated DeltaNet's convolution and recurrence."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.backends.gpu.kernels.common import Pointer, silu
from forerun.contracts.batch import Delta
from forerun.contracts.state import Recurrent
from forerun.train.kernels.common import dense_rows, new_rows, padded, tiles

LINES = 16  # of a head's matrix, each for one column of its values, that a program keeps in its registers


@triton.jit
def _convolve(
    store: Pointer,
    cells: Pointer,
    weights: Pointer,
    out: Pointer,
    stride: int,
    TAPS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for tap in tl.static_range(TAPS):
        cell = tl.load(cells + row * TAPS + tap)
        inputs = tl.load(store + cell * stride + column, (cell >= 0) & (column < WIDTH), 0).to(tl.float32)
        total += inputs * tl.load(weights + tap * WIDTH + column, column < WIDTH, 0)
    tl.store(out + row * WIDTH + column, silu(total), column < WIDTH)


def convolve_cells(store: Tensor, cells: Tensor, weights: Tensor) -> Tensor:
    (taps, width), store = weights.shape, dense_rows(store)
    out, columns = new_rows(store, len(cells), width), min(padded(width), 1024)
    arguments = store, cells.contiguous(), weights.contiguous(), out, store.stride(0), taps, width, columns
    _convolve[len(cells), tiles(width, columns)](*arguments)
    return out


@triton.jit
def _recur(
    queries: Pointer,
    keys: Pointer,
    values: Pointer,
    decays: Pointer,
    strengths: Pointer,
    bounds: Pointer,
    matrices: Pointer,
    positions: Pointer,
    out: Pointer,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TILED: tl.constexpr,
    KEY_PADDED: tl.constexpr,
    LINES: tl.constexpr,
) -> None:
    """The grid is (tiles of a head's values, heads, conversations). Without `matrices`, all start afresh."""
    head, conversation = tl.program_id(1), tl.program_id(2).to(tl.int64)
    key_head = head % KEY_HEADS if TILED else head // (HEADS // KEY_HEADS)
    line, column = tl.program_id(0) * LINES + tl.arange(0, LINES)[:, None], tl.arange(0, KEY_PADDED)[None, :]
    stored = ((conversation * HEADS + head) * VALUE_DIM + line) * KEY_DIM + column
    real = (line < VALUE_DIM) & (column < KEY_DIM)
    if matrices is None:
        matrix = tl.zeros((LINES, KEY_PADDED), tl.float32)
    else:
        matrix = tl.load(matrices + stored, real & (tl.load(positions + conversation) > 0), 0).to(tl.float32)
    for row in range(tl.load(bounds + conversation), tl.load(bounds + conversation + 1)):
        by_key, by_value = (
            (row * KEY_HEADS + key_head) * KEY_DIM + column,
            (row * HEADS + head) * VALUE_DIM + line,
        )
        q = tl.load(queries + by_key, column < KEY_DIM, 0).to(tl.float32)
        k = tl.load(keys + by_key, column < KEY_DIM, 0).to(tl.float32)
        v = tl.load(values + by_value, line < VALUE_DIM, 0).to(tl.float32)
        strength = tl.load(strengths + row * HEADS + head).to(tl.float32)
        matrix *= tl.load(decays + row * HEADS + head)
        matrix += strength * (v - tl.sum(matrix * k, 1, keep_dims=True)) * k
        tl.store(out + by_value, tl.sum(matrix * q, 1, keep_dims=True), line < VALUE_DIM)
    if matrices is not None:
        tl.store(matrices + stored, matrix, real)


def _launch(bounds: Tensor, inputs: Delta[Tensor], spec: Recurrent, *state: Tensor | None) -> Tensor:
    out = new_rows(inputs.values)
    sizes = spec.key_heads, spec.value_heads, spec.key_dim, spec.value_dim, spec.tiled, padded(spec.key_dim)
    _recur[tiles(spec.value_dim, LINES), spec.value_heads, len(bounds) - 1](
        *(each.contiguous() for each in inputs), bounds, *state, out, *sizes, LINES, num_warps=1
    )
    return out


def delta_packed(bounds: Tensor, inputs: Delta[Tensor], spec: Recurrent) -> Tensor:
    return _launch(bounds, inputs, spec, None, None)


def delta_step(matrices: Tensor, inputs: Delta[Tensor], spec: Recurrent, positions: Tensor) -> Tensor:
    bounds = torch.arange(len(matrices) + 1, device=matrices.device)
    return _launch(bounds, inputs, spec, matrices, positions.contiguous())
