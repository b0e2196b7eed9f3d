"""A decoder: an embedding, a stack of layers, a final norm and a vocabulary head."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from itertools import islice
from typing import Any, Self

from forerun.contracts.backend import Backend
from forerun.contracts.batch import Rows, Tensor
from forerun.contracts.model import Forward
from forerun.contracts.ops import Ops
from forerun.contracts.state import Cache, Recurrent, StateSpec
from forerun.layers.attention import AttentionSpec
from forerun.layers.block import Block, LayerSpec, scaled
from forerun.layers.experts import MixtureSpec
from forerun.layers.rope import Rope, RopeTables
from forerun.layers.weights import Entry, Listing, Norm, Scope, Weights, affine, prefixed


def _at(changes: dict[str, Any], index: int) -> dict[str, Any]:
    return {name: value[index] if isinstance(value, list) else value for name, value in changes.items()}


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab_size: int
    max_context: int
    width: int
    eps: float
    tied: bool
    """The embedding table is also the vocabulary head."""
    layers: tuple[LayerSpec, ...]
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_softcap: float = 0

    @property
    def depth(self) -> int:
        return len(self.layers)

    @property
    def state(self) -> StateSpec:
        return tuple(part for layer in self.layers for part in layer.mixer.state)

    @property
    def ropes(self) -> list[Rope]:
        """Each once."""
        ropes = (layer.mixer.rope for layer in self.layers if layer.mixer.rope)
        return [*dict.fromkeys(each for rope in ropes for each in (rope.for_keys, rope))]

    @property
    def attention(self) -> list[AttentionSpec]:
        """Of the layers that have it."""
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionSpec)]

    @property
    def mixture(self) -> MixtureSpec | None:
        """Of the first layer that has experts."""
        specs = (layer.feed_forward for layer in self.layers)
        return next((spec for spec in specs if isinstance(spec, MixtureSpec)), None)

    def with_layers(self, **changes: Any) -> Self:
        """With these fields of each `LayerSpec` changed. A list has a value for each layer."""
        layers = (replace(layer, **_at(changes, index)) for index, layer in enumerate(self.layers))
        return replace(self, layers=tuple(layers))

    def with_attention(self, **changes: Any) -> Self:
        """As `with_layers`, for each `AttentionSpec`."""
        mixers = [
            replace(layer.mixer, **_at(changes, index))
            if isinstance(layer.mixer, AttentionSpec)
            else layer.mixer
            for index, layer in enumerate(self.layers)
        ]
        return self.with_layers(mixer=mixers)

    def summary(self) -> dict[str, Any]:
        """For `forerun inspect`. Lists gather all layers' values; any other is the first layer's."""
        usual = {"embedding_scale": 1, "logit_scale": 1, "logit_softcap": 0}
        own = {each.name: getattr(self, each.name) for each in fields(self)}
        summary = {name: value for name, value in own.items() if usual.get(name, ()) != value}
        summary |= {"layers": self.depth, "windows": [], "biases": []}
        recurrent = [any(isinstance(part, Recurrent) for part in layer.mixer.state) for layer in self.layers]
        for layer, is_recurrent in zip(self.layers, recurrent, strict=True):
            more = {"recurrent": [is_recurrent]} if any(recurrent) else {}
            for part in layer.mixer.summary(), layer.feed_forward.summary(), more:
                for name, value in part.items():
                    if isinstance(value, list):
                        summary[name] = [*summary.get(name, ()), *value]
                    elif summary.get(name) is None:
                        summary[name] = value
        return summary | {"mixture": summary.get("mixture")}


def transformer_tensors(config: ModelConfig) -> Listing:
    table = config.vocab_size, config.width
    listing = [Entry("token_embd.weight", "model.embed_tokens.weight", table)]
    for index, layer in enumerate(config.layers):
        listing += prefixed(layer.tensors(config.width), f"blk.{index}.", f"model.layers.{index}.")
    listing.append(Entry("output_norm.weight", "model.norm.weight", (config.width,)))
    return listing if config.tied else [*listing, Entry("output.weight", "lm_head.weight", table)]


def caches_by_layer(config: ModelConfig, caches: Sequence[Cache]) -> Iterator[list[Cache]]:
    unclaimed = iter(caches)
    return ([*islice(unclaimed, len(layer.mixer.state))] for layer in config.layers)


class Transformer:
    """A `Model` for positions below `context`."""

    def __init__(self, backend: Backend, config: ModelConfig, weights: Weights, context: int) -> None:
        own = Scope(backend, weights)
        self.config, self.vocab_size, self.state = config, config.vocab_size, config.state
        self.rope = RopeTables(backend, config.ropes, context)
        self.embedding = (backend.matrix if config.tied else backend.table)(own.stored("token_embd"))
        self.layers = [self._layer(own.under(f"blk.{index}."), index) for index in range(config.depth)]
        self.norm = Norm(own, "output_norm", config.eps)
        self.head = self.embedding if config.tied else backend.matrix(own.stored("output"))
        self.head_scale = own.scale("output")

    def _layer(self, own: Scope, index: int) -> Any:
        return Block(own, self.config.layers[index], self.config.eps)

    def _embed(self, ops: Ops, tokens: Tensor) -> Tensor:
        return scaled(ops, ops.embed(self.embedding, tokens), self.config.embedding_scale)

    def forward(
        self, ops: Ops, rows: Rows[Tensor], caches: Sequence[Cache], taps: Sequence[int] = ()
    ) -> Forward:
        x = self._embed(ops, rows.tokens)
        cos_sin = self.rope.at(ops, rows.positions)
        tapped = {-1: x}
        for index, own_caches in enumerate(caches_by_layer(self.config, caches)):
            x = self.layers[index](ops, x, rows, cos_sin, own_caches)
            if index in taps:
                tapped[index] = x
        return Forward(x, [tapped[index] for index in taps])

    def logits(self, ops: Ops, hidden: Tensor) -> Tensor:
        logits = affine(ops, ops.linear(self.norm(ops, hidden), self.head), self.head_scale)
        logits = scaled(ops, logits, self.config.logit_scale)
        cap = self.config.logit_softcap
        return ops.scale(ops.tanh(ops.scale(logits, 1 / cap)), cap) if cap else logits
