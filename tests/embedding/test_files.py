"""Each setting in an embedding model's files is honoured, or refused by name."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import forerun
from tests.support.embedders import as_gguf, write_bert, write_json, write_modules, write_qwen3_embedding
from tests.support.files import refused


@pytest.fixture
def folder(tmp_path):
    return write_bert(tmp_path / "bert")


def vector(source, text="the cat"):
    with forerun.load(source) as llm:
        return llm.embed(text)


def test_a_pretraining_checkpoints_names_load(folder):
    expected, weights = vector(folder), load_file(folder / "model.safetensors")
    old = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): values
        for name, values in weights.items()
    }
    old |= {"bert.embeddings.position_ids": np.arange(320)[None], "cls.predictions.bias": np.zeros(81, "f")}
    save_file(old, folder / "model.safetensors")
    (folder / "modules.json").unlink()
    assert np.array_equal(vector(folder), expected)
    save_file(old | {"classifier.weight": np.zeros((1, 64), "f")}, folder / "model.safetensors")
    with refused("classifier.weight", "no place"):
        vector(folder)


def test_the_newer_form_of_the_files(folder, tmp_path):
    write_json(folder / "1_Pooling/config.json", {"pooling_mode": "cls", "include_prompt": True})
    write_json(folder / "tokenizer_config.json", {"model_max_length": 24})
    assert np.array_equal(vector(folder), vector(write_bert(tmp_path / "older", "cls_token")))
    with forerun.load(folder) as usual, forerun.load(folder, context=9999) as longest:
        assert (usual.context, longest.context) == (24, 320)


def test_without_the_normalize_module_a_vector_keeps_its_length(folder):
    unit = vector(folder)
    write_modules(folder, after=())
    length = np.linalg.norm(kept := vector(folder))
    assert length > 2
    np.testing.assert_allclose(kept / length, unit, atol=1e-6)


def test_the_default_prompt_and_lower_casing_apply(tmp_path):
    folder = write_qwen3_embedding(tmp_path, architectures=["Qwen3Model"])
    expected = vector(folder, "q: the cat")
    write_modules(folder, "lasttoken", do_lower_case=True)
    prompts = {"prompts": {"query": "Q: "}, "default_prompt_name": "query"}
    write_json(folder / "config_sentence_transformers.json", prompts)
    assert np.array_equal(vector(folder, "The Cat"), expected)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "max_tokens"),
        ("1_Pooling/config.json", {"pooling_mode": ["cls", "mean"]}, "cls and mean"),
        ("modules.json", {"type": 3}, "not a JSON list of modules"),
        (
            "modules.json",
            [{"type": "Transformer", "path": ""}, {"type": "Pooling", "path": ".."}],
            "plain name",
        ),
        ("sentence_bert_config.json", {"max_seq_length": -1}, "max_seq_length"),
        ("config_sentence_transformers.json", {"default_prompt_name": "query"}, "default_prompt_name"),
    ],
)
def test_a_pipeline_that_would_give_other_vectors_is_refused(folder, file, content, cause):
    write_json(folder / file, content)
    with refused(file.rpartition("/")[2], cause):
        vector(folder)


@pytest.mark.parametrize(
    "setting",
    [
        {"hidden_act": "relu"},
        {"position_embedding_type": "alibi"},
        {"is_decoder": True},
        {"num_attention_heads": 5},
        {"architectures": ["BertForSequenceClassification"]},
    ],
)
def test_so_is_another_network(tmp_path, setting):
    with refused(*setting):
        vector(write_bert(tmp_path, **setting))


def test_so_are_a_dense_module_and_a_reranker(folder, tmp_path):
    with refused("pooling_type", "rerankers"):
        vector(as_gguf(folder, tmp_path / "reranker.gguf", 4))
    write_modules(folder, after=("Dense", "Normalize"))
    with refused("Dense"):
        vector(folder)
