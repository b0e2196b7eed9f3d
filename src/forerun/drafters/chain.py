"""Drafting a token at a time, with a network that goes on from the target's hidden state."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, Protocol, Self, cast

import numpy as np
from numpy.typing import NDArray

from forerun.cache.pages import Slot, pool_pages
from forerun.contracts.backend import Backend, LoopProgram, Program
from forerun.contracts.batch import PAGE, Drawn, Draws, Rows, Tensor
from forerun.contracts.drafter import Decoding, Draft, Drafter, DraftJob, NextTokens
from forerun.contracts.loop import DraftLayout, DraftRows, LoopOps, Memory, Orders
from forerun.contracts.ops import Buffer, Ops
from forerun.contracts.sampling import largest_draws, plan_draws
from forerun.contracts.state import Cache, StateSpec
from forerun.drafters.looping import room_for, without_rows
from forerun.drafters.model import LONGEST, Chain, next_draw
from forerun.drafters.shortlist import ShortHead
from forerun.engine.runner import Span, largest_rows, plan_rows
from forerun.layers.drafter_head import DrafterHead
from forerun.models.common.config import MAX_VOCABULARY

HostRows = Rows[NDArray[np.int32]]


class ChainNetwork(Protocol):
    """From a state and the token that followed it, it guesses the token after.

    A row at position `t` has the state of `t` and the token of `t + 1`.
    """

    width: int
    """Of a state."""
    head: DrafterHead

    @property
    def taps(self) -> Sequence[int]: ...

    @property
    def state(self) -> StateSpec: ...

    def states(self, ops: Ops, hidden_states: Sequence[Tensor]) -> Tensor:
        """From the target's, at the `taps`."""

    def inject(self, ops: Ops, rows: Rows[Tensor], states: Tensor, caches: Sequence[Cache]) -> None:
        """Only store the rows' K/V."""

    def forward(
        self, ops: Ops, rows: Rows[Tensor], states: Tensor, caches: Sequence[Cache]
    ) -> tuple[Tensor, Tensor]:
        """The states to go on from, and the head's input."""


def _step(
    network: ChainNetwork,
    head: DrafterHead,
    buffer: Buffer,
    caches: Sequence[Cache],
    ops: Ops,
    inputs: tuple[Rows[Tensor], Sequence[Tensor], Draws[Tensor]],
) -> Drawn[Tensor]:
    """The second input has, for each row, the buffer's row to read and then the one to write."""
    rows, links, how = inputs
    sources, targets = (ops.take(column, rows.slots) for column in links)
    states, normed = network.forward(ops, rows, ops.gather(buffer, sources), caches)
    logits = head(ops, normed)
    ops.scatter(buffer, states, targets)
    return ops.sample(logits, how, head.ids)


def _looping_step(
    network: ChainNetwork,
    head: DrafterHead,
    buffer: Buffer,
    caches: Sequence[Cache],
    memory: Memory[Tensor],
    layout: DraftLayout,
    given_ops: Ops,
    inputs: tuple[Orders[Tensor], DraftRows[Tensor], Tensor],
) -> tuple[()]:
    """One more guess for each sequence. The last input has the buffer's rows to write."""
    ops, (orders, given, targets) = cast(LoopOps, given_ops), inputs
    rows, _, _, sources = ops.draft_rows(memory, orders, given, layout)
    states, normed = network.forward(ops, rows, ops.gather(buffer, sources), caches)
    logits = head(ops, normed)
    ops.scatter(buffer, states, ops.take(targets, rows.slots))
    ops.branch(memory, orders, logits, head.ids)
    return ()


