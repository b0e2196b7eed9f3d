"""Sums a recorded step's phases by op, and works out from their arguments what they read."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.backends.cpu import calls
from forerun.backends.cpu.layout import TILE, Layout
from forerun.backends.cpu.memory import Place
from forerun.backends.cpu.recorder import Call, Phase
from forerun.contracts.kv_types import Coding
from forerun.contracts.profile import OpCost, cells_read


class _Units(NamedTuple):
    """A count that differs from call to call. Layers that share one have it worked out once."""

    count: Callable[..., int]
    arguments: tuple[Any, ...]


def _rows(length: Place) -> int:
    return int(length.buffer.bytes.view(np.int64)[0])


def _any_rows(length: Place) -> int:
    return min(1, _rows(length))


def _cells(rows: calls.Cells, window: int) -> int:
    def column(view: calls.Ints) -> list[int]:
        values = view.data.buffer.bytes[view.data.offset :].view(np.int32)
        return list(values[:: view.stride][: _rows(view.length)].tolist())

    return cells_read(column(rows.slots), column(rows.cells), column(rows.kv_lens), window)


def _reads(call: Call) -> tuple[int, _Units] | None:
    """Bytes for each unit."""
    match call.arguments:
        case calls.Product(out=out, weights=weights):
            return weights.data.buffer.nbytes, _Units(_any_rows, (out.length,))
        case calls.GroupProduct(weights=weights, groups=groups, tiles=tiles):
            return weights.data.buffer.nbytes * tiles // weights.tiles, _Units(_rows, (groups.length,))
        case calls.Attend(pages=pages, rows=rows, window=window) if call.kernel != "attention.gather":
            return sum(Coding(bits).nbytes(pages.heads * pages.head_dim) for bits in pages[-2:]), _Units(
                _cells, (rows, window)
            )
        case calls.DeltaRule(runs=runs, values=values, key_dim=key_dim):
            return 4 * key_dim * values.width, _Units(_rows, (runs.length,))
        case calls.Convolve(runs=runs, x=x, weights=weights):
            return 4 * (_rows(weights.length) - 1) * x.width, _Units(_rows, (runs.length,))
    return None


def _name(call: Call) -> str:
    """A product is named by its shape, which tells a layer's projections apart."""
    _, name, *kind = call.kernel.split(".")
    if isinstance(call.arguments, calls.Product):
        _, _, tiles, blocks = call.arguments.weights
        return f"linear {kind[0]} {tiles * TILE}x{blocks * Layout(kind[0], 1).block}"
    if isinstance(call.arguments, calls.GroupProduct):
        columns = call.arguments.weights.blocks * Layout(kind[0], 1).block
        return f"experts {kind[0]} {call.arguments.tiles * TILE}x{columns}"
    return {"attend": "attention", "store_cells": "store"}.get(name, name)


class Meter:
    def __init__(self, phases: Sequence[Phase]) -> None:
        names = ["+".join(dict.fromkeys(map(_name, phase.calls))) for phase in phases]
        self._ops = list(dict.fromkeys(names))
        self._op_of_phase = np.array([*map(self._ops.index, names)], np.intp)
        self._reads: dict[_Units, Counter[int]] = {}
        for op, phase in zip(self._op_of_phase.tolist(), phases, strict=True):
            for nbytes, units in filter(None, map(_reads, phase.calls)):
                self._reads.setdefault(units, Counter())[op] += nbytes

    def costs(self, phase_seconds: NDArray[np.float64]) -> list[OpCost]:
        """Of the call that has just ended, whose inputs are still in place."""
        totals = [0] * len(self._ops)
        for (count, arguments), by_op in self._reads.items():
            units = count(*arguments)
            for op, nbytes in by_op.items():
                totals[op] += units * nbytes
        return [*map(OpCost, self._ops, np.bincount(self._op_of_phase, phase_seconds).tolist(), totals)]
