"""Other forms of the same conversation, for templates that fail on it as it is given.

These change only what the model reads. A call is still held to the schema that the caller gave.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Objects = Sequence[Mapping[str, Any]]


def other_forms(messages: Objects, tools: Objects | None) -> Iterator[tuple[Objects, Objects | None]]:
    """Messages and tools to try in turn. A template that is made for tools may need a list, if only empty."""
    plain = [_plain_tool(tool) for tool in tools or ()]
    yield messages, plain
    if any(message.get("tool_calls") for message in messages):
        with_text = [_with_text_arguments(message) for message in messages]
        yield with_text, tools
        yield with_text, plain


def _with_text_arguments(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """Older templates paste a call's arguments into the prompt, as the JSON text that OpenAI's API has."""
    calls = []
    for call in message.get("tool_calls") or ():
        function = call.get("function", {})
        if isinstance(arguments := function.get("arguments"), Mapping):
            call = {**call, "function": {**function, "arguments": json.dumps(arguments, ensure_ascii=False)}}
        calls.append(call)
    return {**message, "tool_calls": calls} if calls else message


def _plain_tool(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """The tool with a description, and with one type and a description for every value."""
    function = tool.get("function")
    if not isinstance(function, Mapping):
        return tool
    parameters = function.get("parameters")
    parameters = _plain_schema({"type": "object", **parameters} if isinstance(parameters, Mapping) else {})
    if "properties" not in parameters:
        parameters |= {"type": "object", "properties": {}, "required": []}
    described = {"description": function.get("description") or "", "parameters": parameters}
    return {**tool, "function": {**function, **described}}


def _plain_schema(schema: Any) -> dict[str, Any]:
    plain = dict(schema) if isinstance(schema, Mapping) else {}  # `true` is a schema too
    if isinstance(types := plain.get("type"), list):
        if "null" in types:
            plain["nullable"] = True
        if len(others := [kind for kind in types if kind != "null"]) > 1:
            plain.setdefault("anyOf", [{"type": kind} for kind in others])
        plain["type"] = others[0] if others else "null"
    for key in ("anyOf", "oneOf", "allOf"):
        if isinstance(plain.get(key), list):
            plain[key] = [_plain_schema(option) for option in plain[key]]
    if plain.get("type") in (None, "null"):
        plain["type"] = _likely_type(plain)
    plain["description"] = plain.get("description") or ""

    if plain["type"] == "array":
        plain["items"] = _plain_schema(plain.get("items"))
    elif plain["type"] == "object":
        properties = plain.get("properties")
        named = properties.items() if isinstance(properties, Mapping) else ()
        plain["properties"] = {name: _plain_schema(value) for name, value in named}
        plain["required"] = plain.get("required") or []
        if isinstance(extra := plain.pop("additionalProperties", None), Mapping):
            plain["additionalProperties"] = _plain_schema(extra)
    return plain


def _likely_type(schema: Mapping[str, Any]) -> Any:
    options = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
    if isinstance(options, list):
        return options[0]["type"]
    return "object" if "properties" in schema or "$ref" in schema else "string"
