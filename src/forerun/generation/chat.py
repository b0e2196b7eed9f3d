"""The one request that the server's APIs and the agent all come down to, and its answer."""

import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from queue import Empty
from typing import Any, Literal, NamedTuple

from forerun.config.settings import Settings
from forerun.contracts.errors import ContextError, PromptError, SettingsError
from forerun.contracts.progress import Progress
from forerun.engine import Logprob, Request
from forerun.generation.prompts import encode_prompt
from forerun.generation.reply import Completion, Reply
from forerun.llm import LLM
from forerun.loading.plan import LoadPlan
from forerun.text.constraint import Constraint, Grammars
from forerun.text.conversation import Encoded, Turn, encode_turns, is_continued
from forerun.text.dialects import MARKUP, detect_dialect
from forerun.text.reader import Delta, Part, ReplyFormat, ReplyReader
from forerun.text.tools import MAX_SCHEMA_DEPTH, Tool, check_depth

WAKE_GAP_SECONDS = 0.05
"""Text is handed over no more often than this. Each hand-over takes a core from a running step."""

MAX_TOOLS = 512
MAX_STOPS = 64
MAX_STOP_LENGTH = 256
"""Stop strings are sought between steps, where everyone waits for it."""


@dataclass(frozen=True, kw_only=True)
class Query:
    turns: Sequence[Turn] = ()
    prompt: str | Sequence[int] | None = None
    """Text or ids to continue, in place of `turns`."""
    tools: Sequence[Tool] = ()
    allowed: Collection[str] | None = None
    """The tools that may be called; by default, all. The model is shown all either way."""
    must_call: bool = False
    parallel: bool = True
    schema: Any = None
    """A JSON schema for the reply's text."""
    variables: Mapping[str, Any] = field(default_factory=dict)
    """For the chat template."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Settings for this request. None leaves one as it is."""


class Update(NamedTuple):
    deltas: list[Delta]
    logprobs: list[Logprob]


def check_stops(settings: Settings) -> None:
    if len(settings.stop) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in settings.stop):
        raise SettingsError(f"stop takes at most {MAX_STOPS} texts of {MAX_STOP_LENGTH} characters")


class ChatModel(LLM):
    """A model whose replies are split into reasoning, text and tool calls, and held to grammars."""

    def __init__(self, plan: LoadPlan, progress: Progress | None = None) -> None:
        if plan.settings.raw_prompt:
            raise SettingsError("--raw-prompt is only for `forerun run`")
        check_stops(plan.settings)
        self.dialect = detect_dialect(plan.source.tokenizer.template_source(with_tools=True))
        # Now, since building it holds Python's lock for long enough to stall every request.
        self._grammars = Grammars(plan.source.tokenizer, plan.source.architecture.vocab_size)
        super().__init__(plan, progress)

    @property
    def is_running(self) -> bool:
        return self._worker.is_running

    def pages(self) -> tuple[int, int]:
        """Those that requests hold, and all."""
        return self._pool.size - self._pool.available, self._pool.size

    def count(self, query: Query) -> int:
        """The prompt's tokens. Far beyond the context, an estimate."""
        try:
            return len(self._encode(query, self.settings.for_request(query.options)).ids)
        except ContextError as overflow:
            return overflow.tokens

    def prepare(self, query: Query) -> "Answer":
        """All the work and all the refusals that come before the engine."""
        settings = self.settings.for_request(query.options)
        check_stops(settings)
        tools = _callable_tools(query)
        check_depth(query.schema, MAX_SCHEMA_DEPTH, "the schema")
        continuing = query.prompt is not None or is_continued(query.turns)
        if is_continued(query.turns) and (query.must_call or query.schema is not None):
            raise PromptError("a final assistant message cannot be continued under a schema or a forced call")

        ids, thinking = self._encode(query, settings)
        shape = ReplyFormat(
            dialect=self.dialect,
            thinking=thinking,
            tools=tools,
            must_call=query.must_call,
            parallel=query.parallel,
            schema=query.schema,
        )
        if constraint := self._grammars.constrain(shape):
            settings = replace(settings, ignore_eos=False)
        return Answer(self, ids, settings, continuing, shape, constraint)

    def _encode(self, query: Query, settings: Settings) -> Encoded:
        if query.prompt is not None:
            if isinstance(query.prompt, str):
                self.tokenizer.refuse_overlong(query.prompt, self.context)
            raw = replace(settings, raw_prompt=True)
            return Encoded(encode_prompt(self._source, query.prompt, raw, self.context), "no")
        turns = list(query.turns)
        if settings.system is not None and turns and turns[0].role != "system":
            turns.insert(0, Turn("system", settings.system))
        variables = {**settings.template_variables, **query.variables}
        ids, thinking = encode_turns(
            self.tokenizer, self.dialect, turns, query.tools, variables, self.context
        )
        return Encoded(encode_prompt(self._source, ids, settings, self.context), thinking)


