"""Every dialect: what the reader makes of a reply, and what the grammar lets through."""

import json
import random
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun.text.tools import Tool, detect_dialect
from forerun.text.tools.dialects import DIALECTS
from tests.support.chats import CLOCK, DSML, WEATHER
from tests.support.dialects import SPEAKERS, read, walk

each_speaker = pytest.mark.parametrize("speaker", SPEAKERS.values(), ids=SPEAKERS)
ARGUMENTS = {"zip": "02134", "days": 3, "metric": True, "hours": [6, 18], "unit": "C"}
CALL = ("weather", ARGUMENTS)
TOOLS = [WEATHER, CLOCK]


def test_each_dialect_is_chosen_by_what_its_template_writes():
    assert [detect_dialect(speaker.template).name for speaker in SPEAKERS.values()] == [*SPEAKERS]
    assert {dialect.name for dialect in DIALECTS} == {*SPEAKERS}


@each_speaker
@settings(max_examples=15)
@given(text=st.text('ab"\\\n<>/{}é ', max_size=12), size=st.integers(1, 30))
def test_calls_are_read_back_however_the_text_is_cut(speaker, text, size):
    calls = [("weather", ARGUMENTS | {"zip": text}), ("clock", {})][: 1 + speaker.parallel]
    said = "Let me <b>look</b>." if speaker.preamble else ""
    reply = speaker.reply("Hm <tool_call>.", said, calls)
    parts = read(speaker.shape(tools=TOOLS), *(reply[at : at + size] for at in range(0, len(reply), size)))
    assert parts == [("reasoning", "Hm <tool_call>."), *[("text", said)] * bool(said), *calls]


@each_speaker
def test_a_call_that_is_cut_off_is_never_whole(speaker):
    reply, shape = speaker.calls([CALL]), speaker.shape(tools=[WEATHER])
    for cut in range(len(reply)):
        assert all(part == CALL for part in read(shape, reply[:cut]) if part[0] == "weather")
    assert read(shape, reply[: reply.index("hours")])[0][0] == "call"


@each_speaker
def test_other_text_is_left_as_it_is(speaker):
    for text in ("a <tool \n.", '{"name": "Ada"}', "[{1}]", "x <tool_call> is a tag", "<thin", "x <think>y"):
        assert read(speaker.shape(tools=TOOLS), *speaker.reply(text=text)) == [("text", text)]
    assert read(speaker.shape(thinking="no", tools=TOOLS), *" a \n") == [("text", " a \n")]


@each_speaker
def test_the_grammar_has_good_calls_and_no_bad_ones(speaker):
    free = speaker.shape(tools=TOOLS)
    forced, strict = replace(free, must_call=True), replace(free, tools=[replace(WEATHER, strict=True)])
    is_text, thought = speaker.dialect.name == "llama3", "A <tool_call> maybe."

    def check(verdicts, *parts, cut=None):
        reply = speaker.reply(*parts)[:cut]
        for shape, verdict in zip((free, strict, forced), verdicts, strict=True):
            assert verdict is None or speaker.accepts(shape, reply) == verdict, (reply, shape.must_call)

    check((True, True, True), thought, "", [CALL])
    check((True, True, True), "", "", [("weather", dict(reversed(ARGUMENTS.items())))])
    check((True, False, False), "", "", [("weather", {"zip": "1"})])
    for wrong in ({"days": 10}, {"zip": "1" * 41}, {"other": 1}):
        check((None, False, None), thought, "", [("weather", ARGUMENTS | wrong)])
    check((True, None, False), "", "Just {text}.")
    check((is_text, None, False), thought, "", [("rain", {})])
    check((False, None, None), "", "", [CALL], cut=-1)
    if speaker.preamble:
        check((True, None, False), thought, "I will look.", [CALL])
    if speaker.parallel:
        two = speaker.calls([("clock", {})] * 2)
        assert speaker.accepts(free, two)
        assert not speaker.accepts(replace(free, parallel=False), two)


@each_speaker
def test_under_a_schema_a_reply_is_its_json_or_calls(speaker):
    shape = speaker.shape(tools=TOOLS, schema={"properties": {"a": {"type": "string"}}, "type": "object"})
    text = json.dumps({"a": f"<tool_call> {speaker.dialect.answer.close}"})
    answer = speaker.answer % text if speaker.dialect.answer.restart else text
    for reply, part in ((answer, ("text", text)), (speaker.calls([CALL]), CALL)):
        assert speaker.accepts(shape, speaker.reply("Hm.") + reply)
        assert read(shape, speaker.reply("Hm.") + reply) == [("reasoning", "Hm."), part]
    assert not speaker.accepts(shape, speaker.reply("Hm.", "Words."))


