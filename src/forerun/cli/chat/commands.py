"""The chat's slash commands."""

import os
import shlex
from pathlib import Path
from typing import Any

from prompt_toolkit.completion import PathCompleter, WordCompleter

from forerun.cli import replies, terminal
from forerun.cli.chat import saved
from forerun.cli.chat.editor import Editor, SlashCommand, confirm
from forerun.cli.chat.options import SETTABLE, parse_setting, text_value
from forerun.cli.chat.saved import SavedChat
from forerun.cli.chat.state import Chat
from forerun.cli.display import ReplyDisplay
from forerun.cli.prompts import MAX_BYTES
from forerun.contracts.errors import PromptError, SettingsError
from forerun.util.reading import read_text

_SHOWN = ("temperature", "top_p", "top_k", "min_p", "repeat_penalty", "max_tokens", "seed", "think")


def _spelled(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "default" if value is None else ", ".join(value) if isinstance(value, tuple) else str(value)


def _paths(argument: str) -> list[Path]:
    """One name as it is, or several quoted as in a shell, which is how terminals paste dropped files."""
    names = [argument]
    if not os.path.exists(os.path.expanduser(argument)):  # noqa: PTH110, PTH111 (these never raise)
        try:
            names = [name.strip('"') for name in shlex.split(argument, posix=os.name == "posix")]
        except ValueError:
            names = [argument]
    return [Path(os.path.expanduser(name)) for name in names]  # noqa: PTH111


class ChatCommands:
    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._file: Path | None = None
        self._stored: SavedChat | None = None  # what that file held, when it was last read or written here

    def run(self) -> None:
        chat, chats = self._chat, WordCompleter(saved.names, sentence=True)
        settings = WordCompleter(SETTABLE, sentence=True)
        commands = {
            "system": SlashCommand(self.system, 'Show or set the system message; "" removes it.', "[TEXT]"),
            "set": SlashCommand(self.set, "Show the settings, or change one.", "[NAME VALUE]", settings),
            "retry": SlashCommand(lambda _: chat.retry(), "Answer the latest message again."),
            "undo": SlashCommand(self.undo, "Take back the latest message and its reply."),
            "read": SlashCommand(
                self.read, "Send a text file with the next message.", "FILE", PathCompleter(expanduser=True)
            ),
            "save": SlashCommand(self.save, "Keep this conversation on disk.", "[NAME]", chats),
            "load": SlashCommand(
                self.load, "Go on with a saved conversation, or list them.", "[NAME]", chats
            ),
            "stats": SlashCommand(self.stats, "Show the context in use, and the latest reply's speed."),
            "clear": SlashCommand(self.clear, "Start a new conversation."),
        }
        Editor(chat.send, commands, lambda: chat.tokens_used() / chat.llm.context).run()

    def system(self, argument: str) -> None:
        if argument:
            self._set_system(text_value(argument))
        else:
            for line in (self._chat.system or "(there is no system message)").split("\n"):
                terminal.note(line)

    def _set_system(self, text: str | None) -> None:
        self._chat.system = text or None
        terminal.note(f"(the system message is {'set' if text else 'removed'})")

    def set(self, argument: str) -> None:
        chat = self._chat
        if not argument:
            names = dict.fromkeys([*_SHOWN, *chat.changes])
            rows = [(name, _spelled(getattr(chat.settings, name))) for name in names]
            for line in terminal.table_lines(rows, "<<"):
                terminal.note(line)
            return
        name, value = parse_setting(argument)
        if name == "system":
            self._set_system(value)
            return
        changes = chat.changes | {name: value}
        chat.configure({key: each for key, each in changes.items() if each is not None})
        terminal.note(f"({name} is {_spelled(getattr(chat.settings, name))})")

    def undo(self, _: str) -> None:
        if self._chat.files:
            self._chat.files.pop()
            terminal.note("(the latest file will not be sent)")
        elif self._chat.turns:
            self._chat.undo()
            terminal.note("(the latest message and its reply are gone)")
        else:
            raise PromptError("there is nothing to undo")

    def read(self, argument: str) -> None:
        if not argument:
            raise PromptError("name a file, as in /read notes.txt")
        for path in _paths(argument):
            before = self._chat.tokens_used()
            self._chat.attach(path.name, read_text(path, MAX_BYTES, PromptError))
            terminal.note(
                f"({path.name} goes with your next message: {self._chat.tokens_used() - before} tokens)"
            )

    def _snapshot(self) -> SavedChat:
        chat, model = self._chat, self._chat.llm.settings.model
        return SavedChat(
            model=str(Path(model).absolute()) if os.path.exists(model) else model,  # noqa: PTH110
            system=chat.system,
            settings=dict(chat.changes),
            turns=list(chat.turns),
            files=list(chat.files),
        )

    def _holds_something_else(self, path: Path) -> bool:
        try:
            return os.path.lexists(path) and (path != self._file or saved.read(path) != self._stored)
        except PromptError:
            return True

    def save(self, argument: str) -> None:
        path = saved.locate(text_value(argument)) if text_value(argument) else self._file
        if path is None:
            raise PromptError("give the chat a name, as in /save holiday")
        if os.path.isdir(path):  # noqa: PTH112 (never raises)
            raise PromptError(f"{path} is a folder; name a file in it")
        if self._holds_something_else(path) and not confirm(f"{path} holds something else. Replace it?"):
            terminal.note("(not saved)")
            return
        snapshot = self._snapshot()
        saved.write(path, snapshot)
        self._file, self._stored = path, snapshot
        name = path.stem if path.parent == saved.folder() else str(path)
        terminal.note(f"(saved in {path})")
        terminal.note(f"To go on later: forerun run --resume {shlex.quote(name)}")

    def load(self, argument: str) -> None:
        if not text_value(argument):
            terminal.note(f"Saved chats: {', '.join(saved.names()) or 'none'}")
            return
        path = saved.locate(text_value(argument))
        loaded = saved.read(path)
        unsaved = self._chat.turns and self._chat.turns != (self._stored.turns if self._stored else [])
        if unsaved and not confirm("This conversation is not saved. Leave it?"):
            terminal.note("(not loaded)")
            return
        self.resume(path, loaded)

    def resume(self, path: Path, loaded: SavedChat) -> None:
        chat = self._chat
        chat.configure({})
        for name, value in loaded.settings.items():
            try:
                chat.configure(chat.changes | {name: value})
            except SettingsError as problem:
                terminal.note(f"note: a saved setting is left out: {problem}")
        chat.system = loaded.system
        chat.restart(loaded.turns, loaded.files)
        self._file, self._stored = path, loaded
        restored = [*(["system message"] if loaded.system else []), *chat.changes]
        with_its = f", with its {', '.join(restored)}" if restored else ""
        terminal.note(f"(resumed {path.stem}: {len(loaded.turns)} messages{with_its})")
        if loaded.model != self._snapshot().model:
            terminal.note(f"(it was held with {loaded.model})")
        if loaded.turns:
            terminal.note(f"> {' '.join(loaded.turns[-2].text.split())[-200:]}")
            with ReplyDisplay(chat.settings) as display:
                display.show("text", loaded.turns[-1].text)
            terminal.note("")

    def stats(self, _: str) -> None:
        chat = self._chat
        used, context = chat.tokens_used(), chat.llm.context
        unseen = (
            f", of which the model sees the last {len(chat.turns) - chat.dropped}" if chat.dropped else ""
        )
        rows = [
            ("model", chat.llm.name),
            ("drafters", ", ".join(chat.llm.policy(chat.settings).drafters or ()) or "none"),
            ("context", f"{used} of {context} tokens ({used / context:.0%})"),
            ("messages", f"{len(chat.turns)}{unseen}"),
            *(replies.speed_rows(chat.latest) if chat.latest else ()),
        ]
        for line in terminal.table_lines(rows, "<<"):
            terminal.note(line)

    def clear(self, _: str) -> None:
        self._chat.restart()
        self._file = self._stored = None
        terminal.note("(new conversation)")
