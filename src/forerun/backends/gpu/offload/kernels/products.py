"""Products of int8 activations and a slab, with the sums of `cpu/kernels/bands.py`."""

from typing import NamedTuple

import triton
import triton.language as tl

from forerun.backends.gpu.kernels.common import Fixed, Pointer, Read, Tile, await_inputs
from forerun.backends.gpu.offload.kernels.rowwise import ROUNDER, ROUNDER_BITS, Groups, Quantized
from forerun.backends.gpu.offload.kernels.slabs import (
    LANES,
    STEP,
    TILE,
    Slab,
    headers_at,
    scales_of,
    units_at,
    weights_of,
)


class Part(NamedTuple):
    """The outputs of one matrix in a slab, and the constants of its `Affine`, where it has them."""

    first: Fixed
    width: Fixed
    scaled: Fixed
    biased: Fixed
    scales: Read
    biases: Read


@triton.jit
def _with_affine(sums: Tile, part: Part, expert: Tile, outputs: Tile) -> Tile:
    own = (outputs >= part.first) & (outputs < part.first + part.width)
    if part.scaled:
        sums = tl.where(own, sums * tl.load(part.scales.at + expert * part.scales.stride) + 0.0, sums)
    if part.biased:
        biases = tl.load(part.biases.at + expert * part.biases.stride + outputs - part.first, own, 0)
        sums = tl.where(own, sums + biases, sums)
    return sums


@triton.jit
def _with_affines(sums: Tile, parts: tl.tuple, PARTS: tl.constexpr, expert: Tile, outputs: Tile) -> Tile:
    for index in tl.static_range(PARTS):
        sums = _with_affine(sums, parts[index], expert, outputs)
    return sums


@triton.jit
def _add_dots(sums: Tile, weights: Tile, codes: Tile, PTX: tl.constexpr) -> Tile:
    """Each word is four signed bytes."""
    if PTX:
        sums = tl.inline_asm_elementwise(
            "dp4a.s32.s32 $0, $1, $2, $3;", "=r,r,r,r", [weights, codes, sums], tl.int32, True, 1
        )
    else:
        for shift in tl.static_range(0, 32, 8):
            sums += (weights << shift >> 24) * (codes << shift >> 24)
    return sums


