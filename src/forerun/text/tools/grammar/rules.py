"""A Lark grammar, as it is being written.

llguidance's lexer never backs up: of two terminals that may come next, it follows the one that goes on. So
markup is joined into terminals that reach past the place where the choices part.
"""

import json
import time
from collections.abc import Iterable

from forerun.contracts.errors import PromptError
from forerun.text.tools.spelling import ID, ID_PATTERN, NAME, SPACE_PATTERN, is_space, pieces, usual

MAX_RULES = 10_000
"""Not counting terminals. It bounds the depth of the compiler's recursion."""
MAX_CHARACTERS = 4 << 20
MAX_SECONDS = 5.0
"""Processor time for resolving a request's schemas and writing their rules."""

TEXT, BYTES = "TEXT", "BYTES"
"""Any text, and any bytes. Under a negation only the second is seen at once to leave nothing, where the
first starts a search that a long `maxLength` makes too costly."""


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def either(choices: Iterable[str]) -> str:
    return f"({' | '.join(choices)})"


def repeated(item: str, least: int, most: int | None) -> str:
    if most == 0:
        return ""
    return f"({item})*" if (least, most) == (0, None) else f"({item}){{{least},{most or ''}}}"


class Rules:
    def __init__(self) -> None:
        self._lines = [f"{TEXT}: /(?s:.*)/", f"{BYTES}: ~/[a&&b]/", f"SPACE: /{SPACE_PATTERN}/"]
        self._names: dict[tuple[str, str], str] = {}
        self._count = self._rules = self._characters = 0
        self._deadline = time.thread_time() + MAX_SECONDS

    def reserve(self, prefix: str = "r") -> str:
        """A name, to `define` later."""
        self._count += 1
        self._rules += prefix == "r"
        return f"{prefix}{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")
        self._characters += len(body)
        self.check()

    def check(self) -> None:
        if (
            self._rules > MAX_RULES
            or self._characters > MAX_CHARACTERS
            or time.thread_time() > self._deadline
        ):
            raise PromptError("the schemas cannot be enforced: together they make too large a grammar")

    def rule(self, body: str) -> str:
        return self._named("r", "", body)

    def terminal(self, body: str) -> str:
        return self._named("T", "", body)

    def lazy(self, body: str) -> str:
        """A terminal that ends at its first match."""
        return self._named("l", "[lazy]", body)

    def spelled(self, spellings: Iterable[str], flexible: bool, name: str = "") -> str:
        """A terminal for markup: in all its spellings, or only in the usual one."""
        if not flexible:
            return self.terminal(quoted(usual(next(iter(spellings)), name).replace(ID, "0")))
        special = {NAME: quoted(name), ID: f"/{ID_PATTERN}/"}
        ways = (
            " ".join("SPACE" if is_space(each) else special.get(each) or quoted(each) for each in pieces(way))
            for way in spellings
        )
        return self.terminal(" | ".join(way or '""' for way in ways))

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines, ""])

    def _named(self, prefix: str, option: str, body: str) -> str:
        if (prefix, body) not in self._names:
            self._names[prefix, body] = name = self.reserve(prefix)
            self.define(name + option, body)
        return self._names[prefix, body]
