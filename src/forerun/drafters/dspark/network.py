"""DSpark: a few Qwen3 layers that read the target's states, and guess a block of tokens in one pass.

A Markov head then ties each token to the one before, and a confidence head rates it. DFlash has neither.
DFlash2 has a selector in their place.
"""

from collections.abc import Sequence
from typing import Generic, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.contracts.backend import Backend
from forerun.contracts.batch import Draws, Rows, T, Tensor
from forerun.contracts.loop import LoopOps, Memory, Orders
from forerun.contracts.ops import Ops
from forerun.contracts.state import Cache
from forerun.drafters.dspark.config import CODEBOOKS, DSparkConfig
from forerun.drafters.dspark.heads import Markov
from forerun.drafters.dspark.trunk import ConvolvedTrunk, InBlock, Trunk
from forerun.layers.block import scaled
from forerun.layers.drafter_head import DrafterHead
from forerun.layers.drafter_trunk import DrafterTrunk, DrafterTrunkSpec
from forerun.layers.transformer import Transformer
from forerun.layers.weights import Norm, Projections, Scope, Weights

MASK_EMBEDDING = "mask_embd.weight"

_BY_DRAW = ("keys", "shaping", "counts", "spans", "masks")


class Blocks(NamedTuple, Generic[T]):
    """A block for each sequence: its anchor, and then masks."""

    rows: Rows[T]
    in_block: InBlock[T] | tuple[()]
    """Given only to a network that `needs_offsets`."""


class Guess(NamedTuple, Generic[T]):
    """One place in the block, for every sequence."""

    tokens: T
    logprobs: T
    """As in `Drawn`: column 0 is the token's own."""
    top: T
    confidence: tuple[T, ...]
    """One `[sequences, 1]` logit, or none without the head."""


class Candidates(NamedTuple, Generic[T]):
    """What DFlash2's selector chooses from, for every row."""

    tokens: T
    """As `Drawn.top`."""
    logprobs: T
    """As in `Drawn`: the candidates' start at column 1."""
    gates: T
    """`[rows, rank]`"""


class MaskEmbedding:
    """A vector of the drafter's own, which stands in every row but a block's first."""

    def __init__(self, own: Scope, block: int) -> None:
        is_mask = np.sign(np.arange(block, dtype=np.float32))[:, None]
        self.vectors = own.backend.constant(is_mask * own.weights[MASK_EMBEDDING].floats())
        self.is_anchor = own.backend.constant(1 - is_mask)

    def __call__(self, ops: Ops, x: Tensor, offsets: Tensor) -> Tensor:
        return ops.add(ops.mix(x, ops.take(self.is_anchor, offsets), 1), ops.take(self.vectors, offsets))


