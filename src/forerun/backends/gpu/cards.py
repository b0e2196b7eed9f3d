"""Cards by their numbers, and what the driver keeps of each."""

import inspect
from typing import Any, TypeVar, cast

import torch

from forerun.backends.gpu.backend import GpuBackend
from forerun.contracts.backend import Backend
from forerun.contracts.errors import BackendError

T = TypeVar("T")

DRIVER_BYTES, DRIVER_BYTES_A_PROCESSOR = 256 << 20, 1 << 20
"""A process's context, kernels and graphs, after `Device.shrink_stacks`. From an H200."""
STACK_BYTES_A_PROCESSOR = 2 << 20


class _OnCard:
    """Makes a card the current one during each call of an object's methods, since Triton launches there."""

    def __init__(self, inner: Any, number: int) -> None:
        self._inner, self.number = inner, number

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._inner, name)
        if not inspect.ismethod(found):
            return _OnCard(found, self.number) if name == "device" else found

        def method(*arguments: Any, **named: Any) -> Any:
            with torch.cuda.device(self.number):
                result = found(*arguments, **named)
            if name == "probes":
                return [_OnCard(probe, self.number) for probe in result]
            if name == "describe":
                return result.replace(" ", f":{self.number} ", 1)
            return _OnCard(result, self.number) if name == "compile" else result

        return method

    def __call__(self, *arguments: Any) -> Any:
        with torch.cuda.device(self.number):
            return self._inner(*arguments)


def numbered_card(number: int, **options: Any) -> Backend:
    if number >= (count := torch.cuda.device_count()):
        raise BackendError(f"--devices names card {number}, but the cards here are numbered 0 to {count - 1}")
    with torch.cuda.device(number):
        return cast(Backend, _OnCard(GpuBackend(**options), number))


def beside(card: Backend, helper: T) -> T:
    """`helper`, whose methods also work on that card."""
    return cast(T, _OnCard(helper, card.number)) if isinstance(card, _OnCard) else helper


def driver_bytes(card: Backend, shrunk: bool) -> int:
    """`shrunk` is what `Device.shrink_stacks` returned."""
    each = DRIVER_BYTES_A_PROCESSOR + (0 if shrunk else STACK_BYTES_A_PROCESSOR)
    return DRIVER_BYTES + each * cast(GpuBackend, card).device.card.processors
