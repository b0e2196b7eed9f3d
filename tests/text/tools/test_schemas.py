"""Which keywords are enforced, skipped or refused, and schemas that could hurt the process."""

import json
import random
import re
import subprocess
import sys
from functools import reduce

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun.contracts.errors import PromptError
from forerun.text import Tokenizer
from forerun.text.tools import ReplyFormat, Tool
from forerun.text.tools.constraint import Grammars
from forerun.text.tools.schema import admits, resolve
from forerun.text.tools.schema.patterns import integers
from tests.support.dialects import SPEAKERS, allowed, read, walk
from tests.support.vocabularies import sentencepiece_keys

QWEN3 = SPEAKERS["qwen3"]
each_syntax = pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "deepseek4", "gemma4"])
STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def record(**properties):
    return {"type": "object", "properties": properties, "required": [*properties]}


def forced(speaker, schema, strict=True):
    return speaker.shape(tools=[Tool("f", "", schema, strict)], must_call=True, thinking="no", parallel=False)


def follows(schema, value):
    return QWEN3.accepts(QWEN3.shape(schema=schema, thinking="no"), json.dumps(value))


ZIP, COUNT = record(value=STRING, kind={"const": "zip"}), record(value=INTEGER, kind={"const": "count"})
PETS = [
    record(kind={"const": kind, "default": kind}, name=STRING) | {"required": ["name"]}
    for kind in ("cat", "dog")
]
EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"

