"""`forerun bench spec`."""

import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from forerun.cli import terminal
from forerun.cli.bench import common
from forerun.cli.flags import Json
from forerun.cli.prompts import Entry, read_prompts
from forerun.config.settings import Settings, setting_named
from forerun.contracts.errors import ForerunError, SettingsError

if TYPE_CHECKING:
    from forerun.bench.compare import Result, Trial

TOKENS = 256
GIVEN, PLAIN, ALL = "as given", "draft=none", "all"
POSITIONS = 12
"""Of a draft, in the table."""


class _Line(NamedTuple):
    """One prompt, or the mean of several."""

    side: str
    family: str
    prompt: int | None
    """Counted from 1. None for a mean."""
    trials: Sequence["Trial"]
    result: "Result"


@common.with_bench_settings("Model", "Text", "Speculation")
def spec(
    settings: Settings,
    prompts: common.Prompts = None,
    baseline: Annotated[
        str, typer.Option(metavar="SETTINGS", help='What side A changes in the flags; "" is nothing.')
    ] = PLAIN,
    also: Annotated[
        list[str] | None,
        typer.Option(metavar="SETTINGS", help='A further side B, such as "draft=lookup". May be repeated.'),
    ] = None,
    repeats: common.Rounds = 3,
    plot: common.Plot = None,
    as_json: Json = False,
) -> None:
    """Time speculative against plain decoding, or any two settings, and check that the tokens are the same.

    Side B has the flags as given, and runs between two runs of side A. Replies have up to 256 tokens, unless
    --tokens says otherwise.
    """
    from forerun.bench.compare import WORKLOADS
    from forerun.bench.record import setup_of_plan
    from forerun.bench.sides import compare_settings, same_output_promised
    from forerun.llm import LLM
    from forerun.loading.plan import LoadPlan

    entries, picture = read_prompts(WORKLOADS if prompts is None else Path(prompts)), common.plot_file(plot)
    settings = replace(settings, max_tokens=settings.max_tokens or TOKENS, seed=settings.seed or 0)
    own = _options("--baseline", baseline, settings)
    variants = {text or GIVEN: _options("--also", text, settings) for text in ["", *(also or ())]}
    trials: list[dict[str, Trial]] = []
    interrupted = False
    with terminal.ProgressDisplay() as progress:
        plan = LoadPlan(settings, progress)
        encoded, setup = common.encode_entries(plan, entries), setup_of_plan(plan)
        plan.settings = settings = replace(settings, context=plan.context)  # so that every side has the same
        first, others = (
            settings.changed(own),
            {name: settings.changed(each) for name, each in variants.items()},
        )
        with LLM(plan, progress) as llm:
            try:
                for each in compare_settings(llm, first, others, encoded, repeats, progress):
                    trials.append(each)
            except KeyboardInterrupt:
                if not (interrupted := any(trials)):
                    raise

    lines = [line for side in others for line in _summary(side, entries, trials)]
    name = "plain" if baseline == PLAIN else baseline or GIVEN
    heading = common.setup_lines(
        setup, prompts=Path(prompts).name if prompts else "built-in", repeats=repeats
    )
    if as_json:
        for line in lines:
            terminal.write_json(_record(line) | {"baseline": baseline, "setup": setup})
    else:
        common.write_heading(heading)
        _write_tables(name, lines)
    if picture:
        from forerun.bench.plots import plot_spec

        means = {
            side: {x.family: x.result for x in lines if x.side == side and not x.prompt} for side in others
        }
        plot_spec(picture, name, means, heading)
    for side, each_settings in others.items():
        differing = [
            str(x.prompt) for x in lines if x.side == side and x.prompt and not x.result.output_match
        ]
        if differing and same_output_promised(first, each_settings):
            raise ForerunError(
                f"the tokens differ between {name} and {side}, on prompt {', '.join(differing)}"
            )
    if interrupted:
        raise KeyboardInterrupt


def _options(flag: str, text: str, settings: Settings) -> dict[str, Any]:
    try:
        options = dict(word.split("=", 1) for word in shlex.split(text))
    except ValueError:
        raise SettingsError(f'{flag} takes settings such as "draft=lookup pauses=0", not {text!r}') from None
    settings.changed(options)  # refuses a bad one now, and not after the load
    for name in {*map(setting_named, options)} & {"system", "raw_prompt", "think"}:
        raise SettingsError(f"{flag} cannot change {name}, because both sides get the same prompts")
    return options


def _summary(side: str, entries: Sequence[Entry], trials: Sequence[Mapping[str, "Trial"]]) -> list[_Line]:
    from forerun.bench.compare import summarise

    timed = {number: each[side] for number, each in enumerate(trials, 1) if each}
    everything, lines = list(timed.values()), []
    families: dict[str, list[Trial]] = defaultdict(list)
    for number, trial in timed.items():
        family = entries[number - 1].family
        lines.append(_Line(side, family, number, [trial], summarise([trial], everything)))
        if family not in ("", ALL):
            families[family].append(trial)
    groups = (families | {ALL: everything}).items()
    return lines + [_Line(side, family, None, own, summarise(own, everything)) for family, own in groups]


def _record(line: _Line) -> dict[str, Any]:
    record = {"family": line.family, "settings": line.side} | line.result._asdict()
    if not line.prompt:
        return {"prompts": len(line.trials)} | record
    (trial,) = line.trials
    return {"prompt": line.prompt} | record | {"baseline_runs": trial.baseline, "runs": trial.speeds}


def _write_tables(baseline: str, lines: Sequence[_Line]) -> None:
    for number, side in enumerate(dict.fromkeys(line.side for line in lines)):
        own = [line for line in lines if line.side == side]
        terminal.write("\n" * bool(number))
        terminal.write_table([(f"A: {baseline}; B: {side}",)], "<")
        titles = "prompt", "family", "A t/s", "B t/s", "speed-up", "noise", "", "tokens a cycle", "saved ms"
        terminal.write_table([(*titles, "output_match"), *map(_cells, own)], "<<>>>><>>>")
        if length := min(POSITIONS, len(own[-1].result.acceptance)):
            table = [["accepted at position", *map(str, range(1, length + 1))]]
            for line in (line for line in own if not line.prompt):
                shares = [f"{share:.0%}" for share in line.result.acceptance] + [""] * length
                table.append([line.family, *shares[:length]])
            terminal.write("\n")
            terminal.write_table(table, "<" + ">" * length)


def _cells(line: _Line) -> tuple[str, ...]:
    result, matching = line.result, sum(trial.output_match for trial in line.trials)
    return (
        str(line.prompt or "mean"),
        line.family,
        f"{result.plain_tps:.1f}",
        f"{result.gen_tps:.1f}",
        f"{result.speed_up:.2f}x",
        f"{result.noise - 1:.1%}",
        "" if result.significant else "within noise",
        f"{result.tokens_per_cycle:.2f}",
        f"{result.net_saved_ms:z,.0f}",
        ("yes" if matching else "NO") if line.prompt else f"{matching} of {len(line.trials)}",
    )
