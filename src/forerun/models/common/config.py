"""Reads the settings that nearly all families have, and refuses those that the result would ignore.

The result has the same layer throughout. A family then changes what it does otherwise.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import replace

from forerun.contracts.ops import Routing
from forerun.layers.attention import QKV, AttentionSpec
from forerun.layers.block import LayerSpec
from forerun.layers.experts import MixtureSpec
from forerun.layers.feed_forward import FeedForwardSpec
from forerun.layers.rope import Rope
from forerun.layers.transformer import ModelConfig
from forerun.layers.weights import Weights
from forerun.models.common.fields import Fields
from forerun.models.common.rope import MAX_CONTEXT, rope_from_gguf, rope_from_json

MAX_VOCABULARY = 1 << 22
MAX_LAYERS = 1 << 10
MAX_WIDTH = 1 << 20
MAX_HEADS = 1 << 10
MAX_HEAD_DIM = 1 << 10
MAX_EXPERTS = 1 << 12
MAX_USED_EXPERTS = 64
MAX_EXPERT_WIDTH = 1 << 16

EPS_RANGE = (1e-30, 1.0)
SCALE_RANGE = (1e-6, 1e6)

PATTERN = "attention.sliding_window_pattern"

ATTENTION_PROJECTIONS = (*QKV, "attn_output")
FFN_PROJECTIONS = ("ffn_gate", "ffn_up", "ffn_down")

_GENERATES = re.compile("CausalLM|ConditionalGeneration|Model$")


def config_from_json(
    config: Fields,
    *,
    biases: Collection[str] = (),
    mixture: MixtureSpec | None = None,
    read_rope: Callable[[Fields, int, int], Rope] = rope_from_json,
) -> ModelConfig:
    """`biases` names the projections that have one. A `mixture` stands in for the feed-forward networks."""
    config.only("hidden_act", "silu", "swish")
    config.only("is_causal", True)
    for key in "attn_logit_softcapping", "final_logit_softcapping":
        config.only(key, 0)
    for key in () if mixture else ("num_experts", "num_local_experts"):
        config.only(key, 0)
    _refuse_other_heads(config)

    depth = config.integer("num_hidden_layers", 1, MAX_LAYERS)
    width = config.integer("hidden_size", 1, MAX_WIDTH)
    attention = _heads(config, width, "num_attention_heads", "num_key_value_heads", "head_dim")
    context = config.integer("max_position_embeddings", 1, MAX_CONTEXT, 32768)
    rope = read_rope(config, attention.head_dim, context)
    return ModelConfig(
        vocab_size=config.integer("vocab_size", 1, MAX_VOCABULARY),
        max_context=max(context, rope.reach),
        width=width,
        eps=config.number("rms_norm_eps", *EPS_RANGE, 1e-6),
        tied=config.flag("tie_word_embeddings"),
        layers=(_layer(attention, rope, mixture or _dense(config, "intermediate_size"), biases),) * depth,
    )


def config_from_gguf(
    keys: Fields,
    tensors: Weights,
    *,
    mixture: MixtureSpec | None = None,
    read_rope: Callable[[Fields, int, int, Weights], Rope] = rope_from_gguf,
) -> ModelConfig:
    """GGUF has no keys for biases, tying or Llama 3's scaling: the tensors that are present tell."""
    for key in "attn_logit_softcapping", "final_logit_softcapping", "attention.clamp_kqv", "pooling_type":
        keys.only(key, 0)
    if not mixture:
        keys.only("expert_count", 0)
    keys.only("attention.causal", True)
    keys.only(PATTERN)
    keys.only("hidden_activation", "silu", "swish")

    depth = keys.integer("block_count", 1, MAX_LAYERS)
    width = keys.integer("embedding_length", 1, MAX_WIDTH)
    attention = _heads(keys, width, "attention.head_count", "attention.head_count_kv", "attention.key_length")
    attention = replace(attention, window=keys.integer("attention.sliding_window", 0, MAX_CONTEXT, 0))
    keys.only("attention.value_length", attention.head_dim)
    context = keys.integer("context_length", 1, MAX_CONTEXT)
    rope = read_rope(keys, attention.head_dim, context, tensors)

    biases = {name for name in (*ATTENTION_PROJECTIONS, *FFN_PROJECTIONS) if f"blk.0.{name}.bias" in tensors}
    if "blk.0.attn_qkv.bias" in tensors:
        biases |= set(QKV)
    return ModelConfig(
        vocab_size=vocabulary_of(keys, tensors),
        max_context=max(context, rope.reach),
        width=width,
        eps=keys.number("attention.layer_norm_rms_epsilon", *EPS_RANGE),
        tied="output.weight" not in tensors,
        layers=(_layer(attention, rope, mixture or _dense(keys, "feed_forward_length"), biases),) * depth,
    )


