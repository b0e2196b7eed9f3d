"""From what a caller gives as a prompt to token ids."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from forerun.config.settings import Settings
from forerun.contracts.errors import ContextError, PromptError
from forerun.generation.query import Prompt, Query
from forerun.models.source import Source
from forerun.text.tools import Call, Dialect, Encoded, Turn, encode_turns, thinking_after

_ROLES = {"developer": "system", "function": "tool", "ipython": "tool"}


def encode_prompt(source: Source, prompt: Prompt, settings: Settings, context: int) -> list[int]:
    """Never cuts a prompt: one that leaves no room for a reply is an error."""
    items = _items(prompt)
    if isinstance(prompt, str) and settings.raw_prompt:
        ids = source.tokenizer.encode(prompt, context=context)
    elif all(isinstance(item, Mapping) for item in items):
        messages = [_plain_message(message, number) for number, message in enumerate(items, 1)]
        if settings.system is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": settings.system})
        ids = source.tokenizer.encode_chat(messages, context=context, **settings.template_variables)
    elif all(kind is not bool and issubclass(kind, Integral) for kind in set(map(type, items))):
        ids = [*map(int, items)]
    else:
        raise PromptError(f"a prompt is text, a list of messages or a list of token ids, not {prompt!r:.60}")
    return _checked(ids, source, context)


def encode_query(source: Source, dialect: Dialect, query: Query, settings: Settings, context: int) -> Encoded:
    """`query` has been through `with_turns`."""
    if query.suffix is not None:
        if not isinstance(query.prompt, str) or not isinstance(query.suffix, str):
            raise PromptError("a suffix and its prompt must both be text")
        ids = source.tokenizer.encode_infill(query.prompt, query.suffix, context)
        return Encoded(_checked(ids, source, context), "no")
    if query.prompt is not None:
        return Encoded(encode_prompt(source, query.prompt, replace(settings, raw_prompt=True), context), "no")
    if query.chat is not None:
        ids = encode_prompt(source, query.chat, settings, context)
        if settings.raw_prompt or not source.has_tokenizer:
            return Encoded(ids, "no")
        return Encoded(ids, thinking_after(source.tokenizer, dialect, ids, bool(query.tools)))
    turns = list(query.turns)
    if settings.system is not None and turns and turns[0].role != "system":
        turns.insert(0, Turn("system", settings.system))
    variables = {**settings.template_variables, **query.variables}
    encoded = encode_turns(source.tokenizer, dialect, turns, query.tools, variables, context)
    _checked(encoded.ids, source, context)
    return encoded


def with_turns(query: Query, raw: bool) -> Query:
    """A `chat` that has tools or calls becomes turns, which any template can be made to show."""
    if query.chat is None or (raw and isinstance(query.chat, str)):
        return query
    items = _items(query.chat)
    if not all(isinstance(item, Mapping) for item in items):
        return replace(query, chat=items) if items != [None] else query
    if not query.tools and not any(item.get("tool_calls") for item in items):
        return replace(query, chat=items)
    turns = [_turn(_plain_message(message, number), number) for number, message in enumerate(items, 1)]
    return replace(query, chat=None, turns=turns)


def _items(prompt: Prompt) -> list[Any]:
    """Its messages or ids."""
    if isinstance(prompt, str):
        items: list[Any] = [{"role": "user", "content": prompt}] if prompt else []
    elif isinstance(prompt, Iterable) and not isinstance(prompt, bytes | Mapping):
        items = list(prompt)
    else:
        items = [None]
    if not items:
        raise PromptError("the prompt is empty")
    return items


def _plain_message(message: Mapping[str, Any], number: int) -> dict[str, Any]:
    """The message with its role in lower case and its content as one string, as templates expect."""
    if not isinstance(message.get("role"), str):
        raise PromptError(f'message {number} has no "role"')
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    elif isinstance(content, list | tuple):
        texts = [part.get("text") if isinstance(part, Mapping) else None for part in content]
        content = "".join(map(str, texts)) if all(isinstance(text, str) for text in texts) else None
    if not isinstance(content, str):
        raise PromptError(f'the "content" of message {number} must be text, or a list of text parts')
    return {**message, "role": message["role"].strip().lower(), "content": content}


def _turn(message: Mapping[str, Any], number: int) -> Turn:
    role: Any = _ROLES.get(message["role"], message["role"])
    calls = message.get("tool_calls") or ()
    if not isinstance(calls, Sequence):
        raise PromptError(f'the "tool_calls" of message {number} must be a list')
    return Turn(
        role,
        message["content"],
        reasoning=str(message.get("reasoning_content") or ""),
        calls=[_call(call, number) for call in calls],
        call_id=str(message.get("tool_call_id") or ""),
    )


def _call(given: Any, number: int) -> Call:
    """One of `Completion.tool_calls`, or a call in OpenAI's form."""
    if isinstance(given, Call):
        return given
    function = given.get("function", given) if isinstance(given, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise PromptError(f'a tool call in message {number} has no "name"')
    return Call.parse(str(given.get("id") or ""), function["name"], function.get("arguments") or {})


def check_ids(ids: list[int], subject: str, model: str, size: int) -> None:
    """Refuse no ids at all, or one outside a vocabulary of this size. Messages start with `subject`."""
    if not ids:
        raise PromptError(f"{subject} comes to no tokens in {model}")
    if not 0 <= min(ids) <= max(ids) < size:
        outside = next(token for token in ids if not 0 <= token < size)
        raise PromptError(f"{subject} has the token id {outside}, but {model} has ids 0 to {size - 1}")


def _checked(ids: list[int], source: Source, context: int) -> list[int]:
    check_ids(ids, "the prompt", source.name, source.architecture.vocab_size)
    if len(ids) >= context:
        raise ContextError(len(ids), context)
    return ids
