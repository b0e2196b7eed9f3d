"""Turns a JSON schema into nodes. It loops and never recurses, however the references run."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any, NamedTuple

from forerun.text.tools.schema.cases import cases, root_part
from forerun.text.tools.schema.containers import arrays, objects
from forerun.text.tools.schema.keywords import Budget, Keywords, Part, TooComplexError
from forerun.text.tools.schema.nodes import (
    ANY,
    ANY_OBJECT,
    KINDS,
    NOTHING,
    Array,
    Const,
    Node,
    Object,
    Variant,
    admits,
    kind_of,
)
from forerun.text.tools.schema.scalars import numbers, strings

_STRING, _OBJECT = {"type": "string"}, {"type": "object"}
_NOT_ABOUT_THE_VALUE = {
    "$ref",
    "allOf",
    "anyOf",
    "oneOf",
    "$defs",
    "definitions",
    "title",
    "description",
    "default",
}


class Resolved(NamedTuple):
    root: Node
    skipped: list[str]
    """What the nodes do not enforce, each as a clause that names its keyword."""


def resolve(schema: Any, arguments: bool = False) -> Resolved:
    """`arguments` allows only objects. If nothing can be made of the schema, the root allows anything."""
    resolver = _Resolver()
    try:
        root = resolver.run(root_part(schema), arguments)
        reason = "no value fits it"
    except TooComplexError as error:
        root, reason = NOTHING, str(error)
    if not root.variants:
        return Resolved(Node([ANY_OBJECT]) if arguments else ANY, [reason])
    return Resolved(Node([*map(_closed, root.variants)]), [*resolver.skipped.values()])


def _closed(variant: Variant) -> Variant:
    """Keys beyond those listed are valid unless forbidden, but are never what was meant."""
    return replace(variant, extras=()) if isinstance(variant, Object) and variant.closable else variant


def _needs(variant: Variant) -> set[Node]:
    """The nodes that must have a value for the variant to have one."""
    if isinstance(variant, Array):
        return {variant.item(index) for index in range(min(variant.least, len(variant.prefix) + 1))}
    if not isinstance(variant, Object):
        return set()
    counted = variant.extras if variant.least > len(variant.properties) else ()
    return {variant.properties[key] for key in variant.required} | {extra.value for extra in counted}


def _identity(value: Any) -> Any:
    """Equal for equal JSON values: unlike Python, JSON tells true from 1."""
    if isinstance(value, list):
        return tuple(map(_identity, value))
    if isinstance(value, dict):
        return frozenset((key, _identity(item)) for key, item in value.items())
    return kind_of(value), value if isinstance(value, str | int | float) else None


class _Resolver:
    def __init__(self) -> None:
        self.skipped: dict[str, str] = {}
        self._budget = Budget()
        self._nodes: dict[frozenset[int], Node] = {}
        self._pending: list[tuple[Node, Sequence[Part]]] = []
        self._built: dict[tuple[int, ...], list[Variant]] = {}
        self._made: dict[int, dict[str, Any]] = {}  # also keeps these schemas, and so their ids, alive
        self._rivals: list[tuple[Variant, Variant]] = []  # from two branches of a `oneOf`

    def run(self, part: Part, arguments: bool) -> Node:
        root = self._node([part, *[part.at(_OBJECT)] * arguments])
        while self._pending:
            node, parts = self._pending.pop()
            node.variants = self._variants(parts)
        self._drop_the_impossible()
        if not all(self._excludes(one, other) and self._excludes(other, one) for one, other in self._rivals):
            self.skipped.setdefault("oneOf", "`oneOf` has branches that may overlap; `anyOf` allows that")
        return root

    def _node(self, parts: Sequence[Part]) -> Node:
        self._budget.spend(1 + len(parts))
        parts = [part for part in parts if part.schema is not True and part.schema != {}]
        if not parts:
            return ANY
        if any(part.schema is False for part in parts):
            return NOTHING
        key = frozenset(id(part.schema) for part in parts)
        if key not in self._nodes:
            self._nodes[key] = Node()
            self._pending.append((self._nodes[key], parts))
        return self._nodes[key]

    def _variants(self, parts: Sequence[Part]) -> list[Variant]:
        found: list[Variant] = []
        exclusive: list[tuple[Variant, dict[int, int]]] = []
        for case in cases(parts, self._budget, self.skipped):
            telling = [part for part in case.parts if not part.schema.keys() <= _NOT_ABOUT_THE_VALUE]
            if (key := tuple(id(part.schema) for part in telling)) not in self._built:
                self._built[key] = self._build(Keywords(telling, self._budget, self.skipped))
            variants = [*map(_closed, self._built[key])] if case.branches else self._built[key]
            self._budget.spend(len(variants))
            found += variants
            exclusive += [(variant, case.branches) for variant in variants if case.branches]
        self._note_rivals(exclusive)
        return [*dict.fromkeys(found)]

    def _note_rivals(self, exclusive: list[tuple[Variant, dict[int, int]]]) -> None:
        values = [_identity(variant.value) for variant, _ in exclusive if isinstance(variant, Const)]
        if len(set(values)) == len(exclusive):  # an enum with a title for each value, which may be long
            return
        self._budget.spend(len(exclusive) ** 2 // 4)
        for (one, ours), (other, theirs) in combinations(exclusive, 2):
            if any(theirs.get(union, branch) != branch for union, branch in ours.items()):
                self._rivals.append((one, other))

    def _build(self, keywords: Keywords) -> list[Variant]:
        keywords.unsupported("not", idle=(False,))
        keywords.unsupported("$dynamicRef", "$recursiveRef", idle=())
        if keywords.having("if"):
            keywords.unsupported("then", "else", idle=(True, {}))
        listings = [[value] for value in keywords.values("const")] + keywords.values("enum", list)
        if not listings:
            return self._of_kinds(keywords, self._kinds(keywords))
        common = set.intersection(*({*map(_identity, listing)} for listing in listings))
        values = [value for value in listings[0] if _identity(value) in common]
        kinds = self._kinds(keywords)
        scalars = Node(self._of_kinds(keywords, kinds - {"array", "object"}))
        found: list[Variant] = []
        for value in values:
            self._budget.spend(1)
            if not isinstance(value, list | dict):
                found += [Const(value)] * admits(scalars, value)
            elif kind_of(value) in kinds:
                parts = [keywords.parts[0].at(self._spelled_out(value)), *keywords.parts]
                found += self._of_kinds(Keywords(parts, self._budget, self.skipped), {kind_of(value)})
        return found

    def _spelled_out(self, value: list[Any] | dict[str, Any]) -> dict[str, Any]:
        """A schema that only this array or object fits."""
        self._budget.spend(len(value))
        schema: dict[str, Any]
        if isinstance(value, list):
            schema = {
                "prefixItems": [{"const": item} for item in value],
                "items": False,
                "minItems": len(value),
            }
        else:
            properties = {key: {"const": item} for key, item in value.items()}
            schema = {"properties": properties, "required": [*value], "additionalProperties": False}
        return self._made.setdefault(id(value), schema)

    def _kinds(self, keywords: Keywords) -> set[str]:
        kinds = set(KINDS)
        for part in keywords.having("type", (str, list)):
            value = part.schema["type"]
            named = [value] if isinstance(value, str) else [*value]
            named += ["null"] * (part.schema.get("nullable") is True)  # OpenAPI's and transformers' way
            if all(name in KINDS for name in named):
                kinds &= {*named, *["integer"] * ("number" in named)}
            else:
                keywords.skip("type", f"is {value!r:.40}, which is not a JSON type")
        return kinds

    def _of_kinds(self, keywords: Keywords, kinds: set[str]) -> list[Variant]:
        found: list[Variant] = []
        if "string" in kinds:
            found += strings(keywords)
        if "integer" in kinds:
            found += numbers(keywords, "number" if "number" in kinds else "integer")
        if "boolean" in kinds:
            found += [Const(True), Const(False)]
        if "null" in kinds:
            found.append(Const(None))
        if "array" in kinds:
            found += arrays(keywords, self._node)
        if "object" in kinds:
            names = [
                part.at(part.schema["propertyNames"])
                for part in keywords.having("propertyNames", (Mapping, bool))
            ]
            found += objects(
                keywords, self._node, Node(self._variants([*names, names[0].at(_STRING)])) if names else None
            )
        return found

    def _drop_the_impossible(self) -> None:
        """Keep the variants that have a finite value. A grammar could enter any other and never leave."""
        owners, waiting, missing = defaultdict(list), defaultdict(list), {}
        for node in self._nodes.values():
            for variant in node.variants:
                owners[variant].append(node)
        for variant in owners:
            missing[variant] = _needs(variant) - {ANY}
            self._budget.spend(len(missing[variant]))
            for node in missing[variant]:
                waiting[node].append(variant)
        possible = [variant for variant in owners if not missing[variant]]
        for variant in possible:  # it grows meanwhile
            for node in owners[variant]:
                for other in waiting.pop(node, ()):
                    missing[other].discard(node)
                    possible += [other] * (not missing[other])
        for node in self._nodes.values():
            node.variants = [variant for variant in node.variants if not missing[variant]]

    def _excludes(self, one: Variant, other: Variant, nested: bool = False) -> bool:
        """Whether it is plain that no value that `one` gives fits `other`."""
        self._budget.spend(1)
        if isinstance(one, Const) or isinstance(other, Const):
            const, rest = (one, other) if isinstance(one, Const) else (other, one)
            return isinstance(const, Const) and not admits(Node([rest]), const.value)
        if one.kind != other.kind:
            return {one.kind, other.kind} != {"integer", "number"}
        if nested or not (isinstance(one, Object) and isinstance(other, Object)):
            return False
        for key in one.required | other.required:
            ours = one.member(key).variants
            theirs = other.properties.get(key, ANY).variants if other.closable else other.member(key).variants
            if all(self._excludes(a, b, nested=True) for a in ours for b in theirs):
                return True
        return False
