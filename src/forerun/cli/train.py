"""`forerun train`."""

import re
import tempfile
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from forerun.cli import terminal
from forerun.cli.prompts import MAX_BYTES, read_prompts
from forerun.config.extras import install_command
from forerun.config.settings import Settings
from forerun.contracts.errors import BackendError, PromptError, SettingsError
from forerun.util.reading import read_text

if TYPE_CHECKING:
    from forerun.contracts.progress import Progress
    from forerun.drafters.dspark.source import BlockSource
    from forerun.models.source import Source
    from forerun.weights.checkpoint import Checkpoint

DEVICES = ("auto", "cpu", "cuda")
MAX_MINUTES = 1_000_000
MAX_GIB = 1 << 20


def train(
    named: Annotated[str | None, typer.Argument(metavar="[MODEL]", help="The same as -m.")] = None,
    model: Annotated[
        str | None,
        typer.Option("-m", "--model", metavar="MODEL", help="The target: any model that `run` takes."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="FILE", help="The file to write. Default: MODEL.dspark.gguf."),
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
    start: Annotated[
        str | None,
        typer.Option(
            "--from", metavar="DRAFTER", help="A block drafter to train further; auto is the model's own."
        ),
    ] = None,
    conversations: Annotated[
        list[Path] | None,
        typer.Option(metavar="FOLDER", help="Conversations that --record kept, to learn from. Repeatable."),
    ] = None,
    layers: Annotated[
        int | None, typer.Option(min=1, max=16, metavar="N", help="The drafter's depth. Default: 4.")
    ] = None,
    convolutions: Annotated[
        bool, typer.Option("--convolutions", help="Add DFlash2's convolutions to each layer.")
    ] = False,
    device: Annotated[str, typer.Option(metavar="NAME", help="auto, cpu or cuda.")] = "auto",
    memory: Annotated[
        float | None, typer.Option(metavar="GIB", help="The most of the device's memory to use.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, metavar="N", help="For all random choices.")] = 0,
    checkpoint_seconds: Annotated[
        int, typer.Option(min=1, metavar="N", help="The time between checkpoints.")
    ] = 60,
    keep_checkpoint: Annotated[
        bool, typer.Option("--keep-checkpoint", help="Leave FILE.checkpoint in place at the end.")
    ] = False,
    store: Annotated[
        bool, typer.Option(help="Whether a useful drafter is also put where its model finds it.")
    ] = True,
) -> None:
    """Make a DSpark drafter for a model. Needs no data set; run it again to resume."""
    if None not in (named, model) and named != model:
        raise SettingsError(f"give one model, not both {named} and {model}")
    settings = Settings.resolve({"--model": model if named is None else named})
    if not 0 < minutes <= MAX_MINUTES:
        raise SettingsError(f"--minutes must be above 0 and at most {MAX_MINUTES:,}, not {minutes:g}")
    if device not in DEVICES:
        raise SettingsError(f"--device must be one of {', '.join(DEVICES)}, not {device!r}")
    if memory is not None and not 0 < memory <= MAX_GIB:
        raise SettingsError(f"--memory must be above 0 and at most {MAX_GIB:,} GiB, not {memory:g}")
    given = {"layers": layers, "convolutions": convolutions}
    shape: dict[str, Any] = {name: value for name, value in given.items() if value}
    if start == "":
        raise SettingsError("--from must name a drafter, or be auto")
    if start and shape:
        raise SettingsError(f"--from keeps its drafter's shape, so it takes no --{next(iter(shape))}")
    for folder in conversations or ():
        if not folder.is_dir():
            raise SettingsError(f"--conversations must name a folder that --record wrote, not {folder}")
    if find_spec("torch") is None:
        raise BackendError(f"training needs torch: {install_command('train')}")
    if output:
        _check_output(output)
    own_prompts = tuple(prompt for path in prompts or () for prompt in _read_prompts(path))
    texts = tuple(map(_read_text, text or ()))

    from forerun.models.source import Source

    with terminal.ProgressDisplay() as progress:
        source = Source(settings.model, "none", progress)
        incumbent = _incumbent(source) if store or start == "auto" else None
        first = _start(start, source, incumbent, progress) if start else None
    if not output:
        output = Path(re.sub(r"[^\w.+-]+", "-", source.name.rpartition("/")[2]) + ".dspark.gguf")
        _check_output(output)

    from forerun.train.process_group import join_team
    from forerun.train.run import Job, Run
    from forerun.train.scripts import Material

    job = Job(
        output,
        minutes,
        material=Material(own_prompts, texts),
        seed=seed,
        checkpoint_seconds=checkpoint_seconds,
        keep_checkpoint=keep_checkpoint,
        start=first,
        start_is_auto=start == "auto",
        recordings=tuple(conversations or ()),
        memory=round(memory * 2**30) if memory else None,
        store=store,
        incumbent=incumbent.checkpoint if incumbent else None,
        **shape,
    )
    with join_team(device) as processes, terminal.ProgressDisplay() as progress:
        run = Run(job, source.checkpoint, source.tokenizer, processes, terminal.note)
        try:
            run.train(progress if processes.leads else None)
        except KeyboardInterrupt:
            if processes.leads and run.saved.folder.exists():
                terminal.note(f"Interrupted. The same command resumes from {run.saved.folder}.")
            raise


def _incumbent(source: "Source") -> "BlockSource | None":
    """The block drafter that the model gets with no flag."""
    from forerun.drafters.dspark.source import BlockSource
    from forerun.loading.drafting import find_drafters

    found = find_drafters(Settings(), source).sources.get(BlockSource.name)
    return found if isinstance(found, BlockSource) else None


def _start(
    name: str, source: "Source", incumbent: "BlockSource | None", progress: "Progress"
) -> "Checkpoint":
    from forerun.drafters.dspark.source import BlockSource
    from forerun.models.source import drafter_kind
    from forerun.weights.source import open_checkpoint

    def vet(keys: Any, _: str) -> None:
        if drafter_kind(keys) != BlockSource.name:
            raise SettingsError(
                f"--from takes a DSpark, DFlash or DFlash2 drafter, and {name} is none of them"
            )

    if name == "auto":
        if not incumbent:
            raise SettingsError(
                f"{source.name} has no block drafter for --from auto; leave --from out to make one"
            )
        return replace(incumbent.checkpoint, quant=None)
    checkpoint = open_checkpoint(name, quant="none", progress=progress, vet=vet)
    vet(checkpoint.metadata, name)
    BlockSource.from_file(checkpoint, source)  # which checks that the two fit
    return checkpoint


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
