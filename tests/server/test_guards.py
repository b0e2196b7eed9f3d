"""What is refused, and how."""

import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError
from starlette.testclient import TestClient

from forerun.config.settings import Settings
from forerun.contracts.errors import SettingsError
from forerun.server.apis.chat import ChatCompletions
from forerun.server.apis.completions import Completions
from forerun.server.apis.messages import Messages
from forerun.server.apis.responses import Responses
from tests.support.chats import WEATHER, chat_model
from tests.support.serving import app_for
from tools import fuzz_server

HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
CHAT = "/v1/chat/completions"


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": value}}}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": None}, "messages: Field required"),
        ({"messages": []}, "no messages"),
        ({"messages": [{"role": "king"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"text": 1}]}]}, "messages.0.content.0.text"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "reads only text"),
        ({"messages": [{"role": "user", "contents": "Hi"}]}, "no content (its keys: role, contents)"),
        ({"messages": ["Hi"]}, "messages.0: Input should be an object"),
        ({"tool_choice": {"function": {"name": 1}}}, "tool_choice.function.name: "),
        ({"tools": [{"type": "function", "name": "f"}]}, '"function": {"name"'),
        ({"guided_json": {"type": "object"}}, "guided_json is not supported"),
        ({"temperature": -1}, "temperature must be a number from 0"),
        ({"max_tokens": -2}, "max_tokens must be"),
        ({"n": 0}, "n: "),
        ({"n": 513}, "the limit is 512"),
        ({"n": 2, "best_of": 3}, "best_of is not supported"),
        ({"logit_bias": {"word": 5}}, "logit_bias"),
        ({"logit_bias": {"9999": 5}}, "9999"),
        ({"thinking_budget": -2}, "thinking_budget"),
        ({"stop": ["x"] * 65}, "at most 64"),
        ({"logprobs": True, "top_logprobs": 21}, "from 0 to 20"),
        ({"tool_choice": "required"}, "no tool to call"),
        ({"tools": [WEATHER.described()] * 2}, "two tools are named weather"),
        ({"tools": [WEATHER.described()], "tool_choice": {"function": {"name": "x"}}}, "not among the tools"),
        ({"tools": [{"function": {"name": "a b"}}]}, "a tool's name"),
        (schema(nested(33)), "more than 32 levels"),
        (schema({"type": "wrong"}), "cannot be enforced"),
        (schema(None), "needs a schema"),
        ({"chat_template_kwargs": {"messages": []}}, "cannot be set"),
        ({"speculation": {"draft": "dspark"}}, "dspark is not loaded"),
        ({"speculation": {"draft_model": "other.gguf"}}, "cannot change while the server runs"),
        ({"speculation": {"api_key": "x"}}, "not a setting of speculation"),
    ],
)
def test_a_bad_field_is_named(server, fields, cause):
    reply = server.http.post(CHAT, json=HI | fields)
    assert reply.status_code == 400
    assert cause in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        ("/v1/messages", {"tools": [WEATHER.described()]}, "input_schema"),
        ("/v1/messages", {"tools": [{"name": "f", "parameters": {}}]}, "input_schema"),
        ("/v1/messages", {"messages": [{"role": "user", "text": "Hi"}]}, "no content"),
        ("/v1/responses", {"input": "Hi", "tools": [WEATHER.described()]}, '"parameters"'),
        ("/v1/responses", {"input": [{"text": "Hi"}]}, "no content"),
    ],
)
def test_what_is_shaped_for_another_api_is_not_dropped_in_silence(server, path, fields, cause):
    reply = server.http.post(path, json=HI | fields)
    assert reply.status_code == 400
    assert cause in reply.json()["error"]["message"]


def test_a_default_that_would_fail_every_request_is_refused(server, folder):
    assert server.http.patch("/v1/settings", json={"stop": "x" * 257}).status_code == 400
    assert server.http.post(CHAT, json=HI).status_code == 200
    with pytest.raises(SettingsError, match="stop takes at most"):
        chat_model(folder, stop="x" * 257)


