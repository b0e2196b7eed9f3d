"""What the backends share that compute in the host's memory, while the host waits."""

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Any

from forerun.contracts.backend import Capabilities, StepSize
from forerun.contracts.batch import Matrix
from forerun.util import memory
from forerun.weights.quant import TYPES
from forerun.weights.stored import StoredTensor


class BlockingProgram:
    """A `Program` whose work is done by the time that `start` returns."""

    def __init__(self, run: Callable[[Any], Any]) -> None:
        self._run, self.seconds = run, 0.0
        self._started: deque[tuple[Any, float]] = deque()

    def __call__(self, inputs: Any) -> Any:
        return self._run(inputs)

    def start(self, inputs: Any, times: int = 1) -> None:
        started = time.perf_counter()
        results = [self._run(inputs) for _ in range(times)]
        self._started.append((results[-1], time.perf_counter() - started))

    def finish(self) -> Any:
        results, self.seconds = self._started.popleft()
        return results


class HostBackend(ABC):
    capabilities = Capabilities(weight_types=frozenset(TYPES))

    @abstractmethod
    def matrix(self, *parts: StoredTensor) -> Matrix: ...

    def table(self, tensor: StoredTensor) -> Matrix:
        return self.matrix(tensor)

    def available_bytes(self) -> int:
        return memory.available_memory()

    def scratch_bytes(self, step: StepSize) -> int:
        """The logits, and as much again for the sampler; and a few rows of attention's width an expert."""
        return 8 * step.draws * step.vocabulary + 16 * step.rows * step.experts * step.queries
