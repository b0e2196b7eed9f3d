"""A block drafter in torch. Parameters bear their GGUF names; the embedding and head are not among them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from forerun.contracts.ops import SILU, Activation
from forerun.drafters.dspark.config import DFlash2Spec, MarkovKind
from forerun.train.layers import attend_spans, glu, past_spans, rms_norm, rope, with_kernel


@dataclass(frozen=True)
class NetworkConfig:
    """The defaults are DSpark's. `DSparkConfig` explains the fields that published drafters need."""

    vocab_size: int
    width: int
    layers: int
    ffn: int
    heads: int
    kv_heads: int
    head_dim: int
    taps: tuple[int, ...]
    """Tap `i` is the residual stream leaving the target's layer `i`, counted from 0."""
    mask_token: int
    rank: int = 128
    block: int = 7
    theta: float = 1e6
    eps: float = 1e-6
    embedding_scale: float = 1.0
    dflash2: DFlash2Spec | None = None

    markov: MarkovKind = "vanilla"
    confident: bool = True
    confidence_reads_markov: bool = True
    first_row: int = 0
    windows: tuple[int, ...] = ()
    """For each layer, or empty if none has one. So is `causal`."""
    causal: tuple[bool, ...] = ()
    frequencies: tuple[float, ...] = ()
    """RoPE's, if they do not simply follow from `theta`."""
    rope_magnitude: float = 1.0
    attention_scale: float | None = None
    activation: Activation = SILU
    logit_scale: float = 1.0
    logit_softcap: float = 0

    @property
    def drafts(self) -> int:
        return self.block - self.first_row

    @property
    def top_k(self) -> int:
        """The candidates that DFlash2's selector weighs; 0 without one."""
        return self.dflash2.top_k if self.dflash2 else 0


class Draft(NamedTuple):
    tokens: Tensor
    """`[drafts]`"""
    logits: Tensor
    """`[drafts, vocabulary]`, with the Markov bias."""
    confidence_logits: Tensor
    """`[drafts]`, before calibration."""


