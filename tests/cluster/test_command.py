"""`forerun serve --replicas 2` on a local cluster. The tests share one server, and the last one stops it."""

import os
import signal
import time
from contextlib import ExitStack

import psutil
import pytest

from tests.support.chats import chat_folder
from tests.support.replicas import addresses_beyond_loopback, family
from tests.support.serving import Served, events, eventually, metric

pytestmark = pytest.mark.cluster

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = chat_folder("qwen3", tmp_path_factory.mktemp("tiny"), max_position_embeddings=65536)
    with Served("-m", folder, "-t", 1, "--replicas", 2, "--draft", "none", "-c", 65536) as served:
        yield served


def body(text, *later, **fields):
    messages = [{"role": "user", "content": text}, *later]
    return {"messages": messages, "input": messages, "max_tokens": 3, "ignore_eos": True, **fields}


def ask(served, *conversation, **fields):
    reply = served.client.post(CHAT, json=body(*conversation, **fields))
    assert reply.status_code == 200, reply.text
    return int(reply.headers["x-forerun-replica"]), reply.json()["usage"]


def replicas(served, **fields):
    """A conversation for each replica, by its process."""
    return {ask(served, text, **fields)[0]: text for text in (f"Talk {number}" for number in range(24))}


def test_second_turns_find_their_caches_on_both_replicas(served):
    used = set()
    for number in range(20):
        text = f"{number} is a long chat. " * 8
        replica, first = ask(served, text)
        again, second = ask(
            served, text, {"role": "assistant", "content": "So."}, {"role": "user", "content": "And?"}
        )
        assert again == replica and second["prompt_tokens_details"]["cached_tokens"] >= first["prompt_tokens"]
        used.add(replica)
    assert len(used) == 2
    eventually(lambda: metric(served.client, "forerun_requests_total") == 40)
    assert metric(served.client, "forerun_generated_tokens_total") == 120


def test_nothing_listens_beyond_loopback_and_there_is_no_dashboard(served):
    assert addresses_beyond_loopback(served.process.pid) == []
    assert not [each for each in family(served.process.pid) if "dashboard.py" in " ".join(each.cmdline())]


def test_a_client_that_leaves_frees_its_replica(served):
    """More of them than a replica has sequences, all for the same replica."""
    for _ in range(10):
        with served.client.stream("POST", CHAT, json=body("Go on", stream=True, max_tokens=60000)) as stream:
            assert next(chunk for chunk in events(stream) if chunk["choices"][0]["delta"].get("content"))
    eventually(lambda: metric(served.client, "forerun_requests_active") == 0)
    engine = psutil.Process(ask(served, "Go on")[0])
    eventually(lambda: engine.cpu_percent(0.3) < 15)


def test_a_killed_replica_fails_its_streams_and_is_replaced(served):
    assert served.client.patch("/v1/settings", json={"max_tokens": 5}).status_code == 200
    before = replicas(served)
    victim, text = next(iter(before.items()))
    endless = body(text, stream=True, max_tokens=60000, max_output_tokens=60000)
    with ExitStack() as stack:
        paths = CHAT, "/v1/messages", "/v1/responses"
        streams = [stack.enter_context(served.client.stream("POST", path, json=endless)) for path in paths]
        assert {int(stream.headers["x-forerun-replica"]) for stream in streams} == {victim}
        os.kill(victim, signal.SIGKILL)
        assert ask(served, text)[0] != victim
        chat, messages, responses = ([*events(stream)] for stream in streams)
    assert chat[-1]["error"]["code"] == "replica_lost"
    assert (messages[-1]["type"], messages[-1]["error"]["type"]) == ("error", "api_error")
    assert (responses[-1]["type"], responses[-1]["sequence_number"]) == (
        "response.failed",
        len(responses) - 1,
    )
    assert responses[-1]["response"]["id"] == responses[0]["response"]["id"]
    assert served.client.get("/health").status_code == 200

    eventually(lambda: time.sleep(1) or replicas(served).keys() - before.keys())
    for text in replicas(served).values():
        assert ask(served, text, max_tokens=None)[1]["completion_tokens"] == 5


def test_stopping_leaves_no_process(served):
    processes = family(served.process.pid)
    assert served.stop() == 0
    _, alive = psutil.wait_procs(processes[1:], timeout=20)
    assert [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []
    assert "DeprecationWarning" not in "".join(served.notes)
