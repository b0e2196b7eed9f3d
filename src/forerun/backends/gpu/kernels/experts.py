"""Routing, and products with the chosen experts.

A *member* is one choice of one row: `row * used + place`. Members that chose the same expert are gathered
into *bands*, and a band reads its expert once. A member's sums do not depend on the rest of its band.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from forerun.backends.gpu.kernels.common import (
    LOWEST,
    Fixed,
    Pointer,
    Read,
    Tile,
    await_inputs,
    ordered,
    sigmoid,
    softmax,
    softplus,
)
from forerun.backends.gpu.kernels.products import Loop, Staged, fetch_segment, segment_sums
from forerun.backends.gpu.kernels.rowwise import evaluate
from forerun.contracts import ops

BAND = tl.constexpr(16)
LEAST_SUM = tl.constexpr(ops.LEAST_SUM)


class Router(NamedTuple):
    """`contracts.ops.Routing`. Each room is a power of two."""

    experts: Fixed
    room: Fixed
    used: Fixed
    used_room: Fixed
    scores: Fixed
    normalised: Fixed
    scale: Fixed
    biased: Fixed
    fixed: Fixed


class Bands(NamedTuple):
    count: Pointer
    experts: Pointer
    """`[bands]`"""
    members: Pointer
    """`[bands, BAND]`, padded with -1."""


@triton.jit
def _places(x: Tile, ids: Tile, router: Router) -> Tile:
    """Each expert's place among the chosen, or else `used`. Once chosen, its key is `LOWEST` plus its place.

    Without ties, which are rare, the best keys alone tell the places.
    """
    UNCHOSEN: tl.constexpr = LOWEST + router.used
    given = tl.where(ids < router.experts, tl.maximum(ordered(x), UNCHOSEN + 1), UNCHOSEN)
    keys = given
    for place in tl.static_range(router.used):
        best = tl.max(keys)
        keys = tl.where(keys == best, LOWEST + place, keys)
    if (best <= UNCHOSEN) | (tl.sum((keys < UNCHOSEN).to(tl.int32)) != router.used):
        keys = given
        for turn in range(router.used):
            first = tl.min(tl.where(keys == tl.max(keys), ids, router.room))
            keys = tl.where(ids == first, LOWEST + turn, keys)
    return tl.minimum(keys, UNCHOSEN) ^ LOWEST


@triton.jit
def route(
    router: Router,
    logits: tl.tuple,
    bias: Pointer,
    fixed: Read,
    chosen: Read,
    shares: Read,
    length: Pointer,
    CHAINED: tl.constexpr,
) -> None:
    """The grid is (rows). `bias` and `fixed` are None unless the router has them."""
    row, count = tl.program_id(0), tl.load(length)
    await_inputs(CHAINED)
    if row < count:
        ids = tl.max_contiguous(tl.arange(0, router.room), 1)[
            None, :
        ]  # in the layout of the scattered stores
        places = tl.arange(0, router.used_room)
        real = ids < router.experts
        x = evaluate(logits, row, ids, real)
        if router.scores == "softmax":
            scores = softmax(x, real, 1)
        else:
            scores = sigmoid(x) if router.scores == "sigmoid" else tl.sqrt(softplus(x))
        if router.biased:
            x = scores + tl.load(bias + ids, real, 0)
        if router.fixed:
            experts = tl.load(fixed.at + row * fixed.stride + places, places < router.used, 0)
            experts = tl.minimum(tl.maximum(experts, 0), router.experts - 1)[:, None]
            places, taken = places[:, None], places[:, None] < router.used
            scores = tl.sum(tl.where(ids == experts, scores, 0.0), 1, keep_dims=True)
        else:
            experts, places = ids, _places(x, ids, router)
            taken = places < router.used
        if router.normalised:
            scores /= tl.maximum(tl.sum(tl.where(taken, scores, 0.0)), LEAST_SUM)
        tl.store(chosen.at + row * chosen.stride + places, experts, taken)
        tl.store(shares.at + row * shares.stride + places, scores * router.scale, taken)


@triton.jit
def make_bands(
    chosen: Read,
    bands: Bands,
    length: Pointer,
    USED: tl.constexpr,
    EXPERTS: tl.constexpr,
    MEMBERS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The grid is (experts). `EXPERTS` and `MEMBERS` are powers of two that cover their numbers."""
    expert, members, count = tl.program_id(0), tl.arange(0, MEMBERS), tl.load(length) * USED
    await_inputs(CHAINED)
    real = members < count
    choices = tl.load(chosen.at + members // USED * chosen.stride + members % USED, real, 0)
    own = real & (choices == expert)
    size = tl.sum(own.to(tl.int32))
    if (size > 0) | (expert == 0):
        ids = tl.arange(0, EXPERTS)
        sizes = tl.histogram(choices, EXPERTS) - tl.where(ids == 0, MEMBERS - count, 0)
        needed = (sizes + BAND - 1) // BAND
        start = tl.sum(tl.where(ids < expert, needed, 0)) * BAND
        places = start + tl.cumsum(own.to(tl.int32)) - 1
        tl.store(bands.members + places, members, own)
        tl.store(bands.experts + places // BAND, expert, own & (places % BAND == 0))
        padding = size + tl.arange(0, BAND)
        tl.store(bands.members + start + padding, -1, padding < (size + BAND - 1) // BAND * BAND)
        tl.store(bands.count, tl.sum(needed), expert == 0)


@triton.jit
def expert_product(
    slabs: tl.tuple,
    x: Staged,
    out: Read,
    bands: Bands,
    chosen: Pointer,
    length: Pointer,
    loop: Loop,
    SHARED: tl.constexpr,
    SECOND: tl.constexpr,
    ALONE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """`out` has a row for each member, and `SHARED` members in turn read one row of `x`.

    The grid is (tiles of outputs across all slabs, segments, bands). A row that is `ALONE` needs no
    `bands`: each of its members is one.
    """
    output, segment, band = tl.program_id(0) * loop.outputs, tl.program_id(1), tl.program_id(2)
    places, count = tl.arange(0, BAND), tl.load(length)
    if SECOND:  # its experts were chosen before the first product
        used = count > 0 if ALONE else band < tl.load(bands.count)
        expert = tl.load(chosen + band if ALONE else bands.experts + band)
        for index in tl.static_range(len(slabs)):
            own = output - slabs[index].first
            inside = used & (own >= 0) & (own < slabs[index].height)
            fetch_segment(slabs[index], x, expert * slabs[index].height + own, segment, inside, loop)
    await_inputs(CHAINED)
    if ALONE:
        expert, members, used = tl.load(chosen + band), tl.where(places == 0, band, -1), count > 0
    else:
        expert, members = tl.load(bands.experts + band), tl.load(bands.members + band * BAND + places)
        used = band < tl.load(bands.count)
    if used:
        rows, real = tl.maximum(members, 0) // SHARED, members >= 0
        targets = out.at + segment * out.gap + members[None, :] * out.stride
        for index in tl.static_range(len(slabs)):
            own = output - slabs[index].first
            if (own >= 0) & (own < slabs[index].height):
                first = expert * slabs[index].height + own
                sums = segment_sums(slabs[index], x, rows, real, first, segment, loop)
                tl.store(targets + (output + tl.arange(0, loop.outputs))[:, None], sums, real[None, :])
