"""OpenAI's `/v1/chat/completions`."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from forerun.engine import Logprob
from forerun.generation.chat import Update
from forerun.server.apis.adapter import describe_logprob, event, new_id
from forerun.server.apis.choices import Choices, ChoicesBody
from forerun.server.apis.client_tools import custom_tool
from forerun.server.apis.fields import Content, Fields, ListOf, Spoken, text_of, thinks
from forerun.server.errors import RefusalError
from forerun.text.tools import Call, Delta, Part, Tool, Turn


class Function(Fields):
    """In a definition, a choice or a call."""

    name: str
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False
    arguments: str | dict[str, Any] = ""


class CustomFormat(Fields):
    grammar: dict[str, Any] = {}


class Custom(Fields):
    """As `Function`, for a tool that takes free text."""

    name: str
    description: str = ""
    format: CustomFormat = CustomFormat()
    input: str = ""


class ToolCall(Fields):
    id: str = ""
    function: Function | None = None
    custom: Custom | None = None

    def call(self) -> Call:
        if self.function:
            return Call.parse(self.id, self.function.name, self.function.arguments)
        if self.custom:
            return Call(self.id, self.custom.name, {"input": self.custom.input})
        raise RefusalError('here a call is {"id": ..., "function": {"name": ..., "arguments": ...}}')


class Offer(Fields):
    """A tool, or a choice among them."""

    type: str = "function"
    function: Function | None = None
    custom: Custom | None = None

    def tools(self) -> list[Tool]:
        """Hosted tools, such as web search, are skipped."""
        if function := self.function:
            return [Tool(function.name, function.description, function.parameters, function.strict)]
        if custom := self.custom:
            return [custom_tool(custom.name, custom.description, custom.format.grammar)]
        if self.type in ("function", "custom"):
            raise RefusalError(f'here a tool is {{"type": "{self.type}", "{self.type}": {{"name": ...}}}}')
        return []


class AllowedTools(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: ListOf[Offer] = []


class Choice(Offer):
    allowed_tools: AllowedTools | None = None


class Message(Spoken):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | ListOf[Content] = ""
    refusal: str = ""
    reasoning_content: str = ""
    reasoning: Any = ""
    tool_calls: ListOf[ToolCall] = []
    function_call: Function | None = None
    tool_call_id: str = ""

    def turn(self) -> Turn:
        if self.role in ("tool", "function"):
            return Turn("tool", text_of(self.content, from_tool=True), call_id=self.tool_call_id)
        if self.role != "assistant":
            return Turn("user" if self.role == "user" else "system", text_of(self.content))
        calls = self.tool_calls or ([ToolCall(function=self.function_call)] if self.function_call else [])
        reasoning = self.reasoning_content or (self.reasoning if isinstance(self.reasoning, str) else "")
        text = text_of(self.content) or self.refusal
        return Turn("assistant", text, reasoning=reasoning, calls=[each.call() for each in calls])


class Body(ChoicesBody):
    unsupported = {**ChoicesBody.unsupported, "echo": (False,), "suffix": ("",)}

    messages: ListOf[Message]
    tools: ListOf[Offer] = []
    tool_choice: Literal["auto", "none", "required"] | Choice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    trace: bool = False


class ChatCompletions(Choices):
    prefix = "chatcmpl-"
    objects = "chat.completion", "chat.completion.chunk"

    def __init__(self, fields: dict[str, Any]) -> None:
        super().__init__(body := Body.model_validate(fields))
        choice = body.tool_choice
        allowed: list[str] | None = [] if choice == "none" else None
        must_call, parallel = choice == "required", body.parallel_tool_calls
        if isinstance(choice, Choice):
            among = choice.allowed_tools
            allowed = [tool.name for each in (among.tools if among else [choice]) for tool in each.tools()]
            must_call, parallel = not among or among.mode == "required", parallel and bool(among)
        self._traced = body.trace and body.stream
        self.query = body.query(
            effort=body.reasoning_effort,
            turns=[message.turn() for message in body.messages],
            tools=[] if choice == "none" else [tool for each in body.tools for tool in each.tools()],
            allowed=allowed,
            must_call=must_call,
            parallel=parallel,
            schema=body.response_format.wanted(),
            options=body.options(
                body.limit,
                body.stop,
                think=thinks(body.reasoning_effort),
                logprobs=body.top_logprobs if body.logprobs else None,
                verbose=self._traced or None,
            ),
        )
        self._custom = {each.custom.name for each in body.tools if each.custom and not each.function}
        self._calls: dict[int, dict[int, int]] = defaultdict(dict)  # by choice and part: the call's index
        self._first_token: dict[int, float] = {}

    def _is_shown(self, call: Part) -> bool:
        """A custom call is not until it is whole, since no client could tell that its text is short."""
        return call.whole or call.name not in self._custom

    def _call(self, call: Part, arguments: str) -> dict[str, Any]:
        if call.name in self._custom:
            kind, fields = "custom", {"input": call.arguments.get("input", "")}
        else:
            kind, fields = "function", {"arguments": arguments}
        return {"id": new_id("call_"), "type": kind, kind: {"name": call.name, **fields}}

    def _whole_choice(self, index: int) -> dict[str, Any]:
        answer = self.answers[index]
        calls = [
            self._call(part, part.text)
            for part in answer.parts
            if part.kind == "call" and self._is_shown(part)
        ]
        message: dict[str, Any] = {"role": "assistant", "content": answer.text() or (None if calls else "")}
        extras = {"reasoning_content": answer.text("reasoning"), "tool_calls": calls}
        message |= {name: value for name, value in extras.items() if value}
        return self._choice(index, {"message": message}, answer.result().logprobs or (), answer.ending)

    def opening(self) -> Iterator[str]:
        for index in range(len(self.answers)):
            yield event(self._chunk(index, {"delta": {"role": "assistant", "content": ""}}))

    def _delta(self, index: int, delta: Delta | None) -> dict[str, Any]:
        if delta is None:
            return {"delta": {}}
        number, part, text = delta
        if part.kind != "call":
            return {"delta": {"content" if part.kind == "text" else "reasoning_content": text}}
        sent = self._calls[index]
        call = {"function": {"arguments": text}} if number in sent else self._call(part, text)
        return {"delta": {"tool_calls": [{"index": sent.setdefault(number, len(sent)), **call}]}}

    def _chunks(self, update: Update, index: int) -> Iterator[dict[str, Any]]:
        """A custom call goes out in one piece, in its place among the others."""
        deltas = [delta for delta in update.deltas if delta.part.name not in self._custom]
        for number, part in enumerate(self.answers[index].parts):
            if part.name in self._custom and part.whole and number not in self._calls[index]:
                deltas.append(Delta(number, part, ""))
        yield from super()._chunks(
            update._replace(deltas=sorted(deltas, key=lambda delta: delta.number)), index
        )
        if self._traced and update.deltas:
            yield self._chunk(index) | {"trace": self._trace(update, index)}

    def _trace(self, update: Update, index: int) -> dict[str, Any]:
        """Each piece of text with the drafter that guessed it, and what a live speed is made of."""
        answer, now = self.answers[index], time.monotonic()
        return {
            "pieces": [(delta.text, getattr(delta.text, "source", "")) for delta in update.deltas],
            "tokens": answer.drawn,
            "seconds": now - self._first_token.setdefault(index, now),
            "seed": answer.seed,
        }

    def _describe(self, index: int, logprobs: Sequence[Logprob]) -> dict[str, Any]:
        return {"content": [describe_logprob(self.answer.tokenizer, each) for each in logprobs]}