@each_speaker
def test_where_no_call_is_allowed_none_can_be_begun(speaker):
    shape = speaker.shape(must_not_call=True)
    calls = "<|python_tag|>" * (speaker.dialect.name == "llama3") + speaker.calls([CALL])
    for thought in "", "Hm.":
        assert speaker.accepts(shape, speaker.reply(thought, 'A <b>tool</b> call: {"name": "Ada"}'))
        assert not speaker.accepts(shape, speaker.reply(thought) + calls)
        assert not speaker.accepts(shape, speaker.reply(thought) + (speaker.preamble or "%s") % "So." + calls)


@pytest.mark.parametrize("must_call", [False, True])
def test_a_key_may_hold_the_markup_that_ends_one(must_call):
    speaker, arguments = SPEAKERS["qwen3.5"], {"a": "b>", "a>b": 1, "a>b>": True, "age>=": 18}
    kinds = {"a": "string", "a>b": "integer", "a>b>": "boolean", "age>=": "integer"}
    tool = Tool("f", parameters={"properties": {key: {"type": kind} for key, kind in kinds.items()}})
    shape, reply = speaker.shape(tools=[tool], must_call=must_call), speaker.calls([("f", arguments)])
    assert speaker.accepts(shape, reply)
    assert read(shape, *reply) == [("f", arguments)]


@each_speaker
def test_the_markup_of_a_call_is_drafted(speaker):
    """Though the grammar leaves its spelling open."""
    shape = speaker.shape(tools=[Tool("a_long_name")], must_call=True, thinking="no")
    constraint, ids = speaker.constrain(shape), []
    while step := constraint.forced():
        assert len(constraint.masks(step)) > len(step)
        assert all(map(constraint.advance, step))
        ids += step
    assert "a_long_name" in speaker.tokenizer.decode(ids)


@each_speaker
def test_a_string_may_hold_the_markup_that_ends_one(speaker):
    ends = ("</parameter>", f"</{DSML}parameter>", "</arg_value>", "</atem:parameter>", "</tool_call>")
    tool = Tool("write", parameters={"properties": {"code": {"type": "string"}, "n": {"type": "integer"}}})
    call = ("write", {"code": "".join(f'END = "{end}"\n' for end in ends) + "more", "n": 1})
    for must_call in (False, True):
        shape = speaker.shape(tools=[tool], must_call=must_call)
        assert speaker.accepts(shape, speaker.calls([call]))
        assert read(shape, *speaker.calls([call])) == [call]


F = '{"zip": "1", "days": 2}'
ELEMENTS = (
    "<function=weather>\n<parameter=zip>\n1\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>"
)


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("qwen3", '<tool_call>{"name":"weather","arguments":{"days":2,"zip":"1"}}</tool_call>\n'),
        ("qwen3", f'<tool_call>\n{{"name": "weather", "parameters": {F}}}\n</tool_call>'),
        ("qwen3.5", ELEMENTS),
        ("qwen3.5", ELEMENTS + "\n</tool_call>"),
        ("llama3", '{"name":"weather","parameters":{"zip":"1","days":2}}'),
        ("llama3", json.dumps({"name": "weather", "parameters": json.loads(F)}, indent=4)),
        ("llama3", f'<|python_tag|>{{"type": "function", "name": "weather", "parameters": {F}}}'),
        ("granite3", "<tool_call>" + json.dumps([{"name": "weather", "arguments": json.loads(F)}], indent=2)),
        ("granite3", f'[{{"name": "weather", "arguments": {F}}}]'),
        ("phi4", f'functools[{{"name": "weather", "arguments": {F}}}]'),
        ("mistral-list", f'[TOOL_CALLS] [{{"name": "weather", "arguments": {F}}}]'),
        ("mistral", f"[TOOL_CALLS]weather[ARGS]{F}"),
        ("harmony", f" to=functions.weather<|channel|>commentary json<|message|>{F}"),
        ("harmony", f"<|channel|>analysis to=functions.weather<|constrain|>json<|message|>{F}"),
        ("gemma4", '<|tool_call>call:weather{days: 2, zip: <|"|>1<|"|>}<tool_call|>'),
        ("deepseek-r1", SPEAKERS["deepseek-r1"].calls([("weather", json.loads(F))]).replace("▁", "_", 2)),
        ("glm4.7", SPEAKERS["glm4.5"].calls([("weather", json.loads(F))])),
    ],
)
def test_other_spellings_that_models_write(name, reply):
    speaker = SPEAKERS[name]
    for must_call in (False, True):
        shape = speaker.shape(tools=TOOLS, must_call=must_call)
        assert speaker.accepts(shape, reply)
        assert read(shape, *reply) == [("weather", json.loads(F))]


