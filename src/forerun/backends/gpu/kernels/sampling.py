"""`Ops.sample` in three launches: score each chunk of a row, sift out what the filters might keep, and draw.

A *rank* is a score and its column in one integer: the higher score has the higher rank, and of equals the
lower column. Candidates are listed in no fixed order, so their weights are summed as integers.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from forerun.backends.gpu.kernels.common import (
    INFINITY,
    Fixed,
    Pointer,
    Read,
    Tile,
    await_inputs,
    field,
    log1p,
)
from forerun.contracts.batch import Drawn, Draws
from forerun.contracts.sampling import MIX_FACTORS

COLUMN_BITS = tl.constexpr(24)
LAST_COLUMN = tl.constexpr((1 << 24) - 1)
NO_RANK = tl.constexpr(-(1 << 60))
UNIT_WEIGHT = tl.constexpr(float(1 << 36))
HOPELESS = tl.constexpr(-32.0)
"""The noise spans under 26, so a token this far below the best is never drawn."""
BATCH = tl.constexpr(1024)
MIX_0, MIX_1 = map(tl.constexpr, MIX_FACTORS)


class Sampler(NamedTuple):
    logits: Read
    ids: Pointer
    """Each column's token, if `named`."""
    scores: Read
    candidates: Read
    """Ranks. While scoring, the same memory counts each token's occurrences."""
    listed: Pointer
    """`[rows]`: how many candidates."""
    bests: Pointer
    """`[rows, 2, chunks]`: each chunk's highest rank, by score and by logit."""
    masses: Pointer
    """`[rows, 2, chunks]`: the sum of the chunk's weights, relative to its best."""
    length: Pointer
    width: Fixed
    named: Fixed
    chunk: Fixed
    chunks: Fixed
    """Rounded up to a power of two."""


@triton.jit
def ranks_of(scores: Tile, columns: Tile, real: Tile) -> Tile:
    bits = tl.where(scores == 0.0, 0, scores.to(tl.int32, bitcast=True))
    ordered = (bits ^ bits >> 31 & 0x7FFFFFFF).to(tl.int64)
    return tl.where(real, (ordered << COLUMN_BITS) + (columns ^ LAST_COLUMN), NO_RANK)


@triton.jit
def score_of(rank: Tile) -> Tile:
    ordered = (rank >> COLUMN_BITS).to(tl.int32)
    return (ordered ^ ordered >> 31 & 0x7FFFFFFF).to(tl.float32, bitcast=True)


@triton.jit
def column_of(rank: Tile) -> Tile:
    return (rank & LAST_COLUMN).to(tl.int32) ^ LAST_COLUMN


@triton.jit
def _below(scores: Tile, best: Tile) -> Tile:
    """Relative to the score of rank `best`. If that is infinite, its equals share everything."""
    peak = score_of(best)
    return tl.where(scores == peak, 0.0, scores - peak)


@triton.jit
def _tokens(sampler: Sampler, columns: Tile, real: Tile) -> Tile:
    return tl.load(sampler.ids + columns, real, 0) if sampler.named else columns


@triton.jit
def _logits(sampler: Sampler, row: Tile, columns: Tile) -> Tile:
    logits = tl.load(sampler.logits.at + row * sampler.logits.stride + columns, columns < sampler.width, 0)
    return tl.where(logits == logits, logits, -INFINITY)


@triton.jit
def _mix(bits: Tile) -> Tile:
    bits = (bits ^ bits >> 16) * MIX_0
    bits = (bits ^ bits >> 15) * MIX_1
    return bits ^ bits >> 15


@triton.jit
def gumbel(low: Tile, high: Tile, tokens: Tile) -> Tile:
    """`contracts.sampling.gumbel`, from a key's unsigned halves."""
    bits = _mix(_mix(tokens.to(tl.uint32) ^ low) + high)
    uniform = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1.0 - 2.0**-24)
    return -tl.log(-log1p(-uniform))


