"""Qwen3-Next and Coder-Next: Qwen3.5 with experts, in files that fuse DeltaNet's inputs by key head."""

from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from forerun.layers.deltanet import DeltaNetSpec
from forerun.layers.transformer import ModelConfig
from forerun.models.common.fields import Fields
from forerun.models.common.inventory import Inventory
from forerun.models.qwen35 import QWEN35_MOE, hybrid_from_gguf, hybrid_from_json, move_ollamas_mtp

_GGUF_NAMES = ("ssm_in", "attn_qkv", "attn_gate", "ssm_ba", "ssm_beta", "ssm_alpha")
_FOLDER_NAMES = tuple(f"linear_attn.in_proj_{part}" for part in ("qkvz", "qkv", "z", "ba", "b", "a"))


def _from_json(config: Fields) -> ModelConfig:
    return hybrid_from_json(config, sparse=True, normalised=config.flag("norm_topk_prob", True))


def _rows(key_heads: int, *totals: int) -> list[NDArray[np.integer]]:
    """Each part's rows, where each key head has its share of every part together."""
    by_head = np.arange(sum(totals)).reshape(key_heads, -1)
    return [part.ravel() for part in np.split(by_head, np.cumsum(totals[:-1]) // key_heads, axis=1)]


def _rearrange(inventory: Inventory, config: ModelConfig) -> None:
    move_ollamas_mtp(inventory, config)
    prefix, names = ("blk", _GGUF_NAMES) if inventory.gguf else ("model.layers", _FOLDER_NAMES)
    for index, layer in enumerate(config.layers):
        if isinstance(layer.mixer, DeltaNetSpec):
            qkvz, qkv, z, ba, b, a = (f"{prefix}.{index}.{name}.weight" for name in names)
            sizes = layer.mixer.sizes
            totals, heads = (*sizes.widths, sizes.widths[2]), sizes.value_heads
            *mixed, gates = _rows(sizes.key_heads, *totals)
            inventory.divide(qkvz, {qkv: np.concatenate(mixed), z: gates}, sum(totals), config.width)
            betas, alphas = _rows(sizes.key_heads, heads, heads)
            inventory.divide(ba, {b: betas, a: alphas}, 2 * heads, config.width)


QWEN3_NEXT = replace(
    QWEN35_MOE,
    name="qwen3next",
    model_types=("qwen3_next",),
    architectures=("qwen3next",),
    example="Qwen/Qwen3-Coder-Next",
    from_json=_from_json,
    from_gguf=partial(hybrid_from_gguf, sparse=True, tiled=False),
    rearrange=_rearrange,
)
