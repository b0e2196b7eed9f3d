"""What a training step minimises: the distance to the teacher's distribution, and the confidence's error."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from forerun.train.layers import with_kernel
from forerun.train.network import Network
from forerun.train.teacher import Teacher

TEMPERATURE = 0.6  # of both distributions: between greedy decoding and common sampling settings
DISTANCE_SHARE = 0.5  # of a row's loss is the L1 distance, and the rest cross-entropy
CONFIDENCE = 0.3
SURVIVAL_FLOOR = 0.3  # keeps the rows after a miss learning


class Blocks(NamedTuple):
    """One batch, after the teacher and the drafter have run on it."""

    tokens: Tensor
    """`[tokens]`"""
    teacher_states: Tensor
    """A row for each token."""
    states: Tensor
    """`[anchors, drafts, width]`"""
    rows: Tensor
    """`[anchors, drafts + 1]`: state `k` follows the token in row `k`, and predicts that in row `k + 1`."""
    valid: Tensor
    """`[anchors, drafts]`: whether the predicted token is part of the anchor's reply."""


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


@with_kernel
def compare(
    logits: Tensor,
    taught: Tensor,
    offsets: Tensor,
    rows: Tensor,
    actual: Tensor,
    temperature: float,
    distance_share: float,
    regression: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For each row: its loss, its likeliest column, the teacher's, and its probability for the `actual` one.

    Row `i` of `logits` learns from row `rows[i]` of the teacher's logits, `taught`.
    """
    logprobs = (logits.float() / temperature + offsets).log_softmax(-1)
    probabilities, wanted = logprobs.exp(), (taught / temperature + offsets).softmax(-1)[rows]
    squared_errors = (logits.float() - taught[rows]).var(-1, correction=0)
    losses = distance_share * (probabilities - wanted).abs() - (1 - distance_share) * wanted * logprobs
    chances = probabilities.detach().gather(1, actual[:, None])[:, 0]
    return losses.sum(-1) + regression * squared_errors, logits.argmax(-1), taught.argmax(-1)[rows], chances


class Loss:
    def __init__(
        self, network: Network, teacher: Teacher, head: Tensor, frequent: Tensor, columns: int
    ) -> None:
        """`head` is the drafter's."""
        self._network, self._teacher, self._head, self._frequent = network, teacher, head, frequent
        self._columns = min(columns, len(frequent))

    def __call__(self, blocks: Blocks, regression: float) -> Tensor:
        """`regression` weighs the logits' squared error.

        Unlike the other terms, that error teaches from every column, and not only from the few likely ones.
        """
        network, states, valid = self._network, blocks.states, blocks.valid
        columns, offsets = sample_columns(self._frequent, blocks.tokens, self._columns)
        column_of = columns.new_zeros(len(self._frequent))
        column_of[columns] = torch.arange(len(columns), device=columns.device)
        rows, previous = blocks.rows[:, :-1], blocks.tokens[blocks.rows[:, :-1]]
        actual = column_of[blocks.tokens[blocks.rows[:, 1:]]]

        with torch.autocast(columns.device.type, enabled=False):
            taught = self._teacher.logits(blocks.teacher_states, columns)
        logits = network.logits(states, previous, self._head[columns], columns)
        results = compare(
            logits.flatten(0, 1),
            taught,
            offsets,
            rows.flatten(),
            actual.flatten(),
            TEMPERATURE,
            DISTANCE_SHARE,
            regression,
        )
        losses, drafted, best, chances = (each.view(valid.shape) for each in results)
        if network.shape.top_k:
            scores, candidates = network.selected(states, previous, logits, columns)
            wanted = (taught[rows[..., None], candidates] / TEMPERATURE).softmax(-1)
            losses = losses - (wanted * (scores / TEMPERATURE).log_softmax(-1)).sum(-1)
        loss = _mean(losses, row_weights(chances) * valid)
        if not network.shape.confident:
            return loss

        # A confidence is the chance of matching the teacher's argmax, given that the earlier drafts passed.
        passed = (drafted == actual).float().cumprod(1)
        reached = torch.cat([torch.ones_like(passed[:, :1]), passed[:, :-1]], 1) * valid
        errors = binary_cross_entropy_with_logits(
            network.confidence_logits(states, previous), (drafted == best).float(), reduction="none"
        )
        return loss + CONFIDENCE * _mean(errors, reached)


def _mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / weights.sum()
