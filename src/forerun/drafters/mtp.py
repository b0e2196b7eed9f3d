"""Drafting with the model's own multi-token prediction head, a token at a time."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.cache.pages import Slot, pool_pages
from forerun.contracts.batch import PAGE, Drawn, Draws, Rows
from forerun.contracts.drafter import Decoding, Draft, Drafter, NextTokens
from forerun.contracts.ops import Backend, Cache, Ops, Tensor
from forerun.contracts.sampling import Path, largest_draws, plan_draws
from forerun.drafters.model import LONGEST, chance_of_draw, worth_another
from forerun.engine.runner import Span, largest_rows, plan_rows
from forerun.models.qwen35 import Mtp

States = NDArray[np.float32]


class MtpDrafter(Drafter):
    """It is its own `HiddenStateConsumer`: the target's steps fill its K/V, from their true states."""

    name = "mtp"
    pace = "token"
    reach = LONGEST

    def __init__(self, backend: Backend, network: Mtp, *, context: int, sequences: int) -> None:
        self.consumer = self
        self.taps, self.state = (network.config.layers - 1,), network.state
        self._backend, self._network = backend, network
        self._context, self._sequences = context, sequences
        self._states: dict[Decoding, States] = {}  # the state that each anchor was drawn from

    def bind(self, caches: Sequence[Cache]) -> None:
        [self._cache], count = caches, self._sequences

        def step(
            ops: Ops, inputs: tuple[Rows[Tensor], Tensor, Draws[Tensor]]
        ) -> tuple[Drawn[Tensor], Tensor]:
            rows, states, draws = inputs
            states, logits = self._network.forward(ops, rows, ops.take(states, rows.slots), self._cache)
            return ops.sample(logits, draws), states

        largest = (
            largest_rows(count, count, self._context),
            np.zeros((count, self._network.config.width), np.float32),
            largest_draws(count, count * (self._context + LONGEST)),
        )
        self._step = self._backend.compile(step, largest)

    def consume(
        self, ops: Ops, rows: Rows[Tensor], taps: Sequence[Tensor], next_tokens: NextTokens[Tensor]
    ) -> Tensor:
        """A row that was drawn from is followed by its draw, if by anything: so store those a second time."""
        states = self._network.states(ops, taps[0])
        self._network.inject(ops, rows._replace(tokens=next_tokens.following), states, self._cache)
        places = (ops.take(column, next_tokens.wanted) for column in (rows.positions, rows.slots, rows.cells))
        positions, slots, cells = places
        states = ops.take(states, next_tokens.wanted)
        drawn = Rows(next_tokens.drawn, positions, slots, cells, cells, rows.pages)
        self._network.inject(ops, drawn, states, self._cache)
        return states

    def alight(self, luggage: States) -> None:
        self._drawn_from = luggage

    def observe(self, sequence: Decoding) -> None:
        self._states[sequence] = self._drawn_from[sequence.draw].copy()

    def forget(self, sequence: Decoding) -> None:
        self._states.pop(sequence, None)

    def propose(self, sequences: Sequence[Decoding], limits: Sequence[int], floor: float) -> list[Draft]:
        room = {
            s: min(limit, LONGEST, len(s.pages) * PAGE - len(s.tokens) + 2)
            for s, limit in zip(sequences, limits, strict=True)
        }
        tokens: dict[Decoding, list[int]] = {sequence: [] for sequence in sequences}
        chances: dict[Decoding, list[float]] = {sequence: [] for sequence in sequences}
        states = {sequence: self._states[sequence] for sequence in sequences}
        while states:
            drawn, following = self._advance(states, tokens)
            for row, sequence in enumerate(list(states)):
                tokens[sequence].append(drawn.tokens.item(row))
                chances[sequence].append(chance_of_draw(drawn, row))
                states[sequence] = following[row].copy()
                full = len(tokens[sequence]) >= room[sequence]
                if full or not worth_another(sequence, chances[sequence], floor):
                    del states[sequence]
        return [Draft(tokens[s], chances[s], [self.name] * len(tokens[s]), chances[s]) for s in sequences]

    def _advance(
        self, states: dict[Decoding, States], drafts: dict[Decoding, list[int]]
    ) -> tuple[Drawn[NDArray[Any]], States]:
        """One row a sequence: its newest token, in the cell before that token's own."""
        spans, paths = [], []
        for sequence in states:
            tokens, draft = sequence.tokens, drafts[sequence]
            slot = Slot(list(sequence.pages), [], len(tokens) + len(draft) - 2)
            spans.append(Span(slot, (draft or tokens)[-1:]))
            paths.append(Path(replace(sequence.sampling, logprobs=0), tokens, sequence.prompt_length, draft))
        rows = plan_rows(spans, pool_pages(self._context))
        drawn, following = self._step((rows, np.stack([*states.values()]), plan_draws(paths)))
        return drawn, following
