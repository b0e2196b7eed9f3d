"""The card's memory for offloaded layers: room to stream one layer through, and then slots for experts.

The table of slots changes only between steps, in the queue's order. An expert is struck from it before its
slot is overwritten, and its successor is entered once it has arrived.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray

from forerun.backends.cpu.memory import LINE
from forerun.backends.gpu.device import Device, Launch, Start
from forerun.backends.gpu.kernels.common import fixed_all
from forerun.backends.gpu.memory import Place
from forerun.backends.gpu.offload import policy
from forerun.backends.gpu.offload.bus import Bus
from forerun.backends.gpu.offload.kernels import fetch
from forerun.backends.gpu.offload.kernels.slabs import Slab
from forerun.backends.gpu.offload.layers import VECTOR, HostLayer, HostSlab, streaming_bytes, streaming_lines

FETCHERS, FETCHER_WARPS = 16, 8
"""Programs that copy at once. They fill the bus, and leave most of the card to the step."""


class ExpertCache:
    def __init__(self, device: Device, bus: Bus, layers: Sequence[HostLayer], room: int) -> None:
        """It takes `streaming_bytes(layers)`, and up to `room` for slots. The CPU has loaded them."""
        self.bus, self._device, self._layers = bus, device, layers
        counts = [layer.experts for layer in layers]
        self._streamed_down, _ = streaming_lines(layers)
        self._firsts = dict(zip(layers, accumulate(counts, initial=0), strict=False))
        self._pools = policy.pools_for([layer.expert_bytes for layer in layers], counts, room)
        self.nbytes = streaming_bytes(layers) + sum(pool.slots * pool.nbytes for pool in self._pools)
        self._memory = Place.of(device.zeros(self.nbytes), torch.int32)
        self._slabs = {slab: number for number, slab in enumerate(s for each in layers for s in each.slabs)}
        self._sources = self._lock()
        self._pieces = -(-max(slab.lines for slab in self._slabs) * LINE // VECTOR // fetch.PIECE.value)
        kinds = {slab.layout.kind: slab for slab in self._slabs}
        self._tables = {kind: self._upload(slab.table(), torch.int32) for kind, slab in kinds.items()}

        self._slots, self._uses = (_Twins(device, sum(counts)) for _ in range(2))
        self._orders = _Twins(device, 3 * sum(len(layer.slabs) * layer.experts for layer in layers))
        self._templates, self._layer_of = self._order_templates(), np.repeat(np.arange(len(layers)), counts)
        self._popularity, self._counted = (
            policy.Popularity(self._pools, sum(counts)),
            np.zeros(sum(counts), np.int32),
        )
        self.hits = self.misses = 0
        """Of rows' choices, up to the last look at the counts."""
        self._rest = 0
        """The steps to let pass before the next look."""
        self._done: Callable[[], bool] = lambda: True
        self._next: Callable[[], None] = self._count
        self._fill()

    def _upload(self, values: NDArray[np.integer], dtype: torch.dtype) -> Place:
        return Place.of(self._device.upload(values.ravel().view(np.uint8)), dtype)

    def _lock(self) -> Place:
        addresses, base = self.bus.lock([each.slab.buffer for each in self._slabs]), self._memory.tensor()
        sources = [each.source(addresses[each.slab.buffer] - base.data_ptr()) for each in self._slabs]
        return self._upload(np.array(sources, np.int64), torch.int64)

    def _order_templates(self) -> NDArray[np.int32]:
        """`[layers, 3 slabs, 3]`, to which an expert's number and line are added. -1 marks no slab."""
        templates = np.full((len(self._layers), 3, 3), -1, np.int32)
        for rows, layer in zip(templates, self._layers, strict=True):
            for row, slab in zip(rows, layer.slabs, strict=False):
                row[:] = self._slabs[slab], -self._firsts[layer], layer.offset(slab)
        return templates

    def slots(self, layer: HostLayer) -> Place:
        return self._slots.place + self._firsts[layer]

    def uses(self, layer: HostLayer) -> Place:
        """`[experts]`, for kernels to count in."""
        return self._uses.place + self._firsts[layer]

    def source(self, slab: HostSlab) -> Place:
        return self._sources + len(fetch.Source._fields) * self._slabs[slab]

    def slab(self, layer: HostLayer, slab: HostSlab) -> Slab:
        offset = layer.offset(slab)
        streamed = self._streamed_down if slab is layer.down else layer.experts * offset
        lines, tiles, blocks = fixed_all(slab.lines, slab.tiles, slab.layout.blocks(slab.columns))
        table = self._tables[slab.layout.kind]
        return Slab(
            self._memory, self.slots(layer), table, offset, streamed, lines, tiles, blocks, slab.format
        )

    @property
    def cached(self) -> NDArray[np.bool_]:
        """For each expert of each layer."""
        return self._slots.host >= 0

    def tend(self) -> None:
        """Call this between steps. It never waits, and follows the experts' use a little at a time."""
        if self._done():
            self._next()

    def _fill(self) -> None:
        """Nothing is known yet, so every layer gets the same share."""
        self._slots.host[:] = -1
        experts = np.concatenate([pool.experts[: pool.slots] for pool in self._pools])
        sizes = np.concatenate([np.full(pool.slots, pool.nbytes // LINE) for pool in self._pools])
        lines = streaming_bytes(self._layers) // LINE + np.cumsum(sizes) - sizes
        self._fetch(experts, lines)()
        self._enter(experts, lines)
        self._device.wait()

    def _fetch(self, experts: NDArray[np.intp], lines: NDArray[np.integer]) -> Start:
        orders = self._templates[self._layer_of[experts]]
        orders[:, :, 1] += experts[:, None]
        orders[:, :, 2] += lines[:, None]
        orders = orders[orders[:, :, 0] >= 0]
        self._orders.host[: orders.size] = orders.ravel()
        self._orders.send(orders.size)
        arguments = (
            self._memory.tensor(),
            self._sources.tensor(),
            self._orders.card,
            len(orders),
            self._pieces,
        )
        return Launch(fetch.fetch_experts, (FETCHERS,), arguments, {"num_warps": FETCHER_WARPS}).__call__

    def _count(self) -> None:
        if self._rest:
            self._rest -= 1
        else:
            self._uses.receive()
            self._done, self._next = self.bus.mark(), self._swap

    def _swap(self) -> None:
        uses, cached = self._uses.host - self._counted, self.cached  # the counts may wrap
        self._counted += uses
        self.hits, self.misses = self.hits + int(uses[cached].sum()), self.misses + int(uses[~cached].sum())
        self._popularity.add(uses)
        arriving, leaving = self._popularity.swaps(cached, policy.SWAP_BYTES)
        if len(arriving) <= policy.CALM_SHARE * cached.sum():
            self._rest = policy.CALM_STEPS
        if not len(arriving):
            self._next = self._count
            return
        lines = self._slots.host[leaving]
        self._slots.host[leaving] = -1
        self._slots.send()
        fork, _ = self.bus.beside(self._fetch(arriving, lines))
        fork()
        self._done, self._next = self.bus.mark(beside=True), partial(self._enter, arriving, lines)

    def _enter(self, experts: NDArray[np.intp], lines: NDArray[np.integer]) -> None:
        self._slots.host[experts] = lines
        self._slots.send()
        self._next = self._count

    def close(self) -> None:
        self._device.wait()
        self.bus.unlock()


class _Twins:
    """Integers on the card and on the host. Copies are only queued, so the host's must rest meanwhile."""

    def __init__(self, device: Device, count: int) -> None:
        self.place = Place.of(device.zeros(4 * count), torch.int32)
        self.card, self._pinned = self.place.tensor(), device.pinned(4 * count).view(torch.int32)
        self.host: NDArray[np.int32] = self._pinned.numpy()

    def send(self, count: int | None = None) -> None:
        self.card[:count].copy_(self._pinned[:count], non_blocking=True)

    def receive(self) -> None:
        self._pinned.copy_(self.card, non_blocking=True)
