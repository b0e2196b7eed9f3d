"""Counts the experts that a step's rows are really routed to."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from forerun.cache.pages import pool_pages
from forerun.contracts.backend import Backend
from forerun.contracts.batch import Rows, Run
from forerun.contracts.model import Model
from forerun.contracts.state import Recurrence


class _Noting:
    """Ops that keep what `route` chose."""

    def __init__(self, ops: Any, choices: list[Any]) -> None:
        self._ops, self._choices = ops, choices

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def route(self, *arguments: Any, **named: Any) -> Any:
        choice = self._ops.route(*arguments, **named)
        self._choices.append(choice.experts)
        return choice


def chosen_experts(backend: Backend, model: Model, prompt: Sequence[int]) -> list[Any]:
    """`[rows, used]` for each layer that has experts."""
    pages = pool_pages(len(prompt))
    state, cells = backend.state(model.state, pages, Recurrence(1, 1)), np.arange(len(prompt), dtype=np.int32)
    runs = np.array([Run(0, len(prompt), len(prompt), -1, 0, 0, 0)], np.int32)
    table = np.arange(pages, dtype=np.int32)[None]
    rows = Rows(np.array(prompt, np.int32), cells, 0 * cells, cells, cells + 1, table, runs)

    def step(ops: Any, rows: Rows[Any]) -> list[Any]:
        model.forward(_Noting(ops, choices := []), rows, state.caches)
        return choices

    return [*map(np.array, backend.compile(step, rows)(rows))]


def distinct_experts(
    backend: Backend, model: Model, prompt: Sequence[int], counts: Sequence[int]
) -> list[list[int]]:
    """For the last so many rows of the prompt, how many experts they choose between them in each layer."""
    layers = chosen_experts(backend, model, prompt)
    return [[len(np.unique(experts[-count:])) for experts in layers] for count in counts]
