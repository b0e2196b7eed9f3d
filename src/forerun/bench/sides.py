"""Compares whole settings, loading the model again only for those that need it."""

import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

from forerun.bench.compare import Trial, run_trials
from forerun.bench.driving import without_drafters
from forerun.config.settings import ROWS, Settings, is_fixed_at_load
from forerun.contracts.errors import CapacityError, ModelError, PromptError, SettingsError
from forerun.contracts.progress import Progress
from forerun.generation.reply import Completion
from forerun.llm import LLM
from forerun.loading.plan import LoadPlan

WARM_UP = 24
"""Tokens that each side generates before any is timed."""

HIDDEN_STATE_READERS = {"dspark", "eagle3", "mtp"}
"""Drafters that add to every step of a model that has them loaded, drafted or not."""

_PROMISE_ENDS_AT = ("model", "quant", "backend", *(name for name, row in ROWS.items() if row.group == "Text"))

_log = logging.getLogger(__name__)


def same_output_promised(first: Settings, second: Settings) -> bool:
    exact = first.rollback_policy.exact and second.rollback_policy.exact
    return exact and all(getattr(first, name) == getattr(second, name) for name in _PROMISE_ENDS_AT)


def _load_alike(first: Settings, second: Settings) -> bool:
    return all(getattr(first, name) == getattr(second, name) for name in ROWS if is_fixed_at_load(name))


def _answer(llm: LLM, settings: Settings, prompt: list[int]) -> Completion:
    """Options cannot unset a setting, so the model's own are swapped for the time of the request."""
    usual, llm.settings = llm.settings, settings
    try:
        return llm.generate(prompt)
    finally:
        llm.settings = usual


def _model_for(settings: Settings, llm: LLM, stack: ExitStack, progress: Progress) -> LLM:
    plain, serves = settings.draft == ("none",), False
    with suppress(SettingsError):  # it may lack the drafter
        llm.policy(settings)
        serves = _load_alike(settings, llm.settings)
    if serves and not (plain and HIDDEN_STATE_READERS & {*llm.drafters}):
        return llm
    try:
        plan = LoadPlan(without_drafters(settings) if plain else settings, progress)
        comparable = settings.model != llm.settings.model and llm.has_tokenizer and plan.source.has_tokenizer
        if comparable and (difference := llm.tokenizer.difference(plan.source.tokenizer)):
            raise ModelError(f"{plan.source.name} has another vocabulary than {llm.name}: {difference}")
        return stack.enter_context(LLM(plan, progress))
    except CapacityError:
        if not serves:
            raise
        _log.warning("the model does not fit twice, so the plain steps also feed the drafter")
        return llm


def compare_settings(
    llm: LLM,
    baseline: Settings,
    others: Mapping[str, Settings],
    prompts: Sequence[list[int]],
    repeats: int,
    progress: Progress,
    label: str = "Measuring",
) -> Iterator[dict[str, Trial]]:
    """Each prompt's trials, as they finish. Equal settings share a model, so nothing tells them apart."""
    total, done = len(prompts) * (1 + repeats * (1 + len(others))), itertools.count(1)
    with ExitStack() as stack:
        wanted = dict.fromkeys([baseline, *others.values()])
        models = {settings: _model_for(settings, llm, stack, progress) for settings in wanted}
        progress(label, 0, total)
        for settings, model in models.items():
            _answer(model, replace(settings, max_tokens=WARM_UP), prompts[0])
        first = partial(_answer, models[baseline], baseline)
        sides = {name: partial(_answer, models[settings], settings) for name, settings in others.items()}
        untimed = 0
        for prompt in prompts:
            yield (
                trials := run_trials(
                    prompt, first, sides, repeats, lambda: progress(label, next(done), total)
                )
            )
            untimed += not trials
    progress(label, total, total)
    if untimed == len(prompts):
        raise PromptError("every reply ended with its first token, so there was nothing to time")
    if untimed:
        _log.warning("%d of the prompts are left out, as their replies ended with the first token", untimed)
