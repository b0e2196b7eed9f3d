"""The part of a `Backend` on which a family declares its weights.

A CPU holds them all as float32. A GPU loads them as its inference backend does, and unpacks them from there.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun.contracts.backend import Capabilities
from forerun.contracts.progress import Progress
from forerun.train import layers
from forerun.weights.quant import TYPES
from forerun.weights.stored import StoredTensor

FP8_SIDE = 2048  # a matrix with a shorter side does not repay the rounding of its inputs


class Matrix:
    """`[out, in]` weights that share an input. Experts are `copies` of one shape."""

    def __init__(self, parts: Sequence[StoredTensor], copies: int = 1) -> None:
        self.parts, self.copies = parts, copies
        self.sizes = [part.rows // copies for part in parts]
        self.starts = [0, *accumulate(self.sizes[:-1])]
        """The output at which each part starts. A GPU leaves gaps between them."""
        self.is_table = False
        """Its rows are looked up, so it is always unpacked."""
        self.gives_logits = False
        """Its products are float32, since bfloat16 would tie the likeliest tokens."""
        self.dense: Tensor | None = None
        self.packed: Any = None
        self.fp8: tuple[Tensor, Tensor] | None = None
        """In place of the others, as `to_fp8` gives it."""

    @classmethod
    def of_logits(cls, weight: Tensor) -> Self:
        matrix = cls(())
        matrix.sizes, matrix.dense, matrix.gives_logits = [len(weight)], weight, True
        return matrix

    def weight(self) -> Tensor:
        """`[outputs, in]`; or, of experts, `[experts, outputs, in]`."""
        weight: Tensor = self.packed.unpack() if self.dense is None else self.dense
        return weight

    def split(self, products: Tensor) -> list[Tensor]:
        return [
            products[:, start : start + size] for start, size in zip(self.starts, self.sizes, strict=True)
        ]


class Bank(NamedTuple):
    inputs: Matrix
    """The gates, and the ups."""
    down: Matrix


class TorchBackend:
    name = "training"
    capabilities = Capabilities(weight_types=frozenset(TYPES))

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._matrices: list[Matrix] = []
        self._experts: list[Matrix] = []

    def matrix(self, *parts: StoredTensor) -> Matrix:
        self._matrices.append(Matrix(parts))
        return self._matrices[-1]

    def table(self, tensor: StoredTensor) -> Matrix:
        matrix = self.matrix(tensor)
        matrix.is_table = True
        return matrix

    def bank(self, gate: StoredTensor, up: StoredTensor, down: StoredTensor) -> Bank:
        bank = Bank(Matrix((gate, up), gate.shape[0]), Matrix((down,), gate.shape[0]))
        self._experts += bank
        return bank

    def constant(self, values: NDArray[np.float32] | NDArray[np.int32]) -> Tensor:
        return torch.tensor(np.ascontiguousarray(values), device=self._device)

    def load(self, quantized: bool, fp8: bool, progress: Progress | None) -> None:
        if layers.uses_kernels(self._device):
            self._load_on_gpu(quantized, fp8, progress)
            return
        everything = self._matrices + self._experts
        for done, matrix in enumerate(everything, 1):
            parts = [part.floats().reshape(matrix.copies, -1, part.columns) for part in matrix.parts]
            values = torch.from_numpy(np.concatenate(parts, 1))
            matrix.dense = values if done > len(self._matrices) else values[0]
            if progress:
                progress("Loading weights", done, len(everything))

    def _load_on_gpu(self, quantized: bool, fp8: bool, progress: Progress | None) -> None:
        from forerun.train.kernels.packed import load_packed

        unpacked = [matrix for matrix in self._matrices if matrix.is_table or not quantized]
        kept = [matrix for matrix in self._matrices if quantized and not matrix.is_table] + self._experts
        for group in unpacked, kept:  # each is one block of memory, and the first is freed
            loaded = load_packed([(matrix.parts, matrix.copies) for matrix in group], progress)
            for matrix in group:
                packed = loaded.pop(0)
                matrix.starts = packed.starts
                matrix.dense, matrix.packed = (packed.unpack(), None) if group is unpacked else (None, packed)
                del packed
                if fp8 and matrix.dense is not None and not matrix.is_table and _suits_fp8(matrix.dense):
                    matrix.fp8, matrix.dense = layers.to_fp8(matrix.dense), None
            torch.cuda.empty_cache()


def _suits_fp8(weight: Tensor) -> bool:
    return all(side >= FP8_SIDE and side % 16 == 0 for side in weight.shape)
