"""The bytes that one token must read from memory, whatever the engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from forerun.models.traffic import weights_read

KV_BYTES, STATE_BYTES = 2, 4
"""For each value: K/V is F16, and recurrent state F32."""


class Weight(NamedTuple):
    values: int
    nbytes: int


class CacheRows(NamedTuple):
    """Rows that a layer keeps of the context, and reads for each token."""

    values: int
    """In a row."""
    every: int = 1
    """Tokens that make a row."""
    most: int = 0
    """The rows that are read at most, because of a window or a top-k; 0 is all."""

    def nbytes(self, depth: int) -> int:
        rows = depth // self.every
        return KV_BYTES * self.values * min(rows, self.most or rows)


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
    caches: Sequence[CacheRows]
    recurrent: int = 0
    """Values, in all layers."""
    experts: tuple[int, int] = (1, 1)
    """How many a token is routed to, and how many there are."""

    @property
    def parameters(self) -> int:
        return sum(weight.values for weight in self.weights.values())

    @property
    def stored(self) -> int:
        return sum(weight.nbytes for weight in self.weights.values())

    def traffic(self, depth: int) -> Traffic:
        """After `depth` tokens of context."""
        dense, routed = weights_read({name: weight.nbytes for name, weight in self.weights.items()})
        key_values, (used, count) = sum(cache.nbytes(depth) for cache in self.caches), self.experts
        return Traffic(dense, routed * used // count, key_values, STATE_BYTES * self.recurrent)


def compressed_caches(ratio: int, head_dim: int, window: int, index_dim: int, top_k: int) -> list[CacheRows]:
    """A DeepSeek-V4 layer's. A row is both key and value; at ratio 4, an indexer picks those to read."""
    caches = [CacheRows(head_dim, most=window)]
    if ratio == 4:
        return [*caches, CacheRows(head_dim, ratio, top_k), CacheRows(index_dim, ratio)]
    return [*caches, CacheRows(head_dim, ratio)] if ratio else caches
