"""Phi-4-mini: a JSON list of calls in `<|tool_call|>` tags, and tools at the end of the system message."""

from typing import Any

from forerun.text.tools.dialect import Dialect, Start
from forerun.text.tools.dialects.json_calls import HEADS, LIST_BETWEEN, LIST_END, LIST_LEAD


def _name_the_results(messages: list[dict[str, Any]]) -> None:
    """The template makes a token of each role, and `<|tool|>` is the one that lists tools."""
    for message in messages:
        if message["role"] == "tool":
            message["role"] = "tool_response"


PHI4 = Dialect(
    name="phi4",
    marks=("<|tool|>", "<|/tool|>"),
    starts=(Start("<|tool_call|>", LIST_LEAD), Start("", LIST_LEAD), Start("", "~functools" + LIST_LEAD)),
    heads=HEADS,
    between=(LIST_BETWEEN,),
    ends=(LIST_END + "~<|/tool_call|>", LIST_END),
    spells_calls=True,
    tools_prompt="You have some tools. To call them, reply in this format: $example<|tool|>$tools<|/tool|>",
    adapt=_name_the_results,
)
