"""What the kernels' launchers share."""

import torch
import triton
from torch import Tensor

from forerun.train.layers import product_dtype


def padded(size: int, least: int = 1) -> int:
    """Triton's tiles have sides that are powers of two."""
    return max(least, 1 << (size - 1).bit_length())


def tiles(size: int, tile: int) -> int:
    return int(triton.cdiv(size, tile))


def new_rows(like: Tensor, *shape: int) -> Tensor:
    """For a result that a product will read."""
    return torch.empty(shape or like.shape, dtype=product_dtype(like.device), device=like.device)


def dense_rows(x: Tensor) -> Tensor:
    """Kernels take any stride between rows, as a product's parts have, but none within a row."""
    return x if x[0].is_contiguous() else x.contiguous()
