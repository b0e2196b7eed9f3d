"""The card: its memory, and compiling, capturing and replaying launches."""

import ctypes
import os
import re
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import triton
from numpy.typing import NDArray

from forerun.backends.gpu.kernels.jobs import run_jobs
from forerun.backends.gpu.tuned import saved_tuning
from forerun.backends.gpu.tuning import Card, Tuning, tuning_for
from forerun.contracts.errors import BackendError, CapacityError
from forerun.contracts.profile import Watch
from forerun.contracts.progress import Progress
from forerun.util.memory import available_memory, format_bytes

THREADS = min(os.cpu_count() or 1, 16)
TESTED_CARDS, TESTED_TRITON = re.compile(r"\bH[12]00\b"), "3.6."
COMPILER_FRAMES = 5000
"""Triton takes about 100 of Python's frames for each level of an expression, and Gemma 4 has one of 10."""

_STACK_LIMIT, _LEAST_STACK = 0, 16

_CAPTURING = threading.Lock()
"""While one thread captures a graph, no other may wait for the whole card."""

Start = Callable[[], object]
"""Puts work on the card's queue."""


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    """The kernel's constants, and Triton's own options."""

    @property
    def variant(self) -> Hashable:
        """Equal for the launches of one call that differ only in their grids."""
        return id(self.arguments), *self.options.values()

    def compile(self) -> Any:
        sys.setrecursionlimit(max(sys.getrecursionlimit(), COMPILER_FRAMES))
        return self.kernel.warmup(*self.arguments, grid=self.grid, **self.options)

    def bound(self, compiled: Any) -> Start:
        constants = [self.options[name] for name in self.kernel.arg_names[len(self.arguments) :]]
        return partial(compiled[(*self.grid, 1, 1)[:3]], *self.arguments, *constants)

    def __call__(self) -> None:
        self.kernel[self.grid](*self.arguments, **self.options)


def _compile_all(
    launches: Sequence[Launch], pool: Executor, progress: Progress | None
) -> dict[Hashable, Any]:
    """The kernel of each variant."""
    with triton.AsyncCompileMode(pool):
        variants = {launch.variant: launch for launch in launches}
        promised = {variant: launch.compile() for variant, launch in variants.items()}
        kernels = dict.fromkeys(promised.values())
        for done, kernel in enumerate(kernels, 1):
            kernels[kernel] = kernel.result() if hasattr(kernel, "result") else kernel
            if progress:
                progress("Compiling kernels", done, len(kernels))
    return {variant: kernels[kernel] for variant, kernel in promised.items()}


def cuda_driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


@cache
def _shrink_stacks(card: int) -> bool:
    """The driver still adds what a kernel needs."""
    with _CAPTURING:
        torch.cuda.synchronize(card)  # which also makes its context current
        return not cuda_driver().cuCtxSetLimit(_STACK_LIMIT, ctypes.c_size_t(_LEAST_STACK))


def current_card() -> Card:
    index = torch.cuda.current_device()
    card, driver = torch.cuda.get_device_properties(index), triton.runtime.driver.active
    target = driver.get_current_target()
    arch = f"sm_{target.arch}" if target.backend == "cuda" else target.arch
    return Card(
        card.name,
        arch,
        card.multi_processor_count,
        driver.utils.get_device_properties(index)["max_shared_mem"],
        bool(card.is_integrated),
    )


class _Running(NamedTuple):
    card: Card

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # The driver's own refusal is no OutOfMemoryError, but both have these words.
        if isinstance(error, RuntimeError) and "out of memory" in str(error):
            raise CapacityError(
                f"{self.card.name} ran out of memory in a step; close other programs on it, or lower --ctx"
            ) from error


class Stopwatch:
    """Times the work that is queued between its start and its stop."""

    def __init__(self) -> None:
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]

    def start(self) -> None:
        self._stream = torch.cuda.current_stream()
        self._events[0].record(self._stream)

    def stop(self) -> None:
        self._events[1].record(self._stream)

    def wait(self) -> float:
        """For that work, and not for any that was queued later. Returns its seconds."""
        self._events[1].synchronize()
        return float(self._events[0].elapsed_time(self._events[1])) / 1000


