"""All around the products: sorting, rounding, the activation and the final sum."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from forerun.backends.gpu.kernels.common import Fixed, Pointer, Read, Tile, await_inputs
from forerun.backends.gpu.offload.kernels.slabs import LANES, STEP

ROUNDER = tl.constexpr(1.5 * 2**23)
ROUNDER_BITS = tl.constexpr(0x4B400000)
"""An integer below 2**22 that is added to these bits is added to that float."""

STEPS = tl.constexpr(16)
"""Of 32 columns, that one program takes of a row."""

MEMBERS = tl.constexpr(2048)

_LOG2_E, _LN2_HIGH = tl.constexpr(math.log2(math.e)), tl.constexpr(0.693359375)
_LN2_REST = tl.constexpr(0.693359375 - math.log(2))


class Curve(NamedTuple):
    """`contracts.ops.Activation`."""

    slope: Fixed
    cubic: Fixed
    shift: Fixed
    limit: Fixed
    is_silu: Fixed


class Quantized(NamedTuple):
    """Rows, rounded to int8 in steps of 32 columns."""

    codes: Pointer
    """`[rows, steps, 32]`"""
    factors: Pointer
    """`[rows, steps, 4]`: the scale, and the sums of all the values, the first 16 and the last 16."""


class Groups(NamedTuple):
    members: Pointer
    """`[members]`, by expert."""
    spans: Pointer
    """`[experts, 2]`: where each group starts, and its size."""


@triton.jit
def _choices(chosen: Read, members: Tile, count: Tile, USED: tl.constexpr) -> Tile:
    return tl.load(chosen.at + members // USED * chosen.stride + members % USED, members < count, 2**30)


@triton.jit
def sort_members(
    chosen: Read, groups: Groups, uses: Pointer, length: Pointer, USED: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    """The grid is (experts). Each also adds its group's size to its count in `uses`."""
    await_inputs(CHAINED)
    expert, count = tl.program_id(0), tl.load(length) * USED
    start, size = 0, 0
    for first in range(0, count, MEMBERS):
        choices = _choices(chosen, first + tl.arange(0, MEMBERS), count, USED)
        start += tl.sum((choices < expert).to(tl.int32))
        size += tl.sum((choices == expert).to(tl.int32))
    tl.store(groups.spans + 2 * expert, start)
    tl.store(groups.spans + 2 * expert + 1, size)
    if size > 0:
        tl.store(uses + expert, tl.load(uses + expert) + size)
        for first in range(0, count, MEMBERS):
            members = first + tl.arange(0, MEMBERS)
            own = (_choices(chosen, members, count, USED) == expert).to(tl.int32)
            tl.store(groups.members + start + tl.cumsum(own) - 1, members, own != 0)
            start += tl.sum(own)


