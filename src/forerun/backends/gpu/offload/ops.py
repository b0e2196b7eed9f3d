"""Recording an offloaded layer's work on the card.

With few rows, `misses` tells the CPU what to compute, `cached_experts` does the rest meanwhile, and `combine`
adds both up. With many, `streamed` needs no CPU at all.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from forerun.backends.cpu.layout import STEP, TILE
from forerun.backends.cpu.memory import LINE
from forerun.backends.gpu import meter
from forerun.backends.gpu.kernels.common import Read, fixed_all
from forerun.backends.gpu.memory import Place
from forerun.backends.gpu.offload.cache import FETCHER_WARPS, FETCHERS, ExpertCache
from forerun.backends.gpu.offload.kernels import fetch, products, rowwise
from forerun.backends.gpu.offload.layers import HostLayer, HostSlab
from forerun.backends.gpu.schedule import Beside, Call, Grid, Schedule
from forerun.backends.gpu.tensor import Length, Tensor
from forerun.contracts.ops import NO_AFFINES, SILU, Activation, Affine, Choice

PIECE = int(rowwise.STEPS.value) * STEP
"""The columns of a row-wise program."""

MEMBER_OUTPUTS = 64


class BandTiling(NamedTuple):
    outputs: int
    rows: int
    warps: int
    stages: int


BANDS = BandTiling(64, 64, 4, 3)

Product = Callable[[HostSlab, tuple[products.Part, ...], rowwise.Quantized, Read, int], None]
"""Launches a product with a slab, its parts, its input, its output, and the members that share a row."""


def _part(first: int, width: int, affine: Affine, unread: Read) -> products.Part:
    """Triton 3.6 takes no None within a tuple, so `unread` stands for a table that is missing."""
    fixed = fixed_all(first, width, *(table is not None for table in affine))
    return products.Part(*fixed, *(table.node if table else unread for table in affine))


class OffloadRecorder:
    """Adds to a step's `schedule`. Its affines are constants on the card."""

    def __init__(self, schedule: Schedule, cache: ExpertCache, ptx: bool) -> None:
        self._schedule, self._cache, self._ptx = schedule, cache, ptx
        self._last_readers = {"inputs": -1, "down": -1}
        """The last call that reads each part of the room for streaming."""

    def misses(self, layer: HostLayer, chosen: Tensor) -> Tensor:
        """`chosen`, with -1 for each expert that the cache has."""
        length, out = chosen.length, Tensor.new(chosen.length, chosen.width, torch.int32)
        tables = self._cache.slots(layer), self._cache.uses(layer)
        arguments, options = (
            (self._schedule.read(chosen), *tables, out.node, length.place),
            {"USED": chosen.width},
        )
        self._schedule.launch(
            rowwise.find_misses, arguments, length, lambda rows: ((rows,), options | {"num_warps": 1})
        )
        return out

    def cached_experts(
        self,
        x: Tensor,
        layer: HostLayer,
        chosen: Tensor,
        activation: Activation = SILU,
        affines: Sequence[Affine] = NO_AFFINES,
    ) -> Tensor:
        """Each row has its members' results side by side, but only those of experts in the cache."""
        length, used, experts = x.length, chosen.width, self._schedule.read(chosen)

        def product(slab: HostSlab, parts: Any, source: rowwise.Quantized, out: Read, shared: int) -> None:
            options: dict[str, Any] = {"USED": used, "PARTS": len(parts), "SHARED": shared, "PTX": self._ptx}
            options |= {"OUTPUTS": MEMBER_OUTPUTS, "num_warps": MEMBER_OUTPUTS // 32}
            tiles = -(-slab.tiles * TILE // MEMBER_OUTPUTS)
            arguments = self._cache.slab(layer, slab), parts, source, experts, out, length.place
            self._schedule.launch(
                products.member_product,
                arguments,
                length,
                lambda rows: ((tiles, rows * used), options),
                meter.Meter(f"cached experts {slab.layout.kind}"),
            )

        return self._network(x, layer, used, product, activation, affines)

    def combine(
        self,
        layer: HostLayer,
        shares: Tensor,
        ours: Tensor,
        misses: Tensor | None = None,
        theirs: Tensor | None = None,
    ) -> Tensor:
        """What `Ops.experts` returns. `theirs` is laid out as `ours` is, and has the `misses`' results."""
        length, ((_, width),) = shares.length, layer.down.parts
        out, options = Tensor.new(length, width), {"USED": shares.width, "WIDTH": width}
        options |= {"PITCH": layer.down.tiles * TILE, "MIXED": misses is not None}
        others = self._schedule.read(theirs or ours), self._schedule.read(misses or ours)
        arguments = ours.node, *others, self._schedule.read(shares), out.node, length.place
        self._schedule.launch(
            rowwise.combine_members, arguments, length, lambda rows: ((rows, -(-width // PIECE)), options)
        )
        return out

    def streamed(
        self,
        x: Tensor,
        layer: HostLayer,
        choice: Choice[Tensor] | None,
        activation: Activation = SILU,
        affines: Sequence[Affine] = NO_AFFINES,
    ) -> Tensor:
        """`Ops.experts`, or with no `choice`, a dense layer's `down(glu(gate(x), up(x)))`."""
        length, used = x.length, choice.experts.width if choice else 1
        groups, readers = choice and self._sorted(layer, choice.experts), dict(self._last_readers)

        def product(slab: HostSlab, parts: Any, source: rowwise.Quantized, out: Read, shared: int) -> None:
            options = {"SHARED": shared, "OUTPUTS": BANDS.outputs, "BAND": BANDS.rows, "STAGES": BANDS.stages}
            options |= {"PARTS": len(parts), "num_warps": BANDS.warps}

            def shape(rows: int) -> Grid:
                bands = -(-min(rows, 2 * rows * used // layer.experts + 1) // BANDS.rows)
                return (-(-slab.tiles * TILE // BANDS.outputs), bands, layer.experts), options

            arguments = self._cache.slab(layer, slab), parts, source, groups, out, length.place
            read = meter.once(f"streamed {slab.layout.kind}", layer.experts * slab.lines * LINE, length)
            self._schedule.launch(products.band_product, arguments, length, shape, read)
            room, reader = "down" if slab is layer.down else "inputs", len(self._schedule.calls) - 1
            self._schedule.besides.append(self._stream(layer, slab, length, readers[room], reader))
            self._last_readers[room] = reader

        results = self._network(x, layer, used, product, activation, affines)
        if choice:
            return self.combine(layer, choice.shares, results)
        return results.columns(0, layer.down.parts[0][1])

    def _stream(self, layer: HostLayer, slab: HostSlab, length: Length, after: int, before: int) -> Beside:
        arguments = self._cache.slab(layer, slab), self._cache.source(slab), length.place
        options = {"EXPERTS": layer.experts, "num_warps": FETCHER_WARPS, "launch_pdl": False}
        call = Call(
            fetch.stream_slab, arguments, [length], lambda _: ((FETCHERS,), options), meter.Meter("fetch")
        )
        return Beside(call, after, before, self._cache.bus.beside)

    def _sorted(self, layer: HostLayer, chosen: Tensor) -> rowwise.Groups:
        length, options = chosen.length, {"USED": chosen.width, "num_warps": 8}
        sizes = length.capacity * chosen.width, 2 * layer.experts
        groups = rowwise.Groups(*(Place.new(size, torch.int32) for size in sizes))
        arguments = self._schedule.read(chosen), groups, self._cache.uses(layer), length.place
        self._schedule.launch(rowwise.sort_members, arguments, length, lambda _: ((layer.experts,), options))
        return groups

    def _network(
        self,
        x: Tensor,
        layer: HostLayer,
        used: int,
        product: Product,
        activation: Activation,
        affines: Sequence[Affine],
    ) -> Tensor:
        length, remaining = x.length, iter(affines)

        def multiplied(slab: HostSlab, source: rowwise.Quantized, shared: int) -> list[Read]:
            """Each matrix's results, a row a member."""
            out = Read(Place.new(length.capacity * used * slab.tiles * TILE), slab.tiles * TILE)
            parts = tuple(_part(*part, next(remaining), out) for part in slab.parts)
            product(slab, parts, source, out, shared)
            return [out._replace(at=out.at + first) for first, _ in slab.parts]

        source = self._rounded(rowwise.round_rows, (self._schedule.read(x),), length, 1, x.width)
        gates, ups = (results for slab in layer.inputs for results in multiplied(slab, source, used))
        numbers = activation.slope, activation.cubic, activation.shift, activation.limit
        curve = rowwise.Curve(*fixed_all(*map(float, numbers), activation.is_silu))
        source = self._rounded(rowwise.round_glu, (gates, ups, curve), length, used, layer.down.columns)
        (results,) = multiplied(layer.down, source, 1)
        return Tensor(results._replace(stride=used * results.stride), length, used * results.stride)

    def _rounded(
        self, kernel: Any, inputs: tuple[Any, ...], length: Length, used: int, width: int
    ) -> rowwise.Quantized:
        count, options = length.capacity * used * width, {"USED": used, "WIDTH": width}
        out = rowwise.Quantized(Place.new(count, torch.int8), Place.new(4 * count // STEP))
        arguments = *inputs, out, length.place
        self._schedule.launch(
            kernel, arguments, length, lambda rows: ((rows * used, -(-width // PIECE)), options)
        )
        return out
