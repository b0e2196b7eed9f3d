"""From what a caller gives as a prompt to token ids."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, TypeAlias

from forerun.config.settings import Settings
from forerun.contracts.errors import ContextError, PromptError
from forerun.loading.source import Source
from forerun.text import Message

Prompt: TypeAlias = str | Sequence[Message] | Sequence[int]
"""A user's message (or, with `raw_prompt`, text to continue), a conversation, or token ids."""

Tools: TypeAlias = Sequence[Mapping[str, Any]]

MAX_CHARACTERS_A_TOKEN = 256
"""Text with more than this for each token of context is refused without the wait for tokenizing it."""


def _check_length(characters: int, context: int) -> None:
    if characters > context * MAX_CHARACTERS_A_TOKEN:
        raise PromptError(
            f"the prompt has {characters} characters, far more than a context of {context} tokens holds; "
            "shorten it or raise the context (--ctx)"
        )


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


def _encode_chat(
    source: Source, given: Sequence[Message], settings: Settings, tools: Tools | None, context: int
) -> list[int]:
    messages = [_plain_message(message, number) for number, message in enumerate(given, 1)]
    if settings.system is not None and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": settings.system})
    _check_length(sum(len(message["content"]) for message in messages), context)
    return source.tokenizer.encode_chat(messages, tools=tools, **settings.template_variables)


def encode_prompt(
    source: Source, prompt: Prompt, settings: Settings, context: int, tools: Tools | None = None
) -> list[int]:
    """Never cuts a prompt: one that leaves no room for a reply is an error."""
    listed = isinstance(prompt, Iterable) and not isinstance(prompt, str | bytes | Mapping)
    items: list[Any] = list(prompt) if listed else [None]
    if prompt == "" if isinstance(prompt, str) else not items:
        raise PromptError("the prompt is empty")

    if isinstance(prompt, str) and settings.raw_prompt:
        _check_length(len(prompt), context)
        ids = source.tokenizer.encode(prompt)
    elif isinstance(prompt, str):
        ids = _encode_chat(source, [{"role": "user", "content": prompt}], settings, tools, context)
    elif all(isinstance(item, Mapping) for item in items):
        ids = _encode_chat(source, items, settings, tools, context)
    elif all(isinstance(item, Integral) and not isinstance(item, bool) for item in items):
        ids = [int(item) for item in items]
    else:
        raise PromptError(f"a prompt is text, a list of messages or a list of token ids, not {prompt!r:.60}")

    size = source.architecture.vocab_size
    if not ids:
        raise PromptError(f"the prompt comes to no tokens in {source.name}")
    if not 0 <= min(ids) <= max(ids) < size:
        outside = next(token for token in ids if not 0 <= token < size)
        raise PromptError(f"the prompt has the token id {outside}, but {source.name} has ids 0 to {size - 1}")
    if len(ids) >= context:
        raise ContextError(len(ids), context)
    return ids
