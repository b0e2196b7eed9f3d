"""Hands out a checkpoint's tensors by name and shape, and notices the ones that nobody asked for."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from forerun.contracts.errors import ModelError
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.disk import quoted
from forerun.weights.quant import TYPES
from forerun.weights.stored import StoredTensor

_NUMBER = re.compile(r"(?<=\.)[0-9]+(?=\.)")
_NEVER_ROUNDED = ("conv1d", "ffn_gate_inp", "tid2eid", "hc_", "compressor", "indexer.proj")


class Inventory:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._source = checkpoint.path
        self._all, self._left = checkpoint.tensors, dict(checkpoint.tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def take(self, name: str, *shape: int) -> StoredTensor:
        if name not in self._left:
            raise ModelError(f"{self._source}: tensor {self._spelled(name)} is missing")
        tensor = self._left.pop(name)
        if tensor.shape != shape:
            raise ModelError(
                f"{self._source}: tensor {tensor.name} has shape {list(tensor.shape)}, "
                f"but the model's settings call for {list(shape)}"
            )
        return tensor

    def _spelled(self, name: str) -> str:
        """As the file would have it, going by the same tensor of another layer or expert."""
        numbers, parts = iter(_NUMBER.findall(name)), _NUMBER.split(name)
        alike = next((tensor for other, tensor in self._all.items() if _NUMBER.split(other) == parts), None)
        return _NUMBER.sub(lambda found: next(numbers, found[0]), alike.name) if alike else name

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

    def reshape(self, name: str, stored: tuple[int, ...], shape: tuple[int, ...]) -> None:
        """Offer a tensor in another shape, if it has the `stored` one. Formats differ in axes of length 1."""
        if (tensor := self._left.get(name)) and tensor.shape == stored:
            self._left[name] = replace(tensor, shape=shape)

    def finish(self, *harmless: str) -> None:
        """Refuse what is left, except names with these endings: ignoring a weight changes the model."""
        if extra := [tensor.name for name, tensor in self._left.items() if not name.endswith(harmless)]:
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


def round_weights(weights: dict[str, StoredTensor], tied: bool, quant: str | None) -> dict[str, StoredTensor]:
    if quant is None:
        return weights
    # The head's errors reach the logits directly, so it keeps eight bits whatever the rest has.
    head, kind = "token_embd.weight" if tied else "output.weight", quant.upper()
    return {name: rounded(tensor, "Q8_0" if name == head else kind) for name, tensor in weights.items()}
