"""From an EAGLE-3 file to a drafter for one target, or to the reason why the two do not fit."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

import numpy as np

from forerun.contracts.backend import Backend, require
from forerun.contracts.drafter import Drafter
from forerun.contracts.errors import ModelError
from forerun.drafters.chain import ChainDrafter
from forerun.drafters.eagle3.config import Eagle3Config, config_from_gguf, config_from_json
from forerun.drafters.eagle3.network import Eagle3
from forerun.drafters.shortlist import Shortlist
from forerun.drafters.source import DrafterSource, Footprint, check_vocabulary
from forerun.drafters.tensors import (
    FOLDER_NAMES,
    HEAD,
    TABLE,
    DrafterTensors,
    folder_names,
    misfit,
    round_drafter,
)
from forerun.drafters.vocabulary import DraftVocabulary, share_and_shorten, shared_vocabulary, take_d2t
from forerun.layers.transformer import Transformer
from forerun.layers.weights import Scope
from forerun.models import Architecture
from forerun.models.common.inventory import split_pairs
from forerun.models.source import Source
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.stored import StoredTensor


class Eagle3Drafter(ChainDrafter):
    name = "eagle3"


class Eagle3Source(DrafterSource):
    name = Eagle3Drafter.name
    needs = "an EAGLE-3 drafter, and this model has none on disk: name one with --draft-model"

    def __init__(self, checkpoint: Checkpoint, target: Architecture) -> None:
        """Check the settings, every tensor's name and shape, and the fit. No large tensor is read."""
        if checkpoint.format == "gguf":
            config = config_from_gguf(checkpoint)
        else:
            config = config_from_json(checkpoint.metadata, str(checkpoint.path / "config.json"))
        self.file_name, self.config = checkpoint.name, config.for_depth(target.config.depth)
        weights, vocabulary = _read_weights(checkpoint, self.config, target)
        self.weights = round_drafter(weights, checkpoint.quant)
        self.vocabulary = vocabulary.ids if vocabulary else None
        self.shortlist = None if vocabulary else Shortlist.if_it_pays(target, self.weights, HEAD)

    @classmethod
    def vet(cls, settings: Mapping[str, Any], source: str) -> None:
        if "general.architecture" not in settings:
            config_from_json(settings, source)

    @classmethod
    def from_file(cls, checkpoint: Checkpoint, target: Source) -> Self:
        source = cls(checkpoint, target.architecture)
        check_vocabulary(checkpoint, target)
        return source

    def describe(self) -> str:
        return f"drafter {self.file_name}: EAGLE-3, on layers {', '.join(map(str, self.config.taps))}"

    def footprint(self, backend: Backend, target: Transformer, sequences: int) -> Footprint:
        before = backend.weight_bytes()
        self.declare(backend, target, 2, sequences)
        own = Footprint.of_model(backend, self.config.trunk, sequences, sequences)
        return Footprint(own.weights - before, own.scratch, own.page + own.window_page, position=own.position)

    def declare(
        self, backend: Backend, target: Transformer, context: int, sequences: int
    ) -> Callable[[], Drafter]:
        require(backend, self.weights.values())
        positions = context + Eagle3Drafter.reach
        network = Eagle3(Scope(backend, self.weights), self.config, self.vocabulary, target, positions)
        short_head = self.shortlist.build(backend, target) if self.shortlist else None
        return partial(Eagle3Drafter, backend, network, short_head, context=context, sequences=sequences)


def _read_weights(
    checkpoint: Checkpoint, config: Eagle3Config, target: Architecture
) -> tuple[dict[str, StoredTensor], DraftVocabulary | None]:
    gguf, trunk = checkpoint.format == "gguf", config.trunk
    listing = config.tensors(
        "midlayer." if "midlayer.hidden_norm.weight" in checkpoint.tensors else "layers.0."
    )
    tensors = DrafterTensors(checkpoint, {} if gguf else FOLDER_NAMES | folder_names(listing))
    table = tensors.peek(TABLE)
    size = table.rows if table else trunk.vocab_size if trunk.vocab_size > 1 else target.vocab_size
    sizes = {"width": config.target_width, "vocab_size": size}
    if reason := misfit(target, depth=config.target_depth, taps=config.taps, **sizes):
        raise ModelError(f"{checkpoint.path}: this drafter does not fit the model: {reason}")

    tensors.take_all(listing)
    d2t = take_d2t(tensors, checkpoint, min(size, target.vocab_size))
    for name, rows in (TABLE, size), (HEAD, len(d2t.ids) if d2t else size):
        if tensors.peek(name) or trunk.width != config.target_width:
            tensors.take(name, rows, trunk.width)
    weights, vocabulary = tensors.finish(), d2t or shared_vocabulary(size, target)
    share_and_shorten(weights, target, vocabulary)
    if TABLE in weights and size < target.vocab_size:  # the target's padding ids read the last row
        weights[TABLE] = weights[TABLE].take_rows(np.minimum(np.arange(target.vocab_size), size - 1))
    for name in [*weights] if gguf else ():  # llama.cpp orders these rows as it does Llama's
        if name.startswith(("blk.0.attn_q.", "blk.0.attn_k.")):
            weights[name] = split_pairs(weights[name], trunk.attention[0].head_dim)
    return weights, vocabulary
