"""Send random schemas, tools and damaged bodies through the HTTP routes of a server of tiny random models.

    python -m tools.fuzz_server [--seconds 60] [--seed 0] [--only NUMBER]

A fault is a 5xx, a stream that ends in a server's error, a reply that takes too long, or the end of the
process. Each request follows from the seed and its number, so --only sends one again and prints it.
Exits with 1 on a fault.
"""

import argparse
import itertools
import json
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import httpx

from tests.support.chats import TEMPLATES, chat_folder
from tests.support.serving import Served, private_store, stored_at

HANG_SECONDS = 30

TYPES = ("object", "array", "string", "integer", "number", "boolean", "null")
KEYS = ("a", "b", "type", "$ref", "properties", "", " ", 'q"\\', "é🦙", "<parameter=a>", "a/b~", "x" * 300)
PATTERNS = (
    *("^[a-z]+$", "", "(", "(?=a)b", r"(a)\1", "(a*)*b", "[^\\s\\S]", r"\p{L}{2,}", "\0", "a" * 5000),
    *("(a{1000}){1000}", "(a|b)*a(a|b){30}", "(" * 400 + "a" + ")" * 400),
)
FORMATS = ("date-time", "email", "uuid", "uri", "ipv6", "duration", "regex", "binary", "unheard-of")
NUMBERS = (0, 1, -1, 3, 0.1, 1e-320, 1e308, 2**31, 2**63 - 1, -(2**63), 2**64, 10**6, 10**40)
ODD = (None, True, False, "", "#", "\ud800", '"\n\0', "<|im_end|>", [], [[]], [{}], {}, {"": None}, *NUMBERS)
BOUNDS = (
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minLength", "maxLength"),
    *("minItems", "maxItems", "minProperties", "maxProperties", "minContains"),
)
NESTING = (
    "items",
    "additionalProperties",
    "propertyNames",
    "not",
    "if",
    "then",
    "contains",
    "unevaluatedProperties",
)
LISTING = ("anyOf", "oneOf", "allOf", "prefixItems")
REFERENCES = (
    "#",
    "#/$defs/a",
    "#/$defs/b",
    "#/properties/a",
    "#/anyOf/0",
    "#/$defs",
    "#/none",
    "#a",
    "other.json",
    "",
)
GRAMMARS = (
    'start: "a"+',
    "start: start",
    'start: "(" start ")" | "x"',
    "start: /(a{999}){999}/",
    "%import x",
    "start:",
)


def schema(draw, depth=3):
    made = {"type": draw.choice([*TYPES, draw.sample(TYPES, 2)])} if draw.random() < 0.7 else {}
    for _ in range(draw.randrange(4)):
        kind = draw.randrange(10 if depth else 6)
        if kind == 0:
            made[draw.choice(BOUNDS)] = draw.choice(NUMBERS)
        elif kind == 1:
            made["pattern"] = draw.choice(PATTERNS)
        elif kind == 2:
            made |= draw.choice([{"format": draw.choice(FORMATS)}, {"uniqueItems": True}, {"nullable": True}])
        elif kind == 3:
            made |= draw.choice(
                [{"enum": draw.choices(ODD, k=draw.randrange(4))}, {"const": draw.choice(ODD)}]
            )
        elif kind == 4:
            made[draw.choice(("$ref", "$ref", "$ref", "$id", "$dynamicRef"))] = draw.choice(REFERENCES)
        elif kind == 5:
            made["required"] = draw.sample(KEYS, draw.randrange(3))
        elif kind == 6:
            made[draw.choice(NESTING)] = schema(draw, depth - 1)
        elif kind == 7:
            made[draw.choice(LISTING)] = [schema(draw, depth - 1) for _ in range(draw.randrange(4))]
        else:
            keys = draw.sample(KEYS, draw.randrange(4))
            name = draw.choice(("properties", "properties", "patternProperties", "dependentSchemas"))
            made[name] = {key: schema(draw, depth - 1) for key in keys}
    return made


def large_schema(draw):
    """Small as JSON, but long, wide or exponential once its references are followed."""
    count = draw.choice((5, 40, 400, 3000))
    link = draw.choice(
        [
            lambda to: to,
            lambda to: {"type": "object", "properties": {"a": to}, "required": ["a"]},
            lambda to: {"type": "object", "properties": {"a": to, "b": to}},
            lambda to: {"type": "array", "items": to, "minItems": 2},
            *(
                lambda to, key=key: {key: [to, {"properties": {"a": to}}]}
                for key in ("anyOf", "oneOf", "allOf")
            ),
            lambda to: {"allOf": [to, {"anyOf": [{"minLength": 1}, {"maxLength": 9}]}]},
        ]
    )
    chain = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(count)}
    chain[f"d{count}"] = draw.choice([{"type": "string"}, {"$ref": "#/$defs/d0"}])
    return draw.choice(
        [
            {"$ref": "#/$defs/d0", "$defs": chain},
            {
                "type": "object",
                "properties": {"a": {"$ref": "#/$defs/d0"}},
                "required": ["a"],
                "$defs": chain,
            },
            {"type": "object", "properties": {key: schema(draw, 0) for key in chain}},
            {
                "type": "object",
                "properties": {key: {"type": "string"} for key in chain},
                "required": list(chain),
            },
            {"enum": [f"{key} " * 5 for key in chain]},
        ]
    )


def root_schema(draw):
    if draw.random() < 0.08:
        return large_schema(draw)
    keys = draw.sample(KEYS, draw.randrange(4))
    plain = {"type": "object", "properties": {key: schema(draw, 2) for key in keys}, "required": keys[:2]}
    return draw.choice([plain, plain, schema(draw)]) | {"$defs": {key: schema(draw, 2) for key in "ab"}}


