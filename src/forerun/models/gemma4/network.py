"""Gemma 4's layers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from forerun.contracts.backend import Backend
from forerun.contracts.batch import Rows, Tensor
from forerun.contracts.model import Forward
from forerun.contracts.ops import GELU_TANH, Ops
from forerun.contracts.state import Cache, StateSpec
from forerun.layers.attention import AttentionSpec
from forerun.layers.block import LayerSpec
from forerun.layers.experts import MixtureSpec
from forerun.layers.feed_forward import FeedForwardSpec
from forerun.layers.rope import CosSin
from forerun.layers.transformer import ModelConfig, Transformer, caches_by_layer, transformer_tensors
from forerun.layers.weights import Entry, Listing, Norm, Projections, Scope, Weights, modules

_MIXTURE_NORMS = {
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
}


@dataclass(frozen=True, kw_only=True)
class Gemma4AttentionSpec(AttentionSpec):
    projected: str
    """`qkv`; `qk` if the keys' projection also gives the values; or `q` for a layer without K/V of its own.

    Such a layer reads those of the last layer that has them and the same window.
    """

    @property
    def state(self) -> StateSpec:
        return super().state if "k" in self.projected else ()

    def tensors(self, width: int) -> Listing:
        lacking = tuple(f"attn_{part}" for part in "kv" if part not in self.projected)
        return [entry for entry in super().tensors(width) if not entry.name.startswith(lacking)]

    def build(self, own: Scope, eps: float) -> Any:
        return Gemma4Attention(own, self, eps)


@dataclass(frozen=True, kw_only=True)
class Gemma4LayerSpec(LayerSpec):
    dense: FeedForwardSpec
    """It is also `feed_forward`, unless that is a mixture, which then works beside it."""
    input_width: int
    """Of the layer's own embedding of the token; 0 if it has none."""

    def tensors(self, width: int) -> Listing:
        listing = [*super().tensors(width), Entry("layer_output_scale.weight", "layer_scalar", (1,))]
        if isinstance(self.feed_forward, MixtureSpec):
            listing += self.dense.tensors(width)
            listing += modules((name, folder_name, (width,)) for name, folder_name in _MIXTURE_NORMS.items())
            listing.append(Entry("ffn_gate_inp_norm.weight", "router.scale", (width,)))
            listing.append(
                Entry("ffn_down_exps.scale", "router.per_expert_scale", (self.feed_forward.experts,))
            )
        own_input = [
            ("inp_gate", "per_layer_input_gate", (self.input_width, width)),
            ("proj", "per_layer_projection", (width, self.input_width)),
            ("post_norm", "post_per_layer_input_norm", (width,)),
        ]
        return listing + modules(own_input) if self.input_width else listing


@dataclass(frozen=True, kw_only=True)
class Gemma4Config(ModelConfig):
    layers: tuple[Gemma4LayerSpec, ...]

    @property
    def input_width(self) -> int:
        return self.layers[0].input_width


def model_tensors(config: Gemma4Config) -> Listing:
    inputs = config.depth * config.input_width
    layer_inputs = [
        ("per_layer_token_embd", "model.embed_tokens_per_layer", (config.vocab_size, inputs)),
        ("per_layer_model_proj", "model.per_layer_model_projection", (inputs, config.width)),
        ("per_layer_proj_norm", "model.per_layer_projection_norm", (config.input_width,)),
    ]
    return transformer_tensors(config) + modules(layer_inputs if inputs else ())


class Gemma4Attention:
    """Its values are normalised too, without weights."""

    def __init__(self, own: Scope, spec: Gemma4AttentionSpec, eps: float) -> None:
        self.spec, self.eps, self.ones = spec, eps, own.filled(spec.head_dim, 1)
        self.inputs = Projections(own, *(f"attn_{part}" for part in spec.projected))
        self.norms = [Norm(own, f"attn_{part}_norm", eps) for part in spec.projected[:2]]
        self.output = Projections(own, "attn_output")

    def __call__(self, ops: Ops, x: Tensor, rows: Rows[Tensor], cos_sin: CosSin, cache: Cache) -> Tensor:
        spec, projected = self.spec, self.inputs(ops, x)
        assert spec.rope
        rows, turns = rows.for_window() if spec.window else rows, cos_sin[spec.rope]
        pairs = zip(self.norms, projected, strict=False)
        q, *keys = (ops.rope(norm(ops, part), turns, spec.head_dim) for norm, part in pairs)
        for k in keys:
            ops.store(cache, k, ops.rms_norm(projected[-1], self.ones, self.eps), rows)
        return self.output(ops, ops.attention(q, cache, rows, 1.0, spec.window))[0]


