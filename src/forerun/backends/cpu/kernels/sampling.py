"""The sampler of `Ops.sample`. A task is a row; it sorts nothing, and finds its cut-offs by bisection."""

import math

from forerun.backends.cpu.calls import Sample
from forerun.backends.cpu.kernels.language import Pointer, Vector, helper, kernel
from forerun.backends.cpu.kernels.vectors import (
    advance,
    as_ints,
    bits_of,
    count_from,
    exp,
    least,
    load,
    load_up_to,
    log,
    maximum,
    minimum,
    peak,
    row,
    spread,
    spread_int,
    store,
    to_floats,
    total,
    twice_atanh,
    where,
    where_ints,
)
from forerun.backends.cpu.layout import LANES
from forerun.contracts.sampling import MIX_FACTORS

INFINITY = math.inf
INFINITY_BITS = 0x7F800000
LARGEST = 1e30


@helper
def _read(scores: Pointer, logits: Pointer, width: int) -> None:
    """Copy the logits as finite numbers, with -inf after them to fill the last vector."""
    for i in range(0, width, LANES):
        bounded = minimum(maximum(load(logits, i), -LARGEST), LARGEST)
        store(scores, i, where(count_from(i) < width, bounded, -INFINITY))


@helper
def _best(scores: Pointer, width: int) -> int:
    """The first of the largest."""
    best, columns = spread(-INFINITY), spread_int(0)
    for i in range(0, width, LANES):
        columns = where_ints(load(scores, i) > best, spread_int(i), columns)
        best = maximum(load(scores, i), best)
    return least(where_ints(best == peak(best), columns + count_from(0), width - 1))


@helper
def _token_of(a: Sample, column: int) -> int:
    return a.ids.data[column] if a.ids.width else column


@helper
def _column_of(a: Sample, token: int) -> int:
    """-1 if the logits do not cover the token."""
    if not a.ids.width:
        return token if token < a.logits.width else -1
    low, high = 0, a.ids.width - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if a.ids.data[middle] < token else (low, middle)
    return low if a.ids.data[low] == token else -1


@helper
def _bias(a: Sample, task: int, scores: Pointer) -> None:
    for i in range(row(a.spans, task)[3], row(a.spans, task)[4], 2):
        column = _column_of(a, int(a.biases.data[i]))
        if column >= 0:
            scores[column] += a.biases.data[i + 1]


@helper
def _penalise(a: Sample, task: int, scores: Pointer, met: Pointer) -> None:
    """`met` marks each column: 1 once it is on the path, 2 once it is in the reply."""
    span, shaping = row(a.spans, task), row(a.shaping, task)
    repeat, frequency, presence = shaping[3], shaping[4], shaping[5]
    for i in range(0, a.logits.width, LANES):
        store(met, i, spread_int(0))
    for i in range(span[0], span[2]):
        column = _column_of(a, a.history.data[i])
        if column < 0 or span[5] >> min(span[2] - 1 - i, 31) & 1:
            continue
        if met[column] == 0:
            scores[column] = scores[column] / repeat if scores[column] > 0 else scores[column] * repeat
            met[column] = 1
        if i >= span[1]:
            scores[column] -= frequency if met[column] == 2 else frequency + presence
            met[column] = 2


@helper
def _forbid(a: Sample, task: int, scores: Pointer) -> None:
    start, end = row(a.masks, task)[0], row(a.masks, task)[1]
    for column in range(a.logits.width):
        token = _token_of(a, column)
        word = start + (token >> 5)
        if word >= end or not a.allowed.data[word] >> (token & 31) & 1:
            scores[column] = -INFINITY


@helper
def _weight_within(gaps: Pointer, weights: Pointer, width: int, limit: int) -> float:
    within = spread(0)
    for i in range(0, width, LANES):
        within += where(bits_of(load(gaps, i)) <= limit, load(weights, i), 0)
    return total(within)


@helper
def _keep(gaps: Pointer, weights: Pointer, width: int, needed: float) -> int:
    """Drop all but the smallest gaps whose weights reach `needed`. Returns the last kept gap's bits.

    Gaps are never negative, so their bits are in the same order as they are.
    """
    low, high = 0, INFINITY_BITS
    while low < high:
        middle = (low + high) // 2
        low, high = (
            (low, middle) if _weight_within(gaps, weights, width, middle) >= needed else (middle + 1, high)
        )
    for i in range(0, width, LANES):
        store(gaps, i, where(bits_of(load(gaps, i)) <= low, load(gaps, i), INFINITY))
    return low


