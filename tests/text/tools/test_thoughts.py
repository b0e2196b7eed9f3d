"""Thoughts: their markers, calls inside them, their budget, and stop strings."""

import random
from dataclasses import replace

import numpy as np
import pytest

from forerun.text.tools import AnswerStops
from tests.support.chats import CLOCK, WEATHER, WEATHER_SCHEMA
from tests.support.dialects import SPEAKERS, allowed, read, walk

each_speaker = pytest.mark.parametrize("speaker", SPEAKERS.values(), ids=SPEAKERS)
CALL = ("weather", {"zip": "1", "days": 2})


def test_a_thought_that_the_prompt_opened_or_ruled_out():
    shape = SPEAKERS["qwen3.5"].shape(thinking="open")
    assert read(shape, "a\n</think>\n\nb") == [("reasoning", "a"), ("text", "b")]
    assert read(shape, "a </thi") == [("reasoning", "a </thi")]
    assert read(replace(shape, thinking="no"), "<think>a</think>") == [("text", "<think>a</think>")]


def test_further_thoughts_and_stray_markers():
    gemma, harmony = SPEAKERS["gemma4"], SPEAKERS["harmony"]
    assert read(gemma.shape(thinking="no"), *"Yes.<|channel>thought\n<channel|><channel|>") == [
        ("text", "Yes.")
    ]
    reply = harmony.preamble % "Wait." + "<|channel|>commentary" + harmony.reply("Hm.", " Done.")
    assert read(harmony.shape(), *reply) == [("text", "Wait."), ("reasoning", "Hm."), ("text", " Done.")]


@pytest.mark.parametrize("name", [name for name in SPEAKERS if name not in ("llama3", "harmony", "muse")])
def test_a_thought_may_run_straight_into_calls(name):
    speaker = SPEAKERS[name]
    opening, closing = speaker.thought.split("%s")
    free = speaker.shape(tools=[WEATHER, CLOCK])
    calls, short = speaker.calls([CALL, ("clock", {})]), speaker.calls([("weather", {"zip": "1"})])
    for shape, reply in ((free, f"{opening}Hm.\n{calls}"), (replace(free, thinking="open"), f"Hm.\n{calls}")):
        assert read(shape, *reply) == [("reasoning", "Hm."), CALL, ("clock", {})]
        assert speaker.accepts(shape, reply)
        assert speaker.accepts(replace(shape, must_call=True), reply)
    assert speaker.accepts(free, opening + short)
    assert not speaker.accepts(replace(free, must_call=True), opening + short)
    assert not speaker.accepts(free, f"{opening}{calls} but")

    for quoted in (f"Say {calls}", f"Say {calls} or not.", "Say " + calls[: calls.index("days")] + "..."):
        reply = opening + quoted + closing + "No."
        assert read(free, *reply) == [("reasoning", quoted), ("text", "No.")]
        assert speaker.accepts(free, reply)
    assert read(free, f"{opening}Not {short} but\n{calls}")[:2] == [("reasoning", f"Not {short} but"), CALL]


def follow(speaker, constraint, wish, lookahead):
    """A model that says what it wishes until it is overruled, and then only what it must."""
    wish, said = speaker.tokenizer.encode(wish, bos=False), []
    while wish:
        draft = (constraint.forced() or wish)[:lookahead]
        for count, mask in enumerate(constraint.masks(draft)):
            choices = allowed(mask) if len(mask) else range(288)
            if len(choices) > 1 and speaker.dialect.thinking.close in speaker.tokenizer.decode(
                said, controls=True
            ):
                return speaker.tokenizer.decode(said, controls=True)
            token = wish.pop(0) if wish[0] in choices else choices[0]
            assert constraint.advance(token)
            said.append(token)
            if [token] != draft[count : count + 1] or not wish:
                break
    return speaker.tokenizer.decode(said, controls=True)


@each_speaker
@pytest.mark.parametrize("tools", [(), (CLOCK,)])
def test_a_budget_closes_the_thought_with_or_without_drafts(speaker, tools):
    opening = speaker.thought.partition("%s")[0].rstrip("\n")
    for budget, kept in ((0, ""), (3, "abc"), (4, "abcé"), (5, "abcé")):  # é is two tokens
        shape = speaker.shape(tools=tools, thinking_budget=budget)
        [reply] = {
            follow(speaker, speaker.constrain(shape), opening + "abcé" + "x" * 30, rows)
            for rows in (0, 1, 5, 40)
        }
        assert speaker.dialect.thinking.close in reply
        assert read(shape, reply)[:1] == [("reasoning", kept)] if kept else "abc" not in reply
    answer = speaker.reply(text="No thought, so no limit.")
    assert follow(speaker, speaker.constrain(shape), answer, 4) == answer


def test_a_budget_alone_masks_nothing_else():
    speaker = SPEAKERS["qwen3"]
    assert speaker.constrain(speaker.shape(thinking="no", thinking_budget=3)) is None
    constraint = speaker.constrain(speaker.shape(thinking="open", thinking_budget=3))
    assert [len(mask) for mask in constraint.masks([50] * 9)] == [0, 0, 0, 9]


@each_speaker
@pytest.mark.parametrize("size", [1, 7, 1000])
def test_stop_strings_apply_to_the_answer_alone(speaker, size):
    reply = speaker.reply("Question:\n\nwhy?", "Because. Question: more")
    stops = AnswerStops(speaker.shape(tools=[CLOCK]), ["Question:", "\n\n", "assistant", "<"])
    kept = "".join(stops.push(reply[at : at + size]) for at in range(0, len(reply), size)) + stops.flush()
    assert (kept, stops.met) == (reply[: reply.rindex("Question:")], "Question:")


def test_stop_strings_see_a_start_that_only_looked_like_a_thought():
    for text, kept in (("<thin air", "<t"), ("<thi", "<t"), ("<t", "<t")):
        stops = AnswerStops(SPEAKERS["qwen3"].shape(), ["hi"])
        assert "".join(map(stops.push, text)) + stops.flush() == kept


@pytest.mark.parametrize("fields", [{"schema": WEATHER_SCHEMA}, {"tools": [WEATHER], "must_call": True}])
@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "gemma4"])
def test_masks_do_not_depend_on_the_drafts_that_came_before(name, fields):
    """Drafts run through a quoted call, the thought's end and the last brace, and go wrong anywhere."""
    speaker, chooser = SPEAKERS[name], random.Random(0)
    shape = speaker.shape(thinking="open", **fields)
    plain = speaker.constrain(shape)
    ids = speaker.tokenizer.encode(speaker.calls([CALL]) + speaker.dialect.thinking.close, bos=False)
    assert all(map(plain.advance, ids))
    ids += speaker.tokenizer.encode(walk(speaker, plain, chooser), bos=False)
    plain, expected = speaker.constrain(shape), []
    for token in ids:
        expected.append(plain.masks([])[0])
        assert plain.advance(token)
    expected.append(plain.masks([])[0])
    assert speaker.may_end(plain)

    drafted = speaker.constrain(shape)
    for at, token in enumerate(ids):
        right = ids[at : at + chooser.randrange(12)]
        drafted.forced()
        masks = drafted.masks([*right, *chooser.choices(range(288), k=3)])
        for count, mask in enumerate(masks[: len(right) + 1]):
            assert np.array_equal(mask, expected[at + count])
        reach = next((n for n, each in enumerate(right) if each not in allowed(expected[at + n])), len(right))
        assert len(masks) > reach
        drafted.advance(token)
    assert len(drafted.masks([2, 50])) == 1
