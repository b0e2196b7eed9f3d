"""From the body of a request to `/v1/responses`, to a query."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from pydantic import model_validator

from forerun.generation.chat import Query
from forerun.server.apis import client_tools
from forerun.server.apis.fields import (
    UNREADABLE_SUMMARY,
    Content,
    Fields,
    Format,
    ListOf,
    Sampled,
    Spoken,
    text_of,
    thinks,
)
from forerun.server.apis.responses.tools import Definition, flat_name
from forerun.server.errors import RefusalError, dump
from forerun.text.tools import Call, Turn

MAX_NAMESPACE = 512
"""Tools in one namespace. A reference to it names them all."""

_CALLS = (
    "function_call",
    "custom_tool_call",
    "shell_call",
    "local_shell_call",
    "apply_patch_call",
    "tool_search_call",
)
_OUTPUTS = (*(f"{call}_output" for call in _CALLS), "tool_search_output")
_SKIPPED = (
    "mcp_list_tools",
    "mcp_approval_request",
    "mcp_approval_response",
    "program",
    "reasoning_deadline",
)


class Reasoning(Fields):
    effort: str | None = None


class Text(Fields):
    format: Format | None = None


class Entry(Fields):
    definition: Definition | None = None
    reference: Definition | None = None


class ToolUpdate(Fields):
    replace: ListOf[Entry] | None = None
    add: ListOf[Entry] = []
    remove: ListOf[Definition] = []


class Outcome(Fields):
    type: str = "exit"
    exit_code: int = 0


class Output(Content):
    """A part of a tool's result, or the result of one shell command."""

    stdout: str = ""
    stderr: str = ""
    outcome: Outcome | None = None

    @model_validator(mode="after")
    def _as_text(self) -> "Output":
        if outcome := self.outcome:
            ending = "[timed out]" if outcome.type == "timeout" else f"[exit code {outcome.exit_code}]"
            self.text = "\n".join(filter(None, (self.stdout, self.stderr, ending)))
        return self


class Item(Spoken):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: str | ListOf[Content] = ""
    summary: ListOf[Content] = []
    current_time: str = ""
    # Of calls and their results:
    id: str = ""
    call_id: str = ""
    namespace: str = ""
    name: str = ""
    arguments: Any = ""
    input: str = ""
    action: dict[str, Any] = {}
    operation: dict[str, Any] = {}
    output: str | ListOf[Output] = ""
    status: str = ""
    execution: str = "server"
    # Of changes to the request's own fields:
    tools: ListOf[Definition] | ToolUpdate = []
    reasoning: Reasoning = Reasoning()
    text: Text | str = Text()

    @model_validator(mode="before")
    @classmethod
    def _without_hosted(cls, fields: Any) -> Any:
        """What OpenAI's own servers ran may come back in a history."""
        kind = fields.get("type") if isinstance(fields, dict) else None
        if not isinstance(kind, str):
            return fields
        hosted = kind.endswith(("_call", "_output")) and kind not in (*_CALLS, *_OUTPUTS)
        return {"type": "skipped"} if hosted or kind in _SKIPPED else fields

    def _call(self) -> Call:
        name = flat_name(self.namespace, self.name)
        if self.type == "custom_tool_call":
            return Call(self.call_id, name, {"input": self.input})
        if self.type != "function_call":
            name = self.type.removesuffix("_call")
        arguments = self.arguments
        if known := client_tools.OPENAI.get(self.type.removesuffix("_call")):
            # In the order that the model was shown, which clients do not keep and the prefix cache needs.
            given = self.action or self.operation
            keys = (key for key in known.parameters["properties"] if given.get(key) not in (None, {}))
            arguments = {key: given[key] for key in keys}
        return Call.parse(
            self.call_id, name, arguments if isinstance(arguments, str | dict) else dump(arguments)
        )

    def _result(self) -> str:
        said = text_of(self.output, from_tool=True)
        if self.type == "apply_patch_call_output":
            return f"Error: {said or 'the patch failed'}" if self.status == "failed" else said or "Done."
        if self.type == "tool_search_output" and isinstance(self.tools, list):
            found = ", ".join(each.key for tool in self.tools for each in tool.flattened())
            return f"These tools are now available: {found}" if found else "No tool was found."
        return said

    def turns(self) -> Iterator[Turn]:
        if self.type.startswith("tool_search_") and self.execution != "client":
            return
        if self.type == "message":
            yield Turn("system" if self.role == "developer" else self.role, text_of(self.content))
        elif self.type == "reasoning":
            yield Turn("assistant", reasoning=text_of(self.content or self.summary))
        elif self.type in _CALLS:
            yield Turn("assistant", calls=[self._call()])
        elif self.type in _OUTPUTS:
            yield Turn("tool", self._result(), call_id=self.call_id or self.id)
        elif self.type == "current_time_reminder":
            yield Turn("system", f"The time is {self.current_time}.")
        elif self.type == "compaction":
            yield Turn("user", UNREADABLE_SUMMARY)
        elif self.type not in ("skipped", "additional_tools", "configuration_update"):
            raise RefusalError(
                f"input of type {self.type!r:.60} is not supported: send the messages themselves"
            )


