"""Fits a conversation to what a model's chat template can take, and encodes it."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count, groupby
from typing import Any, NamedTuple

from forerun.contracts.errors import ContextError, PromptError
from forerun.text import Markup, Tokenizer
from forerun.text.tools.dialect import Dialect
from forerun.text.tools.reply_format import ThinkingState
from forerun.text.tools.spelling import usual
from forerun.text.tools.tool import Tool
from forerun.text.tools.turns import Call, Turn, is_continued

_RESERVED = {"self", "messages", "tools", "add_generation_prompt", "prefill", "context"}
_EXAMPLE = Call("", "function_name", {"argument": "value"})


class Encoded(NamedTuple):
    ids: list[int]
    thinking: ThinkingState


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _joined(texts: Iterable[str]) -> str:
    """As paragraphs. Markup stays markup."""
    parts = [part for text in texts if text for part in ("\n\n", text)][1:]
    return "".join(parts) if all(type(part) is str for part in parts) else Markup.concat(*parts)


def _merged(turns: Sequence[Turn]) -> list[Turn]:
    """Many templates refuse a repeated role, or a system turn after the first.

    A late system turn stays where it is, as the user's: moving it to the top would void the cached prefix.
    """
    leading = next((at for at, turn in enumerate(turns) if turn.role != "system"), len(turns))
    late = (replace(turn, role="user") if turn.role == "system" else turn for turn in turns[leading:])
    merged: list[Turn] = []
    for role, group in groupby([*turns[:leading], *late], lambda turn: turn.role):
        run = list(group)
        if role == "tool" or len(run) == 1:
            merged += run
        else:
            text, reasoning = _joined(turn.text for turn in run), _joined(turn.reasoning for turn in run)
            merged.append(
                Turn(role, text, reasoning=reasoning, calls=[call for turn in run for call in turn.calls])
            )
    return merged


def _paired(turns: Sequence[Turn], singly: bool) -> Iterator[Turn]:
    """Puts results in the order of their calls, which is all that ties them for most models.

    Each pair gets a new id, as Mistral's templates want one: nine letters and digits. `singly` gives each
    call its own turn.
    """
    ids, at = (f"call{number % 100_000:05}" for number in count()), 0
    while at < len(turns):
        turn, results = turns[at], []
        at += 1
        if not turn.calls:
            yield replace(turn, call_id=next(ids)) if turn.role == "tool" else turn
            continue
        while at < len(turns) and turns[at].role == "tool":
            results.append(turns[at])
            at += 1
        places = {call.id: place for place, call in enumerate(turn.calls)}
        results.sort(key=lambda result: places.get(result.call_id, len(turn.calls)))
        calls = [call._replace(id=next(ids)) for call in turn.calls]
        for order, result in enumerate(results):
            place = places.get(result.call_id, order) if len(places) == len(calls) else order
            results[order] = replace(result, call_id=calls[place].id if place < len(calls) else next(ids))
        if singly:
            for place, call in enumerate(calls):
                yield Turn("assistant", calls=[call]) if place else replace(turn, calls=[call])
                yield from results[place : place + 1]
            yield from results[len(calls) :]
        else:
            yield from (replace(turn, calls=calls), *results)


def _spelled(calls: Sequence[Call], dialect: Dialect) -> str:
    """As the model writes them, in a dialect whose arguments are JSON."""
    parts: list[str] = []
    for call in calls:
        lead = dialect.between[0] if parts else "".join(dialect.starts[0])
        parts += [Markup(usual(lead)), call.name, Markup(usual(dialect.heads[0])), _dump(call.arguments)]
    return Markup.concat(*parts, Markup(usual(dialect.ends[0])))


def _with_tools_listed(turns: Sequence[Turn], tools: Sequence[Tool], dialect: Dialect) -> list[Turn]:
    fillings = {
        "$tools": _dump([tool.described() for tool in tools]),
        "$example": _spelled([_EXAMPLE], dialect),
    }
    pieces = re.split(r"(\$tools|\$example)", dialect.tools_prompt)
    listed = Turn("system", Markup.concat(*(fillings.get(piece) or Markup(piece) for piece in pieces)))
    own = int(turns[0].role == "system")
    return [*turns[:own], listed, *turns[own:]]


def _spelled_out(turn: Turn, dialect: Dialect) -> Turn:
    """With its calls or its result as text, where the template does not write them."""
    if turn.role == "tool" and dialect.result_prefix is not None:
        return Turn("user", dialect.result_prefix + turn.text)
    if turn.calls and dialect.spells_calls:
        return replace(turn, text=_joined([turn.text, _spelled(turn.calls, dialect)]), calls=())
    if turn.calls and dialect.preamble_is_thought:
        return replace(turn, text="", reasoning=_joined([turn.reasoning, turn.text]))
    return turn


def _messages(turns: Sequence[Turn], dialect: Dialect) -> list[dict[str, Any]]:
    names = {call.id: call.name for turn in turns for call in turn.calls}
    messages = []
    for turn in turns:
        message: dict[str, Any] = {"role": turn.role, "content": turn.text}
        if turn.reasoning:
            message["reasoning_content"] = turn.reasoning
        if turn.calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in turn.calls
            ]
        if turn.role == "tool":
            message["tool_call_id"] = turn.call_id
            if turn.call_id in names:
                message["name"] = names[turn.call_id]
        messages.append(message)
    if dialect.adapt:
        dialect.adapt(messages)
    return messages


def thinking_after(
    tokenizer: Tokenizer, dialect: Dialect, ids: Sequence[int], with_tools: bool
) -> ThinkingState:
    """Where a prompt leaves the model's thought."""
    thinking, answer = dialect.thinking, dialect.answer
    ending = tokenizer.decode(ids[-64:], controls=True).rstrip()
    if thinking.close not in tokenizer.template_source(with_tools):
        return "no"
    if ending.endswith(tuple(usual(each).strip() for each in thinking.opens)):
        return "open"
    answering = usual(answer.opens[0]) if answer.restart else thinking.close
    return "no" if ending.endswith(answering) else "maybe"


def encode_turns(
    tokenizer: Tokenizer,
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
        if dialect.answer.restart:
            prefill = Markup.concat(Markup(usual(dialect.answer.opens[0])), prefill)
    turns = [_spelled_out(turn, dialect) for turn in _paired(turns, singly=not dialect.between)]
    if tools and dialect.spells_calls:
        template = tokenizer.template(with_tools=True)
        if dialect.result_prefix is not None or not (template and template.shows_tools):
            turns, tools = _with_tools_listed(turns, tools, dialect), ()
    if dialect.spells_calls:
        turns = _merged(turns)

    def encode(turns: Sequence[Turn]) -> list[int]:
        described = [tool.described() for tool in tools] or None
        messages = _messages(turns, dialect)
        return tokenizer.encode_chat(messages, tools=described, prefill=prefill, context=context, **variables)

    try:
        ids = encode(turns)
    except PromptError as error:
        if turns[0].role != "system" or isinstance(error, ContextError):
            raise
        ids = encode(_merged([replace(turns[0], role="user"), *turns[1:]]))  # some templates have no system
    return Encoded(ids, "no" if prefill else thinking_after(tokenizer, dialect, ids, bool(tools)))
