"""Integer weights that are packed into 32-bit words: AWQ, GPTQ, and compressed-tensors' `pack-quantized`.

Each is `scale * (code - zero)` over groups of columns, and `code - zero` is a small signed number. Where a
group is whole blocks of 32 and its scale has 16 bits, it is exactly Q4_0, Q5_0 or Q8_0. Others become F32.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from forerun.contracts.errors import ModelError
from forerun.weights.disk import quoted
from forerun.weights.quant import TYPES, Bytes, dequantize
from forerun.weights.stored import StoredTensor

Words: TypeAlias = NDArray[np.uint32]

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
"""The field of its word in which each of eight neighbouring rows lies."""

_NAMES = {
    "awq": ("qweight", "scales", "qzeros", "g_idx"),
    "gptq": ("qweight", "scales", "qzeros", "g_idx"),
    "compressed-tensors": ("weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx"),
}


@dataclass(frozen=True)
class Packing:
    method: Literal["awq", "gptq", "compressed-tensors"]
    bits: int
    symmetric: bool
    reordered: bool = False
    """Whether a group's columns may be scattered, as with GPTQ's `desc_act`."""
    zeros_less_one: bool = False
    """As GPTQ's first format stores them."""

    def fields(self, words: Words) -> Bytes:
        """Unpack along the last axis."""
        octets = np.ascontiguousarray(words).view(np.uint8)[..., None]
        fields = octets >> np.arange(0, 8, self.bits, dtype=np.uint8) & np.uint8((1 << self.bits) - 1)
        by_word = fields.reshape(*words.shape, 32 // self.bits)
        ordered = by_word[..., _AWQ_ORDER] if self.method == "awq" else by_word
        return np.asarray(ordered.reshape(*words.shape[:-1], -1), np.uint8)


@lru_cache(maxsize=2)
def _whole(tensor: StoredTensor) -> Words:
    """AWQ and GPTQ store a matrix transposed, so that any of its rows need all of it."""
    return tensor.read(0, tensor.rows).view(np.uint32)


@dataclass(frozen=True)
class _Matrix:
    packing: Packing
    words: StoredTensor
    scales: StoredTensor
    zeros: StoredTensor | None
    groups: StoredTensor | None
    """Each column's group."""

    @property
    def transposed(self) -> bool:
        return self.packing.method != "compressed-tensors"

    @property
    def shape(self) -> tuple[int, int]:
        each, down, across = 32 // self.packing.bits, self.words.rows, self.words.columns
        shapes = {"awq": (across * each, down), "gptq": (across, down * each)}
        return shapes.get(self.packing.method, (down, across * each))

    @property
    def group_count(self) -> int:
        return self.scales.rows if self.transposed else self.scales.columns

    def is_consistent(self) -> bool:
        (rows, columns), count, turn = self.shape, self.group_count, -1 if self.transposed else 1
        zeros = (-(-rows * self.packing.bits // 32), count)[::turn]
        return (
            (self.words.kind, len(self.words.shape)) == ("I32", 2)
            and self.scales.kind in ("F16", "BF16", "F32")
            and self.scales.shape == (rows, count)[::turn]
            and (
                (self.zeros.kind, self.zeros.shape) == ("I32", zeros)
                if self.zeros
                else self.packing.symmetric
            )
            and (
                (self.groups.kind, self.groups.shape) == ("I32", (columns,))
                if self.groups
                else not columns % count
            )
        )

    @property
    def kind(self) -> str:
        scattered = self.groups and (self.packing.reordered or not self.transposed)
        if scattered or self.shape[1] % (32 * self.group_count) or self.scales.kind == "F32":
            return "F32"
        needed = self.packing.bits + (not self.packing.symmetric)
        return next((kind for kind in ("Q4_0", "Q5_0", "Q8_0") if TYPES[kind].bits >= needed), "F32")

    def _codes(self, start: int, stop: int) -> Bytes:
        fields = self.packing.fields
        if not self.transposed:
            return fields(self.words.read(start, stop).view(np.uint32))
        words, first = _whole(self.words), start // 8
        if stop == self.shape[0]:
            _whole.cache_clear()
        if self.packing.method == "gptq":
            return fields(words[:, start:stop].T)
        return fields(words[:, first : -(-stop // 8)]).T[start - 8 * first : stop - 8 * first]

    def _zeros(self, start: int, stop: int) -> Bytes:
        bits = self.packing.bits
        if not self.zeros:
            return np.full((stop - start, self.group_count), 1 << bits - 1, np.uint8)
        words = self.zeros.read(0, self.zeros.rows).view(np.uint32)
        if self.packing.zeros_less_one:
            words = words + np.uint32(0xFFFFFFFF // ((1 << bits) - 1))
        return self.packing.fields(words if self.transposed else words.T).T[start:stop]

    def read(self, start: int, stop: int, error: Callable[[str], ModelError]) -> Bytes:
        kind, columns = self.kind, self.shape[1]
        if start == stop:
            return np.empty((0, TYPES[kind].row_bytes(columns)), np.uint8)
        in_order = np.arange(columns) * self.group_count // columns
        groups = self.groups.read(0, 1).view(np.int32)[0] if self.groups else in_order
        if not np.array_equal(groups, groups.clip(0, self.group_count - 1) if kind == "F32" else in_order):
            raise error("has groups that are not as quantization_config says")
        stored = self.scales.read(0, self.scales.rows) if self.transposed else self.scales.read(start, stop)
        scales = dequantize(self.scales.kind, stored)
        scales = scales.T[start:stop] if self.transposed else scales
        values = self._codes(start, stop).astype(np.int16) - self._zeros(start, stop)[:, groups]
        if kind == "F32":
            return np.ascontiguousarray(values * scales[:, groups], np.float32).view(np.uint8)
        if values.min() < -TYPES[kind].zero or values.max() >= TYPES[kind].zero:
            raise error("has zero points, though quantization_config says that it is symmetric")
        return _blocks(kind, values, scales[:, groups[::32]])


def _blocks(kind: str, values: NDArray[np.int16], scales: NDArray[np.float32]) -> Bytes:
    """In GGUF's layout, from signed values and a scale for each 32."""
    signed = values.reshape(len(values), -1, 32)
    parts = [np.ascontiguousarray(scales[..., None], np.float16).view(np.uint8)]
    codes = (signed if kind == "Q8_0" else signed + TYPES[kind].zero).astype(np.uint8)
    if kind == "Q5_0":
        parts.append(np.packbits(codes >> 4, axis=-1, bitorder="little"))
    parts.append(codes if kind == "Q8_0" else codes[..., :16] & np.uint8(15) | codes[..., 16:] << np.uint8(4))
    return np.ascontiguousarray(np.concatenate(parts, axis=-1).reshape(len(values), -1))


def _tensor(name: str, matrix: _Matrix, folder: Path) -> StoredTensor:
    def error(cause: str) -> ModelError:
        return ModelError(f"{folder}: tensor {quoted(matrix.words.name)} {cause}")

    if not matrix.is_consistent():
        raise error("does not fit its scales, its zero points or quantization_config")
    parts = matrix.words, matrix.scales, matrix.zeros, matrix.groups
    origin = "|".join([*(part.origin for part in parts if part), repr(matrix.packing)])
    return StoredTensor(
        name, matrix.kind, matrix.shape, origin, lambda start, stop: matrix.read(start, stop, error)
    )


def unpacked(tensors: Mapping[str, StoredTensor], packing: Packing, folder: Path) -> dict[str, StoredTensor]:
    """Each module's packed tensors, as its `weight`."""
    left, suffixes = dict(tensors), _NAMES[packing.method]
    for module in [name.rpartition(".")[0] for name in tensors if name.endswith(f".{suffixes[0]}")]:
        words, scales, zeros, groups = (left.pop(f"{module}.{suffix}", None) for suffix in suffixes)
        if not words or not scales:
            raise ModelError(f"{folder}: tensor {quoted(f'{module}.{suffixes[1]}')} is missing")
        left.pop(f"{module}.weight_shape", None)
        left[f"{module}.weight"] = _tensor(
            f"{module}.weight", _Matrix(packing, words, scales, zeros, groups), folder
        )
        bias = left.get(f"{module}.bias")
        if packing.method == "gptq" and bias and bias.kind in TYPES and not bias.floats().any():
            del left[bias.name]  # AutoGPTQ gives every matrix one
    return left
