"""What a synthetic file holds."""

import math
from typing import Any, NamedTuple

import numpy as np

from forerun.weights import quant

MARKOV_RANK = 256


class Matrix(NamedTuple):
    kind: str
    shape: tuple[int, ...]
    gain: float = 1
    """About the length of a row."""

    @property
    def nbytes(self) -> int:
        return quant.TYPES[self.kind].row_bytes(math.prod(self.shape))


Tensors = dict[str, Matrix | np.ndarray]


class Contents(NamedTuple):
    family: str
    keys: dict[str, Any]
    tensors: Tensors


def prefixed(family: str, keys: dict[str, Any]) -> dict[str, Any]:
    return {f"{family}.{key}": value for key, value in keys.items()} | {"tokenizer.ggml.model": "none"}


def has_finer_type(index: int, layers: int) -> bool:
    """Whether Q4_K_M gives this layer's values and down projection more bits."""
    eighth = layers // 8
    return not eighth <= index < layers - eighth or (index - eighth) % 3 == 2
