"""`forerun bench spec`."""

import shlex
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from forerun.cli import terminal
from forerun.cli.flags import Json, with_settings
from forerun.cli.prompts import encode_entry, read_prompts
from forerun.core.errors import CapacityError, ForerunError, PromptError, SettingsError
from forerun.core.settings import Settings

if TYPE_CHECKING:
    from forerun.api import LLM
    from forerun.bench.spec import Result
    from forerun.core.ops import Progress

TOKENS = 256
GIVEN = "as given"


@with_settings("Model", "Text", "Speculation")
def spec(
    settings: Settings,
    prompts: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help='JSON Lines: a "prompt", and perhaps a "family". Default: built in.'
        ),
    ] = None,
    also: Annotated[
        list[str] | None,
        typer.Option(metavar="SETTINGS", help='Time these too, such as "draft=lookup". May be repeated.'),
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, metavar="N", help="Rounds for each prompt.")] = 3,
    as_json: Json = False,
) -> None:
    """Time speculative against plain decoding, and check that the tokens are the same.

    Replies have up to 256 tokens, unless --tokens says otherwise.
    """
    from forerun.api import LLM
    from forerun.api.plan import Plan
    from forerun.bench.spec import WORKLOADS, compare

    entries = read_prompts(WORKLOADS if prompts is None else Path(prompts))
    settings = replace(settings, max_tokens=settings.max_tokens or TOKENS, seed=settings.seed or 0)
    variants = {GIVEN: {}, **{text: _options(text) for text in also or ()}}
    changed = [settings.for_request(options) for options in variants.values()]
    results: dict[str, dict[str, list[Result]]] = {name: defaultdict(list) for name in variants}
    with ExitStack() as stack:
        progress = stack.enter_context(terminal.ProgressDisplay())
        plan = Plan(settings, progress)
        encoded = [encode_entry(plan, entry) for entry in entries]
        llm = stack.enter_context(LLM(plan, progress))
        for each in changed:
            llm.policy(each)
        plain = partial(stack.enter_context(_plain_model(llm, progress)).generate, speculate=False)
        sides = {name: partial(llm.generate, **options) for name, options in variants.items()}
        for done, (entry, ids) in enumerate(zip(entries, encoded, strict=True)):
            progress("Measuring", done, len(entries))
            for name, result in compare(ids, plain, sides, repeats).items():
                results[name][entry.family].append(result)
                if as_json:
                    terminal.write_json(
                        {"prompt": done, "family": entry.family, "settings": name} | result._asdict()
                    )
    if not results[GIVEN]:
        raise PromptError("every reply ended with its first token, so there was nothing to time")
    _report(results, as_json)


def _options(text: str) -> dict[str, Any]:
    try:
        return dict(word.split("=", 1) for word in shlex.split(text))
    except ValueError:
        raise SettingsError(f'--also takes settings such as "draft=lookup pauses=0", not {text!r}') from None


def _plain_model(llm: "LLM", progress: "Progress") -> "LLM":
    """A DSpark drafter adds to every step, drafted or not, so the plain side gets a model without it."""
    from forerun.api import LLM
    from forerun.api.plan import Plan

    if "dspark" not in llm.drafters:
        return llm
    settings = replace(llm.settings, context=llm.context, draft=("none",), draft_model=None, dspark=False)
    try:
        return LLM(Plan(settings, progress), progress)
    except CapacityError:
        terminal.note("note: the model does not fit twice, so the plain steps also feed the drafter")
        return llm


def _report(results: dict[str, dict[str, list["Result"]]], as_json: bool) -> None:
    from forerun.bench.spec import mean_of

    table = [("settings", "family", "plain t/s", "t/s", "speed-up", "noise", "tokens a cycle", "same tokens")]
    for name, families in results.items():
        everything = [result for members in families.values() for result in members]
        for family, members in [*(each for each in families.items() if each[0]), ("all", everything)]:
            mean = mean_of(members)
            if as_json:
                terminal.write_json(
                    {"prompts": len(members), "family": family, "settings": name} | mean._asdict()
                )
            matching = f"{sum(result.output_match for result in members)} of {len(members)}"
            speeds = f"{mean.plain_tps:.1f}", f"{mean.gen_tps:.1f}", f"{mean.speed_up:.2f}x"
            table.append(
                (name, family, *speeds, f"{mean.noise - 1:.1%}", f"{mean.tokens_per_cycle:.2f}", matching)
            )
    if not as_json:
        terminal.write_table([row[len(results) == 1 :] for row in table], "<<>>>>>>"[len(results) == 1 :])
    for name, families in results.items():
        if not all(result.output_match for members in families.values() for result in members):
            raise ForerunError(f"the tokens differ from plain decoding's with the settings {name}")
