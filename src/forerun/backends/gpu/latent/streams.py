"""The gates of a hyper-connection."""

import triton
import triton.language as tl

from forerun.backends.gpu.kernels.common import Pointer, Read, await_inputs, sigmoid, softmax
from forerun.backends.gpu.kernels.rowwise import evaluate


@triton.jit
def hyper_gates(
    logits: tl.tuple,
    out: Read,
    length: Pointer,
    STREAMS: tl.constexpr,
    ROOM: tl.constexpr,
    ROUNDS: tl.constexpr,
    EPS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The grid is (rows, 2): the two sets of sigmoids, and the matrix. `ROOM` is a power of two."""
    row, count = tl.program_id(0), tl.load(length)
    await_inputs(CHAINED)
    across, at = tl.arange(0, ROOM)[None, :], out.at + row * out.stride
    if (row < count) & (tl.program_id(1) == 0):
        side = tl.arange(0, 2)[:, None]
        present = (across < STREAMS) & (side < 2)
        gates = sigmoid(evaluate(logits, row, side * STREAMS + across, present))
        tl.store(at + side * STREAMS + across, tl.where(side == 0, gates + EPS, 2.0 * gates), present)
    elif row < count:
        down = tl.arange(0, ROOM)[:, None]
        real = (down < STREAMS) & (across < STREAMS)
        carry = softmax(evaluate(logits, row, (2 + down) * STREAMS + across, real), real, 1)
        carry = tl.where(real, carry + EPS, 0.0)
        carry /= tl.where(real, tl.sum(carry, 0, keep_dims=True) + EPS, 1.0)
        for _ in range(ROUNDS - 1):
            carry /= tl.where(real, tl.sum(carry, 1, keep_dims=True) + EPS, 1.0)
            carry /= tl.where(real, tl.sum(carry, 0, keep_dims=True) + EPS, 1.0)
        tl.store(at + (2 + across) * STREAMS + down, carry, real)
