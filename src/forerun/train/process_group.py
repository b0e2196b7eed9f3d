"""The processes that `torchrun` started, or just this one. Every member must make the same calls."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from forerun.backends.gpu import obstacle
from forerun.contracts.errors import BackendError

Item = TypeVar("Item")


@dataclass(frozen=True)
class ProcessGroup:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """The leader alone reports and writes files."""
        return self.rank == 0

    def agree(self, number: float) -> float:
        """The leader's number. Decisions by the clock go through this, so that all take the same turn."""
        shared = torch.tensor(number, dtype=torch.float64)
        if self.size > 1:
            distributed.broadcast(shared, 0)
        return float(shared)

    def pool(self, items: list[Item]) -> list[Item]:
        """Every member's items, in the same order for all."""
        if self.size == 1:
            return items
        lists: list[Any] = [None] * self.size
        distributed.all_gather_object(lists, items)
        return [item for each in lists for item in each]

    def average(self, tensors: Sequence[Tensor]) -> None:
        if self.size == 1:
            return
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        distributed.all_reduce(flat)
        for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(total.view_as(tensor) / self.size)


@contextmanager
def join_team(device: str) -> Iterator[ProcessGroup]:
    """`device` is `auto`, `cpu` or `cuda`."""
    gpu = device == "cuda" or (device == "auto" and torch.cuda.is_available())
    index = int(os.environ.get("LOCAL_RANK", 0))
    if gpu and index >= torch.cuda.device_count():
        raise BackendError(f"training needs GPU {index}, but torch finds {torch.cuda.device_count()} GPUs")
    if gpu and (problem := obstacle("rocm" if torch.version.hip else "cuda")):
        raise BackendError(f"training cannot use the GPU: {problem}; --device cpu needs none, but is slow")
    chosen = torch.device("cuda", index) if gpu else torch.device("cpu")
    if gpu:
        torch.cuda.set_device(chosen)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield ProcessGroup(chosen)
        return
    distributed.init_process_group("cpu:gloo,cuda:nccl" if gpu else "gloo")
    try:
        yield ProcessGroup(chosen, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
