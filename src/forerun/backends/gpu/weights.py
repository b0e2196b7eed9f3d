"""Matrices in the kernels' layout. The stored bytes go to the card in pieces, and are repacked there."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate, groupby, product
from typing import NamedTuple

import numpy as np
import torch
import triton.language as tl

from forerun.backends.common.memory import round_up
from forerun.backends.gpu import layout
from forerun.backends.gpu.device import THREADS, Device
from forerun.backends.gpu.kernels.products import repack
from forerun.backends.gpu.kernels.unpack import PLANE_BITS, Form, Slab
from forerun.backends.gpu.layout import BLOCK, FIELDS, GRID, LANES, MOVED, TILE, bit_map, plane_words
from forerun.backends.gpu.memory import Place, share_out, total_bytes
from forerun.contracts.progress import Progress
from forerun.weights.quant import TYPES, Bytes
from forerun.weights.stored import StoredTensor

PIECE_VALUES = 1 << 24
REPACKED_WORDS = 512
TABLE_START = 64
"""Words before a grid's table: a cache line, which ends with the table's address."""
GAIN_WORDS = 2
FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Piece(NamedTuple):
    """Some rows of a part, and the row of the slab that the first becomes."""

    slab: Slab
    part: StoredTensor
    start: int
    stop: int
    row: int

    def read(self) -> Bytes:
        """The stored rows; or, for a type that the host repacks, each row's lines."""
        stored, kind = np.array(self.part.read(self.start, self.stop), order="C"), self.part.kind
        if kind in MOVED:
            return stored
        size = TYPES[kind].row_bytes(BLOCK)
        lines = np.pad(stored, ((0, 0), (0, -stored.shape[1] % size))).reshape(-1, size)
        return np.ascontiguousarray(layout.pack(kind, lines)).view(np.uint8).reshape(len(stored), -1)


def _form(kind: str, gained: bool) -> Form:
    weights = TYPES[kind]
    book = int.from_bytes(bytes(entry + 128 for entry in weights.codebook), "little")
    levels = weights.group, weights.zero, int(weights.minimums), bool(weights.subbits), weights.subzero
    fixed = layout.style(kind), *FIELDS[weights.bits], *levels, book, weights.unit, weights.exponents
    words = sum(count << PLANE_BITS.value * plane for plane, count in enumerate(plane_words(kind)))
    return Form._make(map(tl.constexpr, (*fixed, gained, words)))


def _slab(kind: str, height: int, copies: int, blocks: int, first: int, gained: bool) -> Slab:
    words, rows = plane_words(kind), height * copies
    table = TABLE_START + len(layout.grid_words()) if kind == GRID else GAIN_WORDS * gained
    base = Place.new(blocks * rows * sum(words) + table, torch.int16)
    starts = zip(accumulate(words, initial=0), (*words, table), strict=True)
    planes = [base + blocks * rows * start * bool(count) for start, count in starts]
    planes[-1] += TABLE_START * (kind == GRID)
    return Slab._make((*planes, rows, height, first, _form(kind, gained)))


