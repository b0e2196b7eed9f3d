"""A reply from `/v1/messages`, whole or as events."""

from collections.abc import Iterator
from typing import Any

from forerun.generation.chat import Update
from forerun.server.apis.adapter import Adapter, event, new_id
from forerun.server.apis.messages.request import Body
from forerun.server.errors import RefusalError
from forerun.text.tools import Part

SIGNATURE = "forerun"
"""Clients expect thoughts to be signed. Nothing checks it."""

# By a part's kind: the type of its deltas, and their field.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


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
    def __init__(self, fields: dict[str, Any]) -> None:
        body = Body.model_validate(fields)
        super().__init__(body.model, body.stream)
        self.query = body.as_query()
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

    def progress(self, update: Update, index: int) -> Iterator[str]:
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
        return event(refusal.body("anthropic"), "error")
