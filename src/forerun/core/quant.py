"""GGUF's weight types, and one lossless description that covers all the quantized ones.

Every type here is `weight = scale * (code - zero) + minimum` over groups of 16 or 32 columns, where a
codebook may first replace the code. Backends repack `Blocks`, so they never see a type's own bit order.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

IQ4_CODEBOOK = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class Blocks(NamedTuple):
    """Unpacked blocks, one a row of each array."""

    codes: Bytes
    """`[blocks, block]`, each below `2 ** bits`."""
    factors: Bytes
    """`[blocks, 2 or 4]`: an F16 scale, then an F16 minimum if the type has minimums."""
    subscales: Bytes | None = None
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

    def row_bytes(self, columns: int) -> int:
        return columns // self.block * self.block_bytes


def _fields(packed: Bytes, bits: int, run: int) -> Bytes:
    """Split bytes into `bits`-wide fields: each `run` bytes give all their lowest fields, then the next."""
    runs = packed.reshape(len(packed), -1, 1, run)
    shifts = np.arange(0, 8, bits, dtype=np.uint8).reshape(-1, 1)
    return ((runs >> shifts) & np.uint8((1 << bits) - 1)).reshape(len(packed), -1)


def _q8_0(b: Bytes) -> Blocks:
    return Blocks(b[:, 2:] ^ np.uint8(128), b[:, :2])


def _q4(b: Bytes) -> Blocks:
    return Blocks(_fields(b[:, -16:], 4, 16), b[:, :-16])


def _q5(b: Bytes) -> Blocks:
    high = np.unpackbits(b[:, -20:-16], axis=1, bitorder="little")
    return Blocks(_fields(b[:, -16:], 4, 16) | high << 4, b[:, :-20])


def _q2_k(b: Bytes) -> Blocks:
    return Blocks(_fields(b[:, 16:80], 2, 32), b[:, 80:], _fields(b[:, :16], 4, 16))


def _q3_k(b: Bytes) -> Blocks:
    codes = _fields(b[:, 32:96], 2, 32) | _fields(b[:, :32], 1, 32) << 2
    return Blocks(codes, b[:, 108:], _fields(b[:, 96:104], 4, 8) | _fields(b[:, 104:108], 2, 4) << 4)


def _six_bit_subscales(b: Bytes) -> Bytes:
    """Q4_K's and Q5_K's twelve bytes, as eight scales and eight minimums."""
    scales, minimums, rest = b[:, :4], b[:, 4:8], b[:, 8:]
    parts = [scales & 63, rest & 15 | scales >> 6 << 4, minimums & 63, rest >> 4 | minimums >> 6 << 4]
    return np.concatenate(parts, axis=1, dtype=np.uint8)


def _q4_k(b: Bytes) -> Blocks:
    return Blocks(_fields(b[:, 16:], 4, 32), b[:, :4], _six_bit_subscales(b[:, 4:16]))


def _q5_k(b: Bytes) -> Blocks:
    codes = _fields(b[:, 48:], 4, 32) | _fields(b[:, 16:48], 1, 32) << 4
    return Blocks(codes, b[:, :4], _six_bit_subscales(b[:, 4:16]))


def _q6_k(b: Bytes) -> Blocks:
    codes = _fields(b[:, :128], 4, 64) | _fields(b[:, 128:192], 2, 32) << 4
    return Blocks(codes, b[:, 208:], b[:, 192:208] ^ np.uint8(128))


def _iq4_xs(b: Bytes) -> Blocks:
    return Blocks(
        _fields(b[:, 8:], 4, 16), b[:, :2], _fields(b[:, 4:8], 4, 1) | _fields(b[:, 2:4], 2, 1) << 4
    )


TYPES: dict[str, WeightType] = {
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


def dequantize(kind: str, rows: Bytes) -> NDArray[np.float32]:
    """`[rows, row_bytes]` to `[rows, columns]`."""
    if kind == "F32":
        return np.ascontiguousarray(rows).view(np.float32)
    if kind == "F16":
        return np.ascontiguousarray(rows).view(np.float16).astype(np.float32)
    if kind == "BF16":
        return (np.ascontiguousarray(rows).view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    import gguf  # slow to import, and a warm start reads only float vectors

    return np.asarray(
        gguf.dequantize(np.ascontiguousarray(rows), gguf.GGMLQuantizationType[kind]), np.float32
    )


def quantize(kind: str, values: NDArray[np.float32]) -> Bytes:
    """`[rows, columns]` to `[rows, row_bytes]`, rounded as llama.cpp rounds. Not for K and IQ types."""
    import gguf

    return np.ascontiguousarray(gguf.quantize(values, gguf.GGMLQuantizationType[kind])).view(np.uint8)
