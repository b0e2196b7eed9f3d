"""Feed-forward weights in the host's memory, as the card's kernels see them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.backends.common.memory import round_up
from forerun.backends.cpu import weights
from forerun.backends.cpu.layout import HALVES, STEP, TILE, Layout
from forerun.backends.cpu.memory import LINE
from forerun.backends.gpu.kernels.common import fixed_all
from forerun.backends.gpu.offload.kernels.fetch import Source
from forerun.backends.gpu.offload.kernels.slabs import Format
from forerun.weights import quant

VECTOR = 16
"""Bytes that a thread copies at once."""

ALIGNED_LINES = 16
"""Triton compiles a kernel anew for an integer that is no multiple of this."""

HostMatrix = weights.PackedMatrix | weights.PackedExperts


@dataclass(frozen=True, eq=False)
class HostSlab:
    slab: weights.Slab
    experts: int

    @property
    def layout(self) -> Layout:
        return self.slab.layout

    @property
    def tiles(self) -> int:
        """Of one expert."""
        return self.slab.tiles // self.experts

    @property
    def columns(self) -> int:
        return self.slab.parts[0].columns

    @property
    def parts(self) -> list[tuple[int, int]]:
        """Each matrix's first output, and how many it has."""
        widths = [part.rows for part in self.slab.parts[: len(self.slab.parts) // self.experts]]
        return [
            *zip(accumulate((round_up(width, TILE) for width in widths), initial=0), widths, strict=False)
        ]

    @property
    def _header_bytes(self) -> int:
        return self.tiles * self.layout.blocks(self.columns) * HALVES * self.layout.header_bytes

    @property
    def lines(self) -> int:
        """That one expert takes on the card."""
        nbytes = self.layout.units(self.tiles, self.columns) * self.layout.unit_bytes + self._header_bytes
        return round_up(-(-nbytes // LINE), ALIGNED_LINES)

    def source(self, distance: int) -> Source:
        """The slab starts so many bytes after the cache's memory."""
        layout, stream_bytes = self.layout, self.slab.weights.stream_bytes
        sizes = stream_bytes // VECTOR, layout.unit_bytes // VECTOR, layout.units(self.tiles, self.columns)
        return Source(distance // VECTOR, layout.streams, *sizes, self._header_bytes // VECTOR)

    @property
    def format(self) -> Format:
        layout, kind = self.layout, self.layout.type
        codes = kind.bits, kind.group, kind.zero, kind.minimums
        scales = layout.subscales, layout.subbits, kind.subzero, kind.unit, kind.exponents
        sizes = (
            layout.block // STEP,
            layout.unit_bytes // 4,
            layout.header_bytes // 4,
            layout.factor_bytes // 4,
        )
        return Format(*fixed_all(*codes, *scales, layout.gridded, bool(kind.codebook), *sizes))

    def table(self) -> NDArray[np.int32]:
        """`kernels.slabs.Slab.table`"""
        entries = np.zeros(16, np.int8)
        entries[: len(self.layout.type.codebook)] = self.layout.type.codebook
        if self.layout.gridded:
            return entries[quant.grid(self.layout.kind)].view(np.int32).ravel()
        unsigned = entries.view(np.uint8).astype(np.int32)
        return (unsigned[:, None] << 8 | unsigned).ravel()


class HostLayer(NamedTuple):
    """A mixture's experts, or a dense feed-forward network, which counts as one expert."""

    experts: int
    inputs: tuple[HostSlab, ...]
    """The gate and the up."""
    down: HostSlab

    @classmethod
    def of(cls, inputs: HostMatrix, down: HostMatrix) -> "HostLayer":
        experts = inputs.size if isinstance(inputs, weights.PackedExperts) else 1
        *first, last = (HostSlab(slab, experts) for slab in (*inputs.slabs, *down.slabs))
        return cls(experts, tuple(first), last)

    @property
    def slabs(self) -> tuple[HostSlab, ...]:
        return *self.inputs, self.down

    @property
    def expert_bytes(self) -> int:
        return LINE * sum(slab.lines for slab in self.slabs)

    def offset(self, slab: HostSlab) -> int:
        """In lines, from the start of an expert in the cache."""
        return sum(each.lines for each in self.slabs[: self.slabs.index(slab)])

    @property
    def supported(self) -> bool:
        """The kernels have no path for float weights."""
        return all(slab.layout.quantized for slab in self.slabs)


def streaming_lines(layers: Sequence[HostLayer]) -> tuple[int, int]:
    """The room for one layer's gates and ups, and for its downs. One is fetched while the other is used."""
    inputs = max(layer.experts * layer.offset(layer.down) for layer in layers)
    return inputs, max(layer.experts * layer.down.lines for layer in layers)


def streaming_bytes(layers: Sequence[HostLayer]) -> int:
    return LINE * sum(streaming_lines(layers))