@helper
def _keep_top_k(gaps: Pointer, weights: Pointer, width: int, count: int) -> None:
    for i in range(0, width, LANES):
        store(weights, i, where(count_from(i) < width, 1, 0))
    last = _keep(gaps, weights, width, float(count))
    surplus, column = int(_weight_within(gaps, weights, width, last)) - count, width - 1
    while surplus > 0 and column >= 0:
        if as_ints(gaps)[column] == last:
            gaps[column] = INFINITY
            surplus -= 1
        column -= 1


@helper
def _keep_top_p(gaps: Pointer, weights: Pointer, width: int, share: float) -> None:
    for i in range(0, width, LANES):
        store(weights, i, exp(0 - load(gaps, i)))
    _keep(gaps, weights, width, share * _weight_within(gaps, weights, width, INFINITY_BITS))


@helper
def _mix(bits: Vector) -> Vector:
    bits = (bits ^ bits >> 16) * MIX_FACTORS[0]
    bits = (bits ^ bits >> 15) * MIX_FACTORS[1]
    return bits ^ bits >> 15


@helper
def _gumbel(key: Pointer, tokens: Vector) -> Vector:
    """`contracts.sampling.gumbel`, within rounding."""
    bits = _mix(_mix(tokens ^ key[0]) + key[1])
    uniform = minimum((to_floats(bits >> 1) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    return 0 - log(where(uniform < 0.25, twice_atanh(uniform / (2 - uniform)), 0 - log(1 - uniform)))


@helper
def _draw(a: Sample, task: int, scores: Pointer, spare: Pointer) -> int:
    width, shaping, top_k = a.logits.width, row(a.shaping, task), row(a.counts, task)[0]
    temperature, top_p, min_p = shaping[0], shaping[1], shaping[2]
    best = _best(scores, width)
    if temperature == 0:
        return best
    gaps, highest = scores, scores[best]  # how far below the best each token is, after temperature
    for i in range(0, width, LANES):
        store(gaps, i, maximum((highest - load(scores, i)) / temperature, 0))
    if 0 < top_k < width:
        _keep_top_k(gaps, spare, width, top_k)
    if top_p < 1:
        _keep_top_p(gaps, spare, width, top_p)
    widest = 0 - log(spread(min_p)) if min_p > 0 else spread(INFINITY)
    for i in range(0, width, LANES):
        noise = _gumbel(row(a.keys, task), load(a.ids.data, i) if a.ids.width else count_from(i))
        store(scores, i, where(load(gaps, i) <= widest, noise - load(gaps, i), -INFINITY))
    return _best(scores, width)


@helper
def _report(a: Sample, task: int, drawn: int, scores: Pointer) -> None:
    width, logprobs = a.logits.width, row(a.logprobs, task)
    _read(scores, row(a.logits, task), width)
    highest, weight = scores[_best(scores, width)], spread(0)
    for i in range(0, width, LANES):
        weight += exp(load_up_to(scores, i, width, -INFINITY) - highest)
    log_weight = peak(log(spread(total(weight))))
    logprobs[0] = scores[drawn] - highest - log_weight
    for rank in range(min(row(a.counts, task)[1], width)):
        column = _best(scores, width)
        row(a.top, task)[rank], logprobs[1 + rank] = (
            _token_of(a, column),
            scores[column] - highest - log_weight,
        )
        scores[column] = -INFINITY


@kernel(Sample)
def sample(a: Sample, task: int, scratch: Pointer) -> None:
    """The scratch holds two padded rows of logits."""
    width = a.logits.width
    scores, spare = scratch, advance(scratch, -(-width // LANES) * LANES)
    _read(scores, row(a.logits, task), width)
    _bias(a, task, scores)
    if row(a.spans, task)[0] < row(a.spans, task)[2]:
        _penalise(a, task, scores, as_ints(spare))
    if row(a.masks, task)[0] < row(a.masks, task)[1]:
        _forbid(a, task, scores)
    column = _draw(a, task, scores, spare)
    row(a.tokens, task)[0] = _token_of(a, column)
    if row(a.counts, task)[1] >= 0:
        _report(a, task, column, scores)
