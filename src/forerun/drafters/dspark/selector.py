"""DFlash2's selector: a path through each row's few best tokens, scored by how well neighbours go together.

It reads only those tokens' rows of two large tables, so it runs on the host, whatever the backend.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.contracts.backend import Backend
from forerun.contracts.batch import Draws, Tensor
from forerun.contracts.drafter import Decoding, Draft
from forerun.contracts.ops import Ops
from forerun.contracts.sampling import MIN_TEMPERATURE, Sampling, gumbel, noise_key
from forerun.drafters.dspark.drafter import BlockDrafter, Inputs, greedy_draws
from forerun.drafters.dspark.network import Candidates, DSpark
from forerun.weights import quant
from forerun.weights.stored import StoredTensor

Floats = NDArray[np.float32]
Ints = NDArray[np.int32]

_HOPELESS = 1e30
"""Stands in for an infinite score, so that a damaged drafter's sums stay numbers."""


class Codebook:
    """A vector for each token, kept as the file stores it."""

    def __init__(self, tensor: StoredTensor) -> None:
        self._kind, self._rows = tensor.kind, tensor.read(0, tensor.rows)

    def __getitem__(self, tokens: Ints) -> Floats:
        return quant.dequantize(self._kind, self._rows[tokens.ravel()]).reshape(*tokens.shape, -1)


class SelectingDrafter(BlockDrafter):
    def __init__(self, backend: Backend, network: DSpark, *, context: int, sequences: int) -> None:
        super().__init__(backend, network, context=context, sequences=sequences)
        assert network.config.dflash2
        self._top_k = network.config.dflash2.top_k
        self._predecessors, self._successors = map(Codebook, network.codebooks)

    def _step_function(self) -> Callable[[Ops, Inputs], Candidates[Tensor]]:
        network, caches = self._network, self._caches
        return lambda ops, inputs: network.candidates(ops, inputs[0], caches, inputs[2])

    def _draws(self, sequences: Sequence[Decoding]) -> Draws[NDArray[Any]]:
        return greedy_draws(len(sequences) * self.reach, self._top_k)

    def _drafts(self, sequences: Sequence[Decoding], guesses: Candidates[NDArray[Any]]) -> list[Draft]:
        first, count = self._config.first_row, self._top_k
        top, logprobs, gates = (each.reshape(len(sequences), self.reach, -1)[:, first:] for each in guesses)
        tokens = top[..., :count]
        before = np.roll(tokens, 1, axis=1)
        before[:, 0] = np.array([*map(self._anchor, sequences)])[:, None]
        with np.errstate(all="ignore"):
            links = (self._predecessors[before] * gates[:, :, None]) @ self._successors[tokens].swapaxes(2, 3)
            scores = np.fmin(np.fmax(links + logprobs[:, :, None, 1 : 1 + count], -_HOPELESS), _HOPELESS)

        paths = np.array([choose_path(*each) for each in zip(sequences, tokens, scores, strict=True)])
        blocks, places = np.ogrid[: len(sequences), : tokens.shape[1]]
        weighed = scores[blocks, places, paths[:, :-1]].astype(np.float64)
        own = weighed[blocks, places, paths[:, 1:]] - np.logaddexp.reduce(weighed, axis=2)
        return self._rated(tokens[blocks, places, paths[:, 1:]], own)


def choose_path(sequence: Decoding, tokens: Ints, scores: Floats) -> list[int]:
    """0 for the anchor, and then the candidate that is chosen at each place, with the target's own noise.

    `tokens` is `[places, candidates]`, and `scores[place, i, j]` is candidate `j`'s after candidate `i`.
    """
    sampling = sequence.sampling
    if sampling.frequency_penalty or sampling.presence_penalty:
        reply = np.sort(sequence.tokens[sequence.prompt_length :])
        times = np.searchsorted(reply, tokens, "right") - np.searchsorted(reply, tokens)
        scores = (
            scores - (times * sampling.frequency_penalty + (times > 0) * sampling.presence_penalty)[:, None]
        )
    if sampling.temperature >= MIN_TEMPERATURE:
        positions = range(len(sequence.tokens), len(sequence.tokens) + len(tokens))
        keys = np.array([noise_key(sampling.seed, position) for position in positions], np.uint64)
        halves = keys.view(np.int32).reshape(-1, 2).T[..., None]
        scores = _filtered(scores.astype(np.float64) / sampling.temperature, sampling)
        scores += gumbel(halves, tokens)[:, None]
    path = [0]
    for choices in scores.argmax(axis=2).tolist():
        path.append(choices[path[-1]])
    return path


def _filtered(scores: NDArray[np.float64], sampling: Sampling) -> NDArray[Any]:
    """With -inf for what top-k, top-p and min-p leave out, along the last axis."""
    ranked = -np.sort(-scores)[..., : sampling.top_k or None]
    weights = np.exp(ranked - ranked[..., :1])
    above = weights.cumsum(axis=-1) - weights
    kept = (above <= sampling.top_p * weights.sum(axis=-1, keepdims=True)) & (weights >= sampling.min_p)
    return np.where(scores >= np.where(kept, ranked, np.inf).min(axis=-1, keepdims=True), scores, -np.inf)
