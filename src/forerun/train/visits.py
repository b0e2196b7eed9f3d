"""Where the blocks of each step start, among a lesson's replies."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun.train.student import Lesson


class Visits:
    """In decoding, a block starts where the one before it ended, mostly at a token that the drafter missed.

    So each visit starts its blocks where those of the last visit ended, and the rest where none has started.
    """

    def __init__(self, lesson: Lesson, rng: np.random.Generator) -> None:
        self.lesson, self._rng, self._rows = lesson, rng, lesson.batch.anchors()
        self._uses = np.zeros(len(self._rows))
        self._anchors = self._rows[:0]
        self._accepted: Tensor | None = None
        self._copied = torch.cuda.Event() if lesson.tokens.is_cuda else None

    def next_anchors(self, count: int) -> NDArray[np.int64]:
        ranks = self._uses + self._rng.random(len(self._rows))
        if self._accepted is not None:
            if self._copied:
                self._copied.synchronize()
            ranks[np.isin(self._rows, self._anchors + self._accepted.numpy() + 1)] -= 2
        chosen = np.resize(np.argsort(ranks), count)
        self._uses[chosen] += 1
        self._anchors = np.sort(self._rows[chosen])
        return self._anchors

    def follow(self, accepted: Tensor) -> None:
        """Note how many drafts passed at each of the last anchors, without waiting for a GPU."""
        self._accepted = accepted.to("cpu", non_blocking=True)
        if self._copied:
            self._copied.record()