@triton.jit
def member_product(
    slab: Slab,
    parts: tl.tuple,
    x: Quantized,
    chosen: Read,
    out: Read,
    length: Pointer,
    USED: tl.constexpr,
    PARTS: tl.constexpr,
    SHARED: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PTX: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """For few rows, and only the experts in the cache. A thread has one output, as a CPU's lane does.

    `out` has a row for each member, and `SHARED` members in turn read one row of `x`.
    The grid is (tiles of `OUTPUTS`, members).
    """
    await_inputs(CHAINED)
    GROUPS: tl.constexpr = STEP // slab.format.group
    member = tl.program_id(1)
    real = member < tl.load(length) * USED
    expert = tl.load(chosen.at + member // USED * chosen.stride + member % USED, real, 0)
    line = tl.load(slab.slots + expert)
    if real & (line >= 0):
        words = slab.memory + (line + slab.offset).to(tl.int64) * LANES
        outputs = tl.minimum(tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS), slab.tiles * TILE - 1)
        first = member // SHARED * (slab.blocks * slab.format.block_steps)
        codes, lanes = x.codes.to(tl.pointer_type(tl.int32)) + first * (STEP // 4), outputs % LANES
        totals = tl.zeros((OUTPUTS,), tl.float32)
        for block in tl.range(slab.blocks, loop_unroll_factor=8 // slab.format.block_steps):
            headers = headers_at(slab, words, outputs, block)
            for inner in tl.static_range(slab.format.block_steps):
                step = block * slab.format.block_steps + inner
                units, factors = units_at(slab, words, outputs, step), x.factors + (first + step) * 4
                for part in tl.static_range(GROUPS):
                    sums = tl.full((OUTPUTS,), ROUNDER_BITS, tl.int32)
                    for quad in tl.static_range(8 // GROUPS * part, 8 // GROUPS * (part + 1)):
                        own = tl.load(codes + step * (STEP // 4) + quad)
                        sums = _add_dots(sums, weights_of(slab, units, quad), own, PTX)
                    scales = scales_of(slab.format, headers, units, lanes, 0, inner * GROUPS + part, 0)
                    integers = sums.to(tl.float32, bitcast=True) - ROUNDER
                    totals = tl.fma(integers, scales * tl.load(factors), totals)
                    if slab.format.minimums:
                        minimums = scales_of(slab.format, headers, units, lanes, 0, inner * GROUPS + part, 1)
                        mass = tl.broadcast_to(tl.load(factors + GROUPS + part), (OUTPUTS,))
                        totals = tl.fma(minimums, mass, totals)
        tl.store(out.at + member * out.stride + outputs, _with_affines(totals, parts, PARTS, expert, outputs))


@triton.jit
def _as_bytes(quads: Tile) -> Tile:
    """`[outputs, 8]` words to `[outputs, 32]` int8. Joins keep a word's bytes in one register."""
    even = tl.join(quads.to(tl.int8), (quads >> 16).to(tl.int8))
    odd = tl.join((quads >> 8).to(tl.int8), (quads >> 24).to(tl.int8))
    return tl.reshape(tl.join(even, odd), (quads.shape[0], STEP))


@triton.jit
def _two_floats(pairs: Pointer) -> tuple:
    both = tl.load(pairs)[None, :]
    return both.to(tl.int32).to(tl.float32, bitcast=True), (both >> 32).to(tl.int32).to(
        tl.float32, bitcast=True
    )


@triton.jit
def _band_sums(
    slab: Slab, words: Pointer, outputs: Tile, x: Quantized, rows: Tile, STAGES: tl.constexpr
) -> Tile:
    """`[outputs, rows]`. A tensor core takes the integer sums of one step at a time."""
    GROUPS: tl.constexpr = STEP // slab.format.group
    STEPS: tl.constexpr = slab.blocks * slab.format.block_steps
    RUN: tl.constexpr = min(slab.format.block_steps, 4 // GROUPS)  # their subscales share a word
    lanes, columns = outputs % LANES, tl.arange(0, STEP)[:, None]
    codes = x.codes + rows[None, :] * (STEPS * STEP) + columns
    factors = x.factors.to(tl.pointer_type(tl.int64)) + rows * (2 * STEPS)
    totals = tl.zeros((outputs.shape[0], rows.shape[0]), tl.float32)
    for first in tl.range(0, STEPS, RUN, num_stages=STAGES):
        headers = headers_at(slab, words, outputs, first // slab.format.block_steps)
        run = first % slab.format.block_steps * GROUPS
        for inner in tl.static_range(RUN):
            units = units_at(slab, words, outputs, first + inner)
            weights = _as_bytes(weights_of(slab, units[:, None], tl.arange(0, 8)[None, :]))
            own_codes = tl.load(codes + (first + inner) * STEP)
            row_scales, masses = _two_floats(factors + 2 * (first + inner))
            for part in tl.static_range(GROUPS):
                own = weights
                if GROUPS > 1:
                    own = tl.where(tl.arange(0, STEP)[None, :] // LANES == part, weights, 0).to(tl.int8)
                sums = tl.dot(
                    own, own_codes, tl.full(totals.shape, ROUNDER_BITS, tl.int32), out_dtype=tl.int32
                )
                scales = scales_of(slab.format, headers, units, lanes, run, inner * GROUPS + part, 0)
                totals = tl.fma(
                    sums.to(tl.float32, bitcast=True) - ROUNDER, scales[:, None] * row_scales, totals
                )
                if slab.format.minimums:
                    if GROUPS > 1:
                        masses = _two_floats(factors + 2 * (first + inner) + 1)[part]
                    minimums = scales_of(slab.format, headers, units, lanes, run, inner * GROUPS + part, 1)[
                        :, None
                    ]
                    totals = tl.fma(
                        tl.broadcast_to(minimums, totals.shape), tl.broadcast_to(masses, totals.shape), totals
                    )
    return totals


@triton.jit
def band_product(
    slab: Slab,
    parts: tl.tuple,
    x: Quantized,
    groups: Groups,
    out: Read,
    length: Pointer,
    PARTS: tl.constexpr,
    SHARED: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BAND: tl.constexpr,
    STAGES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """As `member_product`, for many rows, once the experts that the cache lacks have been streamed.

    Without `groups`, the slab is a plain matrix, and each row is a member.
    The grid is (tiles of `OUTPUTS`, programs that deal a group's bands out among them, experts).
    """
    await_inputs(CHAINED)
    expert = tl.program_id(2)
    if groups is None:
        size = tl.load(length)
    else:
        start, size = tl.load(groups.spans + 2 * expert), tl.load(groups.spans + 2 * expert + 1)
    line = tl.load(slab.slots + expert)
    line = tl.where(line >= 0, line + slab.offset, slab.streamed + expert * slab.lines)
    outputs = tl.minimum(tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS), slab.tiles * TILE - 1)
    for first in range(tl.program_id(1) * BAND, size, tl.num_programs(1) * BAND):
        places = first + tl.arange(0, BAND)
        members = tl.minimum(places, size - 1)
        if groups is not None:
            members = tl.load(groups.members + start + members)
        sums = _band_sums(
            slab, slab.memory + line.to(tl.int64) * LANES, outputs, x, members // SHARED, STAGES
        )
        sums = _with_affines(sums, parts, PARTS, expert, outputs[:, None])
        tl.store(out.at + members[None, :] * out.stride + outputs[:, None], sums, places[None, :] < size)
