"""Qwen3.5 and 3.6: mostly Gated DeltaNet layers, a gated attention layer now and then, and an MTP head."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from forerun.contracts.batch import Delta, Rows
from forerun.contracts.extras import require
from forerun.contracts.ops import Backend, Cache, KeyValues, Ops, Recurrent, StateSpec, Tensor
from forerun.models.llama import Block, FeedForward, Layer, Llama, LlamaConfig, Projection
from forerun.weights.stored import StoredTensor

L2_EPS = 1e-6


@dataclass(frozen=True, kw_only=True)
class Qwen35Config(LlamaConfig):
    recurrent: tuple[bool, ...]
    """For each layer, whether it is DeltaNet rather than attention."""
    delta: Recurrent

    @property
    def state(self) -> StateSpec:
        attention = KeyValues(self.kv_heads, self.head_dim)
        return tuple(self.delta if recurrent else attention for recurrent in self.recurrent)


class DeltaLayer:
    def __init__(
        self, backend: Backend, config: Qwen35Config, weights: Mapping[str, StoredTensor], index: int
    ) -> None:
        def vector(name: str) -> Tensor:
            return backend.constant(weights[f"blk.{index}.{name}"].floats())

        def projection(*names: str) -> Projection:
            return Projection(backend, weights, *(f"blk.{index}.{name}" for name in names))

        self.eps, size = config.eps, config.delta.key_dim
        self.attn_norm = vector("attn_norm.weight")
        self.inputs = projection("attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta")
        self.filters = backend.constant(weights[f"blk.{index}.ssm_conv1d.weight"].floats().T)
        # An RMS norm with these weights gives keys length 1, and queries length 1 / sqrt(size).
        self.q_norm, self.k_norm = (backend.constant(np.full(size, size**p, np.float32)) for p in (-1, -0.5))
        self.l2_eps = L2_EPS / size
        self.dt_bias, self.rates = vector("ssm_dt.bias"), vector("ssm_a")
        self.head_norm = vector("ssm_norm.weight")
        self.output = projection("ssm_out")
        self.feed_forward = FeedForward(backend, config, weights, index)

    def __call__(self, ops: Ops, x: Tensor, cos_sin: Tensor, rows: Rows[Tensor], cache: Cache) -> Tensor:
        mixed, gate, alpha, beta = self.inputs.parts(ops, ops.rms_norm(x, self.attn_norm, self.eps))
        q, k, v = ops.convolve(mixed, self.filters, cache, rows)
        q, k = ops.rms_norm(q, self.q_norm, self.l2_eps), ops.rms_norm(k, self.k_norm, self.l2_eps)
        decays, strengths = ops.decay(ops.add(alpha, self.dt_bias), self.rates), ops.sigmoid(beta)
        read = ops.delta_rule(Delta(q, k, v, decays, strengths), cache, rows)
        x = self.output.onto(ops, ops.swiglu(gate, ops.rms_norm(read, self.head_norm, self.eps)), residual=x)
        return self.feed_forward(ops, x)


class Qwen35(Llama):
    def _layer(self, backend: Backend, weights: Mapping[str, StoredTensor], index: int) -> Block:
        assert isinstance(self.config, Qwen35Config)
        if self.config.recurrent[index]:
            return DeltaLayer(backend, self.config, weights, index)
        return Layer(backend, self.config, weights, index)


class Mtp:
    """One more attention layer. From a state and the token that followed it, it guesses the token after.

    Its weights are those of block 0. A row at position `t` has the state of `t` and the token of `t + 1`.
    """

    def __init__(self, backend: Backend, weights: Mapping[str, StoredTensor], target: Llama) -> None:
        def norm(name: str) -> Tensor:
            return backend.constant(weights[f"blk.0.nextn.{name}.weight"].floats())

        require(backend, weights.values())
        self.target, self.config = target, replace(target.config, windows=(0,))
        self.state = (KeyValues(self.config.kv_heads, self.config.head_dim),)
        own_table, own_head = (
            weights.get(f"blk.0.nextn.{n}.weight") for n in ("embed_tokens", "shared_head_head")
        )
        self.embedding = backend.matrix(own_table) if own_table else target.embedding
        self.token_norm, self.state_norm = norm("enorm"), norm("hnorm")
        self.fc = backend.matrix(weights["blk.0.nextn.eh_proj.weight"])
        self.keys_values = Projection(backend, weights, "blk.0.attn_k", "blk.0.attn_v")
        self.layer = Layer(backend, self.config, weights, 0)
        self.norm = norm("shared_head_norm")
        self.head = backend.matrix(own_head) if own_head else target.head

    def states(self, ops: Ops, hidden: Tensor) -> Tensor:
        """What it takes of the target: the residual stream after the final norm."""
        return ops.rms_norm(hidden, self.target.norm, self.config.eps)

    def inject(self, ops: Ops, rows: Rows[Tensor], states: Tensor, cache: Cache) -> None:
        """Only store the rows' K/V."""
        eps, layer = self.config.eps, self.layer
        k, v = self.keys_values.parts(ops, ops.rms_norm(self._fused(ops, rows, states), layer.attn_norm, eps))
        cos_sin = ops.take(self.target.cos_sin, rows.positions)
        ops.store(cache, ops.rope(ops.rms_norm(k, layer.k_norm, eps), cos_sin, self.config.head_dim), v, rows)

    def forward(self, ops: Ops, rows: Rows[Tensor], states: Tensor, cache: Cache) -> tuple[Tensor, Tensor]:
        """The states to go on from, and their logits."""
        cos_sin = ops.take(self.target.cos_sin, rows.positions)
        x = self.layer(ops, self._fused(ops, rows, states), cos_sin, rows, cache)
        states = ops.rms_norm(x, self.norm, self.config.eps)
        return states, ops.linear(states, self.head)

    def _fused(self, ops: Ops, rows: Rows[Tensor], states: Tensor) -> Tensor:
        tokens = ops.rms_norm(ops.embed(self.embedding, rows.tokens), self.token_norm, self.config.eps)
        return ops.linear(
            ops.concat([tokens, ops.rms_norm(states, self.state_norm, self.config.eps)]), self.fc
        )