def vocabulary_of(keys: Fields, tensors: Weights) -> int:
    if "token_embd.weight" not in tensors:
        raise keys.error("tensor token_embd.weight is missing")
    return keys.integer("vocab_size", 1, MAX_VOCABULARY, tensors["token_embd.weight"].rows)


def text_config(outer: Fields) -> Fields:
    """A multimodal checkpoint has the language model's settings under `text_config`."""
    if not outer.section("text_config").values:  # which refuses one that is not an object
        return outer
    inner = replace(outer, values=outer.get("text_config")).without("architectures")
    if outer.get("tie_word_embeddings") is None:
        return inner
    tied = outer.flag("tie_word_embeddings") or inner.flag("tie_word_embeddings")  # a stored head unties it
    return inner.with_values({"tie_word_embeddings": tied})


def flagged_biases(config: Fields, *, mlp: bool = True) -> list[str]:
    """The projections that `attention_bias` gives one, and `mlp_bias` if the family knows that flag."""
    attention, dense = config.flag("attention_bias"), mlp and config.flag("mlp_bias")
    return [*ATTENTION_PROJECTIONS * attention, *FFN_PROJECTIONS * dense]


def windows_from_json(config: Fields, window: int, sliding: list[bool]) -> list[int]:
    """Each layer's window. `sliding` says which layers have one, unless `layer_types` does."""
    if kinds := config.per_layer("layer_types", len(sliding), "full_attention", "sliding_attention"):
        sliding = [kind == "sliding_attention" for kind in kinds]
    return [window * slides for slides in sliding]


def every_few(period: int, depth: int) -> list[bool]:
    """False for the last of each `period` layers."""
    return [(index + 1) % period > 0 for index in range(depth)]


def sliding_from_gguf(keys: Fields, depth: int, period: int) -> list[bool]:
    """Which layers have a window. A file lists them, or gives another `period` for `every_few`."""
    listed = keys.per_layer(PATTERN, depth, False, True) if isinstance(keys.get(PATTERN), list) else None
    return listed or every_few(keys.integer(PATTERN, 1, MAX_LAYERS, period), depth)


def read_mixture(fields: Fields, count_key: str, used_key: str, width_key: str) -> MixtureSpec:
    """With the usual routing, and no shared expert."""
    experts = fields.integer(count_key, 1, MAX_EXPERTS)
    routing = Routing(fields.integer(used_key, 1, min(experts, MAX_USED_EXPERTS)))
    return MixtureSpec(experts=experts, width=fields.integer(width_key, 1, MAX_EXPERT_WIDTH), routing=routing)


def mixture_from_gguf(keys: Fields, width_key: str = "expert_feed_forward_length") -> MixtureSpec:
    keys.only("expert_gating_func", 1)
    keys.only("expert_weights_scale", 0, 1)
    keys.only("expert_group_count", 0, 1)
    return read_mixture(keys, "expert_count", "expert_used_count", width_key)


def _heads(fields: Fields, width: int, heads_key: str, kv_key: str, dim_key: str) -> AttentionSpec:
    heads = fields.integer(heads_key, 1, MAX_HEADS)
    kv_heads = fields.integer(kv_key, 1, MAX_HEADS, heads)
    if heads % kv_heads:
        raise fields.bad(kv_key, f"a divisor of the {heads} query heads")
    head_dim = fields.integer(dim_key, 0, MAX_WIDTH, width // heads)
    if head_dim % 2 or not 2 <= head_dim <= MAX_HEAD_DIM:
        raise fields.error(f"a head's width must be even and from 2 to {MAX_HEAD_DIM:,}, not {head_dim:,}")
    return AttentionSpec(heads=heads, kv_heads=kv_heads, head_dim=head_dim, rope=None)


def _dense(fields: Fields, key: str) -> FeedForwardSpec:
    return FeedForwardSpec(width=fields.integer(key, 1, MAX_WIDTH))


def _layer(
    attention: AttentionSpec, rope: Rope, feed_forward: FeedForwardSpec | MixtureSpec, biases: Collection[str]
) -> LayerSpec:
    if isinstance(feed_forward, FeedForwardSpec):
        feed_forward = replace(feed_forward, biases=frozenset(FFN_PROJECTIONS).intersection(biases))
    mixer = replace(attention, rope=rope, biases=frozenset(ATTENTION_PROJECTIONS).intersection(biases))
    return LayerSpec(mixer=mixer, feed_forward=feed_forward)


def _refuse_other_heads(config: Fields) -> None:
    """Classifiers share a `model_type` with the language model they were made from."""
    classes = config.get("architectures")
    if classes and not (isinstance(classes, list) and any(_GENERATES.search(str(name)) for name in classes)):
        raise config.bad("architectures", "a causal language model")
