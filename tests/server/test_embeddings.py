"""The routes for embeddings, against the model that they ask."""

from contextlib import ExitStack, closing
from types import SimpleNamespace

import numpy as np
import ollama
import openai
import pytest

from forerun.config.settings import Settings
from forerun.generation.embedding import EmbeddingModel
from forerun.loading.opening import open_plan
from forerun.server.routes import embeddings
from tests.support.chats import chat_folder
from tests.support.embedders import write_bert
from tests.support.hub import imitation_hub
from tests.support.serving import metric, served_here, served_pool, stored_at

TEXTS = ["the cat", "a much longer text than that", "b", "the cat"]
LONG = "a b " * 100


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    write_bert(folder := tmp_path_factory.mktemp("bert"))
    plan = open_plan(Settings.resolve({"model": folder, "threads": 1, "port": 0, "context": 64}))
    with ExitStack() as stack:
        model = stack.enter_context(closing(EmbeddingModel(plan)))
        url = str((http := stack.enter_context(served_here(model))).base_url)
        yield SimpleNamespace(
            model=model,
            url=url,
            http=http,
            openai=stack.enter_context(openai.OpenAI(base_url=f"{url}/v1", api_key="any", max_retries=0)),
            ollama=ollama.Client(host=url, trust_env=False),
        )


def vectors(embedder, given, **fields):
    reply = embedder.openai.embeddings.create(model="any", input=given, **fields)
    assert [each.index for each in reply.data] == list(range(len(reply.data)))
    return [each.embedding for each in reply.data]


def test_every_form_of_input_and_output_gives_the_models_vectors(embedder, monkeypatch):
    expected, ids = embedder.model.embed(TEXTS), embedder.model.encode(TEXTS)
    monkeypatch.setattr(embeddings, "SLICE_TOKENS", 10)
    before = metric(embedder.http, "forerun_embedded_tokens_total")
    assert vectors(embedder, TEXTS) == expected.vectors.tolist()  # unasked, the client decodes base64
    assert metric(embedder.http, "forerun_embedded_tokens_total") - before == expected.tokens
    assert vectors(embedder, ids, encoding_format="float") == expected.vectors.tolist()
    assert vectors(embedder, TEXTS[1]) == vectors(embedder, ids[1]) == expected.vectors[1:2].tolist()
    short = expected.vectors[:, :16] / np.linalg.norm(expected.vectors[:, :16], axis=1, keepdims=True)
    np.testing.assert_allclose(vectors(embedder, TEXTS, dimensions=16), short, atol=1e-6)

    reply = embedder.ollama.embed("any", TEXTS)
    assert (reply.embeddings, reply.prompt_eval_count) == (expected.vectors.tolist(), expected.tokens)
    assert embedder.ollama.embeddings("any", TEXTS[2]).embedding == expected.vectors[2].tolist()
    assert len(embedder.ollama.embed("any", "a", dimensions=8).embeddings[0]) == 8


def test_too_long_an_input_is_refused_unless_it_may_be_cut(embedder):
    with pytest.raises(openai.BadRequestError, match=r"input 1 has \d+ tokens") as refusal:
        vectors(embedder, ["a", LONG])
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(ollama.ResponseError, match="set truncate"):
        embedder.ollama.embed("any", LONG)
    cut = embedder.model.embed([LONG], truncate=True).vectors.tolist()
    assert embedder.ollama.embed("any", LONG, truncate=True).embeddings == cut
    for asked in ({"truncate": True}, {"truncate_prompt_tokens": -1}):
        assert vectors(embedder, LONG, extra_body=asked) == cut


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input": []}, "no tokens"),
        ({"input": ["a", [1]]}, "input"),
        ({"input": [[1], [99999]]}, "input 1: it has the token id 99999"),
        ({"input": ["a"] * 2049}, "the limit is 2048"),
        ({"input": "a", "dimensions": 65}, "from 1 to 64"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format"),
    ],
)
def test_a_bad_field_is_named(embedder, fields, cause):
    reply = embedder.http.post("/v1/embeddings", json=fields)
    assert (reply.status_code, cause in reply.json()["error"]["message"]) == (400, True)


def test_langchain_embeds(embedder):
    from langchain_ollama import OllamaEmbeddings
    from langchain_openai import OpenAIEmbeddings

    clients = (
        OpenAIEmbeddings(base_url=f"{embedder.url}/v1", api_key="any", check_embedding_ctx_length=False),
        OllamaEmbeddings(base_url=embedder.url, model="any"),
    )
    assert [each.embed_documents(TEXTS) for each in clients] == [vectors(embedder, TEXTS)] * 2


def test_both_kinds_of_model_share_a_server_and_each_does_only_its_own_work(tmp_path, monkeypatch):
    chat_folder("qwen3", stored_at(tmp_path / "cache", "test/chat"))
    write_bert(stored_at(tmp_path / "cache", "test/bert"))
    settings = {"default_model": "test/chat", "backend": "reference", "context": 64}
    with imitation_hub(tmp_path, monkeypatch), served_pool(**settings) as http:
        client = ollama.Client(host=str(http.base_url), trust_env=False)
        assert [each["embedding"] for each in http.get("/v1/models").json()["data"]] == [False, True]
        assert client.show("test/bert").capabilities == ["embedding"]
        assert len(client.embed("test/bert", "a").embeddings[0]) == 64
        assert http.post("/tokenize", json={"model": "test/bert", "content": "a b"}).json()["count"] == 2
        assert len(client.ps().models) == 2
        with pytest.raises(ollama.ResponseError, match="test/bert only embeds"):
            client.generate("test/bert", "Hi")
        assert "name an embedding model" in http.post("/v1/embeddings", json={"input": "a"}).text
        client.embed("test/bert", "a", keep_alive=0)
        assert [each.model for each in client.ps().models] == ["test/chat:latest"]
