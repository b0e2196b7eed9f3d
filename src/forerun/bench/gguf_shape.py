"""A model's `ModelSize` from its GGUF header alone. It may be one that Forerun cannot run."""

import math
import re
from dataclasses import replace
from pathlib import Path

from forerun.bench.traffic import CacheRows, ModelSize, Weight, compressed_caches
from forerun.models.fields import Fields
from forerun.models.llama_config import MAX_LAYERS
from forerun.weights.disk import WeightFile, quoted
from forerun.weights.gguf_files import model_name, shard_names
from forerun.weights.gguf_header import read_listing

FAMILIES = ("llama", "qwen2", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "deepseek4")

LARGEST = 1 << 26
"""Of any count in a header or a config."""


def _weights(path: Path) -> tuple[Fields, dict[str, Weight]]:
    import gguf

    sizes = {kind.name: size for kind, size in gguf.GGML_QUANT_SIZES.items()}
    listings = [read_listing(WeightFile.at(path.with_name(name))) for name in shard_names(path.name)]
    keys, weights = Fields(listings[0][0], str(path)), {}
    if keys.integer("split.count", 0, LARGEST, 0) > len(listings):
        raise keys.error("this is one of several shards, so its name must end as in -00001-of-00003.gguf")
    for name, kind, shape, _ in (entry for _, entries in listings for entry in entries):
        if kind not in sizes:
            raise keys.error(f"tensor {quoted(name)} has type {kind}, whose size is not known")
        (block, block_bytes), values = sizes[kind], math.prod(shape)
        weights[name] = Weight(values, values // block * block_bytes)
    if "token_embd.weight" not in weights:
        raise keys.error("tensor token_embd.weight is missing")
    return keys, weights


def ratios_of(fields: Fields, key: str, ratios: object, layers: int) -> list[int]:
    """DeepSeek-V4's compression ratios. The list may go on, for a drafting head."""
    if not isinstance(ratios, list) or len(ratios) < layers or any(r not in (0, 4, 128) for r in ratios):
        raise fields.bad(key, f"a known kind of attention for each of the {layers} layers")
    return [*map(int, ratios[:layers])]


def shape_of_gguf(path: Path) -> ModelSize:
    keys, weights = _weights(path)
    family = keys.get("general.architecture")
    if family not in FAMILIES:
        raise keys.error(f"the traffic of {quoted(family)} is not known, only that of {', '.join(FAMILIES)}")
    keys = replace(keys, prefix=f"{family}.")

    def count(key: str, default: int | None = None, low: int = 1) -> int:
        return keys.integer(key, low, LARGEST, default)

    blocks = keys.integer("block_count", 1, MAX_LAYERS)
    layers = next((n for n in range(blocks) if f"blk.{n}.nextn.eh_proj.weight" in weights), blocks)
    head = re.compile("|".join(["mtp[.]", *(f"blk[.]{n}[.]" for n in range(layers, blocks))]))
    trunk = {name: weight for name, weight in weights.items() if not head.match(name)}

    heads, window = count("attention.head_count"), count("attention.sliding_window", 0, 0)
    key_dim = count("attention.key_length", count("embedding_length") // heads)
    recurrent = sum(f"blk.{n}.ssm_conv1d.weight" in weights for n in range(layers))
    state = 0
    if family == "deepseek4":
        indexer = count("attention.indexer.key_length"), count("attention.indexer.top_k")
        ratios = ratios_of(keys, "attention.compress_ratios", keys.get("attention.compress_ratios"), layers)
        caches = [cache for ratio in ratios for cache in compressed_caches(ratio, key_dim, window, *indexer)]
    else:
        row = count("attention.head_count_kv", heads) * (key_dim + count("attention.value_length", key_dim))
        caches = [CacheRows(row, most=window)] * (layers - recurrent)
    if recurrent:
        values, size = count("ssm.inner_size"), count("ssm.state_size")
        state = size * values + (count("ssm.conv_kernel") - 1) * (
            2 * count("ssm.group_count") * size + values
        )
    experts = count("expert_count", 0, 0)
    routing = (keys.integer("expert_used_count", 1, experts), experts) if experts else (1, 1)
    return ModelSize(model_name(path.name), trunk, caches, recurrent * state, routing)
