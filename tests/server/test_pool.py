"""Several models behind one server."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import ollama
import pytest

from forerun.cli import _execute
from forerun.config.settings import Settings
from forerun.generation.chat import ChatModel
from forerun.loading.plan import LoadPlan
from tests.support.chats import chat_model
from tests.support.hub import REPO, imitation_hub
from tests.support.serving import eventually, hanging_on, metric, served_here, served_pool, stored_at
from tests.support.split import pretend_cards
from tests.support.tiny import tiny_folder

A, B, C = NAMES = "test/a", "test/b", "test/c"
SETTINGS = {"backend": "reference", "context": 64, "quant": "none"}
CHAT = "/v1/chat/completions"


@pytest.fixture
def store(tmp_path, monkeypatch):
    with imitation_hub(tmp_path, monkeypatch) as hub:
        folders = {name: write(stored_at(tmp_path / "cache", name), seed) for seed, name in enumerate(NAMES)}
        yield SimpleNamespace(hub=hub, folders=folders, cache=tmp_path / "cache")


@pytest.fixture
def pool(store):
    """Starts a server with room for two of the models."""
    size = LoadPlan(Settings.resolve({"model": store.folders[A], **SETTINGS})).needs(64).total
    room = {"default_model": A, "memory_mb": int(2.5 * size) >> 20, **SETTINGS}
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(served_pool(**room | settings))


def write(folder, seed):
    return tiny_folder("qwen2", folder, seed, num_hidden_layers=1)


def body(name, **fields):
    return {
        "model": name,
        "messages": [{"role": "user", "content": "Hi"}],
        "max_tokens": 4,
        "seed": 1,
        **fields,
    }


def ask(client, name):
    """Who answered, and what."""
    reply = client.post(CHAT, json=body(name, logprobs=True))
    assert reply.status_code == 200, reply.text
    return reply.json()["model"], reply.json()["choices"]


def alone(folder):
    with chat_model(folder, **SETTINGS) as model, served_here(model) as client:
        return ask(client, "any")[1]


def loaded(client):
    return {
        each["name"].removesuffix(":latest"): each["requests"]
        for each in client.get("/api/ps").json()["models"]
    }


def official(client):
    return ollama.Client(host=str(client.base_url), trust_env=False)


@contextmanager
def busy(client, name):
    with hanging_on(client, body(name, stop="HOLD")):
        eventually(lambda: loaded(client).get(name))
        yield


@pytest.fixture(autouse=True)
def holding(monkeypatch):
    """A request with the stop string HOLD never reaches the engine, and so lasts until its client leaves."""
    prepare = ChatModel.prepare

    def prepared(model, query):
        answer = prepare(model, query)
        if query.options.get("stop") == ["HOLD"]:
            answer.start = lambda wake: None
        return answer

    monkeypatch.setattr(ChatModel, "prepare", prepared)


def test_each_model_answers_as_it_would_alone_and_the_least_recently_used_leaves(store, pool):
    client, expected = pool(), {name: alone(folder) for name, folder in store.folders.items()}
    assert expected[A] != expected[B] != expected[C]
    for name, after in (B, {A, B}), (A, {A, B}), (C, {A, C}), (B, {B, C}):
        assert ask(client, f"{name.upper()}:latest") == (name, expected[name])
        assert set(loaded(client)) == after
    with ThreadPoolExecutor(9) as threads:
        assert list(threads.map(lambda name: ask(client, name), NAMES * 3)) == [*expected.items()] * 3
    figures = client.get("/metrics").text
    assert f'forerun_model_requests_total{{model="{C}",route="{CHAT}",status="200"}} 4.0' in figures
    assert metric(client, "forerun_generated_tokens_total") == metric(
        client, "forerun_model_generated_tokens_total"
    )
    assert store.hub.requests == 0


def test_a_name_is_never_a_path_and_starts_no_download(store, pool, tmp_path):
    store.hub.publish(write(tmp_path / "outside", 7))
    client = pool()
    for name in (
        "gpt-4o",
        "",
        REPO,
        "outside",
        "./outside",
        str(store.folders[B]),
        "test/../test/b",
        "\0",
        "x" * 9999,
    ):
        assert ask(client, name)[0] == A
        assert client.post("/api/chat", json=body(name)).status_code == (404 if name else 400)
    assert (set(loaded(client)), store.hub.requests) == ({A}, 0)


def test_a_busy_model_stays_and_cannot_keep_another_out_for_ever(pool):
    client = pool()
    with ThreadPoolExecutor(2) as threads, busy(client, A):
        ask(client, B)
        ask(client, C)
        assert set(loaded(client)) == {A, C}  # although B was used after A
        with busy(client, C):
            with hanging_on(client, body(B)):
                eventually(lambda: metric(client, "forerun_requests_active") == 3)
            eventually(lambda: metric(client, "forerun_requests_active") == 2)
            assert ask(client, A)[0] == A  # nobody waits for room any more

            waiting = threads.submit(ask, client, B)
            eventually(lambda: metric(client, "forerun_requests_active") == 3)
            assert (loaded(client), waiting.done()) == ({A: 1, C: 1}, False)
        assert waiting.result()[0] == B
        assert set(loaded(client)) == {A, B}


def test_a_model_that_cannot_load_is_refused_and_unloads_none(store, pool):
    config = store.folders[C] / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "unheard_of"}))
    client = pool()
    ask(client, B)
    reply = client.post(CHAT, json=body(C))
    assert (reply.status_code, "unheard_of" in reply.text, set(loaded(client))) == (400, True, {A, B})


def test_new_weights_are_loaded_and_removed_ones_go_on_answering(store, pool):
    client = pool()
    old = ask(client, B)
    shutil.rmtree(store.folders[B])
    assert ask(client, B) == old
    new = alone(write(store.folders[B], 9))
    assert ask(client, B) == (B, new) != old


def test_the_ollama_client_lists_loads_and_unloads(pool, capsys):
    client = official(http := pool())
    assert [each.model for each in client.list().models] == [f"{name}:latest" for name in NAMES]
    assert (client.show(C).details.family, set(loaded(http))) == ("qwen2", {A})
    assert http.post("/api/show", json={"model": "", "name": C}).status_code == 200
    assert client.generate(B, keep_alive=-1).done_reason == "load"
    assert [(each["id"], each["loaded"]) for each in http.get("/v1/models").json()["data"]] == [
        (A, True),
        (B, True),
        (C, False),
    ]

    assert _execute(["ps", "--host", "127.0.0.1", "--port", str(http.base_url.port)]) == 0
    _, first, second = capsys.readouterr().out.splitlines()
    assert (first.split()[0], first.endswith("in 30 min"), second.split()[0], second.endswith("never")) == (
        A,
        True,
        B,
        True,
    )

    with busy(http, B):
        assert client.generate(B, keep_alive=0).done_reason == "unload"
        assert B in loaded(http)
    eventually(lambda: B not in loaded(http))
    client.generate(A, "Hi", keep_alive="20ms", options={"num_predict": 1})
    eventually(lambda: not loaded(http))
    assert (http.get("/health").status_code, http.get("/v1/settings").status_code) == (200, 200)


def test_settings_reach_the_models_that_load_later(pool):
    client = pool()
    assert client.patch("/v1/settings", json={"max_tokens": 2, "ignore_eos": True}).status_code == 200
    assert client.post(CHAT, json=body(B, max_tokens=None)).json()["usage"]["completion_tokens"] == 2
    client.patch("/v1/settings", json={"max_tokens": None})
    assert client.post(CHAT, json=body(B, max_tokens=None)).json()["usage"]["total_tokens"] == 64


def test_pull_and_delete_need_their_flag(store, pool, tmp_path):
    store.hub.publish(write(tmp_path / "outside", 7))
    closed = official(pool())
    for change, name in (closed.pull, REPO), (closed.delete, B):
        with pytest.raises(ollama.ResponseError, match="--manage-models"):
            change(name)
    assert (store.hub.requests, store.folders[B].exists()) == (0, True)

    client = official(http := pool(manage_models=True))
    *stages, last = client.pull(REPO, insecure=True, stream=True)
    assert (last.status, stages[-1].completed) == ("success", stages[-1].total)
    assert ask(http, REPO) == (REPO, alone(tmp_path / "outside"))
    assert client.delete(REPO).status == "success"
    assert (REPO in loaded(http), list(store.cache.glob("*owner*"))) == (False, [])
    for change, name in (client.delete, str(tmp_path / "outside")), (client.pull, "owner/missing"):
        with pytest.raises(ollama.ResponseError):
            change(name)
    assert (tmp_path / "outside" / "config.json").exists()


def test_the_flags_of_a_pool_do_not_go_with_one_model(capsys):
    assert _execute(["serve", "-m", "owner/tiny", "--keep-alive", "5m"]) == 1
    assert "--default-model" in capsys.readouterr().err


def test_the_default_model_comes_back_with_the_type_that_its_name_gave(pool):
    client = pool(default_model=f"{A}:q4_0")
    first = ask(client, "any")
    official(client).generate(A, keep_alive=0)
    assert (loaded(client), ask(client, "any")) == ({}, first)


def test_without_the_default_model_the_stored_ones_are_served(store, pool):
    client = pool(default_model=None, memory_mb=None)
    assert (client.post(CHAT, json=body("any")).status_code, ask(client, B)[0], ask(client, C)[0]) == (
        404,
        B,
        C,
    )
    assert set(loaded(client)) == {B, C}


def test_a_split_model_needs_room_on_the_card_and_on_the_host(store, monkeypatch):
    """The card has room for all three, and the host for two."""
    pytest.importorskip("triton")
    pretend_cards(monkeypatch)
    settings = SETTINGS | {"backend": "auto", "n_cpu_ffn": 1}
    card, host = LoadPlan(Settings.resolve({"model": store.folders[A], **settings})).split.needs
    monkeypatch.setattr("forerun.util.memory.available_memory", lambda: int(2.5 * host.total))
    with served_pool(default_model=A, **settings) as client:
        for name in NAMES:
            ask(client, name)
        assert loaded(client).keys() == {B, C}
        sizes = client.get("/api/ps").json()["models"][0]
    assert (sizes["size"], sizes["size_vram"]) == (card.total + host.total, card.total)
