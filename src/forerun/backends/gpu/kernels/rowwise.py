"""Row-wise ops, as expression trees that the compiler flattens into whichever kernel evaluates them."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from forerun.backends.gpu.kernels.common import (
    Fixed,
    Pointer,
    Read,
    Tile,
    finite_half,
    sigmoid,
    silu,
    softplus,
    summed,
    tanh,
)
from forerun.backends.gpu.kernels.convolution import carried, convolved
from forerun.backends.gpu.kernels.merge import merged
from forerun.backends.gpu.kernels.rings import pooled
from forerun.backends.gpu.kernels.rounding import hadamard, to_minifloat
from forerun.backends.gpu.kernels.sinkhorn import balanced
from forerun.backends.gpu.kernels.unpack import Slab, weights_at
from forerun.contracts import batch

PAGE = tl.constexpr(batch.PAGE)
RUN_FIELDS = tl.constexpr(len(batch.Run._fields))


class Map(NamedTuple):
    x: Any
    kind: Fixed
    """sigmoid, tanh, gelu, or half, which rounds to F16"""


class Pair(NamedTuple):
    x: Any
    y: Any
    kind: Fixed
    """add, multiply, swiglu or decay"""


class Glu(NamedTuple):
    """Of gates `x` and ups `y`. The numbers are an `Activation`'s."""

    x: Any
    y: Any
    slope: Fixed
    cubic: Fixed
    shift: Fixed
    kind: Fixed = tl.constexpr("glu")


class Scale(NamedTuple):
    x: Any
    factor: Fixed
    kind: Fixed = tl.constexpr("scale")


class Shift(NamedTuple):
    x: Any
    term: Fixed
    kind: Fixed = tl.constexpr("shift")


class Later(NamedTuple):
    """The columns of `x` from `start` on."""

    x: Any
    start: Fixed
    kind: Fixed = tl.constexpr("later")


class Sinkhorn(NamedTuple):
    """Of `x` as a square matrix. Needs a tile with all its lines."""

    x: Any
    size: Fixed
    rounds: Fixed
    eps: Fixed
    kind: Fixed = tl.constexpr("sinkhorn")


class Center(NamedTuple):
    """Needs a tile with one group a line."""

    x: Any
    group: Fixed
    kind: Fixed = tl.constexpr("center")


class Clip(NamedTuple):
    x: Any
    low: Fixed
    high: Fixed
    kind: Fixed = tl.constexpr("clip")


class Mix(NamedTuple):
    """The weights `y`, as `[any, parts]`, times `x`, whose parts have `width` columns, `pitch` apart."""

    x: Any
    y: Any
    parts: Fixed
    width: Fixed
    pitch: Fixed
    room: Fixed
    """If `y` is just one line of weights, a power of two that covers it; or else 0."""
    kind: Fixed = tl.constexpr("mix")


class Keep(NamedTuple):
    """Also writes `x` to memory, for later readers."""

    x: Any
    copy: Read
    kind: Fixed = tl.constexpr("keep")


class Norm(NamedTuple):
    """Needs a tile with one group a line."""

    x: Any
    weight: Pointer
    eps: Fixed
    group: Fixed
    kind: Fixed = tl.constexpr("norm")


class Round(NamedTuple):
    """The first `columns` of each group, to a `Minifloat`. Needs a tile with one group a line."""

    x: Any
    columns: Fixed
    transformed: Fixed
    """By Hadamard's matrix, before that."""
    block: Fixed
    largest: Fixed
    floor: Fixed
    fraction_bits: Fixed
    least_normal: Fixed
    kind: Fixed = tl.constexpr("round")


class Rotate(NamedTuple):
    """Each run of `size` columns, by Hadamard's matrix. Needs a tile whose lines are whole runs."""

    x: Any
    size: Fixed
    kind: Fixed = tl.constexpr("rotate")


class RopePairs(NamedTuple):
    x: Any
    cos_sin: Read
    head_dim: Fixed
    pairs: Fixed
    backwards: Fixed
    kind: Fixed = tl.constexpr("rope pairs")


class Rope(NamedTuple):
    x: Any
    cos_sin: Read
    head_dim: Fixed
    pairs: Fixed
    kind: Fixed = tl.constexpr("rope")


