"""A conversation, as clients send it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from forerun.text.tools.tool import parse_json


class Call(NamedTuple):
    id: str
    name: str
    arguments: Mapping[str, Any]

    @classmethod
    def parse(cls, id: str, name: str, arguments: str | Mapping[str, Any]) -> "Call":
        """Templates need a mapping. Broken JSON is no error: a cut-off call stays in a history."""
        try:
            value = parse_json(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
        except ValueError:
            value = None
        return cls(id, name, value if isinstance(value, Mapping) else {"invalid_json": arguments})


@dataclass(frozen=True)
class Turn:
    role: Literal["system", "user", "assistant", "tool"]
    text: str = ""
    reasoning: str = field(default="", kw_only=True)
    calls: Sequence[Call] = field(default=(), kw_only=True)
    call_id: str = field(default="", kw_only=True)
    """The call that a tool's turn answers."""


def is_continued(turns: Sequence[Turn]) -> bool:
    """A conversation that ends in the assistant's words asks for the rest of them."""
    return bool(turns) and turns[-1].role == "assistant" and bool(turns[-1].text) and not turns[-1].calls