@triton.jit
def _noisy(sampler: Sampler, keys: Read, row: Tile, ranks: Tile, real: Tile) -> Tile:
    low, high = field(keys, row, 0).to(tl.uint32), field(keys, row, 1).to(tl.uint32)
    noise = gumbel(low, high, _tokens(sampler, column_of(ranks), real))
    return ranks_of(score_of(ranks) + noise, column_of(ranks), real)


@triton.jit
def _penalised(sampler: Sampler, draws: Draws, row: Tile, scores: Tile, tokens: Tile, real: Tile) -> Tile:
    """A tally's low bit marks a token of the prompt, and the rest counts it in the reply."""
    tallies = (sampler.candidates.at + row * sampler.candidates.stride).to(tl.pointer_type(tl.int32))
    lowest, highest = tl.min(tl.where(real, tokens, 0x7FFFFFFF)), tl.max(tl.where(real, tokens, 0))
    reply, end = field(draws.spans, row, 1), field(draws.spans, row, 2)
    tl.store(tallies + tokens, 0, real)
    tl.debug_barrier()
    for start in range(field(draws.spans, row, 0), end, BATCH):
        places = start + tl.arange(0, BATCH)
        skipped = field(draws.spans, row, 5) >> tl.minimum(tl.maximum(end - 1 - places, 0), 31) & 1
        seen = tl.load(draws.history.at + places, (places < end) & (skipped == 0), -1)
        ours = (seen >= lowest) & (seen <= highest)
        tl.atomic_or(tallies + seen, 1, ours & (places < reply), sem="relaxed")
        tl.atomic_add(tallies + seen, 2, ours & (places >= reply), sem="relaxed")
    tl.debug_barrier()
    tally = tl.load(tallies + tokens, real, 0, volatile=True)
    repeat = field(draws.shaping, row, 3)
    scores = tl.where(tally == 0, scores, tl.where(scores > 0, tl.div_rn(scores, repeat), scores * repeat))
    loss = (tally >> 1) * field(draws.shaping, row, 4) + field(draws.shaping, row, 5)
    return tl.where(tally > 1, scores - loss, scores)


@triton.jit
def _summarise(sampler: Sampler, line: Tile, scores: Tile, columns: Tile, real: Tile) -> None:
    best, at = tl.max(ranks_of(scores, columns, real)), line * sampler.chunks + tl.program_id(1)
    tl.store(sampler.bests + at, best)
    tl.store(sampler.masses + at, tl.sum(tl.where(real, tl.exp(_below(scores, best)), 0.0)))


@triton.jit
def _summary(sampler: Sampler, line: Tile) -> tuple[Tile, Tile, Tile]:
    """The chunks' best ranks, the best of them, and the row's weight relative to that."""
    chunks = tl.arange(0, sampler.chunks)
    real, at = chunks * sampler.chunk < sampler.width, line * sampler.chunks + chunks
    bests = tl.load(sampler.bests + at, real, NO_RANK)
    best = tl.max(bests)
    masses = tl.load(sampler.masses + at, real, 0) * tl.exp(_below(score_of(bests), best))
    return bests, best, tl.sum(tl.where(real, masses, 0.0))