CASES = [
    (record(s=STRING | {"minLength": 300, "maxLength": 9999}), [{"s": "<b>\n" * 80}], [{"s": "short"}]),
    (
        record(c={"$ref": "#/$defs/c"}) | {"$defs": {"c": {"enum": ["red"], "type": "string"}}},
        [{"c": "red"}],
        [{"c": "x"}],
    ),
    ({"$ref": "#/$defs/a", "$defs": {"a": record(zip=STRING)}}, [{"zip": "10115"}], [{}]),
    (
        {"oneOf": [record(zip=STRING), record(n=INTEGER)]},
        [{"zip": "10115"}, {"n": 1}],
        [{}, {"zip": "1", "n": 1}],
    ),
    (
        {"oneOf": [COUNT, ZIP]},
        [{"value": "10115", "kind": "zip"}, {"value": 10115, "kind": "count"}],
        [{"value": "x", "kind": "count"}],
    ),
    (
        record(start=INTEGER, end={"$ref": "#/properties/start"}),
        [{"start": 1, "end": 2}],
        [{"start": 1, "end": "x"}],
    ),
    (record(a={"$ref": "#n"}, b={"$anchor": "n", **INTEGER}), [{"a": 1, "b": 2}], [{"a": "x", "b": 2}]),
    (
        {"allOf": [record(a=INTEGER), record(a={"minimum": 3}, b=STRING)]},
        [{"b": "", "a": 3}],
        [{"a": 2, "b": ""}, {"a": 3}],
    ),
    (
        record(n=INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}),
        [{"n": 2**63 - 1}, {"n": -(2**63)}],
        [{"n": 2**63}],
    ),
    (
        record(to=STRING | {"format": "email", "pattern": EMAIL}),
        [{"to": "a.b@c.de"}],
        [{"to": "a..b@c.de"}, {"to": "a!@c.de"}],
    ),
    (
        record(s=STRING | {"pattern": "^a|b$|c"}),
        [{"s": "ax"}, {"s": "xb"}, {"s": "xcx"}],
        [{"s": "xa"}, {"s": "bx"}],
    ),
    (
        record(price=STRING | {"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}),  # pydantic's Decimal
        [{"price": "-1.50"}, {"price": ".5"}],
        [{"price": "-."}, {"price": ""}, {"price": "1x"}],
    ),
    (
        record(pet={"oneOf": PETS, "discriminator": {"propertyName": "kind"}}),
        [{"pet": {"name": "Rex", "kind": "dog"}}],
        [{"pet": {"name": "Rex"}}],
    ),
    (record(c={"const": {"a": [1, None]}}), [{"c": {"a": [1, None]}}], [{"c": {"a": [1]}}, {"c": {}}]),
    (
        record(n={"enum": [1, 2, "x", True], "type": "integer", "minimum": 2}),
        [{"n": 2}],
        [{"n": 1}, {"n": "x"}, {"n": True}],
    ),
    (
        {"patternProperties": {"^n": INTEGER}, "additionalProperties": {"type": "boolean"}},
        [{"n1": 1, "x": True}],
        [{"n1": True}, {"x": 1}],
    ),
    ({"propertyNames": {"enum": ["a", "b"]}, "minProperties": 1}, [{"b": 1, "a": 2}], [{"c": 1}, {}]),
    (
        {"additionalProperties": INTEGER, "minProperties": 1, "maxProperties": 2},
        [{"a": 1, "b": 2}],
        [{}, dict.fromkeys("abc", 1)],
    ),
    (
        record(a=INTEGER) | {"additionalProperties": {"type": "boolean"}},
        [{"ab": True, "a": 1, "c": False}],
        [{"a": True}, {"c": True}],
    ),
    (record(**{f"k{n}": INTEGER for n in range(64)}), [{f"k{63 - n}": n for n in range(64)}], [{"k0": 1}]),
    (record(**{f"k{n}": INTEGER for n in range(70)}), [{f"k{n}": n for n in range(70)}], [{"k0": 1}]),
    (
        {
            "properties": {"never": {"$ref": "#/$defs/a"}, "b": INTEGER},
            "$defs": {"a": record(a={"$ref": "#/$defs/a"})},
        },
        [{"b": 1}],
        [{"never": {}}],
    ),
]


@each_syntax
@pytest.mark.parametrize(("schema", "good", "bad"), CASES)
def test_what_a_strict_tool_enforces(name, schema, good, bad):
    speaker = SPEAKERS[name]
    shape = forced(speaker, schema)
    for arguments in good:
        jsonschema.validate(arguments, schema)
        assert speaker.accepts(shape, speaker.calls([("f", arguments)]))
        assert read(shape, speaker.calls([("f", arguments)])) == [("f", arguments)]
    for arguments in bad:
        assert not speaker.accepts(shape, speaker.calls([("f", arguments)]))


@each_syntax
@pytest.mark.parametrize(
    ("keyword", "schema"),
    [
        ("pattern", STRING | {"pattern": "^(?=.*a).+$"}),
        ("uniqueItems", {"type": "array", "uniqueItems": True}),
        ("not", {"not": {"const": 1}}),
        ("maximum", {"type": "number", "maximum": 1e300}),
        ("oneOf", {"oneOf": [STRING, STRING | {"maxLength": 3}]}),
        ("$ref", {"$ref": "https://example.com/schema.json"}),
        ("type", {"type": "str"}),
    ],
)
def test_what_cannot_be_enforced_is_skipped_unless_strict(name, keyword, schema):
    speaker, schema = SPEAKERS[name], record(x=schema, n=INTEGER)
    with pytest.raises(
        PromptError, match=f"the schema of the tool f cannot be enforced: `{re.escape(keyword)}`"
    ):
        speaker.constrain(forced(speaker, schema))
    shape = forced(speaker, schema, strict=False)
    [(_, arguments)] = read(shape, walk(speaker, speaker.constrain(shape), random.Random(0)))
    assert arguments.keys() == {"x", "n"} and isinstance(arguments["n"], int)


@pytest.mark.parametrize(
    "idle",
    [
        {"propertyNames": STRING},
        {"minimum": -sys.float_info.max, "maximum": sys.float_info.max},
        {
            "uniqueItems": False,
            "unevaluatedItems": True,
            "dependentRequired": {},
            "then": False,
            "not": False,
        },
        {"format": "path", "contentMediaType": "text/plain", "deprecated": True, "x-vendor": {"$ref": 1}},
        {
            "$schema": "http://json-schema.org/draft-07/schema#",
            "$id": "urn:a",
            "$comment": "",
            "examples": [1],
        },
        {"x-guidance": {"lenient": "?"}, "$defs": {"unused": {"contains": STRING}}},
        {"type": "object", "uniqueItems": True, "pattern": "(?=a)"},
    ],
)
def test_keywords_that_constrain_nothing_never_refuse(idle):
    assert follows(idle, {"a": 1})


@pytest.mark.parametrize(
    "schema",
    [{"type": "wrong"}, {"$ref": "#/none"}, {"type": "array", "uniqueItems": True}, False, {"enum": []}, 3,
     {"$ref": "#"}, record(a={"$ref": "#"}), {"const": "\ud800"}, INTEGER | {"minimum": 0.2, "maximum": 0.8}],
)  # fmt: skip
def test_a_format_that_cannot_be_enforced_is_refused(schema):
    with pytest.raises(PromptError, match="the schema cannot be enforced: "):
        QWEN3.constrain(QWEN3.shape(schema=schema))


def test_a_format_has_its_keys_in_order_and_the_usual_spaces():
    schema = record(a=INTEGER, b={"type": "array", "items": INTEGER})
    assert follows(schema, {"a": 1, "b": [2, 3]})
    assert not follows(schema, {"b": [], "a": 1})
    assert not QWEN3.accepts(QWEN3.shape(schema=schema), '{"a":1,"b":[]}')


bounds = st.none() | st.integers(-1200, 1200) | st.integers(-(10**6), 10**6)


@settings(max_examples=40)
@given(bounds, bounds, st.integers(-1300, 1300))
def test_ranges_of_integers(low, high, number):
    if low is not None and high is not None and low > high:
        low, high = high, low
    for each in (number, *(edge + step for edge in (low, high) if edge is not None for step in (-1, 0, 1))):
        inside = (low is None or low <= each) and (high is None or each <= high)
        assert bool(re.fullmatch(integers(low, high), str(each))) == inside
    assert not re.fullmatch(integers(low, high), "01")


KEYS = st.sampled_from(["a", "b"])
VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1, 2.5, "", "a", "ab"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=3,
)


