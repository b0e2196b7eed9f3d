"""Regular expressions for strings and numbers. A user's pattern runs only in llguidance, in linear time."""

import json
import re
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_PATTERN = 8192
"""Characters."""

UNSATISFIABLE = "Unsatisfiable"
NUMBER = (
    r"-?((0|[1-9][0-9]{0,199})(\.[0-9]+)?([eE](-[0-9]{1,3}|\+?[0-9]{1,2}))?"
    r"|[0-9](\.[0-9]+)?[eE]\+?([0-2][0-9]{2}|30[0-7]))"
)
"""One that is finite as a float."""

_LEAP = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29"
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = f"([0-9]{{4}}-({_DAY})|{_LEAP})"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?([Zz]|[+-]{_CLOCK})"
_HOURS = r"T([0-9]+H([0-9]+M)?([0-9]+S)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_DAYS = "([0-9]+Y([0-9]+M)?([0-9]+D)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_ATOM = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9A-Fa-f]"
_GROUP = _HEX + "{1,4}"
_SHORTENED = (
    ":".join([_GROUP] * before) + "::" + (f"({_GROUP}(:{_GROUP}){{0,{6 - before}}})?" if before < 7 else "")
    for before in range(8)
)
_IN_URI = rf"([A-Za-z0-9._~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})"

FORMATS = {
    name: f"^({pattern})$"
    for name, pattern in {
        "date": _DATE,
        "time": _TIME,
        "date-time": f"{_DATE}[Tt]{_TIME}",
        "duration": f"P({_DAYS}({_HOURS})?|{_HOURS}|[0-9]+W)",
        "hostname": rf"{_LABEL}(\.{_LABEL})*",
        "email": rf"{_ATOM}(\.{_ATOM})*@{_LABEL}(\.{_LABEL})*",
        "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
        "ipv6": "|".join([f"{_GROUP}(:{_GROUP}){{7}}", *_SHORTENED]),
        "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
        "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:(//\[[0-9A-Fa-f:.]+\])?{_IN_URI}*(#{_IN_URI}*)?",
    }.items()
}

_TOKEN = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*\]|.", re.DOTALL)
_LEADING_LOOK_AHEADS = re.compile(r"^\^(?:\(\?[=!][^()]*\))+")
_NOT_ONLY = re.compile(r"\^\(\?!\^?\[([^\[\]\\^]+)\]\*\$\)([^|]*)")


def as_several(pattern: str) -> list[str]:
    """Patterns that together mean the same. pydantic's `Decimal` starts with a look-ahead that can be one."""
    found = _NOT_ONLY.fullmatch(pattern)
    return [f"^{found[2]}", f"[^{found[1]}]"] if found else [pattern]


def without_look_aheads(pattern: str) -> str:
    """A looser pattern, if it starts with any."""
    return _LEADING_LOOK_AHEADS.sub("^", pattern)


@lru_cache(1024)
def search_terminal(pattern: str) -> str:
    """In Lark, the whole texts in which the pattern is found."""
    from llguidance import regex_to_lark

    branches: list[list[str]] = [[]]
    depth = 0
    for token in _TOKEN.findall(pattern):
        depth += (token == "(") - (token == ")")
        if token == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(token)
    starts, ends, whole = {"^", r"\A"}, {"$", r"\z"}, []
    for tokens in branches:
        before, after = ("(?s:.*)" * anchors.isdisjoint(tokens) for anchors in (starts, ends))
        whole.append(f"{before}({''.join(each for each in tokens if each not in starts | ends)}){after}")
    return f"/{regex_to_lark('|'.join(whole), 'dw')}/"


def json_rule(kind: str, keywords: Iterable[tuple[str, Any]]) -> str:
    """In Lark, a string or number in JSON."""
    options = {"whitespace_flexible": False, "json_allow_general_unicode_escapes": True}
    parts = [{"type": kind}, *({key: value} for key, value in keywords)]
    return "%json " + json.dumps({"allOf": parts, "x-guidance": options})


@cache
def _bytes() -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer("byte", slices=[])


def _compiled(rule: str) -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(initial_lexer_fuel=250_000, precompute_large_lexemes=False, verbose_errors=False)
    return LLMatcher(_bytes(), f"start: {rule}", log_level=0, limits=limits)


def problem(kind: str, keywords: tuple[tuple[str, Any], ...]) -> str:
    """Why a string or number cannot be held to these keywords; empty if it can."""
    patterns = [value for key, value in keywords if key == "pattern"]
    if sum(map(len, patterns)) > MAX_PATTERN or any(re.search("[\ud800-\udfff]", each) for each in patterns):
        return "the pattern is too long, or not Unicode"
    return _compiled(" | ".join([json_rule(kind, keywords), *map(search_terminal, patterns)])).get_error()


@lru_cache(64)
def _searcher(pattern: str) -> "LLMatcher":
    return _compiled(search_terminal(pattern))


def matches(pattern: str, text: str) -> bool:
    """For a pattern that has no `problem`."""
    matcher = _searcher(pattern).deep_copy()
    return matcher.consume_tokens(list(text.encode(errors="replace"))) and matcher.is_accepting()


def _digits(low: str, high: str) -> list[str]:
    """Patterns for the numbers from one to another of as many digits."""
    if low == high:
        return [low]
    rest = len(low) - 1
    if low[0] == high[0]:
        return [low[0] + each for each in _digits(low[1:], high[1:])]
    first, last, found = int(low[0]), int(high[0]), []
    if low[1:] != "0" * rest:
        found += _digits(low, low[0] + "9" * rest)
        first += 1
    if high[1:] != "9" * rest:
        found += _digits(high[0] + "0" * rest, high)
        last -= 1
    return found + [f"[{first}-{last}][0-9]{{{rest}}}"] * (first <= last)


def _naturals(low: int, high: int | None) -> list[str]:
    width = len(str(low if high is None else high))
    top, found = 10**width - 1 if high is None else high, []
    for digits in range(len(str(low)), width + 1):
        found += _digits(str(max(low, 10 ** (digits - 1) * (digits > 1))), str(min(top, 10**digits - 1)))
    return found + [f"[1-9][0-9]{{{width},}}"] * (high is None)


@lru_cache(1024)
def integers(low: int | None, high: int | None) -> str:
    """A pattern for a range that is not empty. llguidance's own stops short of 64 bits."""
    found = []
    if high is None or high >= 0:
        found += _naturals(max(low or 0, 0), high)
    if low is None or low < 0:
        found += ["-" + each for each in _naturals(max(-(high or 0), 1), None if low is None else -low)]
    return "|".join(found)
