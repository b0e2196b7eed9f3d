"""The sampling settings that a model's makers put in its files, under the names of Forerun's settings."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple


class _Setting(NamedTuple):
    name: str
    in_config: str
    in_gguf: str
    low: float
    high: float


_SETTINGS = (
    _Setting("temperature", "temperature", "temp", 0, 1000),
    _Setting("top_p", "top_p", "top_p", 0, 1),
    _Setting("top_k", "top_k", "top_k", 0, 1 << 31),
    _Setting("min_p", "min_p", "min_p", 0, 1),
    _Setting("repeat_penalty", "repetition_penalty", "penalty_repeat", 0.01, 100),
)


def _usable(stated: Mapping[_Setting, Any]) -> dict[str, float]:
    """Files say "off" with null or -1. Six digits undo GGUF's rounding to F32."""
    return {
        setting.name: int(value) if setting.name == "top_k" else float(f"{value:.6g}")
        for setting, value in stated.items()
        if _is_number(value) and setting.low <= value <= setting.high
    }


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def from_generation_config(config: Mapping[str, Any]) -> dict[str, float]:
    defaults = _usable({setting: config.get(setting.in_config) for setting in _SETTINGS})
    return defaults | {"temperature": 0.0} if config.get("do_sample") is False else defaults


def from_gguf(metadata: Mapping[str, Any]) -> dict[str, float]:
    return _usable({setting: metadata.get(f"general.sampling.{setting.in_gguf}") for setting in _SETTINGS})
