"""A small model with the target's vocabulary, which drafts by decoding with the target's own noise."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, cast

from numpy.typing import NDArray

from forerun.cache.pages import Slot
from forerun.cache.recurrent import RecurrentPool
from forerun.contracts.backend import Backend, LoopProgram
from forerun.contracts.batch import PAGE, Drawn, Tensor
from forerun.contracts.drafter import Decoding, Draft, Drafter, DraftJob
from forerun.contracts.errors import ModelError
from forerun.contracts.loop import NODES, DraftLayout, DraftRows, LoopOps, Memory, Order, Orders
from forerun.contracts.model import Model
from forerun.contracts.ops import Ops
from forerun.contracts.sampling import Path
from forerun.contracts.state import Cache
from forerun.drafters.looping import room_for
from forerun.drafters.siblings import top_logprobs, with_siblings
from forerun.drafters.source import DrafterSource, Footprint
from forerun.engine.runner import Runner, Span
from forerun.layers.transformer import Transformer
from forerun.models.common.tensors import is_mtp_alone
from forerun.models.source import Source, drafter_kind
from forerun.weights.checkpoint import Checkpoint

CHUNK = 128
LONGEST = 8


def next_draw(sequence: Decoding, draft: Sequence[int]) -> Path:
    sampling = replace(sequence.sampling, logprobs=top_logprobs(sequence))
    return Path(sampling, sequence.tokens, sequence.prompt_length, draft)


class Chain:
    """One sequence's draft, as it grows by a draw at a time."""

    def __init__(self, sequence: Decoding) -> None:
        self.tokens: list[int] = []
        self._sequence = sequence
        self._chances: list[float] = []
        self._top: list[list[int]] = []
        self._logprobs: list[list[float]] = []

    def add(self, drawn: Drawn[NDArray[Any]], row: int) -> None:
        self.tokens.append(drawn.tokens.item(row))
        # The token's own probability would understate its chance, since the target shares the noise.
        self._chances.append(math.exp(drawn.logprobs.item(row, 0) / 2))
        self._top.append(drawn.top[row].tolist())
        self._logprobs.append(drawn.logprobs[row].tolist())

    def worth_another(self, floor: float) -> bool:
        policy = self._sequence.policy
        if policy.scheduler == "threshold" and self._chances[-1] < policy.rules.dspark_confidence:
            return False  # the draft is cut here
        return math.prod(self._chances) * 0.7 >= floor

    def draft(self, source: str, floor: float) -> Draft:
        chain = Draft(self.tokens, self._chances, [source] * len(self.tokens), self._chances)
        return with_siblings(chain, self._sequence, self._top, self._logprobs, floor)


def _looping_step(
    model: Model,
    caches: Sequence[Cache],
    memory: Memory[Tensor],
    given_ops: Ops,
    inputs: tuple[Orders[Tensor], DraftRows[Tensor]],
) -> tuple[()]:
    """One more guess for each sequence."""
    ops, (orders, given) = cast(LoopOps, given_ops), inputs
    rows, _, lasts, _ = ops.draft_rows(memory, orders, given, DraftLayout("model", model.vocab_size))
    hidden = model.forward(ops, rows, caches).hidden
    ops.branch(memory, orders, model.logits(ops, ops.take(hidden, lasts)), None)
    return ()


