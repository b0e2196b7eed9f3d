import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import processors

from forerun import ModelError, PromptError
from forerun.text import Tokenizer
from forerun.text.tokenizer.pre_tokenizers import PRE_TOKENIZERS
from tests.support.tiny import tiny_tokenizer
from tests.support.vocabularies import (
    SAMPLES,
    gguf_keys,
    sentencepiece_keys,
    smollm_folder,
    trained_sentencepiece,
)

TEXTS = st.sampled_from(SAMPLES) | st.text() | st.text(" \n\tab12'sé.<|>")


@pytest.fixture(scope="module")
def spm():
    return Tokenizer.from_gguf(sentencepiece_keys(), "spm.gguf")


@given(text=TEXTS)
def test_smollm_matches_transformers(smollm, reference, text):
    ids = smollm.encode(text)
    assert ids == reference.encode(text)
    assert smollm.decode(ids) == reference.decode(ids, skip_special_tokens=True)


@given(text=TEXTS.filter(lambda text: not re.search("▁|</?s>|<unk>", text)))
def test_sentencepiece_matches_its_own_library(spm, text):
    ids = spm.encode(text, bos=False)
    assert ids == trained_sentencepiece().encode(text)
    assert spm.decode(ids) == text


def words(pre, text):
    """How a family cuts text, seen through a vocabulary in which every piece of that text is a token."""
    spell = tiny_tokenizer().pre_tokenizer[1].pre_tokenize_str
    spelled = "".join(word for word, _ in spell(text))
    ends = range(len(spelled) + 1)
    tokens = sorted({spelled[start:end] for start in ends for end in ends if start < end}, key=len)
    merges = [f"{token[:cut]} {token[cut:]}" for token in tokens for cut in range(1, len(token))]
    keys = {"model": "gpt2", "pre": pre, "tokens": tokens, "merges": merges}
    tokenizer = Tokenizer.from_gguf({f"tokenizer.ggml.{key}": value for key, value in keys.items()}, pre)
    return [tokenizer.decode([token]) for token in tokenizer.encode(text)]


@pytest.mark.parametrize(
    ("pre", "expected"),
    [
        ("llama-bpe", ["It", "'S", " ", "123", "45", ".\n", "(x"]),
        ("qwen2", ["It", "'S", " ", "1", "2", ".\n", "(x"]),
        ("qwen2", ["x", "\u0301y"]),
        ("qwen35", ["x\u0301y", " ", "1", "2"]),
        ("smollm", ["It", "'", "S", " ", "1", "2", ".", "\n", "(", "x"]),
        ("tekken", ["camel", "Case", " HTTPServer", "1", "2", ".\n/", "x"]),
        ("deepseek-v3", ["ab", "你好", "123", "4", " cd", ".ef", "!!\n"]),
        ("joyai-llm", ["ab", "你好", "123", "4"]),
        ("gpt-4o", ["camel", "Case's", " ", "123", "4", ".\n/", "x"]),
        ("glm4", ["camelCase", "'s", " ", "123", "4"]),
        ("refact", ["a", "  ", "1", "2"]),
    ],
)
def test_each_family_cuts_words_its_own_way(pre, expected):
    assert words(pre, "".join(expected)) == expected


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_every_family_loses_no_text(folder, pre):
    tokenizer = Tokenizer.from_gguf(gguf_keys(folder, pre), "tiny.gguf")
    assert [tokenizer.decode(tokenizer.encode(text)) for text in SAMPLES] == SAMPLES


@pytest.mark.parametrize(("pre", "whole"), [("llama-bpe", True), ("tekken", True), ("qwen2", False)])
def test_a_word_that_no_merge_makes(folder, pre, whole):
    keys = gguf_keys(folder, pre, token_type=None)
    keys["tokenizer.ggml.tokens"].append("xyz")
    assert len(Tokenizer.from_gguf(keys, "tiny.gguf").encode("xyz", bos=False)) == (1 if whole else 3)


@pytest.mark.parametrize(
    ("pre", "stated", "added"),
    [("llama-bpe", None, True), ("llama-bpe", False, False), ("qwen2", None, False), ("qwen2", True, True)],
)
def test_bos_follows_the_family_unless_stated(folder, pre, stated, added):
    tokenizer = Tokenizer.from_gguf(gguf_keys(folder, pre, add_bos_token=stated), "tiny.gguf")
    assert tokenizer.encode("a").count(1) == added


