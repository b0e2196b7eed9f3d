"""Profiling. MLX times no single kernel, so each op is evaluated before the next is described."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from forerun.backends.metal.graph import Graph
from forerun.contracts.batch import PAGE
from forerun.contracts.profile import OpCost, cells_read


def _attention_bytes(
    _: Any, cache: Any, rows: Any, scale: float, window: int = 0, *_rest: Any, **_named: Any
) -> int:
    slots, cells, kv_lens = (np.asarray(each).tolist() for each in (rows.slots, rows.cells, rows.kv_lens))
    return int(cells_read(slots, cells, kv_lens, window) * 2 * cache.keys.nbytes // PAGE)


def _product_bytes(x: Any, matrix: Any, residual: Any = None) -> int:
    return sum(part.nbytes for part in matrix) if len(x) else 0


def _expert_bytes(_: Any, bank: Any, choice: Any, activation: Any = None) -> int:
    touched = len(np.unique(np.asarray(choice.experts)))
    return sum(part.nbytes // part.stored.shape[0] * touched for part in bank)


_READS: dict[str, Callable[..., int]] = {
    "linear": _product_bytes,
    "linears": _product_bytes,
    "block_linear": lambda x, matrices: sum(_product_bytes(x, matrix) for matrix in matrices),
    "experts": _expert_bytes,
    "attention": _attention_bytes,
    "convolve": lambda x, weights, cache, rows: len(rows.runs) * cache.inputs.nbytes,
    "delta_rule": lambda inputs, cache, rows: len(rows.runs) * cache.matrices.nbytes,
}


class Meter:
    """Stands in for the ops that it is given."""

    def __init__(self, ops: Graph) -> None:
        self._ops = ops
        self.costs: list[OpCost] = []

    def __getattr__(self, op: str) -> Callable[..., Any]:
        return partial(self._call, op)

    def _call(self, op: str, *arguments: Any, **named: Any) -> Any:
        before = time.perf_counter()
        result = getattr(self._ops, op)(*arguments, **named)
        self._ops.evaluate(result)
        seconds = time.perf_counter() - before
        self.costs.append(OpCost(op, seconds, _READS[op](*arguments, **named) if op in _READS else 0))
        return result
