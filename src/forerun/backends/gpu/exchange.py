"""A program's inputs and results, on their way between the host and the card."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from forerun.backends.common import pytree
from forerun.backends.gpu.device import Device, Start
from forerun.backends.gpu.memory import Buffer, Place, share_out, total_bytes
from forerun.backends.gpu.tensor import Length, Tensor

SMALL_BYTES = 1 << 16
"""Arrays up to this size travel whole, all in one copy. Of larger ones, only the rows in use do."""


def place_together(device: Device, buffers: Sequence[Buffer]) -> tuple[torch.Tensor, list[Buffer]]:
    """One block of the card's memory, and the buffers in it: each once, and the small ones first."""
    ordered = sorted(dict.fromkeys(buffers), key=lambda buffer: buffer.nbytes)
    share_out(card := device.zeros(total_bytes(ordered)), ordered)
    return card, ordered


class Mirror:
    """Pinned memory for a block of `place_together`, which is copied one way."""

    def __init__(self, device: Device, card: torch.Tensor, buffers: Sequence[Buffer], to_card: bool) -> None:
        host, self._to_card = device.pinned(total_bytes(buffers)), to_card
        self._twins = dict(zip(buffers, host.split([buffer.nbytes for buffer in buffers]), strict=True))
        small = total_bytes(buffer for buffer in buffers if buffer.nbytes <= SMALL_BYTES)
        self._small = [self._copy(host[:small], card[:small])] if small else []

    def _copy(self, host: torch.Tensor, card: torch.Tensor) -> Start:
        target, source = (card, host) if self._to_card else (host, card)
        return partial(target.copy_, source, non_blocking=True)

    def array(self, place: Place, shape: tuple[int, ...], stride: int = 1) -> NDArray[Any]:
        dtype = np.float32 if place.dtype == torch.float32 else np.int32
        return np.ndarray(
            shape, dtype, self._twins[place.buffer].numpy(), place.offset, (4 * stride, 4)[: len(shape)]
        )

    def rows(self, x: Tensor) -> NDArray[Any]:
        """All that it has room for."""
        return self.array(
            x.node.at, (x.length.capacity,) if x.flat else (x.length.capacity, x.width), x.node.stride
        )

    def copies(self, large: Sequence[Tensor], counts: Mapping[Length, int]) -> list[Start]:
        """Of all the small arrays, and of so many rows of the large ones."""
        copies = [*self._small]
        for x in large:
            if used := 4 * x.node.stride * counts[x.length]:
                buffer = x.node.at.buffer
                copies.append(self._copy(self._twins[buffer][:used], buffer.memory[:used]))
        return copies


def _large(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [x for x in tensors if x.node.at.buffer.nbytes > SMALL_BYTES]


class Exchange:
    """The host's side of one call. A program has two, so that two calls can be under way.

    What follows from the inputs' lengths alone is kept, since most calls have those of the one before.
    """

    def __init__(
        self, device: Device, sending: Mirror, receiving: Mirror, inputs: Sequence[Tensor], results: Any
    ) -> None:
        self.stopwatch = device.stopwatch()
        self.counts: dict[Length, int] = {}
        self.sends: list[Start] = []
        self._sending, self._receiving, self._results = sending, receiving, results
        self._inputs = [(x.length, sending.array(x.length.place, (1,)), sending.rows(x)) for x in inputs]
        self._arrays = {x: receiving.rows(x) for x in pytree.leaves(results)}
        self._large_inputs, self._large_results = _large(inputs), _large([*self._arrays])
        self._sizes: list[int] | None = None
        self._filled: list[tuple[int, NDArray[Any]]] = []
        self._returning: tuple[list[Start], Any] | None = None

    def fill(self, arrays: Sequence[NDArray[Any]]) -> None:
        """Take a call's inputs, and set `counts` and `sends`."""
        if (sizes := [*map(len, arrays)]) != self._sizes:
            self._sizes, self._returning, self._filled = None, None, []
            for number, ((length, word, array), size) in enumerate(zip(self._inputs, sizes, strict=True)):
                self.counts[length] = word[0] = size
                if size:
                    self._filled.append((number, array[:size]))
            self._sizes, self.sends = sizes, self._sending.copies(self._large_inputs, self.counts)
        for number, array in self._filled:
            array[...] = arrays[number]

    def returning(self) -> tuple[list[Start], Any]:
        """The copies of the call's results, and the arrays that they will be in."""
        if not self._returning:
            arrays = pytree.apply(lambda x: self._arrays[x][: self.counts[x.length]], self._results)
            self._returning = self._receiving.copies(self._large_results, self.counts), arrays
        return self._returning
