"""Norms, RoPE and gated units, with their gradients; the sum over a row's experts; and rounding to FP8."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.backends.gpu.kernels.common import Pointer, Tile
from forerun.contracts.ops import SILU, Activation
from forerun.train.kernels.common import dense_rows, new_rows, padded, tiles
from forerun.train.layers import FP8

VALUES = 2048  # in a program's tile
SUMMING_PROGRAMS = 1024  # share the rows when a norm's weights sum their gradient


@triton.jit
def _unit_runs(
    x: Pointer,
    run: Tile,
    column: Tile,
    real: Tile,
    stride: int,
    eps: float,
    PER_ROW: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[Tile, Tile]:
    """The runs at unit size, and the factor that took each there."""
    values = tl.load(x + run // PER_ROW * stride + run % PER_ROW * WIDTH + column, real, 0).to(tl.float32)
    factor = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
    return values * factor, factor


@triton.jit
def _norm(
    x: Pointer,
    weight: Pointer,
    out: Pointer,
    runs: int,
    stride: int,
    eps: float,
    PER_ROW: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    run = tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS)[:, None]
    column = tl.arange(0, PADDED)[None, :]
    real = (run < runs) & (column < WIDTH)
    unit, _ = _unit_runs(x, run, column, real, stride, eps, PER_ROW, WIDTH)
    tl.store(out + run * WIDTH + column, unit * tl.load(weight + column, column < WIDTH, 0), real)


@triton.jit
def _norm_backward(
    x: Pointer,
    weight: Pointer,
    d_out: Pointer,
    d_x: Pointer,
    d_weights: Pointer,
    runs: int,
    stride: int,
    eps: float,
    PER_ROW: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    """`d_weights` has a row for each program."""
    column = tl.arange(0, PADDED)[None, :]
    weights, total = tl.load(weight + column, column < WIDTH, 0), tl.zeros((RUNS, PADDED), tl.float32)
    for first in range(tl.program_id(0) * RUNS, runs, tl.num_programs(0) * RUNS):
        run = first + tl.arange(0, RUNS).to(tl.int64)[:, None]
        real = (run < runs) & (column < WIDTH)
        unit, factor = _unit_runs(x, run, column, real, stride, eps, PER_ROW, WIDTH)
        given = tl.load(d_out + run * WIDTH + column, real, 0).to(tl.float32)
        total += given * unit
        given *= weights
        along = tl.sum(given * unit, 1, keep_dims=True) / WIDTH
        tl.store(d_x + run * WIDTH + column, (given - unit * along) * factor, real)
    tl.store(d_weights + tl.program_id(0) * WIDTH + column, tl.sum(total, 0, keep_dims=True), column < WIDTH)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        width, out = len(weight), new_rows(x)
        runs, each = x.numel() // width, max(1, VALUES // padded(width))
        context.sizes = runs, x.stride(0), eps, x.shape[1] // width, width, padded(width), each
        context.tiles, context.warps = tiles(runs, each), min(16, padded(width) * each // 512)
        context.save_for_backward(x, weight)
        _norm[(context.tiles,)](x, weight, out, *context.sizes, num_warps=context.warps)
        return out

    @staticmethod
    def backward(context: Any, d_out: Tensor) -> tuple[Tensor, Tensor, None]:
        (x, weight), programs = context.saved_tensors, min(context.tiles, SUMMING_PROGRAMS)
        d_x, d_weights = x.new_empty(x.shape), weight.new_empty(programs, len(weight))
        arguments = x, weight, d_out.contiguous(), d_x, d_weights, *context.sizes
        _norm_backward[(programs,)](*arguments, num_warps=context.warps)
        return d_x, d_weights.sum(0), None


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Any:
    return _Norm.apply(dense_rows(x), weight, eps)


@triton.jit
def _turn(
    x: Pointer,
    cos_sin: Pointer,
    out: Pointer,
    stride: int,
    direction: float,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    HEADS_PADDED: tl.constexpr,
    PAIRS_PADDED: tl.constexpr,
    REST_PADDED: tl.constexpr,
) -> None:
    row, head = tl.program_id(0).to(tl.int64), tl.arange(0, HEADS_PADDED)[:, None]
    source, target = x + row * stride + head * DIM, out + (row * HEADS + head) * DIM
    pair = tl.arange(0, PAIRS_PADDED)[None, :]
    real = (head < HEADS) & (pair < PAIRS)
    cos = tl.load(cos_sin + row * 2 * PAIRS + pair, pair < PAIRS)
    sin = tl.load(cos_sin + row * 2 * PAIRS + PAIRS + pair, pair < PAIRS) * direction
    low, high = (
        tl.load(source + pair, real).to(tl.float32),
        tl.load(source + PAIRS + pair, real).to(tl.float32),
    )
    tl.store(target + pair, low * cos - high * sin, real)
    tl.store(target + PAIRS + pair, high * cos + low * sin, real)
    if DIM > 2 * PAIRS:
        rest = 2 * PAIRS + tl.arange(0, REST_PADDED)[None, :]
        passing = (head < HEADS) & (rest < DIM)
        tl.store(target + rest, tl.load(source + rest, passing), passing)


def _turned(x: Tensor, cos_sin: Tensor, head_dim: int, direction: float) -> Tensor:
    x, out, heads, pairs = dense_rows(x), new_rows(x), x.shape[1] // head_dim, cos_sin.shape[1] // 2
    sizes = heads, head_dim, pairs, padded(heads), padded(pairs), padded(head_dim - 2 * pairs)
    _turn[(len(x),)](x, cos_sin.contiguous(), out, x.stride(0), direction, *sizes)
    return out


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, cos_sin: Tensor, head_dim: int) -> Tensor:
        context.rotation = cos_sin, head_dim
        return _turned(x, cos_sin, head_dim, 1.0)

    @staticmethod
    def backward(context: Any, d_out: Tensor) -> tuple[Tensor, None, None]:
        cos_sin, head_dim = context.rotation
        return _turned(d_out, cos_sin, head_dim, -1.0), None, None


def rope(x: Tensor, cos_sin: Tensor, head_dim: int) -> Any:
    return _Rope.apply(x, cos_sin, head_dim)


@triton.jit
def _gated(
    gates: Pointer,
    ups: Pointer,
    out: Pointer,
    d_gates: Pointer,
    d_ups: Pointer,
    rows: int,
    gate_stride: int,
    up_stride: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    SHIFT: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    """Writes `out`; or, given places for the gradients, reads the result's gradient from there."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    real, place = (row < rows) & (column < WIDTH), row * WIDTH + column
    gate = tl.load(gates + row * gate_stride + column, real, 0).to(tl.float32)
    up = tl.load(ups + row * up_stride + column, real, 0).to(tl.float32)
    if LIMIT > 0:
        gate, up = tl.minimum(gate, LIMIT), tl.minimum(tl.maximum(up, -LIMIT), LIMIT)
    opening = tl.sigmoid(gate * (SLOPE + CUBIC * gate * gate))
    if d_gates is None:
        tl.store(out + place, gate * opening * (up + SHIFT), real)
    else:
        given = tl.load(out + place, real, 0).to(tl.float32)
        slope = opening + gate * opening * (1 - opening) * (SLOPE + 3 * CUBIC * gate * gate)
        tl.store(d_gates + place, given * (up + SHIFT) * slope, real)
        tl.store(d_ups + place, given * gate * opening, real)