@pytest.mark.parametrize(
    ("path", "hint"),
    [
        ("/chat/completions", f"the route is {CHAT},"),
        (f"{CHAT}/", f"the route is {CHAT},"),
        ("/v1/v1/messages", "the route is /v1/messages,"),
        ("/v1/api/chat", "the route is /api/chat,"),
        ("/chat", f"replies come from {CHAT},"),
        ("/metrics", "use GET"),
    ],
)
def test_a_wrong_address_is_told_the_right_one(server, path, hint):
    assert hint in server.http.post(path, json=HI).json()["error"]["message"]


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"", 400),
        (b"[]", 400),
        (b'{"a": \xff}', 400),
        (b'{"temperature": NaN}', 400),
        (b'{"seed": ' + b"9" * 5000 + b"}", 400),
        (b"[" * 100_000, 400),
        (json.dumps(HI | {"extra": nested(50)}).encode(), 400),
        (b"[" + b"[]," * 300_000, 413),
        (b" " * (9 << 20), 413),
        ([b" " * (1 << 20)] * 9, 413),
        (b"\xef\xbb\xbf" + json.dumps(HI).encode(), 200),
    ],
    ids=range(11),
)
def test_bodies(server, body, status):
    reply = server.http.post("/v1/messages", content=iter(body) if isinstance(body, list) else body)
    assert (reply.status_code, reply.json()["type"]) == (status, "message" if status == 200 else "error")


def test_what_is_not_there(server):
    for path in ("/v1/rerank", "/docs", "/openapi.json", "/v1/responses/resp_1", "/health/"):
        assert server.http.get(path).status_code == 404
    assert server.http.get(CHAT).status_code == 405
    reply = server.http.post("/v1/responses", json={"input": "Hi", "previous_response_id": "resp_1"})
    assert (reply.status_code, "previous_response_id" in reply.text) == (400, True)


SCHEMA = {
    "type": "object",
    "properties": {"a": {"$ref": "#/$defs/a"}, "b": {"enum": ["x"]}},
    "required": ["a"],
}
SCHEMA |= {"$defs": {"a": {"type": "integer"}}}
FULL = {
    CHAT: {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "a"}]},
            {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]},
            {"role": "tool", "tool_call_id": "1", "content": "b"},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}],
        "chat_template_kwargs": {"enable_thinking": False},
        "speculation": {"draft": "lookup", "scheduler": "cost"},
        "seed": 1,
        **schema(SCHEMA),
    },
    "/v1/completions": {"prompt": [5, 6], "stop": ["a"], "logprobs": 1, "top_k": 3},
    "/v1/messages": {
        "system": [{"type": "text", "text": "s"}],
        "messages": [
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "b"}]},
        ],
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "f"},
    },
    "/v1/responses": {
        "input": [
            {"role": "user", "content": "a"},
            {"type": "function_call", "name": "f", "arguments": "{}"},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [{"name": "f", "parameters": SCHEMA}]}],
        "tool_choice": {"type": "function", "namespace": "n", "name": "f"},
    },
}
ODD = st.sampled_from(
    [None, True, False, -1, 10**30, 0.5, "", "#", "\ud800", '"\n\0', [], [[]], [{}], {}, {"": None}]
)


@settings(max_examples=500)
@given(st.sampled_from(list(FULL)), st.sampled_from(["qwen3", "qwen3.5", "deepseek4"]), st.data())
def test_no_change_to_a_good_request_breaks_the_server(serving, path, dialect, data):
    body = holder = json.loads(json.dumps(FULL[path]))
    while True:
        key = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
        if not isinstance(holder[key], dict | list) or not data.draw(st.integers(0, 5)):
            break
        holder = holder[key]
    holder[key] = data.draw(ODD)
    reply = serving(dialect).http.post(
        path, content=json.dumps(body | {"max_tokens": 2, "max_output_tokens": 2})
    )
    assert reply.status_code in (200, 400), reply.text


@pytest.fixture
def status(folder):
    """Of a request to an app with these settings, through no socket."""

    def ask(settings, path="/v1/models", method="GET", **headers):
        with chat_model(folder, backend="reference", context=64, **settings) as model:
            reply = TestClient(app_for(model), "http://localhost").request(method, path, headers=headers)
        return reply.status_code, reply.headers.get("access-control-allow-origin")

    return ask