class ModelDrafter(Drafter):
    """Its K/V is brought up to date only when it is asked for a draft, so a pause costs nothing."""

    name = "model"
    pace = "token"
    loops = True

    def __init__(self, backend: Backend, model: Model, *, context: int, sequences: int) -> None:
        """Past `context` tokens it proposes nothing."""
        self._backend, self._model, self._sequences = backend, model, sequences
        self._rows = rows = CHUNK + LONGEST * sequences
        self._runner = Runner(
            backend, model, context=context, sequences=sequences, rows=rows, draws=sequences
        )
        self._slots: dict[Decoding, Slot] = {}
        self._guessed: dict[Decoding, Sequence[int]] = {}  # drafts whose K/V follows the committed cells
        self._unseen: set[Decoding] = set()  # those that the device's loop is feeding tokens not yet observed

    def observe(self, sequence: Decoding) -> None:
        """Keep the K/V of the drafts that came true."""
        if sequence in self._unseen:
            self._unseen.remove(sequence)
            self._commit_all(sequence)
        elif (slot := self._slots.get(sequence)) and not sequence.in_loop:
            length = slot.length
            for token in self._guessed.pop(sequence, ()):
                if length + 1 >= len(sequence.tokens) or sequence.tokens[length] != token:
                    break
                length += 1
            self._runner.pool.commit(slot, sequence.tokens, length)

    def backlog(self, sequence: Decoding) -> int:
        slot = self._slots.get(sequence)
        return len(sequence.tokens) - 1 - (slot.length if slot else 0)

    def forget(self, sequence: Decoding) -> None:
        self._guessed.pop(sequence, None)
        self._unseen.discard(sequence)
        if slot := self._slots.pop(sequence, None):
            self._runner.pool.close(slot, sequence.tokens)

    def propose(self, sequences: Sequence[Decoding], limits: Sequence[int], floor: float) -> list[Draft]:
        lengths = {
            s: self._prepare(s, min(limit, LONGEST)) for s, limit in zip(sequences, limits, strict=True)
        }
        chains = {sequence: Chain(sequence) for sequence in sequences}
        tokens = {sequence: chain.tokens for sequence, chain in chains.items()}
        active = [sequence for sequence in sequences if lengths[sequence]]
        while active:
            drawn = self._runner.run([self._next_span(sequence, tokens[sequence]) for sequence in active])
            for row, sequence in enumerate(active):
                if not tokens[sequence]:
                    self._runner.pool.commit(self._slots[sequence], sequence.tokens, len(sequence.tokens))
                self._guessed[sequence] = tokens[sequence].copy()
                chains[sequence].add(drawn, row)
            active = [s for s in active if len(tokens[s]) < lengths[s] and chains[s].worth_another(floor)]
        return [chain.draft(self.name, floor) for chain in chains.values()]

    def attach(self, memory: Memory[Tensor]) -> None:
        rows = self._runner.largest_rows(self._rows, self._sequences)
        step = partial(_looping_step, self._model, self._runner.cache.model_caches, memory)
        largest = Orders.blank(self._sequences), room_for(rows, self._rows)
        self._looping = cast(LoopProgram, self._backend.compile(step, largest))

    def prepare(self, sequence: Decoding, length: int) -> bool:
        wanted = length - len(sequence.tokens) + LONGEST
        return self._make_room(sequence, wanted) == wanted

    def start(self, job: DraftJob) -> LoopProgram:
        """Its first pass reads all that has been accepted since the last, as far as that fits one step."""
        sequences, count, runner = job.sequences, len(job.sequences), self._runner
        if sum(map(self.backlog, sequences)) + count + job.unseen > min(
            self._rows, NODES * count + job.unseen
        ):
            for sequence in sequences:
                self._catch_up(sequence, 0 if job.unseen else 1)
        slots = [self._slots[sequence] for sequence in sequences]
        job.orders.counts[:, Order._fields.index("first")] = [slot.length for slot in slots]
        cells = [len(sequence.tokens) + min(job.unseen, NODES) + LONGEST for sequence in sequences]
        tables = runner.tables(
            slots, [min(each, len(slot.pages) * PAGE) for each, slot in zip(cells, slots, strict=True)], False
        )
        first_pass = sum(map(self.backlog, sequences)) + count + job.unseen
        bound = max(first_pass, count * job.depth if runner.rollback else count)
        self._looping.start((job.orders, room_for(tables, bound)), job.depth)
        for sequence in sequences:
            (self._unseen.add if job.unseen else self._commit_all)(sequence)
        return self._looping

    def _commit_all(self, sequence: Decoding) -> None:
        """The device's loop feeds all its tokens before anything else can read them."""
        slot, pool = self._slots[sequence], self._runner.pool
        if isinstance(pool, RecurrentPool):
            pool.run(slot, 0, fed := len(sequence.tokens) - slot.length, fed)
        pool.commit(slot, sequence.tokens, len(sequence.tokens))

    def _prepare(self, sequence: Decoding, limit: int) -> int:
        """Returns how many drafts there is room for. Two tokens ride along with the first for nothing."""
        if (limit := self._make_room(sequence, limit)) and self.backlog(sequence) > 1:
            self._catch_up(sequence, 1)
        return limit

    def _make_room(self, sequence: Decoding, limit: int) -> int:
        pool, tokens = self._runner.pool, sequence.tokens
        limit = min(limit, self._runner.context - len(tokens))
        if limit <= 0 or not (slot := self._slots.get(sequence) or pool.open(tokens)):
            return 0
        self._slots[sequence] = slot
        return limit if pool.reserve(slot, len(tokens) + limit - 1) else 0

    def _catch_up(self, sequence: Decoding, left: int) -> None:
        """Feed all but the last `left` tokens."""
        slot, tokens = self._slots[sequence], sequence.tokens
        while slot.length < len(tokens) - left:
            end = min(slot.length + CHUNK, len(tokens) - left)
            self._runner.run([Span(slot, self._known(tokens[slot.length : end]))])
            self._runner.pool.commit(slot, tokens, end)

    def _next_span(self, sequence: Decoding, draft: list[int]) -> Span:
        slot = self._slots[sequence]
        path = next_draw(sequence, draft)
        if not draft:
            return Span(slot, self._known(sequence.tokens[slot.length :]), path)
        if self._runner.rollback:  # a recurrent layer goes on from committed rows only
            return Span(slot, draft, path)
        return Span(slot, draft[-1:], path, uncommitted=len(draft) - 1)

    def _known(self, tokens: Sequence[int]) -> list[int]:
        """Ids that only the target's padded vocabulary has are read as token 0."""
        return [token if token < self._runner.vocab_size else 0 for token in tokens]


@dataclass(frozen=True)
class ModelSource(DrafterSource):
    name = ModelDrafter.name
    needs = "a small model to draft with: name one with --draft-model"

    model: Source

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return not drafter_kind(checkpoint.metadata) and not is_mtp_alone(checkpoint)

    @classmethod
    def from_file(cls, checkpoint: Checkpoint, target: Source) -> Self:
        model = Source(checkpoint)
        if difference := target.tokenizer.difference(model.tokenizer):
            raise ModelError(f"the draft model has another vocabulary than the model: {difference}")
        return cls(model)

    def describe(self) -> str | None:
        quant = self.model.checkpoint.quant
        return f"draft model {self.model.name}" + f" rounded to {quant}" * bool(quant)

    def footprint(self, backend: Backend, target: Transformer, sequences: int) -> Footprint:
        before, architecture = backend.weight_bytes(), self.model.architecture
        architecture.build(backend, 2)
        own = Footprint.of_model(backend, architecture.config, CHUNK + LONGEST * sequences, sequences)
        own = own.with_recurrent_state(backend, architecture.state, sequences)
        return own._replace(weights=own.weights - before, longest=architecture.max_context)

    def declare(
        self, backend: Backend, target: Transformer, context: int, sequences: int
    ) -> Callable[[], Drafter]:
        context = min(context, self.model.architecture.max_context)
        model = self.model.architecture.build(backend, context)
        return partial(ModelDrafter, backend, model, context=context, sequences=sequences)
