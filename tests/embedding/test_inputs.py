"""What `embed` takes, and what it refuses."""

import numpy as np
import pytest

import forerun
from tests.support.command import records, refusal
from tests.support.embedders import write_bert
from tests.support.tiny import tiny_folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def llm(folder):
    with forerun.load(folder, context=16) as llm:
        yield llm


def test_a_text_gets_its_frame_and_ids_do_not(llm):
    text, framed, bare = llm.embed(["a b", [2, 5, 6, 3], np.array([5, 6])])
    assert np.array_equal(text, framed) and not np.allclose(text, bare, atol=0.01)
    assert np.array_equal(llm.embed("a b"), text)
    assert llm.embed([]).shape == (0, 64)
    assert llm.count_tokens("a b") == 4


def test_an_input_may_fill_the_context_and_a_longer_one_needs_truncation(llm):
    full = llm.embed(["a " * 14, [5] * 16])
    for longer, tokens in ("a " * 15, 17), ([5] * 17, 17):
        with pytest.raises(forerun.ContextError, match=f"input 1 has {tokens} tokens.* at most 16.*truncate"):
            llm.embed(["b", longer])
    assert np.array_equal(llm.embed(["a " * 14 + "b " * 500_000, [5] * 16 + [6]], truncate=True), full)


def test_dimensions_keeps_the_first_and_scales_them_to_length_one(llm):
    whole, short = llm.embed("the cat"), llm.embed("the cat", dimensions=8)
    np.testing.assert_allclose(short, whole[:8] / np.linalg.norm(whole[:8]), atol=1e-6)
    for dimensions in 0, 65, 2.5, True:
        with pytest.raises(forerun.SettingsError, match="dimensions must be from 1 to 64"):
            llm.embed("a", dimensions=dimensions)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ([], "no tokens"),
        ([81], "token id 81"),
        ([-1], "token id -1"),
        (None, "None"),
        (b"a", "b'a'"),
        (5, "5"),
    ],
)
def test_a_bad_input_is_named(llm, bad, cause):
    with pytest.raises(forerun.PromptError, match=f"input 1: .*{cause}"):
        llm.embed(["a", bad])


def test_each_kind_of_model_refuses_the_others_work(llm, folder, tmp_path):
    with pytest.raises(forerun.ModelError, match="is an embedding model"):
        llm.generate("a")
    assert "/v1/embeddings" in refusal("run", folder, "a")
    with (
        forerun.load(tiny_folder("llama", tmp_path)) as chat,
        pytest.raises(forerun.ModelError, match="MiniLM"),
    ):
        chat.embed(["a"])


def test_a_closed_model_says_so(folder):
    with forerun.load(folder) as llm:
        pass
    with pytest.raises(forerun.ForerunError, match="closed"):
        llm.embed(["a"])


def test_inspect_describes_it(folder):
    [report] = records("inspect", folder)
    assert (report["architecture"], report["embedding"]["pooling"]) == ("bert", "mean")
    assert report["memory"]["context"] == 320


def test_list_shows_it(tmp_path):
    write_bert(tmp_path / "hub" / "models--acme--bert" / "snapshots" / ("0" * 40))
    [record] = records("list", env={"HF_HUB_CACHE": str(tmp_path / "hub"), "HOME": str(tmp_path)})
    assert (record["name"], record["type"], record["embedding"]) == ("acme/bert", "F32", True)