class Experts:
    """They and their router each have a norm of their own on the stream."""

    def __init__(self, own: Scope, spec: MixtureSpec, eps: float) -> None:
        weights, self.eps = own.stored("ffn_gate_inp_norm").floats(), eps
        self.router_weights = own.backend.constant(weights * np.float32(len(weights) ** -0.5))
        self.mixture = spec.build(own)
        self.dense_norm, self.before, self.after = (Norm(own, name, eps) for name in _MIXTURE_NORMS)

    def __call__(self, ops: Ops, x: Tensor, dense: Tensor) -> Tensor:
        [logits] = self.mixture.inputs(ops, ops.rms_norm(x, self.router_weights, self.eps))
        routed = self.mixture.routed(ops, self.before(ops, x), logits)
        return ops.add(self.dense_norm(ops, dense), self.after(ops, routed))


class LayerInput:
    """A third branch: the stream gates the layer's share of `LayerEmbeddings`."""

    def __init__(self, own: Scope, width: int, index: int, eps: float) -> None:
        self.columns = own.indices(index * width + np.arange(width))
        self.gate, self.output = Projections(own, "inp_gate"), Projections(own, "proj")
        self.norm = Norm(own, "post_norm", eps)

    def __call__(self, ops: Ops, x: Tensor, inputs: Tensor) -> Tensor:
        gated = ops.glu(self.gate(ops, x)[0], ops.pick(inputs, self.columns), GELU_TANH)
        return self.norm(ops, self.output(ops, gated)[0])


class LayerEmbeddings:
    """All layers' inputs, side by side: rows of a table, and a projection of the token's usual embedding."""

    def __init__(self, own: Scope, config: Gemma4Config) -> None:
        self.config, self.table = config, own.backend.table(own.stored("per_layer_token_embd"))
        self.projection = Projections(own, "per_layer_model_proj")
        self.norm = Norm(own, "per_layer_proj_norm", config.eps)

    def __call__(self, ops: Ops, tokens: Tensor, x: Tensor) -> Tensor:
        looked_up = ops.scale(ops.embed(self.table, tokens), (self.config.input_width / 2) ** 0.5)
        projected = self.norm(ops, ops.scale(self.projection(ops, x)[0], self.config.width**-0.5))
        return ops.residual(looked_up, ops.scale(projected, 0.5**0.5))


class Layer:
    def __init__(self, own: Scope, config: Gemma4Config, index: int) -> None:
        spec, eps = config.layers[index], config.eps
        self.attention, self.dense = spec.mixer.build(own, eps), spec.dense.build(own)
        self.attn_norm, self.post_attn_norm, self.ffn_norm, self.post_ffn_norm = (
            Norm(own, f"{name}_norm", eps) for name in ("attn", "post_attention", "ffn", "post_ffw")
        )
        mixture = spec.feed_forward
        self.experts = Experts(own, mixture, eps) if isinstance(mixture, MixtureSpec) else None
        self.own_input = LayerInput(own, spec.input_width, index, eps) if spec.input_width else None
        self.scale = own.filled(config.width, own.stored("layer_output_scale").floats().item())

    def __call__(
        self, ops: Ops, x: Tensor, inputs: Tensor, rows: Rows[Tensor], cos_sin: CosSin, cache: Cache
    ) -> Tensor:
        attended = self.attention(ops, self.attn_norm(ops, x), rows, cos_sin, cache)
        x = ops.residual(x, self.post_attn_norm(ops, attended))
        dense = self.dense(ops, self.ffn_norm(ops, x))
        branch = self.post_ffn_norm(ops, self.experts(ops, x, dense) if self.experts else dense)
        if self.own_input:
            x = ops.residual(x, branch)
            branch = self.own_input(ops, x, inputs)
        return ops.residual(x, branch, self.scale)


class Gemma4(Transformer):
    config: Gemma4Config

    def __init__(self, backend: Backend, config: Gemma4Config, weights: Weights, context: int) -> None:
        super().__init__(backend, config, weights, context)
        self.inputs = LayerEmbeddings(Scope(backend, weights), config) if config.input_width else None

    def _layer(self, own: Scope, index: int) -> Layer:
        return Layer(own, self.config, index)

    def forward(
        self, ops: Ops, rows: Rows[Tensor], caches: Sequence[Cache], taps: Sequence[int] = ()
    ) -> Forward:
        x, cos_sin = self._embed(ops, rows.tokens), self.rope.at(ops, rows.positions)
        inputs = self.inputs(ops, rows.tokens, x) if self.inputs else None
        tapped, by_window = {-1: x}, {}
        for index, own_caches in enumerate(caches_by_layer(self.config, caches)):
            layer = self.layers[index]
            window = layer.attention.spec.window
            if own_caches:
                [by_window[window]] = own_caches
            x = layer(ops, x, inputs, rows, cos_sin, by_window[window])
            if index in taps:
                tapped[index] = x
        return Forward(x, [tapped[index] for index in taps])
