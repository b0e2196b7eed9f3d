"""What lives on one device, and a `State` whose layers live on several."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from forerun.contracts.backend import Backend
from forerun.contracts.state import Recurrence, State, StateSpec


@dataclass(frozen=True, eq=False)
class Resident:
    """One device's matrix, bank, cache, state or buffer."""

    handle: Any
    device: int
    home: int
    """The device of its layer, which differs for feed-forward weights that are kept on the CPU."""
    parts: int = 1


def by_device(spec: StateSpec) -> dict[int, StateSpec]:
    """Each device's layers, as it takes them."""
    devices = sorted({layer.device for layer in spec})
    return {n: tuple(replace(layer, device=0) for layer in spec if layer.device == n) for n in devices}


class SplitState:
    """A page or a recurrent state is the devices' parts of it, end to end."""

    def __init__(
        self, backends: Sequence[Backend], spec: StateSpec, pages: int, recurrence: Recurrence
    ) -> None:
        states = {n: backends[n].state(layers, pages, recurrence) for n, layers in by_device(spec).items()}
        unclaimed = {n: iter(state.caches) for n, state in states.items()}
        self._states: list[State] = [*states.values()]
        self.parts = [Resident(state, n, n) for n, state in states.items()]
        self.caches = [Resident(next(unclaimed[layer.device]), layer.device, layer.device) for layer in spec]
        self._page_sizes = [backends[n].page_bytes(layers) for n, layers in by_device(spec).items()]
        self._state_sizes: list[int] = []

    def copy_page(self, source: int, target: int) -> None:
        for state in self._states:
            state.copy_page(source, target)

    def read_page(self, page: int) -> bytes:
        return b"".join(state.read_page(page) for state in self._states)

    def write_page(self, page: int, data: bytes) -> None:
        for state, size in zip(self._states, self._page_sizes, strict=True):
            state.write_page(page, data[:size])
            data = data[size:]

    def read_recurrent(self, state: int) -> bytes:
        return b"".join(each.read_recurrent(state) for each in self._states)

    def write_recurrent(self, state: int, data: bytes) -> None:
        self._state_sizes = self._state_sizes or [len(each.read_recurrent(state)) for each in self._states]
        for each, size in zip(self._states, self._state_sizes, strict=True):
            each.write_recurrent(state, data[:size])
            data = data[size:]
