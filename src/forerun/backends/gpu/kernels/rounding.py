"""The roundings of DeepSeek-V4's cache, on `[lines, lanes]` tiles."""

import triton
import triton.language as tl

from forerun.backends.gpu.kernels.common import Tile

EXPONENT = tl.constexpr(0x7F800000)


@triton.constexpr_function
def _levels(size: int) -> int:
    return size.bit_length() - 1


@triton.jit
def hadamard(x: Tile) -> Tile:
    """The orthonormal transform of each line."""
    LINES: tl.constexpr = x.shape[0]
    SIZE: tl.constexpr = x.shape[1]
    lower = tl.arange(0, 2)[None, :, None] == 0
    for level in tl.static_range(_levels(SIZE)):
        pairs = tl.reshape(x, (LINES * SIZE // 2 // 2**level, 2, 2**level))
        bits = pairs.to(tl.int32, bitcast=True)
        partners = (bits ^ tl.xor_sum(bits, 1, keep_dims=True)).to(tl.float32, bitcast=True)
        x = tl.reshape(partners + tl.where(lower, pairs, -pairs), (LINES, SIZE))
    return x * SIZE**-0.5


@triton.jit
def to_minifloat(x: Tile, kind: tl.tuple) -> Tile:
    """`kind` has the fields of a `contracts.latent.Minifloat`."""
    BLOCK: tl.constexpr = min(kind.block, x.shape[1])
    blocks = tl.reshape(x, (x.shape[0] * x.shape[1] // BLOCK, BLOCK))
    peak = tl.maximum(tl.max(tl.abs(blocks), 1, keep_dims=True), kind.floor)
    needed = tl.div_rn(peak, tl.full(peak.shape, kind.largest, tl.float32)).to(tl.int32, bitcast=True)
    scale = (needed + 0x7FFFFF & EXPONENT).to(tl.float32, bitcast=True)
    power = tl.maximum(tl.abs(blocks), scale * kind.least_normal).to(tl.int32, bitcast=True) & EXPONENT
    # The last bit of this number is worth one step, so adding it rounds, with ties to even.
    anchor = power.to(tl.float32, bitcast=True) * (1.5 * 2 ** (23 - kind.fraction_bits))
    return tl.reshape(blocks + anchor - anchor, x.shape)