def request(draw):
    """A path and a body that ask for a call or for JSON, after an earlier call."""
    wanted, name, strict = root_schema(draw), draw.choice(("f", "f", "a.b-c", "é")), draw.random() < 0.5
    arguments, forced = {key: draw.choice(ODD) for key in draw.sample(KEYS, 2)}, draw.random() < 0.7
    function = {"name": name, "parameters": wanted, "strict": strict}
    syntax = draw.choice(("regex", "lark"))
    grammar = {"syntax": syntax, "definition": draw.choice(PATTERNS if syntax == "regex" else GRAMMARS)}
    user, as_format = {"role": "user", "content": "Hi"}, {"type": "json_schema", "schema": wanted}
    called = {
        "role": "assistant",
        "tool_calls": [{"id": "1", "function": {"name": name, "arguments": arguments}}],
    }
    history = [user, called, {"role": "tool", "tool_call_id": "1", "content": "x"}]
    path, base, with_tools, with_format = draw.choice(
        [
            (
                "/v1/chat/completions",
                {"messages": history, "n": draw.choice((1, 1, 2)), "reasoning_effort": "none"},
                {"tools": [{"function": function}], "tool_choice": "required" if forced else "auto"},
                {"response_format": as_format},
            ),
            (
                "/v1/responses",
                {
                    "input": [
                        user,
                        {"type": "function_call", "name": name, "arguments": json.dumps(arguments)},
                    ]
                },
                {
                    "tools": [
                        draw.choice(
                            [function, function, {"type": "custom", "name": name, "format": grammar}]
                        ),
                        {"type": draw.choice(("shell", "local_shell", "apply_patch", "web_search"))},
                    ],
                    "tool_choice": "required" if forced else "auto",
                    "reasoning": {"effort": "none"},
                },
                {"text": {"format": as_format}, "thinking_budget": 2},
            ),
            (
                "/v1/messages",
                {"messages": [user], "thinking": {"type": "disabled"}},
                {
                    "tools": [{"name": name, "input_schema": wanted, "strict": strict}],
                    "tool_choice": {"type": "any" if forced else "auto"},
                },
                {"output_config": {"format": as_format}},
            ),
            (
                "/api/chat",
                {"messages": history, "think": False},
                {"tools": [{"function": function}]},
                {"format": wanted},
            ),
            (
                "/v1/completions",
                {"prompt": ["a", "b"], "echo": True, "logprobs": 2, "logit_bias": {"5": 3}},
                {},
                {"response_format": as_format},
            ),
        ]
    )
    asked = draw.choice([with_tools, with_tools, with_format, with_tools | with_format])
    return path, base | asked | {"stream": draw.random() < 0.5}


def damage(draw, holder):
    """Puts an odd value somewhere."""
    while True:
        key = draw.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not holder[key] or not isinstance(holder[key], dict | list) or draw.random() < 0.25:
            holder[key] = draw.choice(ODD)
            return
        holder = holder[key]


def make(seed, number, models):
    draw = random.Random(f"{seed} {number}")
    path, body = request(draw)
    body = json.loads(json.dumps(body))  # so that no part is shared
    if draw.random() < 0.3:
        damage(draw, body)
    limits = {"max_tokens": 80, "max_output_tokens": 80, "options": {"num_predict": 80, "seed": number}}
    return path, body | limits | {"model": draw.choice(models), "seed": number}


def send(client, path, body):
    """The status, and the fault if there is one."""
    started = time.monotonic()
    try:
        with client.stream("POST", path, content=json.dumps(body), timeout=HANG_SECONDS) as reply:
            text = ""
            for piece in reply.iter_text():
                text += piece
                if time.monotonic() > started + HANG_SECONDS:  # heartbeats keep a stream from timing out
                    return 0, "it did not end"
    except httpx.HTTPError as error:
        return 0, repr(error)
    failed = reply.status_code not in (200, 400, 413) or "the server failed" in text
    return reply.status_code, f"{reply.status_code} {text[-400:]}" if failed else None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", type=int, metavar="NUMBER")
    arguments, models = parser.parse_args(), [f"fuzz/{dialect}" for dialect in TEMPLATES]
    statuses, faults, slowest = Counter(), 0, (0, 0)
    with tempfile.TemporaryDirectory() as scratch:
        for name, dialect in zip(models, TEMPLATES, strict=True):
            chat_folder(dialect, stored_at(Path(scratch, "cache"), name))
        with Served("--default-model", models[0], "-t", 1, env=private_store(Path(scratch))) as served:
            deadline = time.monotonic() + arguments.seconds
            for number in itertools.count() if arguments.only is None else [arguments.only]:
                (path, body), started = make(arguments.seed, number, models), time.monotonic()
                if arguments.only is not None:
                    print(path, json.dumps(body))
                status, fault = send(served.client, path, body)
                statuses[status] += 1
                slowest = max(slowest, (time.monotonic() - started, number))
                if fault:
                    faults += 1
                    print(f"FAULT in request {number}, {path} on {body['model']}: {fault}", flush=True)
                if time.monotonic() > deadline or (fault and not status):
                    break
            ending = served.process.poll() if faults else served.stop()  # one that hangs would not stop
            if ending:
                faults += 1
                print(f"FAULT: the server ended with {ending}", *served.notes[-5:])
    print(f"{statuses.total()} requests {dict(statuses)}, {faults} faults")
    print(f"the slowest, number {slowest[1]}, took {slowest[0]:.1f} s")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
