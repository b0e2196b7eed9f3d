"""The launch shapes that `forerun bench tune` may choose for a card, and the file that keeps its choices.

No choice bears on the order of a sum. The file is JSON, with an entry for each card and Triton release:

    {"format": 1, "cards": {"NVIDIA GB10, Triton 3.6": {"16 rows": "128 outputs, 8 warps, 3 stages"}}}
"""

import json
import logging
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import triton

from forerun.backends.gpu.tuning import Card, Tiling, Tuning, tuning_for
from forerun.config.settings import user_file
from forerun.contracts.errors import SettingsError
from forerun.util.files import replacing

FORMAT = 1
LARGEST_FILE = 1 << 20

SHAPES = (64, 4, 2), (64, 4, 3), (64, 4, 4), (128, 4, 2), (128, 8, 2), (128, 8, 3)
"""A product's outputs, warps and stages."""

EXPERTS = "experts"

_log = logging.getLogger(__name__)


class Setting(NamedTuple):
    rows: tuple[int, ...]
    """The sizes of step that it is timed on."""
    choices: Mapping[str, Callable[[Tuning], Tuning]]


def _reshaped(tiling: Tiling, shape: tuple[int, int, int]) -> Tiling:
    outputs, warps, stages = shape
    return tiling._replace(outputs=outputs, warps=warps, stages=stages)


def _with_product(rows: int, shape: tuple[int, int, int], tuning: Tuning) -> Tuning:
    tilings = (_reshaped(each, shape) if each.rows == rows else each for each in tuning.tilings)
    return tuning._replace(tilings=tuple(tilings))


def _with_experts(shape: tuple[int, int, int], tuning: Tuning) -> Tuning:
    return tuning._replace(experts=_reshaped(tuning.experts, shape))


def _with(name: str, value: Any, tuning: Tuning) -> Tuning:
    return tuning._replace(**{name: value})


def settings_of(card: Card) -> dict[str, Setting]:
    """In the order in which they are tuned."""
    named = {"{} outputs, {} warps, {} stages".format(*shape): shape for shape in SHAPES}
    settings = {}
    if card.can_chain:
        choices = {"on": partial(_with, "chained", True), "off": partial(_with, "chained", False)}
        settings["dependent launch"] = Setting((1, 16), choices)
    for rows in (tiling.rows for tiling in tuning_for(card).tilings):
        choices = {name: partial(_with_product, rows, shape) for name, shape in named.items()}
        settings[f"{rows} rows"] = Setting((1, rows) if rows == 16 else (rows,), choices)
    settings[EXPERTS] = Setting(
        (1, 16), {name: partial(_with_experts, shape) for name, shape in named.items()}
    )
    return settings


def tuning_file() -> Path:
    """It may not exist."""
    return user_file().with_name("gpu-tuning.json")


def _key(card: Card) -> str:
    return f"{card.name}, Triton {'.'.join(triton.__version__.split('.')[:2])}"


def read_cards() -> dict[str, dict[str, str]]:
    path = tuning_file()
    try:
        with path.open("rb") as file:
            text = file.read(LARGEST_FILE + 1)
        if len(text) > LARGEST_FILE:
            raise ValueError(f"it is larger than {LARGEST_FILE >> 20} MiB")
        stored = json.loads(text)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise SettingsError(f"cannot read {path}: {error}") from None
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise SettingsError(f"{path} is not in format {FORMAT}, which is the one that this release reads")
    cards = stored.get("cards")
    if not isinstance(cards, dict) or not all(isinstance(each, dict) for each in cards.values()):
        raise SettingsError(f'in {path}, "cards" must hold an object for each card')
    return cards


def save_choices(card: Card, choices: Mapping[str, str]) -> None:
    """Keeps the other cards, and this one's other settings."""
    cards = read_cards()
    cards[_key(card)] = cards.get(_key(card), {}) | {**choices}
    with replacing(tuning_file()) as temporary:
        temporary.write_text(json.dumps({"format": FORMAT, "cards": cards}, indent=2) + "\n")


@cache
def _warn_once(problem: str) -> None:
    _log.warning("a saved launch shape is not used: %s", problem)


def saved_tuning(card: Card) -> Tuning:
    """The card's usual one, with whatever choices have been saved for it."""
    tuning, settings = tuning_for(card), settings_of(card)
    try:
        choices = read_cards().get(_key(card), {})
    except SettingsError as error:
        _warn_once(str(error))
        return tuning
    for name, choice in choices.items():
        if name in settings and isinstance(choice, str) and choice in settings[name].choices:
            tuning = settings[name].choices[choice](tuning)
        else:
            _warn_once(
                f"{tuning_file()} has {choice!r:.80} for {name!r:.80}, which this release does not know"
            )
    return tuning
