"""Counts the experts that a step's rows are really routed to."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from forerun.contracts.drafter import Draft, Drafter
from forerun.contracts.model import Forward, Model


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


class Watched(Drafter):
    """Give an engine its `model`, and itself as a drafter: as a consumer, it brings the choices back."""

    name, pace, taps = "watched", "free", ()

    def __init__(self, model: Model) -> None:
        self.distinct: list[int] = []
        """For each layer, in the last step."""
        self.model, self.consumer, self.state = _Routed(model), self, ()

    def bind(self, caches: Sequence[Any]) -> None:
        """It keeps no state."""

    def consume(self, *_: Any) -> tuple[Any, ...]:
        return tuple(self.model.choices)

    def alight(self, luggage: Sequence[np.ndarray]) -> None:
        self.distinct = [len(np.unique(experts)) for experts in luggage]

    def propose(self, sequences: Sequence[Any], *_: Any) -> list[Draft]:
        return [Draft() for _ in sequences]


class _Routed:
    def __init__(self, model: Model) -> None:
        self._model, self.choices = model, []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def forward(self, ops: Any, *arguments: Any) -> Forward:
        self.choices = []
        return self._model.forward(_Noting(ops, self.choices), *arguments)
