"""DSpark: a few Qwen3 layers that read the target's states, and guess a block of tokens in one pass.

A Markov head then ties each token to the one before, and a confidence head rates it. DFlash has neither.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.contracts.batch import Draws, Rows, T
from forerun.contracts.model import Model
from forerun.contracts.ops import Backend, Cache, Ops, Tensor
from forerun.models.llama import Layer, LlamaConfig, Projection
from forerun.weights.stored import StoredTensor

MarkovKind = Literal["none", "vanilla", "gated", "rnn"]

GATES = {"gated": ("markov_gate",), "rnn": ("markov_keep", "markov_update", "markov_out")}
_BY_DRAW = ("keys", "shaping", "counts", "spans", "masks")


@dataclass(frozen=True, kw_only=True)
class DSparkConfig:
    trunk: LlamaConfig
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

    def __init__(self, backend: Backend, config: DSparkConfig, weights: Mapping[str, StoredTensor]) -> None:
        self.kind = config.markov
        self.w1 = backend.matrix(weights["markov_w1.weight"])
        self.w2 = backend.matrix(weights["markov_w2.weight"])
        if self.kind in GATES:
            self.gates = Projection(backend, weights, *GATES[self.kind])
            self.zero, self.minus = (backend.constant(np.full(config.rank, x, np.float32)) for x in (0, -1))

    def __call__(self, ops: Ops, h: Tensor, e: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """What `w2` turns into the bias, and the next state. `e` is the previous token's row of `w1`."""
        if self.kind == "vanilla":
            return e, None
        if self.kind == "gated":
            [gate] = self.gates.parts(ops, ops.concat([h, e]))
            return ops.multiply(ops.sigmoid(gate), e), None
        if state is None:
            state = ops.multiply(e, self.zero)
        keep, update, out = self.gates.parts(ops, ops.concat([state, e, h]))
        keep, fresh = ops.sigmoid(keep), ops.sigmoid(ops.multiply(keep, self.minus))
        return ops.tanh(out), ops.add(ops.multiply(keep, state), ops.multiply(fresh, ops.tanh(update)))


class DSpark:
    """For anchors below `context`. `weights` go by their GGUF names; the target lends what they lack.

    `vocabulary` names the rows of the head and of `markov_w2`, if they cover only some tokens.
    """

    def __init__(
        self,
        backend: Backend,
        config: DSparkConfig,
        weights: Mapping[str, StoredTensor],
        vocabulary: NDArray[np.int32] | None,
        target: Model,
        context: int,
    ) -> None:
        def norm(name: str) -> Tensor:
            return backend.constant(weights[f"{name}.weight"].floats())

        self.config, trunk = config, config.trunk
        self.cos_sin = backend.constant(trunk.rope.table(context + config.block))
        self.fc = backend.matrix(weights["fc.weight"])
        self.context_norm = norm("enc.output_norm")
        own_table, own_head = weights.get("token_embd.weight"), weights.get("output.weight")
        self.embedding = backend.matrix(own_table) if own_table else target.embedding
        self._declare_layers(backend, weights)
        self.norm = norm("output_norm")
        self.head = backend.matrix(own_head) if own_head else target.head
        self.vocabulary = None if vocabulary is None else backend.constant(vocabulary)
        self.markov = None if config.markov == "none" else Markov(backend, config, weights)
        self.confidence = Projection(backend, weights, "conf_proj") if config.confident else None
        self.kv_lens = backend.constant(np.arange(1, context + config.block + 1, dtype=np.int32))

    def _declare_layers(self, backend: Backend, weights: Mapping[str, StoredTensor]) -> None:
        trunk = self.config.trunk
        self.keys_values = backend.matrix(
            *(weights[f"blk.{index}.attn_{part}.weight"] for index in range(trunk.layers) for part in "kv")
        )
        self.layers = [Layer(backend, trunk, weights, index) for index in range(trunk.layers)]

    def inject(self, ops: Ops, rows: Rows[Tensor], taps: Sequence[Tensor], caches: Sequence[Cache]) -> None:
        """Store the target's rows as context: every layer projects the same fused state."""
        fused = ops.rms_norm(ops.linear(ops.concat(taps), self.fc), self.context_norm, self.config.trunk.eps)
        self._store_context(ops, fused, rows, caches)

    def _store_context(self, ops: Ops, fused: Tensor, rows: Rows[Tensor], caches: Sequence[Cache]) -> None:
        eps, head_dim = self.config.trunk.eps, self.config.trunk.head_dim
        parts = ops.linears(fused, self.keys_values)
        cos_sin = ops.take(self.cos_sin, rows.positions)
        for layer, cache, k, v in zip(self.layers, caches, parts[::2], parts[1::2], strict=True):
            ops.store(cache, ops.rope(ops.rms_norm(k, layer.k_norm, eps), cos_sin, head_dim), v, rows)

    def _states(
        self, ops: Ops, x: Tensor, rows: Rows[Tensor], caches: Sequence[Cache]
    ) -> tuple[Tensor, Tensor]:
        """Run the layers. Returns what the vocabulary head reads, and what the other heads read."""
        config, cos_sin = self.config, ops.take(self.cos_sin, rows.positions)
        causal = rows._replace(kv_lens=ops.take(self.kv_lens, rows.cells)) if any(config.causal) else rows
        for layer, cache, blind in zip(self.layers, caches, config.causal, strict=True):
            x = layer(ops, x, cos_sin, causal if blind else rows, cache)
        states = ops.rms_norm(x, self.norm, config.trunk.eps)
        return states, states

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
        normed, states = self._states(ops, ops.embed(self.embedding, rows.tokens), rows, caches)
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
            confidence = self.confidence.parts(ops, rated) if self.confidence else ()
            guesses.append(Guess(drawn.tokens, drawn.logprobs, tuple(confidence)))
            previous = drawn.tokens
        return tuple(guesses)
