"""The tools of `/v1/responses`: how each kind is shown to the model, and how its calls are spelled."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from forerun.server.apis import client_tools
from forerun.server.apis.fields import Fields, ListOf
from forerun.server.errors import RefusalError
from forerun.text.tools import Part, Tool

_NAMED = ("function", "custom")
_SEEING = ("computer", "computer_use", "computer_use_preview")
_SEARCH_SCHEMA = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}


def flat_name(namespace: str, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


class Skill(Fields):
    name: str = ""
    description: str = ""
    path: str = ""


class Environment(Fields):
    type: str = "local"
    skills: ListOf[Skill] = []


class Definition(Fields):
    """A tool, or a reference to one."""

    type: str = "function"
    name: str = ""
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False
    format: dict[str, Any] = {}
    tools: ListOf["Definition"] = []
    namespace: str = ""
    environment: Environment | str = Environment()
    execution: str = "server"

    @property
    def key(self) -> str:
        """What the model calls it."""
        return flat_name(self.namespace, self.name) if self.type in (*_NAMED, "namespace") else self.type

    def flattened(self) -> Iterator["Definition"]:
        """The tools that the client runs. Hosted ones, such as web search, are skipped."""
        local = isinstance(self.environment, Environment) and self.environment.type == "local"
        if self.type in _SEEING or (self.type, self.execution) == ("video_read", "client"):
            client_tools.refuse_seeing_tool(self.type)
        if self.type == "namespace":
            for tool in self.tools:
                yield from tool.model_copy(update={"namespace": self.name}).flattened()
        elif (
            self.type in _NAMED
            or (self.type in client_tools.OPENAI and local)
            or (self.type, self.execution) == ("tool_search", "client")
        ):
            yield self

    def tool(self) -> Tool:
        if known := client_tools.OPENAI.get(self.type):
            skills = self.environment.skills if isinstance(self.environment, Environment) else []
            listed = "".join(
                f"\nThe skill {each.name}, in {each.path}: {each.description}" for each in skills
            )
            return replace(known, description=known.description + listed) if listed else known
        if self.type == "tool_search":
            return Tool(self.key, self.description or "Find more tools.", self.parameters or _SEARCH_SCHEMA)
        if not self.name:
            raise RefusalError('here a tool is {"type": "function", "name": ..., "parameters": {...}}')
        if self.type == "custom":
            return client_tools.custom_tool(self.key, self.description, self.format)
        return Tool(self.key, self.description, self.parameters, self.strict)

    def call_item(self, call: Part, done: bool) -> dict[str, Any]:
        """The fields of an output item that depend on the kind of tool."""
        named = {"name": self.name} | ({"namespace": self.namespace} if self.namespace else {})
        if self.type == "function":
            return named | {"type": "function_call", "arguments": call.text * done}
        arguments = call.arguments
        match self.type:
            case "custom":
                return named | {
                    "type": "custom_tool_call",
                    "input": arguments.get("input", "") if done else "",
                }
            case "shell":
                return {"type": "shell_call", "action": arguments}
            case "local_shell":
                return {"type": "local_shell_call", "action": {"type": "exec", "env": {}, **arguments}}
            case "apply_patch":
                diff = arguments.pop("diff", "")
                operation = (
                    arguments if arguments.get("type") == "delete_file" else arguments | {"diff": diff}
                )
                return {"type": "apply_patch_call", "operation": operation}
        return {"type": "tool_search_call", "execution": "client", "arguments": arguments}
