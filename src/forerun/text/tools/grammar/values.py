"""Rules for values in JSON, or in a notation like it."""

import json
import re

from forerun.contracts.errors import PromptError
from forerun.text.tools.dialect import Notation
from forerun.text.tools.grammar.members import Member, members, text_of
from forerun.text.tools.grammar.rules import BYTES, Rules, either, quoted, repeated
from forerun.text.tools.schema import Array, Const, Node, Number, Object, String, Variant
from forerun.text.tools.schema.patterns import NUMBER, integers, json_rule
from forerun.text.tools.schema.scalars import integer_range, string_keywords

# With no escape for a printable character, so that a listed key cannot pass for another.
_JSON_KEY = r'/([^"\\\x00-\x1f]|\\["\\bfnrt])*/'
_BARE_KEY = r"[^:{}\[\],<\s]([^:{}\[\],<\n]*[^:{}\[\],<\s])?"


def number_terminal(number: Number) -> str | None:
    """None if only llguidance's JSON compiler can enforce its limits."""
    if bounds := integer_range(number):
        return f"/{integers(*bounds)}/"
    return None if number.limits else f"/{NUMBER}/"


def may_be_empty(schema: Object) -> bool:
    return not schema.required and not schema.least


def alternatives(ways: list[str]) -> str:
    if not ways:
        raise PromptError("the schema cannot be enforced: no key fits an object that needs one")
    return either(ways)


class Values:
    """Unless `flexible`, keys come in the schema's order, with the usual white space."""

    def __init__(self, rules: Rules, notation: Notation, flexible: bool) -> None:
        self._rules, self._notation, self._flexible = rules, notation, flexible
        self._names: dict[Node | Variant, str] = {}
        self._pending: list[Node | Variant] = []
        self._comma, self._colon = self._mark(notation.comma), self._mark("~" + notation.colon)

    def rule(self, node: Node) -> str:
        name = self._name(node)
        while self._pending:
            each = self._pending.pop()
            self._rules.define(self._names[each], self._body(each))
        return name

    def _name(self, each: Node | Variant) -> str:
        if isinstance(each, Node) and len(each.variants) == 1:
            [each] = each.variants
        if isinstance(each, Const | String | Number):
            return self._body(each)
        if each not in self._names:
            self._names[each] = self._rules.reserve()
            self._pending.append(each)
        return self._names[each]

    def _mark(self, spelling: str) -> str:
        return self._rules.spelled([spelling], self._flexible)

    def _body(self, each: Node | Variant) -> str:
        rules, quote = self._rules, quoted(self._notation.quote)
        match each:
            case Node():
                constants = [self._constant(one) for one in each.variants if isinstance(one, Const)]
                others = [self._name(one) for one in each.variants if not isinstance(one, Const)]
                return either([rules.terminal(either(constants)), *others] if constants else others)
            case Const():
                return self._constant(each)
            case String() if self._notation.quote:
                return rules.lazy(f"{quote} ({text_of(each)} & ~({BYTES} {quote} {BYTES})) {quote}")
            case String():
                return rules.rule(json_rule("string", string_keywords(each)))
            case Number():
                terminal = number_terminal(each)
                return rules.terminal(terminal) if terminal else rules.rule(json_rule(each.kind, each.limits))
            case Array():
                return self._array(each)
            case Object():
                return self._object(each)

    def _constant(self, const: Const) -> str:
        if (quote := self._notation.quote) and isinstance(const.value, str):
            return quoted(quote + const.value + quote)
        if quote and const.value is None:
            return "/null|None/"  # the template writes Python's word
        return self._json(const.value)

    def _json(self, value: str | float | bool | None) -> str:
        ways = {json.dumps(value, ensure_ascii=False), json.dumps(value, ensure_ascii=self._flexible)}
        return self._rules.terminal(either(map(quoted, sorted(ways)))) if len(ways) > 1 else quoted(*ways)

    def _array(self, array: Array) -> str:
        close, count = self._mark("~]"), len(array.prefix)
        impossible = (index for index in range(count + 1) if not array.item(index).variants)
        most = min((each for each in (array.most, next(impossible, None)) if each is not None), default=None)
        rest = None
        if most is None or most > count:
            item = self._name(array.items)
            before = repeated(
                f"{item} {self._comma}", max(0, array.least - count - 1), most and most - count - 1
            )
            rest = f"{before} {item} {close}"
        for index in reversed(range(count if most is None else min(count, most))):
            ways = [close] * (index + 1 >= array.least) + [f"{self._comma} {rest}"] * bool(rest)
            rest = self._rules.rule(f"{self._name(array.prefix[index])} {either(ways)}")
        return f"{self._mark('[~')} {either([close] * (not array.least) + ([rest] if rest else []))}"

    def _object(self, schema: Object) -> str:
        close, quote = self._mark("~}"), self._notation.quote

        def member(key: str, node: Node) -> Member:
            pair = f"{self._rules.terminal(f'{key} {self._colon}')} {self._name(node)}"
            return Member(f"{pair} {self._comma}", f"{pair} {close}")

        def listed(key: str, node: Node) -> Member:
            if not quote:
                return member(self._json(key), node)
            return member(quoted(key if re.fullmatch(_BARE_KEY, key) else quote + key + quote), node)

        def unlisted(keys: str, node: Node) -> Member:
            if not quote:
                return member(f'"\\"" ({keys} & {_JSON_KEY}) "\\""', node)
            in_quotes = f"{quoted(quote)} ({keys} & /[^<]*/) {quoted(quote)}"
            return member(either([f"({keys} & /{_BARE_KEY}/)", in_quotes]), node)

        some = members(self._rules, schema, listed, unlisted, self._flexible)
        return f"{self._mark('{~')} {alternatives([close] * may_be_empty(schema) + ([some] if some else []))}"
