"""What each launch is called in a profile, and how much it has to read."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from numpy.typing import NDArray

from forerun.backends.gpu.tensor import Length, Tensor
from forerun.contracts.batch import Rows
from forerun.contracts.latent import LatentKV
from forerun.contracts.profile import cells_read
from forerun.contracts.state import Pooled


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
        """Rows whose `kv_lens` the step works out itself count as causal."""
        slots, cells = given.arrays[rows.slots], given.arrays[rows.cells]
        kv_lens = given.arrays.get(rows.kv_lens, cells + 1)
        return nbytes * cells_read(slots.tolist(), cells.tolist(), kv_lens.tolist(), window)

    return Meter(label, read)


def for_experts(label: str, nbytes: int, share: float, length: Length) -> Meter:
    """Only the card knows the choices, so this is what rows that choose independently would read."""
    return Meter(label, lambda given: round(nbytes * (1 - (1 - share) ** given.counts[length])))


def _pooled_bytes(given: Given, spec: Pooled, rows: Rows[Tensor], most: int = 0) -> int:
    groups = given.arrays.get(rows.kv_lens, given.arrays[rows.cells] + 1) // spec.ratio
    return 2 * spec.width * int(groups.clip(0, most or spec.reach or None).sum())


def for_each_group(label: str, spec: Pooled, rows: Rows[Tensor]) -> Meter:
    return Meter(label, lambda given: _pooled_bytes(given, spec, rows))


def for_each_latent(label: str, latent_kv: LatentKV, rows: Rows[Tensor]) -> Meter:
    def read(given: Given) -> int:
        near = far = 0
        if latent_kv.ring:
            spec = latent_kv.ring.spec
            near = 2 * spec.width * int((given.arrays[rows.cells] + 1).clip(0, spec.span).sum())
        if latent_kv.pooled:
            far = _pooled_bytes(
                given, latent_kv.pooled.spec, rows, latent_kv.chosen.width if latent_kv.chosen else 0
            )
        return near + far

    return Meter(label, read)
