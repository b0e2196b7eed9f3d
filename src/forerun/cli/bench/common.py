"""What the benchmarks' commands share: checking their arguments, and saying what was measured."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import wraps
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from forerun.bench import FRESH
from forerun.cli import terminal
from forerun.cli.flags import with_settings
from forerun.cli.prompts import Entry, encode_entry
from forerun.config import parsers
from forerun.config.extras import install_command
from forerun.config.rows import Group
from forerun.config.settings import Settings
from forerun.contracts.errors import SettingsError

if TYPE_CHECKING:
    from forerun.loading.plan import LoadPlan

MAX_REPEATS = 10_000
NO_TOKENIZER = "note: the model has no tokenizer, so the text's bytes stand in for token ids"

Plot = Annotated[
    str | None, typer.Option("--plot", metavar="FILE.png", help="Draw the results too. Needs the plot extra.")
]
Prompts = Annotated[
    str | None,
    typer.Option(metavar="FILE", help='JSON Lines: a "prompt", and perhaps a "family". Default: built in.'),
]
Rounds = Annotated[int, typer.Option(min=1, max=MAX_REPEATS, metavar="N", help="Rounds for each prompt.")]


def with_bench_settings(*groups: Group) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """As `with_settings`, less what a variable or a file may set that would disturb the timing."""

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        @wraps(function)
        def command(settings: Settings, **arguments: Any) -> None:
            function(
                replace(settings, kv_disk_dir=None, record=None, profile=False, verbose=False, **FRESH),
                **arguments,
            )

        return with_settings(*groups, model_argument=True)(command)

    return decorate


def checked(flag: str, parse: parsers.Parser, text: str | None) -> Any:
    try:
        return None if text is None else parse(text)
    except ValueError as problem:
        raise SettingsError(f"{flag} {problem}, not {text!r:.100}") from None


def checked_list(flag: str, parse: parsers.Parser, text: str) -> list[Any]:
    """A comma list, without repeats."""
    try:
        return list(dict.fromkeys(map(parse, text.split(","))))
    except ValueError as problem:
        raise SettingsError(f"{flag} is a comma list, and each item {problem}, not {text!r:.100}") from None


def output_file(flag: str, text: str) -> Path:
    """Checked before the slow part. Nothing is written yet."""
    path = Path(os.path.realpath(os.path.expanduser(text)))  # noqa: PTH111 (Path's raises on an unknown user)
    if path.exists() and not path.is_file():
        raise SettingsError(f"{flag} must name an ordinary file, not {text!r}")
    folder = next(parent for parent in path.parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise SettingsError(f"{flag}: cannot write {text}, as {folder} is not a writable folder")
    return path


def plot_file(text: str | None) -> Path | None:
    if text is None:
        return None
    if not text.lower().endswith(".png"):
        raise SettingsError(f"--plot must name a .png file, not {text!r}")
    if not find_spec("matplotlib"):
        raise SettingsError(f"--plot needs matplotlib: {install_command('plot')}")
    return output_file("--plot", text)


def encode_entries(plan: "LoadPlan", entries: Sequence[Entry]) -> list[list[int]]:
    from forerun.bench.driving import byte_tokens

    if not plan.source.has_tokenizer and any(isinstance(entry.prompt, str) for entry in entries):
        terminal.note(NO_TOKENIZER)
        size = plan.source.architecture.vocab_size
        entries = [
            e._replace(prompt=byte_tokens(e.prompt, size)) if isinstance(e.prompt, str) else e
            for e in entries
        ]
    return [encode_entry(plan, entry) for entry in entries]


def _spelled(name: str, value: Any) -> str:
    shown = (
        ",".join(value) if isinstance(value, tuple) else Path(value).name if name == "draft_model" else value
    )
    return f"{name}={shown}"


def setup_lines(setup: dict[str, Any], **method: Any) -> list[str]:
    """`bench.record`'s setup for people, with the benchmark's own settings. It has no paths."""
    machine, model = setup["machine"], setup["model"]
    about = [model["name"], *list(model.get("weight_bytes", ()))[:1], " + ".join(model.get("drafters", ()))]
    hardware = f"{machine['processor']}, {machine['cores']} cores, {machine['memory_bytes'] / 2**30:.0f} GiB"
    settings = (_spelled(*pair) for pair in (setup["settings"] | method).items() if pair[0] != "model")
    versions = ", ".join(f"{name} {version}" for name, version in setup["versions"].items())
    return [
        "; ".join(filter(None, [", ".join(filter(None, about)), " ".join(settings)])),
        "; ".join(filter(None, [machine.get("backend"), hardware, machine["system"]])),
        f"{versions}; {setup['date']}",
    ]


def write_heading(lines: Sequence[str]) -> None:
    terminal.write_table([(line,) for line in [*lines, ""]], "<")
