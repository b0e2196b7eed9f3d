"""Turns the rows of `Settings` into flags, so that every command spells and checks them alike."""

import inspect
import os
from collections.abc import Callable
from typing import Annotated, Any

import typer

from forerun.cli.completion import model_names
from forerun.cli.help import EVERYDAY, FOREIGN, SECTIONS
from forerun.config import parsers
from forerun.config.compat import ForeignSettings
from forerun.config.rows import Group, Row
from forerun.config.settings import BACKENDS, ROWS, Settings
from forerun.contracts.errors import SettingsError

Words = Annotated[
    list[str] | None,
    typer.Argument(metavar="PROMPT", help="The prompt. Any piped text follows it.", show_default=False),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON lines, and nothing else, on stdout.")]

_BACKEND_SWITCHES = {f"use_{name}": name for name in BACKENDS if name not in ("auto", "reference")}

_EVERYDAY = {
    "model",
    "context",
    "max_tokens",
    "temperature",
    "system",
    "think",
    "stats",
    "host",
    "port",
    "api_key",
}


def typed_text(argument: str, flag: str) -> str:
    """An argument that the locale could not decode is read as UTF-8."""
    try:
        argument.encode()
    except UnicodeEncodeError:
        try:
            return os.fsencode(argument).decode()
        except UnicodeError:
            raise SettingsError(f"{flag} is not valid text, in this locale or in UTF-8") from None
    return argument


def _parameter(name: str, kind: Any, option: Any) -> inspect.Parameter:
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _section(name: str, row: Row) -> str:
    """Where `--help` lists it."""
    if hasattr(ForeignSettings, name):
        return FOREIGN
    return EVERYDAY if name in _EVERYDAY else SECTIONS.get(row.group, row.group)


def _completion(name: str, row: Row) -> Callable[[], list[str]] | None:
    if isinstance(parse := row.parse, parsers.OneOf):
        return lambda: list(parse.choices)
    return model_names if name in ("model", "draft_model") else None


def _flag(name: str, row: Row) -> inspect.Parameter:
    """Typer hands over plain text, and the row's own parser checks it."""
    default = getattr(Settings, name)
    shown = ",".join(default) if isinstance(default, tuple) else default
    suffix = f" Default: {shown}." if row.metavar and shown not in (None, "") else ""
    option = typer.Option(
        *row.flags,
        metavar=row.metavar or None,
        help=row.help + suffix,
        show_default=False,
        rich_help_panel=_section(name, row),
        autocompletion=_completion(name, row),
    )
    kind = list[str] if row.parse in parsers.REPEATABLE else str if row.metavar else bool
    return _parameter(name, kind, option)


def _given(arguments: dict[str, Any], rows: dict[str, Row]) -> dict[str, Any]:
    """Take the settings out of `arguments`, keyed by flag so that errors name what was typed."""
    given = {}
    for name, row in rows.items():
        flag, value = next(flag for flag in row.flags if flag.startswith("--")), arguments.pop(name)
        if row.parse in parsers.REPEATABLE:
            value = [typed_text(each, flag) for each in value or ()] or None
        elif row.parse is parsers.text and value:
            value = typed_text(value, flag)
        given[flag.partition("/")[0]] = value
    switched = [backend for switch, backend in _BACKEND_SWITCHES.items() if arguments.pop(switch, None)]
    if switched:
        if len(asked := {*switched, given["--backend"]} - {None}) > 1:
            raise SettingsError(f"choose one backend, not {' and '.join(sorted(asked))}")
        given["--backend"] = switched[0]
    return given


def _take_model_argument(arguments: dict[str, Any]) -> None:
    """After `-m`, the first argument is the first of the command's `words`, if it takes any."""
    named = arguments.pop("model_argument")
    if named is None:
        return
    if arguments["model"] is None:
        if "words" in arguments and " " in named and "/" not in named and not os.path.exists(named):  # noqa: PTH110
            raise SettingsError(
                f"the first argument names a model, and there is no {named!r:.60}; "
                "give the model before the prompt, or the prompt after -p"
            )
        arguments["model"] = named
    elif "words" in arguments:
        arguments["words"] = [named, *(arguments["words"] or ())]
    elif arguments["model"] != named:
        raise SettingsError(f"give one model, not both {named} and {arguments['model']}")


def with_settings(
    *groups: Group, model_argument: bool = False
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command the flags of these groups. It receives them as its first argument, `settings`.

    With `model_argument`, the command line may also name the model without `-m`.
    """
    rows = {name: row for name, row in ROWS.items() if row.group in groups}

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        def command(**arguments: Any) -> None:
            if model_argument:
                _take_model_argument(arguments)
            settings = Settings.resolve(_given(arguments, rows))
            function(settings, **arguments)

        own = list(inspect.signature(function).parameters.values())[1:]
        parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in own]
        if model_argument:
            argument = typer.Argument(
                metavar="MODEL", help=ROWS["model"].help, show_default=False, autocompletion=model_names
            )
            parameters.insert(0, _parameter("model_argument", str, argument))
        for name, row in rows.items():
            parameters.append(_flag(name, row))
            if name == "backend":
                for switch, backend in _BACKEND_SWITCHES.items():
                    option = typer.Option(
                        f"--{backend}", help=f"--backend {backend}", rich_help_panel=_section(name, row)
                    )
                    parameters.append(_parameter(switch, bool, option))
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        command.__name__, command.__doc__ = function.__name__, function.__doc__
        return command

    return decorate
