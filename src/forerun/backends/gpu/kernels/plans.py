"""A *plan* is what all layers derive from a step's rows. Later kernels may read it before `await_inputs`.

For that, the kernel that makes it lets no other start early. So all that came before it is complete too.
"""

import triton
import triton.language as tl

from forerun.backends.gpu.kernels.common import Pointer, Tile


@triton.jit
def begin_plan(CHAINED: tl.constexpr) -> None:
    if CHAINED:
        tl.extra.cuda.gdc_wait()


@triton.jit
def end_plan(CHAINED: tl.constexpr) -> None:
    if CHAINED:
        tl.inline_asm_elementwise("fence.acq_rel.gpu; mov.b32 $0, 0;", "=r", [], tl.int32, False, 1)


@triton.jit
def planned(at: Pointer, mask: Tile = None, other: Tile = None) -> Tile:
    """A load past the first-level cache, which may still hold what was in the plan's memory before."""
    return tl.load(at, mask, other, cache_modifier=".cg")
