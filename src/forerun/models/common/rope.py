"""Reads a `Rope` from a model's settings, with the scaling that they ask for."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.layers.rope import Rope
from forerun.models.common.fields import Fields
from forerun.weights.disk import quoted
from forerun.weights.stored import StoredTensor

MAX_CONTEXT = 1 << 26

LONG_ROPE_TENSORS = ("rope_factors_short.weight", "rope_factors_long.weight")

_BASES = (1.001, 1e15)
_FACTORS = (1e-3, 1e6)
_SECTIONS = ("rope_parameters", "rope_scaling")

_UNTURNED = 1e29
"""In `rope_freqs`, a divisor above this marks a pair that RoPE leaves alone."""

Floats = NDArray[np.float64]


def rope_section(config: Fields) -> Fields:
    return config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")


def without_rope_keys(config: Fields, *keys: str) -> Fields:
    """`Fields.without`, in all the places where RoPE's settings may stand."""
    sections = {name: config.get(name) for name in _SECTIONS if config.section(name).values}
    kept = {
        name: {key: x for key, x in values.items() if key not in keys} for name, values in sections.items()
    }
    return config.without(*keys).with_values(kept)


def partial_rope_from_json(config: Fields, head_dim: int, context: int, share: float = 1) -> Rope:
    """For families in which RoPE may turn only a head's first columns: by default, this `share` of them."""
    for fields in (config, *map(config.section, _SECTIONS)):
        share = fields.number("partial_rotary_factor", 0, 1, share)
    columns = _turned(config, int(head_dim * share), head_dim)
    return rope_from_json(without_rope_keys(config, "partial_rotary_factor"), columns, context)


def partial_rope_from_gguf(
    keys: Fields, head_dim: int, context: int, tensors: Mapping[str, StoredTensor]
) -> Rope:
    columns = _turned(keys, keys.integer("rope.dimension_count", 0, MAX_CONTEXT, head_dim), head_dim)
    return rope_from_gguf(keys, columns, context, tensors)


def _turned(fields: Fields, columns: int, head_dim: int) -> int:
    if columns % 2 or not 2 <= columns <= head_dim:
        raise fields.error(f"RoPE must turn an even count of a head's {head_dim} columns, not {columns}")
    return columns


def rope_from_json(config: Fields, head_dim: int, context: int) -> Rope:
    """Reads transformers 5's `rope_parameters`, or the older `rope_theta` and `rope_scaling`."""
    rope = rope_section(config)
    base = config.number("rope_theta", *_BASES, 1e4)
    base = config.section("rope_parameters").number("rope_theta", *_BASES, base)
    base = rope.number("rope_theta", *_BASES, base)
    config.only("rope_interleaved", False)
    for key in ("mrope_section", "full_attention", "sliding_attention", "llama_4_scaling_beta"):
        rope.only(key)

    kind = rope.get("rope_type", rope.get("type", "default"))
    plain = _plain(base, head_dim)
    if kind == "proportional":
        plain[int(rope.number("partial_rotary_factor", 0, 1, 1) * len(plain)) :] = 0
        return Rope(base, kind, tuple((plain / rope.number("factor", *_FACTORS, 1)).tolist()))
    config.only("partial_rotary_factor", 1)
    rope.only("partial_rotary_factor", 1)
    if kind in ("default", "dynamic"):  # the latter differs only beyond the model's context
        return Rope(base, "none", tuple(plain.tolist()))
    if kind not in ("linear", "llama3", "yarn", "longrope", "su"):
        raise config.error(
            f"RoPE scaling {quoted(kind)} is not supported, only linear, llama3, yarn and longrope"
        )
    if kind == "linear":
        return Rope(base, kind, tuple((plain / rope.number("factor", *_FACTORS)).tolist()))

    original = rope.integer("original_max_position_embeddings", 1, MAX_CONTEXT, context)
    original = config.integer("original_max_position_embeddings", 1, MAX_CONTEXT, original)
    if kind in ("longrope", "su"):
        return _long_from_json(rope, base, plain, original, context)
    factor = rope.number("factor", *_FACTORS)
    if kind == "llama3":
        low, high = rope.number("low_freq_factor", *_FACTORS), rope.number("high_freq_factor", *_FACTORS)
        if high <= low:
            raise rope.bad("high_freq_factor", "above low_freq_factor")
        turns = plain * original / math.tau
        return Rope(base, kind, _blend(plain, factor, (high - turns) / (high - low)))

    magnitude = yarn_magnitude(factor)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        above, below = (rope.number(key, *_FACTORS) for key in ("mscale", "mscale_all_dim"))
        magnitude = yarn_magnitude(factor, above) / yarn_magnitude(factor, below)
    magnitude = rope.number("attention_factor", *_FACTORS, magnitude)
    betas = rope.number("beta_fast", *_FACTORS, 32), rope.number("beta_slow", *_FACTORS, 1)
    return _yarn(base, plain, factor, original, betas, magnitude, rope.flag("truncate", True))


