"""`Ops.sample`. The host reads the settings, and leaves out of the graph each stage that no row asks for."""

from typing import Any

import mlx.core as mx
import numpy as np

from forerun.backends.metal.arrays import Host, device, gather, without_nan
from forerun.contracts.batch import MAX_TOP_LOGPROBS, Drawn, Draws
from forerun.contracts.sampling import MIX_FACTORS, counted


def _column(values: Host) -> mx.array:
    return device(values[:, None])


def _below_peak(x: mx.array) -> mx.array:
    """If the largest value is infinite, its equals are 0."""
    peak = x.max(axis=1, keepdims=True)
    return mx.where(mx.equal(x, peak), 0.0, x - peak)


def _biased(logits: mx.array, draws: Draws[Host], tokens: Host) -> mx.array:
    def row(start: int, end: int) -> Host:
        ids, biases = draws.biases[start:end].reshape(-1, 2).T
        return np.bincount(ids.astype(np.intp), biases, minlength=tokens[-1] + 1)[tokens]

    return logits + device(np.array([row(*span) for span in draws.spans[:, 3:5]], np.float32))


def _penalised(logits: mx.array, draws: Draws[Host], tokens: Host) -> mx.array:
    def times(start: int, end: int, skipped: int) -> Host:
        return np.bincount(counted(draws.history, start, end, skipped), minlength=tokens[-1] + 1)[tokens]

    seen = device(np.array([times(*span) > 0 for span in draws.spans[:, [0, 2, 5]]]))
    said = device(np.array([times(*span) for span in draws.spans[:, [1, 2, 5]]], np.float32))
    repeat, frequency, presence = map(_column, draws.shaping.T[3:])
    logits = mx.where(seen, mx.where(logits > 0, logits / repeat, logits * repeat), logits)
    return mx.where(said > 0, logits - (said * frequency + presence), logits)


def _masked(scores: mx.array, draws: Draws[Host], tokens: Host) -> mx.array:
    allowed = np.ones(scores.shape, bool)
    for row, (start, end) in zip(allowed, draws.masks, strict=True):
        if end > start:
            words = draws.allowed[start:end].view(np.uint8)
            row[:] = np.unpackbits(words, count=tokens[-1] + 1, bitorder="little")[tokens]
    floors = np.where(draws.masks[:, 1] > draws.masks[:, 0], -1e30, -np.inf)  # an allowed token always wins
    return mx.where(device(allowed), mx.maximum(scores, _column(floors.astype(np.float32))), -np.inf)


def _survivors(scores: mx.array, top_k: Host, top_p: Host, min_p: Host) -> mx.array:
    width, relative = scores.shape[1], mx.exp(_below_peak(scores))
    kept = relative >= _column(min_p)
    if not top_k.any() and (top_p >= 1).all():
        return kept
    sizes = np.where(top_k > 0, np.minimum(top_k, width), width).astype(np.int32)
    order = mx.argsort(-scores, axis=1)[:, : int(sizes.max())]  # the sort is stable
    ranked, last = mx.take_along_axis(scores, order, axis=1), _column(sizes - 1)
    lowest, its_column = (mx.take_along_axis(each, last, axis=1) for each in (ranked, order))
    kept &= (scores > lowest) | (mx.equal(scores, lowest) & (mx.arange(width) <= its_column))

    sums = mx.cumsum(mx.take_along_axis(relative, order, axis=1), axis=1)
    short = (sums < _column(top_p) * mx.take_along_axis(sums, last, axis=1)).sum(axis=1, keepdims=True)
    edge = mx.where(_column(top_p < 1), mx.minimum(short, last), last)
    return kept & (scores >= mx.take_along_axis(ranked, edge, axis=1))


def _gumbel(keys: Host, tokens: Host) -> mx.array:
    """`contracts.sampling.gumbel`, for each row's key."""

    def mixed(bits: mx.array) -> mx.array:
        for shift, factor in zip((16, 15), MIX_FACTORS, strict=True):
            bits = (bits ^ bits >> shift) * factor
        return bits ^ bits >> 15

    low, high = map(_column, keys.astype(np.uint32).T)
    bits = mixed(mixed(device(tokens.astype(np.uint32)) ^ low) + high)
    uniform = mx.minimum(((bits >> 1).astype(mx.float32) + 0.5) * 2**-31, 1 - 2**-24)
    return -mx.log(-mx.log1p(-uniform))


def sample(logits: mx.array, draws: Draws[Host], ids: Host | None) -> Drawn[Any]:
    count = len(draws.keys)
    logprobs, top = mx.zeros((count, 1 + MAX_TOP_LOGPROBS)), mx.zeros((count, MAX_TOP_LOGPROBS), mx.int32)
    if not count:
        return Drawn(mx.zeros((0,), mx.int32), logprobs, top)
    tokens = np.arange(logits.shape[1], dtype=np.int32) if ids is None else ids
    (temperature, top_p, min_p), (top_k, alternatives) = draws.shaping.T[:3], draws.counts.T

    scores = given = without_nan(logits[:count])
    if len(draws.biases):
        scores = _biased(scores, draws, tokens)
    if draws.spans[:, :3].any():
        scores = _penalised(scores, draws, tokens)
    if draws.masks.any():
        scores = _masked(scores, draws, tokens)
    if temperature.any():
        cooled = scores / _column(np.where(temperature > 0, temperature, np.float32(1)))
        noisy = mx.where(
            _survivors(cooled, top_k, top_p, min_p), cooled + _gumbel(draws.keys, tokens), -np.inf
        )
        scores = mx.where(_column(temperature > 0), noisy, scores)
    columns = mx.argmax(scores, axis=1, keepdims=True)

    if (wanted := int(alternatives.max())) > 0:
        columns = mx.concatenate([columns, mx.argsort(-given, axis=1)[:, :wanted]], axis=1)
    named = columns.astype(mx.int32) if ids is None else gather(ids, columns)
    if wanted >= 0:
        shifted, unused = _below_peak(given), [(0, 0), (0, 1 + MAX_TOP_LOGPROBS - columns.shape[1])]
        found = mx.take_along_axis(shifted, columns, axis=1) - mx.logsumexp(shifted, axis=1, keepdims=True)
        logprobs, top = mx.pad(found, unused), mx.pad(named, unused)[:, 1:]
    return Drawn(named[:, 0], logprobs, top)
