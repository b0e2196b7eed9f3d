"""The kernels' weight layout, and the lossless repacking into it.

A *tile* is 16 output rows, one to a vector lane, so that a product needs no horizontal sums. A matrix is
its tiles in order, and a tile is its blocks in order, so a product reads memory strictly forwards.

    float block      32 columns x [16 lanes]
    quantized block  [16 lanes] F16 scales, then as many minimums if the type has them
                     the second-level scales, as planes, if the type has them
                     for each 32 columns: the codes, as planes

*Planes* hold n values a lane in 64-byte vectors of [16 lanes, 4 bytes]. Values 4j to 4j+3 of every lane
make *quad* j, which is what one int8 dot-product instruction takes. A value's bits are split into fields
(6 bits: 4 low, 2 high), and each plane stacks one field of as many quads as fit into a byte, lowest first.
"""

from dataclasses import dataclass

import numpy as np

from forerun.backends.cpu.memory import round_up
from forerun.core.quant import TYPES, Bytes, WeightType

LANES = 16
STEP = 32
"""Columns that a kernel takes at a time, which also share one activation scale."""

FIELDS = {2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}


@dataclass(frozen=True)
class Layout:
    kind: str

    @property
    def type(self) -> WeightType:
        return TYPES[self.kind]

    @property
    def quantized(self) -> bool:
        return self.type.unpack is not None

    @property
    def block(self) -> int:
        return max(self.type.block, STEP)

    @property
    def subscales(self) -> int:
        """Second-level scales and minimums a lane and block."""
        return self.block // self.type.group * (1 + self.type.minimums) if self.type.subbits else 0

    @property
    def subbits(self) -> int:
        """IQ4_XS's eight 6-bit values would leave a plane half empty, so they take a byte each."""
        return self.type.subbits if self.subscales >= 16 else 8

    @property
    def factor_bytes(self) -> int:
        return 2 * LANES * (1 + self.type.minimums) if self.quantized else 0

    @property
    def header_bytes(self) -> int:
        return self.factor_bytes + LANES * self.subscales * self.subbits // 8

    @property
    def step_bytes(self) -> int:
        return LANES * STEP * self.type.bits // 8

    @property
    def block_bytes(self) -> int:
        return self.header_bytes + self.block // STEP * self.step_bytes

    def blocks(self, columns: int) -> int:
        return -(-columns // self.block)

    def nbytes(self, rows: int, columns: int) -> int:
        return -(-rows // LANES) * self.blocks(columns) * self.block_bytes


def _planes(values: Bytes, bits: int) -> Bytes:
    """`[..., n]` values to `[..., vectors]` words: each lane's share of the planes."""
    quads = np.ascontiguousarray(values).view(np.uint32)
    planes = []
    low = 0
    for width in FIELDS[bits]:
        mask = np.uint32(((1 << width) - 1) * 0x01010101)
        stacked = 8 // width
        plane = quads[..., ::stacked] >> low & mask
        for index in range(1, stacked):
            plane |= (quads[..., index::stacked] >> low & mask) << index * width
        planes.append(plane)
        low += width
    return np.concatenate(planes, axis=-1).view(np.uint8)


def _interleave(values: Bytes, tiles: int, blocks: int, unit: int) -> Bytes:
    """`[tiles, 16 lanes, blocks, n]` to `[tiles, blocks, 16 n]`, taking `unit` bytes from each lane in turn."""
    words = np.ascontiguousarray(values).view(f"u{unit}").reshape(tiles, LANES, blocks, -1)
    return np.ascontiguousarray(words.transpose(0, 2, 3, 1)).view(np.uint8).reshape(tiles, blocks, -1)


def repack(layout: Layout, stored: Bytes, columns: int) -> Bytes:
    """`[rows, row_bytes]` as GGUF stores them, to whole tiles. Missing rows and columns weigh nothing."""
    kind = layout.type
    rows, blocks = round_up(len(stored), LANES), layout.blocks(columns)
    padding = (0, rows - len(stored)), (0, kind.row_bytes(blocks * layout.block) - stored.shape[1])
    if padding != ((0, 0), (0, 0)):
        stored = np.pad(stored, padding)
    tiles = rows // LANES
    if kind.unpack is None:
        return _interleave(stored, tiles, blocks, kind.block_bytes).ravel()
    codes, factors, subscales = kind.unpack(stored.reshape(-1, kind.block_bytes))
    pieces = [_interleave(factors, tiles, blocks, 2)]
    if subscales is not None:
        pieces.append(_interleave(_planes(subscales, layout.subbits), tiles, blocks, 4))
    pieces.append(_interleave(_planes(codes.reshape(-1, STEP), kind.bits), tiles, blocks, 4))
    return np.concatenate(pieces, axis=-1).ravel()
