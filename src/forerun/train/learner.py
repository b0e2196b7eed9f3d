"""The drafter as it trains: what it is shown, its optimisers, their schedule, and one step."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun.train.corpus import Batch, on_device
from forerun.train.export import round_q4_0, stored_kind
from forerun.train.loss import Blocks, Loss
from forerun.train.plan import TrainingPlan
from forerun.train.process_group import ProcessGroup
from forerun.train.student import Lesson, Student

MUON_RATE, ADAMW_MATRIX_RATE, OTHER_RATE = 2e-3, 1e-3, 5e-3
TUNED_WIDTH = 960  # Muon's rate falls with the root of the width beyond this, to keep its steps' effect
CONTINUED_RATE = 0.5  # of those rates, for a drafter that has been trained before
USUAL_WEIGHT = 0.04  # the size that training gives a matrix's weights
WARM_UP_STEPS, WARM_UP_SHARE = 100, 0.05  # whichever ends sooner
DECAY_SHARE = 0.7  # the rate falls to zero over this last part of the run
REGRESSION, REGRESSION_SHARE = 5.0, 0.8  # for a new drafter, that weight falls to zero over this first part
ROUNDED_SHARE = 0.2  # this last part of the run sees the weights as the export will round them


class Learner:
    def __init__(
        self,
        student: Student,
        plan: TrainingPlan,
        counts: NDArray[np.int64],
        processes: ProcessGroup,
        continued: bool = False,
    ) -> None:
        """`counts` ranks the tokens by frequency."""
        self.student, self.network, self.plan, self._processes = student, student.network, plan, processes
        self.steps, self._continued = 0, continued
        frequent = np.zeros(len(counts), np.bool_)
        frequent[np.argsort(-counts)[: plan.columns // 2]] = True
        self._loss = Loss(
            self.network, student.teacher, student.head, on_device(frequent, student.device), plan.columns
        )

        named = dict(self.network.named_parameters())
        self._four_bit = [each for name, each in named.items() if stored_kind(name, each) == "Q4_0"]
        matrices = [
            named.pop(name)
            for name in list(named)
            if name.startswith(("fc", "blk")) and named[name].ndim == 2 and "conv" not in name
        ]
        self._optimizers: dict[str, torch.optim.Optimizer] = {
            "other": torch.optim.AdamW(
                [each for name, each in named.items() if "conv_proj" not in name],
                OTHER_RATE,
                (0.9, 0.98),
                weight_decay=0.01,
                fused=True,
            )
        }
        # A kernel multiplies its input, so its projection takes smaller steps than other matrices do.
        if projections := [each for name, each in named.items() if "conv_proj" in name]:
            rate = 0.25 / self.network.shape.width
            self._optimizers["kernels"] = torch.optim.AdamW(projections, rate, (0.9, 0.98), fused=True)
        if plan.muon:
            rate = MUON_RATE * min(1, TUNED_WIDTH / self.network.shape.width) ** 0.5
            self._optimizers["muon"] = torch.optim.Muon(
                matrices, rate, weight_decay=0.05, adjust_lr_fn="match_rms_adamw"
            )
        else:
            self._optimizers["adamw"] = torch.optim.AdamW(
                matrices, ADAMW_MATRIX_RATE, (0.9, 0.98), fused=True
            )

    @torch.no_grad()
    def start(self, batch: Batch) -> None:
        """Fit the network's scales to the teacher's. One that has been trained drafts as it did."""
        network, taps = self.network, self.student.teach(batch).taps
        # A conversation's first tokens carry huge activations, so only replies count.
        typical = taps[on_device(batch.replies, taps.device)].float().square().mean(0).sqrt()
        self._processes.average([typical])
        network.tap_scale.copy_(1 / typical.clamp(min=1e-6))
        if self._continued:
            network.fc.weight /= network.tap_scale
            factor = USUAL_WEIGHT / network.fc.weight.square().mean().sqrt()
            network.fc.weight *= factor
            network.tap_scale /= factor
        else:
            norms = torch.linalg.vector_norm(self.student.head, dim=1)
            # Where the head is the embedding, equal signs would start each row sure of its own token.
            signs = 1 - 2 * (torch.arange(network.shape.width) % 2)
            network.output_norm.weight.copy_(signs / float(norms.float().mean()))

    def lessons(
        self, batches: Iterator[Batch], rng: np.random.Generator
    ) -> Iterator[tuple[Lesson, NDArray[np.int64]]]:
        """Each step's lesson and anchors. A lesson's visits lie some lessons apart, and have new anchors."""
        plan = self.plan
        gap = max(1, (plan.lessons - 1) // max(1, plan.visits - 1))
        kept: deque[tuple[Lesson, NDArray[np.int64]]] = deque(maxlen=gap * (plan.visits - 1) + 1)
        for batch in batches:
            drawn = np.resize(rng.permutation(batch.anchors()), (plan.visits, plan.anchors))
            kept.appendleft((self.student.teach(batch), np.sort(drawn)))
            for visit, (lesson, anchors) in enumerate(islice(kept, 0, None, gap)):
                yield lesson, anchors[visit]

    def step(self, lesson: Lesson, anchors: NDArray[np.int64], progress: float) -> Tensor:
        """Learn from a block at each anchor, and return the loss. `progress` runs from 0 to 1."""
        student, parameters = self.student, list(self.network.parameters())
        blocks = lesson.batch.blocks(anchors, self.network.shape.drafts)
        rows, valid = (on_device(each, student.device) for each in blocks)
        regression = 0.0 if self._continued else REGRESSION * max(0.0, 1 - progress / REGRESSION_SHARE)
        with self._rounded(self._four_bit if progress > 1 - ROUNDED_SHARE else []):
            states = student.states(lesson, anchors)
            with student.autocast():
                loss = self._loss(
                    Blocks(lesson.tokens, lesson.teacher_states, states, rows, valid), regression
                )
            torch.autograd.backward(loss)

        self._processes.average([each.grad for each in parameters if each.grad is not None])
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        self.steps += 1
        factor = (CONTINUED_RATE if self._continued else 1) * min(
            1, max(self.steps / WARM_UP_STEPS, progress / WARM_UP_SHARE), (1 - progress) / DECAY_SHARE
        )
        for optimizer in self._optimizers.values():
            optimizer.param_groups[0]["lr"] = factor * optimizer.defaults["lr"]
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    def state(self) -> dict[str, Any]:
        optimizers = {name: each.state_dict() for name, each in self._optimizers.items()}
        return {"steps": self.steps, "network": self.network.state_dict(), "optimizers": optimizers}

    def restore(self, state: dict[str, Any]) -> None:
        """A run that moves between a CPU and a GPU changes one optimiser, which starts afresh."""
        self.steps = state["steps"]
        self.network.load_state_dict(state["network"])
        for name in self._optimizers.keys() & state["optimizers"].keys():
            self._optimizers[name].load_state_dict(state["optimizers"][name])

    @staticmethod
    @contextmanager
    def _rounded(weights: list[torch.nn.Parameter]) -> Iterator[None]:
        """Gradients taken at the rounded weights then move the exact ones."""
        exact = [weight.data for weight in weights]
        for weight in weights:
            weight.data = round_q4_0(weight.data)
        try:
            yield
        finally:
            for weight, data in zip(weights, exact, strict=True):
                weight.data = data
