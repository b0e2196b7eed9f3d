"""Rotary position embeddings. Every kind of scaling comes down to a frequency a pair, and one magnitude."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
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
    """`none`, `linear`, `llama3` or `yarn`."""
    frequencies: tuple[float, ...] = field(repr=False)
    """Radians a position for each pair of columns, after scaling."""
    magnitude: float = 1.0
    """Multiplies the cosines and sines."""
    reach: int = 0
    """The context that YaRN extends the model to, which configs often leave unstated."""

    def table(self, positions: int) -> NDArray[np.float32]:
        """`[positions, 2 * pairs]`: cosines, then sines, as `Ops.rope` takes them."""
        # The angles are rounded to F32, as they were in training.
        angles = np.outer(np.arange(positions, dtype=np.float32), np.array(self.frequencies, np.float32))
        table = np.empty((positions, 2, len(self.frequencies)), np.float32)
        np.cos(angles, out=table[:, 0], dtype=np.float64)
        np.sin(angles, out=table[:, 1], dtype=np.float64)
        table *= np.float32(self.magnitude)
        return table.reshape(positions, -1)


CosSin: TypeAlias = Mapping[Rope, Tensor]
"""For each RoPE of a model, the cosines and sines of a step's rows."""


class RopeTables:
    """For positions below `context`."""

    def __init__(self, backend: Backend, ropes: Iterable[Rope], context: int) -> None:
        self.tables = {rope: backend.constant(rope.table(context)) for rope in ropes}

    def at(self, ops: Ops, positions: Tensor) -> CosSin:
        return {rope: ops.take(table, positions) for rope, table in self.tables.items()}
