"""Weights in the layouts that MLX multiplies. None is rounded: what does not map directly is widened.

MLX's affine layout is `scale * code + bias` over groups of 32 columns, with each row's codes in one
little-endian stream of bits. Scales and biases are F32, which holds the product of GGUF's two levels exactly.
A codebook's values become the codes. A group of 16 is padded to 32, and its padding meets zeros in the input.
"""

from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from forerun.backends.metal.arrays import Host, gather, settled, split_rows
from forerun.weights.quant import TYPES, Blocks, WeightType
from forerun.weights.stored import StoredTensor

GROUP = 32
CODE_BITS = (2, 3, 4, 5, 6, 8)
"""The widths that MLX has kernels for."""


def _code_bits(layout: WeightType) -> int:
    book = layout.codebook
    needed = (max(book) - min(book)).bit_length() if book else layout.bits
    return next(bits for bits in CODE_BITS if bits >= needed)


def _packed(codes: Host, bits: int) -> Host:
    """Eight codes are read as one word, whose gaps close between bytes, then pairs, then halves."""
    if bits < 8:
        words = np.ascontiguousarray(codes, np.uint8).reshape(-1).view("<u8")
        for run, mask in (1, 0x00FF00FF00FF00FF), (2, 0x0000FFFF0000FFFF), (4, 0x00000000FFFFFFFF):
            low = words & np.uint64(mask)
            words = low | (words ^ low) >> np.uint64(run * (8 - bits))
        codes = words.view(np.uint8).reshape(-1, 8)[:, :bits]
    return np.ascontiguousarray(codes, np.uint8).reshape(-1).view("<u4")


def _affine(layout: WeightType, blocks: Blocks) -> tuple[Host, Host, Host]:
    """Packed codes, and each group's scale and bias."""
    factors = np.ascontiguousarray(blocks.factors).view(np.float16).astype(np.float32)
    if blocks.subscales is None:
        scales, minimums = (factors[:, :1], factors[:, 1:]) if layout.minimums else (factors, 0)
    else:
        steps, groups = blocks.subscales.astype(np.float32), layout.block // layout.group
        scales = factors[:, :1] * (steps[:, :groups] - layout.subzero)
        minimums = -factors[:, 1:] * steps[:, groups:] if layout.minimums else 0
    scales, codes, zero = scales * layout.unit, blocks.codes, layout.zero
    if layout.codebook:
        zero = -min(layout.codebook)
        codes = (np.array(layout.codebook) + zero).astype(np.uint8)[codes]
    if layout.group < GROUP:
        codes = np.pad(codes.reshape(-1, layout.group), ((0, 0), (0, GROUP - layout.group)))
    return _packed(codes, _code_bits(layout)), scales, minimums - scales * zero


class Dense:
    """Float weights, as F32: MLX would otherwise convert them to the activations' type at every product."""

    def __init__(self, stored: StoredTensor) -> None:
        self.stored, self.nbytes = stored, 4 * stored.rows * stored.columns

    def load(self) -> None:
        self._values = settled(self.stored.floats().reshape(self.stored.rows, self.stored.columns))

    def rows(self, ids: mx.array) -> mx.array:
        return gather(self._values, ids)

    def times(self, x: mx.array) -> mx.array:
        return x @ self._values.T

    def chosen_times(self, x: mx.array, experts: mx.array) -> mx.array:
        """`x` is `[rows, used or 1, 1, in]`, and `experts` is `[rows, used]`."""
        return mx.gather_mm(x, self._values.reshape(self.stored.shape).swapaxes(1, 2), rhs_indices=experts)


class Quantized:
    """As `Dense`, through MLX's quantized products. MXFP4 is a layout of MLX's own, with no biases."""

    def __init__(self, stored: StoredTensor) -> None:
        self.stored, self._layout = stored, TYPES[stored.kind]
        native = stored.kind == "MXFP4"
        bits, groups = 4 if native else _code_bits(self._layout), stored.columns // self._layout.group
        self._how: dict[str, Any] = {
            "group_size": GROUP,
            "bits": bits,
            "mode": "mxfp4" if native else "affine",
        }
        factors = [np.dtype(np.uint8)] if native else [np.dtype(np.float32)] * 2
        self._fields = [(groups * bits, np.dtype(np.uint32)), *((groups, dtype) for dtype in factors)]
        """The width and type of the codes, the scales and the biases."""
        self.nbytes = stored.rows * sum(width * dtype.itemsize for width, dtype in self._fields)

    def load(self) -> None:
        stored, layout = self.stored, self._layout
        assert layout.unpack
        fields = [np.empty((stored.rows, width), dtype) for width, dtype in self._fields]
        for start, stop in stored.chunks():
            blocks = layout.unpack(stored.read(start, stop).reshape(-1, layout.block_bytes))
            native = self._how["mode"] == "mxfp4"
            pieces = (_packed(blocks.codes, 4), blocks.factors) if native else _affine(layout, blocks)
            for field, piece in zip(fields, pieces, strict=True):
                field[start:stop] = piece.reshape(stop - start, -1)
        self._arrays: list[Any] = [*map(settled, fields)]

    def rows(self, ids: mx.array) -> mx.array:
        fields: list[Any] = [gather(array, ids) for array in self._arrays]
        groups = split_rows(mx.dequantize(*fields, **self._how).astype(mx.float32), GROUP)
        return groups[..., : self._layout.group].flatten(1)

    def times(self, x: mx.array) -> mx.array:
        return mx.quantized_matmul(self._padded(x), *self._arrays, **self._how)

    def chosen_times(self, x: mx.array, experts: mx.array) -> mx.array:
        codes, scales, *biases = (array.reshape(*self.stored.shape[:2], -1) for array in self._arrays)
        bias = biases[0] if biases else None
        return mx.gather_qmm(self._padded(x), codes, scales, bias, rhs_indices=experts, **self._how)

    def _padded(self, x: mx.array) -> mx.array:
        if self._layout.group == GROUP:
            return x
        groups = x.reshape(-1, self._layout.group)
        return mx.pad(groups, [(0, 0), (0, GROUP - self._layout.group)]).reshape(*x.shape[:-1], -1)


Part = Dense | Quantized


def part_for(stored: StoredTensor) -> Part:
    return Quantized(stored) if TYPES[stored.kind].unpack else Dense(stored)


class Bank(NamedTuple):
    gate: Part
    up: Part
    down: Part
