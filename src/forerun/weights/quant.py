"""GGUF's weight types, and one lossless description that covers all the quantized ones.

Every type here is `weight = scale * (code - zero) + minimum` over groups of 16 or 32 columns, where a
codebook may first replace the code. Backends repack `Blocks`, so they never see a type's own bit order.
Types that store several weights as one entry of a *grid* unpack to a code a weight, which takes more room.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Small = NDArray[Any]
"""Bytes too, which NumPy's stubs take for signed integers after any arithmetic."""

IQ4_CODEBOOK = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FP4_CODEBOOK = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
"""E2M1's values, doubled."""


class Blocks(NamedTuple):
    """Unpacked blocks, one a row of each array."""

    codes: Small
    """`[blocks, block]`, each below `2 ** bits`."""
    factors: Small
    """`WeightType.factors` for each block: an F16 scale, then an F16 minimum if the type has minimums."""
    subscales: Small | None = None
    """`[blocks, groups]`, or `[blocks, 2 * groups]` with the minimums' second level last."""


@dataclass(frozen=True)
class WeightType:
    """With two levels, a scale is `factor * (subscale - subzero)`, and a minimum `-factor * subscale`."""

    block: int
    block_bytes: int
    bits: int
    unpack: Callable[[Bytes], Blocks] | None = None
    """From `[blocks, block_bytes]`. None for the float types."""
    group: int = 32
    zero: int = 0
    minimums: bool = False
    subbits: int = 0
    subzero: int = 0
    codebook: tuple[int, ...] = ()
    unit: float = 1.0
    """Multiplies every scale."""
    exponents: bool = False
    """A factor is not F16, but one byte `e` that stands for `2 ** (e - 127)`."""

    @property
    def factors(self) -> int:
        """In a block. Without a second level, each group has its own."""
        return (1 if self.subbits else self.block // self.group) * (1 + self.minimums)

    def row_bytes(self, columns: int) -> int:
        return columns // self.block * self.block_bytes


def _fields(packed: Bytes, bits: int, run: int) -> Bytes:
    """Split bytes into `bits`-wide fields: each `run` bytes give all their lowest fields, then the next."""
    # NumPy shifts words faster than bytes, and moves a run fastest as one element.
    words = np.ascontiguousarray(packed).reshape(-1).view(np.uint8 if packed.size % 4 else np.uint32)
    mask = int.from_bytes(bytes([(1 << bits) - 1] * words.itemsize))
    fields = words >> np.arange(0, 8, bits, dtype=words.dtype)[:, None]
    fields &= mask
    runs = fields.view(f"V{run}" if run > 8 else f"u{run}")
    return np.ascontiguousarray(runs.T).view(np.uint8).reshape(len(packed), -1)


def _q8_0(b: Bytes) -> Blocks:
    return Blocks((b ^ np.uint8(128))[:, 2:], b[:, :2])


def _q4(b: Bytes) -> Blocks:
    return Blocks(_fields(b[:, -16:], 4, 16), b[:, :-16])


def _q5(b: Bytes) -> Blocks:
    high = np.unpackbits(b[:, -20:-16], axis=1, bitorder="little")
    return Blocks(_fields(b[:, -16:], 4, 16) | high * 16, b[:, :-20])


def _q2_k(b: Bytes) -> Blocks:
    return Blocks(_fields(b[:, 16:80], 2, 32), b[:, 80:], _fields(b[:, :16], 4, 16))


def _q3_k(b: Bytes) -> Blocks:
    codes = _fields(b[:, 32:96], 2, 32) | _fields(b[:, :32], 1, 32) * 4
    return Blocks(codes, b[:, 108:], _fields(b[:, 96:104], 4, 8) | _fields(b[:, 104:108], 2, 4) << 4)


def _six_bit_subscales(b: Bytes) -> Bytes:
    """Q4_K's and Q5_K's twelve bytes, as eight scales and eight minimums."""
    words = np.ascontiguousarray(b).view(np.uint32).T
    both, rest = words[:2].copy(), words[2]
    first = both & 0x3F3F3F3F
    last = np.stack([rest, rest >> 4]) & 0x0F0F0F0F | both >> 2 & 0x30303030
    return np.stack([first[0], last[0], first[1], last[1]], axis=1).view(np.uint8)


def _q4_k(b: Bytes) -> Blocks:
    return Blocks(_fields(b[:, 16:], 4, 32), b[:, :4], _six_bit_subscales(b[:, 4:16]))


def _q5_k(b: Bytes) -> Blocks:
    codes = _fields(b[:, 48:], 4, 32) | _fields(b[:, 16:48], 1, 32) * 16
    return Blocks(codes, b[:, :4], _six_bit_subscales(b[:, 4:16]))


def _q6_k(b: Bytes) -> Blocks:
    codes = _fields(b[:, :128], 4, 64) | _fields(b[:, 128:192], 2, 32) * 16
    return Blocks(codes, b[:, 208:], b[:, 192:208] ^ np.uint8(128))


def _iq4_xs(b: Bytes) -> Blocks:
    return Blocks(
        _fields(b[:, 8:], 4, 16), b[:, :2], _fields(b[:, 4:8], 4, 1) | _fields(b[:, 2:4], 2, 1) << 4
    )


def _mxfp4(b: Bytes) -> Blocks:
    return Blocks(_fields(b[:, 1:], 4, 16), b[:, :1])


def e4m3_sizes() -> NDArray[np.float32]:
    """What the low seven bits of an FP8 E4M3 number stand for. The last pattern is really NaN."""
    exponents, fractions = np.divmod(np.arange(128), 8)
    return np.asarray((fractions + 8 * (exponents > 0)) * 2.0 ** (np.maximum(exponents, 1) - 10), np.float32)


def _nvfp4(b: Bytes) -> Blocks:
    scales = np.where(b[:, :4] == 127, 0, e4m3_sizes()[b[:, :4] & 127])
    return Blocks(_fields(b[:, 4:], 4, 8), scales.astype(np.float16).view(np.uint8))


def _tq1_0(b: Bytes) -> Blocks:
    """A byte is a fraction of 256, whose digits in base 3 are the codes."""
    powers = np.array([[1], [3], [9], [27], [81]], np.uint8)
    runs = b[:, None, :32] * powers, b[:, None, 32:48] * powers, b[:, None, 48:52] * powers[:4]
    fractions = np.hstack([run.reshape(len(b), -1) for run in runs]).astype(np.uint16)
    return Blocks((fractions * 3 >> 8).astype(np.uint8), b[:, 52:], np.ones((len(b), 8), np.uint8))


def _tq2_0(b: Bytes) -> Blocks:
    return Blocks(_fields(b[:, :64], 2, 32), b[:, 64:], np.ones((len(b), 8), np.uint8))


def _q1_0(b: Bytes) -> Blocks:
    return Blocks(2 * _fields(b[:, 2:], 1, 1), np.tile(b[:, :2], 4))


def _q2_0(b: Bytes) -> Blocks:
    return Blocks(_fields(b[:, 2:], 2, 1), np.tile(b[:, :2], 2))


@cache
def grid(kind: str) -> Bytes:
    """`[entries, 4 or 8]`: each weight's rank among the few values that the type's grid has."""
    import gguf.quants

    traits = getattr(gguf.quants, kind)
    traits.init_grid()
    return np.asarray(np.searchsorted(traits.grid_map, traits.grid[0, 0]), np.uint8)


def _ranks(kind: str, entries: NDArray[np.integer]) -> Bytes:
    return np.take(grid(kind), entries, axis=0).reshape(len(entries), -1)


def _words(b: Bytes, size: int) -> NDArray[np.uint32]:
    return np.ascontiguousarray(b).view(f"<u{size}").astype(np.uint32)


def _cut(words: NDArray[np.uint32], bits: int) -> Bytes:
    """The lowest four fields of each word."""
    fields = words[..., None] >> np.arange(0, 4 * bits, bits, dtype=np.uint32) & (1 << bits) - 1
    return fields.astype(np.uint8).reshape(len(words), -1)


def _even(sevens: Small) -> Small:
    """Seven signs imply the eighth: an even number of them are set."""
    parity = sevens ^ sevens >> 4
    parity ^= parity >> 2
    return np.asarray(sevens | (parity ^ parity >> 1) << 7)


def _signed(kind: str, entries: NDArray[np.integer], signs: Bytes, factors: Bytes, steps: Small) -> Blocks:
    """The sign becomes a code's highest bit, and step `n` of the scale the odd number `2n + 1`."""
    negative = np.unpackbits(signs, axis=1, bitorder="little")
    return Blocks(_ranks(kind, entries) | negative << TYPES[kind].bits - 1, factors, 2 * steps + 1)


def _iq2_xxs(b: Bytes) -> Blocks:
    entries, words = b[:, 2:].reshape(-1, 8, 8)[..., :4], _words(b[:, 2:], 4)[:, 1::2]
    return _signed("IQ2_XXS", entries, _even(_cut(words, 7)), b[:, :2], (words >> 28).astype(np.uint8))


def _iq2_xs(b: Bytes) -> Blocks:
    entries = _words(b[:, 2:66], 2) & 511
    return _signed("IQ2_XS", entries, _even(b[:, 3:66:2] >> 1), b[:, :2], _fields(b[:, 66:], 4, 1))


def _iq2_s(b: Bytes) -> Blocks:
    entries = b[:, 2:34] | _fields(b[:, 66:74], 2, 1).astype(np.uint16) << 8
    return _signed("IQ2_S", entries, b[:, 34:66], b[:, :2], _fields(b[:, 74:], 4, 1))


def _iq3_xxs(b: Bytes) -> Blocks:
    return _signed("IQ3_XXS", b[:, 2:66], _even(_cut(_words(b[:, 66:], 4), 7)), b[:, :2], b[:, 69::4] >> 4)


def _iq3_s(b: Bytes) -> Blocks:
    entries = b[:, 2:66] | _fields(b[:, 66:74], 1, 1).astype(np.uint16) << 8
    return _signed("IQ3_S", entries, b[:, 74:106], b[:, :2], _fields(b[:, 106:], 4, 1))


def _iq1_s(b: Bytes) -> Blocks:
    """A group is -1, 0 and 1, moved up or down by 1/8. Moved down, it is the mirror image of one moved up."""
    ranks = _ranks("IQ1_S", b[:, 2:34] | _cut(_words(b[:, 34:], 2), 3).astype(np.uint16) << 8)
    down, sizes = b[:, 35::2] >= 128, b[:, 35::2] >> 3 & 14 | 1
    codes = np.where(np.repeat(down, 32, axis=1), 2 - ranks, ranks)
    return Blocks(codes, b[:, :2], np.where(down, 16 - sizes, 16 + sizes))


def _iq1_m(b: Bytes) -> Blocks:
    """As IQ1_S, but each eight weights move on their own. The factor is spread over four words' tops."""
    nibbles, tops = _fields(b[:, 32:48], 4, 1), b[:, 49::2] >> 4
    ranks = _ranks("IQ1_M", b[:, :32] | (nibbles & 7).astype(np.uint16) << 8)
    codes = ranks + np.repeat(3 * (nibbles >> 3), 8, axis=1)
    return Blocks(codes, tops[:, ::2] | tops[:, 1::2] << 4, 2 * _cut(_words(b[:, 48:], 2), 3) + 1)


def _both_signs(*sizes: int) -> tuple[int, ...]:
    return (*sizes, *(-size for size in sizes))


_IQ2 = _both_signs(8, 25, 43, 0)[:7]
_IQ3_XXS = _both_signs(4, 12, 20, 28, 36, 44, 52, 62)
_IQ1 = (-7, 1, 9, -9, -1, 7)

BASIC_TYPES: dict[str, WeightType] = {
    "F32": WeightType(1, 4, 32),
    "F16": WeightType(1, 2, 16),
    "BF16": WeightType(1, 2, 16),
    "Q8_0": WeightType(32, 34, 8, _q8_0, zero=128),
    "Q4_0": WeightType(32, 18, 4, _q4, zero=8),
    "Q4_1": WeightType(32, 20, 4, _q4, minimums=True),
    "Q5_0": WeightType(32, 22, 5, _q5, zero=16),
    "Q5_1": WeightType(32, 24, 5, _q5, minimums=True),
    "Q2_K": WeightType(256, 84, 2, _q2_k, group=16, minimums=True, subbits=4),
    "Q3_K": WeightType(256, 110, 3, _q3_k, group=16, zero=4, subbits=6, subzero=32),
    "Q4_K": WeightType(256, 144, 4, _q4_k, minimums=True, subbits=6),
    "Q5_K": WeightType(256, 176, 5, _q5_k, minimums=True, subbits=6),
    "Q6_K": WeightType(256, 210, 6, _q6_k, group=16, zero=32, subbits=8, subzero=128),
    "IQ4_NL": WeightType(32, 18, 4, _q4, codebook=IQ4_CODEBOOK),
    "IQ4_XS": WeightType(256, 136, 4, _iq4_xs, subbits=6, subzero=32, codebook=IQ4_CODEBOOK),
}
"""Every backend has these."""

EXTRA_TYPES: dict[str, WeightType] = {
    "IQ2_XXS": WeightType(256, 66, 3, _iq2_xxs, subbits=6, codebook=_IQ2, unit=1 / 8),
    "IQ2_XS": WeightType(256, 74, 3, _iq2_xs, group=16, subbits=6, codebook=_IQ2, unit=1 / 8),
    "IQ2_S": WeightType(256, 82, 3, _iq2_s, group=16, subbits=6, codebook=_IQ2, unit=1 / 8),
    "IQ3_XXS": WeightType(256, 98, 4, _iq3_xxs, subbits=6, codebook=_IQ3_XXS, unit=1 / 4),
    "IQ3_S": WeightType(256, 110, 4, _iq3_s, subbits=6, codebook=_both_signs(*range(1, 16, 2))),
    "IQ1_S": WeightType(256, 50, 2, _iq1_s, subbits=6, subzero=16, codebook=_IQ1[:3], unit=1 / 8),
    "IQ1_M": WeightType(256, 56, 3, _iq1_m, group=16, subbits=4, codebook=_IQ1, unit=1 / 8),
    "TQ1_0": WeightType(256, 54, 2, _tq1_0, subbits=2, codebook=(-1, 0, 1)),
    "TQ2_0": WeightType(256, 66, 2, _tq2_0, subbits=2, codebook=(-1, 0, 1, 2)),
    "Q1_0": WeightType(128, 18, 2, _q1_0, codebook=(-1, 0, 1)),
    "Q2_0": WeightType(64, 18, 2, _q2_0, codebook=(-1, 0, 1, 2)),
    "MXFP4": WeightType(32, 17, 4, _mxfp4, codebook=FP4_CODEBOOK, unit=1 / 2, exponents=True),
    "NVFP4": WeightType(64, 36, 4, _nvfp4, group=16, codebook=FP4_CODEBOOK, unit=1 / 2),
}
"""A backend may lack these; its `Capabilities.weight_types` say."""

TYPES = BASIC_TYPES | EXTRA_TYPES


def dequantize(kind: str, rows: Bytes) -> NDArray[np.float32]:
    """`[rows, row_bytes]` to `[rows, columns]`."""
    if kind == "F32":
        return np.ascontiguousarray(rows).view(np.float32)
    if kind == "F16":
        return np.ascontiguousarray(rows).view(np.float16).astype(np.float32)
    if kind == "BF16":
        return np.left_shift(np.ascontiguousarray(rows).view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    if (unpack := TYPES[kind].unpack) and kind in ("Q1_0", "Q2_0"):  # which the gguf package lacks
        codes, factors, _ = unpack(rows.reshape(-1, TYPES[kind].block_bytes))
        scales = np.ascontiguousarray(factors[:, :2]).view(np.float16)
        return ((codes.astype(np.float32) - 1) * scales).astype(np.float32).reshape(len(rows), -1)
    import gguf  # slow to import, and a warm start reads only float vectors

    return np.asarray(
        gguf.dequantize(np.ascontiguousarray(rows), gguf.GGMLQuantizationType[kind]), np.float32
    )


def quantize(kind: str, values: NDArray[np.float32]) -> Bytes:
    """`[rows, columns]` to `[rows, row_bytes]`, rounded as llama.cpp rounds. Not for K and IQ types."""
    if kind == "Q8_0":
        return _round_q8_0(values)
    import gguf

    return np.ascontiguousarray(gguf.quantize(values, gguf.GGMLQuantizationType[kind])).view(np.uint8)


def _round_q8_0(values: NDArray[np.float32]) -> Bytes:
    """The gguf package's bytes, several times sooner: the first start from safetensors waits for this."""
    flat = np.ascontiguousarray(values, np.float32).reshape(-1)
    sizes = flat.view(np.int32) & 0x7FFFFFFF  # these are ordered as the floats are, and compared faster
    scales = np.maximum.reduceat(sizes, np.arange(0, len(flat), 32)).view(np.float32)[:, None] / 127
    scaled = np.repeat(np.divide(1, scales, out=np.zeros_like(scales), where=scales != 0), 32)
    scaled *= flat
    signs = np.bitwise_xor(sizes, flat.view(np.int32), out=sizes)
    signs |= 0x3EFFFFFF  # the float just below a half, so that halves round away from zero
    scaled += signs.view(np.float32)
    blocks = np.empty((len(scales), 34), np.uint8)
    blocks[:, :2] = scales.astype(np.float16).view(np.uint8)
    blocks[:, 2:] = scaled.astype(np.int8).view(np.uint8).reshape(-1, 32)
    return blocks.reshape(len(values), TYPES["Q8_0"].row_bytes(values.shape[-1]))
