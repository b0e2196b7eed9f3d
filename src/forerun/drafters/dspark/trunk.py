"""The Qwen3 layers of a block drafter, and the convolutions that DFlash2 puts around each sublayer."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Generic, NamedTuple

import numpy as np

from forerun.contracts.batch import Rows, T, Tensor
from forerun.contracts.ops import Ops
from forerun.contracts.state import Cache
from forerun.drafters.dspark.config import DFlash2Spec, DSparkConfig
from forerun.layers.block import Block
from forerun.layers.rope import RopeTables
from forerun.layers.weights import Norm, Projections, Scope


class InBlock(NamedTuple, Generic[T]):
    """Where each row stands. Both are `[rows]` int32."""

    offsets: T
    """From its block's first row."""
    previous: T
    """The row before it in its block. A first row names itself."""


class Trunk:
    """The usual `DrafterTrunk`."""

    def __init__(self, own: Scope, config: DSparkConfig, positions: int) -> None:
        trunk, self.causal = config.trunk, config.causal
        self.rope = RopeTables(own.backend, trunk.ropes, positions)
        self.keys_values = Projections(own, *(f"blk.{n}.attn_{x}" for n in range(trunk.depth) for x in "kv"))
        self.layers = [Block(own.under(f"blk.{n}."), spec, trunk.eps) for n, spec in enumerate(trunk.layers)]
        self.norm = Norm(own, "output_norm", trunk.eps)
        self.successors = own.backend.constant(np.arange(1, positions + 1, dtype=np.int32))

    def store_context(self, ops: Ops, fused: Tensor, rows: Rows[Tensor], caches: Sequence[Cache]) -> None:
        parts, cos_sin = self.keys_values(ops, fused), self.rope.at(ops, rows.positions)
        for layer, cache, k, v in zip(self.layers, caches, parts[::2], parts[1::2], strict=True):
            layer.mixer.store(ops, k, v, rows, cos_sin, cache)

    def states(
        self, ops: Ops, x: Tensor, rows: Rows[Tensor], caches: Sequence[Cache]
    ) -> tuple[Tensor, Tensor]:
        cos_sin = self.rope.at(ops, rows.positions)
        for layer, cache, seen in zip(self.layers, caches, self._rows_by_layer(ops, rows), strict=True):
            x = layer(ops, x, seen, cos_sin, [cache])
        states = self.norm(ops, x)
        return states, states

    def _rows_by_layer(self, ops: Ops, rows: Rows[Tensor]) -> list[Rows[Tensor]]:
        causal = rows._replace(kv_lens=ops.take(self.successors, rows.cells)) if any(self.causal) else rows
        return [causal if is_causal else rows for is_causal in self.causal]


class Shifts(NamedTuple):
    """What all the convolutions of a step need of `InBlock`."""

    previous: Tensor
    has_previous: Tensor
    """`[rows, 1]`: 1 or 0."""
    ones: Tensor
    """`[rows, group size]`"""


class Convolutions:
    """Two causal convolutions along the block, one on a sublayer's input and one on its result.

    Each kernel is a fixed part, plus a part that the input gives for each group of columns.
    """

    def __init__(self, own: Scope, spec: DFlash2Spec) -> None:
        self.size = spec.kernel_size
        self.projection = own.backend.matrix(*own.stored("proj").cut(2 * self.size))
        base = own.stored("base", "").floats().reshape(2 * self.size, -1)
        self.bases = [own.backend.constant(row) for row in base]

    def around(self, ops: Ops, sublayer: Callable[[Tensor], Tensor], x: Tensor, shifts: Shifts) -> Tensor:
        by_group = ops.linears(x, self.projection)
        # With one part, `mix` is an outer product: here it repeats each group's value for all its columns.
        kernels = [
            ops.add(ops.mix(shifts.ones, part, 1), base)
            for part, base in zip(by_group, self.bases, strict=True)
        ]
        result = sublayer(_convolve(ops, x, kernels[: self.size], shifts))
        return _convolve(ops, result, kernels[self.size :], shifts)


def _convolve(ops: Ops, x: Tensor, kernel: Sequence[Tensor], shifts: Shifts) -> Tensor:
    """`kernel[j]` weighs the row that stands `j` earlier, which is zeros before the block's first."""
    shifted = [x]
    for _ in kernel[1:]:
        shifted.append(ops.mix(ops.take(shifted[-1], shifts.previous), shifts.has_previous, 1))
    return reduce(ops.add, map(ops.multiply, shifted, kernel))


class ConvolvedTrunk(Trunk):
    """DFlash2's. The context is stored without any convolution."""

    def __init__(self, own: Scope, config: DSparkConfig, positions: int) -> None:
        assert config.dflash2
        super().__init__(own, config, positions)
        self.convolutions = [
            [Convolutions(own.under(f"blk.{index}.{part}_conv_"), config.dflash2) for part in ("attn", "ffn")]
            for index in range(config.trunk.depth)
        ]
        offsets = np.arange(config.block, dtype=np.float32)[:, None]
        self.has_previous = own.backend.constant(np.sign(offsets))
        self.ones = own.backend.constant(np.ones((config.block, config.dflash2.group_size), np.float32))

    def convolved_states(
        self, ops: Ops, x: Tensor, rows: Rows[Tensor], caches: Sequence[Cache], in_block: InBlock[Tensor]
    ) -> Tensor:
        cos_sin = self.rope.at(ops, rows.positions)
        shifts = Shifts(
            in_block.previous, *(ops.take(t, in_block.offsets) for t in (self.has_previous, self.ones))
        )
        layers = zip(self.layers, self.convolutions, caches, self._rows_by_layer(ops, rows), strict=True)
        for layer, (of_attention, of_ffn), cache, seen in layers:
            attend = partial(layer.mixer, ops, rows=seen, cos_sin=cos_sin, caches=[cache])
            x = ops.residual(x, of_attention.around(ops, attend, layer.mixer_norm(ops, x), shifts))
            feed_forward = partial(layer.feed_forward, ops)
            x = ops.residual(x, of_ffn.around(ops, feed_forward, layer.ffn_norm(ops, x), shifts))
        return self.norm(ops, x)
