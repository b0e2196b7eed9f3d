"""A drafter's rows, and the guesses that come of its logits."""

from typing import NamedTuple

import triton
import triton.language as tl

from forerun.backends.gpu.kernels.common import Fixed, Pointer, Tile, await_inputs
from forerun.backends.gpu.kernels.loop.lines import (
    BEAM,
    CANDIDATES,
    CURSOR,
    END,
    ORDER,
    RATE,
    RUN,
    RUN_FIELDS,
    TALLIES,
    Lines,
    children_at,
    cursor,
    cursor_at,
    noise_key,
    order,
    rate,
    set_lengths,
)
from forerun.backends.gpu.kernels.loop.winners import LARGEST, take_winners
from forerun.backends.gpu.kernels.sampling import NO_RANK, column_of, gumbel, ranks_of, score_of
from forerun.contracts import sampling

SHARPNESS = tl.constexpr(sampling.SHARPNESS)


class DraftRows(NamedTuple):
    """Where `contracts.loop.DraftRows` go, and their `DraftLayout`."""

    tokens: Pointer
    positions: Pointer
    slots: Pointer
    cells: Pointer
    kv_lens: Pointer
    lasts: Pointer
    sources: Pointer
    shape: Fixed
    vocab_size: Fixed
    blank: Fixed
    block: Fixed
    first_state: Fixed


@triton.jit
def _span(lines: Lines, numbers: Tile, out: DraftRows, RECURRENT: tl.constexpr) -> tuple[Tile, Tile]:
    """The first place in the text that gets a row, and the newest token's."""
    length, depth = cursor(lines, numbers, CURSOR.length), cursor(lines, numbers, CURSOR.depth)
    newest = length - 1 + depth
    start = newest
    if out.shape == "model":
        start = tl.where(depth == 0, order(lines, numbers, ORDER.first), length if RECURRENT else newest)
    return start, newest


@triton.jit
def _tally(lines: Lines, number: Tile, text: Pointer, length: Tile) -> None:
    tallies, reply = (
        lines.tallies + order(lines, number, ORDER.line) * TALLIES,
        order(lines, number, ORDER.prompt_length),
    )
    for start in range(0, TALLIES, 4096):
        tl.store(tallies + start + tl.arange(0, 4096), 0)
    tl.debug_barrier()
    for start in range(0, length, 1024):
        places = start + tl.arange(0, 1024)
        at = tallies + tl.load(text + places, places < length, 0) % TALLIES
        tl.atomic_or(at, 1, places < reply, sem="relaxed")
        tl.atomic_add(at, 2, (places >= reply) & (places < length), sem="relaxed")


