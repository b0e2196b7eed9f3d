"""Tools that a model may call, and what their JSON schemas say about each argument."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from forerun.contracts.errors import PromptError

Schema: TypeAlias = Mapping[str, Any]

MAX_SCHEMA_DEPTH = 32
"""Levels of lists and objects in a schema's JSON."""

_NAME = re.compile(r'[^\x00-\x20"\\<>]{1,128}')
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_ANY = frozenset({*_TYPES.values(), "null"})
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def check_depth(value: Any, limit: int, what: str) -> None:
    level = [value]
    for _ in range(limit + 1):
        nested = [each for each in level if isinstance(each, dict | list)]
        if not nested:
            return
        level = [item for each in nested for item in (each.values() if isinstance(each, dict) else each)]
    raise PromptError(f"{what} is nested more than {limit} levels deep")


def _finite(spelled: str) -> float:
    if not math.isfinite(number := float(spelled)):
        raise ValueError(f"{spelled:.40} is not a finite number")
    return number


def parse_json(text: str | bytes) -> Any:
    """Strict JSON. Every failure is a ValueError."""
    try:
        return json.loads(text, parse_constant=_finite, parse_float=_finite)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _type_of(value: Any) -> str:
    return _TYPES.get(type(value), "null")


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Schema = field(default_factory=dict)
    strict: bool = False
    """Calls must follow the schema even when the model is free not to call."""

    def __post_init__(self) -> None:
        if not _NAME.fullmatch(self.name):
            raise PromptError(
                f"a tool's name has 1 to 128 characters, without spaces, quotes or <>; not {self.name!r:.60}"
            )
        check_depth(self.parameters, MAX_SCHEMA_DEPTH, f"the schema of the tool {self.name}")

    def described(self) -> dict[str, Any]:
        """As chat templates expect it."""
        parameters = self.parameters or {"type": "object", "properties": {}}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}

    @property
    def properties(self) -> dict[str, Any]:
        found = self.parameters.get("properties")
        return found if isinstance(found, dict) else {}

    def requires(self, key: str) -> bool:
        required = self.parameters.get("required")
        return isinstance(required, list) and key in required

    def types(self, key: str) -> frozenset[str]:
        """The JSON types that an argument may have."""
        found: set[str] = set()
        pending, followed = [self.properties.get(key)], set()
        while pending:
            schema = pending.pop()
            if not isinstance(schema, dict):
                return _ANY
            if kind := schema.get("type"):
                found.update(map(str, kind if isinstance(kind, list) else [kind]))
            elif isinstance(choices := [schema["const"]] if "const" in schema else schema.get("enum"), list):
                found.update(map(_type_of, choices))
            elif isinstance(parts := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"), list):
                pending += parts
            elif not isinstance(reference := schema.get("$ref"), str):
                return _ANY
            elif reference not in followed:
                followed.add(reference)
                pending.append(self._resolve(reference))
        return frozenset(found | {"integer"} if "number" in found else found)

    def typed(self, key: str, text: str) -> Any:
        """The value of an argument that was written bare. What fits none of its types is a string."""
        try:
            value = parse_json(_PYTHON_WORDS.get(text.strip(), text))
        except ValueError:
            return text
        kind = "integer" if isinstance(value, float) and value.is_integer() else _type_of(value)
        return value if kind != "string" and kind in self.types(key) else text

    def _resolve(self, reference: str) -> Any:
        schema: Any = self.parameters
        for step in reference.split("/")[1:]:
            schema = schema.get(step) if isinstance(schema, dict) else None
        return schema
