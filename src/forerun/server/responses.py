"""OpenAI's `/v1/responses`. Nothing is stored, so each request brings its whole history."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Literal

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
from forerun.text.reader import Part
from forerun.text.tools import Tool

FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
"""To the model, a custom tool is a function of one string."""


def _flat_name(namespace: str, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


class Definition(Fields):
    type: str = "function"
    name: str = ""
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False
    format: dict[str, Any] = {}
    tools: list["Definition"] = []
    namespace: str = ""

    def flattened(self) -> Iterator["Definition"]:
        """Hosted tools, such as web search, are skipped."""
        if self.type in ("function", "custom"):
            yield self
        elif self.type == "namespace":
            for tool in self.tools:
                yield from tool.model_copy(update={"namespace": self.name}).flattened()

    def tool(self) -> Tool:
        if not self.name:
            raise RefusalError('here a tool is {"type": "function", "name": ..., "parameters": {...}}')
        name = _flat_name(self.namespace, self.name)
        if self.type == "function":
            return Tool(name, self.description, self.parameters, self.strict)
        grammar = self.format.get("definition")
        syntax = f"\n\nThe input follows this grammar:\n{grammar}" if grammar else ""
        return Tool(name, self.description + syntax, FREE_TEXT, strict=True)


class Choice(Definition):
    mode: Literal["auto", "required"] = "required"
    """Of the type `allowed_tools`."""


class Item(Spoken):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: str | list[Content] = ""
    summary: list[Content] = []
    call_id: str = ""
    namespace: str = ""
    name: str = ""
    arguments: str | dict[str, Any] = ""
    input: str = ""
    output: str | list[Content] = ""

    def turns(self) -> Iterator[Turn]:
        if self.type == "message":
            yield Turn("system" if self.role == "developer" else self.role, text_of(self.content))
        elif self.type == "reasoning":
            yield Turn("assistant", reasoning=text_of(self.content or self.summary))
        elif self.type in ("function_call", "custom_tool_call"):
            arguments = self.arguments if self.type == "function_call" else {"input": self.input}
            call = Call.parse(self.call_id, _flat_name(self.namespace, self.name), arguments)
            yield Turn("assistant", calls=[call])
        elif self.type in ("function_call_output", "custom_tool_call_output"):
            yield Turn("tool", text_of(self.output, from_tool=True), call_id=self.call_id)
        elif not self.type.endswith(("_call", "_output")):  # those are the traces of hosted tools
            raise RefusalError(
                f"input of type {self.type!r:.60} is not supported: send the messages themselves"
            )


class Reasoning(Fields):
    effort: str | None = None


class Text(Fields):
    format: Format = Format()


class Body(Sampled):
    unsupported = {
        "previous_response_id": ("",),
        "conversation": (),
        "prompt": (),
        "background": (False,),
    }

    input: str | list[Item]
    instructions: str = ""
    max_output_tokens: int | None = None
    tools: list[Definition] = []
    tool_choice: Literal["auto", "none", "required"] | Choice = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    include: list[str] = []
    top_logprobs: int = 0


class Responses(Adapter):
    def __init__(self, fields: dict[str, Any], model: str) -> None:
        super().__init__(body := Body.model_validate(fields), model)
        choice = body.tool_choice
        given = [] if choice == "none" else [each for tool in body.tools for each in tool.flattened()]
        self._definitions = {_flat_name(each.namespace, each.name): each for each in given}
        allowed, must_call, parallel = None, choice == "required", body.parallel_tool_calls
        if isinstance(choice, Choice):
            allowed = [_flat_name(each.namespace, each.name) for each in choice.tools or [choice]]
            must_call, parallel = choice.mode == "required", parallel and bool(choice.tools)
        items = [Item(content=body.input)] if isinstance(body.input, str) else body.input
        system = [Turn("system", body.instructions)] if body.instructions else []
        with_logprobs = body.top_logprobs or "message.output_text.logprobs" in body.include
        self.query = Query(
            turns=[*system, *(turn for item in items for turn in item.turns())],
            tools=[each.tool() for each in given],
            allowed=allowed,
            must_call=must_call,
            parallel=parallel,
            schema=body.text.format.wanted(),
            variables=template_variables(body.reasoning.effort, body.chat_template_kwargs),
            options=body.options(
                body.max_output_tokens,
                think=thinks(body.reasoning.effort),
                logprobs=body.top_logprobs if with_logprobs else None,
            ),
        )
        self._header = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": self.created,
            "model": model,
            "error": None,
            "incomplete_details": None,
            "parallel_tool_calls": body.parallel_tool_calls,
            "tool_choice": fields.get("tool_choice") or "auto",
            "tools": fields.get("tools") or [],
            "store": False,
        }
        self._ids: dict[int, str] = defaultdict(lambda: new_id(""))
        self._sequence = itertools.count()
        self._open = -1
        self._unsent: list[Logprob] = []

    def _is_custom(self, part: Part) -> bool:
        return part.kind == "call" and self._definitions[part.name].type == "custom"

    def _is_shown(self, part: Part) -> bool:
        """A custom call that was cut off is not, since no client could tell that its text is short."""
        return part.whole or not self._is_custom(part)

    def _describe(self, logprobs: Sequence[Logprob]) -> list[dict[str, Any]]:
        return [describe_logprob(self.answer.tokenizer, each) for each in logprobs]

    def _content(self, part: Part, done: bool) -> dict[str, Any]:
        if part.kind == "reasoning":
            return {"type": "reasoning_text", "text": part.text * done}
        logprobs = (
            self._describe(self.answer.completion.logprobs or ()) if done and self.answer.completion else []
        )
        return {"type": "output_text", "text": part.text * done, "annotations": [], "logprobs": logprobs}

    def _item(self, number: int, done: bool) -> dict[str, Any]:
        part, key = self.answer.parts[number], self._ids[number]
        status = (
            "in_progress" if not done else "completed" if part.whole or part.kind != "call" else "incomplete"
        )
        if part.kind != "call":
            content = {"content": [self._content(part, done)] * done, "status": status}
            if part.kind == "reasoning":
                return {"id": f"rs_{key}", "type": "reasoning", "summary": [], **content}
            return {"id": f"msg_{key}", "type": "message", "role": "assistant", **content}
        tool = self._definitions[part.name]
        call = {"id": f"fc_{key}", "call_id": f"call_{key}", "name": tool.name, "status": status}
        call |= {"namespace": tool.namespace} if tool.namespace else {}
        if self._is_custom(part):
            return call | {
                "type": "custom_tool_call",
                "input": part.arguments.get("input", "") if done else "",
            }
        return call | {"type": "function_call", "arguments": part.text * done}

    def whole(self) -> dict[str, Any]:
        done, cut = self.answer.result(), self.answer.ending == "length"
        thought = self.answer.text("reasoning")
        usage = {
            "input_tokens": done.prompt_tokens,
            "input_tokens_details": {"cached_tokens": done.stats.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": len(done.tokens),
            "output_tokens_details": {
                "reasoning_tokens": min(
                    len(done.tokens), len(self.answer.tokenizer.encode(thought, bos=False))
                )
            },
            "total_tokens": done.prompt_tokens + len(done.tokens),
        }
        return self._header | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [
                self._item(n, True) for n, part in enumerate(self.answer.parts) if self._is_shown(part)
            ],
            "usage": usage,
            **self.report(),
        }

    def _event(self, kind: str, **fields: Any) -> str:
        name = f"response.{kind}"
        return event({"type": name, "sequence_number": next(self._sequence), **fields}, name)

    def _of_item(self, kind: str, **fields: Any) -> str:
        place = {"item_id": self._item(self._open, False)["id"], "output_index": self._open}
        inside = {} if self.answer.parts[self._open].kind == "call" else {"content_index": 0}
        return self._event(kind, **place, **inside, **fields)

    def _pending(self, kind: str) -> str:
        return self._event(kind, response=self._header | {"status": "in_progress", "output": []})

    def opening(self) -> Iterator[str]:
        yield from (self._pending("created"), self._pending("in_progress"))

    def progress(self, update: Update) -> Iterator[str]:
        self._unsent += update.logprobs
        for number, part, text in update.deltas:
            if number != self._open:
                yield from self._close_item()
                self._open = number
                if not self._is_custom(part):
                    yield self._event(
                        "output_item.added", output_index=number, item=self._item(number, False)
                    )
                if part.kind != "call":
                    yield self._of_item("content_part.added", part=self._content(part, False))
            if part.kind == "text":
                yield self._of_item("output_text.delta", delta=text, logprobs=self._describe(self._unsent))
                self._unsent = []
            elif part.kind == "reasoning":
                yield self._of_item("reasoning_text.delta", delta=text)
            elif not self._is_custom(part):
                yield self._of_item("function_call_arguments.delta", delta=text)

    def _close_item(self) -> Iterator[str]:
        number = self._open
        if number < 0 or not self._is_shown(part := self.answer.parts[number]):
            return
        item = self._item(number, True)
        if self._is_custom(part):
            yield self._event("output_item.added", output_index=number, item=self._item(number, False))
            yield self._of_item("custom_tool_call_input.delta", delta=item["input"])
            yield self._of_item("custom_tool_call_input.done", input=item["input"])
        elif part.kind == "call":
            yield self._of_item("function_call_arguments.done", name=item["name"], arguments=part.text)
        else:
            [content] = item["content"]
            logprobs = {"logprobs": content["logprobs"]} if part.kind == "text" else {}
            yield self._of_item(f"{content['type']}.done", text=part.text, **logprobs)
            yield self._of_item("content_part.done", part=content)
        yield self._event("output_item.done", output_index=number, item=item)

    def closing(self) -> Iterator[str]:
        yield from self._close_item()
        response = self.whole()
        yield self._event(response["status"], response=response)

    def heartbeat(self) -> str:
        return self._pending("in_progress")

    def failure(self, refusal: RefusalError) -> str:
        error = {"code": refusal.code or "server_error", "message": refusal.message}
        return self._event(
            "failed", response=self._header | {"status": "failed", "output": [], "error": error}
        )

    def refused(self, refusal: RefusalError) -> str | None:
        """Codex compacts its history only if it hears of an overflow in this way."""
        if self.streamed and refusal.code == "context_length_exceeded":
            return self._pending("created") + self.failure(refusal)
        return None
