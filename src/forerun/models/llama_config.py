"""Reads a `LlamaConfig` from `config.json` or from GGUF's keys, refusing what the forward pass lacks."""

from collections.abc import Mapping
from dataclasses import replace

from forerun.models.experts_files import mixture_from_json
from forerun.models.fields import Fields
from forerun.models.llama import LlamaConfig
from forerun.models.rope import MAX_CONTEXT, rope_from_gguf, rope_from_json
from forerun.weights.stored import StoredTensor

MAX_VOCABULARY = 1 << 22
MAX_LAYERS = 1 << 10
MAX_WIDTH = 1 << 20
MAX_HEADS = 1 << 10
MAX_HEAD_DIM = 1 << 10

QKV = ("attn_q", "attn_k", "attn_v")
FFN = ("ffn_gate", "ffn_up", "ffn_down")

_EPS = (1e-30, 1.0)


def config_from_json(family: str, config: Fields) -> LlamaConfig:
    config.only("hidden_act", "silu", "swish")
    config.only("is_causal", True)
    for key in ("num_experts", "num_local_experts", "attn_logit_softcapping", "final_logit_softcapping"):
        config.only(key, 0)
    _refuse_other_heads(config)

    layers = config.integer("num_hidden_layers", 1, MAX_LAYERS)
    width = config.integer("hidden_size", 1, MAX_WIDTH)
    usual_head_dim = 128 if family == "qwen3" else None
    heads, kv_heads, head_dim = _heads(
        config, width, "num_attention_heads", "num_key_value_heads", "head_dim", usual_head_dim
    )
    context = config.integer("max_position_embeddings", 1, MAX_CONTEXT, 2048 if family == "llama" else 32768)
    rope = rope_from_json(config, head_dim, context)

    biases = set(QKV) if family == "qwen2" else set()
    if family in ("llama", "qwen3") and config.flag("attention_bias"):
        biases |= {*QKV, "attn_output"}
    if family == "llama" and config.flag("mlp_bias"):
        biases |= set(FFN)

    return LlamaConfig(
        vocab_size=config.integer("vocab_size", 1, MAX_VOCABULARY),
        max_context=max(context, rope.reach),
        layers=layers,
        width=width,
        ffn_width=config.integer("intermediate_size", 1, MAX_WIDTH),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        eps=config.number("rms_norm_eps", *_EPS, 1e-6),
        rope=rope,
        windows=_windows(family, config, layers),
        biases=frozenset(biases),
        qk_norm=family == "qwen3",
        tied=config.flag("tie_word_embeddings"),
    )


def sparse_config_from_json(config: Fields) -> LlamaConfig:
    """Qwen3 with experts. By default its heads share the width, and a window is every layer's."""
    mixture, dense = mixture_from_json(config, shared=False)
    usual = dense.integer("hidden_size", 1, MAX_WIDTH) // dense.integer("num_attention_heads", 1, MAX_HEADS)
    dense = dense.with_values({"head_dim": dense.get("head_dim", usual), "max_window_layers": 0})
    return replace(config_from_json("qwen3", dense), mixture=mixture)


def config_from_gguf(family: str, keys: Fields, tensors: Mapping[str, StoredTensor]) -> LlamaConfig:
    """GGUF has no keys for biases, tying or Llama 3's scaling: the tensors that are present tell."""
    for key in ("expert_count", "attn_logit_softcapping", "final_logit_softcapping", "attention.clamp_kqv"):
        keys.only(key, 0)
    keys.only("attention.causal", True)
    keys.only("attention.sliding_window_pattern")
    keys.only("hidden_activation", "silu", "swish")
    keys.only("pooling_type", 0)

    layers = keys.integer("block_count", 1, MAX_LAYERS)
    width = keys.integer("embedding_length", 1, MAX_WIDTH)
    heads, kv_heads, head_dim = _heads(
        keys, width, "attention.head_count", "attention.head_count_kv", "attention.key_length"
    )
    keys.only("attention.value_length", head_dim)
    context = keys.integer("context_length", 1, MAX_CONTEXT)

    divisors = tensors.get("rope_freqs.weight")
    if divisors and divisors.shape != (head_dim // 2,):
        raise keys.error(f"tensor rope_freqs.weight has shape {list(divisors.shape)}, not [{head_dim // 2}]")
    rope = rope_from_gguf(keys, head_dim, context, divisors.floats() if divisors else None)

    if "token_embd.weight" not in tensors:
        raise keys.error("tensor token_embd.weight is missing")
    biases = {name for name in (*QKV, "attn_output", *FFN) if f"blk.0.{name}.bias" in tensors}
    if "blk.0.attn_qkv.bias" in tensors:
        biases |= set(QKV)

    return LlamaConfig(
        vocab_size=keys.integer("vocab_size", 1, MAX_VOCABULARY, tensors["token_embd.weight"].rows),
        max_context=max(context, rope.reach),
        layers=layers,
        width=width,
        ffn_width=keys.integer("feed_forward_length", 1, MAX_WIDTH),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        eps=keys.number("attention.layer_norm_rms_epsilon", *_EPS),
        rope=rope,
        windows=(keys.integer("attention.sliding_window", 0, MAX_CONTEXT, 0),) * layers,
        biases=frozenset(biases),
        qk_norm=family == "qwen3",
        tied="output.weight" not in tensors,
    )


def _heads(
    fields: Fields, width: int, heads_key: str, kv_key: str, dim_key: str, usual_dim: int | None = None
) -> tuple[int, int, int]:
    heads = fields.integer(heads_key, 1, MAX_HEADS)
    kv_heads = fields.integer(kv_key, 1, MAX_HEADS, heads)
    if heads % kv_heads:
        raise fields.bad(kv_key, f"a divisor of the {heads} query heads")
    head_dim = fields.integer(dim_key, 0, MAX_WIDTH, usual_dim or width // heads)
    if head_dim % 2 or not 2 <= head_dim <= MAX_HEAD_DIM:
        raise fields.error(f"a head's width must be even and from 2 to {MAX_HEAD_DIM:,}, not {head_dim:,}")
    return heads, kv_heads, head_dim


def _windows(family: str, config: Fields, layers: int) -> tuple[int, ...]:
    if family == "llama" or (family != "mistral" and not config.flag("use_sliding_window")):
        return (0,) * layers
    # Here alone null differs from absent: it turns the window off.
    window = config.integer(
        "sliding_window", 0, MAX_CONTEXT, 0 if "sliding_window" in config.values else 4096
    )
    kinds = config.get("layer_types")
    if kinds is None:
        first = 0 if family == "mistral" else config.integer("max_window_layers", 0, MAX_LAYERS, 28)
        return tuple(window if index >= first else 0 for index in range(layers))
    known = ("full_attention", "sliding_attention")
    if not isinstance(kinds, list) or len(kinds) != layers or any(kind not in known for kind in kinds):
        raise config.bad("layer_types", f"{' or '.join(known)} for each of the {layers} layers")
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)


def _refuse_other_heads(config: Fields) -> None:
    """Classifiers and embedding models share a `model_type` with the language model they were made from."""
    classes = config.get("architectures")
    if classes and not (isinstance(classes, list) and any("CausalLM" in str(name) for name in classes)):
        raise config.bad("architectures", "a causal language model")
