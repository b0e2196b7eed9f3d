"""`forerun bench`."""

import typer

from forerun.cli.bench import roofline, rows, spec, sweep, tune

app = typer.Typer(rich_markup_mode=None)
app.command("roofline")(roofline.roofline)
app.command("rows")(rows.rows)
app.command("sweep")(sweep.sweep)
app.command("spec")(spec.spec)
app.command("tune")(tune.tune)


@app.callback(invoke_without_command=True)
def _start(context: typer.Context) -> None:
    """Measure speed on this machine."""
    if context.invoked_subcommand is None:
        print(context.get_help())
