"""Splits a reply, as it arrives, into reasoning, text and tool calls."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

from forerun.text.tools.arguments import read_arguments
from forerun.text.tools.reply_format import ReplyFormat
from forerun.text.tools.scanner import Emit, Scanner, Wait
from forerun.text.tools.spelling import Spellings
from forerun.text.tools.tool import Tool, parse_json

Kind: TypeAlias = Literal["reasoning", "text", "call"]


@dataclass
class Part:
    """A reply is usually a thought, a text and calls, or some of these, in that order."""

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


class ReplyReader:
    """It knows every spelling that the grammar allows. Any other is passed on as text."""

    def __init__(self, shape: ReplyFormat) -> None:
        self.parts: list[Part] = []
        self.in_thought = shape.thinking == "open"
        self.answer_at: int | None = None
        """Where the reply's text or calls begin, once that is known: past a thought and any markup."""
        self.settled = 0
        """The answer does not begin before this."""
        self.thought_calls: str | None = None
        """The text of the calls that an unclosed thought ran into."""
        self._shape, self._dialect = shape, shape.dialect
        self._tools = {tool.name: tool for tool in shape.tools}
        self._beginnings = {name[:end] for name in self._tools for end in range(1, len(name) + 1)}
        self._scanner = Scanner()
        self._fresh: dict[int, list[str]] = {}
        self._say, self._think = partial(self._add, "text"), partial(self._add, "reasoning")
        self._reading = self._read()
        next(self._reading, None)

    def push(self, text: str, last: bool = False) -> list[Delta]:
        """Text that may yet turn out to be markup is held back until `last`."""
        self._scanner.characters += text
        self._scanner.ended = last
        next(self._reading, None)
        if self.in_thought:
            self.settled = len(self._scanner.characters)
        deltas = [Delta(n, self.parts[n], "".join(pieces)) for n, pieces in self._fresh.items()]
        self._fresh.clear()
        for delta in deltas:
            grown, delta.part.text = delta.part.text, ""  # with one reference, a string grows in place
            grown += delta.text
            delta.part.text = grown
        return deltas

    def _open(self, part: Part) -> Emit:
        self._fresh[len(self.parts)] = []
        self.parts.append(part)
        return partial(self._add, part.kind)

    def _add(self, kind: Kind, text: str) -> None:
        if text:
            if not self.parts or self.parts[-1].kind != kind:
                self._open(Part(kind))
            self._fresh.setdefault(len(self.parts) - 1, []).append(text)

    def _read(self) -> Wait[None]:
        scanner, state, opens = self._scanner, self._shape.thinking, self._dialect.thinking.opens
        if state == "open" or (state == "maybe" and (yield from scanner.accept(opens))):
            yield from self._read_thought()
        headed = state != "no"
        while True:
            if headed and self._dialect.answer.restart and (yield from scanner.accept(opens)):
                yield from self._read_thought()
            elif not (yield from self._read_message(headed)):
                break
            headed = True
        yield from scanner.until((), self._say)

    def _read_thought(self) -> Wait[None]:
        scanner = self._scanner
        self.in_thought = True
        yield from scanner.spaces()
        # A scanner of its own keeps a call that is only quoted from reaching past the thought's end.
        inner = Scanner()
        calls = self._read_calls_in_thought(inner)

        def feed(text: str) -> None:
            inner.characters += text
            next(calls, None)

        closed = yield from scanner.until(
            (self._dialect.thinking.close,), feed if self._shape.openers else self._think
        )
        self.in_thought, inner.ended = not closed, True
        feed("")
        if closed:
            yield from scanner.literal(self._dialect.answer.restart)
            yield from scanner.spaces()

    def _read_calls_in_thought(self, scanner: Scanner) -> Wait[None]:
        """Calls in a thought count only if they are well formed and end the reply, with the thought open."""
        while found := (yield from scanner.until(self._shape.openers, self._think)):
            held: dict[int, tuple[Part, list[str]]] = {}

            def hold(part: Part, held: dict[int, tuple[Part, list[str]]] = held) -> Emit:
                return held.setdefault(id(part), (part, []))[1].append

            if (yield from self._read_calls(scanner, self._shape.leads(found.mark), hold)):
                end = scanner.at
                yield from scanner.spaces()
                if not (yield from scanner.peek()) and self.in_thought:
                    self.thought_calls = scanner.since(found.start)
                    for part, pieces in held.values():
                        self._open(part)("".join(pieces))
                    return
                scanner.at = end
            self._think(found.gap + scanner.since(found.start))

    def _read_message(self, headed: bool) -> Wait[bool]:
        """Text, calls or both. True if another message follows."""
        scanner, shape, answer = self._scanner, self._shape, self._dialect.answer
        start = scanner.at
        wrapped = (
            headed and (answer.restart or shape.schema is None) and (yield from scanner.accept(answer.opens))
        )
        if self.answer_at is None:
            self.answer_at = scanner.at
        if not wrapped and (headed or not answer.restart or shape.must_call):
            # JSON may hold an opener in a string, so under a schema calls come only at the start.
            leads = shape.leads("") if shape.schema is None else tuple(map("".join, shape.starts))
            if (yield from self._read_final_calls(leads)):
                return False
            scanner.at = start
        closes = (answer.close,) if wrapped or answer.restart else ()
        return shape.schema is None and (yield from self._read_text(closes))

    def _read_text(self, closes: Spellings) -> Wait[bool]:
        scanner, thinking, restart = self._scanner, self._dialect.thinking, self._dialect.answer.restart
        thoughts = (*thinking.opens, thinking.close) if thinking.anywhere else ()
        while found := (yield from scanner.until((*self._shape.openers, *closes, *thoughts), self._say)):
            if found.mark in closes:
                if restart:
                    yield from scanner.literal(restart)
                    return True
            elif found.mark in thoughts:
                self._say(found.gap)
                if found.mark != thinking.close:
                    yield from self._read_thought()
            elif (yield from self._read_final_calls(self._shape.leads(found.mark))):
                break
            elif scanner.ran_out:  # the reply was cut off before the tool's name
                scanner.at = len(scanner.characters)
            else:
                self._say(found.gap + scanner.since(found.start))
        return False

    def _read_final_calls(self, leads: Spellings) -> Wait[bool]:
        """False if no call begins here."""
        scanner, count = self._scanner, len(self.parts)
        scanner.ran_out = False
        yield from self._read_calls(scanner, leads, self._open)
        if len(self.parts) == count:
            return False
        if scanner.ran_out:  # what is left is the start of more markup
            scanner.at = len(scanner.characters)
        yield from scanner.spaces()
        return True

    def _read_calls(self, scanner: Scanner, leads: Spellings, begin: Callable[[Part], Emit]) -> Wait[bool]:
        """Whether there were calls, all whole, and the markup that ends them."""
        tool = yield from self._read_head(scanner, leads)
        if tool is None:
            return False
        while tool:
            call = Part("call", tool.name)
            call.whole = yield from read_arguments(scanner, self._shape, tool, begin(call))
            if not call.whole:
                return False
            tool = yield from self._read_head(scanner, self._dialect.between)
        return (yield from scanner.accept(self._dialect.ends)) is not None

    def _read_head(self, scanner: Scanner, leads: Spellings) -> Wait[Tool | None]:
        start = scanner.at
        for lead in leads:
            if (yield from scanner.accept((lead,))) is None:
                continue
            name, named = "", scanner.at
            while (character := (yield from scanner.take())) and name + character in self._beginnings:
                name += character
            for end in range(len(name), 0, -1):
                scanner.at = named + end
                tool = self._tools.get(name[:end])
                if tool and (yield from scanner.accept(self._dialect.heads, tool.name)) is not None:
                    return tool
            scanner.at = start
        return None
