"""A chat's turns and settings, and how much of it the model sees."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from forerun.agent.window import prompt_limit, shrink
from forerun.cli import replies, terminal
from forerun.config.settings import Settings
from forerun.contracts.errors import PromptError, SettingsError
from forerun.generation.completion import Completion
from forerun.llm import LLM
from forerun.text.tools import Turn

LONG_PROMPT = 1000


class Chat:
    """`llm` has no system message of its own, so that the chat's can be removed."""

    def __init__(self, llm: LLM, system: str | None = None, schema: Any = None) -> None:
        self.llm, self.system, self._schema = llm, system, schema
        self.changes: dict[str, Any] = {}
        """To the settings that the chat started with."""
        self.restart()

    def restart(self, turns: Sequence[Turn] = (), files: Sequence[str] = ()) -> None:
        self.turns = list(turns)
        self.files = list(files)
        """They go with the next message."""
        self.dropped = 0
        """How many of the oldest turns the model no longer sees."""
        self.latest: Completion | None = None

    @property
    def settings(self) -> Settings:
        return self.llm.settings.for_request(self.changes)

    def configure(self, changes: Mapping[str, Any]) -> None:
        """These take the place of all earlier changes, unless one of them is refused."""
        settings = self.llm.settings.for_request(changes)
        if settings.raw_prompt:
            raise SettingsError("raw_prompt does not work in a chat")
        self.llm.policy(settings)  # refuses a drafter that is not loaded
        self.changes = dict(changes)

    def tokens_used(self) -> int:
        """What the next prompt has before anything is typed."""
        if not (self.turns or self.files or self.system):
            return 0
        upcoming = Turn("user", "\n\n".join([*self.files, "?"]))
        return self._count([*self.turns[self.dropped :], upcoming])

    def attach(self, name: str, text: str) -> None:
        fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
        files = [*self.files, f"This is {name}:\n{fence}\n{text.rstrip()}\n{fence}"]
        self._require_room(Turn("user", "\n\n".join(files)), f"with {name}, the next message")
        self.files = files

    def send(self, text: str) -> None:
        self._answer([*self.turns, Turn("user", "\n\n".join([*self.files, text]))], self.changes)
        self.files = []

    def retry(self) -> None:
        """With the next seed, and with more room if the reply ran out of it."""
        if not self.turns:
            raise PromptError("there is no reply to retry")
        cut_off = self.latest is not None and replies.filled_context(self.settings, self.latest)
        if not self.settings.temperature and not cut_off:
            terminal.note("(at temperature 0 the seed changes nothing; try /set temperature 0.7)")
        seed = self.latest.seed if self.latest else self.settings.seed or 0
        self._answer(self.turns[:-1], self.changes | {"seed": (seed + 1) % 2**64}, roomy=cut_off)

    def undo(self) -> None:
        del self.turns[-2:]
        self.latest = None
        if self.dropped >= len(self.turns):  # or the model would see none of what is left
            self.dropped = 0

    def _messages(self, turns: Sequence[Turn]) -> list[dict[str, str]]:
        """Without earlier thoughts, as reasoning models are trained."""
        system = [Turn("system", self.system)] if self.system is not None else []
        return [{"role": turn.role, "content": turn.text} for turn in (*system, *turns)]

    def _count(self, turns: Sequence[Turn]) -> int:
        return self.llm.count_tokens(self._messages(turns), **self.changes)

    def _require_room(self, message: Turn, what: str) -> None:
        if (tokens := self._count([message])) >= self.llm.context:
            raise PromptError(
                f"{what} takes {tokens} tokens, but the context holds {self.llm.context}; "
                "send less, or /save and restart with a larger --ctx"
            )

    def _make_room(self, turns: Sequence[Turn], roomy: bool) -> int:
        """How many of the oldest turns the model must do without."""
        visible, context = turns[self.dropped :], self.llm.context
        limit = context // 3 if roomy else prompt_limit(context)
        if self._count(visible) <= limit:
            return self.dropped
        self._require_room(turns[-1], "this message")
        dropped = len(turns) - len(shrink(visible, self._count, limit))
        if dropped > self.dropped:
            terminal.note(f"(the context is full: the model no longer sees the first {dropped} messages)")
        return dropped

    def _note_long_wait(self, turns: Sequence[Turn], dropped: int) -> None:
        """On a CPU, reading a file or a resumed chat can take a silent minute."""
        latest = self.latest if dropped == self.dropped else None
        cached = latest.prompt_tokens + len(latest.tokens) if latest else 0
        if (unread := self._count(turns[dropped:]) - cached) >= LONG_PROMPT:
            terminal.note(f"(reading {unread} tokens)")

    def _answer(self, turns: list[Turn], options: Mapping[str, Any], roomy: bool = False) -> None:
        """Keep `turns` and as much of their reply as there was. After an error, nothing has changed."""
        dropped, settings = self._make_room(turns, roomy), self.settings
        self._note_long_wait(turns, dropped)
        stream = self.llm.stream(self._messages(turns[dropped:]), response_format=self._schema, **options)
        try:
            reply = replies.write_stream(stream, settings, prose=self._schema is None)
        except KeyboardInterrupt:
            stream.close()
            reply = stream.result()
            terminal.note("(stopped)")
        self.turns = [*turns, Turn("assistant", reply.content, reasoning=reply.reasoning or "")]
        self.dropped, self.latest = dropped, reply
        replies.write_logprobs(self.llm, reply)
        if replies.filled_context(settings, reply):
            advice = "/retry makes more room" if len(turns) - dropped > 1 else "a larger --ctx gives it more"
            terminal.note(f"(the reply ran out of context at {self.llm.context} tokens; {advice})")
        elif reply.finish_reason == "length":
            terminal.note(f"(the reply reached max_tokens, which is {settings.max_tokens})")
        replies.note_reports(self.llm, reply, settings)
        terminal.note("")
