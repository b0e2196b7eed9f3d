"""Matrices in the kernels' layout, repacked once and then read from the cache."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import xxhash

from forerun.backends.cpu import layout as layout_module
from forerun.backends.cpu.calls import Weights
from forerun.backends.cpu.layout import TILE, Layout, repack, tiles_for
from forerun.backends.cpu.memory import Buffer, Place, allocate
from forerun.contracts.progress import Progress
from forerun.util import checksummed
from forerun.util.files import cache_folder
from forerun.weights import quant
from forerun.weights.stored import StoredTensor


class Slab:
    """Neighbouring parts of one type, which one kernel call multiplies. Each part starts a tile."""

    def __init__(self, layout: Layout, parts: Sequence[StoredTensor]) -> None:
        self.layout, self.parts = layout, parts
        self.tiles, columns = sum(tiles_for(part.rows) for part in parts), parts[0].columns
        self.buffer = Buffer(layout.nbytes(self.tiles, columns))
        stream_bytes = layout.stream_bytes(self.tiles, columns)
        self.weights = Weights(Place(self.buffer), stream_bytes, self.tiles, layout.blocks(columns))


class PackedMatrix:
    def __init__(self, parts: Sequence[StoredTensor], streams: int) -> None:
        self.columns = parts[0].columns
        assert all(part.columns == self.columns for part in parts), "parts must share their input"
        runs = groupby(parts, lambda part: part.kind)
        self.slabs = [Slab(Layout(kind, streams), list(run)) for kind, run in runs]


class PackedExperts:
    """`[experts, out, in]` weights that share an input. In a slab, each expert's parts lie together."""

    def __init__(self, stacks: Sequence[StoredTensor], streams: int) -> None:
        self.size, self.columns = stacks[0].shape[0], stacks[0].columns
        self.slabs = []
        for kind, run in groupby(stacks, lambda stack: stack.kind):
            experts = zip(*(stack.cut(self.size) for stack in run), strict=True)
            self.slabs.append(Slab(Layout(kind, streams), [part for expert in experts for part in expert]))


class PackedBank(NamedTuple):
    size: int
    inputs: PackedExperts
    """The gates and the ups."""
    down: PackedExperts


def load(slabs: Sequence[Slab], threads: int, progress: Progress | None) -> None:
    """Give the slabs their memory, in one block, and fill it."""
    memory = allocate(sum(slab.buffer.nbytes for slab in slabs))
    offset = 0
    for slab in slabs:
        slab.buffer.memory = memory[offset : offset + slab.buffer.nbytes]
        offset += slab.buffer.nbytes
    path = _cache_path(slabs)
    if checksummed.read_into(path, memory):
        return
    chunks = list(_chunks(slabs))
    pool = ThreadPoolExecutor(threads)
    try:
        for done, _ in enumerate(pool.map(lambda chunk: _repack_chunk(*chunk), chunks), 1):
            if progress:
                progress("Repacking weights", done, len(chunks))
    finally:
        pool.shutdown(cancel_futures=True)
    checksummed.write(path, memory.data)


def _cache_path(slabs: Sequence[Slab]) -> Path:
    """Named after the tensors' origins and the code that repacks them, so a stale file is never found."""
    key = xxhash.xxh3_128()
    for module in quant, layout_module:
        key.update(Path(str(module.__file__)).read_bytes())
    for slab in slabs:
        key.update(ascii([slab.layout, [(part.origin, part.shape) for part in slab.parts]]).encode())
    return cache_folder() / "weights" / f"{key.hexdigest()}.packed"


def _chunks(slabs: Sequence[Slab]) -> Iterator[tuple[Slab, StoredTensor, int, int, int]]:
    for slab in slabs:
        first_tile = 0
        for part in slab.parts:
            for start, stop in part.chunks(TILE):
                yield slab, part, start, stop, first_tile
                first_tile += tiles_for(stop - start)


def _repack_chunk(slab: Slab, part: StoredTensor, start: int, stop: int, first_tile: int) -> None:
    repack(slab.layout, part.read(start, stop), part.columns, slab.buffer.bytes, slab.tiles, first_tile)
