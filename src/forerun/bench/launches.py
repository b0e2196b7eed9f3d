"""Tries launch shapes on a GPU, one setting at a time, by timing whole steps of a model's first layers."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import median
from typing import NamedTuple

import numpy as np

from forerun.backends.gpu import tuned
from forerun.backends.gpu.backend import GpuBackend
from forerun.backends.gpu.tuning import Tuning
from forerun.bench.driving import random_tokens
from forerun.contracts.errors import BackendError
from forerun.contracts.progress import Progress
from forerun.contracts.sampling import Path, Sampling
from forerun.engine.runner import Runner, Span
from forerun.models.architecture import Architecture

ENOUGH_BYTES = 1 << 30
"""Of layers: many times a card's caches, and little of its memory."""
FEWEST_LAYERS = 4
"""So that a hybrid has both kinds."""
DEPTH, MOST_ROWS, DRAWS = 128, 128, 16
ROUNDS, STEPS = 5, 7
LEAST_GAIN = 1.01


class Trial(NamedTuple):
    setting: str
    choice: str
    speed_up: float = 1.0
    """Over the best so far: the median of the rounds."""
    chosen: bool = False
    """It won every round, and is the fastest that did."""
    fault: str = ""
    """Why it cannot be used."""


class Steps:
    """A model, compiled with one tuning."""

    def __init__(self, runner: Runner, depth: int, rows: int) -> None:
        self._runner, self._depth = runner, depth
        self._tokens = random_tokens(depth + rows, runner.vocab_size)
        slot = runner.pool.open(self._tokens[:1])
        assert slot and runner.pool.reserve(slot, len(self._tokens))
        self._slot = slot
        self.result = self._run(rows, Sampling(logprobs=0))
        """Of a first step, from an empty context."""
        slot.length = depth  # the context is not filled, which changes no time

    def _run(self, rows: int, sampling: Sampling) -> bytes:
        fed, draws = self._tokens[:rows], min(rows, DRAWS)
        path = Path(sampling, fed[: rows + 1 - draws], 1, fed[rows + 1 - draws :], draws)
        return np.array(self._runner.run([Span(self._slot, fed, path)]).logprobs[:, 0]).tobytes()

    def seconds(self, rows: int) -> float:
        times = []
        for _ in range(STEPS):
            started = time.perf_counter()
            self._run(rows, Sampling())
            times.append(time.perf_counter() - started)
        return median(times)


class FirstLayers:
    """Enough of a model to time, on the card."""

    def __init__(
        self,
        backend: GpuBackend,
        architecture: Architecture,
        depth: int = DEPTH,
        progress: Progress | None = None,
    ) -> None:
        config, self._backend, self._context = architecture.config, backend, depth + MOST_ROWS
        layers = sum(each.nbytes for name, each in architecture.weights.items() if name.startswith("blk."))
        count = max(FEWEST_LAYERS, math.ceil(ENOUGH_BYTES * config.depth / layers))
        self.config = replace(config, layers=config.layers[:count])
        self._model = replace(architecture, config=self.config).build(backend, self._context)
        backend.load(progress)

    def steps(self, tuning: Tuning, rows: int, depth: int = DEPTH) -> Steps:
        self._backend.retune(tuning)
        runner = Runner(
            self._backend, self._model, context=self._context, sequences=1, rows=rows, draws=DRAWS
        )
        return Steps(runner, depth, rows)


def _speed_ups(usual: Steps, other: Steps, counts: Sequence[int]) -> list[float]:
    """The sides take turns, so that drift hits both alike."""

    def total(steps: Steps) -> float:
        return sum(map(steps.seconds, counts))

    return [total(usual) / total(other) for _ in range(ROUNDS)]


def _trial(name: str, choice: str, usual: Steps, make: Callable[[], Steps], counts: Sequence[int]) -> Trial:
    try:
        other = make()
    except BackendError:
        return Trial(name, choice, fault="does not fit the card")
    if other.result != usual.result:
        return Trial(name, choice, fault="changes the bits")
    rounds = _speed_ups(usual, other, counts)
    return Trial(name, choice, median(rounds), min(rounds) > 1 and median(rounds) >= LEAST_GAIN)


def tune_launches(backend: GpuBackend, architecture: Architecture, progress: Progress) -> Iterator[Trial]:
    """Starts from the backend's tuning. Each setting's winner stays while the next is tried."""
    tuning, model = backend.device.tuning, FirstLayers(backend, architecture, progress=progress)
    backend.load()  # so that its kernels compile in silence
    settings = tuned.settings_of(backend.device.card)
    if not model.config.mixture:
        del settings[tuned.EXPERTS]
    for name, (counts, choices) in settings.items():
        usual = model.steps(tuning, counts[-1])
        trials: list[Trial] = []
        others = {choice: other for choice, change in choices.items() if (other := change(tuning)) != tuning}
        for choice, other in others.items():
            progress(f"Trying shapes: {name}", len(trials), len(others))
            trials.append(_trial(name, choice, usual, partial(model.steps, other, counts[-1]), counts))
        progress(f"Trying shapes: {name}", len(others), len(others))
        best = max((each for each in trials if each.chosen), key=lambda each: each.speed_up, default=None)
        tuning = others[best.choice] if best else tuning
        yield from (each._replace(chosen=each is best) for each in trials)
