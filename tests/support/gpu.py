"""The GPU backend without a GPU: run by Triton's interpreter, or only compiled for a card.

Triton fixes which of the two it does when it is imported, so one process cannot do both.
"""

from timeit import default_timer, timeit

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter

from forerun.backends.gpu.backend import GpuBackend
from forerun.backends.gpu.device import Device
from forerun.backends.gpu.tuning import Card, tuning_for

CARDS = {
    card.arch: card
    for card in (
        Card("A100", "sm_80", 108, 163 << 10),
        Card("RTX 3090", "sm_86", 82, 99 << 10),
        Card("RTX 4090", "sm_89", 128, 99 << 10),
        Card("H100", "sm_90", 132, 227 << 10),
        Card("RTX 5090", "sm_120", 170, 99 << 10),
        Card("GB10", "sm_121", 48, 99 << 10),
        Card("MI300X", "gfx942", 304, 64 << 10),
    )
}


class HostStopwatch:
    def start(self):
        self.seconds = -default_timer()

    def stop(self):
        self.seconds += default_timer()

    def wait(self):
        return self.seconds


class HostDevice(Device):
    where = torch.device("cpu")
    free = 1 << 33
    stopwatch = HostStopwatch

    def untested(self):
        return None

    def available(self):
        return self.free

    def pinned(self, nbytes):
        return self.zeros(nbytes)

    def prepare(self, launches, progress=None):
        return [*map(np.errstate(all="ignore"), (launch.__call__ for launch in launches))]

    def capture(self, starts):
        return lambda: [start() for start in starts]

    def warm(self, graphs):
        pass

    def capture_timed(self, starts):
        return lambda: [timeit(start, number=1) for start in starts]

    def wait(self):
        pass


def _dot(builder, a, b, sums, *_):
    """As a tensor core does it: 16 terms at a time. F64 keeps BLAS's own order out of the result."""
    left, right, total = a.data.astype(np.float64), b.data.astype(np.float64), sums.data
    for start in range(0, len(right), 16):
        total = (total + left[:, start : start + 16] @ right[start : start + 16]).astype(total.dtype)
    return interpreter.TensorHandle(total, sums.dtype.scalar)


def _fma(builder, x, y, z):
    """With one rounding that counts."""
    return interpreter.TensorHandle(
        (np.float64(x.data) * y.data + z.data).astype(z.data.dtype), z.dtype.scalar
    )


def _mend_interpreter():
    """It patches all of Triton anew for each inner call, and indexes in a way that NumPy 2.4 refuses."""
    patch_tensor = interpreter._patch_lang_tensor

    def patched(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    if interpreter.InterpreterBuilder.create_dot is not _dot:
        interpreter.InterpreterBuilder.create_dot = _dot
        interpreter.InterpreterBuilder.create_fma = _fma
        triton.language.constexpr.__rmod__ = lambda self, other: other % self.value  # loops count in ints
        interpreter._patch_lang_tensor = patched
        interpreter.InterpretedFunction.__call__ = lambda self, *args, **kwargs: self.rewrite()(
            *args, **kwargs
        )
        interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
        patch_lang, core = interpreter._patch_lang, triton.language.standard.cdiv.fn

        def both(function):
            scope = patch_lang(function)
            scope._changes += patch_lang(core)._changes
            return scope

        interpreter._patch_lang = both


def interpreted_backend(**options):
    """With an H100's tilings, but few splits: each is one more program to interpret."""
    assert triton.knobs.runtime.interpret, "TRITON_INTERPRET must be set before Triton is imported"
    _mend_interpreter()
    card = CARDS["sm_90"]._replace(name="Triton's interpreter", processors=2)
    return GpuBackend(
        HostDevice(card, tuning_for(card)._replace(ptx=False, chained=False, splits=2)), **options
    )


class _Driver:
    """As much of one as compiling asks for."""

    def __init__(self, arch):
        self._target = (
            GPUTarget("cuda", int(arch[3:]), 32) if arch.startswith("sm_") else GPUTarget("hip", arch, 64)
        )

    def get_current_device(self):
        return self._target.arch

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return self._target


class OfflineDevice(HostDevice):
    """Its memory is never touched, so a model of any size can be recorded. No weights are loaded."""

    def __init__(self, arch, tuning=None):
        super().__init__(CARDS[arch], tuning)
        self._driver = _Driver(arch)

    def zeros(self, nbytes):
        return torch.from_numpy(np.zeros(nbytes + 256, np.uint8))[:nbytes]

    def compile(self, launch):
        triton.runtime.driver.set_active(self._driver)
        return launch.compile()
