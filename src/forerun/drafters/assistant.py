"""Gemma 4's assistant: an MTP head of a few narrow Gemma 4 layers, which attend to the target's own K/V."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from forerun.cache.pages import pool_pages
from forerun.contracts.backend import Backend, require
from forerun.contracts.batch import Rows, Tensor
from forerun.contracts.drafter import Decoding, Drafter, NextTokens
from forerun.contracts.ops import Ops
from forerun.contracts.state import Cache, StateSpec
from forerun.drafters.chain import ChainDrafter, HostRows
from forerun.drafters.source import DrafterSource, Footprint, check_vocabulary
from forerun.drafters.tensors import HEAD, TABLE, DrafterTensors, folder_names, misfit, round_drafter
from forerun.drafters.vocabulary import shared_vocabulary
from forerun.layers.block import scaled
from forerun.layers.drafter_head import DrafterHead
from forerun.layers.rope import RopeTables
from forerun.layers.transformer import ModelConfig, Transformer, transformer_tensors
from forerun.layers.weights import Norm, Projections, Scope, modules
from forerun.models.common.config import MAX_WIDTH, text_config
from forerun.models.common.fields import Fields
from forerun.models.gemma4.config import from_gguf, from_json
from forerun.models.gemma4.network import Gemma4Config, Layer
from forerun.models.source import Source
from forerun.weights.checkpoint import Checkpoint

_CENTROIDS = ("masked_embedding.centroids.weight", "masked_embedding.token_ordering")
"""They let other engines score only part of the head. Scoring all of it gives what that approximates."""


def _last_caches(target: ModelConfig) -> dict[int, int]:
    """For each size of window, 0 among them, the number of the target's last cache that has it."""
    owners = (layer for layer in target.attention if layer.state)
    return {layer.window: number for number, layer in enumerate(owners)}


class Assistant:
    """A `ChainNetwork` whose caches are the target's."""

    state: StateSpec = ()

    def __init__(self, own: Scope, file: "AssistantSource", target: Transformer, context: int) -> None:
        config, self.target = file.config, target
        self.width, self.taps = target.config.width, (target.config.depth - 1,)
        self.rope = RopeTables(own.backend, config.ropes, context)
        self.before, self.after = (Projections(own, f"nextn.{end}_projection") for end in ("pre", "post"))
        self.layers = [Layer(own.under(f"blk.{index}."), config, index) for index in range(config.depth)]
        self.cache_numbers = [_last_caches(target.config)[layer.window] for layer in config.attention]
        self.norm = Norm(own, "output_norm", config.eps)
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
        [x], cos_sin = self.before(ops, ops.concat([tokens, states])), self.rope.at(ops, rows.positions)
        for layer, number in zip(self.layers, self.cache_numbers, strict=True):
            x = layer(ops, x, None, rows, cos_sin, caches[number])
        normed = self.norm(ops, x)
        return self.after(ops, normed)[0], normed


class AssistantDrafter(ChainDrafter):
    name = "mtp"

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
        gguf, architecture = checkpoint.format == "gguf", target.architecture
        settings = Fields(checkpoint.metadata, str(checkpoint.path))
        config, width = _read_config(settings, checkpoint)
        reason = misfit(architecture, width=width, depth=None, taps=(), vocab_size=config.vocab_size)
        if reason := reason or _misfit_of_caches(config, architecture.config):
            raise settings.error(f"this drafter does not fit the model: {reason}")
        check_vocabulary(checkpoint, target)

        listing = transformer_tensors(config) + modules(
            [
                ("nextn.pre_projection", "pre_projection", (config.width, 2 * width)),
                ("nextn.post_projection", "post_projection", (width, config.width)),
            ]
        )
        tensors = DrafterTensors(checkpoint, {} if gguf else folder_names(listing))
        tensors.take_all(listing)
        weights = tensors.finish(*_CENTROIDS, "lm_head.weight")
        weights.setdefault(HEAD, weights.pop(TABLE))
        self.vocabulary = shared_vocabulary(config.vocab_size, architecture)
        if self.vocabulary:
            weights[HEAD] = weights[HEAD].take_rows(self.vocabulary.rows)
        self.config, self.weights = config, round_drafter(weights, checkpoint.quant)
        self.file_name = checkpoint.name

    def describe(self) -> str:
        return f"drafter {self.file_name}: Gemma 4's assistant"

    def footprint(self, backend: Backend, target: Transformer, sequences: int) -> Footprint:
        before = backend.weight_bytes()
        self.declare(backend, target, 2, sequences)
        own = Footprint.of_model(backend, self.config, sequences, sequences)
        return own._replace(weights=own.weights - before)

    def declare(
        self, backend: Backend, target: Transformer, context: int, sequences: int
    ) -> Callable[[], Drafter]:
        require(backend, self.weights.values())
        network = Assistant(Scope(backend, self.weights), self, target, context)
        return partial(AssistantDrafter, backend, network, context=context, sequences=sequences)


def _read_config(settings: Fields, checkpoint: Checkpoint) -> tuple[Gemma4Config, int]:
    """With the target's width. Its layers are read as a whole model's, and then lose their K/V."""
    if checkpoint.format == "gguf":
        keys = replace(settings, prefix=f"{settings.get('general.architecture')}.")
        config = from_gguf(keys.without("attention.shared_kv_layers"), checkpoint.tensors)
        width = keys.integer("embedding_length_out", 1, MAX_WIDTH)
    else:
        own = {"model_type": str(settings.get("model_type")), "num_kv_shared_layers": 0}
        config = from_json(text_config(settings).with_values(own))
        width = settings.integer("backbone_hidden_size", 1, MAX_WIDTH, 1536)
    if config.input_width or config.mixture:
        raise settings.error(
            "an assistant with experts, or with an embedding for each layer, is not supported"
        )
    return config.with_attention(projected="q"), width


def _misfit_of_caches(config: Gemma4Config, target: ModelConfig) -> str | None:
    if not isinstance(target, Gemma4Config):
        return "it is Gemma 4's, and the model is not"
    numbers, owners = _last_caches(target), [layer for layer in target.attention if layer.state]
    for index, layer in enumerate(config.attention):
        theirs = owners[numbers[layer.window]] if layer.window in numbers else None
        if not theirs or theirs.head_dim != layer.head_dim or layer.heads % theirs.kv_heads:
            return f"the model has no K/V with the window and the heads of its layer {index}"
    return None
