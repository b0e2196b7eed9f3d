"""What the backends share that compute in the host's memory, while the host waits."""

from abc import ABC, abstractmethod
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
        self._run = run

    def __call__(self, inputs: Any) -> Any:
        return self._run(inputs)

    def start(self, inputs: Any) -> None:
        self._results = self._run(inputs)

    def finish(self) -> Any:
        return self._results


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
