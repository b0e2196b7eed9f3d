"""The matrix by which a hyper-connection mixes its streams."""

import triton
import triton.language as tl

from forerun.backends.gpu.kernels.common import Tile, softmax


@triton.jit
def balanced(logits: Tile, real: Tile, ROUNDS: tl.constexpr, EPS: tl.constexpr) -> Tile:
    """As `Ops.hyper_gates` describes it, of logits that are already transposed."""
    carry = tl.where(real, softmax(logits, real, 0) + EPS, 0.0)
    carry /= tl.where(real, tl.sum(carry, 1, keep_dims=True) + EPS, 1.0)
    for _ in range(ROUNDS - 1):
        carry /= tl.where(real, tl.sum(carry, 0, keep_dims=True) + EPS, 1.0)
        carry /= tl.where(real, tl.sum(carry, 1, keep_dims=True) + EPS, 1.0)
    return carry
