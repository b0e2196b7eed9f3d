"""Drafting a whole block in one recorded program, with a DSpark or DFlash network."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import repeat
from typing import Any, Self, cast

import numpy as np
from numpy.typing import NDArray

from forerun.cache.pages import pool_pages
from forerun.contracts.backend import Backend, LoopProgram
from forerun.contracts.batch import PAGE, Draws, Rows, Tensor
from forerun.contracts.drafter import Decoding, Draft, Drafter, DraftJob, NextTokens
from forerun.contracts.loop import BEAM, DraftLayout, LoopOps, Memory, Orders
from forerun.contracts.ops import Ops
from forerun.contracts.sampling import Path, Sampling, largest_draws, plan_draws
from forerun.contracts.state import Cache
from forerun.drafters.dspark.network import Blocks, DSpark, Guess
from forerun.drafters.dspark.trunk import InBlock
from forerun.drafters.looping import room_for, without_rows
from forerun.drafters.siblings import top_logprobs, with_siblings
from forerun.engine.runner import largest_rows
from forerun.scheduling.odds import LEAST, MOST, chance_of, log_odds

# The confidence head does not see the token that was drawn, so that token's own probability says far more.
# A logistic regression on (1, the confidence's log odds, the token's), fitted by tools/tune_speculation.py.
CHANCE = (1.51, 0.08, 1.02)

Inputs = tuple[Blocks[Tensor], Tensor, Draws[Tensor]]
"""The second has each block's first row."""


def chances(confidence_odds: Sequence[float], probabilities: Sequence[float]) -> list[float]:
    shift, by_head, by_token = CHANCE
    pairs = zip(confidence_odds, probabilities, strict=True)
    return [chance_of(shift + by_head * head + by_token * log_odds(own)) for head, own in pairs]


def _chances_of(odds: NDArray[np.float64]) -> Any:
    """As nested lists. NaN gives next to 0."""
    return (1 / (1 + np.exp(-np.fmax(odds, -30)))).tolist()


@cache
def greedy_draws(count: int, top_logprobs: int = 0) -> Draws[NDArray[Any]]:
    return plan_draws([Path(Sampling(logprobs=top_logprobs), (), 0, draws=count)])