@triton.jit
def score(sampler: Sampler, draws: Draws, CHAINED: tl.constexpr) -> None:
    """The grid is (rows, chunks)."""
    row, count = tl.program_id(0), tl.load(sampler.length)
    await_inputs(CHAINED)
    if row < count:
        columns = tl.program_id(1) * sampler.chunk + tl.arange(0, sampler.chunk)
        real = columns < sampler.width
        scores, tokens = _logits(sampler, row, columns), _tokens(sampler, columns, real)
        if field(draws.counts, row, 1) >= 0:
            _summarise(sampler, 2 * row + 1, scores, columns, real)
        for pair in range(field(draws.spans, row, 3), field(draws.spans, row, 4), 2):
            token, bias = tl.load(draws.biases.at + pair).to(tl.int32), tl.load(draws.biases.at + pair + 1)
            scores = tl.where(tokens == token, scores + bias, scores)
        if field(draws.spans, row, 0) < field(draws.spans, row, 2):
            scores = _penalised(sampler, draws, row, scores, tokens, real)
        start, end = field(draws.masks, row, 0), field(draws.masks, row, 1)
        if start < end:
            words = start + (tokens >> 5)
            allowed = tl.load(draws.allowed.at + words, real & (words < end), 0) >> (tokens & 31) & 1
            scores = tl.where(allowed != 0, tl.maximum(scores, -1e30), -INFINITY)
        temperature = field(draws.shaping, row, 0)
        if temperature > 0:
            scores = tl.div_rn(scores, temperature)
            tl.store(sampler.scores.at + row * sampler.scores.stride + columns, scores, real)
            tl.store(sampler.listed + row, 0)
        _summarise(sampler, 2 * row, scores, columns, real)


@triton.jit
def sift(sampler: Sampler, draws: Draws, CHAINED: tl.constexpr) -> None:
    """List the tokens above a floor that is safely low. The grid is (rows, chunks)."""
    row, count = tl.program_id(0), tl.load(sampler.length)
    await_inputs(CHAINED)
    if tl.load(draws.shaping.at + row * draws.shaping.stride, row < count, 0) > 0:
        top_k, top_p = field(draws.counts, row, 0), field(draws.shaping, row, 1)
        limited = (top_k > 0) & (top_k < sampler.width)
        bests, best, total = _summary(sampler, 2 * row)
        floor = tl.full((), HOPELESS, tl.float32)
        if limited:  # if k chunks reach a level, k tokens do
            peaks, step = tl.where(bests == NO_RANK, -INFINITY, _below(score_of(bests), best)), -floor
            for _ in range(10):
                step *= 0.5
                floor += tl.where(tl.sum((peaks >= floor + step).to(tl.int32)) >= top_k, step, 0.0)
        else:  # a whole vocabulary of tokens below this would weigh less than top-p leaves out
            floor = tl.maximum(floor, tl.log((1.0 - top_p) * total / sampler.width) - 0.01)
            floor = tl.maximum(floor, tl.log(field(draws.shaping, row, 2)))
        columns = tl.program_id(1) * sampler.chunk + tl.arange(0, sampler.chunk)
        real = columns < sampler.width
        scores = tl.load(sampler.scores.at + row * sampler.scores.stride + columns, real, 0)
        ranks, kept = ranks_of(scores, columns, real), real & (_below(scores, best) >= floor)
        if (top_p >= 1) & ~limited:  # the floor is the only filter, so the chunk's winner will do
            noisy = _noisy(sampler, draws.keys, row, ranks, kept)
            kept &= noisy == tl.max(noisy)
        found = tl.sum(kept.to(tl.int32))
        if found > 0:
            places = (
                tl.atomic_add(sampler.listed + row, found, sem="relaxed") + tl.cumsum(kept.to(tl.int32)) - 1
            )
            tl.store(sampler.candidates.at + row * sampler.candidates.stride + places, ranks, kept)


@triton.jit
def _batch(candidates: Pointer, start: Tile, count: Tile) -> Tile:
    places = start + tl.arange(0, BATCH)
    return tl.load(candidates + places, places < count, NO_RANK)


@triton.jit
def _divide(
    candidates: Pointer, count: Tile, best: Tile, pivot: Tile, WEIGHED: tl.constexpr
) -> tuple[Tile, ...]:
    """The number or weight of the ranks from `pivot` up; and by lane, their lowest and the rest's highest."""
    amounts, under = tl.zeros((BATCH,), tl.int64), tl.full((BATCH,), NO_RANK, tl.int64)
    over = amounts + best
    for start in range(0, count, BATCH):
        ranks = _batch(candidates, start, count)
        above = ranks >= pivot
        if WEIGHED:
            amounts += (tl.where(above, tl.exp(_below(score_of(ranks), best)), 0.0) * UNIT_WEIGHT).to(
                tl.int64
            )
        else:
            amounts += above.to(tl.int64)
        over = tl.where(above, tl.minimum(over, ranks), over)
        under = tl.where(above, under, tl.maximum(under, ranks))
    return tl.sum(amounts), over, under


