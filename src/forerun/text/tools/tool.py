"""Tools that a model may call, and the JSON that describes and calls them."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeAlias

from forerun.contracts.errors import PromptError
from forerun.text.tools.free_text import lark_pattern
from forerun.text.tools.schema import Resolved, resolve

Schema: TypeAlias = Mapping[str, Any]

MAX_SCHEMA_DEPTH = 32
"""Levels of lists and objects in a schema's JSON."""

_NAME = re.compile(r'[^\x00-\x20"\\<>]{1,128}')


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


def _input(schema: Schema) -> Schema:
    return {"type": "object", "properties": {"input": schema}, "required": ["input"]}


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Schema = field(default_factory=dict)
    strict: bool = False
    """Calls must follow the schema even when the model is free not to call."""
    pattern: str = field(default="", kw_only=True)
    """Of a free-text tool, what its `input` is held to. The model is shown the grammar instead."""

    def __post_init__(self) -> None:
        if not _NAME.fullmatch(self.name):
            raise PromptError(
                f"a tool's name has 1 to 128 characters, without spaces, quotes or <>; not {self.name!r:.60}"
            )
        check_depth(self.parameters, MAX_SCHEMA_DEPTH, f"the schema of the tool {self.name}")

    @classmethod
    def free_text(
        cls,
        name: str,
        description: str = "",
        syntax: Literal["text", "regex", "lark"] = "text",
        definition: str = "",
    ) -> "Tool":
        """A tool whose one argument, `input`, is a text. `definition` is a grammar for it."""
        if syntax == "text":
            return cls(name, description, _input({"type": "string"}))
        kind = "regular expression" if syntax == "regex" else "Lark grammar"
        description = f"{description}\n\nThe input must match this {kind}:\n{definition}".lstrip()
        pattern = definition if syntax == "regex" else lark_pattern(definition)
        whole = "" if pattern is None else f"^(?:{pattern})$"
        return cls(name, description, _input({"type": "string"}), pattern=whole)

    def described(self) -> dict[str, Any]:
        """As chat templates expect it."""
        parameters = self.parameters or {"type": "object", "properties": {}}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}

    @cached_property
    def resolved(self) -> Resolved:
        schema = _input({"type": "string", "pattern": self.pattern}) if self.pattern else self.parameters
        return resolve(schema or {"properties": {}}, arguments=True)
