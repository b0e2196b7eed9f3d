"""Tokenizers as other tools save them, against transformers on the same files."""

import base64
import json
import unicodedata

import numpy as np
import pytest

from forerun import ContextError, ModelError
from forerun.text import Tokenizer, has_tokenizer_files
from tests.support.tiny import SPECIAL, tiny_tokenizer
from tests.support.vocabularies import (
    SAMPLES,
    gguf_keys,
    sentencepiece_keys,
    trained_sentencepiece,
    with_markers,
)

HELLO = [{"role": "user", "content": "Hi"}]
TEXTS = [*SAMPLES, unicodedata.normalize("NFD", "Perché 한국어"), "in  12 the"]
RANKED = [*(bytes([byte]) for byte in range(256)), b"he", b" t", b"in", b" the", b"ing", b"12", b"dog"]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "dog", "##s", "cafe", "##go", ",", "你", "a"]


def write(folder, name, value):
    (folder / name).write_text(value if isinstance(value, str) else json.dumps(value), "utf-8")


def from_transformers(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def assert_same_ids(folder, *more_texts):
    tokenizer, reference = Tokenizer.from_folder(folder), from_transformers(folder)
    assert has_tokenizer_files(folder)
    for text in (*TEXTS, *more_texts):
        assert tokenizer.encode(text) == reference.encode(text), text
    return tokenizer


@pytest.mark.parametrize("name", ["GPT2Tokenizer", "Qwen2Tokenizer"])
def test_vocab_and_merges(tmp_path, name):
    codec = tiny_tokenizer()
    codec.model.save(str(tmp_path))
    size = codec.get_vocab_size()
    added = {i: {"content": text, "special": True} for i, text in enumerate(SPECIAL)}
    added[size] = {"content": "<think>", "special": False}
    write(tmp_path, "tokenizer_config.json", {"tokenizer_class": name, "added_tokens_decoder": added})
    tokenizer = assert_same_ids(tmp_path, "a<think><|im_end|>")
    assert tokenizer.decode([1, size]) == "<think>"


def test_a_sentencepiece_model_alone(tmp_path):
    model = trained_sentencepiece()
    (tmp_path / "tokenizer.model").write_bytes(model.serialized_model_proto())
    size = model.vocab_size()
    write(tmp_path, "added_tokens.json", {"<|im_end|>": size, "<|late|>": size + 2})
    tokenizer = Tokenizer.from_folder(tmp_path)
    for text in (text for text in TEXTS if not text.startswith(" ")):
        assert tokenizer.encode(text) == model.encode(text, add_bos=True)
        assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.encode("<|late|><|im_end|>", bos=False) == [size + 2, size]
    assert tokenizer.stop_ids == {model.eos_id(), size}
    assert tokenizer.piece(size + 1) == b""


def test_tekken(tmp_path):
    from transformers.integrations.mistral.tokenizer import MistralConverter

    specials = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[SYSTEM_PROMPT]"]
    sizes = {"default_num_special_tokens": 8, "default_vocab_size": 8 + len(RANKED) - 1}
    spec = {
        "config": {"pattern": r" ?\p{L}+|\p{N}|\s+|[^\s\p{L}\p{N}]+", **sizes},
        "vocab": [{"token_bytes": base64.b64encode(token).decode()} for token in RANKED],
        "special_tokens": [{"rank": i, "token_str": text} for i, text in enumerate(specials)],
    }
    write(tmp_path, "tekken.json", spec)
    tokenizer = Tokenizer.from_folder(tmp_path)
    reference = MistralConverter(str(tmp_path / "tekken.json")).converted()
    for text in (*TEXTS, "dog"):
        assert tokenizer.encode(text) == [1, *reference.encode(text).ids], text
    assert tokenizer.encode_chat(HELLO) == reference.encode("<s>[INST]Hi[/INST]").ids
    assert tokenizer.stop_ids == {2}


def test_ranks_in_tiktokens_format(tmp_path):
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(RANKED))
    write(tmp_path, "tokenizer.model", "".join(lines))
    tokenizer = Tokenizer.from_folder(tmp_path)
    expected = [b"dog", b" the", b" ", b"12", b"3", b" t", b"h", b"ing"]
    assert tokenizer.encode("dog the 123 thing") == [RANKED.index(token) for token in expected]