class BlockDrafter(Drafter):
    """The target's steps keep its context, so it has no state of a sequence's."""

    name = "dspark"
    pace = "block"
    loops = True

    def __init__(self, backend: Backend, network: DSpark, *, context: int, sequences: int) -> None:
        self.taps, self.state, self.reach = (
            network.config.taps,
            network.config.trunk.state,
            network.config.block,
        )
        self._backend, self._network, self._config = backend, network, network.config
        self._context, self._sequences = context, sequences
        self._owners, self._offsets = np.divmod(np.arange(sequences * self.reach, dtype=np.int32), self.reach)
        self._calibration = np.array(self._config.calibration, np.float64).T

    @property
    def consumer(self) -> Self:
        return self

    def bind(self, caches: Sequence[Cache], draws: int, model_caches: Sequence[Cache]) -> None:
        self._caches, block, sequences = caches, self.reach, self._sequences
        largest = (
            self._blocks(largest_rows(sequences * block, sequences, self._context)),
            np.zeros(sequences, np.int32),
            largest_draws(sequences * block, sequences * (self._context + block)),
        )
        self._step = self._backend.compile(self._step_function(), largest)

    def _step_function(self) -> Callable[[Ops, Inputs], Any]:
        """It must not hold `self`, or a closed model's weights would wait for the cycle collector."""
        network, caches, block = self._network, self._caches, self.reach
        successors = self._backend.constant(np.arange(1, self._sequences * block + 2, dtype=np.int32))

        def step(ops: Ops, inputs: Inputs) -> tuple[Guess[Tensor], ...]:
            blocks, first, draws = inputs
            places = [first]
            for _ in range(block - 1):
                places.append(ops.take(successors, places[-1]))
            return network.draft(ops, blocks, caches, places, draws)

        return step

    def attach(self, memory: Memory[Tensor]) -> None:
        network, caches, config, count = self._network, self._caches, self._config, self._sequences
        layout = DraftLayout("block", config.trunk.vocab_size, config.mask_token, self.reach)

        def step(given_ops: Ops, inputs: Any) -> tuple[()]:
            ops, (orders, given, (in_block, places, draws)) = cast(LoopOps, given_ops), inputs
            blocks = Blocks(ops.draft_rows(memory, orders, given, layout).rows, in_block)
            network.branch(ops, blocks, caches, places, draws, memory, orders)
            return ()

        self._fixed_inputs = [*map(self._inputs_for, range(count + 1))]
        given = room_for(largest_rows(count * self.reach, count, self._context), count * self.reach)
        largest = Orders.blank(count), given, self._fixed_inputs[count]
        self._looping = cast(LoopProgram, self._backend.compile(step, largest))

    def _inputs_for(self, count: int) -> tuple[Any, ...]:
        """Those of the loop's program that depend only on the number of sequences."""
        firsts, dflash2 = np.arange(count, dtype=np.int32).repeat(BEAM) * self.reach, self._config.dflash2
        draws = greedy_draws(count * self.reach, dflash2.top_k) if dflash2 and dflash2.top_k else ()
        return self._in_block(count * self.reach), [firsts + row for row in range(self.reach)], draws

    def start(self, job: DraftJob) -> LoopProgram:
        count = len(job.sequences)
        given = room_for(without_rows(job.pages), count * self.reach)
        self._looping.start((job.orders, given, self._fixed_inputs[count]))
        return self._looping

    def consume(
        self, ops: Ops, rows: Rows[Tensor], hidden_states: Sequence[Tensor], next_tokens: NextTokens[Tensor]
    ) -> None:
        self._network.inject(ops, rows, hidden_states, self._caches)

    def propose(self, sequences: Sequence[Decoding], limits: Sequence[int], floor: float) -> list[Draft]:
        """A sequence whose pages have no room for a block gets no draft."""
        drafts = dict.fromkeys(sequences, Draft())
        if fitting := [s for s in sequences if len(s.tokens) - 1 + self.reach <= len(s.pages) * PAGE]:
            first = np.arange(0, len(fitting) * self.reach, self.reach, dtype=np.int32)
            results = self._step((self._blocks(self._rows(fitting)), first, self._draws(fitting)))
            drafts.update(zip(fitting, self._drafts(fitting, results, floor), strict=True))
        return list(drafts.values())

    def _blocks(self, rows: Rows[NDArray[np.int32]]) -> Blocks[NDArray[np.int32]]:
        return Blocks(rows, self._in_block(len(rows.tokens)))

    def _in_block(self, rows: int) -> InBlock[NDArray[np.int32]] | tuple[()]:
        if not self._network.needs_offsets:
            return ()
        return InBlock(self._offsets[:rows], np.arange(rows, dtype=np.int32) - np.sign(self._offsets[:rows]))

    def _anchor(self, sequence: Decoding) -> int:
        """The target's vocabulary may be padded further than the drafter's."""
        anchor = sequence.tokens[-1]
        return anchor if anchor < self._config.trunk.vocab_size else self._config.mask_token

    def _rows(self, sequences: Sequence[Decoding]) -> Rows[NDArray[np.int32]]:
        """The anchor and masks, in the cells that the verifying step will write over."""
        config, block = self._config, self.reach
        count, mask = len(sequences), config.mask_token
        table = np.zeros((count, pool_pages(self._context)), np.int32)
        anchors, starts = [], []
        for number, sequence in enumerate(sequences):
            anchors.append(self._anchor(sequence))
            starts.append(len(sequence.tokens) - 1)
            table[number, : len(sequence.pages)] = sequence.pages
        ids, firsts = np.full(count * block, mask, np.int32), np.array(starts, np.int32).repeat(block)
        ids[::block] = anchors
        cells = firsts + self._offsets[: len(ids)]
        return Rows(ids, cells, self._owners[: len(ids)], cells, firsts + block, table)

    def _draws(self, sequences: Sequence[Decoding]) -> Draws[NDArray[Any]]:
        """One for each row of a block. Penalties count only committed tokens: masks stand for the drafts."""
        top = max(map(top_logprobs, sequences))
        if not any(s.sampling.temperature or s.sampling.penalises for s in sequences):
            return greedy_draws(len(sequences) * self.reach, top)
        masks = [self._config.mask_token] * (self.reach - 1)
        draws = plan_draws(
            [Path(s.sampling, s.tokens, s.prompt_length, masks, self.reach) for s in sequences]
        )
        draws.counts[:, 1] = top
        return draws

    def _drafts(self, sequences: Sequence[Decoding], guesses: Any, floor: float) -> list[Draft]:
        tokens, by_place, top, confidence = zip(*guesses, strict=True)
        logprobs, heads = np.array(by_place).swapaxes(0, 1), None
        if self._config.confident:
            temperatures, biases = self._calibration
            heads = np.array(confidence)[:, 0, :, 0].T / temperatures + biases
        chains = self._rated(np.array(tokens).T, logprobs[..., 0].astype(np.float64), heads)
        if not any(sequence.branches for sequence in sequences):
            return chains
        lines = zip(chains, sequences, np.array(top).swapaxes(0, 1).tolist(), logprobs.tolist(), strict=True)
        return [with_siblings(*each, floor) for each in lines]

    def _rated(
        self, tokens: NDArray[Any], logprobs: NDArray[np.float64], heads: NDArray[np.float64] | None = None
    ) -> list[Draft]:
        """`chances`, for all the blocks at once. Each array is `[sequences, drafts]`."""
        own = np.fmin(np.fmax(np.exp(logprobs), LEAST), MOST)
        shift, by_head, by_token = CHANCE
        odds, confidences = shift + by_token * np.log(own / (1 - own)), [()] * len(tokens)
        if heads is not None:
            odds, confidences = odds + by_head * heads, _chances_of(heads)
        names = repeat([self.name] * tokens.shape[1])
        return [*map(Draft, tokens.tolist(), _chances_of(odds), names, confidences)]
