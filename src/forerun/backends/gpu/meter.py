"""What each launch is called in a profile, and how much it has to read."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from numpy.typing import NDArray

from forerun.backends.gpu.tensor import Length, Tensor
from forerun.core.batch import Rows
from forerun.core.extras import Sight
from forerun.core.ops import Pooled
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


def for_experts(label: str, nbytes: int, share: float, length: Length) -> Meter:
    """Only the card knows the choices, so this is what rows that choose independently would read."""
    return Meter(label, lambda given: round(nbytes * (1 - (1 - share) ** given.counts[length])))


def _pooled_bytes(given: Given, spec: Pooled, rows: Rows[Tensor], most: int = 0) -> int:
    groups = given.arrays.get(rows.horizons, given.arrays[rows.cells] + 1) // spec.ratio
    return 2 * spec.width * int(groups.clip(0, most or spec.reach or None).sum())


def for_each_group(label: str, spec: Pooled, rows: Rows[Tensor]) -> Meter:
    return Meter(label, lambda given: _pooled_bytes(given, spec, rows))


def for_each_latent(label: str, sight: Sight, rows: Rows[Tensor]) -> Meter:
    def read(given: Given) -> int:
        near = far = 0
        if sight.ring:
            spec = sight.ring.spec
            near = 2 * spec.width * int((given.arrays[rows.cells] + 1).clip(0, spec.span).sum())
        if sight.pooled:
            far = _pooled_bytes(given, sight.pooled.spec, rows, sight.chosen.width if sight.chosen else 0)
        return near + far

    return Meter(label, read)
