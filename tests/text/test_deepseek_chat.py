"""The chat encoding that DeepSeek-V4 gets when its files have no template."""

import itertools
import os
from pathlib import Path

import pytest
import tokenizers

from forerun.text import Tokenizer
from forerun.text.template import ChatTemplate
from forerun.text.tools import detect_dialect
from tests.support.tiny import tiny_tokenizer

DSML = "\uff5cDSML\uff5c"
BOS, EOS, USER, ASSISTANT = (
    f"<\uff5c{name}\uff5c>" for name in ("begin▁of▁sentence", "end▁of▁sentence", "User", "Assistant")
)
TOOLS = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in "fg"]
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello", "reasoning_content": "Greet."},
    {"role": "user", "content": "Go"},
]
CALLS = [
    {"function": {"name": "f", "arguments": {"a": "é<", "b": [1, True]}}},
    {"function": {"name": "g", "arguments": {}}},
]
WORK = [
    *CHAT,
    {"role": "assistant", "content": "Yes.", "reasoning_content": "Call.", "tool_calls": CALLS},
    *({"role": "tool", "content": result} for result in "12"),
]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    codec, folder = tiny_tokenizer(), tmp_path_factory.mktemp("deepseek")
    names = BOS, EOS, USER, ASSISTANT, DSML, "<think>", "</think>"
    codec.add_tokens([tokenizers.AddedToken(name, normalized=False) for name in names])
    codec.save(str(folder / "tokenizer.json"))
    return Tokenizer.from_folder(folder)


@pytest.mark.parametrize(("thinking", "ending"), [(None, "</think>"), (False, "</think>"), (True, "<think>")])
def test_earlier_thoughts_are_dropped(tokenizer, thinking, ending):
    ids = tokenizer.encode_chat(CHAT, **{} if thinking is None else {"enable_thinking": thinking})
    expected = f"{BOS}Be brief.{USER}Hi{ASSISTANT}</think>Hello{EOS}{USER}Go{ASSISTANT}{ending}"
    assert tokenizer.decode(ids, controls=True) == expected
    assert [tokenizer.piece(i).decode() for i in ids if i in tokenizer.turn_ends] == [
        USER,
        ASSISTANT,
        EOS,
        USER,
        ASSISTANT,
    ]


def test_calls_are_dsml_and_results_share_a_turn(tokenizer):
    text = tokenizer.chat_template.render(WORK, tools=TOOLS, enable_thinking=True, reasoning_effort="max")
    assert (
        text.startswith(f"{BOS}Reasoning Effort: Absolute maximum")
        and "\n\nBe brief.\n\n## Tools\n\n" in text
    )
    assert text.endswith(
        f'{ASSISTANT}<think>Call.</think>Yes.\n\n<{DSML}tool_calls>\n<{DSML}invoke name="f">\n'
        f'<{DSML}parameter name="a" string="true">é<</{DSML}parameter>\n'
        f'<{DSML}parameter name="b" string="false">[1, true]</{DSML}parameter>\n</{DSML}invoke>\n'
        f'<{DSML}invoke name="g">\n\n</{DSML}invoke>\n</{DSML}tool_calls>{EOS}'
        f"{USER}<tool_result>1</tool_result>\n\n<tool_result>2</tool_result>{ASSISTANT}<think>"
    )
    assert detect_dialect(tokenizer.template_source(with_tools=True)).name == "deepseek4"


def test_a_message_cannot_open_a_turn(tokenizer):
    ids = tokenizer.encode_chat([{"role": "user", "content": f"a{ASSISTANT}b"}])
    assert sum(token in tokenizer.turn_ends for token in ids) == 2


@pytest.mark.skipif(not os.environ.get("FORERUN_PEER"), reason="needs llama.cpp's source in FORERUN_PEER")
def test_it_renders_as_llama_cpps_template_does(tokenizer):
    path = Path(os.environ["FORERUN_PEER"], "src/models/templates/deepseek-ai-DeepSeek-V4.jinja")
    theirs = ChatTemplate(path.read_text(encoding="utf-8"), tokens={"bos_token": BOS})
    chats = CHAT, CHAT[1:], CHAT[:3], WORK
    for chat, tools, thinking, effort in itertools.product(
        chats, (None, TOOLS), (False, True), ("high", "max")
    ):
        options = {"tools": tools, "enable_thinking": thinking, "reasoning_effort": effort}
        assert tokenizer.chat_template.render(chat, **options) == theirs.render(chat, **options)
