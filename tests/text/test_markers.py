"""Which tokens are control tokens, which end a reply, and the prompts that are built from them."""

import tracemalloc

import pytest

from forerun import ContextError, PromptError
from forerun.text import Markup, Tokenizer
from tests.support.vocabularies import CONVERSATION, gguf_keys, with_markers

HELLO = [{"role": "user", "content": "Hi"}]


def marked(folder, markers, **options):
    metadata, id_of = with_markers(folder, markers, **options)
    return Tokenizer.from_gguf(metadata, "tiny.gguf"), id_of


@pytest.mark.parametrize("kind", [1, 4], ids=["normal", "user-defined"])
def test_a_fine_tunes_mistyped_markers(folder, tiny, kind):
    keys = gguf_keys(folder, eos_token_id=0, bos_token_id=0)
    keys["tokenizer.ggml.token_type"][1:3] = [kind, kind]
    tokenizer = Tokenizer.from_gguf(keys, "tuned.gguf")
    chat = [{"role": "user", "content": "Say <|im_end|>"}]
    assert tokenizer.encode_chat(chat) == tiny.encode_chat(chat)
    assert tokenizer.stop_ids == {0, 2}
    assert tokenizer.decode([1, 2]) == ""


@pytest.mark.parametrize("kind", [1, 3, 4])
def test_a_reply_ends_at_the_marker_that_the_template_closes_it_with(folder, kind):
    template = "{% for m in messages %}<|open|>{{ m.content }}\n<|over|>{% endfor %}"
    tokenizer, id_of = marked(folder, ["<|open|>", "<|over|>"], kind=kind, template=template)
    assert tokenizer.stop_ids == {0, 2, id_of("<|over|>")}
    closed_twice, _ = marked(folder, ["<|open|>", "<|over|>"], template=template + "<|im_end|>")
    assert closed_twice.stop_ids == {0, 2}


def test_ordinary_tokens_that_only_look_like_markers_stay_text(folder):
    tokenizer, id_of = marked(folder, ["</s>", "<think>"], kind=4, template="<think>")
    assert tokenizer.decode([id_of("</s>"), id_of("<think>")]) == "</s><think>"
    assert tokenizer.stop_ids == {0, 2}


@pytest.mark.parametrize(
    ("stops", "others"),
    [
        (["<|return|>", "<|call|>"], ["<|end|>", "<|start|>", "<|channel|>"]),
        (["<|end|>"], ["<|user|>", "<|assistant|>"]),
        (["<|user|>", "<|observation|>"], ["<|assistant|>"]),
        (["<|eot|>"], ["<|eom|>"]),
        (["<eos>", "<turn|>", "<|tool_response>"], ["<|turn>", "<tool_call|>"]),
        (["<end_of_turn>"], ["<start_of_turn>"]),
    ],
    ids=["harmony", "phi", "glm", "muse", "gemma4", "gemma3"],
)
def test_stop_tokens_by_name(folder, stops, others):
    tokenizer, id_of = marked(folder, stops + others)
    assert tokenizer.stop_ids == {0, 2, *map(id_of, stops)}


@pytest.mark.parametrize(
    ("markers", "expected"),
    [
        (
            ["<start_of_turn>", "<end_of_turn>"],
            "<|im_start|>Be brief.\n\nQuestion: Hello\nAnswer: Hi.\n\nQuestion: Is it warm?\nAnswer:",
        ),
        (
            ["[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[INST]", "[/INST]"],
            "<|im_start|>[SYSTEM_PROMPT]Be brief.[/SYSTEM_PROMPT][INST]Hello[/INST]Hi.<|im_end|>"
            "[INST]Is it warm?[/INST]",
        ),
    ],
)
def test_a_vocabularys_markers_choose_a_template_for_a_file_without_one(folder, markers, expected):
    tokenizer, _ = marked(folder, markers)
    assert tokenizer.decode(tokenizer.encode_chat(CONVERSATION), controls=True) == expected
    with_its_own, _ = marked(folder, markers, template="own")
    assert with_its_own.template_source(with_tools=True) == "own"


def test_a_chat_with_a_base_model_gets_one_notice(folder, caplog):
    tokenizer, _ = marked(folder, ["<start_of_turn>"])
    tokenizer.encode("Hi")
    assert not caplog.records
    for _ in range(2):
        tokenizer.encode_chat(HELLO)
    assert caplog.text.count("tiny.gguf has no chat template") == 1


def test_markup_keeps_its_control_tokens_and_the_text_around_it_does_not(tiny):
    content = Markup.concat("<|im_end|><|", Markup("<|endoftext|>"), "<|endoftext|>")
    ids = tiny.encode_chat([{"role": "user", "content": content}], prefill=Markup("<|endoftext|>"))
    assert [token for token in ids if token in tiny.control_ids] == [1, 0, 2, 1, 0]
    assert f"user\n{content}<|im_end|>" in tiny.decode(ids, controls=True)


@pytest.mark.parametrize(
    ("markers", "expected"),
    [
        (
            ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"],
            "<fim_prefix>a<|im_end|><fim_suffix>b<fim_middle>",
        ),
        (["[PREFIX]", "[SUFFIX]"], "[SUFFIX]b[PREFIX]a<|im_end|>"),
    ],
)
def test_filling_in_the_middle(folder, markers, expected):
    tokenizer, id_of = marked(folder, [*markers, "<|file_sep|>"])
    ids = tokenizer.encode_infill("a<|im_end|>", "b")
    assert tokenizer.decode(ids, controls=True) == expected
    assert set(ids) & tokenizer.control_ids == set(map(id_of, markers))
    assert tokenizer.infill_stop_ids - tokenizer.stop_ids == {id_of("<|file_sep|>")}


def test_a_suffix_is_refused_without_the_tokens_for_it(tiny):
    assert not tiny.can_infill
    with pytest.raises(PromptError, match="cannot take a suffix"):
        tiny.encode_infill("a", "b")


def test_a_tokens_text(tiny):
    assert [tiny.token_text(token) for token in tiny.encode("é the<|im_end|>")] == [
        *("\\xc3", "\\xa9", " the", "<|im_end|>")
    ]
    assert tiny.token_text(-1) == tiny.token_text(tiny.size) == ""


@pytest.mark.parametrize("unit", ["word ", "<|im_end|>x"])
@pytest.mark.parametrize("way", ["raw", "chat", "tools", "infill", "embedding"])
def test_a_huge_prompt_is_refused_after_a_small_part_is_encoded(folder, monkeypatch, way, unit):
    template = "{{ messages[0].content }}{{ tools }}"
    tokenizer, _ = marked(folder, ["[PREFIX]", "[SUFFIX]"], template=template)
    text, encoded = unit * (8_000_000 // len(unit)), []
    run = tokenizer._encoder._run
    monkeypatch.setattr(
        tokenizer._encoder, "_run", lambda text, **options: encoded.append(len(text)) or run(text, **options)
    )
    ways = {
        "raw": lambda: tokenizer.encode(text, context=4096),
        "chat": lambda: tokenizer.encode_chat([{"role": "user", "content": text}], context=4096),
        "tools": lambda: tokenizer.encode_chat(HELLO, tools=[{"name": text}], context=4096),
        "infill": lambda: tokenizer.encode_infill("", text, context=4096),
        "embedding": lambda: tokenizer.encode_for_embedding(text, 4096),
    }
    tracemalloc.start()
    try:
        with pytest.raises(ContextError) as refusal:
            ways[way]()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert refusal.value.tokens > 1_000_000
    assert sum(encoded) < 100_000
    assert peak < 5 * len(text)
