"""Rules for which members an object has, and in what order, whatever they look like."""

from collections.abc import Callable
from typing import NamedTuple

from forerun.text.tools.grammar.rules import TEXT, Rules, either, quoted, repeated
from forerun.text.tools.schema import Node, Object, String
from forerun.text.tools.schema.patterns import search_terminal

MAX_UNORDERED = 64
"""Properties that may come in any order: llguidance tracks them in the bits of one word."""


class Member(NamedTuple):
    """A key and its value, with what comes after them."""

    more: str
    last: str


def text_of(string: String) -> str:
    """A terminal's body, for the string with no quotes or escapes."""
    length = f"/(?s:.{{{string.least},{'' if string.most is None else string.most}}})/"
    counted = string.least or string.most is not None
    return " & ".join([length if counted else TEXT, *map(search_terminal, string.patterns)])


def members(
    rules: Rules,
    schema: Object,
    listed: Callable[[str, Node], Member],
    unlisted: Callable[[str, Node], Member],
    any_order: bool,
) -> str | None:
    """One member or more, or None if there can be none. `unlisted` is given a terminal for the keys."""
    named = {key: listed(key, node) for key, node in schema.properties.items() if node.variants}
    others = []
    for extra in schema.extras:
        barred = [*map(search_terminal, extra.unless), *map(quoted, schema.properties)]
        if extra.value.variants:
            keys = text_of(extra.key) + f" & ~{either(barred)}" * bool(barred)
            others.append(unlisted(rules.terminal(keys), extra.value))
    least = max(0, schema.least - len(named))
    most = None if schema.most is None else schema.most - len(named)
    other = Member(*map(either, zip(*others, strict=True))) if others and most != 0 else None
    if (
        any_order
        and len(named) + bool(other) > 1
        and 0 < len(named) <= MAX_UNORDERED
        and (least, most) == (0, None)
    ):
        return _in_any_order(rules, named, schema, other)

    rest = other and f"{repeated(other.more, max(0, least - 1), most and most - 1)} {other.last}"
    may_end = not least
    for key, member in reversed(named.items()):
        optional = key not in schema.required
        ways = [member.last] * may_end + ([f"{member.more} {rest}", *[rest] * optional] if rest else [])
        rest, may_end = rules.rule(" | ".join(ways)), may_end and optional
    return rest


def _in_any_order(rules: Rules, named: dict[str, Member], schema: Object, other: Member | None) -> str:
    """A rule's parameter has a bit for each key that has come. The required keys have the lowest."""
    required, rule = schema.required, rules.reserve()
    count, needed = len(named), len(required)
    complete = f"is_ones([0:{needed}])" if needed else "true"
    room = "true" if other else f"bit_count_lt([0:{count}], {count - 1})"
    ways = []
    if other:
        # Keys that are merely not forbidden come late, or a weak model could write them without end.
        ways.append(f"{rules.rule(other.more)} {rule}::_ %if {complete if schema.closable else 'true'}")
        ways.append(f"{rules.rule(other.last)} %if {complete}")
    for bit, key in enumerate(sorted(named, key=lambda key: key not in required)):
        completes = f"bit_count_eq([0:{needed}], {needed - 1})" if key in required else complete
        ways.append(f"{named[key].more} {rule}::set_bit({bit}) %if and(bit_clear({bit}), {room})")
        ways.append(f"{named[key].last} %if and(bit_clear({bit}), {completes})")
    rules.define(f"{rule}::_", "\n | ".join(ways))
    return rules.rule(f"{rule}::0x0")