def _long_from_json(rope: Fields, base: float, plain: Floats, original: int, context: int) -> Rope:
    factor = rope.number("factor", *_FACTORS, context / original)
    magnitude = math.sqrt(1 + math.log(max(factor, 1), max(original, 2)))
    short, long = (
        _divided(plain, rope.get(key), rope, rope.prefix + key) for key in ("short_factor", "long_factor")
    )
    return _long(base, short, long, original, rope.number("attention_factor", *_FACTORS, magnitude))


def _long(base: float, short: Floats, long: Floats, original: int, magnitude: float) -> Rope:
    return Rope(
        base,
        "longrope",
        tuple(short.tolist()),
        magnitude,
        original=original,
        long_frequencies=tuple(long.tolist()),
    )


def _divided(plain: Floats, divisors: Any, fields: Fields, name: str) -> Floats:
    if not isinstance(divisors, list) or len(divisors) != len(plain):
        raise fields.error(f"{name} must be a list of {len(plain)} numbers")
    if not all(
        type(x) in (int, float) and (_FACTORS[0] <= x <= _FACTORS[1] or _UNTURNED < x < 1e39)
        for x in divisors
    ):
        raise fields.error(f"damaged: {name} holds values that cannot be divisors of frequencies")
    values = np.array(divisors, np.float64)
    return np.where(values > _UNTURNED, 0, plain / values)


def rope_from_gguf(
    keys: Fields, head_dim: int, context: int, tensors: Mapping[str, StoredTensor], truncate: bool = True
) -> Rope:
    """A GGUF holds Llama 3's scaling and LongRoPE's as tensors of divisors. No key says if YaRN truncates."""
    base = keys.number("rope.freq_base", *_BASES, 1e4)
    original = keys.integer("rope.scaling.original_context_length", 0, MAX_CONTEXT, 0) or context
    keys.only("rope.dimension_count", head_dim)
    keys.only("rope.dimension_sections")
    keys.only("rope.scaling.yarn_ext_factor", 1, -1)
    keys.only("rope.scaling.yarn_log_multiplier", 0)

    def divided_by(name: str) -> Floats:
        if name not in tensors:
            return _plain(base, head_dim)
        if (shape := tensors[name].shape) != (head_dim // 2,):
            raise keys.error(f"tensor {name} has shape {list(shape)}, not [{head_dim // 2}]")
        return _divided(_plain(base, head_dim), tensors[name].floats().tolist(), keys, name)

    if all(name in tensors for name in LONG_ROPE_TENSORS):
        keys.only("rope.scaling.type", "longrope")
        short, long = map(divided_by, LONG_ROPE_TENSORS)
        return _long(base, short, long, original, keys.number("rope.scaling.attn_factor", *_FACTORS, 1))
    keys.only("rope.scaling.type", "none", "linear", "yarn")
    keys.only("rope.scaling.attn_factor", 1)

    plain = divided_by("rope_freqs.weight")
    key = "rope.scaling.factor" if keys.get("rope.scaling.factor") else "rope.scale_linear"
    factor = keys.number(key, *_FACTORS) if keys.get(key) else 1
    kind = keys.get("rope.scaling.type", "linear")  # older files give only a factor
    if kind == "yarn":
        fast = keys.number("rope.scaling.yarn_beta_fast", *_FACTORS, 32)
        slow = keys.number("rope.scaling.yarn_beta_slow", *_FACTORS, 1)
        magnitude = keys.number("rope.scaling.yarn_attn_factor", *_FACTORS, yarn_magnitude(factor))
        return _yarn(base, plain, factor, original, (fast, slow), magnitude, truncate)
    if kind == "linear" and factor != 1:
        return Rope(base, kind, tuple((plain / factor).tolist()))
    scaling = "llama3" if plain.all() else "proportional"
    return Rope(base, scaling if "rope_freqs.weight" in tensors else "none", tuple(plain.tolist()))


def _plain(base: float, head_dim: int) -> Floats:
    return np.power(base, -np.arange(0, head_dim, 2) / head_dim, dtype=np.float64)


def _blend(plain: Floats, factor: float, share: Floats) -> tuple[float, ...]:
    """Each frequency as it is where `share` is 0 or less, over `factor` from 1 on, and mixed between."""
    share = np.clip(share, 0, 1)
    return tuple((plain * (1 - share + share / factor)).tolist())


def yarn_magnitude(factor: float, weight: float = 1) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _yarn(
    base: float,
    plain: Floats,
    factor: float,
    original: int,
    betas: tuple[float, float],
    magnitude: float,
    truncate: bool = True,
) -> Rope:
    """Pairs that turn more than `betas[0]` times in the original context stay; under `betas[1]`, slow."""
    pairs = len(plain)
    first, last = (pairs * math.log(original / (turns * math.tau), base) for turns in betas)
    if truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    share = (np.arange(pairs, dtype=np.float64) - first) / (last - first or 1e-3)
    reach = min(int(original * factor), MAX_CONTEXT)
    return Rope(base, "yarn", _blend(plain, factor, share), magnitude, reach)
