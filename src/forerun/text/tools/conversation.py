"""Fits a conversation, as clients send it, to what a model's chat template can take."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from forerun.contracts.errors import ContextError, PromptError
from forerun.text.tools.dialects import END_THINK, THINK, Dialect
from forerun.text.tools.tool import Tool, parse_json

if TYPE_CHECKING:
    from forerun.text.tokenizer import Tokenizer

TOOLS_PROMPT = """\
You can call functions. These are the tools you have access to:
<tools>{tools}</tools>

To call one or more of them, reply with nothing but a list in this format:
<tool_call>[{{"name": "function_name", "arguments": {{"argument": "value"}}}}]</tool_call>
When no call is needed, answer in plain text."""

_RESERVED = {"self", "messages", "tools", "add_generation_prompt", "prefill", "context"}


class Call(NamedTuple):
    id: str
    name: str
    arguments: Mapping[str, Any]

    @classmethod
    def parse(cls, id: str, name: str, arguments: str | Mapping[str, Any]) -> "Call":
        """Templates need a mapping. Broken JSON is no error: a cut-off call stays in a history."""
        try:
            value = parse_json(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
        except ValueError:
            value = None
        return cls(id, name, value if isinstance(value, Mapping) else {"invalid_json": arguments})


@dataclass(frozen=True)
class Turn:
    role: Literal["system", "user", "assistant", "tool"]
    text: str = ""
    reasoning: str = field(default="", kw_only=True)
    calls: Sequence[Call] = field(default=(), kw_only=True)
    call_id: str = field(default="", kw_only=True)
    """The call that a tool's turn answers."""


class Encoded(NamedTuple):
    ids: list[int]
    thinking: Literal["no", "maybe", "open"]


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _merged(turns: Sequence[Turn]) -> list[Turn]:
    """Many templates refuse a repeated role, or a system turn after the first.

    A late system turn stays where it is, as the user's: moving it to the top would void the cached prefix.
    """
    merged: list[Turn] = []
    for turn in turns:
        if turn.role == "system" and merged and merged[-1].role != "system":
            turn = replace(turn, role="user")
        if merged and merged[-1].role == turn.role != "tool":
            last = merged.pop()
            text, reasoning = _joined(last.text, turn.text), _joined(last.reasoning, turn.reasoning)
            turn = Turn(turn.role, text, reasoning=reasoning, calls=[*last.calls, *turn.calls])
        merged.append(turn)
    return merged


def _results_in_call_order(turns: Sequence[Turn], singly: bool) -> Iterator[Turn]:
    """Models see no ids, so only order ties a result to its call. `singly` gives each call its own turn."""
    at = 0
    while at < len(turns):
        turn, results = turns[at], []
        at += 1
        while turn.calls and at < len(turns) and turns[at].role == "tool":
            results.append(turns[at])
            at += 1
        places = {call.id: place for place, call in enumerate(turn.calls)}
        results.sort(key=lambda result: places.get(result.call_id, len(places)))
        if singly and len(turn.calls) > 1:
            for place, call in enumerate(turn.calls):
                yield Turn("assistant", calls=[call]) if place else replace(turn, calls=[call])
                yield from results[place : place + 1]
            yield from results[len(turn.calls) :]
        else:
            yield from (turn, *results)


def _spelled_out(turns: Sequence[Turn], tools: Sequence[Tool], dialect: Dialect) -> Iterator[Turn]:
    """Tools, calls and results as plain turns, for a template that knows none of them."""
    if tools:
        listed = Turn("system", TOOLS_PROMPT.format(tools=_dump([tool.described() for tool in tools])))
        own = int(turns[0].role == "system")
        turns = [*turns[:own], listed, *turns[own:]]
    for turn in turns:
        if turn.role == "tool":
            yield Turn("user", f"The call returned:\n{turn.text}")  # in tags, small models only echo it
        elif turn.calls:
            calls = (dialect.heads_of(c.name)[0] + _dump(c.arguments) + dialect.tail for c in turn.calls)
            spelled = dialect.opener + dialect.lead + (dialect.between or "").join(calls) + dialect.closer
            yield replace(turn, text=_joined(turn.text, spelled), calls=())
        else:
            yield turn


def _message(turn: Turn) -> dict[str, Any]:
    message: dict[str, Any] = {"role": turn.role, "content": turn.text}
    if turn.reasoning:
        message["reasoning_content"] = turn.reasoning
    if turn.calls:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in turn.calls
        ]
    if turn.role == "tool":
        message["tool_call_id"] = turn.call_id
    return message


def is_continued(turns: Sequence[Turn]) -> bool:
    """A conversation that ends in the assistant's words asks for the rest of them."""
    return bool(turns) and turns[-1].role == "assistant" and bool(turns[-1].text) and not turns[-1].calls


def encode_turns(
    tokenizer: "Tokenizer",
    dialect: Dialect,
    turns: Sequence[Turn],
    tools: Sequence[Tool] = (),
    variables: Mapping[str, Any] | None = None,
    context: int | None = None,
) -> Encoded:
    variables = dict(variables or {})
    if taken := _RESERVED & variables.keys():
        raise PromptError(f"the template variable {min(taken)} cannot be set")
    turns = _merged(turns)
    prefill = turns[-1].text if is_continued(turns) else ""
    if turns and turns[-1].role == "assistant" and not turns[-1].calls:
        turns.pop()
    if not turns:
        raise PromptError("there are no messages to answer")
    if prefill:
        variables["enable_thinking"] = False
    turns = list(_results_in_call_order(turns, singly=dialect.between is None))
    if not dialect.templated:
        turns, tools = _merged(list(_spelled_out(turns, tools, dialect))), ()

    def encode(turns: Sequence[Turn]) -> list[int]:
        described = [tool.described() for tool in tools] or None
        return tokenizer.encode_chat(
            [*map(_message, turns)], tools=described, prefill=prefill, context=context, **variables
        )

    try:
        ids = encode(turns)
    except PromptError as error:
        if turns[0].role != "system" or isinstance(error, ContextError):
            raise
        ids = encode(_merged([replace(turns[0], role="user"), *turns[1:]]))  # some templates have no system

    ending = tokenizer.decode(ids[-16:], controls=True).rstrip()
    if prefill or ending.endswith(END_THINK) or END_THINK not in tokenizer.template_source(bool(tools)):
        return Encoded(ids, "no")
    return Encoded(ids, "open" if ending.endswith(THINK) else "maybe")
