"""Pages and recurrent state, as plain arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from forerun.backends.reference.arrays import Floats
from forerun.backends.reference.latent.ops import PooledCache, RingCache
from forerun.contracts.state import KeyValues, Recurrence, Recurrent


@dataclass(frozen=True)
class PagedCache:
    """Quantized cells are kept as the floats that they stand for, still rotated."""

    spec: KeyValues
    keys: Floats
    """`[pages, PAGE, heads, head_dim]`, as are the values."""
    values: Floats


@dataclass(frozen=True)
class RecurrentCache:
    """A recurrent layer's storage. A log is the list of what each draft row left."""

    spec: Recurrent
    recurrence: Recurrence
    inputs: Floats
    """`[states, taps - 1, columns]`"""
    matrices: Floats
    """`[states, value heads, key_dim, value_dim]`"""
    input_logs: dict[int, Floats] = field(default_factory=dict)
    matrix_logs: dict[int, list[Any]] = field(default_factory=dict)

    @classmethod
    def new(cls, spec: Recurrent, recurrence: Recurrence) -> "RecurrentCache":
        shapes = (spec.taps - 1, sum(spec.widths)), (spec.value_heads, spec.key_dim, spec.value_dim)
        inputs, matrices = (np.zeros((recurrence.states, *shape), np.float32) for shape in shapes)
        return cls(spec, recurrence, inputs, matrices)

    def keep(self, log: int, drafts: Sequence[int]) -> None:
        """Leave only these drafts in the log."""
        logged = [draft for draft in drafts if draft < self.recurrence.depth]
        self.input_logs[log] = self.input_logs[log][logged]
        self.matrix_logs[log] = [self.matrix_logs[log][draft] for draft in logged]


def _fill(parts: Sequence[Floats], data: bytes) -> None:
    values = np.frombuffer(data, np.float32)
    for part in parts:
        part[...], values = values[: part.size].reshape(part.shape), values[part.size :]


@dataclass(frozen=True)
class Storage:
    caches: Sequence[object]

    def copy_page(self, source: int, target: int) -> None:
        self.write_page(target, self.read_page(source))

    def read_page(self, page: int) -> bytes:
        return b"".join(part.tobytes() for part in self._page(page))

    def write_page(self, page: int, data: bytes) -> None:
        _fill(self._page(page), data)

    def read_recurrent(self, state: int) -> bytes:
        return b"".join(part.tobytes() for part in self._recurrent(state))

    def write_recurrent(self, state: int, data: bytes) -> None:
        _fill(self._recurrent(state), data)

    def _page(self, page: int) -> list[Floats]:
        pooled = [cache.rows[page] for cache in self.caches if isinstance(cache, PooledCache)]
        return pooled + [
            part[page] for c in self.caches if isinstance(c, PagedCache) for part in (c.keys, c.values)
        ]

    def _recurrent(self, state: int) -> list[Floats]:
        rings = [cache.rows[state] for cache in self.caches if isinstance(cache, RingCache)]
        return rings + [
            part[state]
            for c in self.caches
            if isinstance(c, RecurrentCache)
            for part in (c.inputs, c.matrices)
        ]