def _callable_tools(query: Query) -> list[Tool]:
    names = [tool.name for tool in query.tools]
    if len(names) > MAX_TOOLS:
        raise PromptError(f"there are {len(names)} tools, but the limit is {MAX_TOOLS}")
    if len(set(names)) < len(names):
        raise PromptError(f"two tools are named {next(name for name in names if names.count(name) > 1)}")
    if unknown := set(query.allowed or ()) - set(names):
        raise PromptError(f"tool_choice names {min(unknown)!r:.140}, which is not among the tools")
    tools = [tool for tool in query.tools if query.allowed is None or tool.name in query.allowed]
    if query.must_call and not tools:
        raise PromptError("tool_choice requires a call, but there is no tool to call")
    return tools


class Answer(Reply):
    """A reply for a caller that does not wait: it is woken, and then asks what is new."""

    def __init__(
        self,
        model: ChatModel,
        ids: list[int],
        settings: Settings,
        continuing: bool,
        shape: ReplyFormat,
        constraint: Constraint | None,
    ) -> None:
        super().__init__(ids, settings, model.tokenizer, continuing, model.policy(settings))
        self.tokenizer = model.tokenizer
        self.prompt_tokens = len(ids)
        self.constraint = constraint
        self.completion: Completion | None = None
        """Set by the last `poll`."""
        self._detokenizer = model.tokenizer.detokenizer(continuing=continuing, shown=MARKUP)
        self._worker = model._worker
        self._reader = ReplyReader(shape)
        self._wake: Callable[[], object] = lambda: None
        self._logprobs: list[Logprob] = []
        self._polled = 0
        self._woken = -math.inf

    def start(self, wake: Callable[[], object]) -> None:
        """`wake` is called on the engine's thread, whenever there is something to `poll`."""
        self._wake = wake
        self._worker.start(self)

    def cancel(self) -> None:
        self._worker.cancel(self)

    def poll(self) -> Update:
        """What is new. Raises the error that ended the reply, if one did."""
        pieces: list[str | None] = []
        try:
            while True:
                pieces.append(self.pieces.get_nowait())
        except Empty:
            pass
        if ended := None in pieces:
            self.completion = self.result()
            if self.constraint:
                self.constraint.check()
        logprobs = self._logprobs[self._polled :]
        self._polled += len(logprobs)
        return Update(self._reader.push("".join(filter(None, pieces)), last=ended), logprobs)

    @property
    def parts(self) -> list[Part]:
        return self._reader.parts

    def text(self, kind: str = "text") -> str:
        return "".join(part.text for part in self.parts if part.kind == kind)

    @property
    def stop_string(self) -> str | None:
        return self._stops.met

    @property
    def ending(self) -> Literal["stop", "length", "tool_calls"]:
        """`length` for whatever was cut short, a call by a stop string too."""
        calls = [part.whole for part in self.parts if part.kind == "call"]
        if self.result().finish_reason != "stop" or not all(calls):
            return "length"
        return "tool_calls" if calls else "stop"

    # The rest runs on the engine's thread.

    def publish(self, request: Request) -> None:
        self._logprobs = request.logprobs
        super().publish(request)
        if not self.pieces.empty() and (now := time.monotonic()) >= self._woken + WAKE_GAP_SECONDS:
            self._woken = now
            self._wake()

    def end(self, outcome: Completion | BaseException) -> None:
        super().end(outcome)
        self._wake()
