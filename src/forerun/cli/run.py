"""`forerun run`."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from forerun.cli import replies, terminal
from forerun.cli.flags import Json, Words, typed_text, with_settings
from forerun.cli.prompts import (
    STDIN,
    Entry,
    encode_entry,
    followed_by,
    read_prompt,
    read_prompts,
    read_schema,
    stdin_has_data,
    stdin_is_terminal,
)
from forerun.config.settings import Settings
from forerun.contracts.errors import PromptError, SettingsError

if TYPE_CHECKING:
    from forerun.llm import LLM


@with_settings("Model", "Text", "Speculation", "Cache", "Terminal", "Report", model_argument=True)
def run(
    settings: Settings,
    words: Words = None,
    prompt: Annotated[
        str | None, typer.Option("-p", "--prompt", metavar="TEXT", help="The prompt, with stdin left unread.")
    ] = None,
    prompt_file: Annotated[
        str | None,
        typer.Option("--prompt-file", metavar="FILE", help="A file that holds the prompt, or follows it."),
    ] = None,
    prompts: Annotated[
        str | None,
        typer.Option("--prompts", metavar="FILE", help='JSON Lines, a "prompt" a line, answered in turn.'),
    ] = None,
    json_schema: Annotated[
        str | None,
        typer.Option("--json-schema", metavar="SCHEMA", help="Hold the answer to a schema: JSON, or a file."),
    ] = None,
    resume: Annotated[
        str | None, typer.Option("--resume", metavar="NAME", help="Go on with a chat that /save has kept.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Chat with a model, or answer prompts.

    With no prompt, a chat starts on a terminal; otherwise the prompt is read from stdin.
    """
    schema = None if json_schema is None else read_schema(typed_text(json_schema, "--json-schema"))
    if resume is not None and (words or {prompt, prompt_file, prompts} != {None} or not stdin_is_terminal()):
        raise SettingsError("--resume starts a chat, so it needs a terminal and takes no prompt")
    entries = _gather(settings, words, prompt, prompt_file, prompts)
    if not entries and (as_json or settings.raw_prompt):
        flag = "--json" if as_json else "--raw-prompt"
        raise SettingsError(
            f"{flag} does not work in a chat; give a prompt with -p, --prompt-file or --prompts"
        )
    if settings.raw_prompt and settings.system:
        terminal.note("note: the system message is not used with --raw-prompt")
    settings = replace(settings, sequences=1)  # prompts go in turn, and a recurrent state can be large
    drawn = settings.seed is None and not as_json
    if drawn:  # one for the whole run, so that one flag repeats it; JSON records each report their own
        settings = replace(settings, seed=secrets.randbits(32))
    if not entries:
        _chat(settings, schema, resume)
        return
    with _load(settings, entries, needs_tokenizer=not as_json) as llm, _noting_unread_stdin():
        if drawn and llm.settings.temperature:
            terminal.note(f"seed {settings.seed}")
        _answer(llm, entries, schema, as_json)


def _gather(
    settings: Settings,
    words: list[str] | None,
    prompt: str | None,
    prompt_file: str | None,
    prompts: str | None,
) -> list[Entry]:
    """The prompts to answer; none for a chat."""
    if words and prompt is not None:
        raise SettingsError("give the prompt either after the model or after -p, in quotes")
    if words:
        prompt = typed_text(" ".join(words), "the prompt")
    if prompts is not None:
        if prompt is not None or prompt_file is not None:
            raise SettingsError("--prompts takes no other prompt, and no --prompt-file")
        return read_prompts(Path(prompts))
    if prompt == "":
        raise PromptError("the prompt is empty")
    if prompt_file is None and (words or prompt is None) and not stdin_is_terminal():
        prompt_file = str(STDIN)
    if prompt is None:
        return [] if prompt_file is None else [read_prompt(Path(prompt_file), settings.raw_prompt)]
    prompt = typed_text(prompt, "-p")
    return [
        Entry(prompt) if prompt_file is None else followed_by(prompt, Path(prompt_file), settings.raw_prompt)
    ]


@contextmanager
def _noting_unread_stdin() -> Iterator[None]:
    """It looks again at the end, for a program that was slow to fill the pipe."""
    notice = (
        "note: the text on stdin was not read; forerun run MODEL PROMPT reads it, as does --prompt-file -"
    )
    if noted := stdin_has_data():
        terminal.note(notice)
    yield
    if not noted and stdin_has_data():
        terminal.note(notice)


def _load(settings: Settings, entries: list[Entry], needs_tokenizer: bool = True) -> "LLM":
    """Every prompt is checked before the slow part."""
    from forerun.llm import LLM
    from forerun.loading.plan import LoadPlan

    with terminal.ProgressDisplay() as progress:
        plan = LoadPlan(settings, progress)
        for entry in entries:
            encode_entry(plan, entry)
        if needs_tokenizer:
            _ = plan.source.tokenizer  # replies to token ids need it too
        return LLM(plan, progress)


def _chat(settings: Settings, schema: Any, resume: str | None) -> None:
    from forerun.cli.chat import saved
    from forerun.cli.chat.commands import ChatCommands
    from forerun.cli.chat.state import Chat

    path = None if resume is None else saved.locate(resume)
    earlier = path and saved.read(path)
    if earlier and not settings.is_given("model"):
        settings = settings.changed({"model": earlier.model})
    with _load(replace(settings, system=None), [Entry("?")]) as llm:
        terminal.note(f"seed {settings.seed}")
        terminal.note("Type a message, or /help.")
        commands = ChatCommands(Chat(llm, settings.system, schema))
        if path and earlier:
            commands.resume(path, earlier)
        commands.run()


def _answer(llm: "LLM", entries: list[Entry], schema: Any, as_json: bool) -> None:
    for number, entry in enumerate(entries):
        if as_json:
            completion = llm.generate(entry.prompt, response_format=schema)
            terminal.write_json(replies.as_record(completion))
        else:
            if number:
                terminal.write("\n")
            stream = llm.stream(entry.prompt, response_format=schema)
            completion = replies.write_stream(stream, llm.settings, prose=schema is None)
            replies.write_logprobs(llm, completion)
        if replies.filled_context(llm.settings, completion):
            terminal.note(
                f"note: the reply was cut off, because the context of {llm.context} is full (--ctx)"
            )
        replies.note_reports(llm, completion)
