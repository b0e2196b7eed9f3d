"""A kernel that only reads, for measuring the memory's bandwidth."""

import triton
import triton.language as tl

from forerun.backends.gpu.kernels.common import Pointer


@triton.jit
def read_through(words: Pointer, sums: Pointer, WORDS: tl.constexpr) -> None:
    piece = tl.program_id(0).to(tl.int64)
    tl.store(sums + piece, tl.sum(tl.load(words + piece * WORDS + tl.arange(0, WORDS))))
