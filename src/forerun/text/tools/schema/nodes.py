"""A resolved schema: a graph, perhaps with cycles, that has no references, unions of unions or `allOf`."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, ClassVar, NamedTuple, TypeAlias

from forerun.text.tools.schema.patterns import matches

KINDS = ("string", "number", "integer", "boolean", "null", "array", "object")
_KIND_OF = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}

LIMITS: dict[str, Callable[[Fraction, Fraction], bool]] = {
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
    "exclusiveMaximum": operator.lt,
    "multipleOf": lambda value, step: value % step == 0,
}


def kind_of(value: Any) -> str:
    return "integer" if isinstance(value, float) and value.is_integer() else _KIND_OF.get(type(value), "null")


@dataclass(eq=False, repr=False)
class Node:
    """The values of any of its variants. With none, no value fits."""

    variants: list["Variant"] = field(default_factory=list)

    @property
    def kinds(self) -> set[str]:
        kinds = {variant.kind for variant in self.variants}
        return kinds | {"integer"} if "number" in kinds else kinds


@dataclass(frozen=True, eq=False)
class Const:
    value: str | float | bool | None

    @property
    def kind(self) -> str:
        return kind_of(self.value)


@dataclass(frozen=True, eq=False)
class String:
    kind: ClassVar[str] = "string"
    least: int = 0
    most: int | None = None
    patterns: tuple[str, ...] = ()
    """Each is found somewhere in the string. A format is one of them."""

    @property
    def is_free(self) -> bool:
        return not self.least and self.most is None and not self.patterns


@dataclass(frozen=True, eq=False)
class Number:
    kind: str
    limits: tuple[tuple[str, float], ...] = ()
    """Keywords among `LIMITS`, with their values."""


@dataclass(frozen=True, eq=False)
class Array:
    kind: ClassVar[str] = "array"
    items: Node
    prefix: tuple[Node, ...] = ()
    least: int = 0
    most: int | None = None

    def item(self, index: int) -> Node:
        return self.prefix[index] if index < len(self.prefix) else self.items


class Extra(NamedTuple):
    """Keys that an object does not list."""

    key: String
    unless: tuple[str, ...]
    """Patterns that are not found in the key."""
    value: Node


@dataclass(frozen=True, eq=False, kw_only=True)
class Object:
    kind: ClassVar[str] = "object"
    properties: dict[str, Node] = field(default_factory=dict)
    required: frozenset[str] = frozenset()
    extras: tuple[Extra, ...] = ()
    least: int = 0
    most: int | None = None
    closable: bool = False
    """It lists its keys, and allows others only by saying nothing of them."""

    def member(self, key: str) -> Node:
        if key in self.properties:
            return self.properties[key]
        for extra in self.extras:
            if _admits_string(extra.key, key) and not any(matches(each, key) for each in extra.unless):
                return extra.value
        return NOTHING


Variant: TypeAlias = Const | String | Number | Array | Object

NOTHING = Node()
ANY = Node()
ANY_OBJECT = Object(extras=(Extra(String(), (), ANY),))
ANY.variants += [String(), Number("number"), Const(True), Const(False), Const(None), Array(ANY), ANY_OBJECT]


def _within(count: int, variant: String | Array | Object) -> bool:
    return variant.least <= count and (variant.most is None or count <= variant.most)


def _admits_string(string: String, text: str) -> bool:
    return _within(len(text), string) and all(matches(pattern, text) for pattern in string.patterns)


def admits(node: Node, value: Any) -> bool:
    """Whether the value is valid. One that is nested too deeply to tell is not."""
    known: dict[tuple[Node, int], bool] = {}  # or nested unions would take exponential time

    def fits_node(node: Node, value: Any) -> bool:
        if (key := (node, id(value))) not in known:
            known[key] = node is ANY or any(fits(variant, value) for variant in node.variants)
        return known[key]

    def fits(variant: Variant, value: Any) -> bool:
        if kind_of(value) != variant.kind and (kind_of(value), variant.kind) != ("integer", "number"):
            return False
        match variant:
            case Const():
                return bool(value == variant.value)
            case String():
                return _admits_string(variant, value)
            case Number():
                return all(
                    LIMITS[key](Fraction(str(value)), Fraction(str(limit))) for key, limit in variant.limits
                )
            case Array():
                items = (fits_node(variant.item(index), item) for index, item in enumerate(value))
                return _within(len(value), variant) and all(items)
            case Object():
                members = (fits_node(variant.member(key), item) for key, item in value.items())
                return _within(len(value), variant) and variant.required <= value.keys() and all(members)

    try:
        return fits_node(node, value)
    except RecursionError:
        return False
