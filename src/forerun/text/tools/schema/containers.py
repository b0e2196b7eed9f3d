"""What a schema's keywords leave of arrays and objects."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from forerun.text.tools.schema.keywords import Keywords, Part, TooComplexError
from forerun.text.tools.schema.nodes import NOTHING, Array, Const, Extra, Node, Object, String, admits
from forerun.text.tools.schema.patterns import matches

MAX_PROPERTIES = 2000
"""Of one object. A mask considers every key that may come next."""

NodeOf: TypeAlias = Callable[[Sequence[Part]], Node]
"""The node for the values that fit all of the parts. Its variants are filled in later."""


def arrays(keywords: Keywords, node_of: NodeOf) -> list[Array]:
    least, most = keywords.counts("minItems", "maxItems")
    if most is not None and least > most:
        return []
    keywords.unsupported("uniqueItems", idle=(False, None))
    keywords.unsupported("contains", idle=())
    keywords.unsupported("unevaluatedItems", idle=(True, {}))
    layouts = []
    for part in keywords.parts:
        prefix, rest = part.schema.get("prefixItems"), part.schema.get("items", True)
        if isinstance(rest, list):  # a tuple, before draft 2020
            prefix, rest = rest, part.schema.get("additionalItems", True)
        layouts.append((part, prefix if isinstance(prefix, list) else [], rest))
    length = max((len(prefix) for _, prefix, _ in layouts), default=0)
    *first, items = (
        node_of([part.at(prefix[index] if index < len(prefix) else rest) for part, prefix, rest in layouts])
        for index in range(length + 1)
    )
    return [Array(items, tuple(first), least, most)]


def _key_patterns(keywords: Keywords) -> dict[int, dict[str, Part]]:
    """By the id of a part's schema, its usable `patternProperties`."""
    found: dict[int, dict[str, Part]] = {}
    for part in keywords.having("patternProperties", Mapping):
        for pattern, schema in part.schema["patternProperties"].items():
            if keywords.budget.problem("string", (("pattern", pattern),)):
                keywords.skip(
                    "patternProperties", f"has the pattern {pattern!r:.80}, which cannot be enforced"
                )
                pattern = ""
            found.setdefault(id(part.schema), {})[pattern] = part.at(schema)
    return found


def objects(keywords: Keywords, node_of: NodeOf, names: Node | None) -> list[Object]:
    """`names` has the strings that `propertyNames` allows."""
    keywords.unsupported("dependentRequired", "dependentSchemas", "dependencies", idle=({},))
    keywords.unsupported("unevaluatedProperties", idle=(True, False, {}))
    listings = {id(part.schema): part.schema["properties"] for part in keywords.having("properties", Mapping)}
    by_pattern = _key_patterns(keywords)
    patterns = list(dict.fromkeys(pattern for each in by_pattern.values() for pattern in each))
    sealed = False in keywords.values("unevaluatedProperties")

    def member(key: str | None, found: Sequence[str]) -> Node:
        """For a listed key, or any other, in which these patterns are found."""
        parts, described = [], False
        for part in keywords.parts:
            own = [each for pattern, each in by_pattern.get(id(part.schema), {}).items() if pattern in found]
            if key in (listed := listings.get(id(part.schema), {})):
                own.append(part.at(listed[key]))
            described = described or bool(own) or "additionalProperties" in part.schema
            parts += own or [part.at(part.schema.get("additionalProperties", True))]
        return NOTHING if sealed and not described else node_of(parts)

    listed = [key for each in listings.values() for key in each]
    required = [key for each in keywords.values("required", list) for key in each if isinstance(key, str)]
    # pydantic leaves a tag that has a default out of `required`, but cannot choose a branch without it.
    tags = [
        each.get("propertyName") for each in keywords.values("discriminator") if isinstance(each, Mapping)
    ]
    required += [tag for tag in tags if isinstance(tag, str) and tag in listed]
    allowed = names.variants if names else [String()]
    named = [str(each.value) for each in allowed if isinstance(each, Const)]
    properties = {}
    for key in dict.fromkeys([*listed, *required, *named]):
        keywords.budget.spend(20 * len(patterns) + (len(allowed) if names else 0))
        found = [pattern for pattern in patterns if matches(pattern, key)]
        properties[key] = member(key, found) if names is None or admits(names, key) else NOTHING
    if len(properties) > MAX_PROPERTIES:
        raise TooComplexError(f"an object has more than {MAX_PROPERTIES} properties")

    extras = []
    for name in (each for each in allowed if isinstance(each, String)):
        for found in [*([pattern] for pattern in patterns), []]:
            keywords.budget.spend(len(patterns))
            keys = String(name.least, name.most, (*name.patterns, *found))
            if (value := member(None, found)) is not NOTHING:
                extras.append(Extra(keys, tuple(each for each in patterns if each not in found), value))

    least, most = keywords.counts("minProperties", "maxProperties")
    needed, optional = len(set(required)), len(properties) - len(set(required))
    if (most is not None and max(least, needed) > most) or (not extras and least > len(properties)):
        return []
    if optional and least > max(needed, 1):
        keywords.skip("minProperties", "is not supported beside optional properties")
        least = 1
    if optional and most is not None:
        if extras or most < len(properties):
            keywords.skip("maxProperties", "is not supported beside optional properties")
        most = None
    spoken = least or any(map(keywords.having, ("additionalProperties", "patternProperties")))
    closable = bool(listings) and not spoken and set(required) <= set(listed)
    return [
        Object(
            properties=properties,
            required=frozenset(required),
            extras=tuple(extras),
            least=least,
            most=most,
            closable=closable,
        )
    ]
