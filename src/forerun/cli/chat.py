"""The chat of `forerun run`. What is typed is kept in memory only."""

import re
from collections.abc import Callable
from functools import partial

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from forerun.cli import replies, terminal
from forerun.contracts.errors import ContextError, PromptError
from forerun.llm import LLM

HELP = (
    "/clear     start a new conversation",
    "/exit      leave (also Ctrl-D)",
    "/help      show this",
    "Ctrl-C     stop a reply, or drop the line",
    "Alt-Enter  add a line to the message",
    "Up, Down   earlier messages",
)

_COMMAND = re.compile(r"/[a-z?]+")  # a message may well start with a path


def _session() -> PromptSession[str]:
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    return PromptSession("> ", key_bindings=keys, output=create_output(always_prefer_tty=True))


def _reply(llm: LLM, messages: list[dict[str, str]], text: str) -> None:
    """Add the turn to `messages`, with as much of the reply as there was."""
    question = {"role": "user", "content": text}
    try:
        stream = llm.stream([*messages, question])
    except ContextError as full:
        advice = "/clear starts a new conversation" if messages else "send a shorter message"
        terminal.note(
            f"the context is full: this would take {full.tokens} tokens of {full.context}; "
            f"{advice}, or restart with a larger --ctx"
        )
        return
    except PromptError as error:
        terminal.note(f"error: {error}")
        return
    try:
        completion = replies.write_stream(stream)
    except KeyboardInterrupt:
        stream.close()
        completion = stream.result()
        terminal.note("(stopped)")
    messages += [question, {"role": "assistant", "content": completion.text}]
    replies.write_logprobs(llm, completion)
    if replies.filled_context(llm, completion):
        terminal.note(f"the context is full ({llm.context} tokens); /clear starts a new conversation")
    replies.note_reports(llm, completion)


def chat(llm: LLM) -> None:
    messages: list[dict[str, str]] = []
    converse(partial(_reply, llm, messages), messages.clear)


def converse(answer: Callable[[str], None], clear: Callable[[], None]) -> None:
    session = _session()
    terminal.note("Type a message, or /help.")
    while True:
        try:
            text = session.prompt()
            command = text.strip()
            if command in ("/exit", "/quit"):
                return
            if command == "/clear":
                clear()
                terminal.note("(new conversation)")
            elif command in ("/help", "/?"):
                for line in HELP:
                    terminal.note(line)
            elif _COMMAND.fullmatch(command):
                terminal.note(f"{command} is not a command; /help lists them")
            elif command:
                answer(text)
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
