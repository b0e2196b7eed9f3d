"""OpenAI's `/v1/completions` and `/v1/chat/completions`."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal

from pydantic import StrictInt

from forerun.engine import Logprob
from forerun.generation.chat import Query, Update
from forerun.server.adapter import (
    Adapter,
    Content,
    Fields,
    Format,
    Sampled,
    Spoken,
    describe_logprob,
    event,
    new_id,
    template_variables,
    text_of,
    thinks,
)
from forerun.server.errors import RefusalError
from forerun.text.conversation import Call, Turn
from forerun.text.reader import Delta
from forerun.text.tools import Tool


class StreamOptions(Fields):
    include_usage: bool = False


class Shared(Sampled):
    unsupported = {
        "n": (1,),
        "best_of": (1,),
        "logit_bias": ({}, []),
        "echo": (False,),
        "suffix": ("",),
        "functions": ([],),
        "grammar": ("",),
        # Other servers' ways to constrain a reply:
        "json_schema": (),
        "structured_outputs": ({},),
        **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
        "audio": (),
        "web_search_options": (),
    }

    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stop: str | list[str] | None = None
    response_format: Format = Format()
    stream_options: StreamOptions = StreamOptions()

    @property
    def limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens


class TextBody(Shared):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    logprobs: int | None = None


class Function(Fields):
    name: str
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False
    arguments: str | dict[str, Any] = ""


class ToolCall(Fields):
    id: str = ""
    type: Literal["function"] = "function"
    function: Function


class Offer(Fields):
    """A tool, or a choice among them."""

    type: str = "function"
    function: Function | None = None

    def functions(self) -> list[Function]:
        """Hosted tools, such as web search, are skipped."""
        if self.function is None and self.type in ("function", "custom"):
            raise RefusalError('here a tool is {"type": "function", "function": {"name": ...}}')
        return [self.function] if self.function else []


class AllowedTools(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: list[Offer] = []


class Choice(Offer):
    allowed_tools: AllowedTools | None = None


class Message(Spoken):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[Content] = ""
    reasoning_content: str = ""
    reasoning: Any = ""
    tool_calls: list[ToolCall] = []
    tool_call_id: str = ""

    def turn(self) -> Turn:
        if self.role in ("tool", "function"):
            return Turn("tool", text_of(self.content, from_tool=True), call_id=self.tool_call_id)
        if self.role != "assistant":
            return Turn("user" if self.role == "user" else "system", text_of(self.content))
        calls = [Call.parse(call.id, call.function.name, call.function.arguments) for call in self.tool_calls]
        reasoning = self.reasoning_content or (self.reasoning if isinstance(self.reasoning, str) else "")
        return Turn("assistant", text_of(self.content), reasoning=reasoning, calls=calls)


class ChatBody(Shared):
    messages: list[Message]
    tools: list[Offer] = []
    tool_choice: Literal["auto", "none", "required"] | Choice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    logprobs: bool = False
    top_logprobs: int = 0


class _Choices(Adapter):
    """Both APIs wrap their one choice alike."""

    prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]
    """Of a whole reply, and of a chunk."""

    def __init__(self, body: Shared, model: str) -> None:
        super().__init__(body, model)
        self._id = new_id(self.prefix)
        self._with_usage = body.stream_options.include_usage

    @abstractmethod
    def _message(self) -> dict[str, Any]: ...

    @abstractmethod
    def _delta(self, delta: Delta | None) -> dict[str, Any]: ...

    @abstractmethod
    def _describe(self, logprobs: Sequence[Logprob]) -> dict[str, Any]: ...

    def _wrap(self, *choices: dict[str, Any]) -> dict[str, Any]:
        kind = self.objects[self.streamed]
        return {
            "id": self._id,
            "object": kind,
            "created": self.created,
            "model": self.model,
            "choices": choices,
        }

    def _choice(
        self, fields: dict[str, Any], logprobs: Sequence[Logprob] = (), ending: str | None = None
    ) -> dict[str, Any]:
        described = self._describe(logprobs) if logprobs else None
        return self._wrap({"index": 0, **fields, "logprobs": described, "finish_reason": ending})

    def _usage(self) -> dict[str, Any]:
        done = self.answer.result()
        usage = {
            "prompt_tokens": done.prompt_tokens,
            "completion_tokens": len(done.tokens),
            "total_tokens": done.prompt_tokens + len(done.tokens),
            "prompt_tokens_details": {"cached_tokens": done.stats.cached_tokens},
        }
        return {"usage": usage}

    def whole(self) -> dict[str, Any]:
        choice = self._choice(self._message(), self.answer.result().logprobs or (), self.answer.ending)
        return choice | self._usage() | self.report()

    def progress(self, update: Update) -> Iterator[str]:
        logprobs = update.logprobs
        for delta in update.deltas:
            yield event(self._choice(self._delta(delta), logprobs))
            logprobs = []
        if logprobs:
            yield event(self._choice(self._delta(None), logprobs))

    def closing(self) -> Iterator[str]:
        yield event(self._choice(self._delta(None), ending=self.answer.ending) | self.report())
        if self._with_usage:
            yield event(self._wrap() | self._usage())
        yield "data: [DONE]\n\n"

    def heartbeat(self) -> str:
        return event(self._choice(self._delta(None)))


class Completions(_Choices):
    prefix = "cmpl-"
    objects = "text_completion", "text_completion"

    def __init__(self, fields: dict[str, Any], model: str) -> None:
        super().__init__(body := TextBody.model_validate(fields), model)
        prompt: Any = body.prompt
        if prompt and isinstance(prompt, list) and not isinstance(prompt[0], int):
            if len(prompt) > 1:
                raise RefusalError(
                    "several prompts in one request are not supported: send a request for each"
                )
            [prompt] = prompt
        options = body.options(body.limit, body.stop, logprobs=body.logprobs)
        self.query = Query(prompt=prompt, schema=body.response_format.wanted(), options=options)
        self._offset = len(prompt) if isinstance(prompt, str) else 0

    def _message(self) -> dict[str, Any]:
        return {"text": self.answer.text()}

    def _delta(self, delta: Delta | None) -> dict[str, Any]:
        return {"text": delta.text if delta else ""}

    def _describe(self, logprobs: Sequence[Logprob]) -> dict[str, Any]:
        columns = defaultdict(list)
        for entry in (describe_logprob(self.answer.tokenizer, each) for each in logprobs):
            columns["tokens"].append(entry["token"])
            columns["token_logprobs"].append(entry["logprob"])
            columns["top_logprobs"].append({each["token"]: each["logprob"] for each in entry["top_logprobs"]})
            columns["text_offset"].append(self._offset)
            self._offset += sum(
                byte & 0xC0 != 0x80 for byte in entry["bytes"]
            )  # bytes that start a character
        return columns


class ChatCompletions(_Choices):
    prefix = "chatcmpl-"
    objects = "chat.completion", "chat.completion.chunk"

    def __init__(self, fields: dict[str, Any], model: str) -> None:
        super().__init__(body := ChatBody.model_validate(fields), model)
        choice = body.tool_choice
        functions = [] if choice == "none" else [each for tool in body.tools for each in tool.functions()]
        allowed, must_call, parallel = None, choice == "required", body.parallel_tool_calls
        if isinstance(choice, Choice):
            among = choice.allowed_tools
            allowed = [
                each.name for tool in (among.tools if among else [choice]) for each in tool.functions()
            ]
            must_call, parallel = not among or among.mode == "required", parallel and bool(among)
        self.query = Query(
            turns=[message.turn() for message in body.messages],
            tools=[Tool(each.name, each.description, each.parameters, each.strict) for each in functions],
            allowed=allowed,
            must_call=must_call,
            parallel=parallel,
            schema=body.response_format.wanted(),
            variables=template_variables(body.reasoning_effort, body.chat_template_kwargs),
            options=body.options(
                body.limit,
                body.stop,
                think=thinks(body.reasoning_effort),
                logprobs=body.top_logprobs if body.logprobs else None,
            ),
        )
        self._calls: dict[int, int] = {}  # a part's number, and its index among the calls

    def opening(self) -> Iterator[str]:
        yield event(self._choice({"delta": {"role": "assistant", "content": ""}}))

    def _message(self) -> dict[str, Any]:
        calls = [_call(part.name, part.text) for part in self.answer.parts if part.kind == "call"]
        message: dict[str, Any] = {
            "role": "assistant",
            "content": self.answer.text() or (None if calls else ""),
        }
        extras = {"reasoning_content": self.answer.text("reasoning"), "tool_calls": calls}
        return {"message": message | {name: value for name, value in extras.items() if value}}

    def _delta(self, delta: Delta | None) -> dict[str, Any]:
        if delta is None:
            return {"delta": {}}
        number, part, text = delta
        if part.kind != "call":
            return {"delta": {"content" if part.kind == "text" else "reasoning_content": text}}
        call = {"function": {"arguments": text}} if number in self._calls else _call(part.name, text)
        return {
            "delta": {"tool_calls": [{"index": self._calls.setdefault(number, len(self._calls)), **call}]}
        }

    def _describe(self, logprobs: Sequence[Logprob]) -> dict[str, Any]:
        return {"content": [describe_logprob(self.answer.tokenizer, each) for each in logprobs]}


def _call(name: str, arguments: str) -> dict[str, Any]:
    return {"id": new_id("call_"), "type": "function", "function": {"name": name, "arguments": arguments}}