@pytest.mark.parametrize("file", ["tekken.json", "tokenizer.model", "vocab.json", "vocab.txt"])
@pytest.mark.parametrize("content", [b"", b"\n\xff\x00", b"{}", b"[[1]]"], ids=range(4))
def test_damaged_files_are_named(tmp_path, file, content):
    (tmp_path / file).write_bytes(content)
    write(tmp_path, "merges.txt", "a b\n")
    with pytest.raises(ModelError, match=file):
        Tokenizer.from_folder(tmp_path)


def test_tokens_that_only_the_settings_add(folder):
    size = tiny_tokenizer().get_vocab_size()
    config = {"added_tokens_decoder": {size: {"content": "<done>", "special": True}}, "eos_token": "<done>"}
    write(folder, "tokenizer_config.json", config | {"tokenizer_class": "PreTrainedTokenizerFast"})
    assert size in assert_same_ids(folder, "a<done>").stop_ids


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("chat_template.json", {"chat_template": "mine"}),
        ("processor_config.json", {"chat_template": "mine"}),
        ("tokenizer_config.json", {"chat_template": {"default": "mine", "rag": "other"}}),
        ("additional_chat_templates/default.jinja", "mine"),
        ("additional_chat_templates/tool_use.jinja", "mine"),
    ],
)
def test_where_a_template_may_be_saved(folder, name, value):
    (folder / "tokenizer_config.json").unlink()
    (folder / "additional_chat_templates").mkdir()
    write(folder, name, value)
    assert Tokenizer.from_folder(folder).chat_template.render(HELLO) == "mine"


