"""Where a step's time goes, op by op, as the card's own trace of a replayed graph has it."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from forerun.contracts.backend import Backend
from forerun.contracts.profile import OpCost, Timing
from tools.gpu_figures.record import Figure

REPLAYS = 5
PRINTED = 22
"""Ops. The figure's data has them all, each launch, and the last replay's trace."""


class Kernel(NamedTuple):
    """In microseconds."""

    start: float
    duration: float
    name: str


def traced(step: Callable[[], object], count: int) -> list[Kernel]:
    from torch.profiler import ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(count):
            step()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(str(path := Path(folder, "trace.json")))
        events = json.loads(path.read_text(errors="replace"))["traceEvents"]
    return sorted(Kernel(e["ts"], e["dur"], e["name"]) for e in events if e.get("cat") == "kernel")


def added_micros(kernels: Sequence[Kernel], launches: int, replays: int) -> np.ndarray:
    """For each launch, the median of how much later it ends than those before it, over the last replays.

    A kernel may start early and wait, so its own duration counts some time twice. These add up to the step.
    """
    last = kernels[-launches * replays :]
    if len(last) < launches * replays or any(
        a.name != b.name for a, b in zip(last, last[launches:], strict=False)
    ):
        raise ValueError(f"its {len(kernels)} kernels are not replays of {launches} launches")
    starts, durations = np.array([kernel[:2] for kernel in last]).T.reshape(2, replays, launches)
    ends = np.maximum.accumulate(starts + durations, axis=1)
    return np.median(np.diff(ends, axis=1, prepend=starts[:, :1]), axis=0)


def _alone(backend: Backend, step: Callable[[], object]) -> Sequence[OpCost]:
    timings: list[Timing] = []
    backend.profile(timings.append)
    try:
        for _ in range(2):
            step()
    finally:
        backend.profile(None)
    return timings[-1].ops


def by_op(name: str, backend: Backend, step: Callable[[], object]) -> Figure:
    """Without a trace that fits, the times are the backend's own, of each launch alone."""
    costs, method, kernels = _alone(backend, step), "by the backend's own clocks", []
    micros = [1e6 * cost.seconds for cost in costs]
    if backend.name in ("cuda", "rocm"):
        try:
            kernels = traced(step, REPLAYS + 2)
            micros, method = added_micros(kernels, len(costs), REPLAYS).tolist(), "traced in the graph"
        except (ValueError, RuntimeError, OSError, AssertionError) as error:
            method += f", as the trace failed: {error}"
    ops: dict[str, Any] = defaultdict(lambda: np.zeros(4))
    for cost, added in zip(costs, micros, strict=True):
        ops[cost.op] += 1, added, 1e6 * cost.seconds, cost.nbytes
    ranked = sorted(ops.items(), key=lambda pair: -pair[1][1])
    rest = [(f"{len(ranked) - PRINTED} more", sum(sums for _, sums in ranked[PRINTED:]))] * (
        len(ranked) > PRINTED
    )
    lines = [f" in {len(costs)} launches, {method}", "count     us   each  alone      MB  GB/s"]
    for op, (count, total, alone, nbytes) in ranked[:PRINTED] + rest:
        times = f"{count:5.0f} {total:6.0f} {total / count:6.1f} {alone / count:6.1f}"
        lines.append(f"{times} {nbytes / 1e6:7.1f} {nbytes / max(total, 1e-3) / 1e3:5.0f} {op[:60]}")
    data = {
        "trace": kernels[len(kernels) - len(kernels) // (REPLAYS + 2) :],
        "ops": [
            {"op": op} | dict(zip(("count", "us", "alone_us", "bytes"), sums.tolist(), strict=True))
            for op, sums in ranked
        ],
        "launches": [
            [cost.op, round(added, 2), int(cost.nbytes)] for cost, added in zip(costs, micros, strict=True)
        ],
    }
    return Figure(name, sum(micros) / 1000, "ms", "\n".join(lines), data=data)