class Take(NamedTuple):
    x: Any
    rows: Pointer
    kind: Fixed = tl.constexpr("take")


class Pick(NamedTuple):
    x: Any
    columns: Pointer
    kind: Fixed = tl.constexpr("pick")


class OfExpert(NamedTuple):
    """For a row's members, which start `pitch` columns apart, their experts' rows of a table."""

    table: Read
    chosen: Read
    pitch: Fixed
    scalar: Fixed
    """The table has one column, which stands for all."""
    kind: Fixed = tl.constexpr("of expert")


class Embed(NamedTuple):
    slab: Slab
    ids: Pointer
    kind: Fixed = tl.constexpr("embed")


class Cell(NamedTuple):
    """`page * PAGE + offset` of the row's K/V."""

    slots: Pointer
    cells: Pointer
    pages: Read
    kind: Fixed = tl.constexpr("cell")


class Group(NamedTuple):
    """`page * rows_a_page + row` of the pooled row that the row finishes, or -1."""

    cell: Cell
    ratio: Fixed
    rows_a_page: Fixed
    kind: Fixed = tl.constexpr("group")


class OwnRun(NamedTuple):
    """The fields of the row's `batch.Run`."""

    runs: Pointer
    length: Pointer
    room: Fixed
    """A power of two, no less than the number of runs."""
    kind: Fixed = tl.constexpr("run")


