"""Reads messages and slash commands from the terminal. What is typed is kept in memory only."""

import difflib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from prompt_toolkit import PromptSession
from prompt_toolkit.application import get_app
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.layout.processors import TabsProcessor
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle
from prompt_toolkit.styles import Style

from forerun.cli import terminal
from forerun.contracts.errors import ForerunError, PromptError

QUOTES = '"""'

_KEYS = (
    (QUOTES, "Start and end a message of several lines. Alt-Enter also adds a line."),
    ("Tab", "Complete a command or its argument."),
    ("Up, Down", "Recall earlier messages."),
    ("Ctrl-C", "Stop a reply, or drop the line."),
)
_ALIASES = {"bye": "exit", "quit": "exit", "?": "help"}
_COMMAND = re.compile(r"/(?P<name>[A-Za-z?][\w-]*)(?:\s+(?P<argument>.*))?", re.DOTALL)  # not a longer path
_OPENS_BLOCK = re.compile(rf"\s*(?:/[\w-]+(?: [\w-]+)? +)?{QUOTES}")


class SlashCommand(NamedTuple):
    run: Callable[[str], object]
    """Given the rest of the line."""
    help: str
    argument: str = ""
    """As `/help` shows it. Empty if the command takes none."""
    completer: Completer | None = None


def unquoted(text: str) -> str:
    """Without the quotes of a block, or the line breaks next to them."""
    block = text.strip()
    if len(block) >= 2 * len(QUOTES) and block.startswith(QUOTES) and block.endswith(QUOTES):
        return block[len(QUOTES) : -len(QUOTES)].removeprefix("\n").removesuffix("\n")
    return text


def is_open_block(text: str) -> bool:
    opening = _OPENS_BLOCK.match(text)
    return opening is not None and not text[opening.end() :].rstrip().endswith(QUOTES)


class _Commands(Completer):
    def __init__(self, commands: Mapping[str, SlashCommand]) -> None:
        self._commands = commands

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        typed, space, argument = document.text_before_cursor.partition(" ")
        if not space:
            for name, command in self._commands.items():
                if typed and f"/{name}".startswith(typed):
                    yield Completion(f"/{name}" + " " * bool(command.argument), -len(typed))
        elif typed.startswith("/") and (found := self._commands.get(typed[1:])) and found.completer:
            yield from found.completer.get_completions(Document(argument), complete_event)


def confirm(question: str) -> bool:
    session: PromptSession[str] = PromptSession(output=create_output(always_prefer_tty=True))
    try:
        return session.prompt(terminal.neutralise(question) + " [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        return False


class Editor:
    """`fullness` gives the share of the context in use. An error ends a turn, never the conversation."""

    def __init__(
        self,
        answer: Callable[[str], None],
        commands: Mapping[str, SlashCommand],
        fullness: Callable[[], float],
    ) -> None:
        self._answer, self._fullness = answer, fullness
        self._commands = {
            **commands,
            "help": SlashCommand(self._help, "Show this."),
            "exit": SlashCommand(self._leave, "Leave. So do /bye and Ctrl-D."),
        }
        keys = KeyBindings()
        in_block = Condition(lambda: is_open_block(get_app().current_buffer.text))
        for bind in (keys.add("escape", "enter"), keys.add("enter", filter=in_block)):
            bind(lambda event: event.current_buffer.insert_text("\n"))
        self._session: PromptSession[str] = PromptSession(
            "> ",
            key_bindings=keys,
            completer=_Commands(self._commands),
            complete_style=CompleteStyle.READLINE_LIKE,
            input_processors=[TabsProcessor(char1=" ", char2=" ")],
            style=Style.from_dict({"rprompt": "ansibrightblack"}),
            output=create_output(always_prefer_tty=True),
        )

    def run(self) -> None:
        while True:
            try:
                self._take(self._read())
            except KeyboardInterrupt:
                continue
            except EOFError:
                return
            except ForerunError as error:
                terminal.note(f"error: {error}")

    def _read(self) -> str:
        try:
            status = f"context {min(1, self._fullness()):.0%}"
        except ForerunError:  # the next message will report it
            status = ""
        return self._session.prompt(rprompt=lambda: "" if get_app().current_buffer.text else status)

    def _take(self, text: str) -> None:
        typed = _COMMAND.fullmatch(text.strip())
        if typed and "\0" in text:
            raise PromptError("a command cannot hold a null character")
        if typed is None:
            if unquoted(text).strip():
                self._answer(unquoted(text))
            return
        name, argument = typed["name"].lower(), typed["argument"] or ""
        command = self._commands.get(_ALIASES.get(name, name))
        if command is None:
            guesses = difflib.get_close_matches(name, self._commands, 1)
            advice = f"did you mean /{guesses[0]}?" if guesses else "/help lists them."
            terminal.note(f"/{name} is not a command; {advice} To send it as a message, put it in {QUOTES}.")
        elif argument and not command.argument:
            terminal.note(f"/{name} takes nothing after it")
        else:
            command.run(argument)

    def _help(self, _: str) -> None:
        rows = [(f"/{name} {each.argument}".strip(), each.help) for name, each in self._commands.items()]
        for line in terminal.table_lines([*rows, *_KEYS], "<<"):
            terminal.note(line)

    def _leave(self, _: str) -> None:
        raise EOFError
