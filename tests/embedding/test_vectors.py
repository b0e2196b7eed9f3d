"""Vectors equal transformers' hidden states, pooled; and no company changes a bit of one."""

import functools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import forerun
from forerun.engine.embedder import STEP_ROWS
from tests.support.embedders import as_gguf, write_bert, write_qwen3_embedding

TEXTS = ["The cat sat.", "", "Why is the sky blue? " * 3, "ab cd, " * 60, "x"]
"""The fourth is more than a step of a decoder."""

WRITERS = {"bert": write_bert, "qwen3": write_qwen3_embedding}
POOLS = {"mean_tokens": lambda x: x.mean(0), "cls_token": lambda x: x[0], "lasttoken": lambda x: x[-1]}


def reference(folder, texts, pooling):
    import torch
    from transformers import AutoModel, PreTrainedTokenizerFast

    model = AutoModel.from_pretrained(folder, dtype=torch.float32)
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    with torch.no_grad():
        states = [model(torch.tensor([tokenizer.encode(text)])).last_hidden_state[0] for text in texts]
    return torch.nn.functional.normalize(torch.stack([*map(POOLS[pooling], states)])).numpy()


@pytest.mark.parametrize("pooling", POOLS)
@pytest.mark.parametrize("family", WRITERS)
def test_a_folder_and_its_gguf_give_the_vectors_of_transformers(tmp_path, family, pooling):
    folder = WRITERS[family](tmp_path / "model", pooling)
    expected = reference(folder, TEXTS, pooling)
    for source in folder, as_gguf(folder, tmp_path / "model.gguf", pooling):
        with forerun.load(source, quant="none") as llm:
            np.testing.assert_allclose(llm.embed(TEXTS), expected, atol=1e-3)


@pytest.mark.parametrize(
    "backend",
    [
        "reference",
        pytest.param("cuda", marks=pytest.mark.gpu),
        pytest.param("metal", marks=[pytest.mark.metal, pytest.mark.everyday]),
    ],
)
@pytest.mark.parametrize(("family", "pooling"), [("bert", "mean_tokens"), ("qwen3", "lasttoken")])
def test_every_backend_gives_them(tmp_path, request, family, pooling, backend):
    if backend == "cuda" and request.config.option.gpu != "card":
        pytest.skip("needs a card")
    folder = WRITERS[family](tmp_path, pooling)
    with forerun.load(folder, quant="none", backend=backend) as llm:
        vectors = llm.embed(TEXTS)
        np.testing.assert_allclose(vectors, reference(folder, TEXTS, pooling), atol=5e-3)
        assert backend == "metal" or np.array_equal(vectors, [llm.embed([text])[0] for text in TEXTS])


@pytest.mark.parametrize(("quant", "cosine"), [(None, 0.99999), ("q8_0", 0.999)])
def test_a_real_model_is_close_to_transformers(quant, cosine):
    from huggingface_hub import snapshot_download

    try:
        files = ["*.json", "model.safetensors"]
        folder = snapshot_download("sentence-transformers/all-MiniLM-L6-v2", allow_patterns=files)
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    texts = ["A kitten naps in the sun.", "def add(a, b): return a + b", "Perché il cielo è blu?"]
    with forerun.load(folder, quant=quant) as llm:
        assert llm.context == 256
        assert (llm.embed(texts) * reference(Path(folder), texts, "mean_tokens")).sum(1).min() > cosine


@pytest.fixture(scope="module", params=WRITERS)
def llm(request, tmp_path_factory):
    with forerun.load(WRITERS[request.param](tmp_path_factory.mktemp("model"), "mean_tokens")) as llm:
        yield llm


def ids_of(length):
    return np.random.default_rng(length).integers(5, 80, length).tolist()


@functools.cache
def alone(llm, length):
    return llm.embed([ids_of(length)])[0]


@settings(max_examples=25)
@given(st.lists(st.sampled_from([1, 2, 7, 63, 64, 65, 190, STEP_ROWS, STEP_ROWS + 1, 320]), max_size=12))
def test_a_vector_has_the_same_bits_in_any_company(llm, lengths):
    vectors = llm.embed([ids_of(length) for length in lengths])
    assert len(vectors) == len(lengths)
    for vector, length in zip(vectors, lengths, strict=True):
        assert np.array_equal(vector, alone(llm, length))


def test_threads_with_many_short_inputs_get_their_own_vectors(llm):
    with ThreadPoolExecutor(3) as threads:
        batches = threads.map(lambda length: llm.embed([ids_of(length)] * 300), (1, 2, 7))
    for vectors, length in zip(batches, (1, 2, 7), strict=True):
        assert np.array_equal(vectors, [alone(llm, length)] * 300)
