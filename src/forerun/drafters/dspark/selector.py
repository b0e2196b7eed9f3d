"""DFlash2's selector: a path through each row's few best tokens, scored by how well neighbours go together.

It reads only those tokens' rows of two large tables, so it runs on the host, whatever the backend.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.contracts.backend import Backend
from forerun.contracts.batch import Draws, Tensor
from forerun.contracts.drafter import MAX_DRAFT, Decoding, Draft
from forerun.contracts.ops import Ops
from forerun.contracts.sampling import MIN_TEMPERATURE, SHARPNESS, Sampling
from forerun.drafters.dspark.drafter import BlockDrafter, Inputs, greedy_draws
from forerun.drafters.dspark.network import Candidates, DSpark
from forerun.drafters.siblings import noise
from forerun.scheduling.trees import Option, grow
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

    def _drafts(
        self, sequences: Sequence[Decoding], guesses: Candidates[NDArray[Any]], floor: float
    ) -> list[Draft]:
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
        chains = self._rated(tokens[blocks, places, paths[:, 1:]], own)
        return [
            self._tree(sequence, own, its, floor) if sequence.branches else chain
            for sequence, chain, own, its in zip(sequences, chains, tokens, scores, strict=True)
        ]

    def _tree(self, sequence: Decoding, tokens: Ints, scores: Floats, floor: float) -> Draft:
        """Each candidate's children are scored as what follows that candidate."""
        sharpened = SHARPNESS * _as_drawn(sequence, tokens, scores).astype(np.float64)
        chances = np.exp(sharpened - np.logaddexp.reduce(sharpened, axis=2, keepdims=True))

        def options(node: tuple[int, int]) -> list[Option[tuple[int, int]]]:
            place, before = node
            if place == len(tokens):
                return []
            pairs = enumerate(zip(chances[place, before].tolist(), tokens[place].tolist(), strict=True))
            return [(chance, token, self.name, (place + 1, rank)) for rank, (chance, token) in pairs]

        return grow((0, 0), options, MAX_DRAFT, floor, branches=True)


def choose_path(sequence: Decoding, tokens: Ints, scores: Floats) -> list[int]:
    """0 for the anchor, and then the candidate that is chosen at each place, with the target's own noise.

    `tokens` is `[places, candidates]`, and `scores[place, i, j]` is candidate `j`'s after candidate `i`.
    """
    path = [0]
    for choices in _as_drawn(sequence, tokens, scores).argmax(axis=2).tolist():
        path.append(choices[path[-1]])
    return path


def _as_drawn(sequence: Decoding, tokens: Ints, scores: Floats) -> Floats:
    """With the penalties, filters and noise of the target's draws, still on the scale of logits."""
    sampling = sequence.sampling
    if sampling.frequency_penalty or sampling.presence_penalty:
        reply = np.sort(sequence.tokens[sequence.prompt_length :])
        times = np.searchsorted(reply, tokens, "right") - np.searchsorted(reply, tokens)
        scores = (
            scores - (times * sampling.frequency_penalty + (times > 0) * sampling.presence_penalty)[:, None]
        )
    if sampling.temperature >= MIN_TEMPERATURE:
        scores = _filtered(scores.astype(np.float64) / sampling.temperature, sampling)
        scores = (scores + noise(sequence, tokens)[:, None]) * sampling.temperature
    return scores


def _filtered(scores: NDArray[np.float64], sampling: Sampling) -> NDArray[Any]:
    """With -inf for what top-k, top-p and min-p leave out, along the last axis."""
    ranked = -np.sort(-scores)[..., : sampling.top_k or None]
    weights = np.exp(ranked - ranked[..., :1])
    above = weights.cumsum(axis=-1) - weights
    kept = (above <= sampling.top_p * weights.sum(axis=-1, keepdims=True)) & (weights >= sampling.min_p)
    return np.where(scores >= np.where(kept, ranked, np.inf).min(axis=-1, keepdims=True), scores, -np.inf)
