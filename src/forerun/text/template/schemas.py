"""Rewrites tools in the plainest JSON Schema, for templates that fail on anything else.

This changes only what the model reads. A call is still held to the schema that the caller gave.
"""

from collections.abc import Mapping
from typing import Any


def plain_tool(tool: Mapping[str, Any]) -> Mapping[str, Any]:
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
