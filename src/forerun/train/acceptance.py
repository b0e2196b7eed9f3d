"""Greedy acceptance on held-out conversations, and the calibration of the confidences.

The replies are the target's own greedy ones, so a draft passes exactly when it equals the reply's next token.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun.train.corpus import Batch, Conversation, in_order, on_device
from forerun.train.export import Calibration
from forerun.train.plan import TrainingPlan
from forerun.train.student import Student

LOGITS_AT_ONCE = 1 << 27


class Cycles(NamedTuple):
    """One row for each cycle of drafting and verifying."""

    gained: NDArray[np.int64]
    """The accepted drafts and the bonus token."""
    judged: NDArray[np.bool_]
    """`[cycles, drafts]`: whether the draft is within the reply, and all before it passed."""
    passed: NDArray[np.bool_]
    confidence_logits: NDArray[np.float32]

    @property
    def tokens_per_cycle(self) -> float:
        return float(self.gained.mean())

    def part(self, rows: slice) -> "Cycles":
        return Cycles(self.gained[rows], self.judged[rows], self.passed[rows], self.confidence_logits[rows])


def replay(
    student: Student,
    plan: TrainingPlan,
    conversations: Sequence[Conversation],
    vocabularies: Sequence[Tensor | None] = (None,),
) -> list[Cycles]:
    """The cycles that would write these replies, drafting from each vocabulary in turn (None is all)."""
    walks: list[list[Cycles]] = [[] for _ in vocabularies]
    for batch in in_order(conversations, plan.tokens):
        anchors = batch.anchors()
        if not len(anchors):
            continue
        # One token past the block tells whether there is a bonus token after a full block.
        rows, valid = batch.blocks(anchors, student.network.shape.drafts + 1)
        drafts, logits = _draft_everywhere(
            student, batch, batch.tokens[rows[:, :-2]], vocabularies, plan.anchors
        )
        for found, drafted in zip(walks, drafts, strict=True):
            found.append(walk(anchors, drafted == batch.tokens[rows[:, 1:-1]], valid, logits))
    return [Cycles(*map(np.concatenate, zip(*found, strict=True))) for found in walks]


def walk(
    anchors: NDArray[np.int64],
    right: NDArray[np.bool_],
    valid: NDArray[np.bool_],
    logits: NDArray[np.float32],
) -> Cycles:
    """Of the blocks at every anchor, those that decoding would draft. `valid` has one more column."""
    passed = np.logical_and.accumulate(right & valid[:, :-1], axis=1)
    judged = np.pad(passed, ((0, 0), (1, 0)), constant_values=True) & valid
    gained = judged.sum(1)
    visited, following = [], 0
    for index, (row, step) in enumerate(zip(anchors.tolist(), gained.tolist(), strict=True)):
        if row >= following:
            visited.append(index)
            following = row + step
    return Cycles(gained[visited], judged[visited, :-1], passed[visited], logits[visited])


def calibrate(cycles: Cycles) -> Calibration:
    """A logistic regression for each position, drawn towards no change where there are few verdicts."""
    fits = []
    for logits, judged, passed in zip(
        cycles.confidence_logits.T, cycles.judged.T, cycles.passed.T, strict=True
    ):
        features = np.stack([logits[judged], np.ones(judged.sum())], 1)
        fit = prior = np.array([1.0, 0.0])
        # The curvature's upper bound stands in for Newton's, so that no step overshoots.
        curvature = features.T @ features / 4 + np.eye(2)
        for _ in range(200):
            errors = 0.5 + 0.5 * np.tanh(0.5 * features @ fit) - passed[judged]
            fit = fit - np.linalg.solve(curvature, features.T @ errors + fit - prior)
        fits.append(fit)
    slopes, biases = np.array(fits).T
    return Calibration(1 / slopes.clip(min=0.05), biases)


def calibration_error(cycles: Cycles, calibration: Calibration) -> float:
    """The mean gap between confidence and the share that passed, over ten equal bins of confidence."""
    confidences = calibration.confidences(cycles.confidence_logits)[cycles.judged]
    gaps = np.bincount((confidences * 10).astype(int).clip(max=9), confidences - cycles.passed[cycles.judged])
    return float(np.abs(gaps).sum() / len(confidences))


@torch.no_grad()
def _draft_everywhere(
    student: Student,
    batch: Batch,
    previous: NDArray[np.int64],
    vocabularies: Sequence[Tensor | None],
    count: int,
) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Each vocabulary's drafts at every anchor, given the true `previous` tokens; and confidence logits.

    The network takes `count` anchors at a time, as in training, so a GPU compiles no more kernels.
    """
    network, anchors, lesson = student.network, batch.anchors(), student.teach(batch)
    groups = np.pad(anchors, (0, -len(anchors) % count), mode="edge").reshape(-1, count)
    states = torch.cat([student.states(lesson, group) for group in groups])[: len(anchors)]
    tokens, drafts = on_device(previous, student.device), []
    with student.autocast():
        for ids in vocabularies:
            head = student.head if ids is None else student.head[ids]
            step = max(1, LOGITS_AT_ONCE // (len(head) * network.shape.drafts))
            pairs = zip(states.split(step), tokens.split(step), strict=True)
            drafts.append(torch.cat([network.choose(some, before, head, ids) for some, before in pairs]))
        return torch.stack(drafts).cpu().numpy(), network.confidence_logits(states, tokens).cpu().numpy()
