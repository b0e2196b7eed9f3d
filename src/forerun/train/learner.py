"""The drafter as it trains: its optimisers, their schedule, and one step."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun.train.corpus import Batch, on_device
from forerun.train.export import round_q4_0, stored_kind
from forerun.train.loss import Blocks, Loss
from forerun.train.network import Network
from forerun.train.plan import TrainingPlan
from forerun.train.process_group import ProcessGroup
from forerun.train.teacher import Teacher

MUON_RATE, ADAMW_MATRIX_RATE, OTHER_RATE = 2e-3, 1e-3, 5e-3
WARM_UP_STEPS, WARM_UP_SHARE = 100, 0.05  # whichever ends sooner
DECAY_SHARE = 0.7  # the rate falls to zero over this last part of the run
ROUNDED_SHARE = 0.2  # this last part of the run sees the weights as the export will round them


class Learner:
    def __init__(
        self,
        network: Network,
        teacher: Teacher,
        plan: TrainingPlan,
        counts: NDArray[np.int64],
        processes: ProcessGroup,
    ) -> None:
        """`counts` ranks the tokens by frequency."""
        self.network, self.teacher, self.plan, self._processes = (
            network.to(processes.device),
            teacher,
            plan,
            processes,
        )
        self.steps = 0
        gpu = processes.device.type == "cuda"
        if gpu:
            for layer in network.blk:
                layer.compile(dynamic=False)
        frequent = np.zeros(len(counts), np.bool_)
        frequent[np.argsort(-counts)[: plan.columns // 2]] = True
        self._loss = Loss(network, teacher, on_device(frequent, processes.device), plan.columns)

        named = dict(network.named_parameters())
        self._four_bit = [each for name, each in named.items() if stored_kind(name, each) == "Q4_0"]
        matrices = [
            named.pop(name)
            for name in list(named)
            if name.startswith(("fc", "blk")) and named[name].ndim == 2
        ]
        self._optimizers: dict[str, torch.optim.Optimizer] = {
            "other": torch.optim.AdamW(named.values(), OTHER_RATE, (0.9, 0.98), weight_decay=0.01, fused=True)
        }
        if plan.muon:
            self._optimizers["muon"] = torch.optim.Muon(
                matrices, MUON_RATE, weight_decay=0.05, adjust_lr_fn="match_rms_adamw"
            )
        else:
            self._optimizers["adamw"] = torch.optim.AdamW(
                matrices, ADAMW_MATRIX_RATE, (0.9, 0.98), fused=True
            )

    def start(self, batch: Batch) -> None:
        """Fit a new network's scales to the teacher's."""
        network, (taps, _) = self.network, self.teach(batch)
        # A conversation's first tokens carry huge activations, so only replies count.
        typical = taps[on_device(batch.replies, taps.device)].square().mean(0).sqrt()
        self._processes.average([typical])
        network.tap_scale.copy_(1 / typical.clamp(min=1e-6))
        with torch.no_grad():
            network.output_norm.weight.fill_(1 / float(self.teacher.head.float().norm(dim=1).mean()))

    def teach(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The teacher's taps and final states."""
        tokens, positions = (
            on_device(each, self._processes.device) for each in (batch.tokens, batch.positions)
        )
        return self.teacher.forward(tokens, positions, self.network.shape.taps)

    def states(self, batch: Batch, taps: Tensor, anchors: NDArray[np.int64]) -> Tensor:
        """The drafter's, for a block at each anchor."""
        inputs = (on_device(each, taps.device) for each in (batch.positions, anchors, batch.tokens[anchors]))
        with self.autocast():
            states: Tensor = self.network(taps, *inputs, self.teacher.embedding)
        return states

    def autocast(self) -> torch.autocast:
        kind = self._processes.device.type
        return torch.autocast(kind, torch.bfloat16, enabled=kind == "cuda")

    def step(self, batch: Batch, progress: float, rng: np.random.Generator) -> Tensor:
        """Learn from one batch, and return its loss. `progress` runs from 0 to 1 over the training."""
        device, parameters = self._processes.device, list(self.network.parameters())
        anchors = np.sort(np.resize(rng.permutation(batch.anchors()), self.plan.anchors))
        rows, valid = (on_device(each, device) for each in batch.blocks(anchors, self.network.shape.block))
        taps, teacher_states = self.teach(batch)
        with self._rounded(self._four_bit if progress > 1 - ROUNDED_SHARE else []):
            states = self.states(batch, taps, anchors)
            with self.autocast():
                loss = self._loss(
                    Blocks(on_device(batch.tokens, device), teacher_states, states, rows, valid)
                )
            torch.autograd.backward(loss)

        self._processes.average([each.grad for each in parameters if each.grad is not None])
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        self.steps += 1
        factor = min(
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
