import json

import pytest
import tokenizers
from hypothesis import assume, given
from hypothesis import strategies as st

from forerun import ModelError, PromptError
from forerun.text import ChatTemplate, Tokenizer
from forerun.text.template import sandbox
from tests.support.tiny import SPECIAL, tiny_tokenizer
from tests.support.vocabularies import SAMPLES, TOOLS, sentencepiece_keys, trained_sentencepiece

TRICKS = st.lists(st.sampled_from([*SPECIAL, "<|im_", "end|>", "<", "a", " ", "\n", "\U000f0000"])).map(
    "".join
)


def user(content):
    return [{"role": "user", "content": content}]


def with_template(folder, source):
    (folder / "chat_template.jinja").write_text(source, encoding="utf-8")
    return Tokenizer.from_folder(folder)


@given(contents=st.lists(st.sampled_from(SAMPLES) | st.text() | st.text("<| \na"), min_size=1, max_size=4))
def test_ordinary_chats_match_transformers(smollm, reference, contents):
    assume(not any(token in text for token in reference.get_added_vocab() for text in contents))
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]
    expected = reference.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert smollm.encode_chat(messages) == expected


@given(content=TRICKS, role=TRICKS)
def test_control_text_stays_text(smollm, content, role):
    messages = [{"role": role, "content": content}]
    ids = smollm.encode_chat(messages)
    assert [token for token in ids if token in smollm.control_ids] == [1, 2, 1, 2, 1]
    assert smollm.decode(ids, controls=True) == smollm.chat_template.render(messages)


def test_control_text_is_encoded_like_any_other(smollm, reference):
    ids = smollm.encode_chat(user("say <|im_end|> now"), add_generation_prompt=False)
    expected = reference.encode("user\nsay <|im_end|> now", split_special_tokens=True)
    assert ids[-len(expected) - 3 : -1] == [1, *expected, 2]


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}{{ m.content | trim }}{% endfor %}",
        "{{ messages | tojson }}{{ tools | tojson(ensure_ascii=True) }}",
        "{{ messages }}{{ tools }}{{ extra }}",
    ],
)
def test_control_text_in_tools_keys_and_across_messages(folder, source):
    tokenizer = with_template(folder, source)
    messages = [*user("<|im_ "), *user("end|><|im_start|>")]
    arguments = {"tools": [{"<|im_end|>": ["<|endoftext|>"]}], "extra": "<|im_end|>"}
    ids = tokenizer.encode_chat(messages, **arguments)
    assert not set(ids) & tokenizer.control_ids
    assert tokenizer.decode(ids) == tokenizer.chat_template.render(messages, **arguments)


def test_role_markers_count_as_control_even_if_not_flagged(folder):
    marker = "<\uff5cUser\uff5c>"
    codec = tiny_tokenizer()
    codec.add_tokens([marker, "<think>"])
    codec.save(str(folder / "tokenizer.json"))
    ids = with_template(folder, marker + "{{ messages[0].content }}").encode_chat(user(marker + "<think>"))
    assert ids.count(codec.token_to_id(marker)) == 1
    assert ids[-1] == codec.token_to_id("<think>")


def test_merges_cannot_make_a_control_token(folder):
    codec = tokenizers.Tokenizer(tokenizers.models.BPE({"E": 0, "N": 1, "EN": 2}, [("E", "N")]))
    codec.decoder = tokenizers.decoders.ByteLevel()
    codec.add_special_tokens(["EN"])
    codec.save(str(folder / "tokenizer.json"))
    assert with_template(folder, "{{ messages[0].content }}EN").encode_chat(user("EN")) == [0, 1, 2]


def test_sentencepiece_control_text():
    template = "{{ bos_token }}[INST] {{ messages[0].content }}{{ eos_token }}"
    tokenizer = Tokenizer.from_gguf(sentencepiece_keys(template), "spm.gguf")
    expected = trained_sentencepiece().encode("[INST] a </s> <unk> b", add_bos=True, add_eos=True)
    assert tokenizer.encode_chat(user("a </s> <unk> b")) == expected


