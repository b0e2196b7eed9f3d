"""The bytes that one token must read from memory, whatever the engine."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from forerun.contracts.kv_types import F16, KeyValueTypes
from forerun.contracts.state import KeyValues, LayerState, Pooled, Recurrent, Ring, stored_as
from forerun.layers.transformer import ModelConfig
from forerun.models.common.traffic import weights_read


class Weight(NamedTuple):
    values: int
    nbytes: int


class Traffic(NamedTuple):
    """In bytes."""

    dense: int
    experts: int
    key_values: int
    recurrent: int

    @property
    def weights(self) -> int:
        return self.dense + self.experts

    @property
    def total(self) -> int:
        return sum(self)


@dataclass(frozen=True)
class ModelSize:
    """As much of a model as its traffic depends on."""

    name: str
    weights: Mapping[str, Weight]
    """By GGUF name, without any drafting head. The names of routed experts have `_exps`."""
    config: ModelConfig

    @property
    def parameters(self) -> int:
        return sum(weight.values for weight in self.weights.values())

    @property
    def stored(self) -> int:
        return sum(weight.nbytes for weight in self.weights.values())

    def traffic(self, depth: int, kv_types: KeyValueTypes = F16) -> Traffic:
        """After `depth` tokens of context."""
        dense, routed = weights_read({name: weight.nbytes for name, weight in self.weights.items()})
        mixture, state = self.config.mixture, stored_as(self.config.state, kv_types)
        used, count = (mixture.routing.used, mixture.experts) if mixture else (1, 1)
        key_values = sum(_cached_bytes(layer, depth) for layer in state)
        recurrent = sum(_recurrent_bytes(layer) for layer in state if isinstance(layer, Recurrent))
        return Traffic(dense, routed * used // count, key_values, recurrent)


def _cached_bytes(layer: LayerState, depth: int) -> int:
    """What attention reads of the context. A compressor's ring is read only now and then."""
    if isinstance(layer, KeyValues):
        cells = min(depth, layer.window or depth)
        return cells * layer.cell_bytes
    if isinstance(layer, Pooled):
        return 2 * layer.width * min(depth // layer.ratio, layer.chosen or depth)
    return 2 * layer.width * min(depth, layer.span) if isinstance(layer, Ring) and not layer.exact else 0


def _recurrent_bytes(layer: Recurrent) -> int:
    return 4 * (layer.key_dim * layer.widths[2] + (layer.taps - 1) * sum(layer.widths))