@triton.jit
def draft_rows(
    lines: Lines,
    out: DraftRows,
    runs: Pointer,
    of_rows: tl.tuple,
    of_sequences: tl.tuple,
    SEQUENCES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The two tuples have the lengths to set. `runs` may be None."""
    await_inputs(CHAINED)
    number, count = tl.program_id(0), tl.load(lines.length)
    if number < count:
        slots = tl.arange(0, SEQUENCES)
        each = tl.minimum(slots, count - 1)
        survivals = tl.load(lines.survivals + order(lines, each, ORDER.line) * BEAM)
        hopeful = (cursor(lines, each, CURSOR.depth) == 0) | (survivals >= rate(lines, each, RATE.deeper))
        going = tl.max(hopeful.to(tl.int32))
        starts, newests = _span(lines, each, out, runs is not None)
        sizes = tl.where(slots < count, newests + out.block - starts, 0)
        if number == 0:
            set_lengths(of_rows, going * tl.sum(sizes), len(of_rows))
            set_lengths(of_sequences, going * count, len(of_sequences))
        first, text = (
            tl.sum(tl.where(slots < number, sizes, 0)),
            lines.texts + order(lines, number, ORDER.text),
        )
        length, depth = cursor(lines, number, CURSOR.length), cursor(lines, number, CURSOR.depth)
        start, newest = _span(lines, number, out, runs is not None)
        size = going * (newest + out.block - start)
        for done in range(0, size, 64):
            rows = done + tl.arange(0, 64)
            places, real = start + rows, rows < size
            tokens = tl.load(text + places, places <= newest, out.blank)
            cells = places - 1 if out.shape == "shifted" else places
            kv_lens = cells + 1
            if out.shape == "anchored":
                cells = tl.zeros_like(places) + length - 1
                kv_lens = cells
            elif out.shape == "block":
                kv_lens = tl.zeros_like(places) + start + out.block
            tl.store(out.tokens + first + rows, tl.where(tokens < out.vocab_size, tokens, out.blank), real)
            tl.store(out.positions + first + rows, cells, real)
            tl.store(out.slots + first + rows, number, real)
            tl.store(out.cells + first + rows, cells, real)
            tl.store(out.kv_lens + first + rows, kv_lens, real)
        tl.store(out.lasts + number, first + size - 1)
        source = tl.where(depth == 0, cursor(lines, number, CURSOR.draw), number + out.first_state)
        tl.store(out.sources + number, source)
        if runs is not None:
            run = runs + number * RUN_FIELDS
            tl.store(run + RUN.first, first)
            tl.store(run + RUN.rows, size)
            tl.store(run + RUN.sure, tl.where(depth == 0, size, 0))
            tl.store(run + RUN.source, tl.load(run + RUN.target), depth > 0)
        if (depth == 0) & (order(lines, number, ORDER.penalised) != 0):
            _tally(lines, number, text, length)


@triton.jit
def _penalised(lines: Lines, number: Tile, ranks: Tile) -> Tile:
    scores, tokens, real = score_of(ranks), column_of(ranks), ranks != NO_RANK
    tally = tl.load(lines.tallies + order(lines, number, ORDER.line) * TALLIES + tokens % TALLIES, real, 0)
    repeat = rate(lines, number, RATE.repeat)
    scores = tl.where(tally == 0, scores, tl.where(scores > 0, scores / repeat, scores * repeat))
    loss = (tally >> 1) * rate(lines, number, RATE.frequency) + rate(lines, number, RATE.presence)
    return ranks_of(tl.where(tally > 1, scores - loss, scores), tokens, real)


@triton.jit
def _with_noise(lines: Lines, number: Tile, scores: Tile, tokens: Tile, position: Tile) -> Tile:
    """Each line of `scores` is in falling order, from 0."""
    temperature, top_k = rate(lines, number, RATE.temperature), order(lines, number, ORDER.top_k)
    listed = (tl.arange(0, CANDIDATES)[None, :] < top_k) | (top_k == 0)
    weights = tl.where(listed, tl.exp(scores / temperature), 0.0)
    nucleus = tl.cumsum(weights, 1) - weights <= rate(lines, number, RATE.top_p) * tl.sum(weights, 1)[:, None]
    kept = (weights > 0) & (weights >= rate(lines, number, RATE.min_p)) & nucleus
    low, high = noise_key(lines, number, position)
    noise = gumbel(low, high, tokens)
    return scores + temperature * tl.where(kept, noise, tl.minimum(noise, 0.0))


@triton.jit
def next_beam(
    lines: Lines,
    winners: Pointer,
    beam_tokens: Pointer,
    beam_parents: Pointer,
    length: Pointer,
    WIDE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A sequence has `WIDE` rows of `winners`. It sorts by counting."""
    await_inputs(CHAINED)
    number = tl.program_id(0)
    if number * WIDE < tl.load(length):
        rows, lanes = tl.arange(0, WIDE), tl.arange(0, CANDIDATES)
        ranks = take_winners(winners, number * WIDE + rows)
        text_length, depth = cursor(lines, number, CURSOR.length), cursor(lines, number, CURSOR.depth)
        survivals_at = lines.survivals + order(lines, number, ORDER.line) * BEAM
        before = tl.where(depth == 0, (rows == 0).to(tl.float32), tl.load(survivals_at + rows))
        if order(lines, number, ORDER.penalised) != 0:
            ranks = _penalised(lines, number, ranks)
        better = tl.sum((ranks[:, None, :] > ranks[:, :, None]).to(tl.int32), 2)
        best = tl.max(tl.where(better[:, None, :] == lanes[None, :, None], ranks[:, None, :], NO_RANK), 2)

        tokens, scores = tl.where(best == NO_RANK, END, column_of(best)), score_of(best)
        scores = tl.where(tokens == END, -LARGEST, scores)
        scores = tl.where(tokens == END, -LARGEST, scores - tl.max(scores, 1)[:, None])
        if rate(lines, number, RATE.temperature) > 0:
            scores = _with_noise(lines, number, scores, tokens, text_length + depth)
        weights = tl.exp((scores - tl.max(scores, 1)[:, None]) * SHARPNESS)
        chances = weights / tl.sum(weights, 1)[:, None]
        counts = (order(lines, number, ORDER.branches) != 0) | (chances == tl.max(chances, 1)[:, None])
        survivals = tl.reshape(tl.where(counts, before[:, None] * chances, 0.0), (WIDE * CANDIDATES,))
        tokens, chances = tl.reshape(tokens, (WIDE * CANDIDATES,)), tl.reshape(chances, (WIDE * CANDIDATES,))

        children = tl.arange(0, WIDE * CANDIDATES)
        keys = tl.where(tokens == END, -64, survivals.to(tl.int32, bitcast=True) & -64) | 63 - children
        places = tl.sum((keys[None, :] > keys[:, None]).to(tl.int32), 1)
        chosen, offsets = places < WIDE, children_at(lines, number, depth) + children
        tl.debug_barrier()
        tl.store(lines.tokens + offsets, tokens)
        tl.store(lines.chances + offsets, chances)
        tl.store(lines.beams + offsets, tl.where(chosen, places, -1))
        tl.store(survivals_at + places, survivals, chosen)
        tl.store(beam_tokens + number * WIDE + places, tokens, chosen)
        tl.store(beam_parents + number * WIDE + places, number * WIDE + children // CANDIDATES, chosen)
        tl.store(
            lines.texts + order(lines, number, ORDER.text) + text_length + depth + places, tokens, places == 0
        )
        tl.store(cursor_at(lines, number) + CURSOR.depth, depth + 1)
