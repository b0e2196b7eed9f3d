"""Walks the request types of the official packages. Nothing that they allow is dropped without a word."""

import re
import types
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path

import pytest
import typing_extensions as hints
from anthropic.types import ModelInfo
from anthropic.types import message_create_params as stable
from anthropic.types.beta import message_create_params as beta
from openai.types import EmbeddingCreateParams, Model, completion_create_params
from openai.types.chat import completion_create_params as chat
from openai.types.responses import response_create_params

from forerun.server.routes import embeddings

MANUAL = Path(__file__).resolve().parents[2] / "docs" / "apis.md"
USER = {"role": "user", "content": "Hi"}
REQUESTS = {
    "chat": ("/v1/chat/completions", chat.CompletionCreateParamsBase, {"messages": [USER], "max_tokens": 0}),
    "completions": (
        "/v1/completions",
        completion_create_params.CompletionCreateParamsBase,
        {"prompt": "Hi", "max_tokens": 0},
    ),
    "responses": (
        "/v1/responses",
        response_create_params.ResponseCreateParamsBase,
        {"input": [USER], "max_output_tokens": 0},
    ),
    "messages": ("/v1/messages", stable.MessageCreateParamsBase, {"messages": [USER], "max_tokens": 0}),
    "beta": ("/v1/messages", beta.MessageCreateParamsBase, {"messages": [USER], "max_tokens": 0}),
}
# Other files test these, which change the reply but not the query, or only together with other input.
TESTED_ELSEWHERE = {
    *("model", "store", "stream_options", "top_logprobs", "include", "prompt_cache_options"),
    *("tool_addition", "tool_removal", "configuration_update", "tool_search_call", "allowed_tools"),
}
# Each asks for what would happen anyway.
DEFAULTS = {"auto", "none", "text", "function_call", "modalities", "resumption", "thread", "compaction"}


def bare(kind):
    while hints.get_origin(kind) in (hints.Required, hints.NotRequired, hints.Annotated):
        kind = hints.get_args(kind)[0]
    return kind


def alternatives(kind):
    kind = bare(kind)
    if hints.get_origin(kind) in (typing.Union, types.UnionType):
        return [
            each for part in hints.get_args(kind) for each in alternatives(part) if each is not type(None)
        ]
    return [kind]


def fields_of(kind):
    return hints.get_type_hints(kind, include_extras=True)


def elements(kind):
    """The dictionaries that a field may hold, each with a function that puts one in its place."""
    for each in alternatives(kind):
        if hints.is_typeddict(each):
            yield each, lambda value: value
        elif hints.get_origin(each) in (list, Iterable):
            inner = filter(hints.is_typeddict, alternatives(hints.get_args(each)[0]))
            yield from ((element, lambda value: [value]) for element in inner)


def example(kind, whole=False):
    """A value that is not a default. Of a dictionary, only what is required, unless `whole`."""
    kind = alternatives(kind)[0]
    origin, arguments = hints.get_origin(kind), hints.get_args(kind)
    if hints.is_typeddict(kind):
        wanted = {
            name: each
            for name, each in fields_of(kind).items()
            if whole or name == "type" or hints.get_origin(each) is hints.Required
        }
        return {name: example(each) for name, each in wanted.items()}
    if origin in (typing.Literal, hints.Literal):
        return arguments[0]
    if origin in (dict, Mapping):
        return {"5": 1} if arguments[1] is int else {}
    if origin:
        return [example(arguments[0])]
    return {str: "x", int: 2, float: 0.5, bool: True}.get(kind, {})


def variants(kind):
    """Each tagged dictionary that a field may hold, and each that its content may, as its tag and a value."""
    for element, place in elements(kind):
        fields, value = fields_of(element), example(element)
        if tag := value.get("type") or value.get("role"):
            yield tag, place(value | ({"content": "x"} if tag in ("system", "assistant") else {}))
        for name in {"content", "output", "tool_calls"} & fields.keys() if tag in CONTAINERS else ():
            for inner, content in variants(fields[name]):
                yield inner, place(value | {name: content})


CONTAINERS = {
    "user",
    "assistant",
    "system",
    "developer",
    "tool",
    "message",
    "tool_result",
    "function_call_output",
}


def cases(api):
    """The names of fields and variants, each with the ways to send it."""
    _, request, base = REQUESTS[api]
    for field, kind in fields_of(request).items():
        tagged = list(variants(kind))
        if field in ("messages", "input"):
            yield from ((tag, [{field: [*base[field], *value, USER]}]) for tag, value in tagged)
        elif field in ("tools", "tool_choice", "response_format", "thinking"):
            yield from ((tag, [{field: value}]) for tag, value in tagged)
        else:
            values = [example(each, whole=True) for each in alternatives(kind)]
            yield field, [{field: value} for value in (*values, *[False] * (values == [True]))]


def listed_as_skipped():
    section = MANUAL.read_text("utf-8").split("## What is skipped")[1].split("\n## ")[0]
    return [re.compile(re.escape(name).replace(r"\*", ".*")) for name in re.findall("`(.+?)`", section)]


@pytest.mark.parametrize("api", REQUESTS)
def test_every_variant_works_or_is_refused_by_name_or_is_listed_as_skipped(server, monkeypatch, api):
    path, _, base = REQUESTS[api]
    base, heard, prepare = base | {"seed": 1}, [], server.model.prepare
    monkeypatch.setattr(server.model, "prepare", lambda query: heard.append(query) or prepare(query))

    def outcome(fields):
        """Why it was refused, or what the model was asked. Empty messages do not count."""
        heard.clear()
        reply = server.http.post(path, json=base | fields)
        assert reply.status_code in (200, 400), (fields, reply.text)
        if reply.status_code == 400:
            return reply.json()["error"]["message"]
        turns = [
            [turn for turn in query.turns if turn.text or turn.calls or turn.reasoning or turn.call_id]
            for query in heard
        ]
        asked = [vars(query) | {"turns": said} for query, said in zip(heard, turns, strict=True)]
        return asked, reply.json().get("choices", [{}])[0].get("text")

    history = next((name for name in ("messages", "input") if name in base), None)
    unchanged = [outcome({}), *([outcome({history: [USER, USER]})] if history else [])]
    skipped, faults, count = listed_as_skipped(), [], 0
    for name, ways in cases(api):
        count += 1
        if name in TESTED_ELSEWHERE:
            continue
        outcomes = [outcome(fields) for fields in ways]
        if refusals := [each for each in outcomes if isinstance(each, str)]:
            named = (name, *ways[0].keys() & {"tool_choice"})
            faults += [(name, each) for each in refusals if not any(word in each for word in named)]
        elif all(each in unchanged for each in outcomes) and name not in DEFAULTS:
            faults += [(name, "dropped")] * (not any(pattern.fullmatch(name) for pattern in skipped))
    assert not faults, "\n".join(map(str, faults))
    assert count > 15


def test_every_field_of_a_request_for_embeddings_is_read_or_listed_as_skipped():
    unread = fields_of(EmbeddingCreateParams).keys() - embeddings.Body.model_fields.keys()
    assert [name for name in unread if not any(each.fullmatch(name) for each in listed_as_skipped())] == []


def test_the_list_of_models_is_valid_for_both_packages(server):
    [card] = server.http.get("/v1/models").json()["data"]
    assert ModelInfo.model_validate(card).id == Model.model_validate(card).id == server.model.name
    assert server.http.get("/v1/models/any").json() == card
