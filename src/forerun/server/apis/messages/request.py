"""From the body of a request to `/v1/messages`, to a query."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

from pydantic import NonNegativeInt, model_validator

from forerun.generation.chat import Query
from forerun.server.apis.client_tools import anthropic_tool
from forerun.server.apis.fields import (
    UNREADABLE_SUMMARY,
    Content,
    Fields,
    Format,
    ListOf,
    Sampled,
    Spoken,
    text_of,
)
from forerun.server.errors import RefusalError
from forerun.text.tools import Call, Tool, Turn

BILLING_HEADER = "x-anthropic-billing-header:"
"""Claude Code starts its system prompt with such a line. It varies, and would void the cached prefix."""

_SKIPPED = ("redacted_thinking", "server_tool_use", "mcp_tool_use", "mcp_tool_listing", "fallback")
_NOT_TEXT = ("thinking", "tool_use", "tool_result", "tool_addition", "tool_removal", "compaction", "skipped")


class Definition(Fields):
    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: dict[str, Any] | None = None
    input_examples: ListOf[Any] = []
    strict: bool = False

    def tools(self) -> list[Tool]:
        """Hosted tools, such as web search, are skipped."""
        if self.input_schema is not None:
            tool = Tool(self.name, self.description, self.input_schema, self.strict)
        elif self.type in ("custom", "function"):
            raise RefusalError('here a tool is {"name": ..., "input_schema": {...}}')
        elif known := anthropic_tool(self.type):
            tool = replace(known, name=self.name or known.name)
        else:
            return []
        examples = "".join(
            f"\nAn example: {json.dumps(each, ensure_ascii=False)}" for each in self.input_examples
        )
        return [replace(tool, description=tool.description + examples) if examples else tool]


class ChangedTool(Fields):
    type: str = "tool_reference"
    name: str = ""
    definition: Definition | None = None


class ToolChange(Fields):
    type: str = ""
    tool: ChangedTool = ChangedTool()


class Block(Content, ToolChange):
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    content: str | ListOf[Content] | Content = ""
    is_error: bool = False
    status: str = ""
    encrypted_content: str = ""
    tool_changes: ListOf[ToolChange] = []

    @model_validator(mode="before")
    @classmethod
    def _without_hosted(cls, fields: Any) -> Any:
        """What Anthropic's own servers ran, or sealed, may come back in a history."""
        kind = fields.get("type") if isinstance(fields, dict) else None
        hosted = isinstance(kind, str) and (kind in _SKIPPED or kind.endswith("_tool_result"))
        return {"type": "skipped"} if hosted else fields

    def said(self) -> str:
        """Of a tool's result, or of a summary."""
        return text_of([self.content] if isinstance(self.content, Content) else self.content, from_tool=True)

    def result(self) -> Turn:
        failed = self.is_error or self.status == "failed"
        state = "Error: " if failed else "Still running: " if self.status == "running" else ""
        return Turn("tool", state + self.said(), call_id=self.tool_use_id)


class OutputConfig(Fields):
    format: Format | None = None
    effort: str | None = None


class Message(Spoken):
    role: Literal["user", "assistant", "system"]
    content: str | ListOf[Block] = ""
    clear_at: str = "never"
    output_config: OutputConfig = OutputConfig()

    def blocks(self, *kinds: str) -> list[Block]:
        return [] if isinstance(self.content, str) else [each for each in self.content if each.type in kinds]

    def turns(self) -> Iterator[Turn]:
        said = self.content
        text = text_of(
            said if isinstance(said, str) else [each for each in said if each.type not in _NOT_TEXT]
        )
        results = self.blocks("tool_result")
        yield from (block.result() for block in results)
        if self.role == "assistant":
            calls = [Call(block.id, block.name, block.input) for block in self.blocks("tool_use")]
            thought = "".join(block.thinking for block in self.blocks("thinking"))
            yield Turn("assistant", text, reasoning=thought, calls=calls)
        elif misplaced := self.blocks("thinking", "tool_use"):
            raise RefusalError(f"a {misplaced[0].type} block belongs in a message of the assistant's")
        elif text or (self.role == "user" and not results):
            yield Turn(self.role, text)


class Choice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Fields):
    type: str = "enabled"
    budget_tokens: NonNegativeInt | None = None


def _system(given: str | Sequence[Content]) -> list[Turn]:
    texts = [given] if isinstance(given, str) else [text_of([block]) for block in given]
    kept = (text.partition("\n")[2] if text.startswith(BILLING_HEADER) else text for text in texts)
    return [Turn("system", text) for text in kept if text]


class Body(Sampled):
    unsupported = {
        "compaction": (),
        "thread": ({"type": "create"},),
        "resumption": ({"type": "disabled"}, {"type": "enabled"}),
    }

    messages: ListOf[Message]
    system: str | ListOf[Content] = ""
    max_tokens: int | None = None
    stop_sequences: ListOf[str] = []
    tools: ListOf[Definition] = []
    tool_choice: Choice = Choice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Format = Format()

    def _turns(self) -> list[Turn]:
        """A compaction's summary stands for all that came before it."""
        turns: list[Turn] = []
        last_user = max((n for n, message in enumerate(self.messages) if message.role == "user"), default=0)
        for number, message in enumerate(self.messages):
            for block in message.blocks("compaction"):
                if summary := block.said():
                    turns = [Turn("user", f"A summary of the conversation so far:\n\n{summary}")]
                elif block.encrypted_content:
                    turns.append(Turn("user", UNREADABLE_SUMMARY))
            if message.clear_at != "next_user_message" or number >= last_user:
                turns += message.turns()
        return [*_system(self.system), *turns]

    def _tools(self) -> list[Tool]:
        """As the conversation has changed them."""
        given = [tool for each in self.tools for tool in each.tools()]
        added: dict[str, Tool] = {}
        removed: set[str] = set()
        blocks = (
            b for each in self.messages for b in each.blocks("tool_addition", "tool_removal", "compaction")
        )
        for change in (change for block in blocks for change in block.tool_changes or [block]):
            if change.tool.definition:
                defined = {tool.name: tool for tool in change.tool.definition.tools()}
                added |= defined
                removed -= set(defined)
            elif change.tool.type == "tool_reference":
                (removed.add if change.type == "tool_removal" else removed.discard)(change.tool.name)
        tools = [*(tool for tool in given if tool.name not in added), *added.values()]
        return [tool for tool in tools if tool.name not in removed]

    def as_query(self) -> Query:
        choice, thinking = self.tool_choice, self.thinking
        think = thinking and thinking.type != "disabled"
        efforts = [
            *(each.output_config.effort for each in reversed(self.messages)),
            self.output_config.effort,
        ]
        budget = thinking.budget_tokens if thinking and think else None
        return self.query(
            effort=None if think is False else next(filter(None, efforts), None),
            turns=self._turns(),
            tools=[] if choice.type == "none" else self._tools(),
            allowed={"tool": [choice.name], "none": []}.get(choice.type),
            must_call=choice.type in ("any", "tool"),
            parallel=not choice.disable_parallel_tool_use and choice.type != "tool",
            schema=(self.output_config.format or self.output_format).wanted(),
            thinking_budget=self.thinking_budget if budget is None else budget,
            options=self.options(self.max_tokens, self.stop_sequences, think=think),
        )
