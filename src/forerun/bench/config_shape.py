"""A model's `ModelSize` from its `config.json` alone. It may be one that Forerun cannot run."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from forerun.bench.gguf_shape import LARGEST, ratios_of
from forerun.bench.traffic import CacheRows, ModelSize, Weight, compressed_caches
from forerun.models import vet_config
from forerun.models.fields import Fields
from forerun.models.llama_config import MAX_LAYERS
from forerun.models.llama_weights import layer_tensors
from forerun.models.qwen35 import Qwen35Config
from forerun.weights.disk import quoted

DENSE = ("llama", "mistral", "qwen2", "qwen3", "qwen3_5", "qwen3_5_text")
DENSE_TWINS = {
    "mixtral": "mistral",
    "qwen3_moe": "qwen3",
    "qwen3_5_moe": "qwen3_5",
    "qwen3_5_moe_text": "qwen3_5_text",
}
"""Expert models that differ from a dense one only in their feed-forward layers."""

_FAMILIES = (*DENSE, *DENSE_TWINS, "deepseek_v4")
_EXPERT_COUNTS = ("num_experts", "num_local_experts")
_RATIOS = {"sliding_attention": 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}

Sizes = dict[str, tuple[int, ...]]


class Bits(NamedTuple):
    """For each weight, scales included. Vectors and filters have 32."""

    dense: float
    experts: float
    head: float

    @classmethod
    def of(cls, quant: str | None) -> "Bits":
        """As Forerun rounds safetensors."""
        bits = {"q4_0": 4.5, "none": 16.0}.get(quant or "", 8.5)
        return cls(bits, bits, max(bits, 8.5))


def shape_of_config(values: Mapping[str, Any], source: str, name: str, bits: Bits) -> ModelSize:
    config = Fields(values, source)
    family = config.get("model_type")
    if family not in _FAMILIES:
        raise config.error(
            f"the traffic of {quoted(family)} is not known, only that of {', '.join(_FAMILIES)}"
        )
    sizes, shape = _deepseek(config) if family == "deepseek_v4" else _transformer(config, family)
    head = "output.weight" if "output.weight" in sizes else "token_embd.weight"

    def weight(tensor: str, size: tuple[int, ...]) -> Weight:
        each = bits.head if tensor == head else bits.experts if "_exps" in tensor else bits.dense
        count = math.prod(size)
        return Weight(count, round(count * (32 if len(size) == 1 else each) / 8))

    return replace(shape, name=name, weights={tensor: weight(tensor, size) for tensor, size in sizes.items()})


def _whole(layers: list[Sizes], vocabulary: int, width: int, tied: bool) -> Sizes:
    sizes: Sizes = {"token_embd.weight": (vocabulary, width), "output_norm": (width,)}
    if not tied:
        sizes["output.weight"] = (vocabulary, width)
    return sizes | {f"blk.{n}.{name}": size for n, layer in enumerate(layers) for name, size in layer.items()}


def _experts(width: int, count: int, inner: int, shared: int) -> Sizes:
    return {"router": (count, width), "ffn_exps": (count, 3 * inner, width), "ffn_shexp": (3 * shared, width)}


def _transformer(outer: Fields, family: str) -> tuple[Sizes, ModelSize]:
    """The project's own reader checks the config, once the experts are taken out of it."""
    outer.section("text_config")  # refuses one that is not an object
    text = replace(outer, values=outer.get("text_config") or outer.values)
    values, routing = dict(outer.values), (1, 1)
    if family in DENSE_TWINS:
        text.only("mlp_only_layers", [])
        text.only("decoder_sparse_step", 1)
        count = text.integer(next(filter(text.get, _EXPERT_COUNTS), _EXPERT_COUNTS[0]), 1, LARGEST)
        routing = text.integer("num_experts_per_tok", 1, count), count
        dense = {**text.values, **dict.fromkeys(_EXPERT_COUNTS), "intermediate_size": 1}
        values = values | {"text_config": dense} if outer.get("text_config") else dense
        values["model_type"] = DENSE_TWINS[family]
    config = vet_config(values, outer.source)
    width, attention = config.width, {name: size for name, _, size in layer_tensors(config)}
    if config.gated:
        attention["attn_q_gate"] = attention["attn_q.weight"]
    feed_forward = {
        f"ffn_{part}.weight": attention.pop(f"ffn_{part}.weight") for part in ("gate", "up", "down")
    }
    if family in DENSE_TWINS:
        inner = text.integer("moe_intermediate_size", 1, LARGEST, text.get("intermediate_size"))
        shared = text.integer("shared_expert_intermediate_size", 0, LARGEST, 0)
        feed_forward = _experts(width, routing[1], inner, shared) | {"shared_gate": (width * bool(shared),)}

    layers, caches, state = [], [], 0
    for index, window in enumerate(config.windows):
        if isinstance(config, Qwen35Config) and config.recurrent[index]:
            delta = config.delta
            mixed, inner = sum(delta.widths), delta.widths[2]
            layers.append(
                {
                    "projections": (mixed + 2 * inner + 2 * delta.value_heads, width),
                    "vectors": (2 * width + mixed * delta.taps + 2 * delta.value_heads + delta.value_dim,),
                    **feed_forward,
                }
            )
            state += delta.key_dim * inner + (delta.taps - 1) * mixed
        else:
            layers.append(attention | feed_forward)
            caches.append(CacheRows(2 * config.kv_heads * config.head_dim, most=window))
    return _whole(layers, config.vocab_size, width, config.tied), ModelSize("", {}, caches, state, routing)


