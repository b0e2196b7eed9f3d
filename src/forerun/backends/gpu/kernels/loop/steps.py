"""The model's rows before the forward pass, and the texts after it. A tile's first node is the anchor."""

from typing import NamedTuple

import triton
import triton.language as tl

from forerun.backends.gpu.kernels.common import Pointer, Read, Tile, await_inputs, field
from forerun.backends.gpu.kernels.loop.lines import (
    CURSOR,
    FIRST_STOP,
    NODES,
    ORDER,
    RATE,
    RESULT,
    RUN,
    RUN_FIELDS,
    STOPS,
    Lines,
    cursor,
    cursor_at,
    noise_key,
    order,
    rate,
    set_lengths,
)
from forerun.contracts import loop
from forerun.contracts.batch import Draws
from forerun.contracts.loop import Trees

WORTH_UNITS = tl.constexpr(loop.WORTH_UNITS)
SHAPING = tl.constexpr(RATE.shift)
KEY_BITS = tl.constexpr(loop.WORTH_UNITS.bit_length() + 13)
"""A key is a worth, 5 bits for the guess, and 8 for the sequence."""


class StepRows(NamedTuple):
    tokens: Pointer
    positions: Pointer
    slots: Pointer
    cells: Pointer
    kv_lens: Pointer
    wanted: Pointer


@triton.jit
def _depths(paths: Tile) -> Tile:
    return tl.sum(paths[:, None] >> tl.arange(0, NODES)[None, :] & 1, 1)


@triton.jit
def _allot(lines: Lines, worths: Read, count: Tile, SEQUENCES: tl.constexpr) -> Tile:
    """The guesses of each sequence that get a row. Bisection finds the highest key that is one too many."""
    slots, guesses = tl.arange(0, SEQUENCES)[:, None], tl.arange(0, NODES)[None, :]
    worth = tl.load(worths.at + slots * worths.stride + guesses, slots < count, -1.0)
    keys = (worth * WORTH_UNITS).to(tl.int32) << 13 | (guesses ^ NODES - 1) << 8 | 255 - slots
    keys = tl.where(worth >= rate(lines, 0, RATE.floor), keys, -1)
    spare, cut = order(lines, 0, ORDER.spare), -1
    if tl.sum((keys >= 0).to(tl.int32)) > spare:
        cut, bit = 0, tl.full((), 2**KEY_BITS, tl.int32)
        for _ in range(KEY_BITS):
            bit >>= 1
            higher = bit | cut
            cut = tl.where(tl.sum((keys >= higher).to(tl.int32)) > spare, higher, cut)
    return tl.sum((keys > cut).to(tl.int32), 1)


@triton.jit
def _plan_draws(
    lines: Lines,
    number: Tile,
    draws: Draws,
    own: Tile,
    real: Tile,
    tokens: Tile,
    paths: Tile,
    positions: Tile,
) -> None:
    """`own` has each node's line of `draws`."""
    nodes, length = tl.arange(0, NODES), cursor(lines, number, CURSOR.length)
    low, high = noise_key(lines, number, positions + 1)
    tl.store(draws.keys.at + own * draws.keys.stride, low.to(tl.int32), real)
    tl.store(draws.keys.at + own * draws.keys.stride + 1, high.to(tl.int32), real)
    for column in tl.static_range(SHAPING):
        tl.store(draws.shaping.at + own * draws.shaping.stride + column, rate(lines, number, column), real)
    for column in tl.static_range(2):
        tl.store(
            draws.counts.at + own * draws.counts.stride + column,
            order(lines, number, ORDER.top_k + column),
            real,
        )
        tl.store(draws.masks.at + own * draws.masks.stride + column, 0, real)
    penalised, spans = order(lines, number, ORDER.penalised), draws.spans.at + own * draws.spans.stride
    start = order(lines, number, ORDER.history) * penalised
    tl.store(spans, start, real)
    tl.store(spans + 1, start + order(lines, number, ORDER.prompt_length) * penalised, real)
    tl.store(spans + 2, start + (length + nodes) * penalised, real)
    tl.store(spans + 3, order(lines, number, ORDER.biases_start), real)
    tl.store(spans + 4, order(lines, number, ORDER.biases_end), real)
    earlier = nodes[:, None] - 1 - nodes[None, :]  # for each node, the guess that is so many before its own
    off_path = (earlier >= 0) & (paths[:, None] >> tl.maximum(earlier, 0) & 1 == 0)
    tl.store(spans + 5, tl.sum(tl.where(off_path, 1 << nodes[None, :], 0), 1), real)
    if penalised != 0:
        text = lines.texts + order(lines, number, ORDER.text)
        for first in range(0, length - 1, 1024):
            places = first + tl.arange(0, 1024)
            inside = places < length - 1
            tl.store(draws.history.at + start + places, tl.load(text + places, inside), inside)
        tl.store(draws.history.at + start + length - 1 + nodes, tokens, real)


