"""Rules for arguments that are written as elements, with strings bare."""

import json

from forerun.text.tools.dialect import JSON, Elements
from forerun.text.tools.grammar.members import Member, members, text_of
from forerun.text.tools.grammar.rules import BYTES, TEXT, Rules, either, quoted
from forerun.text.tools.grammar.values import Values, alternatives, may_be_empty, number_terminal
from forerun.text.tools.schema import ANY_OBJECT, Array, Const, Node, Number, Object, String, Variant
from forerun.text.tools.schema.patterns import NUMBER

_KEY = r'/[^<>"\n]+/'


def _literals(const: Const) -> set[str]:
    """Templates write true, false and null as Python does, and models learn that."""
    return {const.value} if isinstance(const.value, str) else {json.dumps(const.value), str(const.value)}


class ElementValues:
    def __init__(self, rules: Rules, syntax: Elements, flexible: bool) -> None:
        self._rules, self._syntax, self._flexible = rules, syntax, flexible
        self._json = Values(rules, JSON, flexible)
        self._frame = quoted(syntax.frame)
        self._joints = [self._mark(joint) for joint in syntax.joints(syntax.value_close)]
        # A bare string must end where the reader ends it. It also ends at a closing tag in its usual place,
        # so that a model which has left out an argument is led on to it, and not back into the string.
        ended = either(rules.spelled([joint], True) for joint in syntax.joints(syntax.value_close))
        closed = quoted(syntax.frame + syntax.value_close)
        self._unended = rules.terminal(
            f"{TEXT} & ~({BYTES} ({ended} {BYTES} | {closed} (/[\\n<]/ {BYTES})?))"
        )

    def rule(self, root: Node) -> str:
        return self._rules.rule(
            either(self._object(each) for each in root.variants if isinstance(each, Object))
        )

    def _mark(self, spelling: str) -> str:
        return self._rules.spelled([spelling], self._flexible)

    def _object(self, schema: Object) -> str:
        free = schema is ANY_OBJECT
        some = members(
            self._rules,
            schema,
            lambda key, node: self._member(quoted(key), node, free),
            lambda keys, node: self._member(f"({keys} & {_KEY})", node, free),
            self._flexible,
        )
        first, none = map(self._mark, self._syntax.joints())
        return alternatives([none] * may_be_empty(schema) + ([f"{first} {some}"] if some else []))

    def _member(self, key: str, node: Node, free: bool) -> Member:
        syntax, rules = self._syntax, self._rules
        groups = {syntax.key_close: node.variants}
        if syntax.json_key_close:
            groups = {
                syntax.key_close: [each for each in node.variants if each.kind == "string"],
                syntax.json_key_close: [each for each in node.variants if each.kind != "string"],
            }
        frame = "" if free else self._frame
        ways = [
            (rules.terminal(f"{key} {self._mark(close)} {frame}"), variants)
            for close, variants in groups.items()
            if variants
        ]
        more, last = (
            either(f"{opening} {self._value(variants, joint, free)}" for opening, variants in ways)
            for joint in self._joints
        )
        return Member(more, last)

    def _value(self, variants: list[Variant], joint: str, free: bool) -> str:
        """The value with the markup after it, which is what ends a bare string."""
        rules = self._rules
        strings = [each for each in variants if isinstance(each, String)]
        if any(string.is_free for string in strings):  # then any text is some valid value
            return rules.lazy(f"{TEXT if free else self._unended} {joint}")
        bare = [
            quoted(text) for each in variants if isinstance(each, Const) for text in sorted(_literals(each))
        ]
        nested: list[Variant] = [each for each in variants if isinstance(each, Array | Object)]
        for number in (each for each in variants if isinstance(each, Number)):
            if terminal := number_terminal(number):
                bare.append(terminal)
            else:
                nested.append(number)
        bare += [f"({text_of(string)} & {self._unended}{_unlike(nested, string)})" for string in strings]
        ways = [rules.lazy(f"{either(bare)} {self._frame} {joint}")] if bare else []
        if nested:
            ways.append(f"{self._json.rule(Node(nested))} {rules.terminal(f'{self._frame} {joint}')}")
        return rules.rule(" | ".join(ways))


def _unlike(nested: list[Variant], string: String) -> str:
    """Keeps a bare string from starting as JSON does, since the lexer would then lose the JSON."""
    starts = {"array": '"["', "object": '"{"'} | (
        {} if string.patterns else dict.fromkeys(("number", "integer"), f"/{NUMBER}/")
    )
    rivals = sorted({starts[each.kind] for each in nested if each.kind in starts})
    return f" & ~({either(rivals)} {BYTES})" * bool(rivals)
