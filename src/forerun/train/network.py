"""The DSpark drafter in torch. Parameters bear their GGUF names; the embedding and head are the target's."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from forerun.train.layers import Mask, attend, cos_sin_at, rms_norm, rope, span_mask


@dataclass(frozen=True)
class NetworkConfig:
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


class Draft(NamedTuple):
    tokens: Tensor
    """`[block]`"""
    logits: Tensor
    """`[block, vocabulary]`, with the Markov bias."""
    confidence_logits: Tensor
    """`[block]`, before calibration."""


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
        self.head_dim = shape.head_dim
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

    def forward(self, x: Tensor, context: Tensor, cos_sin: Tensor, mask: Mask) -> Tensor:
        """`cos_sin` and the mask's keys cover the context's rows, then those of `x`."""
        normed = self.attn_norm(x)
        both = torch.cat([context, normed])
        heads = (-1, self.head_dim)
        queries = rope(self.attn_q_norm(self.attn_q(normed).unflatten(1, heads)), cos_sin[len(context) :])
        keys = rope(self.attn_k_norm(self.attn_k(both).unflatten(1, heads)), cos_sin)
        x = x + self.attn_output(attend(queries, keys, self.attn_v(both).unflatten(1, heads), mask))
        normed = self.ffn_norm(x)
        result: Tensor = x + self.ffn_down(silu(self.ffn_gate(normed)) * self.ffn_up(normed))
        return result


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
        self.markov_w1 = nn.Embedding(shape.vocab_size, shape.rank)
        self.markov_w2 = nn.Embedding(shape.vocab_size, shape.rank)
        self.conf_proj = nn.Linear(shape.width + shape.rank, 1)
        nn.init.normal_(self.markov_w1.weight, std=0.02)
        nn.init.normal_(self.markov_w2.weight, std=0.02)

    def fuse(self, taps: Tensor) -> Tensor:
        context: Tensor = self.enc["output_norm"](self.fc(taps * self.tap_scale))
        return context

    def forward(
        self, taps: Tensor, positions: Tensor, anchors: Tensor, anchor_tokens: Tensor, embedding: Tensor
    ) -> Tensor:
        """The final states of one block an anchor: `[anchors, block, width]`.

        `taps` and `positions` have a row a token. An anchor is the index of a row, and its block sees the
        earlier rows of the same conversation.
        """
        shape, device = self.shape, taps.device
        tokens = torch.full((len(anchors), shape.block), shape.mask_token, device=device)
        tokens[:, 0] = anchor_tokens
        # With a gradient, the first layer's input is like the others', so one compilation serves all.
        x = embedding[tokens.flatten()].float().requires_grad_(torch.is_grad_enabled())

        rows = torch.arange(len(x), device=device)
        anchor, offset = anchors[rows // shape.block], rows % shape.block
        mask = span_mask(
            anchor - positions[anchor], anchor, len(taps) + rows - offset, shape.block, len(taps) + len(x)
        )
        frequencies = shape.theta ** (torch.arange(0, shape.head_dim, 2, device=device) / -shape.head_dim)
        cos_sin = cos_sin_at(torch.cat([positions, positions[anchor] + offset]), frequencies)

        context = self.fuse(taps)
        for layer in self.blk:
            x = layer(x, context, cos_sin, mask)
        states: Tensor = self.output_norm(x)
        return states.view(len(anchors), shape.block, -1)

    def confidence_logits(self, states: Tensor, previous: Tensor) -> Tensor:
        """One for each state, given the token before the one that it predicts."""
        with torch.autocast(states.device.type, enabled=False):
            logits: Tensor = self.conf_proj(torch.cat([states, self.markov_w1(previous)], -1))
        return logits[..., 0]

    @torch.no_grad()
    def draft(
        self, taps: Tensor, anchor: int, embedding: Tensor, head: Tensor, vocabulary: Tensor | None = None
    ) -> Draft:
        """One greedy block on the CPU, as an engine drafts it.

        `taps` is `[p, taps * width]`, for the positions before the anchor's. `vocabulary` lists the ids that
        may be drafted.
        """
        ids = torch.arange(self.shape.vocab_size) if vocabulary is None else vocabulary
        rows = torch.cat([taps, taps.new_zeros(1, taps.shape[1])])  # the anchor's row, which no block sees
        states = self(
            rows, torch.arange(len(rows)), torch.tensor([len(taps)]), torch.tensor([anchor]), embedding
        )[0]
        logits = states @ head[ids].T
        path = [anchor]
        for row in logits:
            row += self.markov_w2.weight[ids] @ self.markov_w1.weight[path[-1]]
            path.append(int(ids[row.argmax()]))
        return Draft(torch.tensor(path[1:]), logits, self.confidence_logits(states, torch.tensor(path[:-1])))