class Device:
    where = torch.device("cuda")

    def __init__(self, card: Card, tuning: Tuning | None = None) -> None:
        self.card, self.tuning = card, tuning or saved_tuning(card)
        self.watch: Watch | None = None
        self._scratch: weakref.ref[torch.Tensor] | None = None
        self.options: dict[str, Any] = {"enable_fp_fusion": False, "CHAINED": self.tuning.chained}
        """What every launch of a step is given."""
        if self.tuning.chained:
            self.options["launch_pdl"] = True
        if card.arch.startswith("gfx"):
            self.options["matrix_instr_nonkdim"] = 16  # or the order of a sum would vary with the rows

    def options_for(self, kernel: Any, own: dict[str, Any]) -> dict[str, Any]:
        """All that a launch is given."""
        roomy = kernel is run_jobs and self.tuning.job_registers and own["num_warps"] <= 8
        return self.options | ({"maxnreg": self.tuning.job_registers} if roomy else {}) | own

    def untested(self) -> str | None:
        """As `Capabilities.untested`."""
        card, usual = self.card, self.tuning == tuning_for(self.card)
        if usual and TESTED_CARDS.search(card.name) and triton.__version__.startswith(TESTED_TRITON):
            return None
        runtime = torch.version.cuda or torch.version.hip
        return f"{card.name} with Triton {triton.__version__}\n{torch.__version__} {runtime} {self.tuning}"

    def available(self) -> int:
        """Bytes. A card that shares the host's memory counts the file cache as taken, so ask the host."""
        if self.card.integrated:
            return available_memory()
        return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()

    def shrink_stacks(self) -> bool:
        """NVIDIA's driver keeps 1 KiB for each of the card's threads. Returns whether it gave that up."""
        on_nvidia = bool(torch.version.cuda) and self.where.type == "cuda"
        return on_nvidia and _shrink_stacks(torch.cuda.current_device())

    @contextmanager
    def _room_for(self, nbytes: int) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise CapacityError(
                f"{self.card.name} has {format_bytes(self.available())} of memory free, but "
                f"{format_bytes(nbytes)} more is needed; close other programs on it, or lower --ctx"
            ) from None

    def running(self) -> "_Running":
        """Around a step's calls to the driver, which may need memory of its own."""
        return _Running(self.card)

    def zeros(self, nbytes: int) -> torch.Tensor:
        with self._room_for(nbytes):
            return torch.zeros(nbytes, dtype=torch.uint8, device=self.where)

    def scratch(self, nbytes: int) -> torch.Tensor:
        """At least so many bytes for a step's temporaries. Steps run in turn, so they share the largest."""
        memory = self._scratch() if self._scratch else None
        if memory is None or len(memory) < nbytes:
            self._scratch = weakref.ref(memory := self.zeros(nbytes))
        return memory

    def upload(self, values: NDArray[Any]) -> torch.Tensor:
        with self._room_for(values.nbytes):
            return torch.from_numpy(values).to(self.where, copy=True)

    def pinned(self, nbytes: int) -> torch.Tensor:
        """Host memory that the card copies from and to on its own."""
        if nbytes > (free := available_memory()):
            raise CapacityError(
                f"the host has {format_bytes(free)} of memory free, but {self.card.name} needs "
                f"{format_bytes(nbytes)} of it; close other programs"
            )
        return torch.zeros(nbytes, dtype=torch.uint8, pin_memory=True)

    def prepare(self, launches: Sequence[Launch], progress: Progress | None = None) -> list[Start]:
        """Compile side by side whatever Triton's cache lacks, and load it."""
        with ThreadPoolExecutor(THREADS) as pool:
            # If a kernel fails to compile, Triton leaves its mode on in that context, and refuses all others.
            compiled = copy_context().run(_compile_all, launches, pool, progress)
            # These only fill the cache. Launchers share a module name, so threads that load them mix them up.
            build = triton.runtime.driver.active.launcher_cls
            list(pool.map(lambda each: each.module or build(each.src, each.metadata), {*compiled.values()}))
        try:
            return [launch.bound(compiled[launch.variant]) for launch in launches]
        except triton.OutOfResources as error:
            raise BackendError(f"this model's kernels do not fit {self.card.name}: {error}") from error

    def capture(self, starts: Sequence[Start]) -> Start:
        """One graph of them all."""
        graph = torch.cuda.CUDAGraph()
        with _CAPTURING, torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin(capture_error_mode="relaxed")  # garbage collection may free memory
            try:
                for start in starts:
                    start()
            finally:
                graph.capture_end()
        return graph.replay

    def warm(self, graphs: Iterable[Start]) -> None:
        """A graph's first replay uploads it, which would pass for the cost of its rows."""
        with self.running():
            for graph in graphs:
                graph()
            self.wait()

    def capture_timed(self, starts: Sequence[Start]) -> Callable[[], list[float]]:
        """A graph that tells each one's seconds. The clocks between them keep them from overlapping."""
        clocks = [torch.cuda.Event(enable_timing=True, external=True) for _ in range(len(starts) + 1)]
        sequence = [
            each for clock, start in zip(clocks, starts, strict=False) for each in (clock.record, start)
        ]
        replay = self.capture([*sequence, clocks[-1].record])

        def seconds() -> list[float]:
            replay()
            self.wait()
            return [before.elapsed_time(after) / 1000 for before, after in pairwise(clocks)]

        return seconds

    def stopwatch(self) -> Stopwatch:
        return Stopwatch()

    def wait(self) -> None:
        torch.cuda.current_stream().synchronize()