class DSpark:
    """For anchors below `context`. The target lends what `weights` lack.

    `vocabulary` names the rows of the head and of `markov_w2`, if they cover only some tokens. `stages` stand
    in for the usual trunk.
    """

    def __init__(
        self,
        backend: Backend,
        config: DSparkConfig,
        weights: Weights,
        vocabulary: NDArray[np.int32] | None,
        target: Transformer,
        context: int,
        stages: DrafterTrunkSpec | None = None,
    ) -> None:
        own, positions, self.config = Scope(backend, weights), context + config.block, config
        self.fc, self.context_norm = own.matrix("fc"), Norm(own, "enc.output_norm", config.trunk.eps)
        self.embedding = (
            backend.table(own.stored("token_embd")) if own.has("token_embd") else target.embedding
        )
        self.mask_embedding = MaskEmbedding(own, config.block) if MASK_EMBEDDING in weights else None
        usual = ConvolvedTrunk if config.dflash2 else Trunk
        self.trunk: DrafterTrunk = stages.build(own, positions) if stages else usual(own, config, positions)
        self.head = DrafterHead(own, "output", target, vocabulary)
        self.markov = None if config.markov == "none" else Markov(own, config)
        self.confidence = Projections(own, "conf_proj") if config.confident else None
        self.selector = own.matrix("selector_hidden") if config.has_selector else None
        self.codebooks = [weights[name] for name in CODEBOOKS if name in weights]
        """The selector's tables, as the host reads them."""
        self.tables = [backend.table(each) for each in self.codebooks if backend.capabilities.runs_ahead]
        """The same, for the device's loop."""
        self.needs_offsets = bool(config.dflash2 or self.mask_embedding)

    def inject(self, ops: Ops, rows: Rows[Tensor], taps: Sequence[Tensor], caches: Sequence[Cache]) -> None:
        """Store the target's rows as context: every layer projects the same fused state."""
        self.trunk.store_context(
            ops, self.context_norm(ops, ops.linear(ops.concat(taps), self.fc)), rows, caches
        )

    def draft(
        self,
        ops: Ops,
        blocks: Blocks[Tensor],
        caches: Sequence[Cache],
        places: Sequence[Tensor],
        draws: Draws[Tensor],
    ) -> tuple[Guess[Tensor], ...]:
        """`places[k]` lists each block's row `k`. `draws` has a line a row; row `k`'s is for draft `k`."""
        config = self.config
        states, all_logits = self._forward(ops, blocks, caches)

        guesses = []
        previous, memory = ops.take(blocks.rows.tokens, places[0]), None
        for line, place in zip(places, places[config.first_row :], strict=False):
            h, logits = ops.take(states, place), ops.take(all_logits, place)
            rated = h
            if self.markov:
                e = ops.embed(self.markov.w1, previous)
                low_rank, memory = self.markov(ops, h, e, memory)
                logits = ops.linear(low_rank, self.markov.w2, residual=logits)
                if config.confidence_reads_markov:
                    rated = ops.concat([h, e])
            how = {name: ops.take(getattr(draws, name), line) for name in _BY_DRAW}
            drawn = ops.sample(logits, draws._replace(**how), self.head.ids)
            confidence = self.confidence(ops, rated) if self.confidence else ()
            guesses.append(Guess(*drawn, tuple(confidence)))
            previous = drawn.tokens
        return tuple(guesses)

    def branch(
        self,
        ops: LoopOps,
        blocks: Blocks[Tensor],
        caches: Sequence[Cache],
        places: Sequence[Tensor],
        draws: Draws[Tensor] | tuple[()],
        memory: Memory[Tensor],
        orders: Orders[Tensor],
    ) -> None:
        """A beam search along each block, in which every guess is conditioned on its own last token.

        `places[k]` lists each block's row `k`, once for each place in the beam. `draws` is for a selector.
        """
        config, state = self.config, None
        states, logits = self._forward(ops, blocks, caches)
        previous = ops.take(blocks.rows.tokens, places[0])
        if draws and config.dflash2:
            drawn, gates = ops.sample(logits, draws, self.head.ids), ops.linear(states, self.selector)
            for place in places[config.first_row :]:
                queries = ops.multiply(ops.embed(self.tables[0], previous), ops.take(gates, place))
                among = drawn, config.dflash2.top_k, place, queries, self.tables[1]
                previous = ops.branch_among(memory, orders, *among).tokens
            return
        for place in places[config.first_row :]:
            bias = None
            if self.markov:
                h = None if self.markov.kind == "vanilla" else ops.take(states, place)
                low_rank, state = self.markov(ops, h, ops.embed(self.markov.w1, previous), state)
                bias = low_rank, self.markov.w2
            previous, parents = ops.branch(memory, orders, logits, self.head.ids, place, bias)
            state = None if state is None else ops.take(state, parents)

    def candidates(
        self, ops: Ops, blocks: Blocks[Tensor], caches: Sequence[Cache], draws: Draws[Tensor]
    ) -> Candidates[Tensor]:
        """`draws` has a line a row, which asks for as many top logprobs as the selector weighs."""
        states, logits = self._forward(ops, blocks, caches)
        drawn = ops.sample(logits, draws, self.head.ids)
        return Candidates(drawn.top, drawn.logprobs, ops.linear(states, self.selector))

    def _forward(self, ops: Ops, blocks: Blocks[Tensor], caches: Sequence[Cache]) -> tuple[Tensor, Tensor]:
        """Every row's state, as the heads read it, and its logits."""
        (rows, in_block), config = blocks, self.config.trunk
        x = ops.embed(self.embedding, rows.tokens)
        if in_block and self.mask_embedding:
            x = self.mask_embedding(ops, x, in_block.offsets)
        x = scaled(ops, x, config.embedding_scale)
        if in_block and isinstance(self.trunk, ConvolvedTrunk):
            normed = states = self.trunk.convolved_states(ops, x, rows, caches, in_block)
        else:
            normed, states = self.trunk.states(ops, x, rows, caches)
        logits, cap = scaled(ops, self.head(ops, normed), config.logit_scale), config.logit_softcap
        return states, ops.scale(ops.tanh(ops.scale(logits, 1 / cap)), cap) if cap else logits
