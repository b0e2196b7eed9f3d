"""The target in torch, frozen: a pass over packed conversations, and a decoding step for many at once."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention, silu

from forerun.contracts.ops import SILU
from forerun.layers.deltanet import DeltaNetSpec
from forerun.layers.feed_forward import FeedForwardSpec
from forerun.layers.transformer import ModelConfig
from forerun.models import Architecture
from forerun.train.deltanet import DeltaNet, DeltaWeights
from forerun.train.layers import Mask, attend, cos_sin_at, fused, rms_norm, rope, span_mask

Cache: TypeAlias = list[tuple[Tensor, Tensor]]
"""Each layer's keys and values, `[rows, kv_heads, length, head_dim]`; or a DeltaNet layer's two states."""


class Projection(NamedTuple):
    weight: Tensor
    bias: Tensor | None


class Weights(NamedTuple):
    """One layer's."""

    attn_norm: Tensor
    ffn_norm: Tensor
    gate_up: Projection
    down: Projection
    inputs: Projection
    """Gives q, k and v, or all that DeltaNet takes."""
    output: Projection
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    attention_gate: Projection | None = None
    delta: DeltaWeights | None = None


def _project(x: Tensor, projection: Projection) -> Tensor:
    return linear(x.to(projection.weight.dtype), projection.weight, projection.bias)


