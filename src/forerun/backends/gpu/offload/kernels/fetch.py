"""Copying experts from the host. Kernels do it, since only the card knows what its cache lacks at the time.

Sizes here count *vectors* of four words.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from forerun.backends.gpu.kernels.common import Pointer, Tile
from forerun.backends.gpu.offload.kernels.slabs import LANES, Slab

PIECE = tl.constexpr(2048)
"""What a program requests at once. The bus is slow to answer, so much must be under way."""


class Source(NamedTuple):
    """A slab in the host's memory, as a row of int64."""

    start: int
    """From the start of the cache's memory, which may be far away."""
    streams: int
    stream: int
    """The distance between them."""
    unit: int
    units: int
    """Of one expert."""
    headers: int
    """The size of one expert's."""


SOURCE_FIELDS = tl.constexpr(len(Source._fields))


@triton.jit
def _copy(memory: Pointer, source: Pointer, expert: Tile, line: Tile, piece: Tile) -> None:
    """One piece of an expert's slab, from the host's streams into one run."""
    start, streams, stream = tl.load(source), tl.load(source + 1).to(tl.int32), tl.load(source + 2)
    unit, units = tl.load(source + 3).to(tl.int32), tl.load(source + 4).to(tl.int32)
    headers = tl.load(source + 5).to(tl.int32)
    vectors, words = tl.arange(0, PIECE) + piece * PIECE, tl.arange(0, 4)[None, :]
    number, header = expert * units + vectors // unit, vectors - units * unit
    in_units = number % streams * stream + (number // streams * unit + vectors % unit)
    places = start + tl.where(header < 0, in_units, streams * stream + expert * headers + header)
    real = (header < headers)[:, None]
    values = tl.load(memory + places[:, None] * 4 + words, real)
    tl.store(memory + line.to(tl.int64) * LANES + vectors[:, None] * 4 + words, values, real)


@triton.jit(do_not_specialize=["count", "pieces"])
def fetch_experts(memory: Pointer, sources: Pointer, orders: Pointer, count: int, pieces: int) -> None:
    """`orders` is `[count, 3]`: a source, an expert, and the line to copy it to. The grid has any size."""
    for task in range(tl.program_id(0), count * pieces, tl.num_programs(0)):
        order = orders + task // pieces * 3
        source = sources + tl.load(order) * SOURCE_FIELDS
        _copy(memory, source, tl.load(order + 1), tl.load(order + 2), task % pieces)


@triton.jit
def stream_slab(
    slab: Slab, source: Pointer, length: Pointer, EXPERTS: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    """Fetch this slab of each expert that the cache lacks, if the step has rows. The grid has any size."""
    PIECES: tl.constexpr = (slab.lines * (LANES // 4) - 1) // PIECE + 1
    for task in range(
        tl.program_id(0), tl.minimum(tl.load(length), 1) * EXPERTS * PIECES, tl.num_programs(0)
    ):
        expert = task // PIECES
        if tl.load(slab.slots + expert) < 0:
            _copy(slab.memory, source, expert, slab.streamed + expert * slab.lines, task % PIECES)
