"""`/v1/settings`: changes to the defaults of later requests."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from forerun.config.settings import ROWS, Settings, setting_named
from forerun.contracts.errors import SettingsError
from forerun.generation.chat import ChatModel, check_stops
from forerun.server.errors import RefusalError

TUNABLE = [
    name
    for name, row in ROWS.items()
    if row.group in ("Text", "Speculation") and name not in ("draft_model", "raw_prompt", "logprobs")
]


class Tuning:
    """Its methods take the loaded chat models. The first one is shown, and checks a change."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._changed: dict[str, Any] = {}
        self._untuned: WeakKeyDictionary[ChatModel, Settings] = WeakKeyDictionary()

    def show(self, models: Sequence[ChatModel]) -> dict[str, Any]:
        """With what the speculation settings come to on this backend."""
        settings, in_effect = replace(self._settings, **self._changed), {}
        if models:
            self.adopt(models[0])
            settings, policy = models[0].settings, models[0].policy()
            in_effect = {"drafters": policy.drafters, "scheduler": policy.scheduler, **policy.rules._asdict()}
        given = {name: getattr(settings, name) for name in TUNABLE}
        return {
            "settings": given,
            "in_effect": in_effect,
            "loaded_drafters": models[0].drafters if models else [],
        }

    def change(self, changes: dict[str, Any], models: Sequence[ChatModel]) -> None:
        """All or nothing. Null restores what the server started with."""
        for key in changes:
            if setting_named(key) not in TUNABLE:
                raise RefusalError(f"{key:.60} is not a setting that can change while the server runs")
        nulls = {setting_named(key) for key, value in changes.items() if value is None}
        kept = {name: value for name, value in self._changed.items() if name not in nulls}
        before = replace(self._settings, **kept)
        after = before.for_request(changes)
        check_stops(after)
        named = {setting_named(key) for key, value in changes.items() if value is not None}
        changed = kept | {
            name: getattr(after, name)
            for name in TUNABLE
            if name in named or getattr(after, name) != getattr(before, name)  # one may imply another
        }
        for model in models[:1]:
            model.policy(self._tuned(model, changed))  # refuses a drafter that is not loaded
        self.set(changed, models)

    def set(self, changed: dict[str, Any], models: Sequence[ChatModel]) -> None:
        """In place of all earlier changes. These have been checked."""
        self._changed = changed
        for model in models:
            self._apply(model)

    def adopt(self, model: ChatModel) -> None:
        """Gives a model that was loaded since the changes its share of them."""
        if self._changed and model not in self._untuned:
            self._apply(model)

    def _apply(self, model: ChatModel) -> None:
        """A model that lacks the chosen drafters keeps its own."""
        settings = self._tuned(model, self._changed)
        try:
            model.policy(settings)
        except SettingsError:
            settings = replace(settings, draft=self._untuned[model].draft)
        model.settings = settings

    def _tuned(self, model: ChatModel, changed: dict[str, Any]) -> Settings:
        return replace(self._untuned.setdefault(model, model.settings), **changed)
