"""Hints that bring runs of weights into the L2 cache before they are needed. They change no result.

Every card that has dependent launch has these too.
"""

import triton
import triton.language as tl

from forerun.backends.gpu.kernels.common import Pointer, Tile
from forerun.backends.gpu.kernels.unpack import PLANE_BITS, Slab

FETCH = tl.constexpr(
    """{ .reg .pred p; .reg .b32 t; setp.gt.s32 p, $2, 0; mov.u32 t, %tid.x; setp.eq.and.u32 p, t, 0, p;
    @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }"""
)
"""By one thread, unless the size is zero."""


@triton.jit
def _fetch_plane(plane: Pointer, line: Tile, wanted: Tile, LINES: tl.constexpr, WORDS: tl.constexpr) -> None:
    if WORDS > 0:
        at, size = (plane + line * WORDS).to(tl.int64), tl.where(wanted, 2 * LINES * WORDS, 0)
        tl.inline_asm_elementwise(FETCH, "=r,l,r", [at, size], tl.int32, False, 1)


@triton.jit
def fetch_lines(slab: Slab, line: Tile, wanted: Tile, LINES: tl.constexpr) -> None:
    for plane in tl.static_range(5):
        _fetch_plane(
            slab[plane], line, wanted, LINES, (slab.form.words >> PLANE_BITS * plane) % 2**PLANE_BITS
        )
