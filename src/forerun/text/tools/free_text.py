"""Turns the Lark grammar of a free-text tool into one pattern, which every dialect can enforce."""

import ast
import re

from forerun.text.tools.schema.patterns import MAX_PATTERN

MAX_GRAMMAR = 1 << 15
"""Characters."""
MAX_NESTING = 64
"""Of rules in rules. A recursive grammar, which no pattern can express, passes this."""

_INT = "[0-9]+"
_DECIMAL = r"[0-9]+\.[0-9]*|\.[0-9]+"
_NUMBER = f"({_DECIMAL}|{_INT})([eE][+-]?{_INT})?"
_COMMON = {
    "LF": r"\n",
    "CR": r"\r",
    "NEWLINE": r"(\r?\n)+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
    "INT": _INT,
    "SIGNED_INT": f"[+-]?{_INT}",
    "DECIMAL": _DECIMAL,
    "NUMBER": _NUMBER,
    "SIGNED_NUMBER": f"[+-]?{_NUMBER}",
}
_TOKEN = re.compile(
    r"""(?P<skipped>(?://|\#).*|%import\ common.*|->[ \t]*\w+|\s+)
    |(?P<head>(?m:^)[?!]?(?P<defined>\w+)(?:\.\d+)?[ \t]*:)
    |(?P<string>"(?:\\.|[^"\\\n])*"i?)
    |(?P<regex>/(?:\\.|[^/\\\n])+/[is]*)
    |(?P<times>~[ \t]*\d+(?:\.\.\d+)?|\{\d*,?\d*\})
    |(?P<name>\w+)
    |(?P<operator>[()\[\]|*+?])
    |(?P<unknown>.)""",
    re.VERBOSE,
)


class _NotRegularError(Exception):
    pass


def _pattern(token: re.Match[str]) -> str:
    text = token[0]
    match token.lastgroup:
        case "string":
            literal = ast.literal_eval(text.removesuffix("i"))
            escaped = "".join(c if c.isalnum() or not c.isascii() else f"\\x{ord(c):02x}" for c in literal)
            return f"(?{'i' * text.endswith('i')}:{escaped})"
        case "regex":
            body, _, flags = text[1:].rpartition("/")
            return f"(?{flags}:{body})"
        case "times":
            return "{" + re.sub("^,", "0,", text.strip("~{} \t").replace("..", ",")) + "}"
        case "operator":
            return {"[": "(", "]": ")?"}.get(text, text)
    raise _NotRegularError


def lark_pattern(grammar: str) -> str | None:
    """None if the grammar is recursive, too large, or uses more of Lark than rules and terminals."""
    rules: dict[str, list[re.Match[str]]] = {}
    patterns = dict(_COMMON)

    def expand(name: str, depth: int) -> str:
        if name not in patterns:
            if name not in rules or depth > MAX_NESTING:
                raise _NotRegularError
            pieces = (
                f"({expand(each[0], depth + 1)})" if each["name"] else _pattern(each) for each in rules[name]
            )
            pattern = ""
            for piece in pieces:
                if len(pattern := pattern + piece) > MAX_PATTERN:
                    raise _NotRegularError
            patterns[name] = pattern
        return patterns[name]

    if len(grammar) > MAX_GRAMMAR:
        return None
    body: list[re.Match[str]] = []
    for token in _TOKEN.finditer("\n".join(line.strip() for line in grammar.splitlines())):
        if token["unknown"]:
            return None
        if token["head"]:
            body = rules[token["defined"]] = []
            patterns.pop(token["defined"], None)
        elif not token["skipped"]:
            body.append(token)
    try:
        return expand("start", 0)
    except (_NotRegularError, SyntaxError, ValueError):
        return None
