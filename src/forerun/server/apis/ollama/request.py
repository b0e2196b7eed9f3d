"""From the body of a request to `/api/chat` or `/api/generate`, to a query."""

import json
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError, model_validator

from forerun.config.server import duration
from forerun.generation.chat import Query
from forerun.server.apis.chat import Offer, ToolCall
from forerun.server.apis.fields import LEFT_OUT, Content, Fields, ListOf, Sampled, Spoken, text_of, thinks
from forerun.server.errors import RefusalError
from forerun.text.tools import Turn

_NO_PICTURES = "images are not supported: this model reads only text"
_EXCHANGES = TypeAdapter(ListOf[tuple[str, str]])


class Named(Fields):
    model: str = Field(min_length=1)
    keep_alive: Annotated[float, BeforeValidator(duration)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, fields: Any) -> Any:
        """Ollama's own command line sends the older field, beside an empty `model`."""
        older = isinstance(fields, dict) and not fields.get("model") and fields.get("name")
        return {**fields, "model": older} if older else fields


class Options(Sampled):
    num_predict: int = 0
    stop: str | ListOf[str] = []


class Body(Named):
    stream: bool = True
    options: Options = Options()
    format: Literal["", "json"] | dict[str, Any] = ""
    think: bool | str | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    def _query(self, **fields: Any) -> Query:
        effort = self.think if isinstance(self.think, str) else None
        return self.options.query(
            effort=effort,
            schema={"type": "object"} if self.format == "json" else self.format or None,
            options=self.options.options(
                self.options.num_predict if self.options.num_predict > 0 else None,
                self.options.stop,
                think=thinks(effort) if effort is not None else self.think,
                logprobs=self.top_logprobs if self.logprobs else None,
            ),
            **fields,
        )


class Message(Spoken):
    role: Annotated[
        Literal["system", "developer", "user", "assistant", "tool"],
        BeforeValidator(lambda role: role.lower() if isinstance(role, str) else role),
    ]
    content: str | ListOf[Content] = ""
    thinking: str = ""
    images: ListOf[Any] = []
    tool_calls: ListOf[ToolCall] = []
    tool_name: str = ""
    tool_call_id: str = ""


def _turns(messages: Sequence[Message]) -> Iterator[Turn]:
    """Calls and results may lack ids. A result then answers the first open call of the tool that it names."""
    unanswered: dict[str, deque[str]] = defaultdict(deque)
    for number, message in enumerate(messages):
        if message.role == "tool":
            ids = unanswered[message.tool_name]
            said = [text_of(message.content, from_tool=True), *[LEFT_OUT] * bool(message.images)]
            call_id = message.tool_call_id or (ids.popleft() if ids else "")
            yield Turn("tool", "\n\n".join(filter(None, said)), call_id=call_id)
        elif message.images:
            raise RefusalError(_NO_PICTURES)
        elif message.role == "assistant":
            given = (each.call() for each in message.tool_calls)
            calls = [call._replace(id=call.id or f"call_{number}_{n}") for n, call in enumerate(given)]
            unanswered.clear()
            for call in calls:
                unanswered[call.name].append(call.id)
            yield Turn("assistant", text_of(message.content), reasoning=message.thinking, calls=calls)
        else:
            yield Turn("user" if message.role == "user" else "system", text_of(message.content))


class ChatBody(Body):
    messages: ListOf[Message] = []
    tools: ListOf[Offer] = []

    def as_query(self) -> Query:
        tools = [tool for each in self.tools for tool in each.tools()]
        return self._query(turns=list(_turns(self.messages)), tools=tools)


class GenerateBody(Body):
    unsupported = {"template": ("", "{{ .Prompt }}"), "width": (0,), "height": (0,), "steps": (0,)}

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    template: str = ""
    raw: bool = False
    context: ListOf[int] = []
    images: ListOf[Any] = []

    @property
    def is_raw(self) -> bool:
        return bool(self.raw or self.template or self.suffix)

    def earlier(self) -> list[tuple[str, str]]:
        """The prompts and replies in `context`."""
        try:
            return _EXCHANGES.validate_json(bytes(self.context)) if self.context else []
        except (ValueError, ValidationError):
            raise RefusalError("context must be one that this server gave with an earlier reply") from None

    def as_query(self) -> Query:
        if self.images:
            raise RefusalError(_NO_PICTURES)
        if self.is_raw:
            if self.system or self.context:
                raise RefusalError("system and context do not go with raw, template or suffix")
            return self._query(prompt=self.prompt, suffix=self.suffix or None)
        turns = [Turn("system", self.system)] if self.system else []
        for prompt, reply in self.earlier():
            turns += Turn("user", prompt), Turn("assistant", reply)
        return self._query(turns=[*turns, Turn("user", self.prompt)])


def encode_context(exchanges: Sequence[tuple[str, str]]) -> list[int]:
    """Clients only hand it back. As the bytes of JSON, it holds under any model, and its text stays text."""
    return list(json.dumps(exchanges, ensure_ascii=False).encode())