def any_schema(chooser, depth, wild):
    """With `wild`, a keyword may have any value."""
    if not depth or chooser.random() < 0.15:
        return chooser.choice([True, False, {}, STRING, INTEGER, {"$ref": "#"} if wild else True])

    def inner():
        return any_schema(chooser, depth - 1, wild)

    def some():
        return [inner(), inner()]

    makers = {
        "type": lambda: chooser.sample(
            ["string", "number", "integer", "array", "object", "null", "boolean"], 3
        ),
        "enum": lambda: chooser.sample([None, True, 1, 2.5, "a", [1], {"a": 0}], 3),
        "required": lambda: [chooser.choice("ab")],
        "pattern": lambda: chooser.choice(["^a", "b$", "^$"]),
        **dict.fromkeys(["properties", "patternProperties"], lambda: {chooser.choice("ab"): inner()}),
        **dict.fromkeys(["items", "additionalProperties", "propertyNames"], inner),
        **dict.fromkeys(["anyOf", "allOf", "prefixItems"], some),
        **dict.fromkeys(
            ["minimum", "exclusiveMaximum", "minLength", "maxLength"], lambda: chooser.randint(0, 2)
        ),
        **dict.fromkeys(
            ["minItems", "maxItems", "minProperties", "maxProperties"], lambda: chooser.randint(0, 1)
        ),
    }
    odd = [None, -1, 1e308, 10**400, "", "(", "#/a/0", "//[", [], [[]], [None], {"": []}, {"$ref": "#"}, True]
    names = chooser.sample(
        [*makers, *["$ref", "$id", "$anchor", "const", "multipleOf", "oneOf", "$defs"] * wild], 3
    )
    return {
        name: chooser.choice(odd)
        if name not in makers or (wild and chooser.random() < 0.3)
        else makers[name]()
        for name in names
    }


@settings(max_examples=80)
@given(st.integers(0, 2**32), st.lists(VALUES, min_size=6, max_size=6))
def test_a_resolved_schema_means_what_the_schema_does(seed, values):
    schema = any_schema(random.Random(seed), 3, wild=False)
    root, skipped = resolve({"type": "array", "items": schema})
    if not skipped:
        validator = jsonschema.Draft202012Validator(schema)
        assert [admits(root, [value]) for value in values] == [*map(validator.is_valid, values)], schema


