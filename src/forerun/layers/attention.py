"""Grouped-query attention over paged K/V."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from forerun.contracts.batch import Rows, Tensor
from forerun.contracts.ops import Ops
from forerun.contracts.state import Cache, KeyValues, StateSpec
from forerun.layers.rope import CosSin, Rope
from forerun.layers.weights import Entry, Listing, Norm, Projections, Scope, modules

QKV = ("attn_q", "attn_k", "attn_v")


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None
    """None leaves the layer without positions (NoPE)."""
    window: int = 0
    """How many of the latest tokens it attends to; 0 is all."""
    scale: float | None = None
    """Of the scores. By default, one over the root of `head_dim`."""
    softcap: float = 0
    sinks: bool = False
    qk_norm: bool = False
    """Each head's queries and keys are normalised before RoPE."""
    gated: bool = False
    """The input also gives a sigmoid gate on the result."""
    biases: frozenset[str] = frozenset()
    """The projections that have one, such as `attn_q`."""

    @property
    def state(self) -> StateSpec:
        return (KeyValues(self.kv_heads, self.head_dim, self.window),)

    def tensors(self, width: int) -> Listing:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        listed: list[tuple[str, str, tuple[int, ...]]] = [
            ("attn_q", "self_attn.q_proj", (queries, width)),
            *[("attn_q_gate", "self_attn.gate_proj", (queries, width))] * self.gated,
            ("attn_k", "self_attn.k_proj", (keys, width)),
            ("attn_v", "self_attn.v_proj", (keys, width)),
            ("attn_output", "self_attn.o_proj", (width, queries)),
        ]
        if self.qk_norm:
            listed += [(f"attn_{part}_norm", f"self_attn.{part}_norm", (self.head_dim,)) for part in "qk"]
        sinks = [Entry("attn_sinks.weight", "self_attn.sinks", (self.heads,))] * self.sinks
        return modules(listed, self.biases) + sinks

    def summary(self) -> dict[str, Any]:
        named = {name: getattr(self, name) for name in ("heads", "kv_heads", "head_dim", "rope", "qk_norm")}
        unusual = {name: value for name in ("scale", "softcap", "sinks") if (value := getattr(self, name))}
        return named | {"windows": [self.window], "biases": [*self.biases], "gated": self.gated} | unusual

    def build(self, own: Scope, eps: float) -> "Attention":
        return Attention(own, self, eps)


class Attention:
    def __init__(self, own: Scope, spec: AttentionSpec, eps: float) -> None:
        self.spec, self.scale = spec, spec.scale or spec.head_dim**-0.5
        self.inputs = Projections(own, *["attn_q_gate"] * spec.gated, *QKV)
        self.q_norm, self.k_norm = (Norm(own, f"attn_{x}_norm", eps) if spec.qk_norm else None for x in "qk")
        self.sinks = own.constant("attn_sinks") if spec.sinks else None
        self.output = Projections(own, "attn_output")

    def __call__(
        self, ops: Ops, x: Tensor, rows: Rows[Tensor], cos_sin: CosSin, caches: Sequence[Cache]
    ) -> Tensor:
        spec, [cache] = self.spec, caches
        rows = rows.for_window() if spec.window else rows
        *gates, q, k, v = self.inputs(ops, x)
        q = self._positioned(ops, q, self.q_norm, spec.rope, cos_sin)
        self.store(ops, k, v, rows, cos_sin, cache)
        attended = ops.attention(q, cache, rows, self.scale, spec.window, self.sinks, spec.softcap)
        for gate in gates:
            attended = ops.multiply(attended, ops.sigmoid(gate))
        return self.output(ops, attended)[0]

    def store(
        self, ops: Ops, k: Tensor, v: Tensor, rows: Rows[Tensor], cos_sin: CosSin, cache: Cache
    ) -> None:
        """`k` and `v` are as their projections give them."""
        rope = self.spec.rope and self.spec.rope.for_keys
        ops.store(cache, self._positioned(ops, k, self.k_norm, rope, cos_sin), v, rows)

    def _positioned(
        self, ops: Ops, x: Tensor, norm: Norm | None, rope: Rope | None, cos_sin: CosSin
    ) -> Tensor:
        x = norm(ops, x) if norm else x
        return ops.rope(x, cos_sin[rope], self.spec.head_dim) if rope else x
