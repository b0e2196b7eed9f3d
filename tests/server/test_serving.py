"""Many requests at once, and the life of the server."""

import asyncio
import contextlib
import json
import re
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import MagicMock

import pytest

from forerun.cli import _execute
from forerun.generation.chat import Answer
from forerun.server import exchange, listener
from tests.support.chats import WEATHER, chat_model
from tests.support.command import refusal
from tests.support.serving import Served, events, eventually, hanging_on, metric, served_here
from tests.support.system import STOP, WINDOWS

CHAT = "/v1/chat/completions"
ENDLESS = {"ignore_eos": True, "max_tokens": 60000}


def body(text="Hi", **fields):
    return {"messages": [{"role": "user", "content": text}], "reasoning_effort": "none", **fields}


def ask(client, text="Hi", **fields):
    reply = client.post(CHAT, json=body(text, **fields))
    assert reply.status_code == 200, reply.text
    return reply.json()


def said(reply):
    message = reply["choices"][0]["message"]
    return message["content"], [call["function"] for call in message.get("tool_calls", ())]


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.fixture
def gate(monkeypatch):
    """The engine stops after each step until this is set."""
    opened, publish = threading.Event(), Answer.publish
    monkeypatch.setattr(Answer, "publish", lambda *arguments: (publish(*arguments), opened.wait()))
    yield opened
    opened.set()


