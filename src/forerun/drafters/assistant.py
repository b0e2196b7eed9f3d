"""Drafting with an assistant, such as Gemma 4's: an MTP head that attends to the target's own K/V."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from forerun.cache.pages import pool_pages
from forerun.contracts.backend import Backend, require
from forerun.contracts.batch import Rows, Tensor
from forerun.contracts.drafter import Decoding, Drafter, NextTokens
from forerun.contracts.errors import ModelError
from forerun.contracts.ops import Ops
from forerun.contracts.state import Cache, StateSpec
from forerun.drafters.chain import ChainDrafter, HostRows
from forerun.drafters.source import DrafterSource, Footprint, check_vocabulary
from forerun.drafters.tensors import HEAD, TABLE, DrafterTensors, folder_names, misfit, round_drafter
from forerun.drafters.vocabulary import shared_vocabulary
from forerun.layers.block import scaled
from forerun.layers.drafter_head import DrafterHead
from forerun.layers.transformer import Transformer
from forerun.layers.weights import Scope
from forerun.models.source import Source
from forerun.weights.checkpoint import Checkpoint


class Assistant:
    """A `ChainNetwork` whose caches are the target's."""

    state: StateSpec = ()

    def __init__(self, own: Scope, file: "AssistantSource", target: Transformer, context: int) -> None:
        self.target, self.width, self.taps = target, target.config.width, (target.config.depth - 1,)
        self.trunk = file.spec.build(own, context)
        self.head = DrafterHead(own, "output", target, file.vocabulary and file.vocabulary.ids)

    def states(self, ops: Ops, hidden_states: Sequence[Tensor]) -> Tensor:
        return self.target.norm(ops, hidden_states[0])

    def inject(self, ops: Ops, rows: Rows[Tensor], states: Tensor, caches: Sequence[Cache]) -> None:
        """It has no K/V to store."""

    def forward(
        self, ops: Ops, rows: Rows[Tensor], states: Tensor, caches: Sequence[Cache]
    ) -> tuple[Tensor, Tensor]:
        tokens = scaled(
            ops, ops.embed(self.target.embedding, rows.tokens), self.target.config.embedding_scale
        )
        return self.trunk(ops, ops.concat([tokens, states]), rows, caches)


class AssistantDrafter(ChainDrafter):
    name, _kind = "mtp", "anchored"

    def bind(self, caches: Sequence[Cache], draws: int, model_caches: Sequence[Cache]) -> None:
        super().bind(model_caches, draws, model_caches)

    def consume(
        self, ops: Ops, rows: Rows[Tensor], hidden_states: Sequence[Tensor], next_tokens: NextTokens[Tensor]
    ) -> None:
        drawn_from = [ops.take(each, next_tokens.wanted) for each in hidden_states]
        ops.scatter(self._states, self._network.states(ops, drawn_from))

    def _largest_rows(self) -> HostRows:
        rows = super()._largest_rows()
        return rows._replace(window_pages=rows.pages)

    def _rows(self, drafts: dict[Decoding, list[int]]) -> HostRows:
        """Every guess is made at the anchor's position, and sees the cells before that."""
        pages, window_pages = np.zeros((2, len(drafts), pool_pages(self._context)), np.int32)
        for number, sequence in enumerate(drafts):
            pages[number, : len(sequence.pages)] = sequence.pages
            first, apart = sequence.window_pages or (0, sequence.pages)
            window_pages[number, first : first + len(apart)] = apart
        tokens = np.array([(draft or s.tokens)[-1] for s, draft in drafts.items()], np.int32)
        anchors = np.array([len(sequence.tokens) - 1 for sequence in drafts], np.int32)
        slots = np.arange(len(drafts), dtype=np.int32)
        return Rows(tokens, anchors, slots, anchors, anchors, pages, window_pages=window_pages)


class AssistantSource(DrafterSource):
    name = AssistantDrafter.name

    def __init__(self, checkpoint: Checkpoint, target: Source) -> None:
        architecture, unfit = target.architecture, f"{checkpoint.path}: this drafter does not fit the model"
        if not architecture.family.assistant:
            raise ModelError(f"{unfit}: it is an assistant, and {architecture.name} models have none")
        self.spec = architecture.family.assistant(checkpoint, architecture.config)
        config, listing = self.spec.config, self.spec.tensors()
        if reason := misfit(
            architecture, width=self.spec.target_width, depth=None, taps=(), vocab_size=config.vocab_size
        ):
            raise ModelError(f"{unfit}: {reason}")
        check_vocabulary(checkpoint, target)

        tensors = DrafterTensors(checkpoint, {} if checkpoint.format == "gguf" else folder_names(listing))
        tensors.take_all(listing)
        weights = tensors.finish(*self.spec.unused)
        weights.setdefault(HEAD, weights.pop(TABLE))
        self.vocabulary = shared_vocabulary(config.vocab_size, architecture)
        if self.vocabulary:
            weights[HEAD] = weights[HEAD].take_rows(self.vocabulary.rows)
        self.weights = round_drafter(weights, checkpoint.quant)
        self.file_name = checkpoint.name

    def describe(self) -> str:
        return f"drafter {self.file_name}: an assistant, which reads the model's K/V"

    def footprint(self, backend: Backend, target: Transformer, sequences: int) -> Footprint:
        before = backend.weight_bytes()
        self.declare(backend, target, 2, sequences)
        own = Footprint.of_model(backend, self.spec.config, sequences, sequences)
        return own._replace(weights=own.weights - before)

    def declare(
        self, backend: Backend, target: Transformer, context: int, sequences: int
    ) -> Callable[[], Drafter]:
        require(backend, self.weights.values())
        network = Assistant(Scope(backend, self.weights), self, target, context)
        return partial(AssistantDrafter, backend, network, context=context, sequences=sequences)
