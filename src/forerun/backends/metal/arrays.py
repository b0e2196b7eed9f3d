"""Tensors on MLX.

Floats are lazy MLX arrays. A step's inputs and tables of integers stay NumPy arrays until an op needs them on
the device, so the host can shape the graph by cells and sampling settings without waiting for any result.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, TypeAlias

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

Host: TypeAlias = NDArray[Any]
Tensor: TypeAlias = mx.array | Host

BAND = 64
"""Rows that attend together. It bounds the scores that exist at once."""


def device(x: Tensor) -> mx.array:
    return x if isinstance(x, mx.array) else mx.array(np.ascontiguousarray(x))


def settled(x: Tensor) -> mx.array:
    """Evaluated, as is all that outlives a call: MLX ties pending work to the thread that described it."""
    mx.eval(array := device(x))
    return array


def gather(x: Tensor, rows: Tensor, axis: int = 0) -> mx.array:
    """A copy. Unlike a slice, it does not keep the whole of `x` in memory."""
    return mx.take(device(x), device(rows), axis=axis)


def split_rows(x: Tensor, width: int) -> mx.array:
    """`[rows, any, width]`, even of no rows."""
    return device(x).reshape(x.shape[0], x.shape[1] // width, width)


def join_rows(parts: list[mx.array], width: int) -> mx.array:
    """`[rows, width]`, even of no parts."""
    return mx.concatenate(parts).reshape(-1, width) if parts else mx.zeros((0, width))


def silu(x: mx.array) -> mx.array:
    return x * mx.sigmoid(x)


def softplus(x: mx.array) -> mx.array:
    return mx.maximum(x, 0) + mx.log1p(mx.exp(-mx.abs(x)))


def without_nan(x: mx.array) -> mx.array:
    return mx.where(mx.isnan(x), -np.inf, x)


def bands(slots: Host) -> Iterator[slice]:
    """All the rows, in order, cut so that a band has one sequence's."""
    edges = [0, *(np.flatnonzero(np.diff(slots)) + 1).tolist(), len(slots)]
    for first, end in pairwise(edges):
        yield from (slice(start, min(start + BAND, end)) for start in range(first, end, BAND))


def within(numbers: Host, starts: Host, ends: Host) -> Host:
    """`[rows, numbers]`: whether each number is in each row's range."""
    return np.asarray((numbers >= starts[:, None]) & (numbers < ends[:, None]))