class ChainDrafter(Drafter):
    """The target's steps fill its K/V, from their true hidden states, which never leave the device.

    One buffer holds the state behind each of the last step's draws, and then each draft's latest.
    """

    pace = "token"
    reach = LONGEST
    loops = True
    _kind: Literal["shifted", "anchored"] = "shifted"

    def __init__(
        self,
        backend: Backend,
        network: ChainNetwork,
        short_head: ShortHead | None = None,
        *,
        context: int,
        sequences: int,
    ) -> None:
        self.taps, self.state = network.taps, network.state
        self._backend, self._network, self._short_head = backend, network, short_head
        self._context, self._sequences = context, sequences

    @property
    def consumer(self) -> Self:
        return self

    def bind(self, caches: Sequence[Cache], draws: int, model_caches: Sequence[Cache]) -> None:
        self._caches, count, self._first_draft = caches, self._sequences, draws
        self._states = self._backend.buffer(draws + count, self._network.width)
        column = np.zeros(count, np.int32)
        largest = (
            self._largest_rows(),
            (column, column),
            largest_draws(count, count * (self._context + LONGEST)),
        )
        self._programs = {
            head: self._backend.compile(partial(_step, self._network, head, self._states, caches), largest)
            for head in filter(None, (self._network.head, self._short_head))
        }

    def attach(self, memory: Memory[Tensor]) -> None:
        count, layout = (
            self._sequences,
            DraftLayout(self._kind, MAX_VOCABULARY, first_state=self._first_draft),
        )
        self._targets = np.arange(self._first_draft, self._first_draft + count, dtype=np.int32)
        largest = Orders.blank(count), room_for(self._largest_rows(), count), self._targets
        self._looping = {
            head: self._backend.compile(
                partial(_looping_step, self._network, head, self._states, self._caches, memory, layout),
                largest,
            )
            for head in self._programs
        }

    def prepare(self, sequence: Decoding, length: int) -> bool:
        return length + self.reach - 1 <= self._context and super().prepare(sequence, length)

    def start(self, job: DraftJob) -> LoopProgram:
        count, program = len(job.sequences), cast(LoopProgram, self._looping[self._head_for(job.sequences)])
        rows = without_rows(job.pages)
        if self._kind == "anchored":
            rows = rows._replace(window_pages=job.window_pages if len(job.window_pages) else job.pages)
        program.start((job.orders, room_for(rows, count), self._targets[:count]), job.depth)
        return program

    def consume(
        self, ops: Ops, rows: Rows[Tensor], hidden_states: Sequence[Tensor], next_tokens: NextTokens[Tensor]
    ) -> None:
        """A row that was drawn from is followed by its draw, if by anything: so store those a second time."""
        states = self._network.states(ops, hidden_states)
        self._network.inject(ops, rows._replace(tokens=next_tokens.following), states, self._caches)
        places = (ops.take(column, next_tokens.wanted) for column in (rows.positions, rows.slots, rows.cells))
        positions, slots, cells = places
        states = ops.take(states, next_tokens.wanted)
        drawn = Rows(next_tokens.drawn, positions, slots, cells, cells, rows.pages)
        self._network.inject(ops, drawn, states, self._caches)
        ops.scatter(self._states, states)

    def propose(self, sequences: Sequence[Decoding], limits: Sequence[int], floor: float) -> list[Draft]:
        room = {
            s: min(limit, LONGEST, len(s.pages) * PAGE - len(s.tokens) + 2)
            for s, limit in zip(sequences, limits, strict=True)
        }
        chains = {sequence: Chain(sequence) for sequence in sequences}
        tokens = {sequence: chain.tokens for sequence, chain in chains.items()}
        sources = {sequence: sequence.draw for sequence in sequences}
        targets = {sequence: row for row, sequence in enumerate(sequences, self._first_draft)}
        program = self._programs[self._head_for(sequences)]
        while sources:
            drawn = self._advance(program, sources, targets, tokens)
            for row, sequence in enumerate(list(sources)):
                chains[sequence].add(drawn, row)
                sources[sequence] = targets[sequence]
                if len(tokens[sequence]) >= room[sequence] or not chains[sequence].worth_another(floor):
                    del sources[sequence]
        return [chain.draft(self.name, floor) for chain in chains.values()]

    def _head_for(self, sequences: Sequence[Decoding]) -> DrafterHead:
        short = self._short_head
        suited = short and all(short.suits(sequence.tokens) for sequence in sequences)
        return short if short and suited else self._network.head

    def _advance(
        self,
        program: Program,
        sources: dict[Decoding, int],
        targets: dict[Decoding, int],
        drafts: dict[Decoding, list[int]],
    ) -> Drawn[NDArray[Any]]:
        paths = [next_draw(sequence, drafts[sequence]) for sequence in sources]
        links = np.array([(row, targets[sequence]) for sequence, row in sources.items()], np.int32)
        rows = self._rows({sequence: drafts[sequence] for sequence in sources})
        drawn: Drawn[NDArray[Any]] = program((rows, tuple(links.T), plan_draws(paths)))
        return drawn

    def _largest_rows(self) -> HostRows:
        return largest_rows(self._sequences, self._sequences, self._context)

    def _rows(self, drafts: dict[Decoding, list[int]]) -> HostRows:
        """One a sequence: its newest token, in the cell before that token's own."""
        spans = [
            Span(Slot(list(s.pages), [], len(s.tokens) + len(draft) - 2), (draft or s.tokens)[-1:])
            for s, draft in drafts.items()
        ]
        return plan_rows(spans, pool_pages(self._context))
