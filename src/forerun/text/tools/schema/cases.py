"""Follows references and multiplies out unions, so that a schema becomes a list of cases."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from forerun.text.tools.schema.keywords import Budget, Keywords, Part, TooComplexError

MAX_INDIRECTIONS = 100
"""References and unions, one inside another, that lead to one value's type."""


class Case(NamedTuple):
    parts: list[Part]
    """All of these apply. What they refer to or combine is among them."""
    branches: dict[int, int]
    """By the id of each `oneOf` on the way, the branch that was taken."""


def root_part(schema: Any) -> Part:
    """Nothing is ever fetched: a reference can only lead into the schema itself."""
    from referencing import Registry, Specification
    from referencing.jsonschema import DRAFT7, DRAFT202012

    for specification in (DRAFT202012, DRAFT7):
        try:
            resource = specification.create_resource(schema)
            base = resource.id() or ""
            return Part(schema, Registry().with_resource(base, resource).crawl().resolver(base))
        except (AttributeError, TypeError, ValueError):  # the library takes the schema to be valid
            continue
    return Part(schema, Registry().resolver_with_root(Specification.OPAQUE.create_resource(schema)))


def _referred(keywords: Keywords) -> Iterator[Part]:
    from referencing.exceptions import Unresolvable

    for part in keywords.having("$ref", str):
        try:
            keywords.budget.spend(5)
            found = part.resolver.lookup(part.schema["$ref"])
            yield Part(found.contents, found.resolver)
        except (Unresolvable, AttributeError, TypeError, ValueError):
            keywords.skip("$ref", f"points to {part.schema['$ref']!r:.80}, which is not in the schema")


def cases(parts: Sequence[Part], budget: Budget, skipped: dict[str, str]) -> Iterator[Case]:
    """The ways to fit the parts. One that leads back to where it began, with no value between, is none."""
    # Each item to do is one part or a choice of several, with the ids of the schemas that led to it.
    todo: list[tuple[Part | tuple[Part, str], tuple[int, ...]]] = [(part, ()) for part in reversed(parts)]
    ways = [(todo, dict[int, Part](), dict[int, int]())]
    while ways:
        todo, taken, branches = ways.pop()
        while todo:
            item, path = todo.pop()
            budget.spend(1)
            if not isinstance(item, Part):
                part, keyword = item
                for index, branch in reversed([*enumerate(part.schema[keyword])]):
                    budget.spend(len(todo) + len(taken))
                    mark = {id(part.schema): index} if keyword == "oneOf" else {}
                    ways.append(([*todo, (part.at(branch), path)], dict(taken), branches | mark))
                break
            schema = item.schema
            if schema is False or id(schema) in path:
                break
            if not isinstance(schema, Mapping):
                if schema is not True:
                    skipped.setdefault("", f"{schema!r:.40} stands where a schema should")
                continue
            if schema.get("not", False) in (True, {}):
                break
            if id(schema) in taken:
                continue
            if len(path) >= MAX_INDIRECTIONS:
                raise TooComplexError(f"more than {MAX_INDIRECTIONS} references and unions lead to one value")
            taken[id(schema)] = item
            keywords, path = Keywords([item], budget, skipped), (*path, id(schema))
            todo += [((item, union), path) for union in ("anyOf", "oneOf") if keywords.having(union, list)]
            joined = [item.at(each) for listed in keywords.values("allOf", list) for each in listed]
            todo += [(each, path) for each in reversed([*_referred(keywords), *joined])]
        else:
            yield Case([*taken.values()], branches)