@pytest.fixture(params=["vocab.txt", "tokenizer.json", "gguf"])
def wordpiece(request, tmp_path):
    """Ours, and transformers'."""
    write(tmp_path, "vocab.txt", "\n".join(WORDS) + "\n")
    write(tmp_path, "tokenizer_config.json", {"tokenizer_class": "BertTokenizer"})
    reference = from_transformers(tmp_path)
    if request.param == "tokenizer.json":
        reference.save_pretrained(tmp_path)
    if request.param != "gguf":
        return Tokenizer.from_folder(tmp_path), reference
    keys = {
        "model": "bert",
        "tokens": WORDS[:5] + [word[2:] if word[0] == "#" else f"▁{word}" for word in WORDS[5:]],
        "token_type": [3] * 5 + [1] * len(WORDS[5:]),
        "unknown_token_id": 1,
        "bos_token_id": 2,
        "seperator_token_id": 3,
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return Tokenizer.from_gguf(metadata, "bert.gguf"), reference


def test_wordpiece(wordpiece):
    tokenizer, reference = wordpiece
    for text in (*TEXTS, "The DOGS, Café[SEP]ago"):
        assert tokenizer.encode_for_embedding(text, 512) == reference.encode(text), text
    assert tokenizer.decode(tokenizer.encode_for_embedding("The dogs", 512)) == "the dogs"

    assert len(tokenizer.encode_for_embedding("the dogs", 5)) == 5
    with pytest.raises(ContextError):
        tokenizer.encode_for_embedding("the dogs", 4)
    for text in ("the dogs", " " * 70_000 + "the dogs" + " a" * 100):
        expected = reference.encode(text, truncation=True, max_length=4)
        assert tokenizer.encode_for_embedding(text, 4, truncate=True) == expected


def test_a_decoders_text_to_embed_ends_as_its_file_says(folder):
    tokenizer = Tokenizer.from_gguf(gguf_keys(folder, add_eos_token=True), "tiny.gguf")
    assert tokenizer.encode_for_embedding("the", 8) == [*tokenizer.encode("the"), 2]


@pytest.mark.parametrize(
    "naming",
    [{"model": "gemma4"}, {"model": "llama", "pre": "gemma4", "scores": list(range(0, -8, -1))}],
    ids=["llama.cpp", "Ollama"],
)
def test_sentencepiece_tokens_with_listed_merges(naming):
    tokens = ["<bos>", "<0xC3>", "<0xA9>", "▁", "a", "b", "▁a", "ab"]
    keys = {**naming, "tokens": tokens, "merges": ["a b", "▁ a"], "bos_token_id": 0}
    tokenizer = Tokenizer.from_gguf({f"tokenizer.ggml.{key}": value for key, value in keys.items()}, "g")
    ids = tokenizer.encode("a ab aé")
    assert [tokens[i] for i in ids] == ["<bos>", "a", "▁", "ab", "▁a", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(ids) == "a ab aé"


@pytest.mark.parametrize(
    ("marker", "at", "words"), [("[INST]", 3, ["1", "2", "3", "4"]), ("[gMASK]", 154822, ["123", "4"])]
)
def test_a_vocabulary_that_names_no_rule_for_words_is_known_by_a_marker(marker, at, words):
    tokens = [*[""] * at, marker, "1", "2", "3", "4", "12", "34", "123", "1234"]
    keys = {"model": "gpt2", "pre": "default", "tokens": tokens, "merges": ["1 2", "3 4", "12 34", "12 3"]}
    tokenizer = Tokenizer.from_gguf({f"tokenizer.ggml.{key}": value for key, value in keys.items()}, "o")
    assert [tokens[i] for i in tokenizer.encode("1234", bos=False)] == words


def test_a_ggufs_lists_of_tokens_that_end_a_reply_or_are_never_drawn(folder):
    keys = gguf_keys(folder, eos_token_ids=np.array([40, 41, -1]), suppress_tokens=[42, 10**6])
    tokenizer = Tokenizer.from_gguf(keys, "tiny.gguf")
    assert tokenizer.stop_ids == Tokenizer.from_gguf(gguf_keys(folder), "tiny.gguf").stop_ids | {40, 41}
    assert tokenizer.suppressed_ids == {42}


def test_markers_that_swallow_white_space():
    keys = sentencepiece_keys()
    for key, more in (
        ("tokens", ["<|user|>", "<|placeholder1|>"]),
        ("token_type", [3, 3]),
        ("scores", [0, 0]),
    ):
        keys[f"tokenizer.ggml.{key}"] += more
    tokenizer = Tokenizer.from_gguf(keys, "spm.gguf")
    assert tokenizer.encode("<|user|>\n the") == tokenizer.encode("<|user|>the")


@pytest.mark.parametrize("pre", ["qwen2", "qwen35"])
def test_decomposed_text_is_composed_where_the_models_own_tokenizer_does(folder, pre):
    tokenizer = Tokenizer.from_gguf(gguf_keys(folder, pre), "tiny.gguf")
    assert tokenizer.encode("e\u0301") == tokenizer.encode("\xe9")


@pytest.mark.parametrize(("markers", "count"), [([], 2), (["<|start_of_role|>"], 3)])
def test_two_recipes_that_the_converter_gives_one_name(folder, markers, count):
    keys, _ = with_markers(folder, ["ĠĠ", *markers], kind=1, pre="refact")
    keys["tokenizer.ggml.merges"].append("Ġ Ġ")
    assert len(Tokenizer.from_gguf(keys, "tiny.gguf").encode("  1")) == count


def test_a_file_from_before_recipes_were_named(folder):
    keys = gguf_keys(folder, pre=None, token_type=None)
    with pytest.raises(ModelError, match="pre-tokenizer 'default' is not supported"):
        Tokenizer.from_gguf(keys, "old.gguf")
    tokens = keys["tokenizer.ggml.tokens"]
    tokens += ["xyz", *[""] * (128000 - len(tokens) - 1), "<|begin_of_text|>"]
    assert Tokenizer.from_gguf(keys, "old.gguf").encode("xyz") == [1, tokens.index("xyz")]


def test_sampling_defaults_are_the_same_from_both_formats(folder, tiny):
    expected = {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "repeat_penalty": 1.05}
    stated = {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "repetition_penalty": 1.05, "min_p": None}
    write(folder, "generation_config.json", stated)
    keys = {"temp": 0.6, "top_p": 0.95, "top_k": 20, "penalty_repeat": 1.05, "min_p": -1}
    metadata = {f"general.sampling.{key}": float(np.float32(value)) for key, value in keys.items()}
    assert Tokenizer.from_folder(folder).sampling_defaults == expected
    assert Tokenizer.from_gguf(gguf_keys(folder) | metadata, "tiny.gguf").sampling_defaults == expected
    assert tiny.sampling_defaults == {}


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({"do_sample": False, "temperature": 0.6}, {"temperature": 0}),
        ({"temperature": "hot", "top_k": -1, "top_p": float("nan"), "min_p": True}, {}),
    ],
)
def test_sampling_defaults_that_turn_something_off(folder, stated, expected):
    write(folder, "generation_config.json", stated)
    assert Tokenizer.from_folder(folder).sampling_defaults == expected
