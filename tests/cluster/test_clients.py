"""The server's client tests, unchanged, through two replicas. And a server that joins their cluster."""

import os
from contextlib import ExitStack
from types import SimpleNamespace

import anthropic
import openai
import pytest

from forerun.config.settings import Settings
from forerun.contracts.errors import BackendError
from forerun.server.cluster.deployment import cluster, deployed
from forerun.server.cluster.front import create_front
from tests.server.test_apis import *  # noqa: F403
from tests.server.test_serving import test_settings_change_without_a_restart  # noqa: F401
from tests.support.chats import chat_folder, chat_model
from tests.support.replicas import ScriptedReplica, addresses_beyond_loopback, script_in
from tests.support.serving import Served, served_app

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def three_cores(pytestconfig):
    """For two replicas, and one more."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(pytestconfig.rootpath), os.pathsep)
        with cluster(Settings.resolve({"replicas": 3, "threads": 1})):
            yield


@pytest.fixture(scope="module")
def replicated(tmp_path_factory, three_cores):
    folder = chat_folder("qwen3", tmp_path_factory.mktemp("cluster") / "tiny")
    with ExitStack() as stack:
        model = stack.enter_context(chat_model(folder, replicas=2))  # in this process, to compare with
        ask = stack.enter_context(deployed(model.settings, lambda *_: None, ScriptedReplica))
        http = stack.enter_context(served_app(create_front(model.settings, ask), model.settings))
        url, options = str(http.base_url), {"api_key": "any", "max_retries": 0}
        yield SimpleNamespace(
            model=model,
            script=SimpleNamespace(**script_in(folder)),
            http=http,
            openai=stack.enter_context(openai.OpenAI(base_url=f"{url}/v1", **options)),
            anthropic=stack.enter_context(anthropic.Anthropic(base_url=url, **options)),
        )


@pytest.fixture
def server(replicated):
    replicated.script.lines.clear()
    return replicated


@pytest.fixture
def serving(server):
    return lambda dialect: server if dialect == "qwen3" else pytest.skip("a dialect needs its own replicas")


def test_a_server_joins_an_existing_cluster_and_leaves_it_as_it_was(server, tmp_path):
    import ray
    from ray import serve

    before = set(serve.status().applications)
    address, folder = ray.get_runtime_context().gcs_address, chat_folder("qwen3", tmp_path)
    with Served("-m", folder, "-t", 1, "--replicas", 1, "--ray-address", address) as joined:
        reply = joined.client.post(
            "/v1/completions", json={"prompt": "Once", "max_tokens": 3, "ignore_eos": True}
        )
        assert reply.json()["usage"]["completion_tokens"] == 3
        assert len(serve.status().applications) == len(before) + 1
        assert addresses_beyond_loopback(os.getpid()) == []
        assert joined.stop() == 0
    assert set(serve.status().applications) == before
    assert server.http.get("/health").status_code == 200


def test_replicas_that_cannot_load_say_why(three_cores, tmp_path):
    settings = Settings.resolve(
        {"model": chat_folder("qwen3", tmp_path), "threads": 1, "replicas": 1, "raw_prompt": True}
    )
    with (
        pytest.raises(BackendError, match=r"did not start: --raw-prompt is only for"),
        deployed(settings, print),
    ):
        pass
