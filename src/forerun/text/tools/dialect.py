"""The description of how a model writes thoughts and tool calls, which the reader and the grammar follow.

Markup is given as spellings: see `spelling.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from forerun.text.tools.spelling import Spellings, pattern, usual

TOOLS_PROMPT = """\
You can call functions. These are the tools you have access to:
<tools>$tools</tools>

To call one or more of them, reply in this format:
$example
When no call is needed, answer in plain text."""


@dataclass(frozen=True, kw_only=True)
class Thinking:
    opens: Spellings
    close: str
    gap: str = ""
    """What the model usually writes between a thought's last word and `close`."""
    anywhere: bool = False
    """The markers never occur in ordinary text, and a thought may interrupt an answer."""

    def opened(self, reply: str) -> bool:
        """Whether a reply starts with a thought, and is past the markup that opens it."""
        found = pattern(self.opens).match(reply) is not None
        return found and not usual(self.opens[0])[:-1].startswith(reply)


THINK = Thinking(opens=("~<think>",), close="</think>", gap="\n")


@dataclass(frozen=True, kw_only=True)
class Answer:
    """Markup around a reply's text."""

    opens: Spellings = ()
    close: str = ""
    restart: str = ""
    """If given, a reply is a row of messages, and this comes between any two: the format has channels."""


class Start(NamedTuple):
    """One way for a reply's calls to begin."""

    opener: str
    """Commits the model to a call, anywhere in its text. If empty, the call begins a message, and is told
    from text by the name of a known tool."""
    lead: str
    """From the opener to the tool's name."""


@dataclass(frozen=True, kw_only=True)
class Notation:
    """Arguments as one object in braces: JSON, unless there is a `quote`."""

    quote: str = ""
    """Surrounds strings, which have no escapes. Keys are bare."""
    comma: str = ", "
    colon: str = ": "


JSON = Notation()


@dataclass(frozen=True, kw_only=True)
class Elements:
    """Arguments as `(gap key_open KEY key_close frame VALUE frame value_close)* gap end`.

    A string is written bare, and any other value as JSON.
    """

    key_open: str
    key_close: str
    json_key_close: str = ""
    """If given, it replaces `key_close` before a value that is no string. Otherwise the schema tells."""
    frame: str = ""
    value_close: str
    gap: str = "\n"
    end: str

    def joints(self, before: str = "") -> tuple[str, str]:
        """What leads to another argument, and what ends them all.

        A value ends only at `value_close` and one of these, so it may hold `value_close` itself.
        """
        return before + self.gap + self.key_open, before + self.gap + self.end


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """Calls are `start NAME head ARGUMENTS (between NAME head ARGUMENTS)* end`."""

    name: str
    marks: tuple[str, ...]
    """A chat template that holds all of these writes this dialect."""
    starts: tuple[Start, ...]
    heads: Spellings
    arguments: Notation | Elements = JSON
    between: Spellings
    """Empty if a reply has at most one call."""
    ends: Spellings
    thinking: Thinking = THINK
    answer: Answer = Answer()

    spells_calls: bool = False
    """The template drops earlier calls or garbles them, so they go into the text of their messages."""
    result_prefix: str | None = None
    """If given, the template knows nothing of tools, and a result is a user's message that starts so."""
    tools_prompt: str = TOOLS_PROMPT
    """Joins the system message where the template does not show the tools."""
    preamble_is_thought: bool = False
    """The template has no place for text before calls, except in the thought."""
    adapt: Callable[[list[dict[str, Any]]], None] | None = None
    """Changes the messages into what the template expects."""
