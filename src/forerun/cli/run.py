"""`forerun run`."""

import secrets
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from forerun.cli import replies, terminal
from forerun.cli.flags import Json, typed_text, with_settings
from forerun.cli.prompts import STDIN, Entry, encode_entry, read_prompt, read_prompts
from forerun.config.settings import Settings
from forerun.contracts.errors import PromptError, SettingsError

if TYPE_CHECKING:
    from forerun.llm import LLM


@with_settings("Model", "Text", "Speculation", "Cache", "Report")
def run(
    settings: Settings,
    prompt: Annotated[str | None, typer.Option("-p", "--prompt", metavar="TEXT", help="The prompt.")] = None,
    prompt_file: Annotated[
        str | None, typer.Option("--prompt-file", metavar="FILE", help="A file that holds the prompt.")
    ] = None,
    prompts: Annotated[
        str | None,
        typer.Option("--prompts", metavar="FILE", help='JSON Lines, a "prompt" a line, answered in turn.'),
    ] = None,
    as_json: Json = False,
) -> None:
    """Answer prompts, or chat.

    With no prompt flag, the prompt is read from stdin; on a terminal, a chat starts.
    """
    entries = _gather(settings, prompt, prompt_file, prompts)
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

    from forerun.llm import LLM
    from forerun.loading.plan import LoadPlan

    with terminal.ProgressDisplay() as progress:
        plan = LoadPlan(settings, progress)
        # Every prompt is checked before the slow part. A chat is checked on a prompt of its own.
        encoded = [encode_entry(plan, entry) for entry in entries or [Entry("?")]]
        if not as_json:
            _ = plan.source.tokenizer  # replies to token ids need it too
        llm = LLM(plan, progress)
    with llm:
        if drawn and settings.temperature:
            terminal.note(f"seed {settings.seed}")
        if entries:
            _answer(llm, encoded, as_json)
        else:
            from forerun.cli.chat import chat

            chat(llm)


def _gather(
    settings: Settings, prompt: str | None, prompt_file: str | None, prompts: str | None
) -> list[Entry]:
    """The prompts to answer; none for a chat."""
    if sum(source is not None for source in (prompt, prompt_file, prompts)) > 1:
        raise SettingsError("give only one of -p, --prompt-file and --prompts")
    if prompt == "":
        raise PromptError("the prompt is empty")
    if prompt is not None:
        return [Entry(typed_text(prompt, "-p"))]
    if prompts is not None:
        return read_prompts(Path(prompts))
    if prompt_file is None and sys.stdin and sys.stdin.isatty():
        return []
    return [read_prompt(STDIN if prompt_file is None else Path(prompt_file), settings.raw_prompt)]


def _answer(llm: "LLM", prompts: list[list[int]], as_json: bool) -> None:
    for number, ids in enumerate(prompts):
        if as_json:
            completion = llm.generate(ids)
            terminal.write_json(replies.as_record(completion))
        else:
            if number:
                terminal.write("\n")
            completion = replies.write_stream(llm.stream(ids))
            replies.write_logprobs(llm, completion)
        if replies.filled_context(llm, completion):
            terminal.note(
                f"note: the reply was cut off, because the context of {llm.context} is full (--ctx)"
            )
        replies.note_reports(llm, completion)
