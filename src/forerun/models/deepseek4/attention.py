"""Attention to a short window plus a compressed past.

Each token has one *latent* vector, which all heads use as both key and value. The window's latents and each
compressor's unfinished group live in rings, and finished groups in pages. A rejected draft needs no undoing.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from forerun.contracts.batch import Rows, Tensor
from forerun.contracts.latent import LatentKV
from forerun.contracts.ops import Ops
from forerun.contracts.state import Cache, Pooled, Ring, StateSpec
from forerun.layers.rope import Rope
from forerun.layers.weights import Entry, Listing, Scope, modules, prefixed

FINE, COARSE = 4, 128
"""Tokens in a group. Fine groups overlap the one before, and an indexer chooses among them."""


@dataclass(frozen=True, kw_only=True)
class LatentSpec:
    heads: int
    head_dim: int
    window: int
    ratio: int
    """The tokens in a compressed group; 0 if the layer has only the window."""
    rope: Rope
    q_rank: int
    output_groups: int
    output_rank: int
    index_heads: int
    index_dim: int
    index_count: int
    """Groups that the indexer keeps."""
    cache_rounding: bool = False
    """Round latents through FP8, and the indexer's keys and queries through FP4, as ds4 does."""

    @property
    def state(self) -> StateSpec:
        """The window; then a ring and pages for the compressor, and the same for the indexer's."""
        state: list[Ring | Pooled] = [Ring(self.head_dim, self.window)]
        spanned = 2 if self.ratio == FINE else 1
        for width, chosen in self._compressed():
            state += (
                Ring(2 * spanned * width, spanned * self.ratio, exact=True),
                Pooled(width, self.ratio, chosen=chosen),
            )
        return tuple(state)

    def _compressed(self) -> list[tuple[int, int]]:
        """Each compressor's width, and how many of its groups a row reads, if not all."""
        if self.ratio == FINE:
            return [(self.head_dim, self.index_count), (self.index_dim, 0)]
        return [(self.head_dim, 0)] if self.ratio else []

    def tensors(self, width: int) -> Listing:
        """The second names are DeepSeek's."""
        queries, merged, rank = self.heads * self.head_dim, self.output_groups * self.output_rank, self.q_rank
        listing = modules(
            [
                ("attn_q_a", "wq_a", (rank, width)),
                ("attn_q_a_norm", "q_norm", (rank,)),
                ("attn_q_b", "wq_b", (queries, rank)),
                ("attn_kv", "wkv", (self.head_dim, width)),
                ("attn_kv_a_norm", "kv_norm", (self.head_dim,)),
            ]
        )
        listing.append(Entry("attn_sinks.weight", "attn_sink", (self.heads,)))
        listing += modules(
            [
                ("attn_output_a", "wo_a", (merged, queries // self.output_groups)),
                ("attn_output_b", "wo_b", (width, merged)),
            ]
        )
        if self.ratio:
            listing += prefixed(self._compressor(width, self.head_dim), "attn_compressor_", "compressor.")
        if self.ratio == FINE:
            listing += prefixed(
                self._compressor(width, self.index_dim), "indexer_compressor_", "indexer.compressor."
            )
            listing += modules(
                [
                    ("indexer.attn_q_b", "indexer.wq_b", (self.index_heads * self.index_dim, rank)),
                    ("indexer.proj", "indexer.weights_proj", (self.index_heads, width)),
                ]
            )
        return prefixed(listing, "", "attn.")

    def _compressor(self, width: int, size: int) -> Listing:
        inputs = 2 * size if self.ratio == FINE else size
        return [
            Entry("kv.weight", "wkv.weight", (inputs, width)),
            Entry("gate.weight", "wgate.weight", (inputs, width)),
            Entry("ape.weight", "ape", (self.ratio, inputs)),
            Entry("norm.weight", "norm.weight", (size,)),
        ]

    def summary(self) -> dict[str, Any]:
        sizes = {name: value for name, value in vars(self).items() if name not in ("window", "ratio", "rope")}
        alike = {"kv_heads": 1, "qk_norm": False, "gated": False}
        by_layer = {"windows": [self.window], "ratios": [self.ratio]}
        return sizes | alike | by_layer | {"far_rope" if self.ratio else "rope": self.rope}

    def build(self, own: Scope, eps: float) -> "LatentAttention":
        return LatentAttention(own, self, eps)


class Positions(NamedTuple):
    """The rows' positions, as the layers of one ratio need them."""

    cos_sin: Tensor
    group_cos_sin: Tensor = None
    """Those of the first position of the row's group."""
    places: Tensor = None
    """Within that group."""


class Compressor:
    INPUTS = ("kv", "gate")

    def __init__(self, own: Scope, spec: LatentSpec, eps: float) -> None:
        self.eps, self.ratio, self.width = eps, spec.ratio, own.stored("norm").columns
        self.offsets, self.norm = own.constant("ape"), own.constant("norm")

    def __call__(
        self, ops: Ops, inputs: Sequence[Tensor], positions: Positions, rows: Rows[Tensor], ring: Cache
    ) -> Tensor:
        """For each row that finishes a group, the group's vector."""
        values, scores = inputs
        scores = ops.add(scores, ops.take(self.offsets, positions.places))
        pooled = ops.pool(ops.concat([values, scores]), ring, rows, self.ratio)
        return ops.rope_pairs(ops.rms_norm(pooled, self.norm, self.eps), positions.group_cos_sin, self.width)


class Indexer:
    INPUTS = (*(f"indexer_compressor_{name}" for name in Compressor.INPUTS), "indexer.proj")

    def __init__(self, own: Scope, spec: LatentSpec, eps: float) -> None:
        self.spec = spec
        self.compressor = Compressor(own.under("indexer_compressor_"), spec, eps)

    def __call__(
        self,
        ops: Ops,
        inputs: Sequence[Tensor],
        queries: Tensor,
        positions: Positions,
        rows: Rows[Tensor],
        caches: Sequence[Cache],
    ) -> Tensor:
        (ring, pages), width = caches, self.spec.index_dim
        keys = self.compressor(ops, inputs[:2], positions, rows, ring)
        queries = ops.rope_pairs(queries, positions.cos_sin, width)
        if self.spec.cache_rounding:
            keys, queries = ops.round_fp4(keys, width), ops.round_fp4(queries, width)
        ops.store_pooled(pages, keys, rows)
        return ops.select(queries, inputs[2], pages, rows, self.spec.index_count)


class LatentAttention:
    """One product gives all that is made from the layer's input, and another both kinds of query."""

    def __init__(self, own: Scope, spec: LatentSpec, eps: float) -> None:
        self.spec, self.eps = spec, eps
        ratio = spec.ratio
        far = [f"attn_compressor_{name}" for name in Compressor.INPUTS] if ratio else []
        self.inputs = own.matrix("attn_q_a", "attn_kv", *far, *Indexer.INPUTS * (ratio == FINE))
        self.queries = own.matrix("attn_q_b", *["indexer.attn_q_b"] * (ratio == FINE))
        self.q_norm, self.kv_norm = own.constant("attn_q_a_norm"), own.constant("attn_kv_a_norm")
        self.ones = own.filled(spec.head_dim, 1)
        self.compressor = Compressor(own.under("attn_compressor_"), spec, eps) if ratio else None
        self.indexer = Indexer(own, spec, eps) if ratio == FINE else None
        self.sinks = own.constant("attn_sinks")
        self.output_a = own.matrices("attn_output_a", spec.output_groups)
        self.output_b = own.matrix("attn_output_b")

    def __call__(
        self, ops: Ops, x: Tensor, positions: Positions, rows: Rows[Tensor], caches: Sequence[Cache]
    ) -> Tensor:
        eps, width = self.eps, self.spec.head_dim
        inputs = ops.linears(x, self.inputs)
        queries, *index_queries = ops.linears(ops.rms_norm(inputs[0], self.q_norm, eps), self.queries)
        queries = ops.rope_pairs(ops.rms_norm(queries, self.ones, eps), positions.cos_sin, width)
        latent_kv = self.store(ops, inputs, positions, rows, caches)
        if self.indexer:
            chosen = self.indexer(ops, inputs[4:], index_queries[0], positions, rows, caches[3:])
            latent_kv = latent_kv._replace(chosen=chosen)
        attended = ops.latent_attention(queries, self.sinks, latent_kv, rows, width**-0.5)
        # The values were rotated along with the keys; this leaves only their distance from the query.
        attended = ops.rope_pairs(attended, positions.cos_sin, width, backwards=True)
        return ops.linear(ops.block_linear(attended, self.output_a), self.output_b)

    def store(
        self,
        ops: Ops,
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

    def latents(self, ops: Ops, inputs: Sequence[Tensor], positions: Positions) -> Tensor:
        normed = ops.rms_norm(inputs[1], self.kv_norm, self.eps)
        return self._rounded(ops, ops.rope_pairs(normed, positions.cos_sin, self.spec.head_dim))

    def _rounded(self, ops: Ops, latents: Tensor) -> Tensor:
        unrotated = self.spec.head_dim - 2 * len(self.spec.rope.frequencies)
        return ops.round_fp8(latents, unrotated) if self.spec.cache_rounding else latents
