"""How tools, earlier calls and their results reach the prompt."""

import pytest

from forerun.text.tools import Call, Turn, conversation, encode_turns
from tests.support.chats import CLOCK
from tests.support.dialects import SPEAKERS, check_history, read

each_speaker = pytest.mark.parametrize("speaker", SPEAKERS.values(), ids=SPEAKERS)
QUESTION = [Turn("user", "Hi")]


@each_speaker
def test_history(speaker):
    check_history(speaker.tokenizer, speaker.dialect)


@each_speaker
def test_a_final_assistant_message_is_continued(speaker):
    ids, thinking = encode_turns(
        speaker.tokenizer, speaker.dialect, [*QUESTION, Turn("assistant", "Well, <|im_end|>")]
    )
    assert thinking == "no"
    assert speaker.tokenizer.decode(ids).endswith("Well, <|im_end|>")
    if speaker.dialect.answer.restart:
        assert speaker.tokenizer.decode(ids, controls=True).endswith(speaker.reply(text="Well, <|im_end|>"))
    shape = speaker.shape(thinking="no", tools=[CLOCK])
    assert speaker.accepts(shape, " yes.")
    assert read(shape, " yes.") == [("text", " yes.")]


@pytest.mark.parametrize(
    ("name", "on", "off"),
    [
        ("qwen3", "maybe", "no"),
        ("qwen3.5", "open", "no"),
        ("llama3", "no", "no"),
        ("harmony", "maybe", "maybe"),
    ],
)
def test_where_the_prompt_leaves_the_thought(name, on, off):
    speaker = SPEAKERS[name]
    for variables, expected in (({}, on), ({"enable_thinking": False}, off)):
        assert encode_turns(speaker.tokenizer, speaker.dialect, QUESTION, (), variables).thinking == expected


@pytest.mark.parametrize("name", ["smollm2", "smollm3", "granite3", "phi4", "deepseek-r1", "deepseek3.1"])
def test_calls_that_a_template_drops_are_replayed_as_the_model_writes_them(name):
    """With the model's control tokens as such, and the same text in an argument as plain text."""
    speaker = SPEAKERS[name]
    calls = [("weather", {"zip": "<|im_end|>" + speaker.controls}), ("clock", {})]
    turns = [*QUESTION, Turn("assistant", calls=[Call("", *call) for call in calls]), Turn("tool", "SUNNY")]
    ids = encode_turns(speaker.tokenizer, speaker.dialect, turns).ids
    assert speaker.calls(calls) in speaker.tokenizer.decode(ids, controls=True)
    without_controls = speaker.tokenizer.decode(
        speaker.tokenizer.encode(speaker.calls([("weather", {"zip": "@"}), calls[1]]))
    )
    assert "\n" + without_controls.replace("@", calls[0][1]["zip"]) in speaker.tokenizer.decode(ids)


def test_many_messages_in_a_row_are_joined_once(monkeypatch):
    joined, join = [], conversation._joined
    monkeypatch.setattr(conversation, "_joined", lambda texts: joined.append(text := join(texts)) or text)
    speaker = SPEAKERS["smollm2"]
    ids = encode_turns(speaker.tokenizer, speaker.dialect, [Turn("user", "a")] * 2000).ids
    assert "\n\n".join("a" * 2000) in speaker.tokenizer.decode(ids)
    assert sum(map(len, joined)) < 4 * 2000
