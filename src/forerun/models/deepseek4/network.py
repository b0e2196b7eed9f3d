"""The layers, in which several residual streams take the place of one, and the model that they make."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from forerun.contracts.backend import Backend
from forerun.contracts.batch import Rows, Tensor
from forerun.contracts.model import Forward
from forerun.contracts.ops import Ops
from forerun.contracts.state import Cache
from forerun.layers.rope import Rope
from forerun.layers.transformer import ModelConfig, Transformer, caches_by_layer
from forerun.layers.weights import Entry, Listing, Norm, Scope, Weights, modules, prefixed
from forerun.models.deepseek4.attention import LatentSpec, Positions


@dataclass(frozen=True, kw_only=True)
class DeepSeek4Config(ModelConfig):
    near_rope: Rope
    """Of the layers that have only the window, which a drafter's all are."""
    streams: int
    sinkhorn_rounds: int
    stream_eps: float
    hash_layers: int
    """In so many first layers, the token alone decides the experts."""
    mtp_block: bool = False
    """Its GGUF holds one more block, for multi-token prediction, which is not used."""
    cache_rounding: bool = False
    """As in `LatentSpec`, for every layer."""

    def summary(self) -> dict[str, Any]:
        return {"rope" if name == "near_rope" else name: value for name, value in super().summary().items()}

    def latent(self, index: int) -> LatentSpec:
        mixer = self.layers[index].mixer
        assert isinstance(mixer, LatentSpec)
        return replace(mixer, cache_rounding=self.cache_rounding)


def stream_tensors(config: DeepSeek4Config, name: str, folder_name: str, final: bool = False) -> Listing:
    """A `final` hyper-connection only reads the streams."""
    n = config.streams
    gates, scales = (n, 1) if final else ((2 + n) * n, 3)
    shapes = {"fn": (gates, n * config.width), "base": (gates,), "scale": (scales,)}
    return [Entry(f"{name}_{part}.weight", f"{folder_name}_{part}", shape) for part, shape in shapes.items()]


def layer_tensors(config: DeepSeek4Config, index: int) -> Listing:
    width, mixture = config.width, config.mixture
    assert mixture
    listing = [
        *stream_tensors(config, "hc_attn", "hc_attn"),
        *stream_tensors(config, "hc_ffn", "hc_ffn"),
        *modules((name, name, (width,)) for name in ("attn_norm", "ffn_norm")),
        *config.latent(index).tensors(width),
        Entry("ffn_gate_tid2eid.weight", "mlp.gate.tid2eid", (config.vocab_size, mixture.routing.used))
        if index < config.hash_layers
        else Entry("exp_probs_b.bias", "mlp.gate.bias", (mixture.experts,)),
    ]
    return listing + mixture.tensors(width)


def model_tensors(config: DeepSeek4Config) -> Listing:
    table = config.vocab_size, config.width
    listing = [Entry("token_embd.weight", "model.embed.weight", table)]
    for index in range(config.depth):
        listing += prefixed(layer_tensors(config, index), f"blk.{index}.", f"model.layers.{index}.")
    listing += stream_tensors(config, "output_hc", "model.hc_head", final=True)
    listing.append(Entry("output_norm.weight", "model.norm.weight", (config.width,)))
    return listing if config.tied else [*listing, Entry("output.weight", "lm_head.weight", table)]


