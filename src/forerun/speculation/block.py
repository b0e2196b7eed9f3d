"""Drafting a whole block in one recorded program, with a DSpark or DFlash network."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.core.batch import PAGE, Draws, Rows
from forerun.core.drafter import Decoding, Draft, Drafter, Ride
from forerun.core.ops import Backend, Cache, Ops, Tensor
from forerun.core.sampling import Path, Sampling, largest_draws, plan_draws
from forerun.models.dspark import DSpark, Guess
from forerun.speculation.odds import chance_of, log_odds
from forerun.state.pages import pool_pages
from forerun.state.runner import largest_rows

# The confidence head does not see the token that was drawn, so that token's own probability says far more.
# A logistic regression on (1, the confidence's log odds, the token's), fitted by tools/tune_speculation.py.
CHANCE = (1.51, 0.08, 1.02)

Inputs = tuple[Rows[Tensor], Tensor, Draws[Tensor]]


def chances(confidence_odds: Sequence[float], probabilities: Sequence[float]) -> list[float]:
    shift, by_head, by_token = CHANCE
    pairs = zip(confidence_odds, probabilities, strict=True)
    return [chance_of(shift + by_head * head + by_token * log_odds(own)) for head, own in pairs]


@cache
def _greedy_draws(count: int) -> Draws[NDArray[Any]]:
    return plan_draws([Path(Sampling(logprobs=0), (), 0, draws=count)])


class BlockDrafter(Drafter):
    """It is its own `Passenger`: the target's steps keep its context, so it has no state of a sequence's."""

    name = "dspark"
    pace = "block"

    def __init__(self, backend: Backend, network: DSpark, *, context: int, sequences: int) -> None:
        self.passenger = self
        self.taps, self.state, self.reach = (
            network.config.taps,
            network.config.trunk.state,
            network.config.block,
        )
        self._backend, self._network, self._config = backend, network, network.config
        self._context, self._sequences = context, sequences

    def board(self, caches: Sequence[Cache]) -> None:
        self._caches = caches
        network, block, sequences = self._network, self.reach, self._sequences
        successors = self._backend.constant(np.arange(1, sequences * block + 2, dtype=np.int32))

        def step(ops: Ops, inputs: Inputs) -> tuple[Guess[Tensor], ...]:
            rows, first, draws = inputs
            places = [first]
            for _ in range(block - 1):
                places.append(ops.take(successors, places[-1]))
            return network.draft(ops, rows, caches, places, draws)

        largest = (
            largest_rows(sequences * block, sequences, self._context),
            np.zeros(sequences, np.int32),
            largest_draws(sequences * block, sequences * (self._context + block)),
        )
        self._step = self._backend.compile(step, largest)

    def absorb(self, ops: Ops, rows: Rows[Tensor], taps: Sequence[Tensor], ride: Ride[Tensor]) -> tuple[()]:
        self._network.inject(ops, rows, taps, self._caches)
        return ()

    def alight(self, luggage: tuple[()]) -> None:
        """Nothing is read back."""

    def propose(self, sequences: Sequence[Decoding], limits: Sequence[int], floor: float) -> list[Draft]:
        """A sequence whose pages have no room for a block gets no draft."""
        drafts = dict.fromkeys(sequences, Draft())
        if fitting := [s for s in sequences if len(s.tokens) - 1 + self.reach <= len(s.pages) * PAGE]:
            first = np.arange(0, len(fitting) * self.reach, self.reach, dtype=np.int32)
            guesses = self._step((self._rows(fitting), first, self._draws(fitting)))
            for number, sequence in enumerate(fitting):
                drafts[sequence] = self._draft(guesses, number)
        return list(drafts.values())

    def _rows(self, sequences: Sequence[Decoding]) -> Rows[NDArray[np.int32]]:
        """The anchor and masks, in the cells that the verifying step will write over."""
        config, block = self._config, self.reach
        columns: tuple[list[int], ...] = [], [], [], []
        tokens, slots, cells, horizons = columns
        table = np.zeros((len(sequences), pool_pages(self._context)), np.int32)
        for number, sequence in enumerate(sequences):
            anchor, start = sequence.tokens[-1], len(sequence.tokens) - 1
            known = anchor < config.trunk.vocab_size  # the target's vocabulary may be padded further
            tokens += [anchor if known else config.mask_token] + [config.mask_token] * (block - 1)
            slots += [number] * block
            cells += range(start, start + block)
            horizons += [start + block] * block
            table[number, : len(sequence.pages)] = sequence.pages
        ids, owners, places, ends = np.array(columns, np.int32)
        return Rows(ids, places, owners, places, ends, table)

    def _draws(self, sequences: Sequence[Decoding]) -> Draws[NDArray[Any]]:
        """One for each row of a block. Penalties count only committed tokens: masks stand for the drafts."""
        if not any(s.sampling.temperature or s.sampling.penalises for s in sequences):
            return _greedy_draws(len(sequences) * self.reach)
        masks = [self._config.mask_token] * (self.reach - 1)
        draws = plan_draws(
            [Path(s.sampling, s.tokens, s.prompt_length, masks, self.reach) for s in sequences]
        )
        draws.counts[:, 1] = 0  # the drawn token's logprob, and no other's
        return draws

    def _draft(self, guesses: Sequence[Guess[NDArray[Any]]], number: int) -> Draft:
        tokens = [guess.tokens.item(number) for guess in guesses]
        own = [math.exp(guess.logprobs.item(number, 0)) for guess in guesses]
        sources = [self.name] * len(tokens)
        if not self._config.confident:
            return Draft(tokens, chances([0.0] * len(own), own), sources)
        odds = [
            guess.confidence[0].item(number, 0) / temperature + bias
            for guess, (temperature, bias) in zip(guesses, self._config.calibration, strict=True)
        ]
        return Draft(tokens, chances(odds, own), sources, [*map(chance_of, odds)])
