"""Helpers that keep NumPy row-invariant.

Whatever sums or calls a library function does so for one row at a time, because neither BLAS nor NumPy's
vector loops promise a row the same bits in a batch of another size.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.contracts.ops import Activation

Floats = NDArray[np.float32]
Ints = NDArray[np.int32]


def stack(rows: Iterable[NDArray[Any]], width: int) -> Floats:
    """`[rows, width]`, even of no rows."""
    return np.array(list(rows), np.float32).reshape(-1, width)


def log_softmax(x: NDArray[Any]) -> NDArray[np.float64]:
    """Along the last axis, in F64. If the largest value is infinite, its equals share everything."""
    x = x.astype(np.float64)
    peak = x.max(axis=-1, keepdims=True)
    shifted = np.subtract(x, peak, out=np.zeros_like(x), where=x != peak)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


def gated(gate: Floats, up: Floats, activation: Activation) -> Floats:
    """One row of `Ops.glu`."""
    if limit := activation.limit:
        gate, up = np.minimum(gate, limit), np.clip(up, -limit, limit)
    with np.errstate(over="ignore"):  # an infinite denominator gives the right limit
        logits = gate if activation.is_silu else gate * (activation.slope + activation.cubic * gate * gate)
        return np.asarray(gate / (1 + np.exp(-logits)) * (up + activation.shift))