@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": 150, "ignore_eos": True, "temperature": 0.2},
        {
            "response_format": {
                "type": "json_object",
                "schema": {"type": "array", "items": {"enum": ["ab", 12]}, "minItems": 30},
            }
        },
        {"tools": [WEATHER.described()], "tool_choice": "required", "max_tokens": 300},
    ],
    ids=["text", "schema", "calls"],
)
def test_a_seeded_request_gets_one_reply_however_it_is_served(folder, tmp_path, fields):
    fields, text = {"seed": 7, **fields}, "Tell me a story. " * 20
    settings = {"context": 8192, "kv_disk_dir": tmp_path, "sequences": 9}
    with chat_model(folder, **settings) as model, served_here(model) as client, ThreadPoolExecutor(8) as pool:
        replies = [ask(client, text, **fields)]
        with contextlib.ExitStack() as others:
            for number in range(8):
                others.enter_context(hanging_on(client, body(f"Other {number}", **ENDLESS)))
            eventually(lambda: metric(client, "forerun_pages_held") >= 8)
            replies.append(ask(client, text, **fields))
        tunings = [{"draft": "none"}, {"dspark_confidence": 0, "pauses": False}] * 2
        replies += pool.map(lambda tuning: ask(client, text, speculation=tuning, **fields), tunings)
    with chat_model(folder, **settings) as model, served_here(model) as client:
        replies.append(ask(client, text, **fields))

    assert [said(reply) for reply in replies] == [said(replies[0])] * len(replies)
    length = replies[0]["usage"]["prompt_tokens"]
    assert [cached(replies[n]) for n in (0, 1, -1)] == [0, length - 1, (length - 1) // 64 * 64]
    assert replies[2]["speculation"]["proposed"] == 0 < replies[3]["speculation"]["proposed"]
    forced = replies[0]["speculation"]["drafters"].get("grammar")
    if "response_format" in fields:
        assert forced["accepted"] == forced["proposed"] > 0
    if "tools" in fields:
        assert forced["accepted"] > 30  # not all: a call may be spelled otherwise than the grammar drafts it


def test_a_title_request_leaves_the_chat_cached(server):
    chat = "A long chat. " * 100
    first = ask(server.http, chat, max_tokens=4)
    ask(server.http, "Give this a title.", max_tokens=4)
    assert cached(ask(server.http, chat, max_tokens=4)) == first["usage"]["prompt_tokens"] - 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_disconnection_frees_its_place(folder, gate, stream):
    prompt = "Words. " * 300
    with chat_model(folder, sequences=1, max_queue=1) as model, served_here(model) as client:
        try:
            with hanging_on(client, body(prompt, stream=stream, **ENDLESS)):  # held in its prefill
                eventually(lambda: metric(client, "forerun_pages_held"))
                with hanging_on(client, body(stream=stream, **ENDLESS)):  # queued
                    eventually(lambda: metric(client, "forerun_requests_active") == 2)
                    refused = client.post("/v1/messages", json=body())
                    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
                    assert [client.get(path).status_code for path in ("/health", "/v1/models")] == [200, 200]
            eventually(lambda: not metric(client, "forerun_requests_active"))
        finally:
            gate.set()
        assert cached(ask(client, prompt, max_tokens=1)) == 128  # one chunk was done, and no more

        with hanging_on(client, body(stream=stream, **ENDLESS)):
            eventually(lambda: metric(client, "forerun_pages_held") > 1)  # decoding
        eventually(lambda: not metric(client, "forerun_pages_held"))
        assert (
            'forerun_requests_total{route="/v1/chat/completions",status="499"} 3.0'
            in client.get("/metrics").text
        )
        assert metric(client, "forerun_generated_tokens_total") == 1


@pytest.mark.parametrize(
    ("path", "beat"), [(CHAT, '"delta": {}'), ("/v1/messages", '"ping"'), ("/v1/responses", '"in_progress"')]
)
def test_a_waiting_stream_has_heartbeats_with_data(server, gate, monkeypatch, path, beat):
    monkeypatch.setattr(exchange, "HEARTBEAT_SECONDS", 0.01)
    text = f"{path} " * 30
    with server.http.stream("POST", path, json=body(text, input=text, stream=True)) as reply:
        heard = events(reply)
        assert beat in json.dumps([next(heard) for _ in range(5)][-1])


def test_settings_change_without_a_restart(server):
    def patch(**changes):
        return server.http.patch("/v1/settings", json=changes)

    def proposed(**fields):
        return ask(server.http, "ab" * 50, temperature=0, ignore_eos=True, **fields)["speculation"][
            "proposed"
        ]

    start = server.http.get("/v1/settings").json()
    assert start["in_effect"]["scheduler"] == "cost"
    assert "api_key" not in start["settings"]
    try:
        effect = patch(dspark_confidence=0, pauses=False, max_tokens=60).json()["in_effect"]
        assert (effect["scheduler"], effect["dspark_confidence"]) == ("threshold", 0)
        assert proposed() > 0
        now = patch(draft="none").json()
        assert proposed() == 0 < proposed(speculation={"draft": "lookup"})
        for bad in ({"draft": "dspark"}, {"top_p": 2}, {"model": "x"}, {"api_key": "x"}, {"nothing": 1}):
            assert patch(temperature=0.1, **bad).status_code == 400
        assert server.http.get("/v1/settings").json() == now
    finally:
        assert patch(**dict.fromkeys(start["settings"])).json() == start


def test_a_stopped_engine_shows_in_health(folder):
    with chat_model(folder, context=64) as model, served_here(model) as client:
        model.close()
        assert client.get("/health").status_code == 503
        assert "closed" in client.post(CHAT, json=body()).json()["error"]["message"]


def test_the_command_drains_and_then_exits(folder):
    with Served("-m", folder, "-t", 1, "--stats", env={"FORERUN_API_KEY": "k"}) as served:
        assert served.client.post(CHAT, json=body()).status_code == 401
        assert "already in use" in refusal("serve", "-m", folder, "--port", served.client.base_url.port)
        assert "API key is missing" in refusal("ps", "--port", served.client.base_url.port)
        fields = body(stream=True, ignore_eos=True, max_tokens=3000)
        with served.client.stream("POST", CHAT, json=fields, headers={"x-api-key": "k"}) as reply:
            heard = events(reply)
            next(heard)
            served.process.send_signal(STOP)
            assert list(heard)[-1]["choices"][0]["finish_reason"] == "length"
        assert served.wait() == 0
    assert "reply 3000 tokens" in "".join(served.notes)
    assert "warning" not in "".join(served.notes)


def test_a_request_whose_body_is_still_arriving_is_refused_when_the_server_stops(server, caplog):
    with contextlib.ExitStack() as connections:
        with served_here(server.model) as client:
            connection = connections.enter_context(hanging_on(client, body(), withheld=10))
            eventually(lambda: metric(client, "forerun_requests_active"))
        assert connection.recv(4096).startswith(b"HTTP/1.1 503")
    assert not any(record.exc_info for record in caplog.records)


def test_a_request_gets_one_line_in_the_log_with_none_of_its_text(server, caplog):
    caplog.set_level("INFO", "forerun")
    server.script.lines.append("PRIVATE reply")
    usage = ask(server.http, "PRIVATE question")["usage"]
    server.http.get("/health")
    server.http.post(CHAT, json=body(temperature="PRIVATE"))
    server.http.get("/v1/models?PRIVATE", headers={"origin": "http://other.example"})
    eventually(lambda: len(caplog.messages) >= 3)
    answered, *refused = caplog.messages
    figures = f"prompt={usage['prompt_tokens']} cached=\\d+ generated={usage['completion_tokens']}"
    assert re.fullmatch(
        rf"POST {CHAT} 200 model=\S+ {figures} tokens/s=\S+ tokens/cycle=\S+ seconds=\S+", answered
    )
    assert [line.partition(" seconds")[0] for line in refused] == [f"POST {CHAT} 400", "GET /v1/models 403"]


def test_a_second_interrupt_ends_the_running_replies_with_an_error(folder):
    def refuses_connections():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", served.client.base_url.port)) != 0

    with Served("-m", folder, "-t", 1, "-c", 65536) as served:
        with served.client.stream("POST", CHAT, json=body(stream=True, **ENDLESS)) as reply:
            served.process.send_signal(signal.SIGINT)
            eventually(refuses_connections)
            served.process.send_signal(signal.SIGINT)
            assert list(events(reply))[-1]["error"]["message"] == "the server is shutting down"
        assert served.wait() == 0
    assert "Traceback" not in "".join(served.notes)


def test_listening_beyond_loopback_without_a_key_warns(monkeypatch, capsys):
    """With a socket that is never bound, and a model that is missing."""
    unbound = MagicMock()
    unbound.__enter__().getsockname.return_value = ("0.0.0.0", 8000)
    monkeypatch.setattr(listener, "listen", lambda settings: unbound)
    for key in ([], ["--api-key", "k"]):
        assert _execute(["serve", "--host", "0.0.0.0", "-m", "./missing.gguf", *key]) == 1
        assert ("anyone who can reach" in capsys.readouterr().err) == (not key)


@pytest.mark.parametrize("host", ["localhost:8080", "http://localhost:8080"])
def test_a_host_with_a_port_is_told_where_the_port_goes(host, capsys):
    assert _execute(["serve", "--host", host]) == 1
    assert "--port the port" in capsys.readouterr().err


@pytest.mark.skipif(not WINDOWS, reason="only Windows reports this when a connection is accepted")
def test_a_client_that_leaves_as_it_is_accepted_does_not_close_the_port(server, monkeypatch):
    accept, faults = asyncio.IocpProactor.accept, [OSError(0, "the network name is gone", None, 64)]

    async def fail_once(proactor, bound):
        if faults:
            raise faults.pop()
        return await accept(proactor, bound)

    monkeypatch.setattr(
        asyncio.IocpProactor, "accept", lambda *given: asyncio.ensure_future(fail_once(*given))
    )
    with served_here(server.model) as client:
        assert (client.get("/health").status_code, faults) == (200, [])


def test_a_long_chain_of_references_is_answered(folder):
    links = {
        f"d{n}": {"type": "object", "properties": {"next": {"$ref": f"#/$defs/d{n + 1}"}}}
        for n in range(1000)
    }
    schema = {"$defs": links | {"d1000": {"type": "string"}}, "$ref": "#/$defs/d0"}
    chained = {"type": "json_schema", "json_schema": {"name": "chain", "schema": schema}}
    with chat_model(folder) as model, served_here(model) as client:
        assert client.post(CHAT, json=body(response_format=chained, max_tokens=4)).status_code == 200
        assert client.get("/health").status_code == 200
