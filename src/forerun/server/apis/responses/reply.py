"""A reply from `/v1/responses`, whole or as events."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from forerun.engine import Logprob
from forerun.generation.chat import Update
from forerun.server.apis.adapter import Adapter, describe_logprob, event, name_conversation
from forerun.server.apis.responses.request import Body, Conversation, History
from forerun.server.apis.responses.store import ResponseStore, item_key, new_response_id, stored_conversation
from forerun.server.errors import RefusalError, dump
from forerun.text.tools import Part


class Responses(Adapter):
    def __init__(self, fields: dict[str, Any], store: ResponseStore | None = None) -> None:
        self._store = store = store or ResponseStore()
        body = Body.model_validate(fields)
        super().__init__(body.model, body.stream)
        given = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
        history = store.resolve(body.previous_response_id, given)
        conversation = Conversation(body, History.model_validate({"input": history}).input)
        self.query, self._definitions = conversation.query(), conversation.definitions
        self._history = dump(history) if body.store else None
        self._id = new_response_id(
            stored_conversation(fields) or name_conversation(self.query, fields.get("prompt_cache_key"))
        )
        self._repeated = {
            "instructions": body.instructions or None,
            "parallel_tool_calls": body.parallel_tool_calls,
            "previous_response_id": body.previous_response_id or None,
            "store": body.store,
            "tool_choice": fields.get("tool_choice") or "auto",
            "tools": fields.get("tools") or [],
        }
        self._sequence = itertools.count()
        self._open = -1
        self._unsent: list[Logprob] = []

    @property
    def _header(self) -> dict[str, Any]:
        return {
            "id": self._id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "error": None,
            "incomplete_details": None,
            **self._repeated,
        }

    def _is_held(self, part: Part) -> bool:
        """Only a function's call is streamed as the model writes it. The others have forms of their own."""
        return part.kind == "call" and self._definitions[part.name].type != "function"

    def _is_shown(self, part: Part) -> bool:
        """A held call that was cut off is not, since no client could tell that it is short."""
        return part.whole or not self._is_held(part)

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
        part, key = self.answer.parts[number], item_key(self._id, number)
        status = (
            "in_progress" if not done else "completed" if part.whole or part.kind != "call" else "incomplete"
        )
        if part.kind != "call":
            content = {"content": [self._content(part, done)] * done, "status": status}
            if part.kind == "reasoning":
                return {"id": f"rs_{key}", "type": "reasoning", "summary": [], **content}
            return {"id": f"msg_{key}", "type": "message", "role": "assistant", **content}
        call = {"id": f"fc_{key}", "call_id": f"call_{key}", "status": status}
        return call | self._definitions[part.name].call_item(part, done)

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
        response = self._header | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [
                self._item(n, True) for n, part in enumerate(self.answer.parts) if self._is_shown(part)
            ],
            "usage": usage,
            **self.report(),
        }
        if self._history is not None:
            response["store"] = self._store.keep(self._history, response)
        return response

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

    def progress(self, update: Update, index: int) -> Iterator[str]:
        self._unsent += update.logprobs
        for number, part, text in update.deltas:
            if number != self._open:
                yield from self._close_item()
                self._open = number
                if not self._is_held(part):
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
            elif not self._is_held(part):
                yield self._of_item("function_call_arguments.delta", delta=text)

    def _close_item(self) -> Iterator[str]:
        number = self._open
        if number < 0 or not self._is_shown(part := self.answer.parts[number]):
            return
        item = self._item(number, True)
        if self._is_held(part):
            yield self._event("output_item.added", output_index=number, item=self._item(number, False))
            if "input" in item:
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
