"""A smaller vocabulary head, for a drafter that would read a large one for every guess.

A BPE vocabulary is numbered in the order of its merges, so its first ids are the common tokens of the text
that it was made from. Its last ids are the markers of chat, tools and thinking.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from forerun.contracts.backend import Backend
from forerun.drafters.tensors import HEAD
from forerun.drafters.vocabulary import rows_of_head
from forerun.layers.drafter_head import DrafterHead
from forerun.layers.transformer import Transformer
from forerun.layers.weights import Scope, Weights
from forerun.models import Architecture

COMMON, MARKERS = 63 << 10, 1 << 10
"""How many of the first ids it has, and of the last."""

LEAST_SAVING = 0.02
"""Of the bytes that a step of the model reads, what each guess must save for a shortlist to be kept."""

RECENT, MOST_MISSES = 32, 2
"""A text with more misses among its latest tokens, as one in another language has, gets the whole head."""


@dataclass(frozen=True)
class Shortlist:
    weights: Weights = field(repr=False)
    size: int
    """Of the whole vocabulary."""

    @classmethod
    def if_it_pays(cls, target: Architecture, weights: Weights, head: str) -> Self | None:
        """Of the drafter's matrix `head`, or of the target's if `weights` have none."""
        size = target.vocab_size
        whole = weights.get(head) or rows_of_head(target, None)[HEAD]
        if (
            whole.rows != size
            or whole.nbytes * (1 - (COMMON + MARKERS) / size) < LEAST_SAVING * target.bytes_read()
        ):
            return None
        return cls(
            {HEAD: whole.take_rows(_ids(size))} if head in weights else rows_of_head(target, _ids(size)), size
        )

    def build(self, backend: Backend, target: Transformer) -> "ShortHead":
        return ShortHead(Scope(backend, self.weights), target, self.size)


class ShortHead(DrafterHead):
    def __init__(self, own: Scope, target: Transformer, size: int) -> None:
        super().__init__(own, "output", target, _ids(size))
        self._left_out = range(COMMON, size - MARKERS)

    def suits(self, tokens: Sequence[int]) -> bool:
        return sum(token in self._left_out for token in tokens[-RECENT:]) <= MOST_MISSES


def _ids(size: int) -> NDArray[np.int32]:
    return np.concatenate([np.arange(COMMON), np.arange(size - MARKERS, size)], dtype=np.int32)
