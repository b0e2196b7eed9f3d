"""Safetensors weights that come with scales, presented without loss as types that Forerun knows.

F8_E4M3, I8    a scale for the tensor, each row, or each block     F32; BF16 if the scales are powers of two
I8, U8         two E2M1 values a byte, with a scale for each 32    MXFP4
I32, I64, BOOL a table of experts or tokens, which has no scales   F32
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from forerun.contracts.errors import ModelError
from forerun.weights.disk import quoted
from forerun.weights.quant import TYPES, Bytes, dequantize, e4m3_sizes
from forerun.weights.stored import StoredTensor

FP8_BLOCK = 128

_INTEGERS = {"BOOL": "u1", "I32": "<i4", "I64": "<i8"}
_EXPONENTS = ("F8_E8M0", "U8")
_FLOATS = ("F32", "F16", "BF16")


def integers_as_floats(tensor: StoredTensor) -> StoredTensor:
    def read(start: int, stop: int) -> Bytes:
        return tensor.read(start, stop).view(_INTEGERS[tensor.kind]).astype(np.float32).view(np.uint8)

    return replace(tensor, kind="F32", read=read) if tensor.kind in _INTEGERS else tensor


def _scale_grid(weight: StoredTensor, scales: StoredTensor) -> tuple[int, int, int] | None:
    """The scales' counts along the stack of matrices, the rows and the columns."""
    stack = weight.shape[:-2]
    if math.prod(scales.shape) == 1:
        return 1, 1, 1
    if scales.shape[: len(stack)] != stack or len(scales.shape) > len(weight.shape):
        return None
    down, across, *_ = *scales.shape[len(stack) :], 1, 1
    return math.prod(stack), down, across


def _span(size: int, count: int, block: int) -> int:
    """The weights that share one of `count` scales along an axis. 0 if the scales do not fit."""
    return block if -(-size // block) == count else 0 if size % count else size // count


def _from_bytes(weight: StoredTensor, scales: StoredTensor, block: Sequence[int]) -> StoredTensor | None:
    if not (grid := _scale_grid(weight, scales)):
        return None
    (matrices, down, across), height = grid, weight.shape[-2]
    rows, columns = _span(height, down, block[0]), _span(weight.columns, across, block[1])
    integers = np.arange(256, dtype=np.uint8).view(np.int8).astype(np.float32)
    values = integers if weight.kind == "I8" else np.concatenate([e4m3_sizes(), -e4m3_sizes()])
    exact = scales.kind in _EXPONENTS  # a power of two keeps E4M3's four bits within BF16's eight

    def factors(first: int, last: int) -> NDArray[np.float32]:
        """Those rows of the grid. Where it has one column, the file may store it as one row."""
        by_row = scales.columns == across
        stored = scales.read(first, last + 1) if by_row else scales.read(0, scales.rows)
        floats = (
            (stored.astype(np.uint32) << 23).view(np.float32) if exact else dequantize(scales.kind, stored)
        )
        return floats if by_row else floats.reshape(-1, across)[first : last + 1]

    def read(start: int, stop: int) -> Bytes:
        matrix, row = np.divmod(np.arange(start, stop), height)
        places, found = matrix % matrices * down + row // rows, values[weight.read(start, stop)]
        if stop > start:
            by_row = factors(int(places[0]), int(places[-1]))[places - places[0]]
            found *= np.repeat(by_row, columns, axis=1)[:, : weight.columns]
        return ((found.view(np.uint32) >> 16).astype(np.uint16) if exact else found).view(np.uint8)

    origin = f"{weight.origin}|{scales.origin}|{rows} by {columns}"
    return (
        replace(weight, kind="BF16" if exact else "F32", origin=origin, read=read)
        if rows and columns
        else None
    )


def _from_fp4(weight: StoredTensor, scales: StoredTensor) -> StoredTensor:
    """A row of `weight` is one of the matrix, or one block of it."""
    each = 16 * scales.columns // weight.columns

    def read(start: int, stop: int) -> Bytes:
        """Here neighbours share a byte. In MXFP4, values 16 apart do."""
        pairs = weight.read(start * each, stop * each).reshape(stop - start, scales.columns, 16)
        low, high = pairs[..., :8], pairs[..., 8:]
        blocks = np.empty((stop - start, scales.columns, 17), np.uint8)
        blocks[..., 0] = scales.read(start, stop)
        blocks[..., 1::2], blocks[..., 2::2] = low & 15 | high << 4, low >> 4 | high & 240
        return blocks.reshape(stop - start, 17 * scales.columns)

    shape = *scales.shape[:-1], 32 * scales.columns
    return StoredTensor(weight.name, "MXFP4", shape, f"{weight.origin}|{scales.origin}", read)


def _scale_names(name: str) -> list[str]:
    module = name.removesuffix(".weight")
    names = [f"{name}_scale_inv", f"{name}_scale", f"{module}.scale", f"{module}.qscale_weight"]
    return [f"{name.removesuffix('_blocks')}_scales"] if name.endswith("_blocks") else names


def _joined(weight: StoredTensor, scales: StoredTensor, block: Sequence[int]) -> StoredTensor | None:
    if len(weight.shape) < 2 or scales.kind not in (*_EXPONENTS, *_FLOATS):
        return None
    if weight.kind == "F8_E4M3" or (weight.kind == "I8" and scales.kind in _FLOATS):
        return _from_bytes(weight, scales, block)
    shapes = (*scales.shape[:-1], 16 * scales.columns), (*scales.shape, 16)
    return _from_fp4(weight, scales) if scales.kind in _EXPONENTS and weight.shape in shapes else None


def with_scales_applied(
    tensors: Mapping[str, StoredTensor], folder: Path, block: Sequence[int] = (FP8_BLOCK, FP8_BLOCK)
) -> dict[str, StoredTensor]:
    """gpt-oss's `NAME_blocks` becomes `NAME.weight`, as `[experts, out, in]`."""
    joined = {name: integers_as_floats(tensor) for name, tensor in tensors.items()}
    for name, weight in tensors.items():
        beside = next((each for each in _scale_names(name) if each in joined), None)
        if not beside or weight.kind not in ("F8_E4M3", "I8", "U8"):
            continue
        if not (tensor := _joined(weight, tensors[beside], block)):
            raise ModelError(
                f"{folder}: tensor {quoted(beside)} has a type or shape that does not fit its weights"
            )
        del joined[beside], joined[name]
        own = f"{name.removesuffix('_blocks')}.weight" if name.endswith("_blocks") else name
        joined[own] = replace(tensor, name=own)
    for name, tensor in joined.items():
        if tensor.kind not in TYPES:
            raise ModelError(
                f"{folder}: tensor {quoted(name)} has type {tensor.kind}, but no scales go with it"
            )
    return joined
