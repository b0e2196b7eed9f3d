"""Matrices in the kernels' layout, repacked once and then read from the cache."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import xxhash

from forerun.backends.cpu import layout as layout_module
from forerun.backends.cpu import sealed
from forerun.backends.cpu.layout import LANES, Layout, repack
from forerun.backends.cpu.memory import LINE, Buffer, allocate, round_up
from forerun.core import quant
from forerun.core.files import cache_folder
from forerun.core.ops import Progress
from forerun.core.stored import StoredTensor


@dataclass(frozen=True)
class Slab:
    """Neighbouring parts of one type, which one kernel call multiplies. Each part starts a tile."""

    layout: Layout
    parts: tuple[StoredTensor, ...]
    buffer: Buffer

    @property
    def tiles(self) -> int:
        return sum(-(-part.rows // LANES) for part in self.parts)


class PackedMatrix:
    def __init__(self, parts: Sequence[StoredTensor]) -> None:
        self.columns = parts[0].columns
        assert all(part.columns == self.columns for part in parts), "parts must share their input"
        self.widths = [part.rows for part in parts]
        self.slabs: list[Slab] = []
        for kind, run in groupby(parts, lambda part: part.kind):
            layout, neighbours = Layout(kind), tuple(run)
            size = sum(layout.nbytes(part.rows, self.columns) for part in neighbours)
            self.slabs.append(Slab(layout, neighbours, Buffer(round_up(size, LINE))))


def load(slabs: Sequence[Slab], threads: int, progress: Progress | None) -> None:
    """Give the slabs their memory, in one block, and fill it."""
    memory = allocate(sum(slab.buffer.nbytes for slab in slabs))
    offset = 0
    for slab in slabs:
        slab.buffer.memory = memory[offset : offset + slab.buffer.nbytes]
        offset += slab.buffer.nbytes
    path = _cache_path(slabs)
    if sealed.read_into(path, memory):
        return
    chunks = list(_chunks(slabs))
    pool = ThreadPoolExecutor(threads)
    try:
        for done, _ in enumerate(pool.map(lambda chunk: _repack_chunk(*chunk), chunks), 1):
            if progress:
                progress("Repacking weights", done, len(chunks))
    finally:
        pool.shutdown(cancel_futures=True)
    sealed.write(path, memory.data)


def _cache_path(slabs: Sequence[Slab]) -> Path:
    """Named after the tensors' origins and the code that repacks them, so a stale file is never found."""
    key = xxhash.xxh3_128()
    for module in quant, layout_module:
        key.update(Path(str(module.__file__)).read_bytes())
    key.update(
        ascii([[(part.origin, part.kind, part.shape) for part in slab.parts] for slab in slabs]).encode()
    )
    return cache_folder() / "weights" / f"{key.hexdigest()}.packed"


def _chunks(slabs: Sequence[Slab]) -> Iterator[tuple[Slab, StoredTensor, int, int, int]]:
    for slab in slabs:
        offset = 0
        for part in slab.parts:
            for start, stop in part.chunks(LANES):
                yield slab, part, start, stop, offset
                offset += slab.layout.nbytes(stop - start, part.columns)


def _repack_chunk(slab: Slab, part: StoredTensor, start: int, stop: int, offset: int) -> None:
    packed = repack(slab.layout, part.read(start, stop), part.columns)
    slab.buffer.bytes[offset : offset + len(packed)] = packed