@with_kernel
def convolve_block(x: Tensor, bases: Tensor, extras: Tensor, block: int) -> Tensor:
    """Tap `j` weighs the row `j` earlier in the block: by `[taps, width]` plus `[rows, taps, groups]`."""
    kernels = bases + extras.repeat_interleave(x.shape[1] // extras.shape[2], 2)
    blocks = x.unflatten(0, (-1, block))
    earlier = [pad(blocks, (0, 0, tap, 0))[:, :block].flatten(0, 1) for tap in range(len(bases))]
    return (torch.stack(earlier, 1) * kernels).sum(1)


class Norm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


class Layer(nn.Module):
    """A Qwen3 layer whose keys and values also cover the fused target states."""

    def __init__(self, shape: NetworkConfig) -> None:
        super().__init__()
        self.shape = shape
        self.attn_norm = Norm(shape.width, shape.eps)
        self.attn_q = nn.Linear(shape.width, shape.heads * shape.head_dim, bias=False)
        self.attn_k = nn.Linear(shape.width, shape.kv_heads * shape.head_dim, bias=False)
        self.attn_v = nn.Linear(shape.width, shape.kv_heads * shape.head_dim, bias=False)
        self.attn_q_norm = Norm(shape.head_dim, shape.eps)
        self.attn_k_norm = Norm(shape.head_dim, shape.eps)
        self.attn_output = nn.Linear(shape.heads * shape.head_dim, shape.width, bias=False)
        self.ffn_norm = Norm(shape.width, shape.eps)
        self.ffn_gate = nn.Linear(shape.width, shape.ffn, bias=False)
        self.ffn_up = nn.Linear(shape.width, shape.ffn, bias=False)
        self.ffn_down = nn.Linear(shape.ffn, shape.width, bias=False)
        if spec := shape.dflash2:
            for part in "attn", "ffn":
                base = torch.zeros(2, spec.kernel_size, shape.width)
                base[:, 0] = 1  # with the projection's zeros, both convolutions start as no change
                projection = nn.Linear(shape.width, base.numel() // spec.group_size, bias=False)
                nn.init.zeros_(projection.weight)
                self.register_parameter(f"{part}_conv_base", nn.Parameter(base))
                self.add_module(f"{part}_conv_proj", projection)

    def forward(self, x: Tensor, context: Tensor, cos_sin: Tensor, spans: Tensor) -> Tensor:
        """`cos_sin` and the spans' keys cover the context's rows, then those of `x`."""
        attention = partial(self._attention, context=context, cos_sin=cos_sin, spans=spans)
        x = x + self._convolved("attn", attention, self.attn_norm(x))
        return x + self._convolved("ffn", self._feed_forward, self.ffn_norm(x))

    def _attention(self, x: Tensor, context: Tensor, cos_sin: Tensor, spans: Tensor) -> Tensor:
        both, size = torch.cat([context, x]), self.shape.head_dim
        queries = rope(self.attn_q_norm(self.attn_q(x)), cos_sin[len(context) :], size)
        keys = rope(self.attn_k_norm(self.attn_k(both)), cos_sin, size)
        q, k, v = (each.unflatten(1, (-1, size)) for each in (queries, keys, self.attn_v(both)))
        result: Tensor = self.attn_output(
            attend_spans(q, k, v, spans, self.shape.attention_scale or size**-0.5)
        )
        return result

    def _feed_forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.ffn_down(glu(self.ffn_gate(x), self.ffn_up(x), self.shape.activation))
        return result

    def _convolved(self, part: str, sublayer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        if not self.shape.dflash2:
            return sublayer(x)
        bases, block = self.get_parameter(f"{part}_conv_base"), self.shape.block
        before, after = (
            self.get_submodule(f"{part}_conv_proj")(x).unflatten(1, (*bases.shape[:2], -1)).unbind(1)
        )
        return convolve_block(sublayer(convolve_block(x, bases[0], before, block)), bases[1], after, block)


class Network(nn.Module):
    tap_scale: Tensor
    """Brings each tapped channel to unit size. The export folds it into `fc`."""

    def __init__(self, shape: NetworkConfig) -> None:
        super().__init__()
        self.shape = shape
        self.register_buffer("tap_scale", torch.ones(len(shape.taps) * shape.width))
        self.fc = nn.Linear(len(shape.taps) * shape.width, shape.width, bias=False)
        self.enc = nn.ModuleDict({"output_norm": Norm(shape.width, shape.eps)})
        self.blk = nn.ModuleList(Layer(shape) for _ in range(shape.layers))
        self.output_norm = Norm(shape.width, shape.eps)
        if shape.markov != "none":
            self.markov_w1, self.markov_w2 = (
                _table(shape.vocab_size, shape.rank),
                _table(shape.vocab_size, shape.rank),
            )
        if shape.markov == "gated":
            self.markov_gate = nn.Linear(shape.width + shape.rank, shape.rank)
        if shape.markov == "rnn":
            self.markov_joint = nn.Linear(shape.width + 2 * shape.rank, 3 * shape.rank)
        if shape.confident:
            self.conf_proj = nn.Linear(shape.width + shape.rank * shape.confidence_reads_markov, 1)
        if shape.dflash2 and shape.top_k:
            self.selector_hidden = nn.Linear(shape.width, shape.dflash2.rank, bias=False)
            self.selector_predecessor = _table(shape.vocab_size, shape.dflash2.rank)
            self.selector_successor = _table(shape.vocab_size, shape.dflash2.rank)

    def fuse(self, taps: Tensor) -> Tensor:
        context: Tensor = self.enc["output_norm"](linear(taps, self.fc.weight * self.tap_scale))
        return context

    def forward(
        self,
        taps: Tensor,
        positions: Tensor,
        anchors: Tensor,
        anchor_tokens: Tensor,
        embedding: Tensor,
        openings: Tensor | None = None,
    ) -> Tensor:
        """The final states of one block an anchor: `[anchors, drafts, width]`.

        `taps` and `positions` have a row a token. An anchor is the index of a row, and its block sees the
        earlier rows of the same conversation. `openings` is as a `Batch` has it.
        """
        shape, device = self.shape, taps.device
        tokens = torch.full((len(anchors), shape.block), shape.mask_token, device=device)
        tokens[:, 0] = anchor_tokens
        x = embedding[tokens.flatten()].float() * shape.embedding_scale

        rows = torch.arange(len(x), device=device)
        anchor, offset, own = anchors[rows // shape.block], rows % shape.block, len(taps) + rows
        position = positions[anchor] + offset

        def spans(window: int, causal: bool) -> Tensor:
            past = position.clamp(max=window - 1) if window else position
            in_block = own - past.minimum(offset), own + 1 if causal else own - offset + shape.block
            shared = None if openings is None else openings[:, anchor]
            earlier = past_spans(anchor + offset - position, anchor, position - past, shared)
            return torch.stack([*earlier, torch.stack(in_block).int()])

        context, cos_sin = self.fuse(taps), self._cos_sin(torch.cat([positions, position]))
        kinds = [
            *zip(shape.windows or [0] * shape.layers, shape.causal or [False] * shape.layers, strict=True)
        ]
        by_kind = {kind: spans(*kind) for kind in dict.fromkeys(kinds)}
        for layer, kind in zip(self.blk, kinds, strict=True):
            x = layer(x, context, cos_sin, by_kind[kind])
        states: Tensor = self.output_norm(x)
        return states.view(len(anchors), shape.block, -1)[:, shape.first_row :]

    def logits(self, states: Tensor, previous: Tensor, head: Tensor, ids: Tensor | None = None) -> Tensor:
        """`[blocks, drafts, len(head)]`, with the Markov bias. `ids` names a shortened head's rows."""
        scaled = states if self.shape.logit_scale == 1 else states * self.shape.logit_scale
        logits = scaled.flatten(0, 1).to(head.dtype) @ head.T
        if cap := self.shape.logit_softcap:
            logits = cap * (logits / cap).tanh()
        if self.shape.markov != "none":
            second = self.markov_w2.weight if ids is None else self.markov_w2(ids)
            logits.addmm_(
                self._markov(states, previous).flatten(0, 1).to(head.dtype), second.to(head.dtype).T
            )
        return logits.view(*previous.shape, -1)

    def selected(
        self, states: Tensor, previous: Tensor, logits: Tensor, ids: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The scores that DFlash2's selector gives each row's likeliest columns, and those columns."""
        top, columns = logits.topk(min(self.shape.top_k, logits.shape[-1]))
        gated = self.selector_predecessor(previous) * self.selector_hidden(states)
        successors = self.selector_successor(columns if ids is None else ids[columns])
        return top.float() + (successors * gated[..., None, :]).sum(-1), columns

    def choose(self, states: Tensor, previous: Tensor, head: Tensor, ids: Tensor | None = None) -> Tensor:
        """Each state's greedy draft, given the token before the one that it predicts."""
        logits = self.logits(states, previous, head, ids)
        best = logits.argmax(-1)
        if self.shape.top_k:
            scores, columns = self.selected(states, previous, logits, ids)
            best = columns.gather(-1, scores.argmax(-1, keepdim=True))[..., 0]
        return best if ids is None else ids[best]

    def confidence_logits(self, states: Tensor, previous: Tensor) -> Tensor:
        """One for each state. Without the head, they are zeros."""
        if not self.shape.confident:
            return torch.zeros_like(previous, dtype=torch.float32)
        weights, width = self.conf_proj.weight[0], self.shape.width
        logits: Tensor = linear(states, weights[None, :width])[..., 0].float() + self.conf_proj.bias
        if self.shape.confidence_reads_markov:
            logits = logits + (self.markov_w1(previous) * weights[width:]).sum(-1)
        return logits

    @torch.no_grad()
    def draft(
        self, taps: Tensor, anchor: int, embedding: Tensor, head: Tensor, vocabulary: Tensor | None = None
    ) -> Draft:
        """One greedy block on the CPU, as an engine drafts it.

        `taps` is `[p, taps * width]`, for the positions before the anchor's. `vocabulary` lists the ids that
        may be drafted.
        """
        rows = torch.cat([taps, taps.new_zeros(1, taps.shape[1])])  # the anchor's row, which no block sees
        states = self(
            rows, torch.arange(len(rows)), torch.tensor([len(taps)]), torch.tensor([anchor]), embedding
        )
        path, head = (
            torch.full((1, self.shape.drafts + 1), anchor),
            head if vocabulary is None else head[vocabulary],
        )
        for place in range(self.shape.drafts):
            path[0, place + 1] = self.choose(states, path[:, :-1], head, vocabulary)[0, place]
        logits = self.logits(states, path[:, :-1], head, vocabulary)
        return Draft(path[0, 1:], logits[0], self.confidence_logits(states, path[:, :-1])[0])

    def _markov(self, states: Tensor, previous: Tensor) -> Tensor:
        """What `markov_w2` turns into the bias."""
        embedded: Tensor = self.markov_w1(previous)
        if self.shape.markov == "vanilla":
            return embedded
        if self.shape.markov == "gated":
            return torch.sigmoid(self.markov_gate(torch.cat([states, embedded], -1))) * embedded
        memory, outputs = torch.zeros_like(embedded[:, 0]), []
        for state, token in zip(states.unbind(1), embedded.unbind(1), strict=True):
            keep, update, out = self.markov_joint(torch.cat([memory, token, state], -1)).float().chunk(3, -1)
            memory = torch.lerp(update.tanh(), memory, keep.sigmoid())
            outputs.append(out.tanh())
        return torch.stack(outputs, 1)

    def _cos_sin(self, positions: Tensor) -> Tensor:
        shape, device = self.shape, positions.device
        if shape.frequencies:
            frequencies = torch.tensor(shape.frequencies).to(device, non_blocking=True)
        else:
            frequencies = shape.theta ** (torch.arange(0, shape.head_dim, 2, device=device) / -shape.head_dim)
        angles = positions[:, None].float() * frequencies
        return torch.cat([angles.cos(), angles.sin()], -1) * shape.rope_magnitude


def _table(rows: int, width: int) -> nn.Embedding:
    table = nn.Embedding(rows, width)
    nn.init.normal_(table.weight, std=0.02)
    return table
