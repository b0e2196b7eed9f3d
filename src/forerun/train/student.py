"""A network, with all else that it needs to draft."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun.drafters.tensors import HEAD, TABLE
from forerun.train.corpus import Batch, on_device
from forerun.train.network import Network
from forerun.train.teacher import Teacher

NO_TABLES: Mapping[str, Tensor] = MappingProxyType({})


class Lesson(NamedTuple):
    """A batch that the teacher has read."""

    batch: Batch
    tokens: Tensor
    positions: Tensor
    openings: Tensor | None
    taps: Tensor
    teacher_states: Tensor


class Student:
    def __init__(self, network: Network, teacher: Teacher, tables: Mapping[str, Tensor] = NO_TABLES) -> None:
        """`tables` has its embedding and its head, if it does not borrow the teacher's. They never learn."""
        self.network, self.teacher, self.device = network.to(teacher.device), teacher, teacher.device
        self.embedding, self.head = (
            tables[name].to(borrowed) if name in tables else borrowed
            for name, borrowed in ((TABLE, teacher.embedding), (HEAD, teacher.head))
        )

    def teach(self, batch: Batch) -> Lesson:
        tokens, positions = (on_device(each, self.device) for each in (batch.tokens, batch.positions))
        openings = None if batch.openings is None else on_device(batch.openings, self.device)
        read = self.teacher.forward(tokens, positions, self.network.shape.taps, openings)
        return Lesson(batch, tokens, positions, openings, *read)

    def states(self, lesson: Lesson, anchors: NDArray[np.int64]) -> Tensor:
        """For a block at each anchor."""
        rows = on_device(anchors, self.device)
        with self.autocast():
            states: Tensor = self.network(
                lesson.taps, lesson.positions, rows, lesson.tokens[rows], self.embedding, lesson.openings
            )
        return states

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.device.type == "cuda")
