"""From the keyword arguments of the Python interface to a `Query`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from forerun.contracts.errors import PromptError, SettingsError
from forerun.generation.query import Prompt, Query
from forerun.text.tools import Tool

Tools: TypeAlias = Sequence[Mapping[str, Any]]


def query_from(
    *,
    tools: Tools | None = None,
    tool_choice: str | Mapping[str, Any] | None = None,
    parallel_tool_calls: bool | None = None,
    response_format: Any = None,
    logit_bias: Mapping[int, float] | None = None,
    suffix: str | None = None,
    thinking_budget: int | None = None,
    prompt_logprobs: bool | None = None,
    speculate: bool = True,
    **options: Any,
) -> Query:
    """All but the prompt. What is not named here is a setting."""
    if isinstance(tools, str | Mapping):
        raise PromptError("tools must be a list, even of one tool")
    allowed, must_call = _choice(tool_choice)
    return Query(
        tools=[_tool(each, number) for number, each in enumerate(tools or (), 1)],
        allowed=allowed,
        must_call=must_call,
        parallel=not allowed if parallel_tool_calls is None else parallel_tool_calls,
        schema=_schema(response_format),
        logit_bias=logit_bias or {},
        suffix=suffix,
        thinking_budget=thinking_budget,
        prompt_logprobs=bool(prompt_logprobs),
        speculate=speculate,
        options=options,
    )


def with_prompt(query: Query, prompt: Prompt) -> Query:
    if prompt is None or (query.suffix is not None and not isinstance(prompt, str)):
        wanted = (
            "text, a list of messages or a list of token ids" if prompt is None else "text, with a suffix"
        )
        raise PromptError(f"a prompt is {wanted}, not {prompt!r:.60}")
    if query.suffix is not None and isinstance(prompt, str):
        return replace(query, prompt=prompt)
    return replace(query, chat=prompt)


def _tool(given: Any, number: int) -> Tool:
    """OpenAI's form, the function inside it alone, Anthropic's form, or an object's schema with a title."""
    function = given.get("function", given) if isinstance(given, Mapping) else None
    if isinstance(function, Mapping) and "title" in function and "name" not in function:
        function = {
            "name": function["title"],
            "description": function.get("description"),
            "parameters": given,
        }
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise PromptError(f'tool {number} must be a dict such as {{"name": ..., "parameters": {{...}}}}')
    parameters = function.get("parameters") or function.get("input_schema") or {}
    if not isinstance(parameters, Mapping):
        raise PromptError(f'the "parameters" of tool {number} must be a JSON schema, as a dict')
    description = str(function.get("description") or "")
    return Tool(function["name"], description, dict(parameters), bool(function.get("strict")))


def _choice(given: Any) -> tuple[list[str] | None, bool]:
    """The tools that may be called, and whether one must be."""
    if given in (None, "auto", "required"):
        return None, given == "required"
    if given == "none":
        return [], False
    function = given.get("function", given) if isinstance(given, Mapping) else {"name": given}
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise SettingsError(f"tool_choice must be auto, none, required or a tool's name, not {given!r:.60}")
    return [function["name"]], True


def _schema(given: Any) -> Any:
    """A JSON schema, a pydantic class, or OpenAI's wrapping of a schema."""
    if given is None:
        return None
    if isinstance(given, type) and hasattr(given, "model_json_schema"):
        return given.model_json_schema()
    if not isinstance(given, Mapping):
        raise SettingsError(f"response_format must be a JSON schema or a pydantic class, not {given!r:.60}")
    if given.get("type") == "text":
        return None
    if given.get("type") == "json_object":
        return {"type": "object"}
    is_wrapping = "schema" in given and given.keys() <= {"name", "description", "strict", "schema"}
    if given.get("type") != "json_schema" and not is_wrapping:
        return dict(given)
    wrapped = given.get("json_schema", given)
    if not isinstance(wrapped, Mapping) or not isinstance(wrapped.get("schema"), Mapping):
        raise SettingsError("a response_format of type json_schema needs a schema, as a dict")
    return dict(wrapped["schema"])