def test_bos_is_never_doubled(folder):
    codec = tiny_tokenizer()
    codec.post_processor = processors.TemplateProcessing(
        "<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
    )
    codec.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")
    tokenizer = Tokenizer.from_folder(folder)
    expected = codec.encode("a").ids
    assert expected[0] == 1
    assert tokenizer.encode("a") == expected
    assert tokenizer.encode("<|im_start|>a") == expected
    assert tokenizer.encode_chat([{"role": "user", "content": "a"}]) == expected


def test_a_saved_truncation_cuts_nothing(folder):
    codec = tiny_tokenizer()
    codec.enable_truncation(4)
    codec.enable_padding(length=64)
    codec.save(str(folder / "tokenizer.json"))
    assert len(Tokenizer.from_folder(folder).encode("0123456789")) == 10


def test_stop_set(folder, smollm, spm):
    assert smollm.stop_ids == {0, 2}
    assert spm.stop_ids == {trained_sentencepiece().eos_id()}
    assert Tokenizer.from_gguf(gguf_keys(folder, eot_token_id=7, eom_token_id=8), "x").stop_ids == {
        0,
        2,
        7,
        8,
    }
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [5, 6]}))
    assert Tokenizer.from_folder(folder).stop_ids == {0, 2, 5, 6}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"pre": "falcon"}, "pre-tokenizer 'falcon' is not supported"),
        ({"model": "rwkv"}, "tokenizer model 'rwkv' is not supported"),
        ({"model": None}, "has no tokenizer"),
        ({"merges": None}, "merges is missing"),
        ({"merges": ["q zz"]}, "outside the vocabulary"),
        ({"merges": ["q z"]}, "outside the vocabulary"),
        ({"tokens": "abc"}, "not an array"),
        ({"tokens": [1, 2]}, "wrong type"),
        ({"tokens": []}, "is empty"),
        ({"token_type": [1]}, "1 entries for 267 tokens"),
        ({"eos_token_id": 9999}, "is 9999, but there are 267 tokens"),
        ({"model": "llama"}, "scores is missing"),
    ],
)
def test_bad_gguf_keys_are_refused_by_name(folder, keys, message):
    with pytest.raises(ModelError, match=f"tiny.gguf.*{message}"):
        Tokenizer.from_gguf(gguf_keys(folder, **keys), "tiny.gguf")


@pytest.mark.parametrize("file", ["tokenizer.json", "tokenizer_config.json", "generation_config.json"])
@pytest.mark.parametrize("content", [b"", b"[]", b'{"a": ', b"\xff\xff\xff", b"[" * 100_000], ids=range(5))
def test_damaged_files_are_named(folder, file, content):
    (folder / file).write_bytes(content)
    with pytest.raises(ModelError, match=file):
        Tokenizer.from_folder(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_by_windows_editors(folder, tiny, encoding):
    for file in ("tokenizer.json", "tokenizer_config.json"):
        (folder / file).write_text((folder / file).read_text("utf-8"), encoding, newline="\r\n")
    chat = [{"role": "user", "content": "héllo"}]
    assert Tokenizer.from_folder(folder).encode_chat(chat) == tiny.encode_chat(chat)


def test_a_lone_surrogate_is_a_prompt_error(tiny):
    with pytest.raises(PromptError, match="surrogate"):
        tiny.encode("a\ud800")


def test_a_folder_and_a_padded_gguf_have_the_same_vocabulary(smollm):
    other = Tokenizer.from_folder(smollm_folder())
    assert smollm.difference(other) is None
    assert other.difference(smollm) is None


def test_a_few_more_tokens_in_the_padding_are_accepted(folder):
    padded = Tokenizer.from_gguf(gguf_keys(folder, padding=8), "padded")
    codec = tiny_tokenizer()
    codec.add_tokens(["<think>", "</think>"])
    codec.save(str(folder / "tokenizer.json"))
    assert padded.difference(Tokenizer.from_folder(folder)) is None


def test_other_vocabularies_are_told_apart(folder, tiny, spm):
    swapped = gguf_keys(folder)
    tokens = swapped["tokenizer.ggml.tokens"]
    tokens[3], tokens[4] = tokens[4], tokens[3]
    assert "id 3 is '!'" in tiny.difference(Tokenizer.from_gguf(swapped, "swapped"))
    assert "id 0" in tiny.difference(spm)
    longer = gguf_keys(folder, token_type=None)
    longer["tokenizer.ggml.tokens"] += [f"word{i}" for i in range(2000)]
    assert "has 2267" in tiny.difference(Tokenizer.from_gguf(longer, "longer"))
