"""Writes the grammar of a reply, in the Lark dialect of llguidance."""

import json
from typing import Any

from forerun.text.tools import dialects
from forerun.text.tools.dialects import END_PARAMETER, END_THINK, PARAMETER, THINK
from forerun.text.tools.reader import ReplyFormat
from forerun.text.tools.tool import Tool

MAX_CALLS = 32
"""In one reply. Small models would otherwise repeat a call until the context is full."""

# Spaced as templates write JSON, so that a call sent back as history matches the cached tokens. Free white
# space would also let a weak model write it for ever.
_STYLE = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "json_allow_general_unicode_escapes": True,
}
_OPEN_ENDED = (
    "additionalProperties",
    "patternProperties",
    "minProperties",
    "allOf",
    "anyOf",
    "oneOf",
    "$ref",
)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def _either(choices: list[str]) -> str:
    return f"({' | '.join(choices)})"


def _json(schema: Any, lenient: bool = False) -> str:
    """`lenient` skips keywords that cannot be enforced, where otherwise they are an error."""
    schema = dict(schema) if isinstance(schema, dict) else {"allOf": [schema]}
    known, required = schema.get("properties"), schema.get("required", [])
    listed = isinstance(known, dict) and isinstance(required, list) and all(str(k) in known for k in required)
    if listed and not any(key in schema for key in _OPEN_ENDED):
        schema["additionalProperties"] = False  # allowed, but never what was meant
    options = {**_STYLE, "lenient": lenient, "coerce_one_of": lenient}
    return "%json " + json.dumps({**schema, "x-guidance": options})


def _choices(tool: Tool, key: str) -> list[Any]:
    choices = schema.get("enum") if isinstance(schema := tool.properties[key], dict) else None
    return choices if isinstance(choices, list) else []


def _json_argument(tool: Tool, key: str) -> str:
    definitions = {
        name: tool.parameters[name] for name in ("$defs", "definitions") if name in tool.parameters
    }
    schema = tool.properties[key]
    return _json(definitions | schema if isinstance(schema, dict) else schema, not tool.strict)


def _tagged_element(tool: Tool, key: str) -> str:
    opening, end = _quoted(f"{PARAMETER}{key}>\n"), f"\n{END_PARAMETER}"
    if tool.types(key) == {"boolean"}:
        return f"{opening} /true|false|True|False/ {_quoted(end)}"
    if "string" not in tool.types(key):
        return f"{opening} {_json_argument(tool, key)} {_quoted(end)}"
    spelled = [each if isinstance(each, str) else json.dumps(each) for each in _choices(tool, key)]
    return f"{opening} {_either([_quoted(each + end) for each in spelled] or ['value'])}"


def _dsml_element(tool: Tool, key: str) -> str:
    end, types, ways = dialects.DSML_END_PARAMETER, tool.types(key), []
    if "string" in types:
        spelled = [_quoted(each + end) for each in _choices(tool, key) if isinstance(each, str)]
        ways.append(f"{_quoted(dialects.DSML_STRING)} {_either(spelled or ['value'])}")
    if types != {"string"}:
        ways.append(f"{_quoted(dialects.DSML_JSON)} {_json_argument(tool, key)} {_quoted(end)}")
    return f"{_quoted(dialects.DSML_PARAMETER + key)} {_either(ways)}"


# By how a dialect writes arguments: the rules for an element with any key, and for any string to its end.
_ELEMENT_RULES = {
    "json": [],
    "tagged": [
        f'parameter: {_quoted(PARAMETER)} /[^<>\\n]+/ ">" value "\\n"',
        f"value[lazy]: TEXT {_quoted(END_PARAMETER)}",
    ],
    "dsml": [
        f'parameter: {_quoted(dialects.DSML_PARAMETER)} /[^"\\n]+/ (string | other) "\\n"',
        f"string: {_quoted(dialects.DSML_STRING)} value",
        f"other: {_quoted(dialects.DSML_JSON)} {_json({})} {_quoted(dialects.DSML_END_PARAMETER)}",
        f"value[lazy]: TEXT {_quoted(dialects.DSML_END_PARAMETER)}",
    ],
}