class Teacher:
    """The residual stream is float32. On a GPU the layers multiply in bfloat16, and the head in float16."""

    @staticmethod
    def computes(config: ModelConfig) -> bool:
        """Whether the model has nothing that this forward pass lacks."""
        usual = config.with_layers(post_norms=False, residual_scale=1).with_attention(
            rope=config.ropes[0] if config.ropes else None, scale=None, softcap=0, sinks=False
        )
        networks = (layer.feed_forward for layer in config.layers)
        dense = all(isinstance(each, FeedForwardSpec) and each.activation == SILU for each in networks)
        unscaled = (config.embedding_scale, config.logit_scale, config.logit_softcap) == (1, 1, 0)
        return dense and unscaled and bool(config.ropes) and config == usual

    def __init__(self, architecture: Architecture, device: torch.device) -> None:
        self.config = config = architecture.config
        self.device, self._attention = device, config.attention[0]
        self._windows = [getattr(layer.mixer, "window", 0) for layer in config.layers]
        gpu, stored = device.type == "cuda", architecture.weights
        self._dtype = torch.bfloat16 if gpu else torch.float32

        def floats(name: str) -> NDArray[np.float32]:
            """With the factor that NVFP4 stores beside a matrix."""
            scale = stored.get(name.removesuffix(".weight") + ".scale")
            return stored[name].floats() * scale.floats() if scale else stored[name].floats()

        def read(*names: str, dtype: torch.dtype = torch.float32) -> Tensor:
            values = np.concatenate([floats(name) for name in names])
            return torch.from_numpy(values).to(device).to(dtype)

        def layer(prefix: str) -> Weights:
            def projection(*names: str) -> Projection:
                weight = read(*(f"{prefix}{name}.weight" for name in names), dtype=self._dtype)
                if not any(f"{prefix}{name}.bias" in stored for name in names):
                    return Projection(weight, None)
                biases = [
                    read(f"{prefix}{name}.bias")
                    if f"{prefix}{name}.bias" in stored
                    else torch.zeros(stored[f"{prefix}{name}.weight"].rows, device=device)
                    for name in names
                ]
                return Projection(weight, torch.cat(biases).to(self._dtype))

            shared = (
                read(f"{prefix}attn_norm.weight"),
                read(f"{prefix}ffn_norm.weight"),
                projection("ffn_gate", "ffn_up"),
                projection("ffn_down"),
            )
            if f"{prefix}ssm_a" in stored:
                vectors = (read(prefix + name) for name in ("ssm_dt.bias", "ssm_a", "ssm_norm.weight"))
                return Weights(
                    *shared,
                    projection("attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta"),
                    projection("ssm_out"),
                    delta=DeltaWeights(read(f"{prefix}ssm_conv1d.weight").T.contiguous(), *vectors),
                )
            return Weights(
                *shared,
                projection("attn_q", "attn_k", "attn_v"),
                projection("attn_output"),
                read(f"{prefix}attn_q_norm.weight") if self._attention.qk_norm else None,
                read(f"{prefix}attn_k_norm.weight") if self._attention.qk_norm else None,
                projection("attn_q_gate") if self._attention.gated else None,
            )

        self.embedding = read("token_embd.weight", dtype=torch.float16 if gpu else torch.float32)
        self.head = self.embedding if config.tied else read("output.weight", dtype=self.embedding.dtype)
        self._norm = read("output_norm.weight")
        self._layers = [layer(f"blk.{index}.") for index in range(config.depth)]
        self._frequencies = torch.tensor(config.ropes[0].frequencies, device=device)
        self._fused_layer = fused(self._layer, device)
        self._fused_qkv = fused(self._qkv, device)
        self._fused_rest = fused(self._rest, device)
        if deltas := [layer.mixer for layer in config.layers if isinstance(layer.mixer, DeltaNetSpec)]:
            self._delta = DeltaNet(deltas[0].sizes, config.eps)
            self._fused_delta_step = fused(self._delta.step, device)

    @torch.no_grad()
    def forward(self, tokens: Tensor, positions: Tensor, taps: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The taps side by side, and the states that the head reads. Position 0 starts a conversation."""
        rows, cos_sin = torch.arange(len(tokens), device=self.device), self._cos_sin(positions)
        masks = {}
        for window in set(self._windows):
            earlier = positions.clamp(max=window - 1) if window else positions
            masks[window] = span_mask(rows - earlier, rows, rows, 1, len(rows))
        x, tapped = self.embedding[tokens].float(), {}
        for index, (weights, window) in enumerate(zip(self._layers, self._windows, strict=True)):
            if weights.delta:
                mixed = self._delta.forward(self._inputs(x, weights), weights.delta, positions)
                x = self._fused_rest(x, mixed, weights)
            else:
                x = self._fused_layer(x, weights, cos_sin, masks[window])
            if index in taps:
                tapped[index] = x
        return torch.cat([tapped[index] for index in taps], 1), self._final(x)

    def new_cache(self, rows: int, length: int) -> Cache:
        cache, cells = [], (rows, self._attention.kv_heads, length, self._attention.head_dim)
        for weights in self._layers:
            shapes = self._delta.state_shapes(rows) if weights.delta else (cells, cells)
            dtype = torch.float32 if weights.delta else self._dtype
            first, second = (torch.zeros(shape, dtype=dtype, device=self.device) for shape in shapes)
            cache.append((first, second))
        return cache

    @torch.no_grad()
    def decode(self, tokens: Tensor, positions: Tensor, cache: Cache) -> Tensor:
        """Logits after one more token a row. Each row has a position of its own."""
        x, cos_sin = self.embedding[tokens].float(), self._cos_sin(positions)
        rows = torch.arange(len(tokens), device=self.device)
        for weights, window, state in zip(self._layers, self._windows, cache, strict=True):
            if weights.delta:
                mixed = self._fused_delta_step(self._inputs(x, weights), weights.delta, positions, *state)
            else:
                keys, values = state
                q, keys[rows, :, positions], values[rows, :, positions] = self._fused_qkv(x, weights, cos_sin)
                mixed = _attend_newest(q, keys, values, positions, window or keys.shape[2])
            x = self._fused_rest(x, mixed, weights)
        return linear(self._final(x), self.head)

    def _cos_sin(self, positions: Tensor) -> Tensor:
        return cos_sin_at(positions, self._frequencies) * self.config.ropes[0].magnitude

    def _final(self, x: Tensor) -> Tensor:
        return rms_norm(x, self._norm, self.config.eps).to(self.head.dtype)

    def _inputs(self, x: Tensor, weights: Weights) -> Tensor:
        return _project(rms_norm(x, weights.attn_norm, self.config.eps), weights.inputs)

    def _qkv(self, x: Tensor, weights: Weights, cos_sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        config, sizes, heads = self.config, self._attention, self._inputs(x, weights)
        q, k, v = heads.unflatten(1, (-1, sizes.head_dim)).split(
            [sizes.heads, sizes.kv_heads, sizes.kv_heads], 1
        )
        if weights.q_norm is not None and weights.k_norm is not None:
            q, k = rms_norm(q, weights.q_norm, config.eps), rms_norm(k, weights.k_norm, config.eps)
        return rope(q, cos_sin).to(v.dtype), rope(k, cos_sin).to(v.dtype), v

    def _rest(self, x: Tensor, mixed: Tensor, weights: Weights) -> Tensor:
        """A layer, from its attention's result on."""
        if weights.attention_gate:
            normed = rms_norm(x, weights.attn_norm, self.config.eps)
            mixed = mixed * _project(normed, weights.attention_gate).sigmoid()
        x = x + _project(mixed, weights.output)
        gate, up = _project(rms_norm(x, weights.ffn_norm, self.config.eps), weights.gate_up).chunk(2, 1)
        return x + _project(silu(gate) * up, weights.down)

    def _layer(self, x: Tensor, weights: Weights, cos_sin: Tensor, mask: Mask) -> Tensor:
        return self._rest(x, attend(*self._qkv(x, weights, cos_sin), mask), weights)


def _attend_newest(queries: Tensor, keys: Tensor, values: Tensor, positions: Tensor, window: int) -> Tensor:
    if queries.is_cuda:
        from forerun.train.decode_kernel import attend_newest

        return attend_newest(queries, keys, values, positions, window)
    used = int(positions.max()) + 1
    age = positions[:, None, None, None] - torch.arange(used)
    grouped = queries.unflatten(1, (keys.shape[1], -1))  # a K/V head's query heads act as its query rows
    mask = (age >= 0) & (age < window)
    return scaled_dot_product_attention(grouped, keys[:, :, :used], values[:, :, :used], mask).flatten(1)
