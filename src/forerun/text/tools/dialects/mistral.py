"""Mistral's `[TOOL_CALLS]`: before each call's name, or in older models before one JSON list."""

from dataclasses import replace
from typing import Any

from forerun.text.tools.dialect import Dialect, Start, Thinking
from forerun.text.tools.dialects.json_calls import HEADS, LIST_BETWEEN, LIST_END, LIST_LEAD


def _alternate(messages: list[dict[str, Any]]) -> None:
    """The templates refuse a user's message unless the one before it was answered in words."""
    fitted, answered = [], True
    for message in messages:
        if message["role"] == "user":
            if not answered:
                fitted.append({"role": "assistant", "content": "Go on."})
            answered = False
        elif message["role"] == "assistant" and "tool_calls" not in message:
            answered = True
        fitted.append(message)
    messages[:] = fitted


def _think_in_blocks(messages: list[dict[str, Any]]) -> None:
    _alternate(messages)
    for message in messages:
        if thought := message.get("reasoning_content"):
            text = {"type": "text", "text": message["content"]}
            message["content"] = [{"type": "thinking", "thinking": thought}, text]


MISTRAL = Dialect(
    name="mistral",
    marks=("[TOOL_CALLS]", "[ARGS]"),
    starts=(Start("[TOOL_CALLS]", ""),),
    heads=("[ARGS]~", "[CALL_ID]$id[ARGS]~"),
    between=("~[TOOL_CALLS]",),
    ends=("",),
    adapt=_alternate,
)
MISTRAL_THINKING = replace(
    MISTRAL,
    name="mistral-thinking",
    marks=(*MISTRAL.marks, "[/THINK]"),
    thinking=Thinking(opens=("~[THINK]",), close="[/THINK]"),
    adapt=_think_in_blocks,
)

_ID = ', "id": "$id"'

MISTRAL_LIST = Dialect(
    name="mistral-list",
    marks=("[TOOL_CALLS]",),
    starts=(Start("[TOOL_CALLS]", LIST_LEAD), Start("", LIST_LEAD)),
    heads=HEADS,
    between=(_ID + LIST_BETWEEN, LIST_BETWEEN),
    ends=(_ID + LIST_END, LIST_END),
    adapt=_alternate,
)
