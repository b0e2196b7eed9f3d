"""Reads a `Rope` from a model's settings, with the scaling that they ask for."""

import math

import numpy as np
from numpy.typing import NDArray

from forerun.layers.rope import Rope
from forerun.models.common.fields import Fields
from forerun.weights.disk import quoted

MAX_CONTEXT = 1 << 26

_BASES = (1.001, 1e15)
_FACTORS = (1e-3, 1e6)

Floats = NDArray[np.float64]


def rope_from_json(config: Fields, head_dim: int, context: int) -> Rope:
    """Reads transformers 5's `rope_parameters`, or the older `rope_theta` and `rope_scaling`."""
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    base = config.number("rope_theta", *_BASES, 1e4)
    base = config.section("rope_parameters").number("rope_theta", *_BASES, base)
    base = rope.number("rope_theta", *_BASES, base)
    config.only("rope_interleaved", False)
    config.only("partial_rotary_factor", 1)
    rope.only("partial_rotary_factor", 1)
    for key in ("mrope_section", "full_attention", "sliding_attention", "llama_4_scaling_beta"):
        rope.only(key)

    kind = rope.get("rope_type", rope.get("type", "default"))
    plain = _plain(base, head_dim)
    if kind == "default":
        return Rope(base, "none", tuple(plain.tolist()))
    if kind not in ("linear", "llama3", "yarn"):
        raise config.error(f"RoPE scaling {quoted(kind)} is not supported, only linear, llama3 and yarn")
    factor = rope.number("factor", *_FACTORS)
    if kind == "linear":
        return Rope(base, kind, tuple((plain / factor).tolist()))

    original = rope.integer("original_max_position_embeddings", 1, MAX_CONTEXT, context)
    original = config.integer("original_max_position_embeddings", 1, MAX_CONTEXT, original)
    if kind == "llama3":
        low, high = rope.number("low_freq_factor", *_FACTORS), rope.number("high_freq_factor", *_FACTORS)
        if high <= low:
            raise rope.bad("high_freq_factor", "above low_freq_factor")
        turns = plain * original / math.tau
        return Rope(base, kind, _blend(plain, factor, (high - turns) / (high - low)))

    magnitude = _yarn_magnitude(factor)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        above, below = (rope.number(key, *_FACTORS) for key in ("mscale", "mscale_all_dim"))
        magnitude = _yarn_magnitude(factor, above) / _yarn_magnitude(factor, below)
    magnitude = rope.number("attention_factor", *_FACTORS, magnitude)
    betas = rope.number("beta_fast", *_FACTORS, 32), rope.number("beta_slow", *_FACTORS, 1)
    return _yarn(base, plain, factor, original, betas, magnitude, rope.flag("truncate", True))


def rope_from_gguf(keys: Fields, head_dim: int, context: int, divisors: NDArray[np.float32] | None) -> Rope:
    """`divisors` is the `rope_freqs` tensor, which is how a GGUF holds Llama 3's scaling."""
    base = keys.number("rope.freq_base", *_BASES, 1e4)
    keys.only("rope.dimension_count", head_dim)
    keys.only("rope.dimension_sections")
    keys.only("rope.scaling.type", "none", "linear", "yarn")
    keys.only("rope.scaling.attn_factor", 1)
    keys.only("rope.scaling.yarn_ext_factor", 1, -1)
    keys.only("rope.scaling.yarn_log_multiplier", 0)

    plain = _plain(base, head_dim)
    if divisors is not None:
        if not np.all((divisors >= _FACTORS[0]) & (divisors <= _FACTORS[1])):
            raise keys.error("damaged: rope_freqs.weight holds values that cannot be divisors of frequencies")
        plain /= divisors
    key = "rope.scaling.factor" if keys.get("rope.scaling.factor") else "rope.scale_linear"
    factor = keys.number(key, *_FACTORS) if keys.get(key) else 1
    kind = keys.get("rope.scaling.type", "linear")  # older files give only a factor
    if kind == "yarn":
        original = keys.integer("rope.scaling.original_context_length", 1, MAX_CONTEXT, context)
        fast = keys.number("rope.scaling.yarn_beta_fast", *_FACTORS, 32)
        slow = keys.number("rope.scaling.yarn_beta_slow", *_FACTORS, 1)
        magnitude = keys.number("rope.scaling.yarn_attn_factor", *_FACTORS, _yarn_magnitude(factor))
        return _yarn(base, plain, factor, original, (fast, slow), magnitude)
    if kind == "linear" and factor != 1:
        return Rope(base, kind, tuple((plain / factor).tolist()))
    return Rope(base, "none" if divisors is None else "llama3", tuple(plain.tolist()))


def _plain(base: float, head_dim: int) -> Floats:
    return np.power(base, -np.arange(0, head_dim, 2) / head_dim, dtype=np.float64)


def _blend(plain: Floats, factor: float, share: Floats) -> tuple[float, ...]:
    """Each frequency as it is where `share` is 0 or less, over `factor` from 1 on, and mixed between."""
    share = np.clip(share, 0, 1)
    return tuple((plain * (1 - share + share / factor)).tolist())


def _yarn_magnitude(factor: float, weight: float = 1) -> float:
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
