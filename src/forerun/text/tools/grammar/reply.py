"""Rules for a whole reply: its thought, its text and its calls."""

from collections import defaultdict
from collections.abc import Sequence

from forerun.contracts.errors import PromptError
from forerun.text.tools.dialect import JSON, Elements
from forerun.text.tools.grammar.elements import ElementValues
from forerun.text.tools.grammar.rules import BYTES, TEXT, Rules, either, quoted, repeated
from forerun.text.tools.grammar.values import Values
from forerun.text.tools.reply_format import ReplyFormat, call_marks
from forerun.text.tools.schema import ANY_OBJECT, Node, resolve
from forerun.text.tools.spelling import trimmed
from forerun.text.tools.tool import Tool

MAX_CALLS = 32
"""In one reply. Small models would otherwise repeat a call until the context is full."""

_ANY_ARGUMENTS = Node([ANY_OBJECT])


def write_grammar(shape: ReplyFormat, flexible: bool = True) -> str | None:
    """None if any reply will do. Unless `flexible`, calls have only their usual spelling."""
    if shape.tools or shape.schema is not None:
        return _Reply(shape, flexible).text()
    if shape.dialect.answer.restart:
        # With channels, only a grammar keeps a model from opening a second thought once its budget is spent.
        budgeted = shape.thinking_budget is not None and shape.thinking != "no"
        return _Reply(shape, flexible).text() if budgeted or shape.must_not_call else None
    return _text_without(call_marks(shape.dialect)) if shape.must_not_call else None


def _text_without(marks: Sequence[str]) -> str:
    rules = Rules()
    return rules.text(rules.terminal(f"{TEXT} & ~({BYTES} {rules.spelled(marks, True)} {BYTES})") + "?")


def _arguments(tool: Tool, shape: ReplyFormat) -> Node:
    if not shape.enforces(tool):
        return _ANY_ARGUMENTS
    root, skipped = tool.resolved
    if skipped and tool.strict:
        raise PromptError(f"the schema of the tool {tool.name} cannot be enforced: {skipped[0]}")
    return root


class _Reply:
    def __init__(self, shape: ReplyFormat, flexible: bool) -> None:
        self._shape, self._dialect, self._flexible = shape, shape.dialect, flexible
        self._rules = rules = Rules()
        self._json = ""
        if shape.schema is not None and not shape.must_call:
            root, skipped = resolve(shape.schema)
            if skipped:
                raise PromptError(f"the schema cannot be enforced: {skipped[0]}")
            self._json = Values(rules, JSON, flexible=False).rule(root)
        self._heads = self._heads_by_arguments()

    def text(self) -> str:
        shape, rules, thinking = self._shape, self._rules, self._dialect.thinking
        if self._dialect.answer.restart:
            after = rules.reserve()
            rules.define(after, self._message(after, headed=True))
            first = after if shape.thinking != "no" else self._message(after, headed=False)
            after = f"{quoted(self._dialect.answer.restart)} {after}"
        else:
            after = self._body(after_thought=True)
            first = self._body(
                barred=rules.spelled(thinking.opens, True) if shape.thinking == "maybe" else ""
            )
        thought = f"{rules.lazy(f'{TEXT} {quoted(thinking.close)}')} {after}"
        starts = {
            "no": first,
            "open": thought,
            "maybe": f"{rules.spelled(thinking.opens, True)} {thought} | {first}",
        }
        return rules.text(starts[shape.thinking])

    def _heads_by_arguments(self) -> dict[str, str]:
        """For each rule of arguments, a terminal for the names and heads of the tools that take them."""
        rules, syntax = self._rules, self._dialect.arguments
        values = (
            ElementValues(rules, syntax, self._flexible)
            if isinstance(syntax, Elements)
            else Values(rules, syntax, self._flexible)
        )
        heads = defaultdict(list)
        for tool in self._shape.tools:
            head = rules.spelled(self._dialect.heads, self._flexible, tool.name)
            heads[values.rule(_arguments(tool, self._shape))].append(f"{quoted(tool.name)} {head}")
            rules.check()
        return {arguments: rules.terminal(either(each)) for arguments, each in heads.items()}

    def _call(self, lead: str) -> str:
        rules = self._rules
        return rules.rule(
            either(f"{rules.terminal(f'{lead} {head}')} {each}" for each, head in self._heads.items())
        )

    def _calls(self, leads: Sequence[str], gap: str = "") -> str:
        """From one of these spellings to the end of the reply."""
        rules, dialect = self._rules, self._dialect
        further = ""
        if self._shape.parallel and dialect.between:
            further = repeated(self._call(rules.spelled(dialect.between, self._flexible)), 0, MAX_CALLS - 1)
        end = rules.terminal(rules.spelled(dialect.ends, self._flexible) + " /[ \\n]{0,2}/" * self._flexible)
        return (
            f"{self._call(f'{gap} {rules.spelled(leads, self._flexible)}')} {rules.rule(f'{further} {end}')}"
        )

    def _body(self, after_thought: bool = False, barred: str = "") -> str:
        """What follows any thought. Its text must not start with the terminal `barred`."""
        shape, rules = self._shape, self._rules
        gap = "SPACE" * after_thought
        if shape.must_call:
            return self._calls([opener + lead for opener, lead in shape.starts], gap)
        bare = shape.leads("")
        if self._json:
            # A bare call begins as JSON does, so it has its first terminal in common with that.
            ways = [
                self._json,
                *([f'"{{" {self._calls([lead.partition("{")[2] for lead in bare])}'] if bare else []),
            ]
            opened = [opener + lead for opener, lead in shape.starts if opener]
            ways += [self._calls(opened)] if opened else []
            return "/\\n{1,2}/? " * after_thought + either(ways)
        ways, starts = [], [barred] * bool(barred)
        if bare:
            ways.append(self._calls(bare, gap))
            starts.append(f"/\\s*/ {rules.spelled(bare, True)} {either(self._heads.values())}")
        unless = f" & ~({either(starts)} {BYTES})" * bool(starts)
        for opener in shape.openers:
            opening = rules.lazy(f"({TEXT} {rules.spelled([trimmed(opener)], True)}){unless}")
            ways.append(f"{opening} {self._calls(shape.leads(opener))}")
        return either([*ways, rules.terminal(TEXT + unless) + "?"])

    def _message(self, following: str, headed: bool) -> str:
        """One message of a format with channels. If not `headed`, the prompt has begun a text."""
        shape, rules, answer = self._shape, self._rules, self._dialect.answer
        ways = [self._calls(shape.leads(""))] if shape.tools and (headed or shape.must_call) else []
        header = rules.spelled(answer.opens, True) if headed else ""
        if self._json:
            ways.append(f"{header} {self._json}")
        elif not shape.must_call:
            ways.append(rules.terminal(f"{header} {TEXT}") + "?" * (not headed))
            closed = rules.lazy(f"{header} {TEXT} {quoted(answer.close)}")
            ways.append(f"{closed} {quoted(answer.restart)} {following}")
        return either(ways)
