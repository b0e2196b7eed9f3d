"""The settings that say which devices hold a model."""

from dataclasses import dataclass
from typing import Any

from forerun.config import parsers
from forerun.config.rows import setting

ALL_LAYERS = 2**31 - 1
MAX_DEVICES = 16


def _layers(value: Any) -> Any:
    try:
        return ALL_LAYERS if value == "all" else parsers.whole(0)(value)
    except ValueError:
        raise ValueError("must be all, or a number of layers") from None


def _devices(value: Any) -> tuple[int, ...]:
    """Also by llama.cpp's names, such as CUDA0."""
    items = value if isinstance(value, list | tuple) else str(value).split(",")
    words = [str(item).strip().lower().removeprefix("cuda").removeprefix("rocm") for item in items]
    if not 0 < len(words) <= MAX_DEVICES or not all(
        w.isascii() and w.isdigit() and len(w) < 4 for w in words
    ):
        raise ValueError(f"must be up to {MAX_DEVICES} cards' numbers, such as 0,1")
    return tuple(map(int, words))


@dataclass(frozen=True, kw_only=True)
class PlacementSettings:
    # fmt: off
    gpu_memory: float | None = setting(
        None, "Model", parsers.number(0.01, 1 << 20), "--gpu-memory GIB",
        "The most GiB to take of each card, the driver's share included. By default, what is free.")
    devices: tuple[int, ...] | None = setting(
        None, "Model", _devices, "--devices LIST",
        "The cards to spread the layers over, such as 0,1. The first also has the head and the drafter.")
    gpu_layers: int | None = setting(
        None, "Model", _layers, "--gpu-layers N",
        "Keep only the last N layers on the card, or all. By default, what fits and pays most goes there.")
    cpu_moe: bool = setting(
        False, "Model", parsers.switch, "--cpu-moe",
        "Keep all routed experts in the host's memory.")
    n_cpu_moe: int | None = setting(
        None, "Model", _layers, "--n-cpu-moe N",
        "Keep the routed experts of the first N layers in the host's memory.")
    n_cpu_ffn: int | None = setting(
        None, "Model", _layers, "--n-cpu-ffn N",
        "Keep the dense feed-forward weights of the first N layers in the host's memory.")
    # fmt: on

    @property
    def placement_flags(self) -> list[str]:
        """Those that were given, and ask for a card."""
        names = "gpu_memory", "devices", "gpu_layers", "cpu_moe", "n_cpu_moe", "n_cpu_ffn"
        return [f"--{name.replace('_', '-')}" for name in names if getattr(self, name)]
