"""What a training step minimises: the distance to the teacher's distribution, and the confidence's error."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, linear

from forerun.train.layers import fused
from forerun.train.network import Network
from forerun.train.teacher import Teacher

TEMPERATURE = 0.6  # of both distributions: between greedy decoding and common sampling settings
CROSS_ENTROPY, DISTANCE, CONFIDENCE = 0.5, 0.5, 0.3
SURVIVAL_FLOOR = 0.3  # keeps the rows after a miss learning


class Blocks(NamedTuple):
    """One batch, after the teacher and the drafter have run on it."""

    tokens: Tensor
    """`[tokens]`"""
    teacher_states: Tensor
    """`[tokens, width]`"""
    states: Tensor
    """`[anchors, block, width]`"""
    rows: Tensor
    """`[anchors, block + 1]`: state `k` follows the token in row `k`, and predicts that in row `k + 1`."""
    valid: Tensor
    """`[anchors, block]`: whether the predicted token is part of the anchor's reply."""


def sample_columns(frequent: Tensor, tokens: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`count` ids that stand for the vocabulary in one step, and the log of how many ids each stands for.

    The batch's own tokens come first, then the `frequent` ones (a mask), then a random few of the rest.
    """
    rank = frequent.float().index_fill(0, tokens, 2.0)
    columns = (rank + 0.5 * torch.rand_like(rank)).topk(count, sorted=False).indices
    drawn = rank[columns] == 0
    share = (rank == 0).sum().clamp(min=1) / drawn.sum().clamp(min=1)
    return columns, drawn * share.log()


def row_weights(chances: Tensor) -> Tensor:
    """How much the expected accepted length gains from each row, given each row's chance to pass.

    That is the chance of reaching the row, times the tokens expected from there on.
    """
    chances = SURVIVAL_FLOOR + (1 - SURVIVAL_FLOOR) * chances
    return chances.cumprod(1).flip(1).cumsum(1).flip(1) / chances


def _teach(logits: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    return (logits.float() / TEMPERATURE + offsets).softmax(-1).to(logits.dtype), logits.argmax(-1)


def _compare(
    base: Tensor, bias: Tensor, offsets: Tensor, taught: Tensor, rows: Tensor, actual: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """For each row: its loss, its likeliest column, and its probability for the `actual` column."""
    logits = base.float() + bias.float()
    logprobs = (logits / TEMPERATURE + offsets).log_softmax(-1)
    probabilities, wanted = logprobs.exp(), taught[rows].float()
    loss = (DISTANCE * (probabilities - wanted).abs() - CROSS_ENTROPY * wanted * logprobs).sum(-1)
    is_actual = torch.arange(len(offsets), device=actual.device) == actual[:, None]
    return loss, logits.argmax(-1), (probabilities.detach() * is_actual).sum(-1)


class Loss:
    def __init__(self, network: Network, teacher: Teacher, frequent: Tensor, columns: int) -> None:
        self._network, self._head, self._frequent = network, teacher.head, frequent
        self._columns = min(columns, len(frequent))
        self._teach, self._compare = fused(_teach, teacher.device), fused(_compare, teacher.device)

    def __call__(self, blocks: Blocks) -> Tensor:
        network, valid = self._network, blocks.valid
        columns, offsets = sample_columns(self._frequent, blocks.tokens, self._columns)
        column_of = columns.new_zeros(len(self._frequent))
        column_of[columns] = torch.arange(len(columns), device=columns.device)
        rows, previous = blocks.rows[:, :-1], blocks.tokens[blocks.rows[:, :-1]]
        actual = column_of[blocks.tokens[blocks.rows[:, 1:]]]

        head = self._head[columns]
        with torch.autocast(head.device.type, enabled=False):
            taught, best = self._teach(linear(blocks.teacher_states, head), offsets)
        base = linear(blocks.states.flatten(0, 1), head)
        bias = linear(network.markov_w1(previous.flatten()), network.markov_w2(columns))
        results = self._compare(base, bias, offsets, taught, rows.flatten(), actual.flatten())
        losses, drafted, chances = (each.view_as(valid) for each in results)
        weights = row_weights(chances.detach()) * valid

        # A confidence is the chance of matching the teacher's argmax, given that the earlier drafts passed.
        passed = (drafted == actual).float().cumprod(1)
        reached = torch.cat([torch.ones_like(passed[:, :1]), passed[:, :-1]], 1) * valid
        errors = binary_cross_entropy_with_logits(
            network.confidence_logits(blocks.states, previous),
            (drafted == best[rows]).float(),
            reduction="none",
        )
        return _mean(losses, weights) + CONFIDENCE * _mean(errors, reached)


def _mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / weights.sum()
