"""A multi-token prediction head: one more attention layer, after a model's last."""

from collections.abc import Sequence
from dataclasses import replace

from forerun.contracts.backend import Backend, require
from forerun.contracts.batch import Rows, Tensor
from forerun.contracts.ops import Ops
from forerun.contracts.state import Cache
from forerun.layers.block import Block, LayerSpec
from forerun.layers.drafter_head import DrafterHead
from forerun.layers.transformer import ModelConfig, Transformer
from forerun.layers.weights import Listing, Norm, Projections, Scope, Weights, modules

OWN_TABLES = ("nextn.embed_tokens", "nextn.shared_head_head")
"""A GGUF may give the head these. Otherwise it borrows the model's."""


def mtp_layer(config: ModelConfig) -> LayerSpec:
    return replace(config.layers[-1], mixer=replace(config.attention[-1], window=0))


def mtp_tensors(width: int) -> Listing:
    """Beside its layer's."""
    return modules(
        [
            ("nextn.eh_proj", "fc", (width, 2 * width)),
            ("nextn.enorm", "pre_fc_norm_embedding", (width,)),
            ("nextn.hnorm", "pre_fc_norm_hidden", (width,)),
            ("nextn.shared_head_norm", "norm", (width,)),
        ]
    )


class Mtp:
    """From a state and the token that followed it, it guesses the token after.

    Its weights are those of block 0. A row at position `t` has the state of `t` and the token of `t + 1`.
    """

    def __init__(self, backend: Backend, weights: Weights, target: Transformer) -> None:
        require(backend, weights.values())
        own, spec, eps = Scope(backend, weights, "blk.0."), mtp_layer(target.config), target.config.eps
        self.target, self.width, self.state = target, target.config.width, spec.mixer.state
        self.taps = (target.config.depth - 1,)
        table, head = OWN_TABLES
        self.embedding = own.matrix(table) if own.has(table) else target.embedding
        self.token_norm, self.state_norm = Norm(own, "nextn.enorm", eps), Norm(own, "nextn.hnorm", eps)
        self.fc = Projections(own, "nextn.eh_proj")
        self.keys_values = Projections(own, "attn_k", "attn_v")
        self.layer = Block(own, spec, eps)
        self.norm = Norm(own, "nextn.shared_head_norm", eps)
        self.head = DrafterHead(own, head, target)

    def states(self, ops: Ops, hidden_states: Sequence[Tensor]) -> Tensor:
        """What it takes of the target: the residual stream after the final norm."""
        return self.target.norm(ops, hidden_states[0])

    def inject(self, ops: Ops, rows: Rows[Tensor], states: Tensor, caches: Sequence[Cache]) -> None:
        """Only store the rows' K/V."""
        k, v = self.keys_values(ops, self.layer.mixer_norm(ops, self._fused(ops, rows, states)))
        self.layer.mixer.store(ops, k, v, rows, self.target.rope.at(ops, rows.positions), caches[0])

    def forward(
        self, ops: Ops, rows: Rows[Tensor], states: Tensor, caches: Sequence[Cache]
    ) -> tuple[Tensor, Tensor]:
        """The states to go on from, and the head's input, which here are the same."""
        cos_sin = self.target.rope.at(ops, rows.positions)
        states = self.norm(ops, self.layer(ops, self._fused(ops, rows, states), rows, cos_sin, caches))
        return states, states

    def _fused(self, ops: Ops, rows: Rows[Tensor], states: Tensor) -> Tensor:
        tokens = self.token_norm(ops, ops.embed(self.embedding, rows.tokens))
        return self.fc(ops, ops.concat([tokens, self.state_norm(ops, states)]))[0]
