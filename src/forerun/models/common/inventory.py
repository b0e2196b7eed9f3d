"""Hands out a checkpoint's tensors by name and shape, and notices the ones that nobody asked for."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from forerun.contracts.errors import ModelError
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.disk import quoted
from forerun.weights.quant import TYPES, Bytes, dequantize
from forerun.weights.stored import StoredTensor

_NUMBER = re.compile(r"(?<=\.)[0-9]+(?=\.)")
_NEVER_ROUNDED = (".bias", "conv1d", "ffn_gate_inp", "tid2eid", "hc_", "compressor", "indexer.proj")


class Inventory:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._source, self.gguf = checkpoint.path, checkpoint.format == "gguf"
        self._all, self._left = checkpoint.tensors, dict(checkpoint.tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def __iter__(self) -> Iterator[str]:
        return iter([*self._left])

    def pop(self, name: str) -> StoredTensor:
        """Whatever its shape."""
        return self._left.pop(name)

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
        if name not in self._left or not self._left.keys().isdisjoint(parts.keys() - {name}):
            return
        rows = np.split(np.arange(sum(parts.values())), np.cumsum([*parts.values()])[:-1])
        self.divide(name, dict(zip(parts, rows, strict=True)), sum(parts.values()), *columns)

    def divide(self, name: str, parts: Mapping[str, NDArray[np.integer]], *shape: int) -> None:
        """Offer a tensor of this shape, if there is one, as parts that have these rows and its scale."""
        if name not in self._left:
            return
        whole, scale = self.take(name, *shape), self._left.pop(scale_name(name), None)
        self._left.pop(scale_name(name, "input_scale"), None)
        for part, rows in parts.items():
            self._left[part] = replace(
                select(whole, rows.ravel()), name=part, shape=(*rows.shape, *shape[1:][-1:])
            )
            if scale:
                self._left[scale_name(part)] = scale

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

    def finish(self, *harmless: str, unread: tuple[str, ...] = ()) -> None:
        """Refuse what is left, but for `harmless` endings and `unread` beginnings. Others matter."""
        left = self._left.items()
        if extra := [
            each.name for name, each in left if not name.endswith(harmless) and not name.startswith(unread)
        ]:
            more = f" (and {len(extra) - 1} more)" if len(extra) > 1 else ""
            raise ModelError(
                f"{self._source}: tensor {quoted(min(extra))}{more} has no place in the model that the "
                "settings describe; this variant is not supported"
            )


def scale_name(name: str, kind: str = "scale") -> str:
    """Of the factor that a GGUF may hold beside a tensor."""
    return f"{name.removesuffix('.weight')}.{kind}"


def transposed(stack: StoredTensor) -> StoredTensor:
    """With its last two axes swapped. Blocks cannot turn, so a quantized one becomes F32."""
    count, rows, columns = stack.shape
    kind = "F32" if TYPES[stack.kind].unpack else stack.kind

    @lru_cache(maxsize=1)
    def matrix(number: int) -> Bytes:
        stored = stack.read(number * rows, (number + 1) * rows)
        values = stored if kind == stack.kind else dequantize(stack.kind, stored)
        turned = np.ascontiguousarray(values).view(f"u{TYPES[kind].row_bytes(1)}").T
        return np.ascontiguousarray(turned).view(np.uint8)

    def read(start: int, stop: int) -> Bytes:
        spanned = range(start // columns, -(-stop // columns))
        pieces = [matrix(n)[max(start - n * columns, 0) : stop - n * columns] for n in spanned]
        if stop == count * columns:
            matrix.cache_clear()
        return np.concatenate([np.empty((0, TYPES[kind].row_bytes(rows)), np.uint8), *pieces])

    return StoredTensor(stack.name, kind, (count, columns, rows), f"{stack.origin}|transposed", read)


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
