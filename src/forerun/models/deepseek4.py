"""DeepSeek-V4: several residual streams, experts, and attention to a short window plus a compressed past.

Each token has one *latent* vector, which all heads use as both key and value. The window's latents and each
compressor's unfinished group live in rings, and finished groups in pages. A rejected draft needs no undoing.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, cast

import numpy as np

from forerun.contracts.batch import Rows
from forerun.contracts.extras import EXPERTS, LATENT, LatentKV, LatentOps
from forerun.contracts.model import Forward
from forerun.contracts.ops import Backend, Cache, Ops, Pooled, Ring, StateSpec, Tensor
from forerun.models.experts import Experts
from forerun.models.llama import Block, Llama, LlamaConfig
from forerun.models.rope import Rope
from forerun.weights.stored import StoredTensor

FINE, COARSE = 4, 128
"""Tokens in a group. Fine groups overlap the one before, and an indexer chooses among them."""

Weights = Mapping[str, StoredTensor]


@dataclass(frozen=True, kw_only=True)
class DeepSeek4Config(LlamaConfig):
    ratios: tuple[int, ...]
    """For each layer, the tokens in a compressed group; 0 if it has only the window."""
    far_rope: Rope
    """For the layers that compress."""
    q_rank: int
    output_groups: int
    output_rank: int
    index_heads: int
    index_dim: int
    index_count: int
    """Groups that the indexer keeps."""
    streams: int
    sinkhorn_rounds: int
    stream_eps: float
    hash_layers: int
    """In so many first layers, the token alone decides the experts."""
    cache_rounding: bool = False
    """Round latents through FP8, and the indexer's keys and queries through FP4, as ds4 does."""

    @property
    def extras(self) -> tuple[str, ...]:
        return EXPERTS, LATENT

    def layer_state(self, index: int) -> StateSpec:
        """The window; then a ring and pages for the compressor, and the same for the indexer's."""
        ratio, state = self.ratios[index], [Ring(self.head_dim, self.windows[index])]
        spanned = 2 if ratio == FINE else 1
        widths = [self.head_dim, self.index_dim][: spanned if ratio else 0]
        pairs = ((Ring(2 * spanned * w, spanned * ratio, exact=True), Pooled(w, ratio)) for w in widths)
        return (*state, *(part for pair in pairs for part in pair))

    @property
    def state(self) -> StateSpec:
        return tuple(part for index in range(self.layers) for part in self.layer_state(index))


class Positions(NamedTuple):
    """The rows' positions, as the layers of one ratio need them."""

    cos_sin: Tensor
    group_cos_sin: Tensor = None
    """Those of the first position of the row's group."""
    places: Tensor = None
    """Within that group."""


class Named(NamedTuple):
    """Declares the weights whose names start with `prefix`."""

    backend: Backend
    weights: Weights
    prefix: str

    def under(self, prefix: str) -> "Named":
        return self._replace(prefix=self.prefix + prefix)

    def stored(self, name: str) -> StoredTensor:
        return self.weights[f"{self.prefix}{name}.weight"]

    def matrix(self, *names: str) -> Tensor:
        return self.backend.matrix(*map(self.stored, names))

    def constant(self, name: str) -> Tensor:
        return self.backend.constant(self.stored(name).floats())

    def filled(self, width: int, value: float) -> Tensor:
        return self.backend.constant(np.full(width, value, np.float32))


