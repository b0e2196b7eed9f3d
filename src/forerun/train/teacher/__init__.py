"""The target in torch, frozen: its family's own forward pass, on an implementation of `Ops` for training."""

from collections.abc import Sequence
from copy import copy
from typing import cast

import torch
from torch import Tensor

from forerun.contracts.backend import Backend
from forerun.contracts.batch import Rows
from forerun.contracts.model import Forward
from forerun.contracts.ops import Ops
from forerun.contracts.progress import Progress
from forerun.models import Architecture
from forerun.train.layers import product_dtype
from forerun.train.teacher.layouts import Cache, Layout, Packed, Stepping
from forerun.train.teacher.ops import TorchOps
from forerun.train.teacher.weights import Matrix, TorchBackend

LONGEST = 8192
"""The most tokens of one conversation that the teacher reads."""


class Teacher:
    def __init__(
        self,
        architecture: Architecture,
        device: torch.device,
        quantized: bool = False,
        progress: Progress | None = None,
    ) -> None:
        """With `quantized`, a GPU unpacks a matrix only for each product. It never unpacks experts."""
        self.config, self.device = architecture.config, device
        self.context = min(architecture.max_context, LONGEST)
        backend = TorchBackend(device)
        self._model = model = architecture.build(cast(Backend, backend), self.context)
        model.embedding.is_table = model.head.is_table = True
        backend.load(quantized, progress)
        self.embedding: Tensor = model.embedding.weight()
        self.head: Tensor = model.head.weight()[: self.config.vocab_size]
        """As a drafter borrows it: without the model's final norm, or its factor and cap on the logits."""
        if model.head_scale is not None:
            self.head = (self.head * model.head_scale[:, None]).to(self.head.dtype)

    @torch.no_grad()
    def forward(self, tokens: Tensor, positions: Tensor, taps: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The taps side by side, and the states that `logits` takes. Position 0 starts a conversation."""
        hidden, tapped = self._run(tokens, Packed(positions), Packed.caches(self.config.state), taps)
        return torch.cat([tap.to(product_dtype(self.device)) for tap in tapped], 1), hidden

    def new_cache(self, rows: int, length: int) -> list[Cache]:
        return Stepping.caches(self.config.state, rows, length, self.device)

    @torch.no_grad()
    def decode(self, tokens: Tensor, positions: Tensor, cache: Sequence[Cache]) -> Tensor:
        """Logits after one more token a row. Each row has a position of its own."""
        return self.logits(self._run(tokens, Stepping(positions), cache).hidden)

    @torch.no_grad()
    def logits(self, hidden: Tensor, ids: Tensor | None = None) -> Tensor:
        """In float32, for these tokens or for all."""
        model = copy(self._model)
        model.head, model.head_scale = Matrix.of_logits(self.head if ids is None else self.head[ids]), None
        logits: Tensor = model.logits(cast(Ops, TorchOps(Packed(hidden[:0]))), hidden)
        return logits

    def _run(
        self, tokens: Tensor, layout: Layout, caches: Sequence[Cache], taps: Sequence[int] = ()
    ) -> Forward:
        # Only ops read a row's slot, cell and pages, and these ops have the layout in their place.
        rows: Rows[Tensor | None] = Rows(tokens, layout.positions, None, None, None, None)
        return self._model.forward(cast(Ops, TorchOps(layout)), rows, caches, taps)
