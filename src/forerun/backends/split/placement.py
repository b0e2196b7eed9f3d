"""Which device holds each part of a model."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from forerun.contracts.state import StateSpec
from forerun.layers.transformer import ModelConfig
from forerun.weights.stored import StoredTensor

_LAYER = re.compile(r"blk\.(\d+)\.(.+)")


class Site(NamedTuple):
    device: int = 0
    home: int = 0
    """The device of its layer."""


class Part(NamedTuple):
    """Weights that are placed together."""

    layer: int | None = None
    """None is the head, and whatever else belongs to no layer."""
    feed_forward: bool = False
    """The layer's routed experts if it has any, or else its dense feed-forward matrices."""


def part_of(name: str, weights: Mapping[str, StoredTensor]) -> Part:
    if name == "token_embd.weight" and "output.weight" in weights:
        return Part(0)
    if not (found := _LAYER.match(name)):
        return Part()
    suffix = "_exps" if f"blk.{found[1]}.ffn_down_exps.weight" in weights else ""
    return Part(int(found[1]), found[2] in (f"ffn_{each}{suffix}.weight" for each in ("gate", "up", "down")))


@dataclass(frozen=True)
class Placement:
    """Devices are numbered from 0: the cards, and then the CPU. Device 0 has the head and the drafters."""

    layers: tuple[int, ...]
    """Each layer's device, which also holds its K/V or recurrent state."""
    feed_forwards: frozenset[int] = frozenset()
    """The layers whose feed-forward weights are on the CPU, wherever the rest of them is."""
    cards: int = 1

    @property
    def host(self) -> int:
        return self.cards

    @property
    def uses_host(self) -> bool:
        return bool(self.feed_forwards) or self.host in self.layers

    def site(self, part: Part) -> Site:
        home = 0 if part.layer is None else self.layers[part.layer]
        return Site(self.host if part.feed_forward and part.layer in self.feed_forwards else home, home)

    def sites(self, weights: Mapping[str, StoredTensor]) -> dict[str, Site]:
        """By each tensor's origin, which tells it from a drafter's tensor of the same name."""
        return {tensor.origin: self.site(part_of(name, weights)) for name, tensor in weights.items()}

    def state(self, config: ModelConfig) -> StateSpec:
        """The model's, with each layer's device."""
        layers = zip(config.layers, self.layers, strict=True)
        return tuple(replace(part, device=device) for layer, device in layers for part in layer.mixer.state)
