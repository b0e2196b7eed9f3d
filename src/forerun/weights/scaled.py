"""The stored types that only DeepSeek-V4 has, presented without loss as types that Forerun knows.

I32, I64          a table of experts                                       F32
F8_E4M3           with `NAME.scale` for each block of 128 by 128           BF16, or F32 if the scales are
I8, U8            two E2M1 values a byte, with `NAME.scale` for each 32    MXFP4
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from forerun.contracts.errors import ModelError
from forerun.weights.disk import quoted
from forerun.weights.quant import TYPES, Bytes, e4m3_sizes
from forerun.weights.stored import StoredTensor

FP8_BLOCK = 128

_INTEGERS = {"I32": "<i4", "I64": "<i8"}
_EXPONENTS = ("F8_E8M0", "U8")


def integers_as_floats(tensor: StoredTensor) -> StoredTensor:
    def read(start: int, stop: int) -> Bytes:
        return tensor.read(start, stop).view(_INTEGERS[tensor.kind]).astype(np.float32).view(np.uint8)

    return replace(tensor, kind="F32", read=read) if tensor.kind in _INTEGERS else tensor


def _from_fp8(weight: StoredTensor, scales: StoredTensor) -> StoredTensor:
    values = np.concatenate([e4m3_sizes(), -e4m3_sizes()])
    exact = scales.kind in _EXPONENTS  # a power of two keeps E4M3's four bits within BF16's eight

    def read(start: int, stop: int) -> Bytes:
        stored = scales.read(start // FP8_BLOCK, -(-stop // FP8_BLOCK))
        factors: NDArray[np.float32] = (stored.astype(np.uint32) << 23 if exact else stored).view(np.float32)
        by_row = factors[np.arange(start, stop) // FP8_BLOCK - start // FP8_BLOCK]
        rows = values[weight.read(start, stop)] * np.repeat(by_row, FP8_BLOCK, axis=1)[:, : weight.columns]
        return ((rows.view(np.uint32) >> 16).astype(np.uint16) if exact else rows).view(np.uint8)

    return replace(
        weight, kind="BF16" if exact else "F32", origin=f"{weight.origin}|{scales.origin}", read=read
    )


def _from_fp4(weight: StoredTensor, scales: StoredTensor) -> StoredTensor:
    def read(start: int, stop: int) -> Bytes:
        """Here neighbours share a byte. In MXFP4, values 16 apart do."""
        pairs = weight.read(start, stop).reshape(stop - start, scales.columns, 16)
        low, high = pairs[..., :8], pairs[..., 8:]
        blocks = np.empty((stop - start, scales.columns, 17), np.uint8)
        blocks[..., 0] = scales.read(start, stop)
        blocks[..., 1::2], blocks[..., 2::2] = low & 15 | high << 4, low >> 4 | high & 240
        return blocks.reshape(stop - start, 17 * scales.columns)

    shape = weight.rows, 2 * weight.columns
    return StoredTensor(weight.name, "MXFP4", shape, f"{weight.origin}|{scales.origin}", read)


def with_scales_applied(tensors: Mapping[str, StoredTensor], folder: Path) -> dict[str, StoredTensor]:
    joined = {name: integers_as_floats(tensor) for name, tensor in tensors.items()}
    for name, weight in tensors.items():
        scales = tensors.get(beside := name.removesuffix(".weight") + ".scale")
        if not scales or not name.endswith(".weight") or len(weight.shape) != 2:
            continue
        blocks = tuple(-(-size // FP8_BLOCK) for size in weight.shape)
        groups = weight.rows, weight.columns / 16
        if weight.kind == "F8_E4M3" and scales.kind in (*_EXPONENTS, "F32") and scales.shape == blocks:
            joined[name] = _from_fp8(weight, scales)
        elif weight.kind in ("I8", "U8") and scales.kind in _EXPONENTS and scales.shape == groups:
            joined[name] = _from_fp4(weight, scales)
        else:
            raise ModelError(
                f"{folder}: tensor {quoted(beside)} has a type or shape that does not fit its weights"
            )
        del joined[beside]
    for name, tensor in joined.items():
        if tensor.kind not in TYPES:
            raise ModelError(
                f"{folder}: tensor {quoted(name)} has type {tensor.kind}, but no scales go with it"
            )
    return joined
