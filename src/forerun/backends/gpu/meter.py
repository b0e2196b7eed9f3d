"""What each launch is called in a profile, and how much it has to read."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from numpy.typing import NDArray

from forerun.backends.gpu.tensor import Length, Tensor
from forerun.core.batch import Rows
from forerun.core.profile import cells_read


class Given(NamedTuple):
    """One call's inputs."""

    arrays: Mapping[Tensor, NDArray[Any]]
    counts: Mapping[Length, int]


class Meter(NamedTuple):
    label: str
    nbytes: Callable[[Given], int] = lambda _: 0


def once(label: str, nbytes: int, length: Length) -> Meter:
    return Meter(label, lambda given: nbytes * min(1, given.counts[length]))


def for_each(label: str, nbytes: int, length: Length) -> Meter:
    return Meter(label, lambda given: nbytes * given.counts[length])


def for_each_cell(label: str, nbytes: int, rows: Rows[Tensor], window: int) -> Meter:
    def read(given: Given) -> int:
        """Horizons that the step works out itself count as causal."""
        slots, cells = given.arrays[rows.slots], given.arrays[rows.cells]
        horizons = given.arrays.get(rows.horizons, cells + 1)
        return nbytes * cells_read(slots.tolist(), cells.tolist(), horizons.tolist(), window)

    return Meter(label, read)
