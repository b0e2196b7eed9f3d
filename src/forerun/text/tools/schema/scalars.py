"""What a schema's keywords leave of strings and numbers, and which of them a grammar can enforce."""

import math
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any

from forerun.text.tools.schema.keywords import Keywords
from forerun.text.tools.schema.nodes import LIMITS, Number, String
from forerun.text.tools.schema.patterns import FORMATS, UNSATISFIABLE, as_several, without_look_aheads

MAX_INTEGER = 10**40
"""As a bound."""

MAX_DIVISOR = 99_999
"""For `multipleOf`, without its decimal point. llguidance's time grows with it, past any limit of its own."""


def string_keywords(string: String) -> tuple[tuple[str, Any], ...]:
    lengths = [("minLength", string.least or None), ("maxLength", string.most)]
    return (
        *(each for each in lengths if each[1] is not None),
        *(("pattern", each) for each in string.patterns),
    )


def strings(keywords: Keywords) -> list[String]:
    least, most = keywords.counts("minLength", "maxLength")
    if most is not None and least > most:
        return []
    kept: list[str] = []

    def add(pattern: str) -> str:
        found = keywords.budget.problem("string", string_keywords(String(least, most, (*kept, pattern))))
        kept.extend([pattern] * (not found))
        return found

    formats = [FORMATS[name] for name in keywords.values("format", str) if name in FORMATS]
    for pattern in (each for given in keywords.values("pattern", str) for each in as_several(given)):
        if UNSATISFIABLE in (found := add(pattern)):
            return []
        if found and formats:  # zod restates its formats as patterns, some with look-aheads
            add(without_look_aheads(pattern))
        elif found:
            keywords.skip(
                "pattern", f"{pattern!r:.80} has a look-around or back-reference, or is invalid or too large"
            )
    for pattern in formats:
        add(pattern)  # where it contradicts a pattern, as zod's `time` does, the pattern holds
    return [String(least, most, tuple(kept))]


def integer_range(number: Number) -> tuple[int | None, int | None] | None:
    """The least and the greatest value, if the number is an integer that has no other limits."""
    if number.kind != "integer" or any(key == "multipleOf" for key, _ in number.limits):
        return None

    def bounds(keyword: str, rounded: Callable[[float], int], step: int = 0) -> list[int]:
        return [rounded(value) + step for key, value in number.limits if key == keyword]

    lows = bounds("minimum", math.ceil) + bounds("exclusiveMinimum", math.floor, 1)
    highs = bounds("maximum", math.floor) + bounds("exclusiveMaximum", math.ceil, -1)
    return max(lows, default=None), min(highs, default=None)


def _limits(keywords: Keywords) -> Iterable[tuple[str, float]]:
    for key in LIMITS:
        for part in keywords.having(key):
            value, exclusive = part.schema[key], f"exclusive{key.title()}"
            if isinstance(value, bool) and key.startswith("exclusive"):
                continue  # in draft 4, it only qualifies the bound beside it
            if (
                type(value) not in (int, float)
                or not abs(value) < math.inf
                or (key == "multipleOf" and value <= 0)
            ):
                keywords.skip(key, "has an invalid value")
            else:
                yield exclusive if part.schema.get(exclusive) is True else key, value


def _divisor(steps: Iterable[tuple[str, float]]) -> int:
    """At least the divisor that llguidance makes of all the steps together."""
    decimals = [Decimal(str(step)).normalize() for _, step in steps]
    places = max(0, *(-int(each.as_tuple().exponent) for each in decimals))
    return math.lcm(*(int(each.scaleb(places)) for each in decimals))


def _bounds_nothing(key: str, value: float) -> bool:
    """zod states the range of a float, which every number that a grammar allows is within."""
    return value >= 1e308 if key.endswith("aximum") else value <= -1e308


def numbers(keywords: Keywords, kind: str) -> list[Number]:
    kept: list[tuple[str, float]] = []
    # Steps come first, since they decide who enforces the bounds: see `integer_range`.
    for key, value in sorted(_limits(keywords), key=lambda limit: limit[0] != "multipleOf"):
        keywords.budget.spend(len(kept))
        if kind == "number" and _bounds_nothing(key, value):
            continue
        limits = (*kept, (key, value))
        if key == "multipleOf" and _divisor(limits) > MAX_DIVISOR:
            found = "too large"
        elif bounds := integer_range(Number(kind, limits)):
            low, high = bounds
            if low is not None and high is not None and low > high:
                return []
            found = "too large" * (abs(value) > MAX_INTEGER)
        elif UNSATISFIABLE in (found := keywords.budget.problem(kind, limits)):
            return []
        if found:
            keywords.skip(key, "is too large or too fine a number")
        else:
            kept.append((key, value))
    return [Number(kind, tuple(kept))]
