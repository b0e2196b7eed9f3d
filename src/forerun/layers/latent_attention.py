"""Multi-head latent attention: one short row a token, from which every head's keys and values follow.

Only that row is stored. So a head's key matrix multiplies its query, and its value matrix its result.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from forerun.contracts.batch import Rows, Tensor
from forerun.contracts.latent import LatentKV
from forerun.contracts.ops import Ops
from forerun.contracts.state import Cache, Pooled, StateSpec
from forerun.layers.rope import CosSin, Rope
from forerun.layers.weights import Listing, Norm, Projections, Scope, modules, prefixed

INNER_EPS = 1e-6
"""Of the norms on the two low-rank rows, whatever the model's other norms have."""

NO_SINK = -1e9
"""A score that takes no weight."""


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec:
    heads: int
    query_rank: int
    kv_rank: int
    plain_dim: int
    """The columns of a query or key that RoPE leaves alone. The rest follow, in neighbouring pairs."""
    value_dim: int
    rope: Rope

    @property
    def rope_dim(self) -> int:
        return 2 * len(self.rope.frequencies)

    @property
    def latent_dim(self) -> int:
        return self.kv_rank + self.rope_dim

    @property
    def state(self) -> StateSpec:
        return (Pooled(self.latent_dim, ratio=1),)

    def tensors(self, width: int) -> Listing:
        listed = [
            ("q_a", "q_a_proj", (self.query_rank, width)),
            ("q_a_norm", "q_a_layernorm", (self.query_rank,)),
            ("q_b", "q_b_proj", (self.heads * (self.plain_dim + self.rope_dim), self.query_rank)),
            ("kv_a_mqa", "kv_a_proj_with_mqa", (self.latent_dim, width)),
            ("kv_a_norm", "kv_a_layernorm", (self.kv_rank,)),
            ("k_b", "k_b_proj", (self.heads, self.kv_rank, self.plain_dim)),
            ("v_b", "v_b_proj", (self.heads, self.value_dim, self.kv_rank)),
            ("output", "o_proj", (width, self.heads * self.value_dim)),
        ]
        return prefixed(modules(listed), "attn_", "self_attn.")

    def summary(self) -> dict[str, Any]:
        names = "heads", "query_rank", "kv_rank", "value_dim", "rope"
        return {name: getattr(self, name) for name in names} | {"head_dim": self.plain_dim + self.rope_dim}

    def build(self, own: Scope, eps: float) -> "LatentAttention":
        return LatentAttention(own.under("attn_"), self)


class LatentAttention:
    def __init__(self, own: Scope, spec: LatentAttentionSpec) -> None:
        self.spec, self.head_dim, heads = spec, spec.plain_dim + spec.rope_dim, spec.heads
        self.inputs, self.queries = Projections(own, "q_a", "kv_a_mqa"), Projections(own, "q_b")
        self.q_norm, self.kv_norm = (Norm(own, f"{name}_a_norm", INNER_EPS) for name in ("q", "kv"))
        self.keys, self.values = (own.matrices(name, heads) for name in ("k_b", "v_b"))
        self.output, self.sinks = Projections(own, "output"), own.filled(heads, NO_SINK)

        # The columns that `Ops.pick` takes, a head to a row.
        query = np.arange(heads * self.head_dim).reshape(heads, -1)
        absorbed = query.size + np.arange(heads * spec.kv_rank).reshape(heads, -1)
        latent = np.arange(heads * spec.latent_dim).reshape(heads, -1)
        self.plain_columns = own.indices(query[:, : spec.plain_dim])
        self.latent_columns = own.indices(np.hstack([absorbed, query[:, spec.plain_dim :]]))
        self.value_columns = own.indices(latent[:, : spec.kv_rank])
        self.kv_columns, self.rope_columns = map(own.indices, np.split(latent[0], [spec.kv_rank]))

    def __call__(
        self, ops: Ops, x: Tensor, rows: Rows[Tensor], cos_sin: CosSin, caches: Sequence[Cache]
    ) -> Tensor:
        [cache], turns = caches, cos_sin[self.spec.rope]
        q, kv = self.inputs(ops, x)
        turned = ops.rope_pairs(ops.pick(kv, self.rope_columns), turns, self.spec.rope_dim)
        ops.store_pooled(cache, ops.concat([self.kv_norm(ops, ops.pick(kv, self.kv_columns)), turned]), rows)

        [q] = self.queries(ops, self.q_norm(ops, q))
        absorbed = ops.block_linear(ops.pick(q, self.plain_columns), self.keys)
        q = ops.pick(ops.concat([ops.rope_pairs(q, turns, self.head_dim), absorbed]), self.latent_columns)
        attended = ops.latent_attention(q, self.sinks, LatentKV(pooled=cache), rows, self.head_dim**-0.5)
        return self.output(ops, ops.block_linear(ops.pick(attended, self.value_columns), self.values))[0]
