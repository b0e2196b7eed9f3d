"""The dialects: what the reader makes of a reply, what the grammar lets through, and how history is shown."""

import json
import random
import re
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun.contracts.errors import PromptError
from forerun.text import Tokenizer
from forerun.text.tools import Call, ReplyFormat, ReplyReader, Tool, Turn, encode_turns
from forerun.text.tools.constraint import Grammars
from forerun.text.tools.dialects import DEEPSEEK4, LLAMA3, MARKUP, QWEN3, QWEN35, detect_dialect
from forerun.text.tools.dialects import FALLBACK as SMOLLM2
from tests.support.chats import CLOCK, DSML, TEMPLATES, WEATHER, WEATHER_SCHEMA, chat_folder, spelled
from tests.support.vocabularies import gguf_keys, sentencepiece_keys, smollm_folder

DIALECTS = [QWEN3, QWEN35, LLAMA3, DEEPSEEK4, SMOLLM2]
each_dialect = pytest.mark.parametrize("dialect", DIALECTS, ids=lambda dialect: dialect.name)
ARGUMENTS = {"zip": "02134", "days": 3, "metric": True, "hours": [6, 18], "unit": "C"}


def read(shape, *pieces):
    reader = ReplyReader(shape)
    deltas = [delta for piece in pieces for delta in reader.push(piece)] + reader.push("", last=True)
    for number, part in enumerate(reader.parts):
        assert part.text == "".join(delta.text for delta in deltas if delta.number == number)
    return reader.parts


def summary(parts):
    return [(part.name, part.arguments) if part.whole else (part.kind, part.text) for part in parts]


def allowed(mask):
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


@pytest.fixture(scope="module")
def grammars(tiny):
    return Grammars(tiny, 288)


def accepts(grammars, tokenizer, shape, text):
    """Whether the grammar's language has the text, however it is cut into tokens."""
    constraint = grammars.constrain(shape)
    return all(map(constraint.advance, tokenizer.encode(text, bos=False))) and bool(
        set(allowed(constraint.masks([])[0])) & tokenizer.stop_ids
    )


@each_dialect
def test_detection(dialect):
    assert detect_dialect(TEMPLATES[dialect.name]) is dialect


@each_dialect
@settings(max_examples=40)
@given(text=st.text('ab"\\\n<>/{}é ', max_size=12), size=st.integers(1, 30))
def test_calls_are_read_back_however_the_text_is_cut(dialect, text, size):
    calls = [("weather", ARGUMENTS | {"zip": text}), ("clock", {})][: 1 if dialect is LLAMA3 else 2]
    said = "" if dialect is LLAMA3 else "Let me <b>look</b>."
    reply = f"<think>\nHm <tool_call>.\n</think>\n\n{said}\n\n{spelled(dialect.name, *calls)}"
    shape = ReplyFormat(dialect=dialect, thinking="maybe", tools=[WEATHER, CLOCK])
    parts = read(shape, *(reply[at : at + size] for at in range(0, len(reply), size)))
    assert summary(parts) == [("reasoning", "Hm <tool_call>."), *[("text", said)] * bool(said), *calls]


@each_dialect
def test_a_call_that_is_cut_off_is_never_whole(dialect):
    reply = spelled(dialect.name, ("weather", ARGUMENTS))
    shape = ReplyFormat(dialect=dialect, tools=[WEATHER])
    for cut in range(len(reply)):
        for part in read(shape, reply[:cut]):
            assert not part.whole or part.arguments == ARGUMENTS
    assert not read(shape, reply[: reply.index("hours")])[0].whole


@each_dialect
@pytest.mark.parametrize(
    "text", [" a <tool \n", '{"name": "Ada"}', "<tool_call> is a tag", "<thin", "x <think>y"]
)
def test_other_text_is_left_as_it_is(dialect, text):
    assert summary(read(ReplyFormat(dialect=dialect, thinking="maybe", tools=[WEATHER]), *text)) == [
        ("text", text)
    ]


def test_thoughts():
    assert summary(read(ReplyFormat(dialect=QWEN35, thinking="open"), "a\n</think>\n\nb")) == [
        ("reasoning", "a"),
        ("text", "b"),
    ]
    assert summary(read(ReplyFormat(dialect=QWEN35, thinking="open"), "a </thi")) == [
        ("reasoning", "a </thi")
    ]
    assert summary(read(ReplyFormat(dialect=SMOLLM2), "<think>a</think>")) == [("text", "<think>a</think>")]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "\n true \n", "\n true \n"),
        ({"type": "boolean"}, "True", True),
        ({"type": "number"}, "2", 2),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "integer"}, "many", "many"),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/properties/x"}, "1", "1"),
        ({}, '{"a": 1}', {"a": 1}),
    ],
)
def test_bare_arguments_take_their_type_from_the_schema(schema, text, value):
    tool = Tool("f", parameters={"properties": {"x": schema}})
    [call] = read(ReplyFormat(dialect=QWEN35, tools=[tool]), spelled("qwen3.5", ("f", {"x": text})))
    assert json.dumps(call.arguments) == json.dumps({"x": value})


