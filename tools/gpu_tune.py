"""Try the settings of backends/gpu/tuning.py that `forerun bench tune` leaves alone, as they change the bits.

    python -m tools.gpu_tune LARGE.gguf

It times whole steps of the model's first layers, changes one thing at a time, and prints the best as an entry
for that file. Run `make test-gpu` with the new entry.
"""

import argparse
from contextlib import suppress
from math import inf

from forerun.backends.gpu.backend import GpuBackend
from forerun.backends.gpu.tuning import Tuning
from forerun.bench.launches import DEPTH, FirstLayers
from forerun.contracts.errors import BackendError
from forerun.models import read_architecture
from forerun.weights.source import open_checkpoint

DEEP = 32768
ROWS = 1, 16
PRODUCTS = [{"programs": programs} for programs in (2, 3, 4, 6)]
EXPERTS = [{"expert_programs": programs} for programs in (3, 6, 12)]
ATTENTION = [
    {"cells": cells, "attention_stages": stages, "splits": splits}
    for cells, stages, splits in ((64, 3, 32), (32, 3, 32), (32, 3, 64))
]


def milliseconds(model: FirstLayers, tuning: Tuning, changes: dict[str, int], depth: int) -> float:
    """Of a step of each size. Infinite if the kernels do not fit."""
    times = [inf]
    with suppress(BackendError):
        steps = model.steps(tuning._replace(**changes), max(ROWS), depth)
        times = [1000 * steps.seconds(rows) for rows in ROWS]
    print(changes, *(f"{each:.3f}" for each in times), sep="  ", flush=True)
    return sum(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    architecture, backend = read_architecture(open_checkpoint(parser.parse_args().model)), GpuBackend()
    model, tuning = FirstLayers(backend, architecture, DEEP), backend.device.tuning
    print(backend.describe(), f"milliseconds for {ROWS} rows")
    for tried, depth in (PRODUCTS, DEPTH), (EXPERTS * bool(model.config.mixture), DEPTH), (ATTENTION, DEEP):
        times = [milliseconds(model, tuning, changes, depth) for changes in tried]
        tuning = tuning._replace(**tried[times.index(min(times))]) if tried else tuning
    print(tuning)


if __name__ == "__main__":
    main()
