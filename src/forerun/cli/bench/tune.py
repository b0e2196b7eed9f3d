"""`forerun bench tune`."""

import gc
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from forerun.cli import terminal
from forerun.cli.bench import common, shapes
from forerun.cli.flags import Json
from forerun.cli.prompts import read_prompts
from forerun.config import parsers
from forerun.config.settings import Settings, user_file
from forerun.contracts.errors import SettingsError

if TYPE_CHECKING:
    from forerun.bench.tune import Candidate

TOKENS = 96


@common.with_bench_settings("Model", "Text", "Speculation")
def tune(
    settings: Settings,
    prompts: common.Prompts = None,
    thread_counts: Annotated[
        str | None, typer.Option(metavar="LIST", help="Thread counts to try. Default: a few, by the cores.")
    ] = None,
    confidences: Annotated[str, typer.Option(metavar="LIST", help="Thresholds to try.")] = "0.2,0.4,0.6,0.8",
    repeats: common.Rounds = 3,
    launches: Annotated[bool, typer.Option(help="On a GPU, try launch shapes first.")] = True,
    save: Annotated[bool, typer.Option("--save", help="Keep the winners, in your settings.")] = False,
    as_json: Json = False,
) -> None:
    """Try a GPU's launch shapes or the CPU's thread counts, and then thresholds and pauses.

    A setting wins only if its gain is beyond the noise. Replies have up to 96 tokens, unless --tokens says
    otherwise.
    """
    cuts = common.checked_list("--confidences", parsers.number(0, 1), confidences)
    counts = (
        None
        if thread_counts is None
        else common.checked_list("--thread-counts", parsers.whole(1), thread_counts)
    )
    if save:
        common.output_file("--save", str(user_file()))

    from forerun.bench import tune as bench
    from forerun.bench.record import setup_of_plan
    from forerun.llm import LLM
    from forerun.loading.plan import LoadPlan

    entries = read_prompts(bench.PROMPTS if prompts is None else Path(prompts))
    settings = bench.with_cost_scheduler(settings)
    settings = replace(settings, max_tokens=settings.max_tokens or TOKENS, seed=settings.seed or 0)
    current, counts = _threads(settings, counts)
    found: list[Candidate] = []
    with terminal.ProgressDisplay() as progress:
        plan = LoadPlan(settings, progress)
        launches = launches and shapes.apply_to(plan)
        if not counts and not plan.drafters and not launches:
            raise SettingsError(
                "there is nothing to tune: no drafter is loaded, and no other thread count applies"
            )
        encoded, setup = common.encode_entries(plan, entries), setup_of_plan(plan)
        trials = shapes.tune(plan, progress, setup if as_json else None, save) if launches else []
        gc.collect()  # the card has its memory back before the whole model is loaded
        plan.settings = replace(settings, context=plan.context)
        if counts or plan.drafters:
            with LLM(plan, progress) as llm:
                for candidate in bench.tune(llm, encoded, counts, cuts, repeats, progress):
                    found.append(candidate)
                    if as_json:
                        about = {"stage": candidate.stage, "settings": candidate.options}
                        terminal.write_json(about | candidate.result._asdict() | {"setup": setup})

    best = ({"threads": current} if settings.threads and current else {}) | bench.winner(found)
    if not as_json:
        common.write_heading(common.setup_lines(setup, repeats=repeats))
        if trials:
            shapes.write_table(trials)
        if counts or plan.drafters:
            _write_table(found, best)
    if save and (counts or plan.drafters):
        _save(best, bench.SCHEDULING if plan.drafters else ())
    if as_json:
        saved = str(user_file()) if save and (counts or plan.drafters) else None
        chosen = {"launches": shapes.winners(trials)} if trials else {}
        terminal.write_json({"winner": best, "saved": saved} | chosen | {"setup": setup})
    elif not save:
        terminal.note("nothing was changed; --save puts the winner in your settings")


def _threads(settings: Settings, asked: Sequence[int] | None) -> tuple[int | None, list[int]]:
    """The count in use, and the others to try. Only the CPU backend has any."""
    from forerun.backends.cpu import CpuBackend, cores
    from forerun.bench.tune import thread_counts
    from forerun.loading.backends import choose_backend

    with closing(choose_backend(settings)()) as backend:
        if not isinstance(backend, CpuBackend):
            if asked:
                raise SettingsError(f"--thread-counts is for the cpu backend, not for {backend.name}")
            return None, []
    most = cores.thread_limit()
    if asked and max(asked) > most:
        raise SettingsError(f"--thread-counts has {max(asked)}, but this process may use only {most} cores")
    counts = asked or thread_counts(cores.default_threads(), most)
    return backend.threads, [count for count in counts if count != backend.threads]


def _write_table(found: Sequence["Candidate"], best: Mapping[str, Any]) -> None:
    table = [("stage", "tried", "cost t/s", "t/s", "speed-up", "noise", "", "tokens a cycle")]
    for stage, name, _, result in found:
        speeds = f"{result.plain_tps:.1f}", f"{result.gen_tps:.1f}", f"{result.speed_up:.2f}x"
        noise = f"{result.noise - 1:.1%}", "" if result.significant else "within noise"
        table.append((stage, name, *speeds, *noise, f"{result.tokens_per_cycle:.2f}"))
    terminal.write_table(table, "<<>>>><>")
    spelled = " ".join(
        f"{name}={str(value).lower()}" for name, value in ({"scheduler": "cost"} | {**best}).items()
    )
    terminal.write(f"\nWinner: {spelled}\n")


def _save(best: Mapping[str, Any], replaced: Sequence[str]) -> None:
    from forerun.bench.saving import save_settings

    save_settings(user_file(), best, replaced)
    terminal.note(f"saved in {user_file()}")
    now, wanted = Settings.resolve(), {name: getattr(Settings, name) for name in replaced} | {**best}
    if hidden := [name for name, value in wanted.items() if getattr(now, name) != value]:
        terminal.note(f"note: a variable, or the forerun.toml of this folder, overrides {', '.join(hidden)}")