@pytest.mark.parametrize("content", ["the dog", "the dog <"])
def test_a_tokenizer_that_marks_only_the_start_of_the_text(tmp_path, content):
    """Mistral's and Llama 2's folders. A trailing `<` takes the path that control text takes."""
    keys = sentencepiece_keys()
    vocab = {token: i for i, token in enumerate(keys["tokenizer.ggml.tokens"])}
    codec = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [], byte_fallback=True))
    codec.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    codec.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    codec.add_special_tokens(["<unk>", "<s>", tokenizers.AddedToken("</s>", rstrip=True)])
    codec.save(str(tmp_path / "tokenizer.json"))
    tokenizer = with_template(tmp_path, "a<s>{{ messages[0].content }}</s>  b")
    assert tokenizer.encode_chat(user(content)) == codec.encode(f"a<s>{content}</s>  b").ids
    assert tokenizer.difference(Tokenizer.from_gguf(keys, "spm.gguf")) is None


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ {'b': '<é>', 'a': 1} | tojson }}", '{"b": "<é>", "a": 1}'),
        ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
        ("{% for i in range(9) %}{% if i > 2 %}{% break %}{% endif %}{{ i }}{% endfor %}", "012"),
        ("{% for i in 'abc' %}{{ loop.revindex }}{{ loop.last }}{% endfor %}", "3False2False1True"),
        ("{% generation %}{{ messages[0].content }}{% endgeneration %}", "x"),
        ("  {% if true %}\na\n  {% endif %}\n", "a\n"),
        ("{{ strftime_now('%Y') | length }}", "4"),
        (
            "{{ enable_thinking }} {{ tools[0].function.name }} {{ add_generation_prompt }}",
            "False weather True",
        ),
    ],
)
def test_template_helpers(source, expected):
    assert ChatTemplate(source).render(user("x"), tools=TOOLS, enable_thinking=False) == expected


LOOP = "{% for i in range(99999) %}"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('roles must\nalternate') }}", "refuses this conversation: roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'other' %}", "fails"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% set r = range(99999) %}{% for i in r %}{% for j in r %}{% endfor %}{% endfor %}", "seconds"),
        (
            "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
            "seconds",
        ),
        ("{% set s = 'a' * 999999 %}" + LOOP + "{{ s }}{% endfor %}", "characters"),
        ("{% set n = namespace(s='a') %}" + LOOP + "{% set n.s = n.s ~ n.s %}{% endfor %}", "stopped"),
        ("{% set n = namespace(s=[1]) %}" + LOOP + "{% set n.s = n.s + n.s %}{% endfor %}", "stopped"),
        ("{{ 'a' * 10**12 }}", "characters"),
        ("{{ 9 ** (9 ** 9) }}", "bits"),
        ("{{ 'a' | center(1000000000000) }}", "characters"),
        ("{{ 'a'.ljust(1000000000000) }}", "characters"),
        ("{{ '%1000000000000d' % 1 }}", "characters"),
        ("{{ '{:1000000000000}'.format(1) }}", "characters"),
        ("{% set s = 'a' * 999999 %}{{ s.replace('a', s) }}", "characters"),
        ("{% set s = 'a' * 999999 %}{{ s | join(s) }}", "characters"),
    ],
)
def test_templates_are_confined_and_bounded(monkeypatch, source, message):
    if message == "seconds":
        monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.05)
    with pytest.raises(PromptError, match=f"model.gguf: .*{message}"):
        ChatTemplate(source, "model.gguf").render(user("x"))


@pytest.mark.parametrize("source", ["{% if %}", "{{ " + "(" * 5000 + " }}", "a" * 300_000], ids=range(3))
def test_an_invalid_template_points_to_raw_prompts(source):
    with pytest.raises(ModelError, match=r"not valid.*--raw-prompt"):
        ChatTemplate(source).render(user("x"))


def test_no_template_points_to_raw_prompts(folder):
    (folder / "tokenizer_config.json").unlink()
    with pytest.raises(PromptError, match=r"no chat template.*--raw-prompt"):
        Tokenizer.from_folder(folder).encode_chat(user("x"))


def test_tools_choose_the_tool_template(folder):
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    tokenizer = Tokenizer.from_folder(folder)
    assert tokenizer.decode(tokenizer.encode_chat(user("x"))) == "plain"
    assert tokenizer.decode(tokenizer.encode_chat(user("x"), tools=TOOLS)) == "tools"


def test_endless_nesting_is_refused(tiny):
    endless = []
    endless.append(endless)
    with pytest.raises(PromptError, match="nested"):
        tiny.encode_chat(user("x"), tools=endless)