def _arguments(shape: ReplyFormat, tool: Tool) -> str:
    """A schema fixes the order of the keys, which can cost a capable model an argument that it meant to
    give later. So unless asked for more, only the syntax is enforced."""
    exact = tool.strict or shape.must_call
    if shape.dialect.arguments == "json":
        schema: Any = (tool.parameters or {"properties": {}}) if exact else {}
        return _json({"type": "object", **schema}, not tool.strict)
    dsml = shape.dialect.arguments == "dsml"
    element = _dsml_element if dsml else _tagged_element
    each = (f'({element(tool, key)} "\\n")' + "?" * (not tool.requires(key)) for key in tool.properties)
    # DeepSeek's template writes an empty line where there are no arguments.
    return (" ".join(each) if exact else "parameter*") + ' "\\n"?' * dsml


def _call_rules(shape: ReplyFormat) -> list[str]:
    dialect = shape.dialect
    heads = [_either([*map(_quoted, dialect.heads_of(tool.name))]) for tool in shape.tools]
    bodies = [_arguments(shape, tool) for tool in shape.tools]
    names = {body: f"arguments_{number}" for number, body in enumerate(dict.fromkeys(bodies))}
    calls = [f"{head} {names[body]}" for head, body in zip(heads, bodies, strict=True)]
    more = shape.parallel and dialect.between is not None
    further = f"({_quoted(dialect.between or '')} call){{0,{MAX_CALLS - 1}}}" * more
    return [
        f"calls: {_quoted(dialect.lead)} call {further} {_quoted(dialect.closer)}",
        f"call: {_either(calls)} {_quoted(dialect.tail)}",
        *(f"{name}: {body}" for body, name in names.items()),
        *_ELEMENT_RULES[dialect.arguments],
        f"HEAD: {_either(heads)}",
    ]


def _body_rules(shape: ReplyFormat, name: str, barred: str, tag: int | None) -> list[str]:
    """What follows any thought. Its free text must not start with the terminal `barred`."""
    opener = shape.dialect.opener
    unless = f" & ~({barred} TEXT)" * bool(barred)
    rules, choices = [], []
    if shape.tools and not opener:
        choices.append(f"<[{tag}]>? " * (tag is not None) + "calls")
        unless += " & ~(HEAD TEXT)"
    elif shape.tools and (shape.must_call or shape.schema is not None):
        choices.append(f"{_quoted(opener)} calls")
    elif shape.tools:
        choices.append(f"{name}_opening calls")
        rules.append(f"{name}_opening[lazy]: (TEXT {_quoted(opener)}){unless}")
    if shape.schema is not None and not shape.must_call:
        choices.append(_json(shape.schema))
    elif not shape.must_call:
        choices.append(f"{name.upper()}_TEXT?")
        rules.append(f"{name.upper()}_TEXT: TEXT{unless}")
    return [f"{name}: {' | '.join(choices)}", *rules]


def write_grammar(shape: ReplyFormat, python_tag: int | None = None) -> str | None:
    """None if any reply will do. `python_tag` is the id of the token that may come before a bare call."""
    if not shape.tools and shape.schema is None:
        return None
    free = shape.schema is None and not shape.must_call and bool(shape.dialect.opener)
    after = "body" if free else "/\\n{1,2}/? body"
    # The reader skips white space after a thought, so text must not use it to slip a bare call past HEAD.
    gap = "/\\s/" if shape.thinking != "no" and not shape.dialect.opener else ""
    starts = {"no": "body", "open": f"thought {after}", "maybe": f"{_quoted(THINK)} thought {after} | first"}
    rules = [
        f"start: {starts[shape.thinking]}",
        f"thought[lazy]: TEXT {_quoted(END_THINK)}",
        "TEXT: /(?s:.*)/",
        *_body_rules(shape, "body", gap, python_tag),
        *(_body_rules(shape, "first", _quoted(THINK), python_tag) if shape.thinking == "maybe" else ()),
        *(_call_rules(shape) if shape.tools else ()),
    ]
    return "\n".join(rules) + "\n"
