"""What a backend tells of a program's call while it is profiled."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias


class OpCost(NamedTuple):
    op: str
    """The backend's own name for an op, or for several that it runs as one. A name may come again."""
    seconds: float
    nbytes: int
    """The weights, K/V or recurrent state that it has to read, each byte once. Activations do not count."""


class Timing(NamedTuple):
    """Both times are `time.perf_counter`'s."""

    started: float
    """When the device got the work, with the inputs in place."""
    finished: float
    """When it was done, before the results were read."""
    ops: Sequence[OpCost]


Watch: TypeAlias = Callable[[Timing], None]


def cells_read(slots: Iterable[int], cells: Iterable[int], kv_lens: Iterable[int], window: int) -> int:
    """The K/V cells that any of these rows attends to."""
    spans: dict[int, tuple[int, int]] = {}
    for slot, cell, kv_len in zip(slots, cells, kv_lens, strict=True):
        start = max(0, cell + 1 - window) if window else 0
        first, end = spans.get(slot, (start, kv_len))
        spans[slot] = min(first, start), max(end, kv_len)
    return sum(max(0, end - first) for first, end in spans.values())
