"""`forerun bench`."""

from contextlib import closing
from dataclasses import replace
from typing import Annotated

import typer

from forerun.cli import bench_spec, terminal
from forerun.cli.flags import Json, with_settings
from forerun.core import values
from forerun.core.errors import SettingsError
from forerun.core.settings import Settings

MAX_ROWS = 64

app = typer.Typer(rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def _start(context: typer.Context) -> None:
    """Measure speed on this machine."""
    if context.invoked_subcommand is None:
        print(context.get_help())


app.command("spec")(bench_spec.spec)


def _row_counts(text: str) -> list[int]:
    try:
        return [values.whole(1, MAX_ROWS)(count) for count in text.split(",")]
    except ValueError:
        raise SettingsError(
            f"--rows must be a comma list of counts from 1 to {MAX_ROWS}, not {text!r}"
        ) from None


@app.command("rows")
@with_settings("Model")
def rows(
    settings: Settings,
    row_list: Annotated[str, typer.Option("--rows", metavar="LIST", help="Row counts.")] = "1,2,4,8",
    depth: Annotated[int, typer.Option(min=0, metavar="N", help="Tokens of context before the rows.")] = 128,
    repeats: Annotated[int, typer.Option(min=1, metavar="N", help="Steps timed for each count.")] = 20,
    as_json: Json = False,
) -> None:
    """Time a step by its number of rows: the price of checking drafts.

    Each figure is the median of whole steps, with logits and sampling for every row.
    """
    counts = _row_counts(row_list)
    needed = depth + max(counts) + 1
    if settings.context and settings.context < needed:
        raise SettingsError(f"--depth {depth} with {max(counts)} rows needs a --ctx of at least {needed}")

    from forerun.api.plan import Plan
    from forerun.bench.rows import measure_rows

    settings = replace(
        settings, context=settings.context or needed, draft=("none",), draft_model=None, dspark=False
    )
    with terminal.ProgressDisplay() as progress:
        backend, engine = Plan(settings, progress).load(progress)
    with closing(backend):
        timings = measure_rows(engine, counts, depth, repeats)

    if as_json:
        for timing in timings:
            terminal.write_json({"rows": timing.rows, "ms": timing.ms, "depth": depth})
        return
    first = timings[0]
    table = [
        (str(each.rows), f"{each.ms:.2f}", f"{each.ms / first.ms:.2f}x", f"{1000 * each.rows / each.ms:.1f}")
        for each in timings
    ]
    terminal.write_table([("rows", "ms", "relative", "rows/s"), *table], ">>>>")
