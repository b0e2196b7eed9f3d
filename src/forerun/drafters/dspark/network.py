"""DSpark: a few Qwen3 layers that read the target's states, and guess a block of tokens in one pass.

A Markov head then ties each token to the one before, and a confidence head rates it. DFlash has neither.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.contracts.backend import Backend
from forerun.contracts.batch import Draws, Rows, T, Tensor
from forerun.contracts.model import Model
from forerun.contracts.ops import Ops
from forerun.contracts.state import Cache
from forerun.layers.block import Block
from forerun.layers.drafter_trunk import DrafterTrunk, DrafterTrunkSpec
from forerun.layers.rope import RopeTables
from forerun.layers.transformer import ModelConfig
from forerun.layers.weights import Norm, Projections, Scope, Weights

MarkovKind = Literal["none", "vanilla", "gated", "rnn"]

GATES = {"gated": ("markov_gate",), "rnn": ("markov_keep", "markov_update", "markov_out")}
_BY_DRAW = ("keys", "shaping", "counts", "spans", "masks")


@dataclass(frozen=True, kw_only=True)
class DSparkConfig:
    trunk: ModelConfig
    taps: tuple[int, ...]
    """Tap `i` is the residual stream leaving the target's layer `i`; -1 is its embedding."""
    block: int
    mask_token: int
    first_row: int
    """The row that gives the first draft: 0 if rows predict the next position, 1 if their own."""
    causal: tuple[bool, ...]
    """For each layer, whether a row is blind to the block's later rows."""
    markov: MarkovKind
    rank: int
    confident: bool
    confidence_reads_markov: bool
    calibration: tuple[tuple[float, float], ...]
    """For each draft, what its confidence logit is divided by, and what is then added."""


class Guess(NamedTuple, Generic[T]):
    """One place in the block, for every sequence."""

    tokens: T
    logprobs: T
    """As in `Drawn`: column 0 is the token's own."""
    confidence: tuple[T, ...]
    """One `[sequences, 1]` logit, or none without the head."""


class Markov:
    """A low-rank bias on the logits, from the token before."""

    def __init__(self, own: Scope, config: DSparkConfig) -> None:
        self.kind, self.w1, self.w2 = config.markov, own.matrix("markov_w1"), own.matrix("markov_w2")
        if self.kind in GATES:
            self.gates = Projections(own, *GATES[self.kind])
            self.zero, self.minus = own.filled(config.rank, 0), own.filled(config.rank, -1)

    def __call__(self, ops: Ops, h: Tensor, e: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """What `w2` turns into the bias, and the next state. `e` is the previous token's row of `w1`."""
        if self.kind == "vanilla":
            return e, None
        if self.kind == "gated":
            [gate] = self.gates(ops, ops.concat([h, e]))
            return ops.multiply(ops.sigmoid(gate), e), None
        if state is None:
            state = ops.multiply(e, self.zero)
        keep, update, out = self.gates(ops, ops.concat([state, e, h]))
        keep, fresh = ops.sigmoid(keep), ops.sigmoid(ops.multiply(keep, self.minus))
        return ops.tanh(out), ops.add(ops.multiply(keep, state), ops.multiply(fresh, ops.tanh(update)))


class Trunk:
    """The usual `DrafterTrunk`, of Qwen3 layers."""

    def __init__(self, own: Scope, config: DSparkConfig, positions: int) -> None:
        trunk, self.causal = config.trunk, config.causal
        self.rope = RopeTables(own.backend, trunk.ropes, positions)
        self.keys_values = own.matrix(*(f"blk.{n}.attn_{part}" for n in range(trunk.depth) for part in "kv"))
        self.layers = [Block(own.under(f"blk.{n}."), spec, trunk.eps) for n, spec in enumerate(trunk.layers)]
        self.norm = Norm(own, "output_norm", trunk.eps)
        self.successors = own.backend.constant(np.arange(1, positions + 1, dtype=np.int32))

    def store_context(self, ops: Ops, fused: Tensor, rows: Rows[Tensor], caches: Sequence[Cache]) -> None:
        parts, cos_sin = ops.linears(fused, self.keys_values), self.rope.at(ops, rows.positions)
        for layer, cache, k, v in zip(self.layers, caches, parts[::2], parts[1::2], strict=True):
            layer.mixer.store(ops, k, v, rows, cos_sin, cache)

    def states(
        self, ops: Ops, x: Tensor, rows: Rows[Tensor], caches: Sequence[Cache]
    ) -> tuple[Tensor, Tensor]:
        cos_sin = self.rope.at(ops, rows.positions)
        causal = rows._replace(kv_lens=ops.take(self.successors, rows.cells)) if any(self.causal) else rows
        for layer, cache, is_causal in zip(self.layers, caches, self.causal, strict=True):
            x = layer(ops, x, causal if is_causal else rows, cos_sin, [cache])
        states = self.norm(ops, x)
        return states, states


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
        target: Model,
        context: int,
        stages: DrafterTrunkSpec | None = None,
    ) -> None:
        own, positions, self.config = Scope(backend, weights), context + config.block, config
        self.fc, self.context_norm = own.matrix("fc"), Norm(own, "enc.output_norm", config.trunk.eps)
        self.embedding = own.matrix("token_embd") if own.has("token_embd") else target.embedding
        self.trunk: DrafterTrunk = stages.build(own, positions) if stages else Trunk(own, config, positions)
        self.head = own.matrix("output") if own.has("output") else target.head
        self.vocabulary = None if vocabulary is None else backend.constant(vocabulary)
        self.markov = None if config.markov == "none" else Markov(own, config)
        self.confidence = Projections(own, "conf_proj") if config.confident else None

    def inject(self, ops: Ops, rows: Rows[Tensor], taps: Sequence[Tensor], caches: Sequence[Cache]) -> None:
        """Store the target's rows as context: every layer projects the same fused state."""
        self.trunk.store_context(
            ops, self.context_norm(ops, ops.linear(ops.concat(taps), self.fc)), rows, caches
        )

    def draft(
        self,
        ops: Ops,
        rows: Rows[Tensor],
        caches: Sequence[Cache],
        places: Sequence[Tensor],
        draws: Draws[Tensor],
    ) -> tuple[Guess[Tensor], ...]:
        """`places[k]` lists each block's row `k`. `draws` has a line a row; row `k`'s is for draft `k`."""
        config = self.config
        normed, states = self.trunk.states(ops, ops.embed(self.embedding, rows.tokens), rows, caches)
        all_logits = ops.linear(normed, self.head)

        guesses = []
        previous, memory = ops.take(rows.tokens, places[0]), None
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
            drawn = ops.sample(logits, draws._replace(**how), self.vocabulary)
            confidence = self.confidence(ops, rated) if self.confidence else ()
            guesses.append(Guess(drawn.tokens, drawn.logprobs, tuple(confidence)))
            previous = drawn.tokens
        return tuple(guesses)