@each_syntax
def test_a_malformed_schema_is_enforced_or_refused(name):
    speaker, chooser, outcomes = SPEAKERS[name], random.Random(name), set()
    for _ in range(40):
        schema = {"properties": {"x": any_schema(chooser, 3, wild=True)}}
        assert speaker.constrain(forced(speaker, schema, strict=False))
        try:
            outcomes.add(bool(speaker.constrain(speaker.shape(schema=schema))))
        except PromptError:
            outcomes.add(False)
    assert outcomes == {True, False}


def chain(length, link):
    """Each definition refers to the next."""
    definitions = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{length}": {"const": 1}}}


def nested_arrays(schema):
    return reduce(lambda inner, _: {"type": "array", "items": inner}, range(30), schema)


def hostile_schemas():
    """Each with whether it is refused."""
    yield chain(1000, lambda after: record(a=after) | {"required": []}), False
    yield chain(100, nested_arrays), False
    yield chain(400, nested_arrays), True
    yield chain(12_000, lambda after: record(a=after)), True
    yield chain(5000, lambda after: after), True
    yield chain(40, lambda after: record(a=after, b=after)), False
    yield chain(40, lambda after: {"anyOf": [after, dict(after)]}), True
    yield chain(40, lambda after: {"allOf": [after, dict(after)]}), False
    yield (
        {"allOf": [{"anyOf": [record(**{f"a{n}": STRING}), record(**{f"b{n}": STRING})]} for n in range(40)]},
        True,
    )
    yield {"properties": {f"k{n}": True for n in range(9000)}, "type": "object"}, True
    yield INTEGER | {"multipleOf": 2**31}, True
    yield {"allOf": [{"multipleOf": 65537}, {"multipleOf": 32771}]}, True
    yield STRING | {"pattern": "^a{100000000}$"}, True
    yield STRING | {"pattern": "(" * 3000 + ")" * 3000}, True
    yield STRING | {"pattern": "^(a+)+$", "enum": ["a" * 60 + "b", "a"]}, False
    yield {"type": "array", "items": {"const": 1}, "minItems": 10**7}, True


def test_no_schema_ends_or_hangs_the_process():
    """In a process of its own, so that a crash is a failure."""
    program = "from tests.text.tools.test_schemas import try_hostile_schemas; try_hostile_schemas()"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stderr) == (0, "")


def try_hostile_schemas():
    for number, (schema, refused) in enumerate(hostile_schemas()):
        try:
            QWEN3.constrain(QWEN3.shape(schema=schema, thinking="no"))
        except PromptError as error:
            assert refused, (number, error)
        else:
            assert not refused, number


def test_a_grammar_that_fails_in_mid_reply_ends_it_with_the_reason():
    schema = record(a={"type": "boolean"}, b={"const": "x" * 9000})
    constraint = QWEN3.constrain(QWEN3.shape(schema=schema, thinking="no"))
    *before, deciding = QWEN3.tokenizer.encode('{"a": t', bos=False)
    assert all(map(constraint.advance, before))
    assert len(constraint.masks([deciding])) == 1
    constraint.check()  # a guess does not end it
    assert constraint.advance(deciding)
    assert set(allowed(constraint.masks([])[0])) == QWEN3.tokenizer.stop_ids
    with pytest.raises(PromptError, match="it dictates more than 8192 bytes in a row"):
        constraint.check()


def test_forced_text_is_spelled_in_a_sentencepiece_vocabulary():
    tokenizer = Tokenizer.from_gguf(sentencepiece_keys(), "spm")
    constraint = Grammars(tokenizer, tokenizer.size).constrain(
        ReplyFormat(schema={"const": {"the dog": "</s> é"}})
    )
    ids = []
    while (token := allowed(constraint.masks([])[0])[0]) not in tokenizer.stop_ids:
        assert constraint.advance(token)
        ids.append(token)
    assert b"".join(map(tokenizer.piece, ids)).decode() == '{"the dog": "</s> é"}'
    assert not set(ids) & tokenizer.control_ids