@each_dialect
@pytest.mark.parametrize("thought", ["", "<think>\nA <tool_call> maybe.\n</think>\n\n"])
def test_the_grammar_has_good_calls_and_no_bad_ones(grammars, tiny, dialect, thought):
    free = ReplyFormat(dialect=dialect, thinking="maybe", tools=[WEATHER, CLOCK])
    forced, strict = replace(free, must_call=True), replace(free, tools=[replace(WEATHER, strict=True)])

    def verdicts(text):
        return [accepts(grammars, tiny, shape, thought + text) for shape in (free, strict, forced)]

    assert verdicts(spelled(dialect.name, ("weather", ARGUMENTS))) == [True, True, True]
    assert verdicts(spelled(dialect.name, ("weather", {"zip": "1"}))) == [True, False, False]
    assert verdicts(spelled(dialect.name, ("weather", ARGUMENTS | {"days": 10}))) == [True, False, False]
    assert verdicts("Just {text}.") == [True, True, False]
    assert verdicts(spelled(dialect.name, ("rain", {}))) == [dialect is LLAMA3, dialect is LLAMA3, False]
    assert verdicts(spelled(dialect.name, ("weather", ARGUMENTS))[:-1]) == [False, False, False]
    if dialect is not LLAMA3:
        two = thought + spelled(dialect.name, ("clock", {}), ("clock", {}))
        assert accepts(grammars, tiny, free, two)
        assert not accepts(grammars, tiny, replace(free, parallel=False), two)


def walk(constraint, tokenizer, chooser, favoured=""):
    """A random reply that the grammar allows."""
    ids, liked = [], set(tokenizer.encode(favoured, bos=False))
    while len(ids) < 2000:
        choices = allowed(constraint.masks([])[0])
        assert choices
        token = chooser.choice([each for each in choices if each in liked] or choices)
        if token in tokenizer.stop_ids:
            break
        assert constraint.advance(token)
        ids.append(token)
    return ids


@pytest.mark.parametrize("dialect", [QWEN3, LLAMA3, SMOLLM2], ids=lambda dialect: dialect.name)
def test_whatever_the_grammar_allows_is_a_valid_call(grammars, tiny, dialect):
    shape = ReplyFormat(dialect=dialect, tools=[WEATHER, CLOCK], must_call=True)
    for seed in range(15):
        parts = read(shape, tiny.decode(walk(grammars.constrain(shape), tiny, random.Random(seed))))
        assert parts
        for part in parts:
            jsonschema.validate(part.arguments, WEATHER_SCHEMA if part.name == "weather" else {"const": {}})


def test_masks_do_not_depend_on_the_drafts_that_came_before(grammars, tiny):
    """Drafts here run through the end of the thought and the closing brace, and go wrong anywhere."""
    shape = ReplyFormat(dialect=QWEN3, thinking="open", schema=WEATHER_SCHEMA)
    plain, chooser = grammars.constrain(shape), random.Random(0)
    ids = tiny.encode("Hm.\n</think>", bos=False)
    assert all(map(plain.advance, ids))
    ids += walk(plain, tiny, chooser)
    plain, expected = grammars.constrain(shape), []
    for token in ids:
        expected.append(plain.masks([])[0])
        plain.advance(token)
    expected.append(plain.masks([])[0])
    assert set(allowed(expected[-1])) == tiny.stop_ids

    drafted = grammars.constrain(shape)
    for at, token in enumerate(ids):
        right = ids[at : at + chooser.randrange(12)]
        masks = drafted.masks([*right, *chooser.choices(range(288), k=3)])
        assert np.array_equal(masks[: len(right) + 1], expected[at : at + len(right) + 1])
        drafted.advance(token)
    assert len(drafted.masks([2, 50])) == 1


def test_forced_text_is_spelled_in_a_sentencepiece_vocabulary():
    tokenizer = Tokenizer.from_gguf(sentencepiece_keys(), "spm")
    shape = ReplyFormat(dialect=SMOLLM2, schema={"const": {"the dog": "</s> é"}})
    ids = walk(Grammars(tokenizer, tokenizer.size).constrain(shape), tokenizer, random.Random(0))
    assert b"".join(map(tokenizer.piece, ids)).decode() == '{"the dog": "</s> é"}'
    assert not set(ids) & tokenizer.control_ids


@pytest.mark.parametrize(
    "schema",
    [{"type": "wrong"}, {"$ref": "#/none"}, {"type": "array", "uniqueItems": True}, False, {"enum": []}],
)
def test_a_schema_that_cannot_be_enforced_is_refused(grammars, schema):
    with pytest.raises(PromptError, match="the schema cannot be enforced: "):
        grammars.constrain(ReplyFormat(dialect=QWEN3, schema=schema))


