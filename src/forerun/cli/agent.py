"""`forerun agent`."""

import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from forerun.cli import replies, terminal
from forerun.cli.display import ReplyDisplay
from forerun.cli.flags import Words, typed_text, with_settings
from forerun.cli.prompts import MAX_BYTES, STDIN, followed_by, stdin_has_data, stdin_is_terminal
from forerun.config.settings import Settings
from forerun.contracts.errors import PromptError, SettingsError
from forerun.util.reading import read_stream

if TYPE_CHECKING:
    from forerun.agent.history import Conversation
    from forerun.generation.chat import ChatModel
    from forerun.generation.completion import Completion

_DIFF_COLOURS = {"+": terminal.GREEN, "-": terminal.RED, "@": terminal.CYAN, "$": terminal.BOLD}


def _show(text: str, colour: str = "") -> None:
    """On stderr, with nothing in it that could hide or rewrite what the user is agreeing to."""
    plain = terminal.neutralise(text)
    print(
        terminal.paint(plain, colour) if sys.stderr.isatty() else plain, end="", file=sys.stderr, flush=True
    )


class TerminalConsole:
    """The model's words go to stdout, and all else to stderr."""

    def __init__(self, model: "ChatModel", always: bool) -> None:
        self._model, self._always = model, always
        self._display = ReplyDisplay(model.settings, thoughts=sys.stderr)

    def say(self, text: str, thinking: bool) -> None:
        self._display.show("reasoning" if thinking else "text", text)

    def end_line(self) -> None:
        self._display.close()

    def replied(self, completion: "Completion") -> None:
        self.end_line()
        replies.note_reports(self._model, completion)

    def note(self, line: str) -> None:
        self.end_line()
        terminal.note(line)

    def permit(self, preview: str, question: str) -> bool:
        for line in preview.removesuffix("\n").split("\n"):
            _show(line + "\n", _DIFF_COLOURS.get(line[:1], ""))
        if self._always:
            return True
        _discard_typeahead()
        _show(question.replace("\n", "\\n") + " [y/N] ")
        answer = sys.stdin.readline() if sys.stdin else ""
        if not answer or not sys.stdin.isatty():
            _show("\n" if answer else "no answer (--yes allows without asking)\n")
        return answer.strip().lower() in ("y", "yes")


def _discard_typeahead() -> None:
    """Keys that were pressed before the question are no answer to it."""
    if not sys.stdin or not sys.stdin.isatty():
        return
    if sys.platform == "win32":
        import msvcrt

        while msvcrt.kbhit():
            msvcrt.getwch()
    else:
        import termios

        termios.tcflush(sys.stdin, termios.TCIFLUSH)


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """A running command has a session of its own, so it would outlive a closed terminal or a `kill`."""

    def leave(number: int, frame: object) -> None:
        raise SystemExit(128 + number)

    with ExitStack() as handlers:
        for number in (getattr(signal, name, None) for name in ("SIGTERM", "SIGHUP", "SIGBREAK")):
            if number and signal.getsignal(number) == signal.SIG_DFL:  # not under nohup
                handlers.callback(signal.signal, number, signal.signal(number, leave))
        yield


