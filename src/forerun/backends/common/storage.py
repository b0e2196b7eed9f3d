"""The layout of a `State` whose kernels address memory directly.

Each page, state and log is one run of memory across all layers. So one copy moves it, and on a host only
those in use are resident.
"""

from abc import ABC, abstractmethod
from typing import Generic, NamedTuple, TypeVar

from forerun.contracts.state import NO_RECURRENCE, Cache, LayerState, Recurrence, StateSpec


class Sizes(NamedTuple):
    """In bytes: of one page, one recurrent state, and one log."""

    page: int = 0
    state: int = 0
    log: int = 0


class Pool(ABC):
    """Equal items of `size` bytes, each of which is shared out among the layers."""

    def __init__(self, size: int) -> None:
        self.size, self._claimed = size, 0

    def claim(self, nbytes: int) -> int:
        """The offset of the next part of an item."""
        self._claimed += nbytes
        return self._claimed - nbytes

    @abstractmethod
    def copy(self, source: int, target: int) -> None: ...

    @abstractmethod
    def read(self, item: int) -> bytes: ...

    @abstractmethod
    def write(self, item: int, data: bytes) -> None: ...


P = TypeVar("P", bound=Pool)


class FlatState(ABC, Generic[P]):
    def __init__(self, spec: StateSpec, pages: int, recurrence: Recurrence) -> None:
        self._recurrence = recurrence
        counts = pages, recurrence.states, recurrence.logs
        self._pages, self._states, self._logs = map(self._pool, counts, self._totals(spec, recurrence))
        self.caches = [*map(self._cache, spec)]
        self.copy_page, self.read_page, self.write_page = (
            self._pages.copy,
            self._pages.read,
            self._pages.write,
        )
        self.read_recurrent, self.write_recurrent = self._states.read, self._states.write

    @staticmethod
    @abstractmethod
    def _sizes(layer: LayerState, recurrence: Recurrence) -> Sizes:
        """What `_cache` claims for this layer."""

    @abstractmethod
    def _pool(self, count: int, size: int) -> P: ...

    @abstractmethod
    def _cache(self, layer: LayerState) -> Cache: ...

    @classmethod
    def _totals(cls, spec: StateSpec, recurrence: Recurrence) -> Sizes:
        return Sizes(*map(sum, zip(*(cls._sizes(layer, recurrence) for layer in spec), strict=True)))

    @classmethod
    def page_bytes(cls, spec: StateSpec) -> int:
        return cls._totals(spec, NO_RECURRENCE).page

    @classmethod
    def recurrent_bytes(cls, spec: StateSpec, recurrence: Recurrence) -> int:
        sizes = cls._totals(spec, recurrence)
        return recurrence.states * sizes.state + recurrence.logs * sizes.log
