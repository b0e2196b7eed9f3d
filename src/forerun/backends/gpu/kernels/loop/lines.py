"""Reading one sequence's order and memory."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from forerun.backends.gpu.kernels.common import Pointer, Tile, await_inputs
from forerun.contracts import loop
from forerun.contracts.batch import Run
from forerun.contracts.sampling import KEY_FACTORS, KEY_STEP

NODES, BEAM, CANDIDATES = map(tl.constexpr, (loop.NODES, loop.BEAM, loop.CANDIDATES))
HEAD, END, TALLIES, STOPS = map(tl.constexpr, (loop.HEAD, loop.END, loop.TALLIES, loop.STOPS))
STEP, FACTOR_0, FACTOR_1 = map(tl.constexpr, (KEY_STEP, *KEY_FACTORS))


def _columns(record: Any) -> tl.constexpr:
    """The record with each field's number in it, for kernels to index by."""
    columns = tl.constexpr(record._make(range(len(record._fields))))
    vars(columns).update(columns.value._asdict())  # Triton's compiler looks in the value, and its cache here
    return columns


ORDER, RATE, CURSOR, RESULT, RUN = map(_columns, (loop.Order, loop.Rates, loop.Cursor, loop.Result, Run))
FIRST_STOP, RATES, RUN_FIELDS = (tl.constexpr(len(each._fields)) for each in (loop.Order, loop.Rates, Run))


class Lines(NamedTuple):
    """A `Memory` and a step's `Orders`."""

    texts: Pointer
    tallies: Pointer
    tokens: Pointer
    chances: Pointer
    beams: Pointer
    survivals: Pointer
    counts: Pointer
    rates: Pointer
    length: Pointer
    """How many sequences."""


@triton.jit
def order(lines: Lines, number: Tile, column: Tile) -> Tile:
    return tl.load(lines.counts + number * (FIRST_STOP + STOPS) + column)


@triton.jit
def rate(lines: Lines, number: Tile, column: Tile) -> Tile:
    return tl.load(lines.rates + number * RATES + column)


@triton.jit
def cursor_at(lines: Lines, number: Tile) -> Pointer:
    return lines.texts + order(lines, number, ORDER.text) - HEAD


@triton.jit
def cursor(lines: Lines, number: Tile, column: Tile) -> Tile:
    return tl.load(cursor_at(lines, number) + column)


@triton.jit
def children_at(lines: Lines, number: Tile, depth: Tile) -> Tile:
    """The offset, in `Memory.tokens`, of the children of the beam's first guess."""
    return (order(lines, number, ORDER.line) * NODES + depth) * (BEAM * CANDIDATES)


@triton.jit
def noise_key(lines: Lines, number: Tile, position: Tile) -> tuple[Tile, Tile]:
    """The halves of `contracts.sampling.position_key`, unsigned."""
    low = order(lines, number, ORDER.seed_low).to(tl.uint32).to(tl.uint64)
    high = order(lines, number, ORDER.seed_high).to(tl.uint32).to(tl.uint64)
    key = (high << 32 | low) + (position + 1).to(tl.uint64) * STEP
    key = (key ^ key >> 30) * FACTOR_0
    key = (key ^ key >> 27) * FACTOR_1
    key ^= key >> 31
    return key.to(tl.uint32), (key >> 32).to(tl.uint32)


@triton.jit
def set_lengths(lengths: tl.tuple, count: Tile, MANY: tl.constexpr) -> None:
    for index in tl.static_range(MANY):
        tl.store(lengths[index], count)


@triton.jit
def barrier(CHAINED: tl.constexpr) -> None:
    """Launched unchained, it keeps later kernels from reading a step's inputs while they are overwritten."""
    await_inputs(CHAINED)


@triton.jit
def write_words(
    texts: Pointer, words: Pointer, count: Pointer, start: Pointer, CHAINED: tl.constexpr
) -> None:
    """The grid is (programs that share the words,)."""
    await_inputs(CHAINED)
    for first in range(tl.program_id(0) * 1024, tl.load(count), tl.num_programs(0) * 1024):
        places = first + tl.arange(0, 1024)
        real = places < tl.load(count)
        tl.store(texts + tl.load(start) + places, tl.load(words + places, real), real)
