"""Gated DeltaNet: linear attention, whose past is one matrix a head.

Value heads keep their file's order, since reordering `ssm_out`'s columns would split quantized blocks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from forerun.contracts.batch import Delta, Rows, Tensor
from forerun.contracts.ops import Ops
from forerun.contracts.state import Cache, Recurrent, StateSpec
from forerun.layers.rope import CosSin
from forerun.layers.weights import Entry, Listing, Norm, Projections, Scope, prefixed

L2_EPS = 1e-6


@dataclass(frozen=True)
class DeltaNetSpec:
    sizes: Recurrent
    rope = None

    @property
    def state(self) -> StateSpec:
        return (self.sizes,)

    def tensors(self, width: int) -> Listing:
        sizes = self.sizes
        mixed, values, heads = sum(sizes.widths), sizes.widths[2], sizes.value_heads
        listing = [
            Entry("attn_qkv.weight", "in_proj_qkv.weight", (mixed, width)),
            Entry("attn_gate.weight", "in_proj_z.weight", (values, width)),
            Entry("ssm_alpha.weight", "in_proj_a.weight", (heads, width)),
            Entry("ssm_beta.weight", "in_proj_b.weight", (heads, width)),
            Entry("ssm_conv1d.weight", "conv1d.weight", (mixed, sizes.taps)),
            Entry("ssm_a", "A_log", (heads,)),
            Entry("ssm_dt.bias", "dt_bias", (heads,)),
            Entry("ssm_norm.weight", "norm.weight", (sizes.value_dim,)),
            Entry("ssm_out.weight", "out_proj.weight", (width, values)),
        ]
        return prefixed(listing, "", "linear_attn.")

    def summary(self) -> dict[str, Any]:
        return {"delta": self.sizes}

    def build(self, own: Scope, eps: float) -> "DeltaNet":
        return DeltaNet(own, self.sizes, eps)


class DeltaNet:
    def __init__(self, own: Scope, sizes: Recurrent, eps: float) -> None:
        self.inputs = Projections(own, "attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta")
        self.filters = own.backend.constant(own.stored("ssm_conv1d").floats().T)
        # An RMS norm with these weights gives keys length 1, and queries length 1 / sqrt(key_dim).
        self.q_norm, self.k_norm = (own.filled(sizes.key_dim, sizes.key_dim**power) for power in (-1, -0.5))
        self.l2_eps = L2_EPS / sizes.key_dim
        self.dt_bias, self.rates = own.constant("ssm_dt", ".bias"), own.constant("ssm_a", "")
        self.head_norm = Norm(own, "ssm_norm", eps)
        self.output = Projections(own, "ssm_out")

    def __call__(
        self, ops: Ops, x: Tensor, rows: Rows[Tensor], cos_sin: CosSin, caches: Sequence[Cache]
    ) -> Tensor:
        [cache] = caches
        mixed, gate, alpha, beta = self.inputs(ops, x)
        q, k, v = ops.convolve(mixed, self.filters, cache, rows)
        q, k = ops.rms_norm(q, self.q_norm, self.l2_eps), ops.rms_norm(k, self.k_norm, self.l2_eps)
        decays, strengths = ops.decay(ops.add(alpha, self.dt_bias), self.rates), ops.sigmoid(beta)
        read = ops.delta_rule(Delta(q, k, v, decays, strengths), cache, rows)
        return self.output(ops, ops.glu(gate, self.head_norm(ops, read)))[0]