@triton.jit
def find_misses(
    chosen: Read,
    slots: Pointer,
    uses: Pointer,
    out: Read,
    length: Pointer,
    USED: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The chosen experts, with -1 for those in the cache. Each counts in `uses`. The grid is (rows)."""
    await_inputs(CHAINED)
    row, places = tl.program_id(0), tl.arange(0, triton.next_power_of_2(USED))
    real = (places < USED) & (row < tl.load(length))
    experts = tl.load(chosen.at + row * chosen.stride + places, real, 0)
    tl.store(out.at + row * out.stride + places, tl.where(tl.load(slots + experts) < 0, experts, -1), real)
    tl.atomic_add(uses + experts, 1, real, sem="relaxed")


@triton.jit
def _columns() -> Tile:
    """`[STEPS, 32]`: this program's, by the grid's second axis."""
    return (tl.program_id(1) * STEPS + tl.arange(0, STEPS))[:, None] * STEP + tl.arange(0, STEP)[None, :]


@triton.jit
def _round(x: Tile, out: Quantized, row: Tile, WIDTH: tl.constexpr) -> None:
    columns, steps = _columns(), tl.program_id(1) * STEPS + tl.arange(0, STEPS)
    largest = tl.max(tl.abs(x), 1)
    scale = largest * (1 / 127)
    inverse = tl.div_rn(tl.full(largest.shape, 127, tl.float32), tl.maximum(largest, 1e-30))
    codes = (x * inverse[:, None] + ROUNDER).to(tl.int32, bitcast=True) - ROUNDER_BITS
    tl.store(out.codes + row * WIDTH + columns, codes.to(tl.int8), columns < WIDTH)
    whole, first = tl.sum(codes, 1), tl.sum(tl.where(columns % STEP < LANES, codes, 0), 1)
    factors, real = out.factors + (row * (WIDTH // STEP) + steps) * 4, steps < WIDTH // STEP
    tl.store(factors, scale, real)
    tl.store(factors + 1, whole.to(tl.float32) * scale, real)
    tl.store(factors + 2, first.to(tl.float32) * scale, real)
    tl.store(factors + 3, (whole - first).to(tl.float32) * scale, real)


@triton.jit
def round_rows(
    x: Read, out: Quantized, length: Pointer, USED: tl.constexpr, WIDTH: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    """The grid is (rows, pieces of a row)."""
    await_inputs(CHAINED)
    row, columns = tl.program_id(0), _columns()
    if row < tl.load(length) * USED:
        _round(tl.load(x.at + row * x.stride + columns, columns < WIDTH, 0), out, row, WIDTH)


@triton.jit
def _fma(x: Tile, y: Tile, z: Tile) -> Tile:
    """`y` and `z` may be scalars."""
    ones = tl.full(x.shape, 1, tl.float32)
    return tl.fma(x, ones * y, ones * z)


@triton.jit
def _exp(x: Tile) -> Tile:
    bounded = tl.minimum(tl.where(x > -80.0, x, -80.0), 88.0)
    shifted = _fma(bounded, _LOG2_E, ROUNDER)
    power = shifted - ROUNDER
    rest = _fma(power, _LN2_REST, _fma(power, -_LN2_HIGH, bounded))
    series = _fma(_fma(_fma(rest, 1 / 720, 1 / 120), rest, 1 / 24), rest, 1 / 6)
    series = _fma(_fma(_fma(series, rest, 0.5), rest, 1.0), rest, 1.0)
    two_to_power = ((shifted.to(tl.int32, bitcast=True) << 23) + (127 << 23)).to(tl.float32, bitcast=True)
    return tl.where(x > -80.0, series * two_to_power, 0.0)


@triton.jit
def round_glu(
    gates: Read,
    ups: Read,
    curve: Curve,
    out: Quantized,
    length: Pointer,
    USED: tl.constexpr,
    WIDTH: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The grid is (members, pieces of a row)."""
    await_inputs(CHAINED)
    member, columns = tl.program_id(0), _columns()
    if member < tl.load(length) * USED:
        gate = tl.load(gates.at + member * gates.stride + columns, columns < WIDTH, 0)
        up = tl.load(ups.at + member * ups.stride + columns, columns < WIDTH, 0)
        if curve.limit != 0:
            gate, up = tl.minimum(gate, curve.limit), tl.minimum(tl.maximum(up, -curve.limit), curve.limit)
        logit = gate
        if not curve.is_silu:
            logit, up = gate * _fma(gate * curve.cubic, gate, curve.slope), up + curve.shift
        _round(tl.div_rn(gate, 1.0 + _exp(-logit)) * up, out, member, WIDTH)


@triton.jit
def combine_members(
    ours: Read,
    theirs: Read,
    misses: Read,
    shares: Read,
    out: Read,
    length: Pointer,
    USED: tl.constexpr,
    WIDTH: tl.constexpr,
    PITCH: tl.constexpr,
    MIXED: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A row of `ours` or `theirs` has its members `PITCH` apart. Unless `MIXED`, all are ours.

    The grid is (rows, pieces of a row).
    """
    await_inputs(CHAINED)
    row, columns = tl.program_id(0), _columns()
    if row < tl.load(length):
        total = tl.zeros(columns.shape, tl.float32)
        for place in tl.static_range(USED):
            own = place * PITCH + columns
            result = tl.load(ours.at + row * ours.stride + own, columns < WIDTH, 0)
            if MIXED:
                missed = tl.load(misses.at + row * misses.stride + place) >= 0
                sent = tl.load(
                    theirs.at + row * theirs.stride + own, missed & (columns < WIDTH), volatile=True
                )
                result = tl.where(missed, sent, result)
            total = _fma(result, tl.load(shares.at + row * shares.stride + place), total)
        tl.store(out.at + row * out.stride + columns, total, columns < WIDTH)
