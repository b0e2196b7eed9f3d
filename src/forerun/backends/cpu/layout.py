"""The kernels' weight layout.

A *tile* is 32 output rows in two *halves*, one row to a vector lane, so that a product needs no horizontal
sums. A *unit* is the weights of one half for one *step* of 32 columns:

    float unit      32 columns x [16 lanes]
    quantized unit  the codes, as planes

Units are numbered by tile, then step, then half, and dealt round-robin to a few *streams* of memory, because
a core reads several runs at once faster than it reads one. The *headers* follow as one more run, by tile,
then block, then half: [16 lanes] F16 scales; as many minimums, if the type has them; then any second-level
scales, as planes.

*Planes* hold n values a lane in 64-byte vectors of [16 lanes, 4 bytes]. Values 4j to 4j+3 of every lane
make *quad* j, which is what one int8 dot-product instruction takes. A value's bits are split into fields
(6 bits: 4 low, 2 high), and each plane stacks one field of as many quads as fit into a byte, lowest first.

IQ2_XXS would grow by more than half as planes, so it keeps its grid. Byte j of a lane covers columns 8j to
8j+7. A unit's first vector holds their grid entry. In its second, bit k < 7 is the parity of signs 0 to k,
and bit 7 is bit j of the second-level scale. Quad k is then column k of each byte, the order of `WOVEN`.
"""

from dataclasses import dataclass

from forerun.backends.common.memory import round_up
from forerun.backends.cpu.memory import LINE
from forerun.weights.quant import TYPES, WeightType

LANES = 16
HALVES = 2
TILE = HALVES * LANES
STEP = 32
"""Columns that a kernel takes at a time, which also share one activation scale."""

FIELDS = {2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}

WOVEN = tuple(8 * (place % 4) + place // 4 for place in range(STEP))
"""The column at each place of a step, for weights that keep their grid."""


@dataclass(frozen=True)
class Layout:
    kind: str
    streams: int

    @property
    def type(self) -> WeightType:
        return TYPES[self.kind]

    @property
    def quantized(self) -> bool:
        return self.type.unpack is not None

    @property
    def gridded(self) -> bool:
        return self.kind == "IQ2_XXS"

    @property
    def staging(self) -> str:
        """The form in which a product takes its input."""
        return "woven" if self.gridded else "int8" if self.quantized else "floats"

    @property
    def block(self) -> int:
        return max(self.type.block, STEP)

    @property
    def subscales(self) -> int:
        """Second-level scales and minimums a lane and block."""
        if self.gridded or not self.type.subbits:
            return 0
        return self.block // self.type.group * (1 + self.type.minimums)

    @property
    def subbits(self) -> int:
        """IQ4_XS's eight 6-bit values would leave a plane half empty, so they take a byte each."""
        return self.type.subbits if self.subscales >= 16 else 8

    @property
    def factor_size(self) -> int:
        return 1 if self.type.exponents else 2

    @property
    def factor_bytes(self) -> int:
        return self.factor_size * LANES * self.type.factors if self.quantized else 0

    @property
    def header_bytes(self) -> int:
        return self.factor_bytes + LANES * self.subscales * self.subbits // 8

    @property
    def unit_bytes(self) -> int:
        return LANES * STEP * (2 if self.gridded else self.type.bits) // 8

    def blocks(self, columns: int) -> int:
        return -(-columns // self.block)

    def units(self, tiles: int, columns: int) -> int:
        return tiles * self.blocks(columns) * (self.block // STEP) * HALVES

    def stream_bytes(self, tiles: int, columns: int) -> int:
        """The distance between streams. It is never a multiple of 4 KiB, or they would share cache sets."""
        size = -(-self.units(tiles, columns) // self.streams) * self.unit_bytes
        return size + (9 * LINE - size) % 4096

    def nbytes(self, tiles: int, columns: int) -> int:
        headers = tiles * self.blocks(columns) * HALVES * self.header_bytes
        return self.streams * self.stream_bytes(tiles, columns) + round_up(headers, LINE)


def tiles_for(rows: int) -> int:
    return -(-rows // TILE)
