"""DeepSeek-V4's own DSpark drafter, from ds4's support file: its stages are V4 layers, not Qwen3's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from forerun.contracts.batch import Rows
from forerun.contracts.drafter import MAX_DRAFT
from forerun.contracts.extras import LatentKV, LatentOps
from forerun.contracts.ops import Backend, Cache, Ops, Pooled, StateSpec, Tensor
from forerun.drafters.dspark.network import DSpark, DSparkConfig
from forerun.models.deepseek4 import (
    Attention,
    DeepSeek4Config,
    HyperConnection,
    Layer,
    Named,
    Positions,
    Weights,
)
from forerun.models.deepseek4_weights import layer_tensors, stream_tensors
from forerun.models.fields import Fields
from forerun.models.llama import LlamaConfig
from forerun.models.llama_config import MAX_LAYERS, MAX_WIDTH
from forerun.models.weights import Inventory
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.stored import StoredTensor

FAMILY = "deepseek4-dspark"

_PREFIXES = ("deepseek4.dspark.", "deepseek4.dspark_", "dspark.")


@dataclass(frozen=True, kw_only=True)
class StagesConfig(DeepSeek4Config):
    block: int

    def layer_state(self, index: int) -> StateSpec:
        """In pages, like any drafter's context. A row sees its whole block, and the window before that."""
        return (Pooled(self.head_dim, 1, self.windows[index] + self.block),)


class BlockAttention(Attention):
    def latent_kv(
        self,
        ops: LatentOps,
        inputs: Sequence[Tensor],
        positions: Positions,
        rows: Rows[Tensor],
        caches: Sequence[Cache],
    ) -> LatentKV:
        ops.store_pooled(caches[0], self.latents(ops, inputs, positions), rows)
        return LatentKV(pooled=caches[0])


class DeepSeek4DSpark(DSpark):
    def _declare_layers(self, backend: Backend, weights: Weights) -> None:
        trunk, own = cast(StagesConfig, self.config.trunk), Named(backend, weights, "")
        self.stages = [Layer(own, trunk, index, BlockAttention) for index in range(trunk.layers)]
        self.output_streams = HyperConnection(own.under("output_hc_"), trunk)

    def _store_context(self, ops: Ops, fused: Tensor, rows: Rows[Tensor], caches: Sequence[Cache]) -> None:
        positions = Positions(ops.take(self.cos_sin, rows.positions))
        for stage, cache in zip(self.stages, caches, strict=True):
            inputs = ops.linears(fused, stage.attention.inputs)
            stage.attention.latent_kv(cast(LatentOps, ops), inputs, positions, rows, [cache])

    def _states(
        self, ops: Ops, x: Tensor, rows: Rows[Tensor], caches: Sequence[Cache]
    ) -> tuple[Tensor, Tensor]:
        """The confidence head reads the state before the final norm, as in DeepSeek's reference."""
        positions = Positions(ops.take(self.cos_sin, rows.positions))
        x = ops.concat([x] * self.output_streams.config.streams)
        for stage, cache in zip(self.stages, caches, strict=True):
            x = stage(ops, x, positions, rows, [cache])
        collapsed = self.output_streams.collapse(cast(LatentOps, ops), x)
        return ops.rms_norm(collapsed, self.norm, self.config.trunk.eps), collapsed


def read_support_file(
    checkpoint: Checkpoint, target: LlamaConfig
) -> tuple[DSparkConfig, dict[str, StoredTensor]]:
    """The file states few sizes: the rest are the target's. The weights get the names that `DSpark` knows."""
    values: dict[str, Any] = {}
    for prefix in _PREFIXES:
        values |= {
            f"dspark.{k[len(prefix) :]}": v for k, v in checkpoint.metadata.items() if k.startswith(prefix)
        }
    keys = Fields(values, str(checkpoint.path), "dspark.")
    if not isinstance(target, DeepSeek4Config):
        raise keys.error("this drafter does not fit the model: it is DeepSeek-V4's, and the model is not")
    taps = keys.get("target_layer_ids")
    if not (isinstance(taps, list) and taps and all(type(t) is int and 0 <= t < target.layers for t in taps)):
        raise keys.bad(
            "target_layer_ids", f"a list of the model's layers, which are 0 to {target.layers - 1}"
        )
    present = sum(name.endswith(".attn_kv.weight") for name in checkpoint.tensors)
    count = keys.integer("stage_count", 1, MAX_LAYERS, keys.get("n_layers", present))
    block, rank = keys.integer("block_size", 1, MAX_DRAFT), keys.integer("markov_rank", 1, MAX_WIDTH)
    own: dict[str, Any] = {"layers": count, "ratios": (0,) * count, "windows": target.windows[:1] * count}
    trunk = StagesConfig(**vars(replace(target, **own, hash_layers=0)), block=block)

    width, last = trunk.width, f"mtp.{count - 1}."
    listing = [
        ("fc.weight", "mtp.0.main_proj.weight", (width, len(taps) * width)),
        ("enc.output_norm.weight", "mtp.0.main_norm.weight", (width,)),
        *(
            (f"blk.{n}.{name}", f"mtp.{n}.{name}", shape)
            for n in range(count)
            for name, _, shape in layer_tensors(trunk, n)
        ),
        *(
            (ours, f"{last}{theirs}.weight", shape)
            for ours, theirs, shape in stream_tensors(trunk, "output_hc", "hc_head", final=True)
        ),
        ("output_norm.weight", f"{last}norm.weight", (width,)),
        *(
            (f"markov_w{n}.weight", f"{last}markov_head.markov_w{n}.weight", (trunk.vocab_size, rank))
            for n in (1, 2)
        ),
        ("conf_proj.weight", f"{last}confidence_head.proj.weight", (1, width + rank)),
    ]
    inventory = Inventory(checkpoint)
    inventory.as_row(f"{last}confidence_head.proj.weight")
    weights = {ours: inventory.take(theirs, *shape) for ours, theirs, shape in listing}
    inventory.finish()
    config = DSparkConfig(
        trunk=trunk,
        taps=tuple(taps),
        block=block,
        mask_token=keys.integer("noise_token_id", 0, trunk.vocab_size - 1),
        first_row=0,
        causal=(False,) * count,
        markov="vanilla",
        rank=rank,
        confident=True,
        confidence_reads_markov=True,
        calibration=((1.0, 0.0),) * block,
    )
    return config, weights
