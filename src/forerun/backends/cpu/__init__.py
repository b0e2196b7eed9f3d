"""The CPU backend: Numba kernels on repacked weights, replayed by persistent threads."""

from forerun.backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