@with_settings("Model", "Text", "Speculation", "Cache", "Terminal", "Report", model_argument=True)
def agent(
    settings: Settings,
    words: Words = None,
    task: Annotated[
        str | None, typer.Option("-p", "--prompt", metavar="TEXT", help="Do this one task, and exit.")
    ] = None,
    workspace: Annotated[
        Path | None, typer.Option("-C", "--workspace", metavar="FOLDER", help="By default, the current one.")
    ] = None,
    yes: Annotated[bool, typer.Option("-y", "--yes", help="Write and run commands without asking.")] = False,
    latest: Annotated[bool, typer.Option("--continue", help="Resume the latest conversation here.")] = False,
    resume: Annotated[str | None, typer.Option(metavar="ID", help="Resume this conversation.")] = None,
    listing: Annotated[bool, typer.Option("--list", help="List the conversations here, and exit.")] = False,
    max_steps: Annotated[int, typer.Option(min=1, metavar="N", help="The most replies for one task.")] = 50,
) -> None:
    """A coding assistant that reads, edits and runs things in a folder.

    It shows each change and command, and asks first. With no prompt, the task is read from stdin; on a
    terminal, a conversation starts.
    """
    from forerun.agent.history import Conversation

    root = (workspace or Path()).expanduser().resolve()
    if not root.is_dir():
        raise SettingsError(f"the workspace {root} is not a folder")
    if listing:
        for each in Conversation.saved(root):
            terminal.write(f"{each.id}  {each.title}\n")
        return
    conversation = _conversation(root, latest, resume)
    reads_stdin, task = task is None, _task(words, task)

    from forerun.agent import fitness
    from forerun.agent.loop import Agent
    from forerun.generation.chat import ChatModel
    from forerun.loading.plan import LoadPlan

    with terminal.ProgressDisplay() as progress:
        model = ChatModel(LoadPlan(replace(settings, sequences=1), progress), progress)
    for warning in fitness.warnings(model):
        terminal.note(f"warning: {warning}")
    console = TerminalConsole(model, yes)
    with model, _unwinding_on_signals():
        if task is None:
            _converse(model, conversation, console, max_steps)
            return
        if not reads_stdin and stdin_has_data():
            terminal.note("note: with -p, stdin only answers questions; give the task without -p to add it")
        try:
            Agent(model, conversation, console, max_steps).work(task)
        finally:
            console.end_line()


def _task(words: list[str] | None, flagged: str | None) -> str | None:
    """None for a conversation."""
    if words and flagged is not None:
        raise SettingsError("give the task either after the model or after -p, in quotes")
    if flagged is not None:
        task = typed_text(flagged, "-p")
    elif words:
        task = typed_text(" ".join(words), "the task")
        if not stdin_is_terminal():
            task = followed_by(task, STDIN, raw=False).prompt
    elif stdin_is_terminal():
        return None
    else:
        task = read_stream(sys.stdin.buffer, "stdin", MAX_BYTES, PromptError) if sys.stdin else ""
    if not task.strip():
        raise PromptError("the task is empty")
    return task


def _conversation(root: Path, latest: bool, resume: str | None) -> "Conversation":
    from forerun.agent.history import Conversation

    if latest and resume is not None:
        raise SettingsError("give only one of --continue and --resume")
    if not latest and resume is None:
        return Conversation(root)
    found = next(Conversation.saved(root), None) if resume is None else Conversation.load(resume)
    if found is None:
        raise PromptError(f"there is no conversation to continue in {root}")
    if found.workspace != root:
        raise PromptError(
            f"that conversation belongs to {found.workspace}; name that folder with --workspace"
        )
    terminal.note(f"resuming {found.id}: {found.title}")
    return found


def _converse(model: "ChatModel", first: "Conversation", console: TerminalConsole, max_steps: int) -> None:
    from forerun.agent.history import Conversation
    from forerun.agent.loop import Agent, UnfinishedError
    from forerun.cli.chat.editor import Editor, SlashCommand

    current = Agent(model, first, console, max_steps)

    def clear(_: str) -> None:
        nonlocal current
        current = Agent(model, Conversation(first.workspace), console, max_steps)
        terminal.note("(new conversation)")

    def fullness() -> float:
        return current.tokens_used() / model.context

    def work(task: str) -> None:
        try:
            current.work(task)
        except KeyboardInterrupt:
            console.note("(stopped)")
        except (UnfinishedError, PromptError) as problem:
            console.note(str(problem))
        finally:
            console.end_line()

    terminal.note(f"Working in {first.workspace}. Type a task, or /help.")
    Editor(work, {"clear": SlashCommand(clear, "Start a new conversation.")}, fullness).run()
    if current.conversation.turns:
        terminal.note(f"To go on: forerun agent --resume {current.conversation.id}")
