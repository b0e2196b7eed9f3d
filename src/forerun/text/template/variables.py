"""Puts tools, the thinking switch and the reasoning effort under the variables that a template reads.

Templates name these in several ways, and declare nothing. So each is found by rendering a short
conversation with and without it.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

EFFORTS = ("no_think", "none", "minimal", "low", "medium", "high", "xhigh", "max")
"""The levels of reasoning effort, from the least."""

_USUAL_EFFORTS = ("low", "medium", "high")
_EFFORT_NAMES = ("reasoning_effort", "reasoning_strength", "thinking_effort")

_SWITCHES: dict[str, tuple[Any, Any]] = {
    "enable_thinking": (False, True),
    "thinking": (False, True),
    "reasoning": (False, True),
    "thinking_mode": ("disabled", "enabled"),
    "thinking_budget": (0, -1),
}
"""Each variable's values for off and on."""

_TOOL_NAMES = ("tools", "available_tools", "xml_tools")

_SAMPLE_TOOL = {
    "type": "function",
    "function": {
        "name": "sample_function",
        "description": "A sample.",
        "parameters": {
            "type": "object",
            "properties": {"text": {"type": "string", "description": "A sample."}},
            "required": ["text"],
        },
    },
}


def _nearest(effort: str, levels: Sequence[str]) -> str:
    """Of two that are equally near, the higher."""
    wanted = EFFORTS.index(effort)
    return min(levels, key=lambda level: (abs(EFFORTS.index(level) - wanted), -EFFORTS.index(level)))


class TemplateVariables:
    def __init__(self, source: str, render: Callable[[Mapping[str, Any]], str | None]) -> None:
        """`render` gives a short conversation's text under some variables, or None if the template fails."""
        self._source = source
        self._render = render

    def translate(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        """Add the template's own variables for `tools`, `enable_thinking` and `reasoning_effort`.

        One of its own that the caller has set stays as it is.
        """
        own: dict[str, Any] = {}
        tools, thinks, effort = map(variables.get, ("tools", "enable_thinking", "reasoning_effort"))
        if tools and self.tools_name:
            own[self.tools_name] = tools
        if isinstance(thinks, bool) and self.switch_name:
            own[self.switch_name] = _SWITCHES[self.switch_name][thinks]
        elif thinks is False and effort is None:  # the nearest thing to off is the least effort
            effort = "none"
        translated = own | dict(variables)
        name = self._effort_name
        if name and effort in EFFORTS and (name == "reasoning_effort" or name not in variables):
            translated[name] = _nearest(effort, self.efforts or [effort])
        return translated

    @cached_property
    def tools_name(self) -> str | None:
        for name in _TOOL_NAMES:
            if name in self._source and "sample_function" in (self._render({name: [_SAMPLE_TOOL]}) or ""):
                return name
        return None

    @cached_property
    def switch_name(self) -> str | None:
        for name, (off, on) in _SWITCHES.items():
            if name in self._source and self._render({name: off}) != self._render({name: on}):
                return name
        return None

    @cached_property
    def efforts(self) -> list[str]:
        """The levels that the template takes."""
        if not self._effort_name or self._render({}) is None:
            return []
        quoted = [level for level in EFFORTS if re.search(f"""["']{level}["']""", self._source)]
        if quoted and "sample_level" in (self._with_effort("sample_level") or ""):
            # It prints any word, but its model knows only the usual levels and those that it names.
            return [level for level in EFFORTS if level in _USUAL_EFFORTS or level in quoted]
        candidates = EFFORTS if EFFORTS[0] in quoted else EFFORTS[1:]
        return [level for level in candidates if self._with_effort(level) is not None]

    @cached_property
    def _effort_name(self) -> str | None:
        return next((name for name in _EFFORT_NAMES if name in self._source), None)

    def _with_effort(self, level: str) -> str | None:
        thinking = {self.switch_name: _SWITCHES[self.switch_name][True]} if self.switch_name else {}
        return self._render({**thinking, str(self._effort_name): level})
