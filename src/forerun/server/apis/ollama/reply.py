"""A reply from `/api/chat` or `/api/generate`, whole or as a JSON object a line."""

import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

from forerun.engine import Logprob
from forerun.generation.chat import Update
from forerun.server.apis.adapter import Adapter, describe_logprob, new_id
from forerun.server.apis.ollama.request import Body, ChatBody, GenerateBody, encode_context
from forerun.server.errors import RefusalError, dump

LINES = "application/x-ndjson"


def line(data: Any) -> str:
    return dump(data) + "\n"


def failure_line(refusal: RefusalError) -> str:
    return line(refusal.body("ollama"))


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def _nanoseconds(seconds: float) -> int:
    return max(1, round(seconds * 1e9))  # clients divide by it


def durations(arrived: float, load_seconds: float) -> dict[str, int]:
    whole = time.monotonic() - arrived
    return {"total_duration": _nanoseconds(whole), "load_duration": _nanoseconds(load_seconds)}


class OllamaReply(Adapter):
    media_type = LINES

    is_empty: bool
    """Such a request only loads or unloads its model."""

    def __init__(self, body: Body) -> None:
        super().__init__(body.model, body.stream)
        self.keep_alive = body.keep_alive
        self._asked = body.model
        self._calls_sent = 0

    @abstractmethod
    def _said(self, text: str, thought: str, calls: list[dict[str, Any]]) -> dict[str, Any]: ...

    def _chunk(
        self,
        text: str = "",
        thought: str = "",
        calls: Sequence[dict[str, Any]] = (),
        logprobs: Sequence[Logprob] = (),
    ) -> dict[str, Any]:
        chunk = {
            "model": self._asked,
            "created_at": timestamp(time.time()),
            **self._said(text, thought, [*calls]),
        }
        described = [describe_logprob(self.answer.tokenizer, each) for each in logprobs]
        return chunk | {"done": False} | ({"logprobs": described} if described else {})

    def _new_calls(self) -> list[dict[str, Any]]:
        """A call goes out whole, or not at all."""
        whole = [part for part in self.answer.parts if part.kind == "call" and part.whole]
        start, self._calls_sent = self._calls_sent, len(whole)
        return [
            {
                "id": new_id("call_"),
                "function": {"index": index, "name": part.name, "arguments": part.arguments},
            }
            for index, part in enumerate(whole[start:], start)
        ]

    def _totals(self) -> dict[str, Any]:
        done = self.answer.result()
        return {
            "done": True,
            "done_reason": "length" if self.answer.ending == "length" else "stop",
            **durations(self.arrived, self.load_seconds),
            "prompt_eval_count": done.prompt_tokens,
            "prompt_eval_duration": _nanoseconds(done.stats.prefill_seconds),
            "eval_count": len(done.tokens),
            "eval_duration": _nanoseconds(done.stats.gen_seconds),
            **self.report(),
        }

    def acknowledgement(self, reason: str) -> dict[str, Any]:
        """All the reply to an empty request."""
        return self._chunk() | {"done": True, "done_reason": reason}

    def whole(self) -> dict[str, Any]:
        answer = self.answer
        logprobs = answer.result().logprobs or ()
        return (
            self._chunk(answer.text(), answer.text("reasoning"), self._new_calls(), logprobs) | self._totals()
        )

    def progress(self, update: Update, index: int) -> Iterator[str]:
        text, thought = (
            "".join(delta.text for delta in update.deltas if delta.part.kind == kind)
            for kind in ("text", "reasoning")
        )
        if thought and text:  # clients take a chunk for one or the other
            yield line(self._chunk(thought=thought))
            thought = ""
        calls = self._new_calls()
        if text or thought or calls or update.logprobs:
            yield line(self._chunk(text, thought, calls, update.logprobs))

    def closing(self) -> Iterator[str]:
        yield line(self._chunk() | self._totals())

    def heartbeat(self) -> str:
        return line(self._chunk())

    def failure(self, refusal: RefusalError) -> str:
        return failure_line(refusal)


class Chat(OllamaReply):
    def __init__(self, fields: dict[str, Any]) -> None:
        super().__init__(body := ChatBody.model_validate(fields))
        self.query, self.is_empty = body.as_query(), not body.messages

    def _said(self, text: str, thought: str, calls: list[dict[str, Any]]) -> dict[str, Any]:
        extras = {name: value for name, value in (("thinking", thought), ("tool_calls", calls)) if value}
        return {"message": {"role": "assistant", "content": text, **extras}}


class Generate(OllamaReply):
    def __init__(self, fields: dict[str, Any]) -> None:
        self._body = body = GenerateBody.model_validate(fields)
        super().__init__(body)
        self.query, self.is_empty = body.as_query(), not body.prompt and not body.suffix

    def _said(self, text: str, thought: str, calls: list[dict[str, Any]]) -> dict[str, Any]:
        return {"response": text} | ({"thinking": thought} if thought else {})

    def _totals(self) -> dict[str, Any]:
        if self._body.is_raw:
            return super()._totals()
        exchanges = [*self._body.earlier(), (self._body.prompt, self.answer.text())]
        return super()._totals() | {"context": encode_context(exchanges)}
