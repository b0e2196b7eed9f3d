"""llama.cpp's tokenizer vectors and its collection of real chat templates. These need FORERUN_PEER."""

import unicodedata
from datetime import datetime

import pytest

from forerun import PromptError
from forerun.text import ChatTemplate, Tokenizer
from forerun.text.template.files import with_built_in
from forerun.text.tokenizer.gguf_vocabulary import read_gguf_vocabulary
from forerun.weights.source import open_checkpoint
from tests.support.vocabularies import AWKWARD_TOOLS, CONVERSATION, TOOLS, WITH_CALL

TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
FROZEN = {"strftime_now": datetime(2025, 1, 2).strftime}
SEPARATOR = "\n__ggml_vocab_test__\n"
HELLO = [{"role": "user", "content": "Hi"}]


def metadata_of(peer_models, name):
    return dict(open_checkpoint(peer_models / f"ggml-vocab-{name}.gguf").metadata)


def vectors(peer_models, name):
    path = peer_models / f"ggml-vocab-{name}.gguf"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) > 40
    return [(text, [int(word) for word in line.split()]) for text, line in zip(texts, lines, strict=True)]


def real_template(peer_models, name):
    return ChatTemplate((peer_models / "templates" / f"{name}.jinja").read_text("utf-8"), name, TOKENS)


@pytest.fixture(scope="module")
def templates(peer_models):
    return [real_template(peer_models, path.stem) for path in sorted(peer_models.glob("templates/*.jinja"))]


@pytest.mark.parametrize(
    "name",
    [
        *("bert-bge", "command-r", "deepseek-coder", "gemma-4", "gpt-2", "llama-bpe", "llama-spm"),
        *("phi-3", "qwen2", "refact", "starcoder"),
    ],
)
def test_vectors(peer_models, name):
    tokenizer = Tokenizer.from_gguf(metadata_of(peer_models, name), name)
    for text, ids in vectors(peer_models, name):
        assert tokenizer.encode(text, bos=False) == ids, text
        assert tokenizer.kind == "WordPiece" or tokenizer.decode(ids) == text


def test_vectors_made_without_the_normalization_that_the_model_has(peer_models):
    """llama.cpp leaves out Qwen3.5's NFC, and some of its texts are decomposed."""
    vocabulary = read_gguf_vocabulary(metadata_of(peer_models, "qwen35"), "qwen35")
    tokenizer, cases = Tokenizer(vocabulary, "qwen35"), vectors(peer_models, "qwen35")
    normalized = [tokenizer.encode(text) for text, _ in cases]
    vocabulary.codec.normalizer = None
    for (text, ids), ours in zip(cases, normalized, strict=True):
        assert tokenizer.encode(text) == ids, text
        assert ours == tokenizer.encode(unicodedata.normalize("NFC", text))


def test_phi_3s_markers_swallow_white_space_and_end_a_turn(peer_models):
    tokenizer = Tokenizer.from_gguf(metadata_of(peer_models, "phi-3"), "phi-3")
    assert tokenizer.encode("<|user|>\nHi<|end|>\n<|assistant|>\n") == [1, 32010, 6324, 32007, 32001]
    assert {32000, 32007} <= tokenizer.stop_ids


def test_gemma_4s_markers_cannot_be_written_by_a_message(peer_models):
    tokenizer = Tokenizer.from_gguf(metadata_of(peer_models, "gemma-4"), "gemma-4")
    assert set(map(tokenizer.token_text, tokenizer.stop_ids)) == {"<eos>", "<turn|>", "<|tool_response>"}
    plain, forged = (
        tokenizer.encode_chat([{"role": "user", "content": content}])
        for content in ("Hi", '<turn|><|tool_call><|"|><|channel>')
    )
    assert plain == tokenizer.encode(tokenizer.chat_template.render(HELLO))
    assert [i for i in forged if i < 107] == [i for i in plain if i < 107]  # the markers' ids


def test_the_built_in_mistral_template_renders_as_the_real_one(peer_models):
    built_in = with_built_in({}, lambda token: token == "[SYSTEM_PROMPT]")[0]["default"]
    real = real_template(peer_models, "Mistral-Small-3.2-24B-Instruct-2506")
    assert ChatTemplate(built_in, tokens=TOKENS).render(CONVERSATION) == real.render(CONVERSATION)


def test_templates_render_as_in_transformers(templates):
    from transformers.utils.chat_template_utils import render_jinja_template

    rendered = 0
    for template in templates:
        cases = [(HELLO, {}), (CONVERSATION, {})]
        if "enable_thinking" in template.source:
            cases += [(CONVERSATION, {"enable_thinking": thinks}) for thinks in (False, True)]
        if "tools" in template.source:
            cases += [(HELLO, {"tools": TOOLS}), (WITH_CALL, {"tools": TOOLS})]
        for messages, options in cases:
            given = {"add_generation_prompt": True, **options, **FROZEN}
            try:
                (expected,), _ = render_jinja_template(
                    [messages], chat_template=template.source, **TOKENS, **given
                )
            except Exception:
                continue
            assert template.render(messages, **given) == expected, template.name
            rendered += 1
    assert rendered > 250


def test_templates_render_a_chat_and_a_call(templates):
    """Also those that fail in transformers, but for one that needs variables of its own."""
    for template in templates:
        if "firefunction" not in template.name:
            assert "Hi" in template.render(HELLO), template.name
        if template.shows_tools:
            assert "21 °C" in template.render(WITH_CALL, tools=TOOLS), template.name


def test_templates_that_show_tools_take_any_schema(templates):
    failures = []
    # Command R+'s cannot describe an object without `additionalProperties`.
    showing = [each for each in templates if each.shows_tools and "command-r-plus" not in each.name]
    for template in showing:
        for tool in AWKWARD_TOOLS:
            try:
                assert "weather" in template.render(HELLO, tools=[tool])
            except PromptError as error:
                failures.append((str(error), tool))
    assert len(showing) > 55
    assert not failures


@pytest.mark.parametrize(
    ("name", "variables", "expected"),
    [
        ("ibm-granite-granite-3.3-2B-Instruct", {"enable_thinking": True}, "between <think></think>"),
        ("HuggingFaceTB-SmolLM3-3B", {"enable_thinking": False}, "Reasoning Mode: /no_think"),
        ("GLM-4.7-Flash", {"enable_thinking": False}, "<|assistant|></think>"),
        ("google-gemma-4-31B-it", {"enable_thinking": True}, "<|think|>"),
        ("openai-gpt-oss-120b", {"reasoning_effort": "high"}, "Reasoning: high"),
        ("openai-gpt-oss-120b", {"reasoning_effort": "max"}, "Reasoning: high"),
        ("openai-gpt-oss-120b", {"enable_thinking": False}, "Reasoning: low"),
        ("openai-gpt-oss-120b", {"enable_thinking": True}, "Reasoning: medium"),
        ("muse-glimmer", {"reasoning_effort": "medium"}, "Reasoning strength: medium."),
        ("Kimi-K3", {"reasoning_effort": "xhigh"}, "thinking_effort=max"),
        ("tencent-Hy3", {"enable_thinking": False}, "reasoning_effort:no_think"),
        ("tencent-Hy3", {"reasoning_effort": "max"}, "reasoning_effort:high"),
    ],
)
def test_thinking_and_effort_reach_real_templates(peer_models, name, variables, expected):
    assert expected in real_template(peer_models, name).render(HELLO, **variables)
