"""Rotary position embeddings. Every kind of scaling comes down to a frequency a pair, and one magnitude."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from forerun.contracts.backend import Backend
from forerun.contracts.batch import Tensor
from forerun.contracts.ops import Ops


@dataclass(frozen=True)
class Rope:
    base: float
    scaling: str
    """`none`, `linear`, `llama3`, `yarn`, `proportional` or `longrope`."""
    frequencies: tuple[float, ...] = field(repr=False)
    """Radians a position for each pair of columns, after scaling."""
    magnitude: float = 1.0
    """Multiplies the cosines and sines."""
    reach: int = 0
    """The context that YaRN extends the model to, which configs often leave unstated."""
    original: int = 0
    """The context of the first training, where one of the next two fields needs it."""
    long_frequencies: tuple[float, ...] = field(default=(), repr=False)
    """LongRoPE's, for a context above `original`. They then hold at every position, so K/V stay valid."""
    query_growth: float = 0
    """Queries are also multiplied by `1 + query_growth * log(1 + position // original)`."""

    @property
    def for_keys(self) -> "Rope":
        return replace(self, query_growth=0) if self.query_growth else self

    def frequencies_for(self, context: int) -> tuple[float, ...]:
        return (
            self.long_frequencies if self.long_frequencies and context > self.original else self.frequencies
        )

    def table(self, positions: int) -> NDArray[np.float32]:
        """`[positions, 2 * pairs]`: cosines, then sines, as `Ops.rope` takes them."""
        # The angles are rounded to F32, as they were in training.
        frequencies = np.array(self.frequencies_for(positions), np.float32)
        angles = np.outer(np.arange(positions, dtype=np.float32), frequencies)
        table = np.empty((positions, 2, len(self.frequencies)), np.float32)
        np.cos(angles, out=table[:, 0], dtype=np.float64)
        np.sin(angles, out=table[:, 1], dtype=np.float64)
        table *= np.float32(self.magnitude)
        if self.query_growth:
            growth = 1 + self.query_growth * np.log1p(np.arange(positions) // self.original)
            table *= growth.astype(np.float32)[:, None, None]
        return table.reshape(positions, -1)


CosSin: TypeAlias = Mapping[Rope, Tensor]
"""For each RoPE of a model, the cosines and sines of a step's rows."""


class RopeTables:
    """For positions below `context`."""

    def __init__(self, backend: Backend, ropes: Iterable[Rope], context: int) -> None:
        self.tables = {rope: backend.constant(rope.table(context)) for rope in ropes}

    def at(self, ops: Ops, positions: Tensor) -> CosSin:
        return {rope: ops.take(table, positions) for rope, table in self.tables.items()}
