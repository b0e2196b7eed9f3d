"""Fuzzes the reader of replies with garbled thoughts and calls in every dialect. It needs no model.

    python tools/fuzz_reader.py --seconds 600

It checks that any split of the stream gives the same parts, that no word is lost or moved, that a whole
call is a JSON object, and that the work grows no faster than the text. A failure prints its seed.
"""

import argparse
import itertools
import json
import random
import re
import time
from dataclasses import astuple
from unittest import mock

from forerun.text.tools import AnswerStops, ReplyFormat, ReplyReader, Tool
from forerun.text.tools.dialect import Elements
from forerun.text.tools.dialects import DIALECTS
from forerun.text.tools.scanner import Scanner
from forerun.text.tools.spelling import usual

TOOLS = [
    Tool("get", parameters={"properties": {"a": {"type": "string"}, "b": {"type": ["integer", "array"]}}}),
    Tool("get_all", parameters={"anyOf": [{"required": ["a"]}, {"properties": {"a": {"type": "string"}}}]}),
]
WORD = re.compile("[\u0430-\u044f]")
"""Letters that no markup has, each of which must come out again."""
NOISE = [
    *'{}[]",:\\<>| \n\t\r',
    "\n\n",
    "null",
    "1e999",
    "True",
    "é",
    "\U0001f600",
    "\ud800",
    "\x00",
    "get",
    "a",
]
LOOKS_A_CHARACTER = 400
"""The most that the reader may look at each character, with all the spellings that it tries there."""


def spelled(spelling, name):
    return usual(spelling, name).replace("$id", "a1B2c3D4e")


def letters(chooser):
    return "".join(chr(chooser.randrange(0x430, 0x450)) for _ in range(chooser.randint(1, 4)))


def arguments(dialect, chooser):
    syntax, keys = dialect.arguments, chooser.sample("abc", chooser.randint(0, 3))
    if isinstance(syntax, Elements):
        for key in keys:
            close = chooser.choice([syntax.key_close, syntax.json_key_close or syntax.key_close])
            value = chooser.choice([letters(chooser), "12", f'["{letters(chooser)}"]'])
            yield from (usual(syntax.gap + syntax.key_open), key, usual(close), syntax.frame, value)
            yield syntax.frame + syntax.value_close
        yield usual(syntax.gap + syntax.end)
        return
    quote = syntax.quote or '"'
    yield "{"
    for key in keys:
        yield from (key if syntax.quote else f'"{key}"', ":[", quote, letters(chooser), quote, "]", ",")
    yield "z:1}" if syntax.quote else '"z": 1}'


def calls(dialect, chooser):
    leads = ["".join(chooser.choice(dialect.starts))]
    leads += chooser.choices(dialect.between, k=chooser.randint(0, 2)) if dialect.between else []
    for lead in leads:
        name = chooser.choice(TOOLS).name
        yield from (spelled(lead, name), name, spelled(chooser.choice(dialect.heads), name))
        yield from arguments(dialect, chooser)
    yield spelled(chooser.choice(dialect.ends), "")


def garbled(dialect, chooser):
    """The pieces of a reply that was well formed before a few of them were dropped, cut or added."""
    thinking, answer = dialect.thinking, dialect.answer
    makers = [
        lambda: [usual(chooser.choice(thinking.opens)), letters(chooser)],
        lambda: [letters(chooser), thinking.close, answer.restart],
        lambda: [usual(chooser.choice(answer.opens or [""])), letters(chooser), answer.close, answer.restart],
        lambda: [*calls(dialect, chooser)],
    ]
    pieces = [
        piece for make in makers * chooser.choice([1, 1, 2]) if chooser.random() < 0.6 for piece in make()
    ]
    for _ in range(chooser.choice([0, 1, 1, 2, 5, 20]) if pieces else 0):
        at = chooser.randrange(len(pieces))
        cut, other = chooser.randint(0, len(pieces[at])), chooser.choice([*NOISE, *pieces, letters(chooser)])
        pieces[at] = chooser.choice(
            [pieces[at][:cut], pieces[at][cut:], pieces[at][:cut] + other + pieces[at][cut:]]
        )
    return pieces[: chooser.choice([None, None, chooser.randint(0, len(pieces))])]


def read(shape, pieces):
    reader = ReplyReader(shape)
    deltas = [delta for piece in pieces for delta in reader.push(piece)] + reader.push("", last=True)
    for number, part in enumerate(reader.parts):
        assert part.text == "".join(delta.text for delta in deltas if delta.number == number), "deltas differ"
    return reader.parts


def split(text, chooser):
    cuts = sorted(chooser.choices(range(len(text) + 1), k=chooser.randint(1, 12)))
    return [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])]


def looks(shape, text):
    """How often the reader looks at a character: a measure of its time that no other load disturbs."""
    count, peek = itertools.count(), Scanner.peek

    def counted(scanner):
        next(count)
        return peek(scanner)

    with mock.patch.object(Scanner, "peek", counted):
        read(shape, [text])
    return next(count)


def check(shape, pieces, chooser):
    text = "".join(pieces)
    parts = read(shape, [text])
    for other in (text, split(text, chooser)):
        assert [*map(astuple, read(shape, other))] == [*map(astuple, parts)], "a split changes the parts"
    assert all(isinstance(json.loads(part.text), dict) for part in parts if part.whole), (
        "a whole call is no object"
    )

    # Only a call that never ends may keep the argument that it was reading, and a repeated key its value.
    found, written = (WORD.findall(each) for each in ("".join(part.text for part in parts), text))
    if any(part.kind == "call" and (not part.whole or part.name == "get_all") for part in parts):
        assert set(found) <= set(written), "text is made up"
    else:
        assert found == written, "text is lost"

    stops = AnswerStops(shape, ["never said"])
    assert "".join(map(stops.push, split(text, chooser))) + stops.flush() == text, "stop strings lose text"

    if pieces and chooser.random() < 0.1:
        start = chooser.randrange(len(pieces))
        end = chooser.randint(start + 1, min(start + 8, len(pieces)))
        short, long = (
            "".join(pieces[:start] + pieces[start:end] * times + pieces[end:]) for times in (60, 240)
        )
        assert looks(shape, long) <= 6 * looks(shape, short) + LOOKS_A_CHARACTER * len(text), (
            "it is not linear"
        )


def fuzz(seed):
    chooser = random.Random(seed)
    dialect = chooser.choice(DIALECTS)
    shape = ReplyFormat(
        dialect=dialect,
        thinking=chooser.choice(["no", "maybe", "maybe", "open"]),
        tools=TOOLS if chooser.random() < 0.9 else (),
        schema={} if chooser.random() < 0.1 else None,
    )
    pieces = garbled(dialect, chooser)
    try:
        check(shape, pieces, chooser)
    except Exception as error:
        error.add_note(f"--seed {seed}: {dialect.name}, thinking {shape.thinking}: {''.join(pieces)!a}")
        raise


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0, help="of the first reply")
    options = parser.parse_args()
    deadline, seed = time.monotonic() + options.seconds, options.seed
    while time.monotonic() < deadline:
        fuzz(seed)
        seed += 1
    print(f"{seed - options.seed} replies, no failure")


if __name__ == "__main__":
    main()
