"""`forerun train`."""

import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from forerun.cli import terminal
from forerun.cli.prompts import MAX_BYTES, read_prompts
from forerun.config.extras import install_command
from forerun.config.settings import Settings
from forerun.contracts.errors import BackendError, PromptError, SettingsError
from forerun.util.reading import read_text

DEVICES = ("auto", "cpu", "cuda")
MAX_MINUTES = 1_000_000


def train(
    output: Annotated[Path, typer.Option("-o", "--output", metavar="FILE", help="The GGUF file to write.")],
    named: Annotated[str | None, typer.Argument(metavar="[MODEL]", help="The same as -m.")] = None,
    model: Annotated[
        str | None,
        typer.Option("-m", "--model", metavar="MODEL", help="The target: any model that `run` takes."),
    ] = None,
    minutes: Annotated[float, typer.Option(metavar="N", help="The time to spend in all.")] = 15,
    prompts: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE.jsonl", help='Prompts to mix in, one {"prompt": "..."} a line. Repeatable.'
        ),
    ] = None,
    text: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Prose or code to ask the target about. Repeatable."),
    ] = None,
    layers: Annotated[int, typer.Option(min=1, max=16, metavar="N", help="The drafter's depth.")] = 4,
    device: Annotated[str, typer.Option(metavar="NAME", help="auto, cpu or cuda.")] = "auto",
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, metavar="N", help="For all random choices.")] = 0,
    checkpoint_seconds: Annotated[
        int, typer.Option(min=1, metavar="N", help="The time between checkpoints.")
    ] = 60,
    keep_checkpoint: Annotated[
        bool, typer.Option("--keep-checkpoint", help="Leave FILE.checkpoint in place at the end.")
    ] = False,
) -> None:
    """Make a DSpark drafter for a model. Needs no data set; run it again to resume."""
    if None not in (named, model) and named != model:
        raise SettingsError(f"give one model, not both {named} and {model}")
    settings = Settings.resolve({"--model": model if named is None else named})
    if not 0 < minutes <= MAX_MINUTES:
        raise SettingsError(f"--minutes must be above 0 and at most {MAX_MINUTES:,}, not {minutes:g}")
    if device not in DEVICES:
        raise SettingsError(f"--device must be one of {', '.join(DEVICES)}, not {device!r}")
    if find_spec("torch") is None:
        raise BackendError(f"training needs torch: {install_command('train')}")
    _check_output(output)
    own_prompts = tuple(prompt for path in prompts or () for prompt in _read_prompts(path))
    texts = tuple(map(_read_text, text or ()))

    from forerun.models.source import Source

    with terminal.ProgressDisplay() as progress:
        source = Source(settings.model, "none", progress)

    from forerun.train.process_group import join_team
    from forerun.train.run import Job, Run
    from forerun.train.scripts import Material

    job = Job(
        output, minutes, layers, Material(own_prompts, texts), seed, checkpoint_seconds, keep_checkpoint
    )
    with join_team(device) as processes:
        run = Run(job, source.checkpoint, source.tokenizer, processes, terminal.note)
        try:
            run.train()
        except KeyboardInterrupt:
            if processes.leads and run.saved.folder.exists():
                terminal.note(f"Interrupted. The same command resumes from {run.saved.folder}.")
            raise


def _check_output(path: Path) -> None:
    """Before the time is spent. A drafter may replace a drafter, but nothing else, such as its target."""
    from forerun.weights.source import open_checkpoint

    if path.suffix.lower() != ".gguf" or path.is_dir():
        raise SettingsError(f"-o must name a .gguf file, not {path}")
    if path.exists() and "forerun.drafter.version" not in open_checkpoint(path).metadata:
        raise SettingsError(f"{path} exists and is not a drafter that Forerun made; choose another -o")
    try:
        tempfile.TemporaryFile(dir=next(each for each in path.absolute().parents if each.exists())).close()
    except OSError as problem:
        raise SettingsError(f"cannot write {path}: {problem.strerror}") from None


def _read_prompts(path: Path) -> list[str]:
    entries = read_prompts(path)
    for entry in entries:
        if not isinstance(entry.prompt, str):
            raise PromptError(f'{entry.place}: training takes only a "prompt" that is text')
    return [entry.prompt for entry in entries]


def _read_text(path: Path) -> str:
    text = read_text(path, MAX_BYTES, PromptError)
    if not text.strip():
        raise PromptError(f"{path} holds no text")
    return text