@triton.jit
def _cut(
    candidates: Pointer, count: Tile, best: Tile, low: Tile, needed: Tile, WEIGHED: tl.constexpr
) -> Tile:
    """The highest rank from which on the candidates amount to what is `needed`, or else `low`."""
    high = best
    while low < high:
        amount, over, under = _divide(candidates, count, best, low + (high - low + 1 >> 1), WEIGHED)
        if amount >= needed:
            low = tl.min(over)
        else:
            high = tl.max(under)
    return low


@triton.jit
def _filtered_winner(sampler: Sampler, draws: Draws, row: Tile, best: Tile, total: Tile) -> Tile:
    candidates, count = sampler.candidates.at + row * sampler.candidates.stride, tl.load(sampler.listed + row)
    top_k, top_p = field(draws.counts, row, 0), field(draws.shaping, row, 1)
    lowest, weight = tl.full((), NO_RANK + 1, tl.int64), total * UNIT_WEIGHT
    if (top_k > 0) & (top_k < sampler.width):
        lowest = _cut(candidates, count, best, lowest, top_k, False)
        weight = _divide(candidates, count, best, lowest, True)[0].to(tl.float32)
    if top_p < 1:
        last = _cut(candidates, count, best, lowest, tl.maximum((weight * top_p).to(tl.int64), 1), True)
        lowest = tl.maximum(lowest, last >> COLUMN_BITS << COLUMN_BITS)  # with its ties
    floor, winners = tl.log(field(draws.shaping, row, 2)), tl.full((BATCH,), NO_RANK, tl.int64)
    for start in range(0, count, BATCH):
        ranks = _batch(candidates, start, count)
        kept = (ranks >= lowest) & (_below(score_of(ranks), best) >= floor)
        winners = tl.maximum(winners, _noisy(sampler, draws.keys, row, ranks, kept))
    return tl.max(winners)


@triton.jit
def _report(sampler: Sampler, drawn: Drawn, row: Tile, column: Tile, alternatives: Tile) -> None:
    bests, best, total = _summary(sampler, 2 * row + 1)
    logprobs = drawn.logprobs.at + row * drawn.logprobs.stride
    tl.store(logprobs, _below(_logits(sampler, row, column), best) - tl.log(total))
    for place in range(tl.minimum(alternatives, sampler.width)):
        rank = tl.max(bests)
        tl.store(logprobs + 1 + place, _below(score_of(rank), best) - tl.log(total))
        tl.store(drawn.top.at + row * drawn.top.stride + place, _tokens(sampler, column_of(rank), True))
        columns = column_of(rank) // sampler.chunk * sampler.chunk + tl.arange(0, sampler.chunk)
        ranks = ranks_of(_logits(sampler, row, columns), columns, columns < sampler.width)
        bests = tl.where(bests == rank, tl.max(tl.where(ranks < rank, ranks, NO_RANK)), bests)


@triton.jit
def draw(sampler: Sampler, draws: Draws, drawn: Drawn, CHAINED: tl.constexpr) -> None:
    """The grid is (rows,)."""
    row, count = tl.program_id(0), tl.load(sampler.length)
    await_inputs(CHAINED)
    if row < count:
        _, winner, total = _summary(sampler, 2 * row)
        if field(draws.shaping, row, 0) > 0:
            winner = _filtered_winner(sampler, draws, row, winner, total)
        tl.store(drawn.tokens.at + row, _tokens(sampler, column_of(winner), True))
        alternatives = field(draws.counts, row, 1)
        if alternatives >= 0:
            _report(sampler, drawn, row, column_of(winner), alternatives)
