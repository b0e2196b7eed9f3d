"""The layers of DeepSeek-V4's own DSpark drafter, which ds4 calls stages. They are V4's, not Qwen3's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from forerun.contracts.batch import Rows, Tensor
from forerun.contracts.latent import LatentKV
from forerun.contracts.ops import Ops
from forerun.contracts.state import Cache, Pooled, StateSpec
from forerun.layers.weights import Entry, Listing, Norm, Scope
from forerun.models.deepseek4.attention import LatentAttention, LatentSpec, Positions
from forerun.models.deepseek4.network import (
    DeepSeek4Config,
    HyperConnection,
    Layer,
    layer_tensors,
    stream_tensors,
)


@dataclass(frozen=True, kw_only=True)
class BlockAttentionSpec(LatentSpec):
    block: int

    @property
    def state(self) -> StateSpec:
        """In pages, like any drafter's context. A row sees its whole block, and the window before that."""
        return (Pooled(self.head_dim, 1, self.window + self.block),)

    def build(self, own: Scope, eps: float) -> "BlockAttention":
        return BlockAttention(own, self, eps)


class BlockAttention(LatentAttention):
    def store(
        self,
        ops: Ops,
        inputs: Sequence[Tensor],
        positions: Positions,
        rows: Rows[Tensor],
        caches: Sequence[Cache],
    ) -> LatentKV:
        ops.store_pooled(caches[0], self.latents(ops, inputs, positions), rows)
        return LatentKV(pooled=caches[0])


class StagesSpec:
    """A drafter's file states few sizes: the rest are the target's."""

    def __init__(self, target: DeepSeek4Config, count: int, block: int) -> None:
        mixer = BlockAttentionSpec(
            **vars(replace(target.latent(0), ratio=0, rope=target.near_rope)), block=block
        )
        self.config = replace(target, layers=(replace(target.layers[0], mixer=mixer),) * count, hash_layers=0)
        assert target.mixture
        self.settings = {
            "attention.sliding_window": mixer.window,
            "attention.layer_norm_rms_epsilon": target.eps,
            "rope.freq_base": target.near_rope.base,
            "rope.dimension_count": 2 * len(target.near_rope.frequencies),
            "expert_used_count": target.mixture.routing.used,
            "expert_weights_scale": target.mixture.routing.scale,
            "hyper_connection.sinkhorn_iterations": target.sinkhorn_rounds,
            "hyper_connection.epsilon": target.stream_eps,
        }

    def tensors(self) -> Listing:
        config, last = self.config, f"mtp.{self.config.depth - 1}."
        layers = [
            Entry(f"blk.{index}.{name}", f"mtp.{index}.{name}", shape)
            for index in range(config.depth)
            for name, _, shape in layer_tensors(config, index)
        ]
        streams = stream_tensors(config, "output_hc", "hc_head", final=True)
        return [
            *layers,
            *(Entry(name, f"{last}{stored}.weight", shape) for name, stored, shape in streams),
            Entry("output_norm.weight", f"{last}norm.weight", (config.width,)),
        ]

    def build(self, own: Scope, positions: int) -> "Stages":
        return Stages(own, self.config, positions)


class Stages:
    """A `DrafterTrunk`."""

    def __init__(self, own: Scope, config: DeepSeek4Config, positions: int) -> None:
        self.streams, self.rope = config.streams, own.backend.constant(config.near_rope.table(positions))
        self.layers = [Layer(own.under(f"blk.{index}."), config, index) for index in range(config.depth)]
        self.output_streams = HyperConnection(own.under("output_hc_"), config)
        self.norm = Norm(own, "output_norm", config.eps)

    def store_context(self, ops: Ops, fused: Tensor, rows: Rows[Tensor], caches: Sequence[Cache]) -> None:
        positions = Positions(ops.take(self.rope, rows.positions))
        for layer, cache in zip(self.layers, caches, strict=True):
            layer.attention.store(ops, ops.linears(fused, layer.attention.inputs), positions, rows, [cache])

    def states(
        self, ops: Ops, x: Tensor, rows: Rows[Tensor], caches: Sequence[Cache]
    ) -> tuple[Tensor, Tensor]:
        """The confidence head reads the state before the final norm, as in DeepSeek's reference."""
        positions = Positions(ops.take(self.rope, rows.positions))
        x = ops.concat([x] * self.streams)
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer(ops, x, positions, rows, [cache])
        collapsed = self.output_streams.collapse(ops, x)
        return self.norm(ops, collapsed), collapsed