@triton.jit
def lay_out(
    lines: Lines,
    trees: Trees,
    out: StepRows,
    out_paths: Pointer,
    runs: Pointer,
    draws: Draws,
    results: Read,
    of_rows: tl.tuple,
    of_draws: Pointer,
    SEQUENCES: tl.constexpr,
    DRAFTS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """`of_rows` and `of_draws` are lengths to set. `out_paths`, `runs` and, without `DRAFTS`, `trees` are
    optional."""
    await_inputs(CHAINED)
    number, count = tl.program_id(0), tl.load(lines.length)
    if number < count:
        slots, nodes = tl.arange(0, SEQUENCES), tl.arange(0, NODES)
        sizes = ((slots < count) & (cursor(lines, tl.minimum(slots, count - 1), CURSOR.ended) == 0)).to(
            tl.int32
        )
        if DRAFTS:
            sizes += _allot(lines, trees.worths, count, SEQUENCES)
        host_rows, host_draws = order(lines, number, ORDER.host_rows), order(lines, number, ORDER.host_draws)
        if number == 0:
            set_lengths(of_rows, host_rows + tl.sum(sizes), len(of_rows))
            tl.store(of_draws, host_draws + tl.sum(sizes))
        before, size = tl.sum(tl.where(slots < number, sizes, 0)), tl.sum(tl.where(slots == number, sizes, 0))
        length, slot = cursor(lines, number, CURSOR.length), order(lines, number, ORDER.host_slots) + number
        real, rows, own = nodes < size, host_rows + before + nodes, host_draws + before + nodes
        paths = tl.zeros((NODES,), tl.int32)
        tokens = paths + tl.load(lines.texts + order(lines, number, ORDER.text) + length - 1)
        if DRAFTS:
            guesses = number * trees.tokens.stride + nodes - 1
            tokens = tl.load(trees.tokens.at + guesses, real & (nodes > 0), tokens)
            paths = tl.load(trees.paths.at + guesses, real & (nodes > 0), 0)
        positions = length - 1 + _depths(paths)
        tl.store(out.tokens + rows, tokens, real)
        tl.store(out.positions + rows, positions, real)
        tl.store(out.slots + rows, slot, real)
        tl.store(out.cells + rows, length - 1 + nodes, real)
        tl.store(out.kv_lens + rows, positions + 1, real)
        tl.store(out.wanted + own, rows, real)
        if out_paths is not None:
            tl.store(out_paths + rows, paths, real)
        if runs is not None:
            run = runs + slot * RUN_FIELDS
            tl.store(run + RUN.first, host_rows + before)
            tl.store(run + RUN.rows, size)
            tl.store(run + RUN.sure, tl.minimum(size, 1))
            tl.store(run + RUN.kept, tl.minimum(size, 1) * cursor(lines, number, CURSOR.kept))
        _plan_draws(lines, number, draws, own, real, tokens, paths, positions)
        tl.store(results.at + number * results.stride + RESULT.first_draw, host_draws + before)
        tl.store(results.at + number * results.stride + RESULT.rows, size)


@triton.jit
def accept(
    lines: Lines,
    trees: Trees,
    started: Read,
    drawn: Pointer,
    results: Read,
    ends: Pointer,
    DRAFTS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A guess is accepted if all on its path equal their parents' draws. `trees` needs `DRAFTS`."""
    await_inputs(CHAINED)
    number, nodes = tl.program_id(0), tl.arange(0, NODES)
    if number < tl.load(lines.length):
        first, size = field(started, number, RESULT.first_draw), field(started, number, RESULT.rows)
        length, depth = cursor(lines, number, CURSOR.length), cursor(lines, number, CURSOR.depth)
        real, paths = nodes < size, tl.zeros((NODES,), tl.int32)
        taken = real
        if DRAFTS:
            guesses, is_guess = number * trees.tokens.stride + nodes - 1, real & (nodes > 0)
            paths = tl.load(trees.paths.at + guesses, is_guess, 0)
            expected = tl.load(
                drawn + first + 1 + tl.load(trees.parents.at + guesses, is_guess, 0), is_guess, 0
            )
            right = is_guess & (tl.load(trees.tokens.at + guesses, is_guess, 0) == expected)
            wrong = ~tl.sum(tl.where(right, 1 << tl.maximum(nodes - 1, 0), 0))
            taken = real & (paths & ~tl.max(tl.where(paths & wrong == 0, paths, 0)) == 0)
        tokens, last = tl.load(drawn + first + nodes, taken, 0), tl.max(tl.where(taken, nodes, 0))
        added, stops = tl.sum(taken.to(tl.int32)), order(lines, number, tl.arange(0, STOPS) + FIRST_STOP)
        stopped = tl.max((taken[:, None] & (tokens[:, None] == stops[None, :])).to(tl.int32))
        ended = stopped | ((size == 0) | (length + added >= order(lines, number, ORDER.longest))).to(tl.int32)
        tl.debug_barrier()
        tl.store(lines.texts + order(lines, number, ORDER.text) + length + _depths(paths), tokens, taken)
        own, result = cursor_at(lines, number), results.at + number * results.stride
        tl.store(own + CURSOR.length, length + added)
        tl.store(own + CURSOR.kept, added - 1, size > 0)
        tl.store(own + CURSOR.draw, first + last, size > 0)
        tl.store(own + CURSOR.ended, ended)
        tl.store(own + CURSOR.depth, 0)
        tl.store(result + RESULT.first_draw, first)
        tl.store(result + RESULT.rows, size)
        tl.store(result + RESULT.path, tl.max(tl.where(taken, paths, 0)))
        tl.store(result + RESULT.ended, ended)
        tl.store(result + RESULT.depth, depth)
        row = order(lines, number, ORDER.host_rows) + first - order(lines, number, ORDER.host_draws) + last
        tl.store(ends + number, tl.where(size > 0, row, -1))