def _launch_gated(gate: Tensor, up: Tensor, activation: Activation, *results: Tensor | None) -> None:
    (rows, width), columns = gate.shape, min(padded(gate.shape[1]), 512)
    sizes = rows, gate.stride(0), up.stride(0), width, VALUES // columns, columns
    constants = activation.slope, activation.cubic, activation.shift, activation.limit
    _gated[tiles(rows, VALUES // columns), tiles(width, columns)](gate, up, *results, *sizes, *constants)


class _Glu(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        context.save_for_backward(gate, up)
        context.activation, out = activation, new_rows(gate)
        _launch_gated(gate, up, activation, out, None, None)
        return out

    @staticmethod
    def backward(context: Any, d_out: Tensor) -> tuple[Tensor, Tensor, None]:
        assert not context.activation.limit, "no drafter has a limit"
        gate, up = context.saved_tensors
        d_gate, d_up = gate.new_empty(gate.shape), up.new_empty(up.shape)
        _launch_gated(gate, up, context.activation, d_out.contiguous(), d_gate, d_up)
        return d_gate, d_up, None


def glu(gate: Tensor, up: Tensor, activation: Activation = SILU) -> Any:
    return _Glu.apply(dense_rows(gate), dense_rows(up), activation)


@triton.jit
def _sum_shares(
    results: Pointer,
    shares: Pointer,
    out: Pointer,
    stride: int,
    USED: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for place in tl.static_range(USED):
        result = tl.load(results + (row * USED + place) * stride + column, column < WIDTH, 0)
        total += tl.load(shares + row * USED + place) * result.to(tl.float32)
    tl.store(out + row * WIDTH + column, total, column < WIDTH)


def sum_shares(results: Tensor, shares: Tensor) -> Tensor:
    (rows, used), width = shares.shape, results.shape[1]
    out, columns = new_rows(results, rows, width), min(padded(width), 1024)
    arguments = results, shares.contiguous(), out, results.stride(0), used, width, columns
    _sum_shares[rows, tiles(width, columns)](*arguments)
    return out


@triton.jit
def _to_fp8(
    x: Pointer,
    codes: Pointer,
    scales: Pointer,
    stride: int,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    LARGEST: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    values = tl.load(x + row * stride + column, column < WIDTH, 0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)), 1e-20) / LARGEST
    tl.store(codes + row * WIDTH + column, (values * (1 / scale)).to(tl.float8e4nv), column < WIDTH)
    tl.store(scales + row, scale)


def to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    x, (rows, width) = dense_rows(x), x.shape
    codes, scales = x.new_empty(rows, width, dtype=FP8), x.new_empty(rows, 1, dtype=torch.float32)
    sizes = width, padded(width), torch.finfo(FP8).max
    _to_fp8[(rows,)](x, codes, scales, x.stride(0), *sizes, num_warps=min(32, padded(width // 2048, 4)))
    return codes, scales
