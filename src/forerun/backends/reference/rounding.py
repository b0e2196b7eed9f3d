"""What `contracts.kv_types` does to keys and values."""

import numpy as np

from forerun.backends.reference.arrays import Floats
from forerun.contracts.kv_types import DIVISORS, ERROR_UNITS, KV_BLOCK, LARGEST_QUANTIZED


def rotated(x: Floats, size: int) -> Floats:
    """The orthonormal Hadamard transform of each run of `size` columns, which is its own inverse."""
    runs, gap = x, 1
    while gap < size:
        low, high = runs.reshape(-1, 2, gap).transpose(1, 0, 2)
        runs, gap = np.stack([low + high, low - high], axis=1), 2 * gap
    return runs.reshape(x.shape) * np.float32(size**-0.5) if size else x


def quantized(x: Floats, bits: int) -> Floats:
    """Each value as its code times its block's scale."""
    if bits == 16:
        return x
    blocks = np.clip(np.nan_to_num(x), -LARGEST_QUANTIZED, LARGEST_QUANTIZED).reshape(-1, KV_BLOCK)
    top, bottom = blocks.max(1, keepdims=True), blocks.min(1, keepdims=True)
    size, limit = np.where(-bottom >= top, -bottom, -top), 2 ** (bits - 1)
    scales = (
        (size * (1 / np.array(DIVISORS[bits])).astype(np.float32)[:, None, None])
        .astype(np.float16)
        .astype(np.float32)
    )
    levels = blocks * (1 / np.where(scales == 0, 1, scales))
    codes = np.clip(np.rint(levels), -limit, limit - 1)
    errors = np.rint(np.square(levels - codes) * ERROR_UNITS).sum(2, keepdims=True) * np.square(scales)
    return np.take_along_axis(codes * scales, errors.argmin(0)[None], 0).astype(np.float32).reshape(x.shape)
