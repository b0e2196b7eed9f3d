"""EAGLE-3's network: one layer, whose attention reads a token's embedding beside a state."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from forerun.contracts.batch import Rows, Tensor
from forerun.contracts.ops import Ops
from forerun.contracts.state import Cache
from forerun.drafters.eagle3.config import Eagle3Config
from forerun.layers.block import Block, scaled
from forerun.layers.drafter_head import DrafterHead
from forerun.layers.rope import RopeTables
from forerun.layers.transformer import Transformer
from forerun.layers.weights import Norm, Projections, Scope


class Eagle3:
    """A `ChainNetwork` for positions below `context`. The target lends the tables that it lacks."""

    def __init__(
        self,
        own: Scope,
        config: Eagle3Config,
        vocabulary: NDArray[np.int32] | None,
        target: Transformer,
        context: int,
    ) -> None:
        trunk, eps, layer = config.trunk, config.trunk.eps, own.under("blk.0.")
        self.config, self.width, self.taps, self.state = config, trunk.width, config.taps, trunk.state
        self.rope = RopeTables(own.backend, trunk.ropes, context)
        self.embedding = (
            own.backend.table(own.stored("token_embd")) if own.has("token_embd") else target.embedding
        )
        self.tap_norms = [Norm(own, f"fc_norm.{n}", eps) for n in range(len(self.taps) * config.fc_norm)]
        self.joined_norm = Norm(own, "enc.output_norm", eps) if config.norm_before_fc else None
        self.fc, self.state_norm = own.matrix("fc"), Norm(layer, "attn_norm_2", eps)
        self.keys_values = Projections(layer, "attn_k", "attn_v")
        self.layer = Block(layer, trunk.layers[0], eps)
        self.norm, self.head = Norm(own, "output_norm", eps), DrafterHead(own, "output", target, vocabulary)

    def states(self, ops: Ops, hidden_states: Sequence[Tensor]) -> Tensor:
        if self.tap_norms:
            hidden_states = [norm(ops, x) for norm, x in zip(self.tap_norms, hidden_states, strict=True)]
        joined = ops.concat(hidden_states)
        return ops.linear(self.joined_norm(ops, joined) if self.joined_norm else joined, self.fc)

    def inject(self, ops: Ops, rows: Rows[Tensor], states: Tensor, caches: Sequence[Cache]) -> None:
        k, v = self.keys_values(ops, self._beside_token(ops, rows, self.state_norm(ops, states)))
        self.layer.mixer.store(ops, k, v, rows, self.rope.at(ops, rows.positions), caches[0])

    def forward(
        self, ops: Ops, rows: Rows[Tensor], states: Tensor, caches: Sequence[Cache]
    ) -> tuple[Tensor, Tensor]:
        config, layer, normed = self.config, self.layer, self.state_norm(ops, states)
        cos_sin = self.rope.at(ops, rows.positions)
        attended = layer.mixer(ops, self._beside_token(ops, rows, normed), rows, cos_sin, caches)
        x = ops.residual(normed if config.norm_before_residual else states, attended)
        x = ops.residual(x, layer.feed_forward(ops, layer.ffn_norm(ops, x)))
        normed = self.norm(ops, x)
        return normed if config.norm_output else x, scaled(ops, normed, config.trunk.logit_scale)

    def _beside_token(self, ops: Ops, rows: Rows[Tensor], normed: Tensor) -> Tensor:
        return ops.concat([self.layer.mixer_norm(ops, ops.embed(self.embedding, rows.tokens)), normed])
