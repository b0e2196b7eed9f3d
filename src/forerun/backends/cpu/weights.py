"""Matrices in the kernels' layout, repacked once and then mapped from the cache."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache
from itertools import accumulate, groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from forerun.backends.cpu import layout as layout_module
from forerun.backends.cpu import repacking
from forerun.backends.cpu.calls import Weights
from forerun.backends.cpu.layout import TILE, Layout, tiles_for
from forerun.backends.cpu.memory import Buffer, Place, allocate
from forerun.contracts.progress import Progress
from forerun.util.memory import available_memory
from forerun.weights import packs, quant
from forerun.weights.quant import Bytes
from forerun.weights.stored import FileVersion, StoredTensor

CHUNK_VALUES = 1 << 22
"""Repacked by one thread at a time. With fewer, many threads would mostly wait for Python's lock."""

Repack = Callable[[Layout, Bytes, int, Bytes, int, int], None]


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


def load(
    slabs: Sequence[Slab], threads: int, progress: Progress | None, repack: Repack = repacking.repack
) -> None:
    """Give the slabs their bytes. Each weight file has its own cache, whatever is loaded beside it."""
    packs.remove_unfinished()
    keys = {slab: _key(slab) for slab in slabs}
    by_file: dict[FileVersion | None, dict[str, Slab]] = defaultdict(dict)
    for slab, key in keys.items():
        by_file[FileVersion.of(slab.parts[0].origin)][key] = slab
    ready: dict[str, Bytes] = {}
    missing = {}
    for version, wanted in by_file.items():
        ready |= packs.Packs(version).find(wanted, progress) if version else {}
        if lacking := {key: slab for key, slab in wanted.items() if key not in ready}:
            missing[version] = lacking
    if missing:
        ready |= _repack_missing(missing, threads, progress, repack)
    for slab, key in keys.items():
        slab.buffer.memory = ready[key]


@cache
def _code_digest() -> str:
    sources = (Path(str(module.__file__)).read_bytes() for module in (quant, layout_module, repacking))
    return xxhash.xxh3_64_hexdigest(b"".join(sources))


def _key(slab: Slab) -> str:
    """Covers the tensors' origins and the code that repacks them, so that stale bytes are never found."""
    parts = [(part.origin, part.shape) for part in slab.parts]
    return xxhash.xxh3_128_hexdigest(ascii([_code_digest(), slab.layout, parts]).encode())


def _sizes(slabs: Mapping[str, Slab]) -> dict[str, int]:
    return {key: slab.buffer.nbytes for key, slab in slabs.items()}


def _repack_missing(
    missing: Mapping[FileVersion | None, Mapping[str, Slab]],
    threads: int,
    progress: Progress | None,
    repack: Repack,
) -> dict[str, Bytes]:
    """Into memory, from which the cache is written later. What does not fit goes by way of the cache."""
    slabs = [slab for each in missing.values() for slab in each.values()]
    fits = sum(slab.buffer.nbytes for slab in slabs) < available_memory()
    ready: dict[str, Bytes] = {}
    unwritten = []
    with closing(_Repacker(slabs, threads, progress, repack)) as repacker:
        for version, lacking in missing.items():
            sizes, cached = _sizes(lacking), packs.Packs(version) if version else None
            if (
                cached
                and not fits
                and cached.add(sizes, (repacker.block([each]) for each in lacking.values()))
            ):
                ready |= cached.find(lacking, progress)
            if not ready.keys() >= lacking.keys():
                memory = repacker.block([*lacking.values()])
                ready |= packs.split(memory, sizes)
                unwritten += [(cached, sizes, memory)] if cached and fits else []
    for cached, sizes, memory in unwritten:
        cached.add_in_background(sizes, memory)
    return ready


class _Chunk(NamedTuple):
    slab: Slab
    spans: Sequence[tuple[StoredTensor, int, int]]
    """Parts, each with the start and the stop of its rows."""
    first_tile: int

    def repack_into(self, matrix: Bytes, repack: Repack) -> None:
        first, *others = (part.read(start, stop) for part, start, stop in self.spans)
        stored, columns = np.concatenate([first, *others]) if others else first, self.slab.parts[0].columns
        repack(self.slab.layout, stored, columns, matrix, self.slab.tiles, self.first_tile)


class _Repacker:
    """Reports its progress through all of `slabs`."""

    def __init__(
        self, slabs: Sequence[Slab], threads: int, progress: Progress | None, repack: Repack
    ) -> None:
        # Once glibc has freed a block this large, it keeps the memory of smaller ones for reuse.
        # Otherwise page faults take half of the time.
        np.empty(4 * CHUNK_VALUES, np.uint8)
        self._pool, self._progress, self._repack = ThreadPoolExecutor(threads), progress, repack
        self._done, self._total = 0, sum(1 for _ in _chunks(slabs))

    def block(self, slabs: Sequence[Slab]) -> Bytes:
        """The slabs, end to end."""
        ends = list(accumulate(slab.buffer.nbytes for slab in slabs))
        memory = allocate(ends[-1])
        places = {slab: memory[end - slab.buffer.nbytes : end] for slab, end in zip(slabs, ends, strict=True)}
        for _ in self._pool.map(
            lambda chunk: chunk.repack_into(places[chunk.slab], self._repack), _chunks(slabs)
        ):
            self._done = min(self._done + 1, self._total)
            if self._progress:
                self._progress("Repacking weights", self._done, self._total)
        return memory

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def _chunks(slabs: Sequence[Slab]) -> Iterator[_Chunk]:
    """Small parts, such as experts, share a chunk, but only where the earlier one ends on a tile's edge."""
    for slab in slabs:
        spans: list[tuple[StoredTensor, int, int]] = []
        first_tile = rows = 0
        for part in slab.parts:
            for start, stop in part.chunks(TILE, CHUNK_VALUES):
                if rows % TILE or (rows and (rows + stop - start) * part.columns > CHUNK_VALUES):
                    yield _Chunk(slab, spans, first_tile)
                    spans, first_tile, rows = [], first_tile + tiles_for(rows), 0
                spans.append((part, start, stop))
                rows += stop - start
        yield _Chunk(slab, spans, first_tile)
