"""Under every dialect, a forced call is valid and a valid call is allowed, for pydantic and zod."""

import datetime
import enum
import ipaddress
import os
import random
import uuid
from typing import Annotated, Any, Literal, NamedTuple

import jsonschema
import pydantic
import pytest
from pydantic import Field

from forerun.text.tools import Tool
from tests.support.dialects import SPEAKERS, read, walk

SEEDS = int(os.environ.get("SCHEMA_SEEDS", "2"))
SAFE = {"type": "integer", "minimum": -(2**53 - 1), "maximum": 2**53 - 1}
TEXTS = ["", "plain", 'a "quote"\n\\ <b>é</b>', " spaced ", "{", "a, b: [c]"]


class Shape(NamedTuple):
    """One type, as pydantic and zod have it, and a value of it."""

    annotation: Any
    zod: dict
    value: Any


class Colour(enum.StrEnum):
    RED = "red"
    DARK = "dark red"


def leaf(chooser):
    def formatted(annotation, name, value):
        return Shape(annotation, {"type": "string", "format": name}, value)

    low = chooser.randint(-300, 300)
    high = low + chooser.choice([0, 7, 1234, 2**63])
    return chooser.choice(
        [
            Shape(str, {"type": "string"}, chooser.choice(TEXTS)),
            Shape(int, SAFE, chooser.randint(-999, 999)),
            Shape(float, {"type": "number"}, chooser.choice([0.5, -12.25, 1e-7])),
            Shape(bool, {"type": "boolean"}, chooser.random() < 0.5),
            Shape(Colour, {"type": "string", "enum": ["red", "dark red"]}, chooser.choice([*Colour]).value),
            Shape(Literal["on"], {"type": "string", "const": "on"}, "on"),
            Shape(Literal[1, 12, "auto"], {"enum": [1, 12, "auto"]}, chooser.choice([1, 12, "auto"])),
            Shape(
                Annotated[int, Field(ge=low, le=high)],
                SAFE | {"minimum": low, "maximum": high},
                chooser.randint(low, high),
            ),
            Shape(Annotated[int, Field(multiple_of=5, gt=0)], SAFE | {"multipleOf": 5, "minimum": 1}, 35),
            Shape(
                Annotated[float, Field(gt=0, le=1)],
                {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
                0.25,
            ),
            Shape(
                Annotated[str, Field(min_length=2, max_length=5)],
                {"type": "string", "minLength": 2, "maxLength": 5},
                "é b",
            ),
            Shape(
                Annotated[str, Field(pattern=r"^[A-Z]\d{3}$")],
                {"type": "string", "pattern": r"^[A-Z]\d{3}$"},
                "A123",
            ),
            formatted(datetime.date, "date", "2024-02-29"),
            formatted(datetime.datetime, "date-time", "2025-12-31T23:59:00.5+01:00"),
            formatted(uuid.UUID, "uuid", str(uuid.UUID(int=chooser.getrandbits(128)))),
            formatted(ipaddress.IPv4Address, "ipv4", "192.0.2.255"),
            formatted(ipaddress.IPv6Address, "ipv6", "2001:db8::1"),
            formatted(pydantic.AnyUrl, "uri", "https://example.com/a?b=%20#c"),
        ]
    )


def record(chooser, depth, path, tag=None):
    fields, properties, required, value = {}, {}, [], {}
    if tag:
        fields["kind"], properties["kind"], value["kind"] = (Literal[tag], ...), {"const": tag}, tag
        required.append("kind")
    for key in chooser.sample(["a", "ab", "name", "type", "größe", "items"], chooser.randint(1, 4)):
        shape, needed = any_shape(chooser, depth - 1, f"{path}/properties/{key}"), chooser.random() < 0.6
        fields[key], properties[key] = (shape.annotation, ... if needed else None), shape.zod
        required += [key] * needed
        if needed or chooser.random() < 0.5:
            value[key] = shape.value
    name = f"Model{chooser.getrandbits(32)}"
    if chooser.random() < 0.3:
        fields["children"] = (list[name], [])
        properties["children"] = {"type": "array", "items": {"$ref": path}}
        value["children"] = [dict(value)]
    zod = {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
    return Shape(
        pydantic.create_model(name, **fields), zod, dict(chooser.sample([*value.items()], len(value)))
    )


def any_shape(chooser, depth, path):
    kind = chooser.choice(
        ["leaf"] * 4 + ["optional", "union", "list", "tuple", "map", "record", "tagged"] * (depth > 0)
    )
    if kind == "leaf":
        return leaf(chooser)
    if kind == "record":
        return record(chooser, depth, path)
    if kind == "tagged":
        one, other = (
            record(chooser, depth, f"{path}/oneOf/{n}", tag) for n, tag in enumerate(("cat", "dog"))
        )
        annotation = Annotated[one.annotation | other.annotation, Field(discriminator="kind")]
        return Shape(annotation, {"oneOf": [one.zod, other.zod]}, chooser.choice([one, other]).value)
    step = {"list": "items", "tuple": "items/0", "map": "additionalProperties"}.get(kind, "anyOf/0")
    one, other = any_shape(chooser, depth - 1, f"{path}/{step}"), leaf(chooser)
    count = chooser.randint(0, 2)
    if kind == "optional":
        zod = (
            {"type": ["string", "null"]}
            if one.zod == {"type": "string"}
            else {"anyOf": [one.zod, {"type": "null"}]}
        )
        return Shape(one.annotation | None, zod, one.value if count else None)
    if kind == "union":
        return Shape(
            one.annotation | other.annotation,
            {"anyOf": [one.zod, other.zod]},
            (one if count else other).value,
        )
    if kind == "list":
        return Shape(list[one.annotation], {"type": "array", "items": one.zod}, [one.value] * count)
    if kind == "tuple":
        zod = {"type": "array", "items": [one.zod, other.zod], "minItems": 2, "maxItems": 2}
        return Shape(tuple[one.annotation, other.annotation], zod, [one.value, other.value])
    zod = {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": one.zod}
    return Shape(dict[str, one.annotation], zod, dict.fromkeys(["k", "a key"][:count], one.value))


@pytest.mark.parametrize("name", SPEAKERS)
def test_generated_schemas(name):
    speaker = SPEAKERS[name]
    for seed in range(SEEDS):
        chooser = random.Random(f"{name} {seed}")
        model, zod, value = record(chooser, 3, "#")
        validators = (
            (jsonschema.Draft202012Validator, model.model_json_schema()),
            (jsonschema.Draft7Validator, zod),
        )
        for kind, schema in validators:
            validator = kind(schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER)
            validator.validate(value)
            shape = speaker.shape(tools=[Tool("f", "", schema, strict=True)], must_call=True, parallel=False)
            reply = speaker.calls([("f", value)])
            assert speaker.accepts(shape, reply), (seed, schema, reply)
            assert read(shape, reply) == [("f", value)], (seed, schema)

            shape = speaker.shape(tools=shape.tools, must_call=True, parallel=False, thinking="no")
            reply = walk(speaker, speaker.constrain(shape), chooser)
            [(called, arguments)] = read(shape, reply)
            assert called == "f" and validator.is_valid(arguments), (seed, schema, reply)
