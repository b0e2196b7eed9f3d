"""How a layer names its tensors, and declares them on a backend."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from forerun.contracts.backend import Backend
from forerun.contracts.batch import Matrix, Tensor
from forerun.contracts.errors import ModelError
from forerun.contracts.ops import Ops
from forerun.weights.stored import StoredTensor

Weights: TypeAlias = Mapping[str, StoredTensor]
"""By GGUF's names."""


class Entry(NamedTuple):
    name: str
    """GGUF's."""
    folder_name: str
    """In a safetensors folder."""
    shape: tuple[int, ...]


Listing: TypeAlias = list[Entry]


def modules(listed: Iterable[tuple[str, str, tuple[int, ...]]], biased: Collection[str] = ()) -> Listing:
    """Each module's `.weight`, and its `.bias` if its GGUF name is among the `biased`."""
    listing = []
    for name, folder_name, shape in listed:
        listing.append(Entry(f"{name}.weight", f"{folder_name}.weight", shape))
        if name in biased:
            listing.append(Entry(f"{name}.bias", f"{folder_name}.bias", shape[:1]))
    return listing


def prefixed(listing: Listing, prefix: str, folder_prefix: str) -> Listing:
    return [Entry(prefix + name, folder_prefix + folder_name, shape) for name, folder_name, shape in listing]


class Scope(NamedTuple):
    """Declares the weights whose names start with `prefix`."""

    backend: Backend
    weights: Weights
    prefix: str = ""

    def under(self, prefix: str) -> "Scope":
        return self._replace(prefix=self.prefix + prefix)

    def has(self, name: str, suffix: str = ".weight") -> bool:
        return self.prefix + name + suffix in self.weights

    def stored(self, name: str, suffix: str = ".weight") -> StoredTensor:
        return self.weights[self.prefix + name + suffix]

    def matrix(self, *names: str) -> Matrix:
        return self.backend.matrix(*map(self._unscaled, names))

    def matrices(self, name: str, count: int) -> list[Matrix]:
        """A tensor's rows, as so many equal matrices."""
        return [*map(self.backend.matrix, self._unscaled(name).cut(count))]

    def _unscaled(self, name: str) -> StoredTensor:
        """Only `Projections` and experts apply a scale, so elsewhere one must not pass unnoticed."""
        if self.has(name, ".scale"):
            raise ModelError(f"tensor {self.prefix}{name}.scale is not supported in this model")
        return self.stored(name)

    def constant(self, name: str, suffix: str = ".weight") -> Tensor:
        return self.backend.constant(self.stored(name, suffix).floats())

    def bias(self, name: str) -> Tensor | None:
        return self.constant(name, ".bias") if self.has(name, ".bias") else None

    def scale(self, name: str) -> Tensor | None:
        """The factor on all of a matrix, as NVFP4 has, for each of its outputs."""
        if not self.has(name, ".scale"):
            return None
        return self.filled(self.stored(name).rows, self.stored(name, ".scale").floats().item())

    def indices(self, values: NDArray[np.integer]) -> Tensor:
        return self.backend.constant(values.astype(np.int32).ravel())

    def filled(self, width: int, value: float) -> Tensor:
        return self.backend.constant(np.full(width, value, np.float32))


class Projections:
    """Linear maps of one input, fused into one matrix, with whatever scales and biases they have."""

    def __init__(self, own: Scope, *names: str) -> None:
        self.matrix = own.backend.matrix(*map(own.stored, names))
        self.scales, self.biases = [*map(own.scale, names)], [*map(own.bias, names)]

    def __call__(self, ops: Ops, x: Tensor) -> list[Tensor]:
        parts = zip(ops.linears(x, self.matrix), self.scales, self.biases, strict=True)
        return [affine(ops, *part) for part in parts]


def affine(ops: Ops, x: Tensor, scale: Tensor | None, bias: Tensor | None = None) -> Tensor:
    x = x if scale is None else ops.multiply(x, scale)
    return x if bias is None else ops.add(x, bias)


class Norm:
    """An RMS norm, over the row or over each head."""

    def __init__(self, own: Scope, name: str, eps: float) -> None:
        self.weight, self.eps = own.constant(name), eps

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, self.eps)