@triton.jit
def evaluate(node: tl.tuple, row: Tile, columns: Tile, mask: Tile) -> Tile:
    """`columns` and `mask` are `[lines, lanes]`; `row` is a scalar or `[lines, 1]`."""
    if node.kind == "read" or node.kind == "late norm":
        value = summed(node, row, columns, mask)
    elif node.kind == "merged":
        value = merged(node, row, columns, mask)
    elif node.kind == "convolved":
        value = convolved(node, row, columns, mask)
    elif node.kind == "carried":
        value = carried(node, row, columns, mask)
    elif node.kind == "pool":
        value = pooled(node, row, columns, mask)
    elif node.kind == "take":
        value = evaluate(node.x, tl.load(node.rows + row), columns, mask)
    elif node.kind == "pick":
        value = evaluate(node.x, row, tl.load(node.columns + columns, mask, 0), mask)
    elif node.kind == "of expert":
        experts = tl.load(node.chosen.at + row * node.chosen.stride + columns // node.pitch, mask, 0)
        within = 0 if node.scalar else columns % node.pitch
        value = tl.load(node.table.at + experts * node.table.stride + within, mask, 0)
    elif node.kind == "embed":
        value = weights_at(node.slab, tl.load(node.ids + row), columns, mask)
    elif node.kind == "cell":
        cell = tl.load(node.cells + row)
        page = tl.load(node.pages.at + tl.load(node.slots + row) * node.pages.stride + cell // PAGE)
        value = page * PAGE + cell % PAGE + columns
    elif node.kind == "group":
        cell = evaluate(node.cell, row, columns, mask)
        place = cell // PAGE * node.rows_a_page + cell % PAGE // node.ratio
        value = tl.where((tl.load(node.cell.cells + row) + 1) % node.ratio == 0, place, -1)
    elif node.kind == "run":
        numbers = tl.arange(0, node.room)
        firsts = tl.load(node.runs + numbers * RUN_FIELDS, numbers < tl.load(node.length), row + 1)
        own = tl.max(tl.where(firsts <= row, firsts * node.room + numbers, 0)) % node.room
        value = tl.load(node.runs + own * RUN_FIELDS + columns, mask, 0)
    elif node.kind == "later":
        value = evaluate(node.x, row, columns + node.start, mask)
    elif node.kind == "sinkhorn":
        logits = evaluate(node.x, row, columns % node.size * node.size + columns // node.size, mask)
        value = balanced(logits, mask, node.rounds, node.eps)
    elif node.kind == "mix":
        value = _mixed(node, row, columns, mask)
    else:
        value = _apply(node, evaluate(node.x, row, columns, mask), row, columns, mask)
    return value


@triton.jit
def _mixed(node: Mix, row: Tile, columns: Tile, mask: Tile) -> Tile:
    if node.room > 1 and node.y.kind != "read":  # worked out once, for all the columns
        parts = tl.arange(0, node.room)[None, :]
        weights = evaluate(node.y, row, parts, parts < node.parts)
    for part in tl.static_range(node.parts):
        if node.room == 0:
            weight = evaluate(node.y, row, columns // node.width * node.parts + part, mask)
        elif node.room == 1 or node.y.kind == "read":
            only = tl.full((1, 1), part, tl.int32)
            weight = evaluate(node.y, row, only, only >= 0)
        else:
            weight = tl.sum(tl.where(parts == part, weights, 0.0))
        term = weight * evaluate(node.x, row, columns % node.width + part * node.pitch, mask)
        if part == 0:
            value = term
        else:
            value += term
    return value


@triton.jit
def _turn_pairs(node: RopePairs, x: Tile, row: Tile, columns: Tile, mask: Tile) -> Tile:
    within = columns % node.head_dim - (node.head_dim - 2 * node.pairs)
    step = tl.where(within < 0, 0, 1 - 2 * (within & 1))
    partner = evaluate(node.x, row, columns + step, mask)
    turn = node.cos_sin.at + row * node.cos_sin.stride + (within >> 1)
    cosine, sine = tl.load(turn, mask & (within >= 0), 0), tl.load(turn + node.pairs, mask & (within >= 0), 0)
    return tl.where(within < 0, x, x * cosine + partner * tl.where((step > 0) == node.backwards, sine, -sine))


@triton.jit
def _apply(node: tl.tuple, x: Tile, row: Tile, columns: Tile, mask: Tile) -> Tile:
    if node.kind == "keep":
        tl.store(node.copy.at + row * node.copy.stride + columns, x, mask)
        value = x
    elif node.kind == "sigmoid":
        value = sigmoid(x)
    elif node.kind == "half":
        value = finite_half(x)
    elif node.kind == "tanh":
        value = tanh(x)
    elif node.kind == "gelu":
        value = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif node.kind == "scale":
        value = x * node.factor
    elif node.kind == "shift":
        value = x + node.term
    elif node.kind == "center":
        value = x - tl.sum(tl.where(mask, x, 0.0), 1, keep_dims=True) / node.group
    elif node.kind == "norm":
        mean = tl.sum(tl.where(mask, x * x, 0.0), 1, keep_dims=True) / node.group
        value = x * tl.rsqrt(mean + node.eps) * tl.load(node.weight + columns % node.group, mask, 0)
    elif node.kind == "clip":
        value = tl.where(x < node.low, node.low, tl.where(x > node.high, node.high, x))
    elif node.kind == "round":
        rounded = mask & (tl.arange(0, x.shape[1])[None, :] < node.columns)
        value = tl.where(rounded, x, 0.0)
        value = tl.where(rounded, to_minifloat(hadamard(value) if node.transformed else value, node), x)
    elif node.kind == "rotate":
        value = tl.reshape(
            hadamard(tl.reshape(x, (x.shape[0] * x.shape[1] // node.size, node.size))), x.shape
        )
    elif node.kind == "rope pairs":
        value = _turn_pairs(node, x, row, columns, mask)
    elif node.kind == "rope":
        within = columns % node.head_dim
        turned = within < 2 * node.pairs
        step = tl.where(within < node.pairs, node.pairs, tl.where(turned, -node.pairs, 0))
        partner = evaluate(node.x, row, columns + step, mask)
        turn = node.cos_sin.at + row * node.cos_sin.stride + within % node.pairs
        cosine, sine = tl.load(turn, mask & turned, 0), tl.load(turn + node.pairs, mask & turned, 0)
        value = tl.where(turned, x * cosine + partner * tl.where(step > 0, -sine, sine), x)
    else:
        y = evaluate(node.y, row, columns, mask)
        if node.kind == "add":
            value = x + y
        elif node.kind == "multiply":
            value = x * y
        elif node.kind == "swiglu":
            value = silu(x) * y
        elif node.kind == "glu":
            value = x * sigmoid(x * (node.slope + node.cubic * x * x)) * (y + node.shift)
        else:
            tl.static_assert(node.kind == "decay")
            value = tl.exp(y * softplus(x))
    return value
