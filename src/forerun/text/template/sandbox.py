"""Runs the Jinja that a model file carries. Jinja's sandbox guards Python's objects; this adds limits on
time and size, so that a runaway template ends in an error."""

import functools
import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, ClassVar

from jinja2 import Template, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

MAX_SECONDS = 3.0
"""Processor time for one rendering. Real templates take milliseconds."""

MAX_SIZE = 1 << 24
"""Characters in a string, or items in a list."""

MAX_INTEGER_BITS = 4096

_deadline: ContextVar[float] = ContextVar("deadline", default=float("inf"))
_SEQUENCES = (str, bytes, list, tuple)
_HUGE_WIDTH = re.compile(r"[%:][^%{}\s]{0,20}?(\d{8}|\*)")


class LimitError(Exception):
    """A template ran too long or grew too large."""


def _check(size: int = 0) -> None:
    if size > MAX_SIZE:
        raise LimitError(f"it makes more than {MAX_SIZE} characters")
    if time.thread_time() > _deadline.get():
        raise LimitError(f"it runs for more than {MAX_SECONDS:g} seconds")


def _checked(value: Any) -> Any:
    _check(len(value) if isinstance(value, _SEQUENCES) else 0)
    return value


def _timed(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check()
        yield item


def _join(pieces: Iterable[str]) -> str:
    kept, size = [], 0
    for piece in pieces:
        size += len(piece)
        _check(size)
        kept.append(piece)
    return "".join(kept)


def _check_growth(name: str, arguments: list[Any]) -> None:
    """Refuse the string operations that could ask for any amount of memory in one call."""
    texts = [argument for argument in arguments if isinstance(argument, str)]
    # The first argument is the value itself, which may well be a large number, such as a schema's maximum.
    _check(max((abs(argument) for argument in arguments[1:] if isinstance(argument, int)), default=0))
    if name == "replace" and len(texts) >= 3:
        _check(texts[0].count(texts[1]) * len(texts[2]))
    elif name == "join":
        lists = [argument for argument in arguments if isinstance(argument, list | tuple)]
        for items in lists:
            _check(sum(len(item) for item in items if isinstance(item, str)))
        _check(math.prod(map(len, texts)) * math.prod(map(len, lists)))  # a separator for each item
    elif name in ("format", "%") and texts and _HUGE_WIDTH.search(texts[0]):
        _check(MAX_SIZE + 1)


def _limited(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)  # keeps the attributes that tell Jinja what to pass first
    def limited(*args: Any, **kwargs: Any) -> Any:
        _check_growth(name, [*args, *kwargs.values()])
        return _checked(function(*args, **kwargs))

    return limited


class _OwnList(list[Any]):
    """A list that the template itself wrote, and so may change."""


class _AddChecks(NodeTransformer):
    """Sends every loop, `~` and list through a filter, since the sandbox has no hook for them."""

    def visit_List(self, node: nodes.List) -> nodes.Node:
        self.generic_visit(node)
        return nodes.Filter(node, "_own", [], [], None, None, lineno=node.lineno)

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = nodes.Filter(node.iter, "_timed", [], [], None, None, lineno=node.lineno)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        return nodes.Filter(node, "_checked", [], [], None, None, lineno=node.lineno)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})
    concat = staticmethod(_join)

    def __init__(self, filters: Mapping[str, Any], functions: Mapping[str, Any]) -> None:
        # Not optimised: folding constants would run parts of the template before any clock is set.
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[loopcontrols, _GenerationTag]
        )
        self.filters = {name: _limited(name, each) for name, each in {**self.filters, **filters}.items()}
        self.filters |= {"_timed": _timed, "_checked": _checked, "_own": _OwnList}
        self.globals.update(functions)
        del self.globals["lipsum"]

    def build(self, source: str) -> Template:
        return self.from_string(_AddChecks().visit(self.parse(source)).set_environment(self))

    def run(self, template: Template, variables: Mapping[str, Any]) -> str:
        before = _deadline.set(time.thread_time() + MAX_SECONDS)
        try:
            return template.render(variables)
        finally:
            _deadline.reset(before)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        is_own_stack = isinstance(obj, _OwnList) and attr in ("append", "pop")
        return is_own_stack or super().is_safe_attribute(obj, attr, value)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        owner = getattr(getattr(function, "__wrapped__", function), "__self__", None)
        if isinstance(owner, str):
            _check_growth(function.__name__, [owner, *args, *kwargs.values()])
        return _checked(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > MAX_INTEGER_BITS:
                raise LimitError(f"it makes a number of more than {MAX_INTEGER_BITS} bits")
        elif operator == "*":
            for sequence, times in ((left, right), (right, left)):
                if isinstance(sequence, _SEQUENCES) and isinstance(times, int):
                    _check(len(sequence) * times)
        elif operator == "%":
            _check_growth("%", [left])
        return _checked(super().call_binop(context, operator, left, right))
