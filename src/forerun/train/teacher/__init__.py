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
from forerun.contracts.state import KeyValues
from forerun.models import Architecture
from forerun.train.corpus import Openings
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
        fp8: bool = False,
    ) -> None:
        """With `quantized`, a GPU unpacks a matrix only for each product. It never unpacks experts.

        Otherwise, with `fp8`, it multiplies large matrices in that format.
        """
        self.config, self.device = architecture.config, device
        self.context = min(architecture.max_context, LONGEST)
        backend = TorchBackend(device)
        self._model = model = architecture.build(cast(Backend, backend), self.context)
        model.embedding.is_table = model.head.is_table = True
        backend.load(quantized, fp8, progress)
        self.embedding: Tensor = model.embedding.weight()
        self.head: Tensor = model.head.weight()[: self.config.vocab_size]
        """As a drafter borrows it: without the model's final norm, or its factor and cap on the logits."""
        if model.head_scale is not None:
            self.head = (self.head * model.head_scale[:, None]).to(self.head.dtype)

    def shareable(self, openings: Openings) -> Openings:
        """Of a template's openings, what conversations can share. A recurrent state cannot be shared.

        Each keeps its last token, whose logits may be drawn from.
        """
        if not all(isinstance(spec, KeyValues) for spec in self.config.state):
            return []
        return [*dict.fromkeys(each[:-1] for each in openings if 1 < len(each) < self.context)]

    @torch.no_grad()
    def forward(
        self, tokens: Tensor, positions: Tensor, taps: Sequence[int], openings: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """For a `Batch`: the taps side by side, and the states that `logits` takes."""
        hidden, tapped = self._run(
            tokens, Packed(positions, openings), Packed.caches(self.config.state), taps
        )
        return torch.cat([tap.to(product_dtype(self.device)) for tap in tapped], 1), hidden

    @torch.no_grad()
    def new_cache(self, rows: int, length: int, openings: Openings = ()) -> list[Cache]:
        """Each row has room for `length` tokens after its opening. The openings lie end to end."""
        caches = Stepping.caches(self.config.state, rows, length, self.device)
        if openings:
            numbered = [pair for each in openings for pair in enumerate(each)]
            positions, tokens = torch.tensor(numbered, device=self.device).T.contiguous()
            read = [Cache(spec) for spec in self.config.state]
            self._run(tokens, Packed(positions), read)
            for cache, each in zip(caches, read, strict=True):
                cache.shared = [store[0].contiguous() for store in each.stores]
        return caches

    @torch.no_grad()
    def decode(
        self, tokens: Tensor, positions: Tensor, cache: Sequence[Cache], openings: Tensor | None = None
    ) -> Tensor:
        """Logits after one more token a row. Each has its own position, and span of the cache's openings."""
        return self.logits(self._run(tokens, Stepping(positions, openings), cache).hidden)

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
