"""The one request that the server's APIs, the agent and the Python interface all come down to."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, TypeAlias

from forerun.contracts.errors import PromptError, SettingsError
from forerun.text import Message
from forerun.text.tools import Tool, Turn

Prompt: TypeAlias = str | Sequence[Message] | Sequence[int]
"""A user's message (or, with `raw_prompt`, text to continue), a conversation, or token ids."""

MAX_TOOLS = 512


@dataclass(frozen=True, kw_only=True)
class Query:
    turns: Sequence[Turn] = ()
    prompt: str | Sequence[int] | None = None
    """Text or ids to continue, in place of `turns`."""
    suffix: str | None = None
    """The text that is to follow the reply, which then fills the gap after `prompt`."""
    chat: Prompt | None = None
    """A prompt as Python gives it, in place of `turns`. Its messages reach the template unchanged."""
    tools: Sequence[Tool] = ()
    allowed: Collection[str] | None = None
    """The tools that may be called; by default, all. The model is shown all either way."""
    must_call: bool = False
    parallel: bool = True
    schema: Any = None
    """A JSON schema for the reply's text."""
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    prompt_logprobs: bool = False
    """Also report the logprobs of the prompt's own tokens."""
    thinking_budget: int | None = None
    """The tokens after which a thought is closed, so that the answer begins."""
    speculate: bool = True
    variables: Mapping[str, Any] = field(default_factory=dict)
    """For the chat template."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Settings for this request. None leaves one as it is. With `max_tokens` 0 the prompt is only read."""

    def __post_init__(self) -> None:
        budget = self.thinking_budget
        if budget is not None and not (_is_whole(budget) and budget >= 0):
            raise SettingsError(f"thinking_budget must be a whole number from 0 up, not {budget!r:.60}")

    @property
    def must_not_call(self) -> bool:
        """No tool is allowed, though the model is shown tools or earlier calls."""
        if self.allowed is None or self.allowed:
            return False
        return bool(self.tools) or any(turn.calls for turn in self.turns)

    def callable_tools(self) -> list[Tool]:
        names = [tool.name for tool in self.tools]
        if len(names) > MAX_TOOLS:
            raise PromptError(f"there are {len(names)} tools, but the limit is {MAX_TOOLS}")
        if len(set(names)) < len(names):
            raise PromptError(f"two tools are named {next(name for name in names if names.count(name) > 1)}")
        if unknown := set(self.allowed or ()) - set(names):
            raise PromptError(f"tool_choice names {min(unknown)!r:.140}, which is not among the tools")
        tools = [tool for tool in self.tools if self.allowed is None or tool.name in self.allowed]
        if self.must_call and not tools:
            raise PromptError("tool_choice requires a call, but there is no tool to call")
        return tools

    def biases(self, vocab_size: int) -> tuple[tuple[int, float], ...]:
        """`logit_bias`, as the sampler takes it."""
        if not isinstance(self.logit_bias, Mapping):
            raise SettingsError(
                f"logit_bias maps token ids to numbers, and cannot be {self.logit_bias!r:.60}"
            )
        for token, bias in self.logit_bias.items():
            if not (_is_whole(token) and 0 <= token < vocab_size):
                raise SettingsError(
                    f"logit_bias names {token!r:.40}, but token ids are 0 to {vocab_size - 1}"
                )
            if not isinstance(bias, Real):
                raise SettingsError(f"logit_bias must give token {token} a number, not {bias!r:.40}")
        return tuple(sorted((int(token), bias) for token, bias in self.logit_bias.items()))


def _is_whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)
