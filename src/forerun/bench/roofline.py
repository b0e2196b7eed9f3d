"""The floor that the memory's bandwidth puts under a step, and how near a step comes to it."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from forerun.bench.driving import PLAIN, prefill, random_tokens
from forerun.bench.traffic import Traffic
from forerun.contracts.backend import Backend
from forerun.contracts.errors import CapacityError
from forerun.contracts.progress import Progress
from forerun.contracts.sampling import Sampling
from forerun.loading.plan import Loaded
from forerun.util import memory

LEAST_PROBE = 1 << 30
CACHES_A_PROBE = 16
"""A probe is this many times the caches, so that they can flatter it by a few percent at most."""

CARD_PROBE = 4 << 30
"""A card reads this in a millisecond or more, beside which starting it and waiting for it count little."""

CACHES_A_MODEL = 4
"""A step that reads less than this many times the caches may find enough in them to beat the floor."""

STEPS_A_ROUND = 8
NEAR_THE_FLOOR = 0.75
LARGE_SHARE = 0.33


class Readings(NamedTuple):
    bandwidths: list[float]
    """Each round's fastest probe, in bytes a second."""
    steps: list[float]
    """Seconds."""


class Roofline(NamedTuple):
    traffic: Traffic
    bandwidth: float
    """The best of all readings, since a floor must hold at the machine's best moment."""
    step: float | None
    """The median, in seconds."""

    @classmethod
    def of(cls, traffic: Traffic, readings: Readings) -> "Roofline":
        return cls(traffic, max(readings.bandwidths), statistics.median(readings.steps or [0]) or None)

    @property
    def floor(self) -> float:
        return self.traffic.total / self.bandwidth

    @property
    def share(self) -> float | None:
        return self.step and self.floor / self.step

    def lever(self, cache: int = 0) -> str:
        """What would make it faster, in a sentence. `cache` is the size of the device's caches, if known."""
        share, context = self.share, self.traffic.key_values / self.traffic.total
        if self.traffic.total < CACHES_A_MODEL * cache or (share and share > 1):
            return "Much of this model may stay in the caches, so the memory's bandwidth is not its limit."
        fewer = (
            f"a shorter context (K/V is {context:.0%} of them)"
            if context > LARGE_SHARE
            else "smaller weights"
        )
        past = f"more tokens from each read, by speculation, or fewer bytes, by {fewer}"
        if not share:
            return f"Plain decoding cannot pass {1 / self.floor:,.1f} t/s; beyond that it takes {past}."
        if share >= NEAR_THE_FLOOR:
            return f"Better kernels could add {1 / share - 1:.0%} at most; the lever left is {past}."
        return (
            f"Bandwidth is not the limit yet: kernels and overheads leave up to {1 / share:.1f}x to gain, "
            "and `forerun run --profile` shows where."
        )


def probe_bytes(asked_mb: int | None, cache: int, backend: Backend | None = None) -> int:
    """A card's probe shrinks to fit what the model has left of its memory."""
    if backend and backend.capabilities.own_memory:
        available = backend.available_bytes()
        usual = max(LEAST_PROBE // 4, min(CARD_PROBE, 3 * available // 4 >> 20 << 20))
    else:
        available = memory.available_memory()
        usual = max(LEAST_PROBE, -(-CACHES_A_PROBE * cache >> 20) << 20)
    size = asked_mb << 20 if asked_mb else usual
    if size > available:
        raise CapacityError(
            f"the probe needs {memory.format_bytes(size)}, but {memory.format_bytes(available)} of memory "
            "is available; lower --probe-mb"
        )
    return size


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def read_bandwidth(
    backend: Backend, nbytes: int, rounds: int, progress: Progress, steps: Sequence[Callable[[], object]] = ()
) -> Readings:
    """Probes and steps take turns, because a shared machine's bandwidth drifts within seconds."""
    probes, readings = backend.probes(nbytes), Readings([], [])
    for probe in probes:
        probe()  # a GPU compiles it now
    for done in range(rounds):
        progress("Measuring", done, rounds)
        readings.bandwidths.append(nbytes / min(map(_seconds, probes)))
        readings.steps.extend(map(_seconds, steps))
    progress("Measuring", rounds, rounds)
    return readings


def context_needed(depth: int, rounds: int) -> int:
    return depth + rounds * STEPS_A_ROUND + 2


def measure(loaded: Loaded, depth: int, nbytes: int, rounds: int, progress: Progress) -> Readings:
    """Whole steps of plain, greedy decoding, from `depth` tokens on."""
    backend, engine = loaded
    prompt = random_tokens(depth, engine.runner.vocab_size)
    request = engine.submit(prompt, Sampling(), context_needed(depth, rounds) - depth, policy=PLAIN)
    prefill(engine, request, "Filling the context", progress)
    readings = read_bandwidth(backend, nbytes, rounds, progress, [engine.step] * STEPS_A_ROUND)
    engine.cancel(request)
    return readings
