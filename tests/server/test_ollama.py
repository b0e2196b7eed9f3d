"""Ollama's API, through its official client, and langchain's adapters."""

import json

import jsonschema
import ollama
import pytest

from forerun.config.server import duration
from tests.server.test_apis import ARGUMENTS, HI, THOUGHT, each_way
from tests.support.chats import CLOCK, WEATHER, WEATHER_SCHEMA, spelled

SHORT = {"num_predict": 6, "seed": 2}


@pytest.fixture
def client(server):
    return ollama.Client(host=str(server.http.base_url), trust_env=False)


def joined(reply, stream):
    """The chunks, and the last of them."""
    chunks = list(reply) if stream else [reply]
    assert [chunk.done for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    return chunks, chunks[-1]


@each_way
def test_a_tool_round_trip(server, client, stream):
    calls = ("weather", ARGUMENTS), ("clock", {})
    server.script.lines += [f"{THOUGHT}Looking.\n{spelled('qwen3', *calls)}", "Sunny."]
    tools = [WEATHER.described(), CLOCK.described()]
    chunks, last = joined(client.chat("any", HI, tools=tools, think=True, stream=stream), stream)
    said = [chunk.message for chunk in chunks]
    made = [call for each in said for call in each.tool_calls or ()]
    assert [(call.function.name, call.function.arguments) for call in made] == list(calls)
    assert ["".join(each.get(key) or "" for each in said) for key in ("thinking", "content")] == [
        "Hm.",
        "Looking.",
    ]
    assert (last.model, last.done_reason, {each.role for each in said}) == ("any", "stop", {"assistant"})
    assert last.total_duration > last.eval_duration > 0 < last.eval_count < last.prompt_eval_count

    results = [{"role": "tool", "tool_name": name, "content": name.upper()} for name in ("clock", "weather")]
    history = [*HI, {"role": "assistant", "thinking": "Hm.", "tool_calls": made}, *results]
    assert client.chat("any", history, tools=tools).message.content == "Sunny."
    places = [server.script.prompts[-1].index(word) for word in ("Hm.", "02134", "WEATHER", "CLOCK")]
    assert places == sorted(places)


def test_options_mean_what_they_do_on_the_other_routes(server, client):
    options = {"temperature": 1.3, "top_k": 9, "repeat_penalty": 1.2, "seed": 2}
    body = {"messages": HI, "max_tokens": 6, "reasoning_effort": "none", "logprobs": True, **options}
    [expected] = server.http.post("/v1/chat/completions", json=body).json()["choices"]
    reply = client.chat("any", HI, think=False, logprobs=True, options=SHORT | options | {"num_ctx": 2048})
    assert (reply.message.content, reply.done_reason) == (expected["message"]["content"], "length")
    assert [each.logprob for each in reply.logprobs] == [
        each["logprob"] for each in expected["logprobs"]["content"]
    ]


def test_a_format_holds_random_weights(client):
    reply = client.chat("any", HI, think=False, format=WEATHER_SCHEMA, options={"seed": 1})
    jsonschema.validate(json.loads(reply.message.content), WEATHER_SCHEMA)
    assert client.generate("any", "Hi", think=False, format="json", options=SHORT).response.lstrip()[0] == "{"


@each_way
def test_generate_carries_a_conversation_in_its_context(server, client, stream):
    server.script.lines += [f"{THOUGHT}Oui é.", "Non.", "Rest."]
    chunks, last = joined(client.generate("any", "One", system="Be brief.", stream=stream), stream)
    assert ["".join(each.get(key) or "" for each in chunks) for key in ("thinking", "response")] == [
        "Hm.",
        "Oui é.",
    ]
    assert "system\nBe brief." in server.script.prompts[-1]
    client.generate("any", "Two", context=last.context)
    assert all(turn in server.script.prompts[-1] for turn in ("user\nOne", "assistant\nOui é.", "user\nTwo"))
    assert client.generate("any", "Raw", raw=True).response == "Rest."
    assert server.script.prompts[-1] == "Raw"


def test_a_stream_is_the_default_and_is_an_object_a_line(server):
    reply = server.http.post("/api/generate", json={"model": "any", "prompt": "Hi", "options": SHORT})
    assert reply.headers["content-type"] == "application/x-ndjson"
    assert [json.loads(line)["done"] for line in reply.text.removesuffix("\n").split("\n")][-1]
    assert all(part.isdigit() for part in server.http.get("/api/version").json()["version"].split("."))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"images": [b"picture"]}, "reads only text"),
        ({"template": "{{ .System }}"}, "template is not supported"),
        ({"context": [300]}, "context must be"),
        ({"keep_alive": "soon"}, "keep_alive"),
        ({"options": {"temperature": -1}}, "temperature must be"),
        ({"system": "x" * 5000}, "prompt is too long"),
    ],
)
def test_a_refusal_is_an_error_that_the_client_reads(client, fields, cause):
    with pytest.raises(ollama.ResponseError, match=cause) as refusal:
        list(client.generate("any", "Hi", stream=True, **fields))
    assert refusal.value.status_code == 400


def test_one_model_is_listed_and_shown_and_stays(server, client):
    [listed], [running] = client.list().models, client.ps().models
    assert listed.model == running.model == f"{server.model.name}:latest"
    assert running.context_length == server.model.context
    shown = client.show(listed.model)
    assert {"completion", "tools", "thinking"} == set(shown.capabilities)
    assert shown.modelinfo["qwen2.context_length"] == 4096
    assert client.generate(listed.model, keep_alive=0).done_reason == "load"
    for change in (client.pull, client.delete):
        with pytest.raises(ollama.ResponseError, match="--manage-models"):
            change("owner/tiny")


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        (0, 0),
        ("0", 0),
        (1.5, 1.5),
        ("90", 90),
        ("5m", 300),
        ("1h30m", 5400),
        ("250ms", 0.25),
        (-1, None),
        ("-1m", None),
    ],
)
def test_times_are_read_as_ollama_spells_them(given, seconds):
    assert duration(given) == (float("inf") if seconds is None else seconds)


@pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions
def test_langchain_batches(server):
    from langchain_ollama import ChatOllama
    from langchain_openai import OpenAI

    url, prompts = str(server.http.base_url), ["One", "Two", "Three"]
    llm = OpenAI(base_url=f"{url}/v1", api_key="any", model="any", temperature=0, max_tokens=5, max_retries=0)
    assert llm.batch(prompts) == [llm.invoke(prompt) for prompt in prompts]
    chat = ChatOllama(base_url=url, model="any", temperature=0, num_predict=5, reasoning=False)
    assert [each.content for each in chat.batch(prompts)] == [
        chat.invoke(prompt).content for prompt in prompts
    ]
