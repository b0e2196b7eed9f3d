"""Splits a reply, as it arrives, into reasoning, text and tool calls."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

from forerun.text.tools.dialects import (
    DSML_END_PARAMETER,
    DSML_PARAMETER,
    END_PARAMETER,
    END_THINK,
    PARAMETER,
    THINK,
    Dialect,
)
from forerun.text.tools.scanner import Scanner, Wait
from forerun.text.tools.tool import Tool, parse_json

Kind: TypeAlias = Literal["reasoning", "text", "call"]


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    """What a reply may hold."""

    dialect: Dialect
    thinking: Literal["no", "maybe", "open"] = "no"
    """`maybe`: the model may open a thought itself. `open`: the prompt has opened one."""
    tools: Sequence[Tool] = ()
    must_call: bool = False
    parallel: bool = True
    schema: Any = None
    """A JSON schema that a reply without calls follows."""


@dataclass
class Part:
    """A reply is at most one thought, then at most one text, then any calls."""

    kind: Kind
    name: str = ""
    """The tool that is called."""
    text: str = ""
    """Of a call, its arguments as JSON."""
    whole: bool = False
    """A call's arguments came to their end. One that is not whole must never be run."""

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(parse_json(self.text))


class Delta(NamedTuple):
    """More text for a part, which is new if no delta named it before."""

    number: int
    part: Part
    text: str


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _json_or_text(text: str) -> Any:
    try:
        return parse_json(text)
    except ValueError:
        return text


class ReplyReader:
    """It expects the spelling that `grammar.py` enforces. Any other is passed on as text."""

    def __init__(self, shape: ReplyFormat) -> None:
        self.parts: list[Part] = []
        self._shape = shape
        self._scanner = Scanner()
        self._fresh: dict[int, list[str]] = {}
        self._reading = self._read()

    def push(self, text: str, last: bool = False) -> list[Delta]:
        """Text that may yet turn out to be markup is held back until `last`."""
        self._scanner.characters += text
        self._scanner.ended = last
        next(self._reading, None)
        deltas = [Delta(n, self.parts[n], "".join(pieces)) for n, pieces in self._fresh.items()]
        self._fresh.clear()
        for delta in deltas:
            delta.part.text += delta.text
        return deltas

    def _open(self, part: Part) -> None:
        self._fresh[len(self.parts)] = []
        self.parts.append(part)

    def _add(self, kind: Kind, text: str) -> None:
        if text:
            if not self.parts or self.parts[-1].kind != kind:
                self._open(Part(kind))
            self._fresh.setdefault(len(self.parts) - 1, []).append(text)

    def _read(self) -> Wait[None]:
        scanner, shape, say = self._scanner, self._shape, partial(self._add, "text")
        if shape.thinking == "open" or (shape.thinking == "maybe" and (yield from scanner.accept(THINK))):
            yield from scanner.spaces()
            yield from scanner.until(END_THINK, partial(self._add, "reasoning"), trim=True)
            yield from scanner.spaces()
        if shape.tools:
            opener = shape.dialect.opener
            if shape.schema is not None or not opener:  # JSON may hold the opener, in a string
                opened = yield from scanner.accept(opener)
            else:
                opened = yield from scanner.until(opener, say, trim=True)
            start = scanner.at
            if opened and (yield from self._read_calls()):
                return
            scanner.at = start
            say(opener if opened else "")
        yield from scanner.until(None, say)

    def _read_calls(self) -> Wait[bool]:
        """False if what follows the opener is no call. One that ends before its name is dropped."""
        scanner, dialect = self._scanner, self._shape.dialect
        yield from scanner.accept(dialect.lead)
        start = scanner.at
        tool = yield from self._read_head()
        if tool is None:
            rest = "".join(scanner.characters[start:])
            heads = (head for each in self._shape.tools for head in dialect.heads_of(each.name))
            return bool(dialect.opener) and scanner.ended and any(head.startswith(rest) for head in heads)
        while tool:
            self._open(call := Part("call", tool.name))
            if dialect.arguments != "json":
                call.whole = yield from self._read_elements(tool)
            else:
                start = scanner.at
                yield from scanner.bracketed(partial(self._add, "call"))
                call.whole = isinstance(_json_or_text("".join(scanner.characters[start : scanner.at])), dict)
            if dialect.between is None or not (yield from scanner.accept(dialect.tail + dialect.between)):
                break
            tool = yield from self._read_head()
        return True

    def _read_head(self) -> Wait[Tool | None]:
        for tool in self._shape.tools:
            if (yield from self._scanner.accept(*self._shape.dialect.heads_of(tool.name))):
                return tool
        return None

    def _read_elements(self, tool: Tool) -> Wait[bool]:
        """Turn an element for each argument into one JSON object."""
        scanner, dialect, write = self._scanner, self._shape.dialect, partial(self._add, "call")
        dsml = dialect.arguments == "dsml"
        write("{")
        comma = ""
        yield from scanner.spaces()
        while (yield from scanner.accept(DSML_PARAMETER if dsml else PARAMETER)):
            letters: list[str] = []
            if not (yield from scanner.until('" string=' if dsml else ">", letters.append)):
                return False
            key = "".join(letters)
            write(f'{comma}"{_escaped(key)}": ')
            if not (yield from (self._read_flagged() if dsml else self._read_bare(tool, key))):
                return False
            comma = ", "
            yield from scanner.spaces()
        start = scanner.at
        whole = yield from scanner.accept(dialect.tail.partition("\n")[0])
        scanner.at = start
        write("}" * whole)
        return whole

    def _read_bare(self, tool: Tool, key: str) -> Wait[bool]:
        yield from self._scanner.accept("\n")
        convert = None if tool.types(key) == {"string"} else partial(tool.typed, key)
        return (yield from self._read_value(("\n" + END_PARAMETER, END_PARAMETER), convert))

    def _read_flagged(self) -> Wait[bool]:
        string = yield from self._scanner.accept('"true">')
        if not string and not (yield from self._scanner.accept('"false">')):
            return False
        return (yield from self._read_value((DSML_END_PARAMETER,), None if string else _json_or_text))

    def _read_value(self, ends: Sequence[str], convert: Callable[[str], Any] | None) -> Wait[bool]:
        """A string flows as it comes. A value that must be converted is held until its end."""
        scanner, write, value = self._scanner, partial(self._add, "call"), ""
        write("" if convert else '"')
        while not (yield from scanner.accept(*ends)):
            if not (character := (yield from scanner.take())):
                return False
            if convert:
                value += character
            else:
                write(_escaped(character))
        write(json.dumps(convert(value), ensure_ascii=False) if convert else '"')
        return True