class PackedMatrix:
    """Neighbouring parts of one type share a slab. One launch multiplies all the slabs.

    Experts are `copies` of one shape, and follow each other within each slab. If it is `gained`, its slabs of
    plain levels have a gain, which whoever calls `unpack.weight_tile` must undo.
    """

    def __init__(self, parts: Sequence[StoredTensor], copies: int = 1, gained: bool = False) -> None:
        self.parts, self.copies, self.columns = parts, copies, parts[0].columns
        assert all(part.columns == self.columns for part in parts), "parts must share their input"
        self.blocks = -(-self.columns // BLOCK)
        self.bits = max(min(TYPES[part.kind].bits, 8) for part in parts)
        """Of a weight in a stage of the product, which takes floats half a block at a time."""
        self.slabs: list[Slab] = []
        self.kinds: list[str] = []
        """Of the slabs."""
        self.starts: list[int] = []
        """The column of the result at which each part starts."""
        self.outputs = 0
        self.on_host = False
        for kind, run in groupby(parts, lambda part: "F16" if part.kind in FLOATS else part.kind):
            heights = (round_up(part.rows // copies, 16) for part in run)
            *starts, end = accumulate(heights, initial=self.outputs)
            height = round_up(end - self.outputs, TILE)
            plain = kind not in FLOATS and layout.style(kind) == layout.LEVELS
            self.slabs.append(_slab(kind, height, copies, self.blocks, self.outputs, gained and plain))
            self.kinds.append(kind)
            self.starts += starts
            self.outputs += height
        self.buffers = [slab.low.buffer for slab in self.slabs]

    @property
    def label(self) -> str:
        return f"{'+'.join(dict.fromkeys(part.kind for part in self.parts))} {self.outputs}x{self.columns}"

    def pieces(self) -> Iterator[Piece]:
        step = max(1, PIECE_VALUES // self.columns)
        for part, first in zip(self.parts, self.starts, strict=True):
            slab = next(slab for slab in self.slabs if first < slab.first + slab.height)
            height = part.rows // self.copies
            for copy, start in product(range(self.copies), range(0, height, step)):
                row, stop = copy * slab.height + first - slab.first + start, min(start + step, height)
                yield Piece(slab, part, copy * height + start, copy * height + stop, row)


class PackedBank(NamedTuple):
    """One layer's experts."""

    inputs: PackedMatrix
    """The gates, and the ups."""
    down: PackedMatrix


def load(matrices: Sequence[PackedMatrix], device: Device, progress: Progress | None) -> None:
    """Give the matrices their memory, in one block on the card and one on the host, and fill it."""
    for on_host, allocate in (False, device.zeros), (True, device.pinned):
        if buffers := [buffer for each in matrices if each.on_host == on_host for buffer in each.buffers]:
            share_out(allocate(total_bytes(buffers)), buffers)
    pieces = [piece for matrix in matrices for piece in matrix.pieces()]
    kinds = {piece.part.kind for piece in pieces} & MOVED - FLOATS.keys()
    maps = {kind: [*map(device.upload, bit_map(kind))] for kind in kinds}
    for table in {piece.slab.table for piece in pieces if piece.part.kind == GRID}:
        address = np.array([table.tensor().data_ptr()], np.uint64).view(np.uint16)
        words = device.upload(np.concatenate([address, layout.grid_words()]).view(np.int16))
        (table + -len(address)).tensor()[: len(words)] = words
    for done, (piece, stored) in enumerate(zip(pieces, _read_ahead(pieces), strict=True), 1):
        if piece.part.kind in FLOATS:
            _place_floats(piece, device.upload(stored))
        elif piece.part.kind in MOVED:
            _place_codes(piece, device.upload(stored), *maps[piece.part.kind])
        else:
            _place_words(piece, device.upload(stored))
        if progress:
            progress("Loading weights", done, len(pieces))
    for matrix in matrices:
        for slab, kind in zip(matrix.slabs, matrix.kinds, strict=True):
            if slab.form.gained.value:
                _apply_gain(slab, kind, matrix.blocks * slab.rows)


def _apply_gain(slab: Slab, kind: str, lines: int) -> None:
    weights, halves = (
        TYPES[kind],
        [plane.tensor().view(torch.float16) for plane in (slab.scales, slab.factors)],
    )
    if weights.subbits:
        scales, minimums = ([halves[1][first : 2 * lines : 2]] for first in range(2))
    else:
        first, second = (plane[: LANES * lines] for plane in halves)
        scales, minimums = [first, *[second] * (weights.group == 16)], [second]
    second_level = max(weights.subzero, (1 << weights.subbits) - weights.subzero)
    boosted = [(plane, layout.SCALE_BOOST) for plane in scales]
    boosted += [(plane, layout.MINIMUM_BOOST) for plane in minimums * weights.minimums]
    largest = max(boost * float(plane.abs().nan_to_num(0, 0).max()) for plane, boost in boosted)
    inverse = min(
        2.0 ** max(math.frexp(largest * second_level / 65000 * 65536)[1] - 16, 0), layout.SCALE_BOOST
    )
    for plane, boost in boosted:
        plane.mul_(boost / inverse)
    slab.table.tensor()[:GAIN_WORDS].view(torch.float32).fill_(inverse)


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


def _place_words(piece: Piece, packed: torch.Tensor) -> None:
    slab, part, start, stop, row = piece
    words = plane_words(part.kind)
    lines = packed.view(torch.int16).view(stop - start, -1, sum(words)).transpose(0, 1)
    for plane, own in zip(slab[:5], lines.split(words, dim=2), strict=True):
        shape = len(own), slab.rows, own.shape[2]
        plane.tensor()[: math.prod(shape)].view(shape)[:, row : row + stop - start] = own


def _place_codes(piece: Piece, stored: torch.Tensor, sources: torch.Tensor, flips: torch.Tensor) -> None:
    slab, part, start, stop, row = piece
    first, line_bytes = 0, TYPES[part.kind].row_bytes(BLOCK)
    for plane, words in zip(slab[:5], plane_words(part.kind), strict=True):
        if words:
            grid = -(-(stop - start) * words // REPACKED_WORDS), -(-part.columns // BLOCK)
            tables = sources[first:], flips[first:]
            sizes = stop - start, stored.shape[1], line_bytes, words, slab.rows
            repack[grid](stored, (plane + row * words).tensor(), *tables, *sizes, REPACKED_WORDS)
        first += words