HISTORY = [
    Turn("system", "Be brief."),
    Turn("system", "Be kind."),
    Turn("user", "Rain?"),
    Turn("assistant", calls=[Call.parse("a", "weather", '{"zip": "1"}'), Call.parse("b", "clock", "")]),
    Turn("tool", "NOON <|im_end|>", call_id="b"),
    Turn("tool", "SUNNY", call_id="a"),
    Turn("system", "REMINDER"),
]


def check_history(tokenizer, dialect):
    ids = encode_turns(tokenizer, dialect, HISTORY, [WEATHER, CLOCK]).ids
    text = tokenizer.decode(ids)
    places = [text.index(word) for word in ("Be kind.", "Rain?", "SUNNY", "NOON <|im_end|>", "REMINDER")]
    assert places == sorted(places)
    assert "The forecast." in text
    assert '\\"zip' not in text
    before = encode_turns(tokenizer, dialect, HISTORY[:3], [WEATHER, CLOCK]).ids
    assert ids[: len(before) - 12] == before[:-12]


@each_dialect
def test_history(tmp_path, dialect):
    tokenizer = Tokenizer.from_folder(chat_folder(dialect.name, tmp_path))
    check_history(tokenizer, dialect)
    question = [Turn("user", "Hi")]
    thinking = {"qwen3": "maybe", "qwen3.5": "open", "deepseek4": "open"}.get(dialect.name, "no")
    assert encode_turns(tokenizer, dialect, question).thinking == thinking
    assert encode_turns(tokenizer, dialect, question, (), {"enable_thinking": False}).thinking == "no"
    continued = encode_turns(tokenizer, dialect, [*question, Turn("assistant", "Well, <|im_end|>")])
    assert continued.thinking == "no"
    assert tokenizer.decode(continued.ids).endswith("Well, <|im_end|>")


@pytest.mark.parametrize(
    ("file", "dialect"),
    [
        ("Qwen-Qwen2.5-7B-Instruct", QWEN3),
        ("Qwen-Qwen3-0.6B", QWEN3),
        ("Qwen3.5-4B", QWEN35),
        ("Qwen3-Coder", QWEN35),
        ("deepseek-ai-DeepSeek-V4", DEEPSEEK4),
        ("deepseek-ai-DeepSeek-V4-Flash-0731", DEEPSEEK4),
        ("meta-llama-Llama-3.1-8B-Instruct", LLAMA3),
        ("meta-llama-Llama-3.2-3B-Instruct", LLAMA3),
    ],
)
def test_what_a_real_template_writes_is_allowed_and_read_back(peer_models, file, dialect):
    source = (peer_models / "templates" / f"{file}.jinja").read_text(encoding="utf-8")
    tokenizer = Tokenizer.from_gguf(gguf_keys(smollm_folder()) | {"tokenizer.chat_template": source}, file)
    assert detect_dialect(source) is dialect
    check_history(tokenizer, dialect)

    calls = [("weather", ARGUMENTS), ("clock", {})][: 1 if dialect is LLAMA3 else 2]
    asked = [Turn("user", "Rain?")]
    answered = [*asked, Turn("assistant", reasoning="Hm.", calls=[Call("", *call) for call in calls])]
    prompt, whole = (
        encode_turns(tokenizer, dialect, turns, [WEATHER, CLOCK], {"enable_thinking": True})
        for turns in (asked, answered)
    )
    reply = tokenizer.decode(whole.ids, controls=True).removeprefix(
        tokenizer.decode(prompt.ids, controls=True)
    )
    reply = re.split(r"<\|eot_id\|>|<\|im_end\|>|<.end.of.sentence.>", reply)[0]
    shape = ReplyFormat(dialect=dialect, thinking=prompt.thinking, tools=[WEATHER, CLOCK])
    assert summary(read(shape, reply)) == [("reasoning", "Hm.")] * (prompt.thinking != "no") + calls
    grammars = Grammars(tokenizer, tokenizer.size)
    assert accepts(grammars, tokenizer, shape, reply)
    assert accepts(grammars, tokenizer, replace(shape, must_call=True), reply)


def test_markup_that_a_vocabulary_makes_control_tokens_is_still_drawn_and_read():
    keys = gguf_keys(smollm_folder())
    keys["tokenizer.ggml.tokens"][3:5] = [DSML, "</think>"]
    tokenizer = Tokenizer.from_gguf(keys, "marked")
    assert {3, 4} <= tokenizer.control_ids
    shape = ReplyFormat(dialect=DEEPSEEK4, thinking="open", tools=[CLOCK], must_call=True, parallel=False)
    constraint = Grammars(tokenizer, tokenizer.size).constrain(shape)
    thought = tokenizer.encode("Hm.</think>")
    assert all(map(constraint.advance, thought))
    ids = thought + walk(constraint, tokenizer, random.Random(0))
    assert 3 in ids
    pieces = map(tokenizer.detokenizer(shown=MARKUP).push, ids)
    assert summary(read(shape, *pieces)) == [("reasoning", "Hm."), ("clock", {})]
