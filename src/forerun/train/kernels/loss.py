"""Each row's loss and its gradient, in one pass over its logits and the teacher's."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from forerun.backends.gpu.kernels.common import Pointer, Tile
from forerun.train.kernels.common import padded


@triton.jit
def _log_softmax(logits: Tile, offsets: Tile, column: Tile, temperature: float) -> tuple[Tile, Tile]:
    """With the likeliest column."""
    best = tl.min(tl.where(logits < tl.max(logits), column.shape[0], column))
    scaled = logits / temperature + offsets
    scaled -= tl.max(scaled)
    return scaled - tl.log(tl.sum(tl.exp(scaled))), best


@triton.jit
def _compare(
    logits: Pointer,
    taught: Pointer,
    offsets: Pointer,
    rows: Pointer,
    actual: Pointer,
    gradients: Pointer,
    losses: Pointer,
    drafted: Pointer,
    best: Pointer,
    chances: Pointer,
    temperature: float,
    distance_share: float,
    regression: float,
    COLUMNS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    real = column < COLUMNS
    offset = tl.load(offsets + column, real, 0.0)
    theirs = tl.load(taught + tl.load(rows + row) * COLUMNS + column, real, -1e30)
    log_wanted, their_best = _log_softmax(theirs, offset, column, temperature)
    ours = tl.load(logits + row * COLUMNS + column, real, -1e30).to(tl.float32)
    logprobs, our_best = _log_softmax(ours, offset, column, temperature)
    probabilities, wanted = tl.exp(logprobs), tl.exp(log_wanted)

    excess, errors = probabilities - wanted, tl.where(real, (logprobs - log_wanted) * temperature, 0.0)
    loss = tl.sum(distance_share * tl.abs(excess) - (1 - distance_share) * wanted * logprobs)
    errors = tl.where(real, errors - tl.sum(errors) / COLUMNS, 0.0)
    tl.store(losses + row, loss + regression / COLUMNS * tl.sum(errors * errors))
    signed = tl.where(excess > 0, probabilities, -probabilities)
    gradient = distance_share * (signed - probabilities * tl.sum(signed)) + (1 - distance_share) * excess
    tl.store(
        gradients + row * COLUMNS + column, gradient / temperature + 2 * regression / COLUMNS * errors, real
    )
    tl.store(drafted + row, our_best)
    tl.store(best + row, their_best)
    tl.store(chances + row, tl.sum(tl.where(column == tl.load(actual + row), probabilities, 0.0)))


class _Compare(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, logits: Tensor, inputs: tuple[Tensor, ...], *settings: float
    ) -> tuple[Tensor, ...]:
        (rows, columns), context.gradients = logits.shape, torch.empty_like(logits)
        kinds = torch.float32, torch.int64, torch.int64, torch.float32
        results = tuple(logits.new_empty(rows, dtype=kind) for kind in kinds)
        arguments = logits, *inputs, context.gradients, *results, *settings, columns, padded(columns)
        _compare[(rows,)](*arguments, num_warps=padded(columns // 1024, 4))
        context.mark_non_differentiable(*results[1:])
        return results

    @staticmethod
    def backward(context: Any, d_losses: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        gradients, context.gradients = context.gradients, None
        return gradients.mul_(d_losses[:, None].to(gradients.dtype)), None, None, None, None


def compare(
    logits: Tensor,
    taught: Tensor,
    offsets: Tensor,
    rows: Tensor,
    actual: Tensor,
    temperature: float,
    distance_share: float,
    regression: float,
) -> Any:
    inputs = tuple(each.contiguous() for each in (taught, offsets, rows, actual))
    return _Compare.apply(logits.contiguous(), inputs, temperature, distance_share, regression)
