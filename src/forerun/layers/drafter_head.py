"""A drafter's vocabulary head: its own or its target's, over all tokens or some."""

import numpy as np
from numpy.typing import NDArray

from forerun.contracts.batch import Tensor
from forerun.contracts.ops import Ops
from forerun.layers.transformer import Transformer
from forerun.layers.weights import Scope, affine


class DrafterHead:
    def __init__(
        self, own: Scope, name: str, target: Transformer, vocabulary: NDArray[np.int32] | None = None
    ) -> None:
        """The target's, unless `own` has the matrix `name`. `vocabulary` has the token of each row."""
        self.matrix, self.scale = target.head, target.head_scale
        if own.has(name):
            self.matrix, self.scale = own.backend.matrix(own.stored(name)), own.scale(name)
        self.ids = None if vocabulary is None else own.backend.constant(vocabulary)
        """As `Ops.sample` takes them."""

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return affine(ops, ops.linear(x, self.matrix), self.scale)
