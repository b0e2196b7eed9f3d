"""Reads a call's arguments in any dialect, and writes them as JSON while they arrive."""

import json
import re
from typing import Any

from forerun.text.tools.dialect import Elements
from forerun.text.tools.reply_format import ReplyFormat
from forerun.text.tools.scanner import Emit, Scanner, Wait
from forerun.text.tools.schema import ANY, Node, Object, String, admits
from forerun.text.tools.schema.nodes import NOTHING, kind_of
from forerun.text.tools.tool import Tool, parse_json

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_ESCAPES = {"\\'": "'", **{each: json.dumps(each)[1:-1] for each in ('"', *map(chr, range(32)))}}
_STRINGS_AND_WORDS = re.compile(r"""("(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?)|True|False|None""", re.DOTALL)


def read_arguments(scanner: Scanner, shape: ReplyFormat, tool: Tool, emit: Emit) -> Wait[bool]:
    """Whether they came to their end, and make a JSON object."""
    syntax = shape.dialect.arguments
    written: list[str] = []

    def write(text: str) -> None:
        written.append(text)
        emit(text)

    if isinstance(syntax, Elements):
        yield from _read_elements(scanner, syntax, tool, shape.enforces(tool), write)
    elif (yield from scanner.peek()) == "{":
        yield from (
            _read_quoted(scanner, syntax.quote, write) if syntax.quote else _read_json(scanner, write)
        )
    return isinstance(_json_or_text("".join(written)), dict)


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _json_or_text(text: str) -> Any:
    try:
        return parse_json(_PYTHON_WORDS.get(text.strip(), text))
    except ValueError:
        return text


def _respelled(found: re.Match[str]) -> str:
    """A string or a word of Python's, in JSON."""
    if not found[1]:
        return _PYTHON_WORDS[found[0]]
    quote, inside = found[0][0], found[0][1:-1]
    if not found[0][1:].endswith(quote):
        return found[0]
    escaped = re.sub(r'\\.|["\x00-\x1f]', lambda each: _ESCAPES.get(each[0], each[0]), inside)
    return f'"{escaped}"'


def _container_or_text(text: str) -> Any:
    """A list or an object that is not quite JSON: it is written as in Python, or has real line breaks."""
    if not text.lstrip().startswith(("[", "{")):
        return text
    value = _json_or_text(_STRINGS_AND_WORDS.sub(_respelled, text))
    return text if isinstance(value, str) else value


def _read_json(scanner: Scanner, write: Emit) -> Wait[None]:
    depth, quoted = 0, False
    while character := (yield from scanner.take()):
        write(character)
        if character == "\\":
            write((yield from scanner.take()))
        elif character == '"':
            quoted = not quoted
        elif not quoted:
            depth += (character in "{[") - (character in "}]")
            if not depth:
                return


def _read_quoted(scanner: Scanner, quote: str, write: Emit) -> Wait[None]:
    """Like JSON, but with bare keys, and strings between two of `quote`."""
    brackets: list[str] = []
    is_key = False
    while character := (yield from scanner.peek()):
        if (yield from scanner.literal(quote)):
            write('"')
            if not (found := (yield from scanner.until((quote,), lambda text: write(_dump(text)[1:-1])))):
                return
            write(_dump(found.gap)[1:])
        elif character in "{[]},:":
            scanner.at += 1
            write(character + " " * (character in ",:"))
            if character in "{[":
                brackets.append(character)
            elif character in "]}":
                brackets.pop()
            if not brackets:
                return
            is_key = character in "{," and brackets[-1] == "{"
        else:
            start = scanner.at
            scanner.at += 1
            while (yield from scanner.peek()) not in "{[]},:<":  # the end of the text is in any string
                scanner.at += 1
            word = scanner.since(start).strip()
            write(_dump(word) if is_key else _PYTHON_WORDS.get(word, word))
        yield from scanner.spaces()


def _typed(node: Node, text: str) -> Any:
    """The value of an argument that was written bare. What fits none of its types is a string."""
    value = _json_or_text(text)
    if value is text and node.variants and "string" not in node.kinds:
        value = _container_or_text(text)
    if isinstance(value, str):
        return text
    if node is NOTHING:  # a key that the schema does not list
        return value
    fits = admits(node, value) if "string" in node.kinds else kind_of(value) in node.kinds
    return value if fits else text


def _member_of_any(forms: list[Object], key: str) -> Node:
    return Node([variant for form in forms for variant in form.member(key).variants])


def _typed_together(forms: list[Object], texts: dict[str, str]) -> dict[str, Any]:
    """Where the arguments have several forms, the type of one may depend on another that comes later."""
    for form in forms:
        arguments = {key: _typed(form.member(key), text) for key, text in texts.items()}
        if admits(Node([form]), arguments):
            return arguments
    return {key: _typed(_member_of_any(forms, key), text) for key, text in texts.items()}


def _is_json(node: Node, first: str) -> bool:
    """Whether the node's grammar takes a value that starts so for JSON, and not for a bare string."""
    kind = {"[": "array", "{": "object"}.get(first)
    return kind in node.kinds and not any(isinstance(each, String) and each.is_free for each in node.variants)


def _read_odd_key(scanner: Scanner, syntax: Elements, keys: list[str]) -> Wait[str]:
    """One of these keys, which hold the mark that ends a key, if it comes next."""
    start = scanner.at
    for key in keys:
        if (yield from scanner.literal(key + syntax.key_close)):
            scanner.at = start + len(key)
            return key
    return ""


def _read_elements(scanner: Scanner, syntax: Elements, tool: Tool, enforced: bool, write: Emit) -> Wait[None]:
    """A string flows as it comes. A value that must be converted is held until its end."""
    flagged = bool(syntax.json_key_close)
    root = ANY if flagged else tool.resolved.root
    forms = [each for each in root.variants if isinstance(each, Object)]
    joints = syntax.joints(syntax.value_close)
    odd_keys = sorted({key for form in forms for key in form.properties if syntax.key_close in key})[::-1]
    held: dict[str, str] = {}
    write("{")
    if (joint := (yield from scanner.accept(syntax.joints()))) is None:
        return
    more, comma = joint == syntax.joints()[0], ""
    while more:
        letters = [(yield from _read_odd_key(scanner, syntax, odd_keys))]
        closed = yield from scanner.until(
            (syntax.key_close, syntax.json_key_close)[: 1 + flagged], letters.append
        )
        if not closed:
            return
        key, letters = "".join(letters) + closed.gap, []
        yield from scanner.literal(syntax.frame)
        node = forms[0].member(key) if len(forms) == 1 else _member_of_any(forms, key)
        flows = closed.mark == syntax.key_close if flagged else len(forms) == 1 and node.kinds == {"string"}
        if len(forms) == 1:
            write(f"{comma}{_dump(key)}: " + '"' * flows)
        first = yield from scanner.peek()
        if (first in ("[", "{") and not flows) if flagged else (enforced and _is_json(node, first)):
            yield from _read_json(scanner, letters.append)  # its strings may hold any markup
        emit: Emit = (lambda text: write(_dump(text)[1:-1])) if flows else letters.append
        if not (found := (yield from scanner.until(joints, emit))):
            return
        emit(found.gap.removesuffix(syntax.frame))
        text = "".join(letters)
        if len(forms) > 1:
            held[key] = text
        else:
            write('"' if flows else _dump(_json_or_text(text) if flagged else _typed(node, text)))
        more, comma = found.mark == joints[0], ", "
    write(_dump(_typed_together(forms, held))[1:])
