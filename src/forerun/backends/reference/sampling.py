"""The specification of `Ops.sample`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.backends.reference.arrays import Floats, Ints, log_softmax
from forerun.contracts.batch import MAX_TOP_LOGPROBS, Drawn, Draws
from forerun.contracts.sampling import counted, gumbel


def sample(logits: Floats, draws: Draws[Any], ids: Ints | None = None) -> Drawn[Any]:
    count = len(draws.keys)
    tokens = np.arange(logits.shape[1], dtype=np.int32) if ids is None else ids
    drawn: Drawn[Any] = Drawn(
        np.zeros(count, np.int32),
        np.zeros((count, 1 + MAX_TOP_LOGPROBS), np.float32),
        np.zeros((count, MAX_TOP_LOGPROBS), np.int32),
    )
    for row in range(count):
        temperature, top_p, min_p, *penalties = draws.shaping[row]
        top_k, alternatives = draws.counts[row]
        start, reply, end, *biased, skipped = draws.spans[row]
        given = np.where(np.isnan(logits[row]), np.float32(-np.inf), logits[row])

        with np.errstate(over="ignore"):
            path = counted(draws.history, start, end, skipped)
            scores = given.copy()
            for token, bias in draws.biases[slice(*biased)].reshape(-1, 2):
                scores[tokens == token] += bias
            scores = _penalise(scores, tokens, path, path[reply - start :], *penalties)
            if len(mask := draws.allowed[slice(*draws.masks[row])]):
                allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))
                finite = np.maximum(scores, np.float32(-1e30))  # so that an allowed token always wins
                scores = np.where(np.isin(tokens, allowed), finite, np.float32(-np.inf))
            if temperature > 0:
                scores = scores / temperature
                kept = _filter(scores, top_k, top_p, min_p)
                column = kept[np.argmax(scores[kept] + gumbel(draws.keys[row], tokens[kept]))]
            else:
                column = np.argmax(scores)
        drawn.tokens[row] = tokens[column]

        if alternatives >= 0:
            best = np.argsort(-given, kind="stable")[:alternatives]
            drawn.logprobs[row, : 1 + len(best)] = log_softmax(given)[[column, *best]]
            drawn.top[row, : len(best)] = tokens[best]
    return drawn


def _penalise(
    logits: Floats, tokens: Ints, path: Ints, reply: Ints, repeat: float, frequency: float, presence: float
) -> Floats:
    """`tokens` names each column. The path may hold tokens that have none."""
    logits = np.where(np.isin(tokens, path), np.where(logits > 0, logits / repeat, logits * repeat), logits)
    for token, times in zip(*np.unique(reply, return_counts=True), strict=True):
        logits[tokens == token] -= np.float32(times) * frequency + presence
    return logits


def _filter(scores: Floats, top_k: int, top_p: float, min_p: float) -> NDArray[np.intp]:
    """The columns that survive, in ascending order. The best always does."""
    kept = np.argsort(-scores, kind="stable")[: top_k or None]
    shares = np.exp(log_softmax(scores[kept]))
    last = min(int(np.searchsorted(np.cumsum(shares), top_p)), len(kept) - 1) if top_p < 1 else -1
    return np.sort(kept[(scores[kept] >= scores[kept[last]]) & (shares >= min_p * shares[0])])
