"""Hands out a checkpoint's tensors by name and shape, and notices the ones that nobody asked for."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from forerun.contracts.errors import ModelError
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.disk import quoted
from forerun.weights.quant import TYPES
from forerun.weights.stored import StoredTensor

Listing = list[tuple[str, str, tuple[int, ...]]]
"""Each tensor's GGUF name, its transformers name, and its shape."""

_NEVER_ROUNDED = ("conv1d", "ffn_gate_inp", "tid2eid", "hc_", "compressor", "indexer.proj")


class Inventory:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._source = checkpoint.path
        self._left = dict(checkpoint.tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def take(self, name: str, *shape: int) -> StoredTensor:
        if name not in self._left:
            raise ModelError(f"{self._source}: tensor {name} is missing")
        tensor = self._left.pop(name)
        if tensor.shape != shape:
            raise ModelError(
                f"{self._source}: tensor {name} has shape {list(tensor.shape)}, "
                f"but the model's settings call for {list(shape)}"
            )
        return tensor

    def split(self, name: str, parts: dict[str, int], *columns: int) -> None:
        """Offer a fused tensor, if there is one, as its parts, given the rows in each."""
        if name not in self._left or not self._left.keys().isdisjoint(parts):
            return
        fused, start = self.take(name, sum(parts.values()), *columns), 0
        for part, rows in parts.items():
            self._left[part] = replace(select(fused, np.arange(start, start + rows)), name=part)
            start += rows

    def offer(self, name: str, tensor: StoredTensor) -> None:
        self._left[name] = tensor

    def stack(self, name: str, parts: Sequence[str], *shape: int) -> None:
        """Offer tensors of this shape as one."""
        tensors = [self.take(part, *shape) for part in parts]
        if odd := [tensor for tensor in tensors if tensor.kind != tensors[0].kind]:
            raise ModelError(
                f"{self._source}: tensor {odd[0].name} is {odd[0].kind}, but {parts[0]} is {tensors[0].kind}"
            )
        self._left[name] = StoredTensor.stacked(name, tensors)

    def as_row(self, name: str) -> None:
        """GGUF writers may drop the first axis of a matrix that has one row."""
        if (tensor := self._left.get(name)) and len(tensor.shape) == 1:
            self._left[name] = replace(tensor, shape=(1, *tensor.shape))

    def finish(self, *harmless: str) -> None:
        """Refuse what is left, except names with these endings: ignoring a weight changes the model."""
        if extra := [name for name in self._left if not name.endswith(harmless)]:
            more = f" (and {len(extra) - 1} more)" if len(extra) > 1 else ""
            raise ModelError(
                f"{self._source}: tensor {quoted(min(extra))}{more} has no place in the model that the "
                "settings describe; this variant is not supported"
            )


def select(tensor: StoredTensor, order: NDArray[np.integer]) -> StoredTensor:
    """`tensor[order]`, for a matrix or a vector."""
    if len(tensor.shape) == 1:
        return StoredTensor.from_floats(tensor.name, tensor.floats()[order])
    return tensor.take_rows(order)


def split_pairs(tensor: StoredTensor, head_dim: int) -> StoredTensor:
    """Move each head's even rows before its odd ones: RoPE pairs that were adjacent end half a head apart."""
    return select(tensor, np.arange(tensor.shape[0]).reshape(-1, head_dim // 2, 2).swapaxes(1, 2).ravel())


def rounded(tensor: StoredTensor, kind: str) -> StoredTensor:
    """Vectors stay as they are, as do matrices that steer, are quantized, or do not fill blocks."""
    delicate = TYPES[tensor.kind].unpack or any(word in tensor.name for word in _NEVER_ROUNDED)
    if len(tensor.shape) == 1 or delicate or tensor.columns % TYPES[kind].block:
        return tensor
    return tensor.quantized(kind)