class HyperConnection:
    """Stands where a residual connection would: the streams themselves decide how they are read and mixed."""

    def __init__(self, own: Scope, config: DeepSeek4Config) -> None:
        self.config, n = config, config.streams
        scales = own.stored("scale").floats()
        self.scale = own.backend.constant(np.repeat(scales, [n, n, n * n][: len(scales)]))
        self.fn, self.base = own.matrix("fn"), own.constant("base")
        self.ones, self.floor = own.filled(n * config.width, 1), own.filled(n, config.stream_eps)

    def around(self, ops: Ops, x: Tensor, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        config, n = self.config, self.config.streams
        pre, post, carry = ops.hyper_gates(self._logits(ops, x), n, config.sinkhorn_rounds, config.stream_eps)
        y = sublayer(ops.mix(x, pre, n))
        return ops.residual(ops.mix(x, carry, n), ops.mix(y, post, 1))

    def collapse(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.mix(x, ops.add(ops.sigmoid(self._logits(ops, x)), self.floor), self.config.streams)

    def _logits(self, ops: Ops, x: Tensor) -> Tensor:
        projected = ops.linear(ops.rms_norm(x, self.ones, self.config.eps), self.fn)
        return ops.add(ops.multiply(projected, self.scale), self.base)


class Layer:
    def __init__(self, own: Scope, config: DeepSeek4Config, index: int) -> None:
        self.attn_streams, self.ffn_streams = (
            HyperConnection(own.under(f"hc_{x}_"), config) for x in ("attn", "ffn")
        )
        self.attn_norm, self.ffn_norm = (Norm(own, f"{x}_norm", config.eps) for x in ("attn", "ffn"))
        self.attention = config.latent(index).build(own, config.eps)
        self.experts: Any = config.layers[index].feed_forward.build(own)
        self.by_token = None
        if index < config.hash_layers:
            self.by_token = own.backend.constant(own.stored("ffn_gate_tid2eid").floats().astype(np.int32))

    def __call__(
        self, ops: Ops, x: Tensor, positions: Positions, rows: Rows[Tensor], caches: Sequence[Cache]
    ) -> Tensor:
        def attend(h: Tensor) -> Tensor:
            return self.attention(ops, self.attn_norm(ops, h), positions, rows, caches)

        def feed_forward(h: Tensor) -> Tensor:
            fixed = None if self.by_token is None else ops.take(self.by_token, rows.tokens)
            return self.experts(ops, self.ffn_norm(ops, h), fixed)

        return self.ffn_streams.around(ops, self.attn_streams.around(ops, x, attend), feed_forward)


class DeepSeek4(Transformer):
    """Its hidden state is all the streams, side by side. A tap is their mean."""

    config: DeepSeek4Config

    def __init__(self, backend: Backend, config: DeepSeek4Config, weights: Weights, context: int) -> None:
        super().__init__(backend, config, weights, context)
        own, positions = Scope(backend, weights), np.arange(context, dtype=np.int32)
        self.specs = [*map(config.latent, range(config.depth))]
        self.groups = {
            ratio: (backend.constant(positions - positions % ratio), backend.constant(positions % ratio))
            for ratio in sorted({spec.ratio for spec in self.specs} - {0})
        }
        self.output_streams = HyperConnection(own.under("output_hc_"), config)
        self.mean = own.filled(config.streams, 1 / config.streams)

    def _layer(self, own: Scope, index: int) -> Layer:
        return Layer(own, self.config, index)

    def forward(
        self, ops: Ops, rows: Rows[Tensor], caches: Sequence[Cache], taps: Sequence[int] = ()
    ) -> Forward:
        by_ratio = self._positions(ops, rows.positions)
        tapped = {-1: ops.embed(self.embedding, rows.tokens)}
        x = ops.concat([tapped[-1]] * self.config.streams)
        for index, own_caches in enumerate(caches_by_layer(self.config, caches)):
            x = self.layers[index](ops, x, by_ratio[self.specs[index].ratio], rows, own_caches)
            if index in taps:
                tapped[index] = ops.mix(x, self.mean, self.config.streams)
        return Forward(x, [tapped[index] for index in taps])

    def _positions(self, ops: Ops, positions: Tensor) -> dict[int, Positions]:
        cos_sin, by_ratio = self.rope.at(ops, positions), {}
        for ratio, rope in sorted({spec.ratio: spec.rope for spec in self.specs}.items()):
            by_ratio[ratio] = Positions(cos_sin[rope])
            if ratio:
                firsts, places = (ops.take(table, positions) for table in self.groups[ratio])
                by_ratio[ratio] = Positions(cos_sin[rope], ops.take(self.rope.tables[rope], firsts), places)
        return by_ratio

    def logits(self, ops: Ops, hidden: Tensor) -> Tensor:
        return super().logits(ops, self.output_streams.collapse(ops, hidden))
