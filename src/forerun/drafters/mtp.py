"""Drafting with the model's own multi-token prediction head, a token at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from forerun.cache.pages import Slot, pool_pages
from forerun.contracts.backend import Backend
from forerun.contracts.batch import PAGE, Drawn, Draws, Rows, Tensor
from forerun.contracts.drafter import Decoding, Draft, Drafter, NextTokens
from forerun.contracts.ops import Ops
from forerun.contracts.sampling import Path, largest_draws, plan_draws
from forerun.contracts.state import Cache
from forerun.drafters.model import LONGEST, chance_of_draw, worth_another
from forerun.drafters.source import DrafterSource, Footprint, step_size
from forerun.engine.runner import Span, largest_rows, plan_rows
from forerun.layers.mtp import Mtp
from forerun.layers.transformer import Transformer
from forerun.layers.weights import Weights
from forerun.models.common.tensors import is_mtp_alone
from forerun.models.source import Source
from forerun.weights.checkpoint import Checkpoint


class MtpDrafter(Drafter):
    """The target's steps fill its K/V, from their true hidden states, which never leave the device.

    One buffer holds the state behind each of the last step's draws, and then each draft's latest.
    """

    name = "mtp"
    pace = "token"
    reach = LONGEST

    def __init__(self, backend: Backend, network: Mtp, *, context: int, sequences: int) -> None:
        self.taps, self.state = (network.config.depth - 1,), network.state
        self._backend, self._network = backend, network
        self._context, self._sequences = context, sequences

    @property
    def consumer(self) -> Self:
        return self

    def bind(self, caches: Sequence[Cache], draws: int) -> None:
        [self._cache], count, self._first_draft = caches, self._sequences, draws
        self._states = self._backend.buffer(draws + count, self._network.config.width)
        network, buffer, cache = self._network, self._states, self._cache  # the program must not hold `self`

        def step(ops: Ops, inputs: tuple[Rows[Tensor], Sequence[Tensor], Draws[Tensor]]) -> Drawn[Tensor]:
            """`links` has, for each row, the buffer's row to read and then the one to write."""
            rows, links, how = inputs
            sources, targets = (ops.take(column, rows.slots) for column in links)
            states, logits = network.forward(ops, rows, ops.gather(buffer, sources), cache)
            ops.scatter(buffer, states, targets)
            return ops.sample(logits, how)

        column = np.zeros(count, np.int32)
        largest = (
            largest_rows(count, count, self._context),
            (column, column),
            largest_draws(count, count * (self._context + LONGEST)),
        )
        self._step = self._backend.compile(step, largest)

    def consume(
        self, ops: Ops, rows: Rows[Tensor], hidden_states: Sequence[Tensor], next_tokens: NextTokens[Tensor]
    ) -> None:
        """A row that was drawn from is followed by its draw, if by anything: so store those a second time."""
        states = self._network.states(ops, hidden_states[0])
        self._network.inject(ops, rows._replace(tokens=next_tokens.following), states, self._cache)
        places = (ops.take(column, next_tokens.wanted) for column in (rows.positions, rows.slots, rows.cells))
        positions, slots, cells = places
        states = ops.take(states, next_tokens.wanted)
        drawn = Rows(next_tokens.drawn, positions, slots, cells, cells, rows.pages)
        self._network.inject(ops, drawn, states, self._cache)
        ops.scatter(self._states, states)

    def propose(self, sequences: Sequence[Decoding], limits: Sequence[int], floor: float) -> list[Draft]:
        room = {
            s: min(limit, LONGEST, len(s.pages) * PAGE - len(s.tokens) + 2)
            for s, limit in zip(sequences, limits, strict=True)
        }
        tokens: dict[Decoding, list[int]] = {sequence: [] for sequence in sequences}
        chances: dict[Decoding, list[float]] = {sequence: [] for sequence in sequences}
        sources = {sequence: sequence.draw for sequence in sequences}
        targets = {sequence: row for row, sequence in enumerate(sequences, self._first_draft)}
        while sources:
            drawn = self._advance(sources, targets, tokens)
            for row, sequence in enumerate(list(sources)):
                tokens[sequence].append(drawn.tokens.item(row))
                chances[sequence].append(chance_of_draw(drawn, row))
                sources[sequence] = targets[sequence]
                full = len(tokens[sequence]) >= room[sequence]
                if full or not worth_another(sequence, chances[sequence], floor):
                    del sources[sequence]
        return [Draft(tokens[s], chances[s], [self.name] * len(tokens[s]), chances[s]) for s in sequences]

    def _advance(
        self, sources: dict[Decoding, int], targets: dict[Decoding, int], drafts: dict[Decoding, list[int]]
    ) -> Drawn[NDArray[Any]]:
        """One row a sequence: its newest token, in the cell before that token's own."""
        spans, paths = [], []
        for sequence in sources:
            tokens, draft = sequence.tokens, drafts[sequence]
            slot = Slot(list(sequence.pages), [], len(tokens) + len(draft) - 2)
            spans.append(Span(slot, (draft or tokens)[-1:]))
            paths.append(Path(replace(sequence.sampling, logprobs=0), tokens, sequence.prompt_length, draft))
        rows = plan_rows(spans, pool_pages(self._context))
        links = np.array([(row, targets[sequence]) for sequence, row in sources.items()], np.int32)
        drawn: Drawn[NDArray[Any]] = self._step((rows, tuple(links.T), plan_draws(paths)))
        return drawn


@dataclass(frozen=True)
class MtpSource(DrafterSource):
    name = MtpDrafter.name
    needs = "an MTP head, and this model has none: name a file of one with --mtp"

    weights: Weights

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return is_mtp_alone(checkpoint)

    @classmethod
    def from_file(cls, checkpoint: Checkpoint, target: Source) -> Self:
        return cls(target.architecture.mtp_from(checkpoint))

    @classmethod
    def at_hand(cls, target: Source) -> Self | None:
        return cls(target.architecture.mtp) if target.architecture.mtp else None

    def footprint(self, backend: Backend, target: Transformer, sequences: int) -> Footprint:
        before, head = backend.weight_bytes(), Mtp(backend, self.weights, target)
        scratch = backend.scratch_bytes(step_size(target.config, sequences, sequences))
        return Footprint(backend.weight_bytes() - before, scratch, backend.page_bytes(head.state))

    def declare(
        self, backend: Backend, target: Transformer, context: int, sequences: int
    ) -> Callable[[], Drafter]:
        return partial(
            MtpDrafter, backend, Mtp(backend, self.weights, target), context=context, sequences=sequences
        )