def test_qwen3_coder_may_leave_out_the_tag_after_text():
    speaker, reply = SPEAKERS["qwen3.5"], f"I will #include <functional>.\n\n{ELEMENTS}\n{ELEMENTS}"
    shape = speaker.shape(tools=TOOLS, thinking="no")
    assert speaker.accepts(shape, reply)
    assert read(shape, *reply) == [
        ("text", "I will #include <functional>."),
        *[("weather", json.loads(F))] * 2,
    ]


@each_speaker
def test_a_tool_whose_name_begins_another_is_told_from_it(speaker):
    tools = [Tool(name) for name in ("get", "get.all", "getter")]
    for tool in tools:
        reply = speaker.calls([(tool.name, {})])
        assert speaker.accepts(speaker.shape(tools=tools, must_call=True), reply)
        assert read(speaker.shape(tools=tools), reply) == [(tool.name, {})]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "\n true \n", "\n true \n"),
        ({"type": "boolean"}, "True", True),
        ({"type": "number"}, "2", 2),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "integer"}, "many", "many"),
        ({"type": "integer", "maximum": 9}, "10", 10),
        ({"type": ["string", "integer"], "maximum": 9}, "10", "10"),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"type": "integer", "nullable": True}, "null", None),
        ({"type": "string", "nullable": False}, "null", "null"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/properties/x"}, "1", "1"),
        ({}, '{"a": 1}', {"a": 1}),
        (
            {"type": "array"},
            """['a "b"', "it's None", 'c\\'\\n', True]""",
            ['a "b"', "it's None", "c'\n", True],
        ),
        ({"type": "array"}, '[{"old": "a\n\tb"}]', [{"old": "a\n\tb"}]),
        ({"type": "object"}, "{'a': None}", {"a": None}),
        ({"type": "array"}, "['a", "['a"),
        ({"type": ["array", "string"]}, "['a']", "['a']"),
    ],
)
def test_bare_arguments_take_their_type_from_the_schema(schema, text, value):
    speaker, tool = SPEAKERS["qwen3.5"], Tool("f", parameters={"properties": {"x": schema}})
    [(_, arguments)] = read(speaker.shape(tools=[tool]), speaker.calls([("f", {"x": text})]))
    assert json.dumps(arguments) == json.dumps({"x": value})


PATCH = r"""
start: begin hunk+ end  // as coding clients send it
begin: "*** Begin" LF
end: "*** End" LF?
hunk: "File: " name LF line*
    | "Delete: " name LF
name: /[a-z\/]+/
line: ("+" | "-") /(.*)/ LF -> change
%import common.LF
"""


@each_speaker
def test_a_free_text_tool_is_held_to_its_grammar(speaker):
    cases = [
        ("lark", PATCH, '*** Begin\nFile: a/b\n+say("hi")\nDelete: c\n*** End', "*** Begin\n*** End"),
        ("regex", r"\d{2}|x+", "12", "12x"),
    ]
    for syntax, definition, good, bad in cases:
        tool = Tool.free_text("patch", "Edits.", syntax, definition)
        assert definition in tool.described()["function"]["description"]
        shape, call = speaker.shape(tools=[tool]), ("patch", {"input": good})
        assert speaker.accepts(shape, speaker.calls([call]))
        assert read(shape, speaker.calls([call])) == [call]
        assert not speaker.accepts(shape, speaker.calls([("patch", {"input": bad})]))


@pytest.mark.parametrize(
    "definition",
    ['start: "(" start ")" | "x"', 'start: "x"\n%ignore " "', "start: missing", "start: /(?=a)/", "start: (",
     "start: a0\n" + "".join(f"a{n}: a{n + 1} a{n + 1}\n" for n in range(60)) + 'a60: "x"'],
)  # fmt: skip
def test_a_grammar_that_no_pattern_expresses_is_only_shown(definition):
    speaker = SPEAKERS["qwen3"]
    shape = speaker.shape(tools=[Tool.free_text("f", "", "lark", definition)], must_call=True)
    assert speaker.accepts(shape, speaker.calls([("f", {"input": "anything"})]))
    [(_, arguments)] = read(
        shape, walk(speaker, speaker.constrain(replace(shape, thinking="no")), random.Random(0))
    )
    assert isinstance(arguments["input"], str)
