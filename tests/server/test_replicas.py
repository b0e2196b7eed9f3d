"""The front of `--replicas`, with its replica in this process. `make test-cluster` has the rest."""

import json
import sys
from contextlib import aclosing
from unittest.mock import Mock

import pytest

from forerun.config.settings import Settings
from forerun.contracts.errors import SettingsError
from forerun.server.cluster import require_ray
from forerun.server.cluster.deployment import cluster, share
from forerun.server.cluster.front import conversation, create_front
from forerun.server.cluster.replica import Replica
from tests.support.command import refusal
from tests.support.serving import events, metric, served_app

HI = [{"role": "user", "content": "Hi"}]


def test_without_the_extra_the_flag_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(SettingsError, match=r"--replicas needs Ray Serve: .*install .*ray\[serve\]"):
        require_ray()


def test_an_address_needs_replicas():
    assert "--ray-address needs --replicas" in refusal("serve", "--ray-address", "auto")


def test_without_a_cluster_to_join_the_advice_is_in_our_flags(monkeypatch):
    ray = Mock()
    ray.init.side_effect = ConnectionError(
        "Could not find any running Ray instance. Please specify `--address`"
    )
    monkeypatch.setitem(sys.modules, "ray", ray)
    with pytest.raises(SettingsError, match="leave out --ray-address"), cluster(Settings(ray_address="auto")):
        pass


def test_a_conversation_keeps_its_name_in_every_turn_and_api():
    def name(path, **fields):
        return conversation(f"/v1/{path}", json.dumps(fields).encode())

    marked = [
        {"role": "user", "content": [{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}]}
    ]
    later = [*HI, {"role": "assistant", "content": "Yes?"}, {"role": "user", "content": "More"}]
    first = name("chat/completions", messages=HI)
    assert first == name("chat/completions", messages=later, seed=1) == name("responses", input="Hi")
    assert first == name("messages", messages=marked, max_tokens=1) != name("responses", input="Ho")
    assert first != name("responses", input="Hi", prompt_cache_key="mine")
    assert name("completions", prompt="a" * 300) == name("completions", prompt="a" * 400) is not None
    assert name("chat/completions", messages=7) is None


@pytest.mark.parametrize(
    ("given", "nodes", "expected"),
    [
        ({"replicas": 2}, [{"CPU": 9}], {"num_cpus": 4}),
        ({"replicas": 3}, [{"CPU": 8}, {"CPU": 16}, {}], {"num_cpus": 4}),
        ({"replicas": 2}, [{"CPU": 8, "GPU": 2}], {"num_gpus": 1, "num_cpus": 0}),
        ({"replicas": 4, "backend": "cpu", "threads": 1}, [{"CPU": 8, "GPU": 2}], {"num_cpus": 1}),
        ({"replicas": 3}, [{"CPU": 8, "GPU": 2}], "a GPU each, but there are 2"),
        ({"replicas": 3}, [{"CPU": 2}], "a core each, but there are 2"),
    ],
)
def test_each_replica_gets_a_device_or_a_share(given, nodes, expected):
    if isinstance(expected, dict):
        assert share(Settings.resolve(given), nodes) == expected
    else:
        with pytest.raises(SettingsError, match=expected):
            share(Settings.resolve(given), nodes)


def test_a_lost_replica_is_retried_until_it_has_spoken(folder):
    given = {"model": folder, "backend": "reference", "context": 256, "port": 0}
    replica, losses = Replica(Settings.resolve(given), lambda *_: None), []

    async def ask(call, name):
        """Each loss is the number of batches that come before it."""
        left = losses.pop() if losses else -1
        async with aclosing(replica.answer(call)) as batches:
            async for batch in batches:
                if (left := left - 1) == -1:
                    raise ConnectionError
                yield batch

    settings, body = Settings.resolve(given | {"api_key": "k"}), {"messages": HI, "ignore_eos": True}
    with replica.model, served_app(create_front(settings, ask), settings) as client:
        assert client.post("/v1/chat/completions", json=body).status_code == 401
        client.headers["x-api-key"] = "k"
        assert client.patch("/v1/settings", json={"max_tokens": 2}).status_code == 200
        for losses[:], status in ([0], 200), ([0, 0], 503):
            assert client.post("/v1/chat/completions", json=body).status_code == status
        losses.append(1)
        *_, last = events(client.post("/v1/messages", json=body | {"stream": True, "max_tokens": 99}))
        assert (last["type"], last["error"]["type"]) == ("error", "api_error")
        assert metric(client, "forerun_generated_tokens_total") == 2
        assert metric(client, "forerun_model_generated_tokens_total") == 2
        losses.append(1)
        lines = client.post("/api/chat", json=body | {"model": "any", "options": {"num_predict": 99}}).text
        assert "was lost" in json.loads(lines.splitlines()[-1])["error"]

        stored = client.post("/v1/responses", json={"input": "Hi"}).json()["id"]
        follower = json.dumps({"input": "Other words", "previous_response_id": stored}).encode()
        first = conversation("/v1/responses", b'{"input": "Hi"}')
        assert (
            conversation("/v1/responses", follower) == conversation(f"/v1/responses/{stored}", b"") == first
        )
        assert client.post("/v1/responses", content=follower).status_code == 200