@pytest.mark.parametrize(
    ("settings", "host", "expected"),
    [
        ({}, "127.0.0.1:8000", 200),
        ({}, "[::1]:8000", 200),
        ({}, "LOCALHOST", 200),
        ({}, "rebound.example", 403),
        ({}, "localhost.example:8000", 403),
        ({}, "192.0.2.1", 403),
        ({}, "", 403),
        ({"allow_host": "box.example"}, "box.example:80", 200),
        ({"allow_host": "a.example, http://Box.example:80/v1"}, "box.example:80", 200),
        ({"allow_host": "box.example:80"}, "box.example:80", 200),
        ({"allow_host": "2001:db8::1"}, "[2001:db8::1]:80", 200),
        ({"host": "0.0.0.0"}, "192.0.2.1:8000", 200),
        ({"host": "0.0.0.0"}, "rebound.example", 403),
    ],
)
def test_hosts(status, settings, host, expected):
    assert status(settings, host=host)[0] == expected


def test_origins(status):
    page, listed = "https://page.example", {"allow_origin": "https://page.example", "api_key": "k"}
    preflight = {"method": "OPTIONS", "origin": page, "access-control-request-method": "POST"}
    assert status({}, origin=page) == status({}, origin="null") == status({}, **preflight) == (403, None)
    assert status(listed, origin=page, authorization="Bearer k") == status(listed, **preflight) == (200, page)
    assert status(listed, origin="https://other.example", authorization="Bearer k") == (403, None)


def test_the_servers_own_origin_is_allowed_but_not_another_port_of_its_host(status):
    host = "127.0.0.1:8000"
    assert status({}, host=host, origin=f"http://{host}")[0] == 200
    assert status({}, host=host, origin="http://127.0.0.1:3000")[0] == 403
    assert status({}, host="rebound.example", origin="http://rebound.example")[0] == 403


def test_an_origin_may_be_copied_from_the_address_bar(status):
    page, listed = "https://page.example", {"allow_origin": "HTTPS://Page.example:443/chat/"}
    assert status(listed, origin=page) == (200, page)
    assert status(listed, origin=f"{page}:8443") == (403, None)


@pytest.mark.parametrize(
    "given",
    [
        {"allow_origin": "localhost:3000"},
        {"allow_origin": "https://*.example"},
        {"allow_host": "*"},
        {"allow_host": "box:port"},
    ],
)
def test_what_could_never_match_is_refused(given):
    with pytest.raises(SettingsError, match="such as"):
        Settings.resolve(given)


def test_the_key(status):
    keyed = {"api_key": "sesame"}
    assert (
        status(keyed, authorization="Bearer sesame")[0] == status(keyed, **{"x-api-key": "sesame"})[0] == 200
    )
    assert status(keyed, "/health")[0] == 200
    assert status(keyed, authorization="Bearer sesam")[0] == status(keyed, authorization="sesame")[0] == 401
    assert [status(keyed, path)[0] for path in ("/metrics", "/v1/settings", CHAT)] == [401] * 3


def test_a_short_run_of_the_fuzzer(serving):
    statuses = Counter()
    for number in range(100):
        path, body = fuzz_server.make(0, number, ["qwen3", "qwen3.5", "deepseek4"])
        status, fault = fuzz_server.send(serving(body["model"]).http, path, body)
        assert fault is None, (number, path)
        statuses[status] += 1
    assert min(statuses[200], statuses[400]) > 10


@pytest.mark.parametrize(
    ("adapter", "fields"),
    [
        (Completions, {"prompt": [0.5] * 1000}),
        (Completions, {"prompt": "a", "logit_bias": {f"x{n}": 1 for n in range(1000)}}),
        (ChatCompletions, {"messages": [{"role": "user", "content": [1] * 1000}] * 1000}),
        (Messages, {"messages": [{"role": "king"}] * 1000}),
        (Responses, {"input": [{"role": "king"}] * 1000}),
    ],
)
def test_checking_a_list_stops_at_its_first_wrong_item(adapter, fields):
    with pytest.raises(ValidationError) as refusal:
        adapter(fields)
    assert refusal.value.error_count() < 10
