"""Matrices in the kernels' layout. The stored bytes go to the card in pieces, and are repacked there."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
import torch
import triton.language as tl

from forerun.backends.gpu.device import THREADS, Device
from forerun.backends.gpu.kernels.products import repack
from forerun.backends.gpu.kernels.unpack import Slab
from forerun.backends.gpu.layout import BLOCK, FIELDS, LANES, TILE, bit_map, plane_words
from forerun.backends.gpu.memory import Place, round_up, share_out, total_bytes
from forerun.core.ops import Progress
from forerun.core.quant import TYPES, Bytes
from forerun.core.stored import StoredTensor

PIECE_VALUES = 1 << 24
REPACKED_WORDS = 512
FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Piece(NamedTuple):
    """Some rows of a part, and the row of the slab that the first becomes."""

    slab: Slab
    part: StoredTensor
    start: int
    stop: int
    row: int

    def read(self) -> Bytes:
        return np.array(self.part.read(self.start, self.stop), order="C")


def _slab(kind: str, rows: int, blocks: int, first: int) -> Slab:
    weights, words = TYPES[kind], plane_words(kind)
    base = Place.new(blocks * rows * sum(words), torch.int16)
    starts = accumulate(words, initial=0)
    planes = [base + blocks * rows * start * bool(count) for start, count in zip(starts, words, strict=False)]
    form = weights.group, weights.zero, int(weights.minimums), bool(weights.subbits), weights.subzero
    return Slab._make(
        (*planes, rows, first, *map(tl.constexpr, (*FIELDS[weights.bits], *form, bool(weights.codebook))))
    )


class PackedMatrix:
    """Neighbouring parts of one type share a slab. One launch multiplies all the slabs."""

    def __init__(self, parts: Sequence[StoredTensor]) -> None:
        self.parts, self.columns = parts, parts[0].columns
        assert all(part.columns == self.columns for part in parts), "parts must share their input"
        self.blocks = -(-self.columns // BLOCK)
        self.bits = max(min(TYPES[part.kind].bits, 16) for part in parts)
        self.slabs: list[Slab] = []
        self.starts: list[int] = []
        """The column of the result at which each part starts."""
        self.outputs = 0
        for kind, run in groupby(parts, lambda part: "F16" if part.kind in FLOATS else part.kind):
            *starts, end = accumulate((round_up(part.rows, 16) for part in run), initial=self.outputs)
            self.slabs.append(_slab(kind, round_up(end - self.outputs, TILE), self.blocks, self.outputs))
            self.starts += starts
            self.outputs += self.slabs[-1].rows
        self.buffers = [slab.low.buffer for slab in self.slabs]

    def pieces(self) -> Iterator[Piece]:
        step = max(1, PIECE_VALUES // self.columns)
        for part, first in zip(self.parts, self.starts, strict=True):
            slab = next(slab for slab in self.slabs if first < slab.first + slab.rows)
            for start in range(0, part.rows, step):
                yield Piece(slab, part, start, min(start + step, part.rows), first - slab.first + start)


def load(matrices: Sequence[PackedMatrix], device: Device, progress: Progress | None) -> None:
    """Give the matrices their memory, in one block, and fill it."""
    buffers = [buffer for matrix in matrices for buffer in matrix.buffers]
    share_out(device.zeros(total_bytes(buffers)), buffers)
    pieces = [piece for matrix in matrices for piece in matrix.pieces()]
    kinds = {piece.part.kind for piece in pieces} - FLOATS.keys()
    maps = {kind: [*map(device.upload, bit_map(kind))] for kind in kinds}
    for done, (piece, stored) in enumerate(zip(pieces, _read_ahead(pieces), strict=True), 1):
        if piece.part.kind in FLOATS:
            _place_floats(piece, device.upload(stored))
        else:
            _place_codes(piece, device.upload(stored), *maps[piece.part.kind])
        if progress:
            progress("Loading weights", done, len(pieces))


def _read_ahead(pieces: Sequence[Piece]) -> Iterator[Bytes]:
    """Threads read, and round if need be, a few pieces beyond the one in use."""
    waiting: deque[Future[Bytes]] = deque()
    with ThreadPoolExecutor(THREADS) as pool:
        for piece in pieces:
            waiting.append(pool.submit(piece.read))
            if len(waiting) > THREADS:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


def _place_floats(piece: Piece, stored: torch.Tensor) -> None:
    slab, part, start, stop, row = piece
    halves = stored.view(FLOATS[part.kind]).half().clamp(-65504, 65504)
    lines = torch.nn.functional.pad(halves, (0, -part.columns % BLOCK)).view(
        stop - start, -1, LANES, BLOCK // LANES
    )
    plane = slab.low.tensor().view(torch.float16).view(-1, slab.rows, BLOCK // LANES, LANES)
    plane[:, row : row + stop - start] = lines.permute(1, 0, 3, 2)


def _place_codes(piece: Piece, stored: torch.Tensor, sources: torch.Tensor, flips: torch.Tensor) -> None:
    slab, part, start, stop, row = piece
    first, line_bytes = 0, TYPES[part.kind].row_bytes(BLOCK)
    for plane, words in zip(slab[:4], plane_words(part.kind), strict=True):
        if words:
            grid = -(-(stop - start) * words // REPACKED_WORDS), -(-part.columns // BLOCK)
            tables = sources[first:], flips[first:]
            sizes = stop - start, stored.shape[1], line_bytes, words, slab.rows
            repack[grid](stored, (plane + row * words).tensor(), *tables, *sizes, REPACKED_WORDS)
        first += words