class HyperConnection:
    """Stands where a residual connection would: the streams themselves decide how they are read and mixed."""

    def __init__(self, own: Named, config: DeepSeek4Config) -> None:
        self.config, n = config, config.streams
        scales = own.stored("scale").floats()
        self.scale = own.backend.constant(np.repeat(scales, [n, n, n * n][: len(scales)]))
        self.fn, self.base = own.matrix("fn"), own.constant("base")
        self.ones, self.floor = own.filled(n * config.width, 1), own.filled(n, config.stream_eps)

    def around(self, ops: LatentOps, x: Tensor, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        config, n = self.config, self.config.streams
        pre, post, carry = ops.hyper_gates(self._logits(ops, x), n, config.sinkhorn_rounds, config.stream_eps)
        y = sublayer(ops.mix(x, pre, n))
        return ops.add(ops.mix(y, post, 1), ops.mix(x, carry, n))

    def collapse(self, ops: LatentOps, x: Tensor) -> Tensor:
        return ops.mix(x, ops.add(ops.sigmoid(self._logits(ops, x)), self.floor), self.config.streams)

    def _logits(self, ops: Ops, x: Tensor) -> Tensor:
        projected = ops.linear(ops.rms_norm(x, self.ones, self.config.eps), self.fn)
        return ops.add(ops.multiply(projected, self.scale), self.base)


class Compressor:
    INPUTS = ("kv", "gate")

    def __init__(self, own: Named, config: DeepSeek4Config, ratio: int) -> None:
        self.eps, self.ratio, self.width = config.eps, ratio, own.stored("norm").columns
        self.offsets, self.norm = own.constant("ape"), own.constant("norm")

    def __call__(
        self, ops: LatentOps, inputs: Sequence[Tensor], positions: Positions, rows: Rows[Tensor], ring: Cache
    ) -> Tensor:
        """For each row that finishes a group, the group's vector."""
        values, scores = inputs
        scores = ops.add(scores, ops.take(self.offsets, positions.places))
        pooled = ops.pool(ops.concat([values, scores]), ring, rows, self.ratio)
        return ops.rope_pairs(ops.rms_norm(pooled, self.norm, self.eps), positions.group_cos_sin, self.width)


class Indexer:
    INPUTS = (*(f"indexer_compressor_{name}" for name in Compressor.INPUTS), "indexer.proj")

    def __init__(self, own: Named, config: DeepSeek4Config) -> None:
        self.config = config
        self.compressor = Compressor(own.under("indexer_compressor_"), config, FINE)

    def __call__(
        self,
        ops: LatentOps,
        inputs: Sequence[Tensor],
        queries: Tensor,
        positions: Positions,
        rows: Rows[Tensor],
        caches: Sequence[Cache],
    ) -> Tensor:
        (ring, pages), width = caches, self.config.index_dim
        keys = self.compressor(ops, inputs[:2], positions, rows, ring)
        queries = ops.rope_pairs(queries, positions.cos_sin, width)
        if self.config.cache_rounding:
            keys, queries = ops.round_fp4(keys, width), ops.round_fp4(queries, width)
        ops.store_pooled(pages, keys, rows)
        return ops.select(queries, inputs[2], pages, rows, self.config.index_count)


class Attention:
    """One product gives all that is made from the layer's input, and another both kinds of query."""

    def __init__(self, own: Named, config: DeepSeek4Config, ratio: int) -> None:
        self.config = config
        far = [f"attn_compressor_{name}" for name in Compressor.INPUTS] if ratio else []
        self.inputs = own.matrix("attn_q_a", "attn_kv", *far, *Indexer.INPUTS * (ratio == FINE))
        self.queries = own.matrix("attn_q_b", *["indexer.attn_q_b"] * (ratio == FINE))
        self.q_norm, self.kv_norm = own.constant("attn_q_a_norm"), own.constant("attn_kv_a_norm")
        self.ones = own.filled(config.head_dim, 1)
        self.compressor = Compressor(own.under("attn_compressor_"), config, ratio) if ratio else None
        self.indexer = Indexer(own, config) if ratio == FINE else None
        self.sinks = own.constant("attn_sinks")
        self.output_a = [*map(own.backend.matrix, own.stored("attn_output_a").cut(config.output_groups))]
        self.output_b = own.matrix("attn_output_b")

    def __call__(
        self, ops: LatentOps, x: Tensor, positions: Positions, rows: Rows[Tensor], caches: Sequence[Cache]
    ) -> Tensor:
        eps, width = self.config.eps, self.config.head_dim
        inputs = ops.linears(x, self.inputs)
        queries, *index_queries = ops.linears(ops.rms_norm(inputs[0], self.q_norm, eps), self.queries)
        queries = ops.rope_pairs(ops.rms_norm(queries, self.ones, eps), positions.cos_sin, width)
        latent_kv = self.latent_kv(ops, inputs, positions, rows, caches)
        if self.indexer:
            chosen = self.indexer(ops, inputs[4:], index_queries[0], positions, rows, caches[3:])
            latent_kv = latent_kv._replace(chosen=chosen)
        attended = ops.latent_attention(queries, self.sinks, latent_kv, rows, width**-0.5)
        # The values were rotated along with the keys; this leaves only their distance from the query.
        attended = ops.rope_pairs(attended, positions.cos_sin, width, backwards=True)
        return ops.linear(ops.block_linear(attended, self.output_a), self.output_b)

    def latent_kv(
        self,
        ops: LatentOps,
        inputs: Sequence[Tensor],
        positions: Positions,
        rows: Rows[Tensor],
        caches: Sequence[Cache],
    ) -> LatentKV:
        """Add the rows to what there is to attend to."""
        window = LatentKV(self.latents(ops, inputs, positions), caches[0])
        if not self.compressor:
            return window
        pooled = self.compressor(ops, inputs[2:4], positions, rows, caches[1])
        ops.store_pooled(caches[2], self._rounded(ops, pooled), rows)
        return window._replace(pooled=caches[2])

    def latents(self, ops: LatentOps, inputs: Sequence[Tensor], positions: Positions) -> Tensor:
        normed = ops.rms_norm(inputs[1], self.kv_norm, self.config.eps)
        return self._rounded(ops, ops.rope_pairs(normed, positions.cos_sin, self.config.head_dim))

    def _rounded(self, ops: LatentOps, latents: Tensor) -> Tensor:
        unrotated = self.config.head_dim - 2 * len(self.config.rope.frequencies)
        return ops.round_fp8(latents, unrotated) if self.config.cache_rounding else latents


class Layer:
    def __init__(
        self, own: Named, config: DeepSeek4Config, index: int, kind: type[Attention] = Attention
    ) -> None:
        assert config.mixture
        own, self.eps = own.under(f"blk.{index}."), config.eps
        self.attn_streams, self.attn_norm = (
            HyperConnection(own.under("hc_attn_"), config),
            own.constant("attn_norm"),
        )
        self.attention = kind(own, config, config.ratios[index])
        self.ffn_streams, self.ffn_norm = (
            HyperConnection(own.under("hc_ffn_"), config),
            own.constant("ffn_norm"),
        )
        self.experts = Experts(own.backend, config.mixture, own.weights, index)
        self.by_token = None
        if index < config.hash_layers:
            self.by_token = own.backend.constant(own.stored("ffn_gate_tid2eid").floats().astype(np.int32))

    def __call__(
        self, ops: Ops, x: Tensor, positions: Positions, rows: Rows[Tensor], caches: Sequence[Cache]
    ) -> Tensor:
        latent_ops = cast(LatentOps, ops)

        def attend(h: Tensor) -> Tensor:
            return self.attention(
                latent_ops, ops.rms_norm(h, self.attn_norm, self.eps), positions, rows, caches
            )

        def feed_forward(h: Tensor) -> Tensor:
            fixed = None if self.by_token is None else ops.take(self.by_token, rows.tokens)
            return self.experts(ops, ops.rms_norm(h, self.ffn_norm, self.eps), fixed)

        return self.ffn_streams.around(
            latent_ops, self.attn_streams.around(latent_ops, x, attend), feed_forward
        )


class DeepSeek4(Llama):
    """Its hidden state is all the streams, side by side. A tap is their mean."""

    config: DeepSeek4Config

    def __init__(self, backend: Backend, config: DeepSeek4Config, weights: Weights, context: int) -> None:
        super().__init__(backend, config, weights, context)
        own, positions = Named(backend, weights, ""), np.arange(context, dtype=np.int32)
        self.far_cos_sin = backend.constant(config.far_rope.table(context))
        self.groups = {
            ratio: (backend.constant(positions - positions % ratio), backend.constant(positions % ratio))
            for ratio in sorted({*config.ratios} - {0})
        }
        self.output_streams = HyperConnection(own.under("output_hc_"), config)
        self.mean = own.filled(config.streams, 1 / config.streams)

    def _layer(self, backend: Backend, weights: Weights, index: int) -> Block:
        return Layer(Named(backend, weights, ""), self.config, index)

    def forward(
        self, ops: Ops, rows: Rows[Tensor], caches: Sequence[Cache], taps: Sequence[int] = ()
    ) -> Forward:
        config, unclaimed = self.config, iter(caches)
        by_ratio, far = (
            {0: Positions(ops.take(self.cos_sin, rows.positions))},
            ops.take(self.far_cos_sin, rows.positions),
        )
        for ratio, tables in self.groups.items():
            firsts, places = (ops.take(table, rows.positions) for table in tables)
            by_ratio[ratio] = Positions(far, ops.take(self.far_cos_sin, firsts), places)

        tapped = {-1: ops.embed(self.embedding, rows.tokens)}
        x = ops.concat([tapped[-1]] * config.streams)
        for index, layer in enumerate(self.layers):
            x = layer(
                ops,
                x,
                by_ratio[config.ratios[index]],
                rows,
                [*islice(unclaimed, len(config.layer_state(index)))],
            )
            if index in taps:
                tapped[index] = cast(LatentOps, ops).mix(x, self.mean, config.streams)
        return Forward(x, [tapped[index] for index in taps])

    def logits(self, ops: Ops, hidden: Tensor) -> Tensor:
        return super().logits(ops, self.output_streams.collapse(cast(LatentOps, ops), hidden))
