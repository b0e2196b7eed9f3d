"""Anthropic's `/v1/messages`."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from forerun.generation.chat import Query, Update
from forerun.server.adapter import Adapter, Content, Fields, Format, Sampled, Spoken, event, new_id, text_of
from forerun.server.errors import RefusalError
from forerun.text.conversation import Call, Turn
from forerun.text.reader import Part
from forerun.text.tools import Tool

BILLING_HEADER = "x-anthropic-billing-header:"
"""Claude Code starts its system prompt with such a line. It varies, and would void the cached prefix."""

SIGNATURE = "forerun"
"""Clients expect thoughts to be signed. Nothing checks it."""

_HOSTED = ("redacted_thinking", "server_tool_use", "web_search_tool_result", "web_fetch_tool_result")

# By a part's kind: the type of its deltas, and their field.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Block(Content):
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    content: str | list[Content] | Content = ""
    is_error: bool = False


class Message(Spoken):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block] = ""

    def turns(self) -> Iterator[Turn]:
        blocks = [Block(text=self.content)] if isinstance(self.content, str) else self.content
        others = ("thinking", "tool_use", "tool_result", *_HOSTED)
        text = text_of([block for block in blocks if block.type not in others])
        results = [block for block in blocks if block.type == "tool_result"]
        for result in results:
            content = [result.content] if isinstance(result.content, Content) else result.content
            said = "Error: " * result.is_error + text_of(content, from_tool=True)
            yield Turn("tool", said, call_id=result.tool_use_id)
        if self.role == "assistant":
            calls = [Call(block.id, block.name, block.input) for block in blocks if block.type == "tool_use"]
            yield Turn("assistant", text, reasoning="".join(block.thinking for block in blocks), calls=calls)
        elif text or not results:
            yield Turn(self.role, text)


class Definition(Fields):
    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: dict[str, Any] | None = None
    strict: bool = False

    def tools(self) -> list[Tool]:
        """Hosted tools, such as web search, have no schema, and are skipped."""
        if self.input_schema is not None:
            return [Tool(self.name, self.description, self.input_schema, self.strict)]
        if self.type in ("custom", "function"):
            raise RefusalError('here a tool is {"name": ..., "input_schema": {...}}')
        return []


class Choice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Fields):
    type: str = "enabled"


class OutputConfig(Fields):
    format: Format | None = None


class Body(Sampled):
    messages: list[Message]
    system: str | list[Content] = ""
    max_tokens: int | None = None
    stop_sequences: list[str] = []
    tools: list[Definition] = []
    tool_choice: Choice = Choice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Format = Format()


def _system(given: str | Sequence[Content]) -> list[Turn]:
    texts = [given] if isinstance(given, str) else [text_of([block]) for block in given]
    kept = (text.partition("\n")[2] if text.startswith(BILLING_HEADER) else text for text in texts)
    return [Turn("system", text) for text in kept if text]


def _event(kind: str, **fields: Any) -> str:
    return event({"type": kind, **fields}, kind)


def _block(part: Part, whole: bool) -> dict[str, Any]:
    if part.kind == "call":
        arguments = part.arguments if whole else {}
        return {"type": "tool_use", "id": new_id("toolu_"), "name": part.name, "input": arguments}
    if part.kind == "text":
        return {"type": "text", "text": part.text * whole}
    return {"type": "thinking", "thinking": part.text * whole, "signature": SIGNATURE * whole}


class Messages(Adapter):
    def __init__(self, fields: dict[str, Any], model: str) -> None:
        super().__init__(body := Body.model_validate(fields), model)
        choice = body.tool_choice
        self.query = Query(
            turns=[*_system(body.system), *(turn for message in body.messages for turn in message.turns())],
            tools=[] if choice.type == "none" else [tool for each in body.tools for tool in each.tools()],
            allowed=[choice.name] if choice.type == "tool" else None,
            must_call=choice.type in ("any", "tool"),
            parallel=not choice.disable_parallel_tool_use and choice.type != "tool",
            schema=(body.output_config.format or body.output_format).wanted(),
            variables=body.chat_template_kwargs,
            options=body.options(
                body.max_tokens, body.stop_sequences, think=body.thinking and body.thinking.type != "disabled"
            ),
        )
        self._open = -1

    def _message(self, content: list[dict[str, Any]]) -> dict[str, Any]:
        return {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
        }

    def _stop(self) -> dict[str, Any]:
        ending, met = self.answer.ending, self.answer.stop_string
        reason = {"length": "max_tokens", "tool_calls": "tool_use"}.get(ending)
        if reason is None and met is not None:
            return {"stop_reason": "stop_sequence", "stop_sequence": met}
        return {"stop_reason": reason or "end_turn", "stop_sequence": None}

    def _usage(self, cached: int = 0, output: int = 0) -> dict[str, Any]:
        """Here, unlike in OpenAI's APIs, the input's count leaves out what was cached."""
        return {
            "input_tokens": self.answer.prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": output,
        }

    def _totals(self) -> dict[str, Any]:
        done = self.answer.result()
        return {"usage": self._usage(done.stats.cached_tokens, len(done.tokens)), **self.report()}

    def whole(self) -> dict[str, Any]:
        content = [
            _block(part, whole=True) for part in self.answer.parts if part.kind != "call" or part.whole
        ]
        return self._message(content) | self._stop() | self._totals()

    def opening(self) -> Iterator[str]:
        pending = {"stop_reason": None, "stop_sequence": None, "usage": self._usage()}
        yield _event("message_start", message=self._message([]) | pending)

    def progress(self, update: Update) -> Iterator[str]:
        for number, part, text in update.deltas:
            if number != self._open:
                yield from self._close_block()
                self._open = number
                yield _event("content_block_start", index=number, content_block=_block(part, whole=False))
            kind, field = _DELTAS[part.kind]
            yield _event("content_block_delta", index=number, delta={"type": kind, field: text})

    def _close_block(self) -> Iterator[str]:
        if self._open < 0:
            return
        part = self.answer.parts[self._open]
        if part.kind == "reasoning":
            signed = {"type": "signature_delta", "signature": SIGNATURE}
            yield _event("content_block_delta", index=self._open, delta=signed)
        if part.kind != "call" or part.whole:  # clients run a call when its block stops
            yield _event("content_block_stop", index=self._open)

    def closing(self) -> Iterator[str]:
        yield from self._close_block()
        yield _event("message_delta", delta=self._stop(), **self._totals())
        yield _event("message_stop")

    def heartbeat(self) -> str:
        return _event("ping")

    def failure(self, refusal: RefusalError) -> str:
        return event(refusal.body(anthropic=True), "error")
