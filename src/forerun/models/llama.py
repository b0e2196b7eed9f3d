"""The Llama transformer. Mistral adds a window to it, Qwen2 biases, and Qwen3 a norm on each q and k head."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from forerun.contracts.batch import Rows
from forerun.contracts.extras import EXPERTS, WithTables
from forerun.contracts.model import Forward
from forerun.contracts.ops import Backend, Cache, KeyValues, Ops, StateSpec, Tensor
from forerun.models.experts import Experts, Mixture
from forerun.models.rope import Rope
from forerun.weights.stored import StoredTensor

Block: TypeAlias = Callable[[Ops, Tensor, Tensor, Rows[Tensor], Cache], Tensor]
"""A layer: takes the residual stream, the rows' RoPE cos_sin, the rows and its cache."""


@dataclass(frozen=True, kw_only=True)
class LlamaConfig:
    vocab_size: int
    max_context: int
    layers: int
    width: int
    ffn_width: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    rope: Rope
    windows: tuple[int, ...]
    """For each layer, how many of the latest tokens it attends to; 0 is all."""
    biases: frozenset[str]
    """The projections that have one, such as `attn_q`."""
    qk_norm: bool
    tied: bool
    """The embedding table is also the vocabulary head."""
    gated: bool = False
    """The input also gives a sigmoid gate on attention's result."""
    mixture: Mixture | None = None
    """Experts in place of every feed-forward network."""

    @property
    def extras(self) -> tuple[str, ...]:
        """What it needs of a backend, beyond `Ops`."""
        return (EXPERTS,) if self.mixture else ()

    @property
    def state(self) -> StateSpec:
        return (KeyValues(self.kv_heads, self.head_dim),) * self.layers


class Projection:
    """Linear maps of one input, fused into one matrix, with whatever biases they have."""

    def __init__(self, backend: Backend, weights: Mapping[str, StoredTensor], *names: str) -> None:
        self.matrix = backend.matrix(*(weights[f"{name}.weight"] for name in names))
        biases = [weights.get(f"{name}.bias") for name in names]
        self.biases = [None if bias is None else backend.constant(bias.floats()) for bias in biases]

    def parts(self, ops: Ops, x: Tensor) -> list[Tensor]:
        parts = zip(ops.linears(x, self.matrix), self.biases, strict=True)
        return [part if bias is None else ops.add(part, bias) for part, bias in parts]

    def onto(self, ops: Ops, x: Tensor, residual: Tensor) -> Tensor:
        [bias] = self.biases
        y = ops.linear(x, self.matrix, residual=residual)
        return y if bias is None else ops.add(y, bias)


class FeedForward:
    def __init__(
        self, backend: Backend, config: LlamaConfig, weights: Mapping[str, StoredTensor], index: int
    ) -> None:
        self.eps = config.eps
        self.norm = backend.constant(weights[f"blk.{index}.ffn_norm.weight"].floats())
        self.experts = Experts(backend, config.mixture, weights, index) if config.mixture else None
        if not self.experts:
            self.gate_up = Projection(backend, weights, f"blk.{index}.ffn_gate", f"blk.{index}.ffn_up")
            self.down = Projection(backend, weights, f"blk.{index}.ffn_down")

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        normed = ops.rms_norm(x, self.norm, self.eps)
        if self.experts:
            return ops.add(self.experts(ops, normed), x)
        gate, up = self.gate_up.parts(ops, normed)
        return self.down.onto(ops, ops.swiglu(gate, up), residual=x)


class Layer:
    def __init__(
        self, backend: Backend, config: LlamaConfig, weights: Mapping[str, StoredTensor], index: int
    ) -> None:
        def norm(name: str) -> Tensor:
            return backend.constant(weights[f"blk.{index}.{name}.weight"].floats())

        def projection(*names: str) -> Projection:
            return Projection(backend, weights, *(f"blk.{index}.{name}" for name in names))

        self.config = config
        self.window = config.windows[index]
        self.attn_norm = norm("attn_norm")
        self.qkv = projection(*["attn_q_gate"] * config.gated, "attn_q", "attn_k", "attn_v")
        if config.qk_norm:
            self.q_norm, self.k_norm = norm("attn_q_norm"), norm("attn_k_norm")
        self.output = projection("attn_output")
        self.feed_forward = FeedForward(backend, config, weights, index)

    def __call__(self, ops: Ops, x: Tensor, cos_sin: Tensor, rows: Rows[Tensor], cache: Cache) -> Tensor:
        eps, head_dim = self.config.eps, self.config.head_dim

        *gates, q, k, v = self.qkv.parts(ops, ops.rms_norm(x, self.attn_norm, eps))
        if self.config.qk_norm:
            q, k = ops.rms_norm(q, self.q_norm, eps), ops.rms_norm(k, self.k_norm, eps)
        q, k = ops.rope(q, cos_sin, head_dim), ops.rope(k, cos_sin, head_dim)
        ops.store(cache, k, v, rows)
        attended = ops.attention(q, cache, rows, head_dim**-0.5, self.window)
        for gate in gates:
            attended = ops.multiply(attended, ops.sigmoid(gate))
        return self.feed_forward(ops, self.output.onto(ops, attended, residual=x))


class Llama:
    """A `contracts.model.Model` for positions below `context`. `weights` go by their GGUF names."""

    def __init__(
        self, backend: Backend, config: LlamaConfig, weights: Mapping[str, StoredTensor], context: int
    ) -> None:
        self.config = config
        self.vocab_size = config.vocab_size
        self.state = config.state
        self.cos_sin = backend.constant(config.rope.table(context))
        declare = backend.table if isinstance(backend, WithTables) and not config.tied else backend.matrix
        self.embedding = declare(weights["token_embd.weight"])
        self.layers = [self._layer(backend, weights, index) for index in range(config.layers)]
        self.norm = backend.constant(weights["output_norm.weight"].floats())
        self.head = self.embedding if config.tied else backend.matrix(weights["output.weight"])

    def _layer(self, backend: Backend, weights: Mapping[str, StoredTensor], index: int) -> Block:
        return Layer(backend, self.config, weights, index)

    def forward(
        self, ops: Ops, rows: Rows[Tensor], caches: Sequence[Cache], taps: Sequence[int] = ()
    ) -> Forward:
        x = ops.embed(self.embedding, rows.tokens)
        cos_sin = ops.take(self.cos_sin, rows.positions)
        tapped = {-1: x}
        for index, (layer, cache) in enumerate(zip(self.layers, caches, strict=True)):
            x = layer(ops, x, cos_sin, rows, cache)
            if index in taps:
                tapped[index] = x
        return Forward(x, [tapped[index] for index in taps])

    def logits(self, ops: Ops, hidden: Tensor) -> Tensor:
        return ops.linear(ops.rms_norm(hidden, self.norm, self.config.eps), self.head)
