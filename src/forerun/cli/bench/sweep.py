"""`forerun bench sweep`."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from forerun.cli import terminal
from forerun.cli.bench import common
from forerun.cli.flags import Json, typed_text
from forerun.cli.prompts import Entry, read_prompt
from forerun.config import parsers
from forerun.config.settings import Settings
from forerun.contracts.errors import PromptError, SettingsError
from forerun.util.files import replacing

if TYPE_CHECKING:
    from forerun.bench.sweep import Frontier
    from forerun.loading.plan import LoadPlan

START, END = 2048, 32768
STDOUT = "-"

_TABLE = {
    "ctx_tokens": ("context", "{:,}"),
    "prefill_tokens": ("prefilled", "{:,}"),
    "prefill_tps": ("prefill t/s", "{:,.1f}"),
    "gen_tps": ("decode t/s", "{:,.1f}"),
    "gen_first_ms": ("first ms", "{:,.1f}"),
    "gen_steady_tps": ("steady t/s", "{:,.1f}"),
    "kvcache_bytes": ("state, bytes  ", "{:,}"),
    "spec_tps": ("speculative t/s", "{:,.1f}"),
    "tokens_per_cycle": ("tokens a cycle", "{:.2f}"),
}


def _count(help: str, *names: str, least: int = 1) -> Any:
    return typer.Option(*names, min=least, max=2**31 - 1, metavar="N", help=help)


@common.with_bench_settings("Model", "Speculation")
def sweep(
    settings: Settings,
    prompt_file: Annotated[
        str | None, typer.Option(metavar="FILE", help="The text. By default, random token ids.")
    ] = None,
    chat_prompt_file: Annotated[
        str | None, typer.Option(metavar="FILE", help="A text to give as a user's message.")
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system message before it.")] = None,
    ctx_start: Annotated[int | None, _count(f"The first length of context. Default: {START}.")] = None,
    ctx_max: Annotated[
        int | None, _count(f"The last. Default: {END}, or what the model has room for.")
    ] = None,
    ctx_alloc: Annotated[int | None, _count("The same as --ctx. Default: just enough.", least=2)] = None,
    step_incr: Annotated[int, _count("Tokens from one length to the next.")] = 2048,
    step_mul: Annotated[str, typer.Option(metavar="X", help="Above 1, multiply by this instead.")] = "1",
    gen_tokens: Annotated[int, _count("Tokens to generate at each length; may be 0.", least=0)] = 128,
    speculate: Annotated[
        bool, typer.Option("--speculate", help="Time speculation too. A drafter's flag implies this.")
    ] = False,
    csv: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write ds4-bench's CSV here; - is stdout.")
    ] = None,
    plot: common.Plot = None,
    as_json: Json = False,
) -> None:
    """Time prefill and decoding at growing lengths of context, as ds4-bench does.

    Only the new tokens are prefilled at each length. Decoding is greedy, and goes on past the end of a turn.
    """
    factor = common.checked("--step-mul", parsers.number(1, 1e6), step_mul)
    if prompt_file is not None and chat_prompt_file is not None:
        raise SettingsError("give only one of --prompt-file and --chat-prompt-file")
    if csv == STDOUT and as_json:
        raise SettingsError("--csv - and --json both want stdout; give --csv a file")
    table_file = None if csv in (None, STDOUT) else common.output_file("--csv", str(csv))
    picture, source = common.plot_file(plot), prompt_file if chat_prompt_file is None else chat_prompt_file
    if source and table_file == Path(source).resolve():
        raise SettingsError(f"--csv would overwrite the text, {source}")
    text = None if source is None else read_prompt(Path(source), raw=chat_prompt_file is None)
    asked = settings.draft_model or settings.dspark or settings.draft not in (("auto",), ("none",))

    from forerun.bench import sweep as bench
    from forerun.bench.driving import without_drafters
    from forerun.bench.record import setup_of_plan
    from forerun.loading.drafting import choose_drafters
    from forerun.loading.plan import LoadPlan

    settings = settings if speculate or asked else without_drafters(settings)
    rows: list[Frontier] = []
    with terminal.ProgressDisplay() as progress:
        plan, room = LoadPlan(settings, progress), ctx_alloc or settings.context
        end = ctx_max or max(1, min(END, (room or plan.source.architecture.max_context) - gen_tokens - 1))
        start, needed = ctx_start or min(START, end), end + gen_tokens + 1
        if start > end:
            raise SettingsError(f"--ctx-start {start} is beyond the last length, {end} (--ctx-max)")
        if room and room < needed:
            raise SettingsError(
                f"{end} tokens and {gen_tokens} more need a --ctx of at least {needed}, not {room}"
            )
        if plan.rollback and plan.rollback.snapshots < bench.SNAPSHOTS:
            raise SettingsError(
                f"a sweep needs {bench.SNAPSHOTS} snapshots of the state; raise --snapshot-mb"
            )
        # More would only have each probe touch new memory, which would count in its first step.
        plan.rollback = plan.rollback and plan.rollback._replace(snapshots=bench.SNAPSHOTS)
        lengths = bench.frontiers(start, end, step_incr, factor)
        plan.settings = replace(settings, context=room or needed)
        tokens = _tokens(
            plan, text, end, chat_prompt_file is not None, system and typed_text(system, "--system")
        )
        loaded, setup = plan.load(progress), setup_of_plan(plan)
        with closing(loaded.backend):
            drafters = choose_drafters(settings, plan.drafters)
            policy = settings.policy(loaded.backend.name, drafters) if drafters else None
            heading = common.setup_lines(
                setup, text=Path(source).name if source else "random", gen_tokens=gen_tokens
            )
            try:
                state = plan.source.architecture.state
                for row in bench.sweep(loaded, state, tokens, lengths, gen_tokens, policy, progress):
                    rows.append(row)
                    if table_file:
                        with replacing(table_file) as temporary:
                            temporary.write_bytes(_csv(rows, header=True).encode())
                    if as_json:
                        terminal.write_json(row.columns() | {"text": source, "setup": setup})
                    elif csv == STDOUT:
                        terminal.write(_csv([row], header=len(rows) == 1))
                    else:
                        _write_row(row, heading if len(rows) == 1 else None)
            finally:
                if picture and rows:
                    from forerun.bench.plots import plot_sweep

                    plot_sweep(picture, rows, heading)


def _tokens(plan: "LoadPlan", text: Entry | None, count: int, chat: bool, system: str | None) -> list[int]:
    from forerun.bench.driving import random_tokens
    from forerun.bench.sweep import opening

    if text is None:
        _ = plan.context  # refuses a length that cannot fit, before a list of it is made
        return random_tokens(count, plan.source.architecture.vocab_size)
    if not plan.source.has_tokenizer:
        terminal.note(common.NO_TOKENIZER)
    tokens = opening(plan.source, text.prompt, count, chat, system)
    if len(tokens) < count:
        raise PromptError(
            f"{text.place} has only {len(tokens)} tokens, but the sweep goes to {count}; "
            "give a longer text, or lower --ctx-max"
        )
    return tokens


def _csv(rows: Sequence["Frontier"], header: bool) -> str:
    """Nothing in it needs quotes."""
    lines = [[f"{x:.3f}" if isinstance(x, float) else str(x) for x in row.columns().values()] for row in rows]
    return "".join(",".join(line) + "\n" for line in [list(rows[0].columns())] * header + lines)


def _write_row(row: "Frontier", heading: Sequence[str] | None) -> None:
    """Rows come one at a time, so the titles set the widths."""
    cells = [(*_TABLE[name], value) for name, value in row.columns().items() if name in _TABLE]
    if heading:
        common.write_heading(heading)
        terminal.write("  ".join(title.strip().rjust(len(title)) for title, _, _ in cells) + "\n")
    terminal.write("  ".join(form.format(value).rjust(len(title)) for title, form, value in cells) + "\n")
