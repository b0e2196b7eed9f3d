"""Reads the keywords of several schemas that apply at once, within a budget of work."""

import time
from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from forerun.text.tools.schema.patterns import problem

if TYPE_CHECKING:
    from referencing._core import Resolver

MAX_STEPS = 200_000
"""For one schema. A step is about one keyword, property or listed value, on each way that leads to it."""

MAX_SECONDS = 3.0
"""Processor time for one schema. Only very many costly patterns reach this before `MAX_STEPS`."""

MAX_COUNT = 1 << 24
"""Of characters, items or keys. No reply is that long, so a greater maximum limits nothing."""


class TooComplexError(Exception):
    pass


class Budget:
    def __init__(self) -> None:
        self._steps = 0
        # Not kept between schemas: the time to compile each here is what bounds compiling them all later.
        self._problem = cache(problem)
        self._deadline = time.thread_time() + MAX_SECONDS

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS or time.thread_time() > self._deadline:
            raise TooComplexError("it is too large, or its unions multiply into too many cases")

    def problem(self, kind: str, keywords: tuple[tuple[str, Any], ...]) -> str:
        self.spend(20)
        return self._problem(kind, keywords)


class Part(NamedTuple):
    """A schema as it was written, and what its references are relative to."""

    schema: Any
    resolver: "Resolver[Any]"

    def at(self, schema: Any) -> "Part":
        return Part(schema, self.resolver)


class Keywords:
    def __init__(self, parts: Sequence[Part], budget: Budget, skipped: dict[str, str]) -> None:
        self.parts, self.budget, self._skipped = parts, budget, skipped

    def skip(self, keyword: str, reason: str = "is not supported") -> None:
        self._skipped.setdefault(keyword, f"`{keyword}` {reason}")

    def having(self, keyword: str, kind: type | tuple[type, ...] = object) -> list[Part]:
        """The parts that have the keyword, with a value of that Python type."""
        found = []
        for part in self.parts:
            if keyword not in part.schema:
                continue
            if isinstance(value := part.schema[keyword], kind):
                self.budget.spend(1 + (len(value) if isinstance(value, Mapping | list) else 0))
                found.append(part)
            elif value is not None:
                self.skip(keyword, "has an invalid value")
        return found

    def values(self, keyword: str, kind: type | tuple[type, ...] = object) -> list[Any]:
        return [part.schema[keyword] for part in self.having(keyword, kind)]

    def counts(self, least: str, most: str) -> tuple[int, int | None]:
        lows, highs = (self.values(keyword, (int, float)) for keyword in (least, most))
        if not all(0 <= low <= MAX_COUNT for low in lows):
            self.skip(least, "is negative or too large")
            lows = []
        return int(max(lows, default=0)), min(
            (int(max(high, -1)) for high in highs if high <= MAX_COUNT), default=None
        )

    def unsupported(self, *names: str, idle: tuple[Any, ...]) -> None:
        """Skip these keywords, unless they have one of the `idle` values, which constrain nothing."""
        for name in names:
            if any(value not in idle for value in self.values(name)):
                self.skip(name)
