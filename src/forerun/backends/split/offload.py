"""Experts on the CPU that the card may also compute, with the same bits.

The card keeps the busiest ones, and the CPU computes the others at the same time. For a long prompt the card
fetches those others too, a layer ahead of its own work.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from forerun.backends.gpu.backend import GpuBackend
from forerun.backends.gpu.offload.bus import Bus
from forerun.backends.gpu.offload.cache import ExpertCache
from forerun.backends.gpu.offload.layers import HostLayer, streaming_bytes
from forerun.backends.gpu.offload.ops import OffloadRecorder
from forerun.backends.split.experts import FEW_DENSE_ROWS, FEW_ROWS, HostExperts, affines_on
from forerun.contracts.errors import CapacityError
from forerun.contracts.ops import NO_AFFINES, SILU, Activation, Affine, Bank, Choice

if TYPE_CHECKING:
    from forerun.backends.split.link import Crossing

_log = logging.getLogger(__name__)


class OffloadedExperts(HostExperts):
    few_rows: int = FEW_ROWS

    def __init__(self, card: GpuBackend, room: int, bus: Callable[[], Bus] = Bus) -> None:
        """`room` is the card's bytes for streaming and for the cache. It goes to the first load's banks."""
        self._card, self._room, self._bus = card, room, bus
        self._layers: dict[Bank, HostLayer] = {}
        self._recorders: WeakKeyDictionary[Any, OffloadRecorder] = WeakKeyDictionary()
        self.cache: ExpertCache | None = None

    def load(self, banks: Sequence[Bank]) -> None:
        layers = {bank: HostLayer.of(bank.inputs, bank.down) for bank in banks}
        layers = {bank: layer for bank, layer in layers.items() if layer.supported}
        if self.cache or not layers or (room := self._room - streaming_bytes([*layers.values()])) < 0:
            return
        bus = self._bus()
        try:
            self.cache, self._layers = ExpertCache(self._card.device, bus, [*layers.values()], room), layers
            if all(layer.experts == 1 for layer in layers.values()):
                self.few_rows = min(self.few_rows, FEW_DENSE_ROWS)
        except CapacityError as error:
            bus.unlock()
            _log.warning("The CPU computes all of its experts itself, which is slower: %s", error)

    def record(
        self,
        crossing: "Crossing",
        x: Any,
        bank: Bank,
        choice: Choice[Any] | None,
        activation: Activation = SILU,
        affines: Sequence[Affine] = NO_AFFINES,
        *,
        many: bool,
    ) -> Callable[[], Any]:
        if not self.cache or bank not in self._layers or not (many or choice):
            return super().record(crossing, x, bank, choice, activation, affines, many=many)
        layer, schedule = self._layers[bank], crossing.card.schedule
        fresh = OffloadRecorder(schedule, self.cache, self._card.device.tuning.ptx)
        card, x = self._recorders.setdefault(crossing.link, fresh), schedule.stored(x)
        on_card = affines_on(self._card, affines)
        if many or not choice:
            return partial(card.streamed, x, layer, choice, activation, on_card)
        misses = card.misses(layer, choice.experts)
        rows, missed = crossing.to_host(x, misses)
        ours = card.cached_experts(x, layer, choice.experts, activation, on_card)
        theirs, target = crossing.shared_rows(ours.width)
        on_host = affines_on(crossing.link.host, affines)
        crossing.host.each_expert(target, rows, bank, missed, activation, on_host)
        # The misses come back only to say that their results are there.
        return lambda: card.combine(layer, choice.shares, ours, crossing.to_card(missed)[0], theirs)

    def stepped(self) -> None:
        if self.cache:
            self.cache.tend()

    def close(self) -> None:
        if self.cache:
            self.cache.close()
