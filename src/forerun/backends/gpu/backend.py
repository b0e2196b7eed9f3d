"""`Backend` for NVIDIA and AMD GPUs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from forerun.backends.gpu import storage, weights
from forerun.backends.gpu.attention import attention_bytes
from forerun.backends.gpu.device import Device, Launch, current_card
from forerun.backends.gpu.kernels.probe import read_through
from forerun.backends.gpu.memory import total_bytes
from forerun.backends.gpu.program import RecordedProgram
from forerun.backends.gpu.tensor import Tensor
from forerun.backends.gpu.tuning import Tuning
from forerun.contracts.backend import Capabilities, StepSize
from forerun.contracts.kv_types import F16, KeyValueTypes
from forerun.contracts.ops import Ops
from forerun.contracts.profile import Watch
from forerun.contracts.progress import Progress
from forerun.contracts.state import NO_RECURRENCE, Recurrence, State, StateSpec, stored_as
from forerun.weights.quant import BASIC_TYPES
from forerun.weights.stored import StoredTensor

LEAST_ON_HOST = 1 << 28

_EXTRA_TYPES = "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S TQ1_0 TQ2_0 MXFP4 NVFP4 Q1_0 Q2_0".split()  # noqa: SIM905


class GpuBackend:
    capabilities = Capabilities(
        weight_types=frozenset([*BASIC_TYPES, *_EXTRA_TYPES]),
        own_memory=True,
        asynchronous=True,
        trees=True,
        loop=True,
    )

    def __init__(self, device: Device | None = None, kv_types: KeyValueTypes = F16) -> None:
        self.device = device or Device(current_card())
        self.name = "cuda" if self.device.card.arch.startswith("sm_") else "rocm"
        self.capabilities = replace(self.capabilities, untested=self.device.untested())
        self._matrices: list[weights.PackedMatrix] = []
        self._loaded, self._kv_types = 0, kv_types
        self._progress: Progress | None = None

    def describe(self) -> str:
        return f"{self.name} ({self.device.card.name})"

    def retune(self, tuning: Tuning) -> None:
        """For the steps that are compiled from now on."""
        self.device = type(self.device)(self.device.card, tuning)

    def matrix(self, *parts: StoredTensor) -> weights.PackedMatrix:
        self._matrices.append(weights.PackedMatrix(parts, gained=True))
        return self._matrices[-1]

    def table(self, tensor: StoredTensor) -> weights.PackedMatrix:
        """A step reads just a row for each token, so a large one stays on the host."""
        self._matrices.append(matrix := weights.PackedMatrix([tensor]))
        matrix.on_host = tensor.nbytes >= LEAST_ON_HOST and not self.device.card.integrated
        return matrix

    def bank(self, gate: StoredTensor, up: StoredTensor, down: StoredTensor) -> weights.PackedBank:
        bank = weights.PackedBank(
            *(weights.PackedMatrix(parts, gate.shape[0], gained=True) for parts in ((gate, up), (down,)))
        )
        self._matrices += bank
        return bank

    def buffer(self, rows: int, width: int) -> Tensor:
        return self.constant(np.zeros((rows, width), np.float32))

    def constant(self, values: NDArray[np.float32] | NDArray[np.int32]) -> Tensor:
        vector = values.ndim == 1 and values.dtype == np.float32
        tensor = Tensor.like(values[None] if vector else values)
        tensor.node.at.buffer.memory = self.device.upload(
            np.array(values, order="C").reshape(-1).view(np.uint8)
        )
        if vector:
            return replace(tensor, node=tensor.node._replace(stride=0))  # the same row for every row
        return replace(tensor, bound=int(values.max()) + 1) if values.dtype == np.int32 else tensor

    def weight_bytes(self) -> int:
        return sum(total_bytes(matrix.buffers) for matrix in self._matrices if not matrix.on_host)

    def page_bytes(self, spec: StateSpec) -> int:
        return storage.Storage.page_bytes(stored_as(spec, self._kv_types))

    def recurrent_bytes(self, spec: StateSpec, recurrence: Recurrence) -> int:
        return storage.Storage.recurrent_bytes(spec, recurrence)

    def available_bytes(self) -> int:
        return self.device.available()

    def scratch_bytes(self, step: StepSize) -> int:
        rows, draws, vocabulary, queries, experts = step
        card, tuning = self.device.card, self.device.tuning

        def product(matrix: weights.PackedMatrix) -> int:
            used = min(matrix.copies, experts)
            sizes = card, used * matrix.outputs, matrix.blocks
            segment = (
                tuning.filling_segment(*sizes) if matrix.copies > 1 else tuning.segment(*sizes, matrix.bits)
            )
            segments = -(-matrix.blocks // segment)
            count = draws if vocabulary in (part.rows for part in matrix.parts) else rows * used
            return 4 * count * (segments * matrix.outputs + matrix.columns)

        attention, sampler = attention_bytes(rows, queries, tuning.splits), 12 * draws * vocabulary
        return sum(sorted(map(product, self._matrices))[-2:]) + max(attention, sampler)

    def load(self, progress: Progress | None = None) -> None:
        """`progress` also hears of the kernels that steps compile, up to the next call."""
        weights.load(self._matrices[self._loaded :], self.device, progress)
        torch.cuda.empty_cache()  # of the pieces that were uploaded
        self._loaded, self._progress = len(self._matrices), progress

    def state(self, spec: StateSpec, pages: int, recurrence: Recurrence = NO_RECURRENCE) -> State:
        return storage.Storage(self.device, stored_as(spec, self._kv_types), pages, recurrence)

    def compile(self, step: Callable[[Ops, Any], Any], largest: Any) -> RecordedProgram:
        return RecordedProgram(step, largest, self.device, self._progress)

    def profile(self, watch: Watch | None) -> None:
        self.device.watch = watch

    def probes(self, nbytes: int) -> Sequence[Callable[[], object]]:
        words = self.device.zeros(nbytes).view(torch.int32).random_()
        sums = self.device.zeros(nbytes // 1024).view(torch.int32)

        def read(size: int, warps: int) -> None:
            Launch(read_through, (len(words) // size,), (words, sums, size), {"num_warps": warps})()
            self.device.wait()

        return [partial(read, 4096, 4), partial(read, 16384, 8)]

    def close(self) -> None:
        """There are no threads to stop. Memory returns to the card once nothing refers to it."""
