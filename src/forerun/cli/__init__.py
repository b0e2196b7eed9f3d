"""The `forerun` command. Modules here import the engine inside their commands, so that `--help` is quick."""

import errno
import os
import sys
from typing import Annotated, NoReturn

import typer

import forerun
from forerun.cli import agent, bench, foreign, inspect, run, serve, store, terminal, train
from forerun.cli.help import Command, Program
from forerun.contracts.errors import ForerunError

INTERRUPTED = 130
BROKEN_PIPE = 141

app = typer.Typer(
    cls=Program,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("run")(run.run)
app.command("serve")(serve.serve)
app.command("ps")(serve.ps)
app.command("agent")(agent.agent)
app.command("pull")(store.pull)
app.command("list")(store.list_models)
app.command("ls", hidden=True)(store.list_models)
app.command("rm")(store.remove)
app.command("inspect")(inspect.inspect)
app.add_typer(bench.app, name="bench")
app.command("train")(train.train)
app.command("show", hidden=True)(inspect.inspect)
for each in (*app.registered_commands, *bench.app.registered_commands):
    each.cls = Command


@app.callback(invoke_without_command=True)
def _start(
    context: typer.Context,
    version: Annotated[bool, typer.Option("-v", "--version", help="Show the version and exit.")] = False,
) -> None:
    """Local LLM inference, with speculation that changes no token."""
    if version:
        print(f"forerun {forerun.__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def _fail(message: str, status: int = 1) -> int:
    terminal.note(f"error: {message}")
    return status


def _execute(arguments: list[str]) -> int:
    """Parse and invoke by hand, so that every way to end passes through the handlers here."""
    command = typer.main.get_command(app)
    try:
        try:
            with command.make_context("forerun", list(arguments)) as context:
                command.invoke(context)
        finally:
            sys.stdout.flush()
    except typer.Exit as early:
        return early.exit_code
    except (KeyboardInterrupt, typer.Abort):
        return INTERRUPTED
    except foreign.ForeignFlagError as error:
        return _fail(str(error), 2)
    except ForerunError as error:
        return _fail(str(error))
    except MemoryError:
        return _fail("out of memory; lower the context (--ctx) or use a smaller model")
    except OSError as error:
        # Output that could not be written would fail again, noisily, as Python exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        windows_pipe = sys.platform == "win32" and error.errno == errno.EINVAL and not error.filename
        return BROKEN_PIPE if isinstance(error, BrokenPipeError) or windows_pipe else _fail(str(error))
    except Exception as error:
        if not hasattr(error, "format_message"):  # a usage error; its class differs between Typer's versions
            raise
        return _fail(foreign.explain(error.format_message().rstrip("."), arguments), 2)
    return 0


def main() -> NoReturn:
    if os.environ.get("_FORERUN_COMPLETE"):  # a shell asks for completions
        app(prog_name="forerun")
    terminal.prepare()
    sys.exit(_execute(sys.argv[1:]))
