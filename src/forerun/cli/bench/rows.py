"""`forerun bench rows`."""

from contextlib import closing
from dataclasses import replace
from typing import Annotated

import typer

from forerun.cli import terminal
from forerun.cli.bench import common
from forerun.cli.flags import Json
from forerun.config import parsers
from forerun.config.settings import Settings
from forerun.contracts.errors import SettingsError

MAX_ROWS = 64


@common.with_bench_settings("Model")
def rows(
    settings: Settings,
    row_list: Annotated[str, typer.Option("--rows", metavar="LIST", help="Row counts.")] = "1,2,4,8",
    depth: Annotated[int, typer.Option(min=0, metavar="N", help="Tokens of context before the rows.")] = 128,
    repeats: Annotated[
        int, typer.Option(min=1, max=common.MAX_REPEATS, metavar="N", help="Steps timed for each count.")
    ] = 20,
    plot: common.Plot = None,
    as_json: Json = False,
) -> None:
    """Time a step by its number of rows: the price of checking drafts.

    Each figure is the median of whole steps, with logits and sampling for every row.
    """
    counts, picture = (
        common.checked_list("--rows", parsers.whole(1, MAX_ROWS), row_list),
        common.plot_file(plot),
    )
    needed = depth + max(counts) + 1
    if settings.context and settings.context < needed:
        raise SettingsError(f"--depth {depth} with {max(counts)} rows needs a --ctx of at least {needed}")

    from forerun.bench.driving import without_drafters
    from forerun.bench.record import setup_of_plan
    from forerun.bench.rows import measure_rows
    from forerun.loading.plan import LoadPlan

    settings = replace(without_drafters(settings), context=settings.context or needed)
    with terminal.ProgressDisplay() as progress:
        plan = LoadPlan(settings, progress)
        backend, engine = plan.load(progress)
        with closing(backend):
            timings = measure_rows(engine, counts, depth, repeats, progress)

    setup = setup_of_plan(plan)
    heading = common.setup_lines(setup, depth=depth, repeats=repeats)
    if as_json:
        for timing in timings:
            terminal.write_json(timing._asdict() | {"depth": depth, "repeats": repeats, "setup": setup})
    else:
        table = [
            (str(count), f"{ms:.2f}", f"{ms / timings[0].ms:.2f}x", f"{1000 * count / ms:.1f}")
            for count, ms in timings
        ]
        common.write_heading(heading)
        terminal.write_table([("rows", "ms", "relative", "rows/s"), *table], ">>>>")
    if picture:
        from forerun.bench.plots import plot_rows

        plot_rows(picture, timings, heading)