class Choice(Definition):
    mode: Literal["auto", "required"] = "required"
    """Of the type `allowed_tools`."""


class CacheOptions(Fields):
    prewarm: bool = False


class Body(Sampled):
    unsupported = {"conversation": (), "prompt": (), "background": (False,)}

    input: str | ListOf[dict[str, Any]] = []
    previous_response_id: str = ""
    store: bool = True
    instructions: str = ""
    max_output_tokens: int | None = None
    tools: ListOf[Definition] = []
    tool_choice: Literal["auto", "none", "required"] | Choice = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    include: ListOf[str] = []
    top_logprobs: int = 0
    prompt_cache_options: CacheOptions = CacheOptions()


class History(Fields):
    """The items of a request, after those that it refers to."""

    input: ListOf[Item]


class Conversation:
    """The turns, and the tools, effort and format that hold after the items that change them."""

    def __init__(self, body: Body, items: Iterable[Item]) -> None:
        self._body = body
        self._effort, self._format = body.reasoning.effort, body.text.format
        self._turns = [Turn("system", body.instructions)] if body.instructions else []
        self.definitions: dict[str, Definition] = {}
        """All that were ever given, by the name that the model knows."""
        self._namespaces: dict[str, set[str]] = defaultdict(set)
        self._offered: set[str] = set()
        for each in (each for tool in body.tools for each in tool.flattened()):
            if each.key in self.definitions:
                raise RefusalError(f"two tools are named {each.tool().name}")
            self._define(each)
        for item in items:
            self._turns += item.turns()
            if item.type in ("additional_tools", "tool_search_output", "configuration_update"):
                self._update(item)

    def _define(self, tool: Definition) -> None:
        self.definitions[tool.key] = tool
        self._offered.add(tool.key)
        if tool.namespace:
            self._namespaces[tool.namespace].add(tool.key)
            if len(self._namespaces[tool.namespace]) > MAX_NAMESPACE:
                raise RefusalError(
                    f"the namespace {tool.namespace!r:.60} has more than {MAX_NAMESPACE} tools"
                )

    def _update(self, item: Item) -> None:
        self._effort = item.reasoning.effort or self._effort
        if isinstance(item.text, Text):
            self._format = item.text.format or self._format
        update = item.tools
        if isinstance(update, list):
            update = ToolUpdate(add=[Entry(definition=each) for each in update])
        if update.replace is not None:
            self._offered = set()
        for entry in (*(update.replace or ()), *update.add):
            for each in entry.definition.flattened() if entry.definition else ():
                self._define(each)
            if entry.reference:
                self._offered.update(self._named(entry.reference))
        for reference in update.remove:
            self._offered.difference_update(self._named(reference))

    def _named(self, reference: Definition) -> set[str]:
        return self._namespaces[reference.name] if reference.type == "namespace" else {reference.key}

    def query(self) -> Query:
        body, choice = self._body, self._body.tool_choice
        allowed: list[str] | None = [] if choice == "none" else None
        must_call, parallel = choice == "required", body.parallel_tool_calls
        if isinstance(choice, Choice):
            if choice.type == "allowed_tools":  # which may list hosted ones too
                named = set[str]().union(*map(self._named, choice.tools))
                hosted = {each.key for each in choice.tools if each.type not in ("function", "custom")}
                allowed = [key for key in sorted(named) if key in self.definitions or key not in hosted]
            else:
                allowed, parallel = [choice.key], False
            must_call = choice.mode == "required"
        offered = [each for key, each in self.definitions.items() if key in self._offered]
        with_logprobs = body.top_logprobs or "message.output_text.logprobs" in body.include
        return body.query(
            effort=self._effort,
            turns=self._turns,
            tools=[] if choice == "none" else [each.tool() for each in offered],
            allowed=allowed,
            must_call=must_call,
            parallel=parallel,
            schema=self._format.wanted() if self._format else None,
            options=body.options(
                0 if body.prompt_cache_options.prewarm else body.max_output_tokens,
                think=thinks(self._effort),
                logprobs=body.top_logprobs if with_logprobs else None,
            ),
        )