def _deepseek(config: Fields) -> tuple[Sizes, ModelSize]:
    def counts(keys: str) -> Iterator[int]:
        return (config.integer(key, 1, LARGEST) for key in keys.split())

    width, vocabulary, streams, window = counts("hidden_size vocab_size hc_mult sliding_window")
    heads, head_dim, q_rank = counts("num_attention_heads head_dim q_lora_rank")
    groups, o_rank, count, inner = counts("o_groups o_lora_rank n_routed_experts moe_intermediate_size")
    index_heads, index_dim, top_k = counts("index_n_heads index_head_dim index_topk")
    key, ratios = "compress_ratios", config.get("compress_ratios")
    if ratios is None and isinstance(kinds := config.get("layer_types"), list):
        key, ratios = "layer_types", [_RATIOS.get(str(kind)) for kind in kinds]
    ratios = ratios_of(config, key, ratios, config.integer("num_hidden_layers", 1, MAX_LAYERS))

    def compressor(name: str, ratio: int, size: int) -> Sizes:
        wide = 2 * size if ratio == 4 else size
        return {name: (2 * wide, width), f"{name}_ape": (ratio, wide), f"{name}_norm": (size,)}

    mixes = streams * (streams + 2)
    common: Sizes = {
        "hc": (2 * mixes, streams * width),
        "vectors": (2 * (mixes + 3) + 2 * width + q_rank + head_dim + heads,),
        "attn_q_a_kv": (q_rank + head_dim, width),
        "attn_q_b": (heads * head_dim, q_rank),
        "attn_output_a": (o_rank, heads * head_dim),
        "attn_output_b": (width, groups * o_rank),
        **_experts(width, count, inner, inner * config.integer("n_shared_experts", 0, LARGEST, 1)),
    }
    indexer = compressor("indexer", 4, index_dim)
    indexer |= {"indexer_q": (index_heads * index_dim, q_rank), "indexer_proj": (index_heads, width)}
    layers = [
        common
        | (compressor("compressor", ratio, head_dim) if ratio else {})
        | (indexer if ratio == 4 else {})
        for ratio in ratios
    ]
    sizes = _whole(layers, vocabulary, width, config.flag("tie_word_embeddings"))
    sizes |= {"output_hc": (streams, streams * width), "output_hc_vectors": (streams + 1,)}
    caches = [c for ratio in ratios for c in compressed_caches(ratio, head_dim, window, index_dim, top_k)]
    return sizes, ModelSize("", {}, caches, 0, (config.integer("num_experts_per_tok", 1, count), count))
